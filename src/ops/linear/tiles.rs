//! The matrix product, for a device that has none that scales and accumulates.

use candle_core::{DType, Layout, Result};

use crate::backend::{Backend, Call};
use crate::job::{OUT, View, X, acc_dtype};

use crate::job::product::Product;
use crate::kernels::convert;

/// Smaller tiles cost more to copy and to start than to multiply. Four of these take 1 MiB in f32.
const LEAST_EDGE: usize = 256;

/// Builds the product from Candle's own, which has no alpha or beta, on tiles of the accumulator's dtype.
pub fn multiply_by_tiles<B: Backend>(call: Call<B>, product: Product<B>) -> Result<()> {
    let (a, b) = (product.a, product.b);
    let (m, k, n) = (a.dims()[0], a.dims()[1], b.dims()[1]);
    let dtype = acc_dtype(a.dtype());
    // Four tiles live at once: one of each factor, their product, and the sum of those.
    let edge = (usable::<B>(product.workspace / 4) / dtype.size_in_bytes()).isqrt();
    let edge = edge.max(LEAST_EDGE) / 32 * 32;
    let spans = |len: usize| {
        (0..len)
            .step_by(edge)
            .map(move |at| (at, edge.min(len - at)))
    };

    for rows in spans(m) {
        for cols in spans(n) {
            let dense = Layout::contiguous((rows.1, cols.1));
            let multiply = |depth: (usize, usize)| {
                let a = widen(call, a, rows, depth, dtype)?;
                B::matmul_tiles(a, widen(call, b, depth, cols, dtype)?)
            };
            let mut sum = multiply((0, edge.min(k)))?;
            for depth in spans(k).skip(1) {
                let term = multiply(depth)?;
                let add = convert::Options {
                    accumulate: true,
                    ..convert::Options::copy()
                };
                let job = call.job(dense.dims(), &[1]);
                let job = job.each(X, View::new(&term, &dense));
                job.output(OUT, &mut sum, 0).run(&add)?;
            }
            let (accumulate, (factors, places)) = (product.accumulate, product.factors.unzip());
            call.job(dense.dims(), &[1])
                .each(X, View::new(&sum, &dense))
                .table(
                    convert::FACTOR,
                    factors,
                    places.map_or(0, |[alpha, ..]| alpha),
                )
                .strided_output(product.out, &tile(product.out_layout, rows, cols)?)
                .run(&convert::Options {
                    accumulate,
                    ..convert::Options::copy()
                })?;
        }
    }
    Ok(())
}

/// The largest allocation that takes no more than `bytes` of the device's memory.
pub fn usable<B: Backend>(bytes: usize) -> usize {
    match bytes.checked_ilog2() {
        Some(bits) if B::rounds_allocations() => 1 << bits,
        _ => bytes,
    }
}

fn tile(matrix: &Layout, rows: (usize, usize), cols: (usize, usize)) -> Result<Layout> {
    matrix.narrow(0, rows.0, rows.1)?.narrow(1, cols.0, cols.1)
}

/// A dense copy of a tile, transposed if the matrix is, so that the copy follows memory.
fn widen<B: Backend>(
    call: Call<B>,
    matrix: View<B>,
    rows: (usize, usize),
    cols: (usize, usize),
    dtype: DType,
) -> Result<(B, Layout)> {
    let transposed = matrix.layout.stride()[1] != 1;
    let orient = |layout: Layout| layout.transpose(0, usize::from(transposed));
    let source = orient(tile(matrix.layout, rows, cols)?)?;
    let copy = call.convert(View::new(matrix.storage, &source), dtype)?;
    Ok((copy, orient(Layout::contiguous(source.dims()))?))
}
