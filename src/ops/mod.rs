//! The public ops. Each checks its arguments once, and describes its work as jobs.

mod attach;
mod check;
mod copy;
pub mod cross_entropy;
mod dense;
mod dims;
mod dispatch;
mod first_order;
pub mod linear;
pub mod log_probs;
pub mod log_sum_exp;
pub mod moments;
pub mod norm;
pub mod sampler;
pub mod softmax;
