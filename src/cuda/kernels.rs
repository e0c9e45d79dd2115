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

use super::launch::Shape;
use crate::gpu::plan::Limits;
use crate::gpu::variant::{Access, Extras, Family, Tile, Variant};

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
    kernels: HashMap<(usize, Variant), Loaded>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Cache {}
// SAFETY: as above.
unsafe impl Sync for Cache {}

static CACHE: LazyLock<RwLock<Cache>> = LazyLock::new(RwLock::default);

/// The nearest of the kernels in `cuda/*.cu`. Only the common ones are compiled for short rows,
/// bundles or one mask, and f64 has only the most general of each family.
pub fn compiled(wanted: Variant) -> Variant {
    use Family::{Loss, LossGradient, Moments, Softmax, SoftmaxGradient};
    let Variant {
        family,
        mut access,
        mut extras,
        ..
    } = wanted;
    let has_extras = matches!(family, Softmax | SoftmaxGradient | Loss | LossGradient);
    if wanted.dtype == DType::F64 {
        access = Access::Single;
        extras = if has_extras { Extras::All } else { extras };
    }
    let is_common = has_extras || family == Moments;
    if access == Access::Bundled && (extras != Extras::None || !is_common) {
        access = Access::Single;
    }
    if extras == Extras::Mask && (family != Softmax || access == Access::Single) {
        extras = Extras::All;
    }
    if access == Access::Short && (extras == Extras::All || !is_common) {
        access = Access::Packed;
    }
    Variant {
        access,
        extras,
        ..wanted
    }
}

/// Mirrors the instantiations in `cuda/*.cu`.
pub fn tile(variant: Variant) -> Tile {
    let bytes = variant.dtype.size_in_bytes();
    // A softmax's gradient holds the upstream gradient too, and so half as many packs of each.
    let operands = 1 + usize::from(variant.family == Family::SoftmaxGradient);
    if variant.access == Access::Bundled {
        let rows = 8 / bytes;
        return Tile {
            pack: 1,
            packs: 8,
            kept_bytes: 64 * operands,
            rows,
            state_values: rows
                * if variant.family == Family::Moments {
                    5
                } else {
                    3
                },
        };
    }
    let packed = variant.access != Access::Single;
    let packs = match (variant.family, packed, variant.extras != Extras::None) {
        (Family::Convert, ..) => 8,
        (Family::LogProbs | Family::TopK | Family::Total, ..) => 4,
        _ if variant.dtype == DType::F64 => 4,
        _ if variant.access == Access::Short => 8,
        (_, true, false) => 8,
        (Family::LossGradient, true, true) => bytes,
        (_, true, true) => 2 * bytes,
        (_, false, false) => 32,
        (_, false, true) => 8,
    };
    let pack = if packed { 16 / bytes } else { 1 };
    let keeps_scores = variant.extras != Extras::None
        && matches!(variant.family, Family::Softmax | Family::SoftmaxGradient);
    let kept_pack = (pack * if keeps_scores { bytes.max(4) } else { bytes }).max(4);
    Tile {
        pack,
        packs: packs / operands,
        kept_bytes: packs * kept_pack,
        rows: 1,
        state_values: Tile::STATE_VALUES,
    }
}

/// The context must be current.
pub fn load(context: &Arc<CudaContext>, variant: Variant) -> Result<Loaded> {
    let key = (context.ordinal(), variant);
    let cache = CACHE.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(&loaded) = cache.kernels.get(&key) {
        return Ok(loaded);
    }
    drop(cache);

    let mut cache = CACHE.write().unwrap_or_else(PoisonError::into_inner);
    let (unit, image) = image(variant.family);
    let module = match cache.modules.get(&(key.0, unit)) {
        Some(&(module, _)) => module,
        // SAFETY: the image is a whole fatbin, and aligned.
        None => unsafe { result::module::load_data(image.as_ptr().cast()) }.map_err(unloadable)?,
    };
    cache
        .modules
        .insert((key.0, unit), (module, context.clone()));
    let name = CString::new(variant.name()).map_err(Error::wrap)?;
    // SAFETY: the module is never unloaded.
    let function = unsafe { result::module::get_function(module, name) }.map_err(unloadable)?;
    let limits = prepare(context, function).w()?;
    Ok(*cache
        .kernels
        .entry(key)
        .or_insert(Loaded { function, limits }))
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

    // SAFETY: the function is loaded, and `query` gives room for the answer.
    let block_threads = query(&|answer| unsafe {
        sys::cuFuncGetAttribute(
            answer,
            Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
            function,
        )
    })?;
    // SAFETY: as above.
    let warps = query(&|answer| unsafe {
        sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(answer, function, 128, 0)
    })? * 4;
    let resident_threads = (warps * 32).max(block_threads);

    let for_a_block = property(Property::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    set(
        Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        for_a_block,
    )?;
    // The rest is for the driver's own share of each block, and for states.
    let stash_bytes = for_a_block * 7 / 8 / (2 * block_threads);

    let large_clusters = Attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
    let processors = property(Property::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let (mut cluster, mut cluster_processors) = (1, processors);
    if SINCE_HOPPER && property(Property::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0 {
        set(large_clusters, 1)?;
        let largest = Shape {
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

        let one_to_a_processor = Shape {
            grid: [1, cluster as u32, 1],
            shared_bytes: for_a_block as u32,
            ..largest
        };
        let mut attributes = [one_to_a_processor.cluster()];
        let config = one_to_a_processor.config(std::ptr::null_mut(), &mut attributes);
        // SAFETY: as above.
        let clusters = query(&|answer| unsafe {
            sys::cuOccupancyMaxActiveClusters(answer, function, &config)
        })?;
        cluster_processors = cluster * clusters.max(1);
    }
    Ok(Limits {
        processors,
        cluster_processors,
        shared_bytes: for_a_block,
        block_threads,
        resident_threads,
        stash_bytes,
        cluster,
    })
}

fn image(family: Family) -> (&'static str, &'static [u8]) {
    #[repr(C, align(16))]
    struct Aligned<Bytes: ?Sized>(Bytes);

    macro_rules! unit {
        ($name:literal) => {{
            static IMAGE: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(
                env!("OUT_DIR"),
                "/",
                $name,
                ".fatbin"
            )));
            ($name, &IMAGE.0)
        }};
    }
    match family {
        Family::Softmax => unit!("softmax"),
        Family::SoftmaxGradient => unit!("softmax_gradient"),
        Family::Loss | Family::Tally => unit!("loss"),
        Family::LossGradient => unit!("loss_gradient"),
        Family::Moments | Family::MomentsGradient => unit!("moments"),
        Family::LogProbs | Family::TopK => unit!("log_probs"),
        Family::Total | Family::Convert => unit!("total"),
    }
}
