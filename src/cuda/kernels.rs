//! The compiled kernels, each loaded on a GPU when it is first needed there.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{
    self, CUdevice_attribute as Property, CUfunction_attribute as Attribute,
};
use candle_core::cuda::cudarc::driver::{CudaContext, DriverError, result};
use candle_core::{DType, Error, Result};

use super::config::LaunchShape;
use crate::gpu::entry::{Access, Entry, OptionSet, Variant};
use crate::gpu::plan::Limits;

/// Clusters and overlapping launches need code that was compiled for them.
pub const SINCE_HOPPER: bool = match u32::from_str_radix(env!("CANDLE_FUSED_CAPABILITY"), 10) {
    Ok(capability) => capability >= 90,
    Err(_) => false,
};

#[derive(Clone, Copy)]
pub struct Loaded {
    pub function: sys::CUfunction,
    pub limits: Limits,
}

/// It keeps each context alive, and with it the handles.
#[derive(Default)]
struct Cache {
    modules: HashMap<(usize, &'static str), (sys::CUmodule, Arc<CudaContext>)>,
    /// A program uses few, so a search takes less time than a hash would.
    kernels: Vec<(Key, Loaded)>,
}

type Key = (*const Entry, usize, DType, Access, OptionSet);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Cache {}
// SAFETY: as above.
unsafe impl Sync for Cache {}

static CACHE: LazyLock<RwLock<Cache>> = LazyLock::new(RwLock::default);

/// The context must be current.
pub fn load(context: &Arc<CudaContext>, variant: &Variant) -> Result<Loaded> {
    let unit = (context.ordinal(), variant.entry.name);
    let key = (
        std::ptr::from_ref(variant.entry),
        context.ordinal(),
        variant.dtype,
        variant.access,
        variant.options,
    );
    let cache = CACHE.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, loaded)) = cache.kernels.iter().find(|it| it.0 == key) {
        return Ok(loaded);
    }
    drop(cache);

    let mut cache = CACHE.write().unwrap_or_else(PoisonError::into_inner);
    let image = &variant.entry.fatbin.0;
    let module = match cache.modules.get(&unit) {
        Some(&(module, _)) => module,
        // SAFETY: the image is a whole fatbin, and aligned.
        None => unsafe { result::module::load_data(image.as_ptr().cast()) }.map_err(unloadable)?,
    };
    cache.modules.insert(unit, (module, context.clone()));
    let name = CString::new(variant.name()).map_err(Error::wrap)?;
    // SAFETY: the module is never unloaded.
    let function = unsafe { result::module::get_function(module, name) }.map_err(unloadable)?;
    let limits = prepare(context, function).w()?;
    let loaded = Loaded { function, limits };
    cache.kernels.push((key, loaded));
    Ok(loaded)
}

fn unloadable(cause: DriverError) -> Error {
    let built = env!("CANDLE_FUSED_CAPABILITY");
    Error::Msg(format!(
        "candle-fused cannot load its kernels, which were built for sm_{built}: {cause}"
    ))
    .bt()
}

/// Lets a kernel have its share of shared memory and large clusters, and says what it then may use.
fn prepare(
    context: &CudaContext,
    function: sys::CUfunction,
) -> std::result::Result<Limits, DriverError> {
    let set = |attribute, value: usize| {
        // SAFETY: the function is loaded.
        unsafe { sys::cuFuncSetAttribute(function, attribute, value as i32) }.result()
    };
    let query = |call: &dyn Fn(*mut i32) -> sys::CUresult| {
        let mut answer = 0;
        call(&mut answer).result().map(|()| answer as usize)
    };
    let property = |property| context.attribute(property).map(|value| value as usize);

    let get = |attribute| {
        // SAFETY: the function is loaded, and `query` gives room for the answer.
        query(&|answer| unsafe { sys::cuFuncGetAttribute(answer, attribute, function) })
    };
    let block_threads = get(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    // SAFETY: as above.
    let warps = query(&|answer| unsafe {
        sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(answer, function, 128, 0)
    })? * 4;
    let resident_threads = (warps * 32).max(block_threads);

    let for_a_block = property(Property::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
        - get(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
    set(
        Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        for_a_block,
    )?;
    // The rest is for what the driver reserves in each block, and for states.
    let cache_bytes = for_a_block * 7 / 8 / (2 * block_threads);

    let large_clusters = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
    let processors = property(Property::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let (mut cluster, mut cluster_processors) = (1, [processors; 5]);
    if SINCE_HOPPER && property(Property::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0 {
        set(large_clusters, 1)?;
        let largest = LaunchShape {
            grid: [1; 3],
            threads: block_threads as u32,
            shared_bytes: (for_a_block / 2) as u32,
        };
        let config = largest.config(std::ptr::null_mut(), &mut []);
        // SAFETY: as above.
        cluster = query(&|answer| unsafe {
            sys::cuOccupancyMaxPotentialClusterSize(answer, function, &config)
        })?;
        cluster = cluster.max(1);

        for log2 in 1..=cluster.ilog2().min(4) {
            let one_to_a_processor = LaunchShape {
                grid: [1, 1 << log2, 1],
                shared_bytes: for_a_block as u32,
                ..largest
            };
            let mut attributes = [one_to_a_processor.cluster()];
            let config = one_to_a_processor.config(std::ptr::null_mut(), &mut attributes);
            // SAFETY: as above.
            let clusters = query(&|answer| unsafe {
                sys::cuOccupancyMaxActiveClusters(answer, function, &config)
            })?;
            cluster_processors[log2 as usize..].fill(clusters.max(1) << log2);
        }
    }
    Ok(Limits {
        processors,
        cluster_processors,
        shared_bytes: for_a_block,
        block_threads,
        resident_threads,
        cache_bytes,
        cluster,
    })
}
