//! The matrix product on CUDA.

use std::ffi::c_void;

use candle_core::backend::BackendStorage;
use candle_core::cuda::{CudaDevice, CudaStorage};
use candle_core::{DType, Layout, Result};

use super::cublas::{Gemm, Matrix, handle};
use super::stream::Uses;
use crate::error::error;
use crate::job::acc_dtype;
use crate::job::product::Product;

#[cfg(feature = "test-hooks")]
thread_local! {
    /// Whether a product's result and workspace are filled with NaN before it runs.
    pub static POISONS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// cuBLAS falls to kernels that take many times as long, unless each dense dim is a multiple of this.
const ALIGNMENT: usize = 8;
/// Below this, the launch of a tail takes longer than those kernels lose.
const LEAST_BODY: usize = 256;

pub fn multiply(op: &str, device: &CudaDevice, product: &mut Product<CudaStorage>) -> Result<()> {
    let stream = device.cuda_stream();
    let mut uses = Uses::new(&stream)?;
    let (dtype, out_dtype) = (product.a.dtype(), product.out.dtype());
    let (a, b) = (uses.read(product.a.storage)?, uses.read(product.b.storage)?);
    let out = uses.write(product.out)?;
    let workspace = (uses.scratch(product.workspace)?, product.workspace);

    // Alpha, and the betas that replace and that accumulate.
    let (singles, doubles) = ([1f32, 0., 1.], [1f64, 0., 1.]);
    let [alpha, zero, one]: [*const c_void; 3] = match product.factors {
        Some((factors, places)) => {
            let table = uses.read(factors)? as usize;
            places.map(|place| (table + place * acc_dtype(dtype).size_in_bytes()) as _)
        }
        None if dtype == DType::F64 => doubles.each_ref().map(|it| std::ptr::from_ref(it).cast()),
        None => singles.each_ref().map(|it| std::ptr::from_ref(it).cast()),
    };
    #[cfg(feature = "test-hooks")]
    if POISONS.get() {
        use candle_core::cuda::{WrapErr, cudarc::driver::result::memset_d8_async};
        let out = Matrix::new(out, product.out_layout, out_dtype);
        let bytes = out.columns as usize * out.column_stride as usize * out_dtype.size_in_bytes();
        // A result that starts further on may have finished columns between its rows.
        let is_whole =
            out.column_stride as u64 == out.column_len || product.out_layout.start_offset() == 0;
        let fresh = (
            out.address,
            usize::from(is_whole && !product.accumulate) * bytes,
        );
        for (address, bytes) in [fresh, workspace].into_iter().filter(|it| it.1 > 0) {
            // SAFETY: both are about to be written, and the result's storage pads its last row too.
            unsafe { memset_d8_async(address, 0xff, bytes, stream.cu_stream()) }.w()?;
        }
    }

    let failed = |cause| error(op, format!("the matrix product failed: {cause}"));
    let handle = handle(stream.context().ordinal()).map_err(failed)?;
    let layouts = [product.a.layout, product.b.layout, product.out_layout];
    for ([a_part, b_part, out_part], continues) in aligned_parts(layouts)? {
        let gemm = Gemm {
            // cuBLAS goes by columns, so it computes outᵀ = bᵀ · aᵀ.
            matrices: [
                Matrix::new(b, &b_part, dtype),
                Matrix::new(a, &a_part, dtype),
                Matrix::new(out, &out_part, out_dtype),
            ],
            scalars: [
                alpha,
                if product.accumulate || continues {
                    one
                } else {
                    zero
                },
            ],
            scalars_on_device: product.factors.is_some(),
            workspace,
        };
        // SAFETY: the matrices, the scalars and the workspace outlast the product on this stream.
        unsafe { gemm.queue(handle, stream.cu_stream().cast()) }.map_err(failed)?;
    }
    Ok(())
}

/// The product as it is, or cut into a short tail and an aligned body along the longest dense dim. With
/// each part comes whether it adds to the one before.
fn aligned_parts(layouts: [&Layout; 3]) -> Result<Vec<([Layout; 3], bool)>> {
    // For the rows, the columns and the sum: the two matrices that have that dim, and where.
    const DIMS: [[(usize, usize); 2]; 3] = [[(0, 0), (2, 0)], [(1, 1), (2, 1)], [(0, 1), (1, 0)]];
    let whole = layouts.map(Layout::clone);
    let len = |places: &[(usize, usize); 2]| layouts[places[0].0].dims()[places[0].1];
    let is_dense = |&(matrix, dim): &(usize, usize)| layouts[matrix].stride()[dim] == 1;
    let is_aligned = |&stride: &usize| stride == 1 || stride.is_multiple_of(ALIGNMENT);
    let may_gain = layouts.iter().flat_map(|it| it.stride()).all(is_aligned);
    let uneven = DIMS.iter().filter(|places| {
        len(places) > LEAST_BODY && len(places) % ALIGNMENT != 0 && places.iter().any(is_dense)
    });
    let Some(places) = uneven.max_by_key(|places| len(places)).filter(|_| may_gain) else {
        return Ok(vec![(whole, false)]);
    };
    let part = |start: usize, len: usize| -> Result<[Layout; 3]> {
        let mut part = whole.clone();
        for &(matrix, dim) in places {
            part[matrix] = part[matrix].narrow(dim, start, len)?;
        }
        Ok(part)
    };
    // The tail is first, so that the large sum is rounded only once.
    let tail = len(places) % ALIGNMENT;
    let body = len(places) - tail;
    Ok(vec![
        (part(body, tail)?, false),
        (part(0, body)?, *places == DIMS[2]),
    ])
}
