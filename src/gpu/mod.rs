//! What CUDA and Metal share: from a job to the launches that compute it.
//!
//! [`variant`] and [`choice`] say which kernel a job needs, [`work`] and [`plan`] how its rows are
//! spread over the GPU, and [`params`] what the kernel is told. A back end only allocates and launches.

mod choice;
pub mod params;
pub mod plan;
mod sequence;
pub mod tuning;
pub mod variant;
mod work;

use candle_core::Result;

use params::{Params, SLOTS};
use plan::Limits;
pub use sequence::run;
use variant::{Tile, Variant};

/// A device, for the length of one job.
pub trait Gpu<'a> {
    type Storage: 'a;
    /// What a slot is bound to.
    type Buffer: Clone;

    /// The kernel that does the work of `wanted`. It may be more general.
    fn kernel(wanted: Variant) -> (Variant, Tile);

    fn limits(&self, kernel: Variant) -> Result<Limits>;

    /// The memory of a tensor that the job reads.
    fn read(&mut self, storage: &'a Self::Storage) -> Result<Self::Buffer>;

    fn write(&mut self, storage: &'a mut Self::Storage) -> Result<Self::Buffer>;

    /// Uninitialised memory, aligned to 16 bytes, that lasts until the job's launches have ended.
    fn scratch(&mut self, bytes: usize) -> Result<Self::Buffer>;

    /// Queues a kernel behind the ones before it.
    fn launch(&mut self, launch: &Launch<Self::Buffer>) -> Result<()>;
}

/// One run of a kernel.
pub struct Launch<Buffer> {
    pub variant: Variant,
    /// Blocks by rows, by pieces of a segment, and by groups of segments.
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
    /// Each operand's address is an offset in bytes into its slot's buffer.
    pub params: Params,
    pub bindings: [Option<Binding<Buffer>>; SLOTS],
}

#[derive(Clone)]
pub struct Binding<Buffer> {
    pub buffer: Buffer,
    #[allow(dead_code, reason = "only Metal orders kernels by it")]
    pub written: bool,
}
