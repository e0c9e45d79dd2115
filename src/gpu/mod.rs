//! What CUDA and Metal share: from a job to the launches that compute it.
//!
//! A kernel lists its [`entry`] points, and makes a [`Request`] of a [`Launcher`]. That picks a compiled
//! variant, [`plan`]s how the rows are spread over the GPU, and fills in the [`params`]. A driver only
//! allocates and launches.

pub mod device;
pub mod entry;
mod launcher;
pub mod params;
pub mod plan;
mod request;
mod subrows;
pub mod tuning;
mod walk;

pub use entry::Program;
pub use launcher::{GpuKernel, Launcher, run};
pub use request::Request;
