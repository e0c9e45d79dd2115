//! The matrix product in f32 or f64, straight on its operands.
//!
//! Each thread takes whole tiles of the output. So threads meet only once, which a small product needs,
//! and their number changes no bit.

use candle_core::{CpuStorage, Layout, WithDType};

use super::threads;
use crate::job::product::Product;

/// A tile's columns, and the terms that it adds at a time. `gemm` packs that much of the second factor.
const COLS: usize = 128;
const DEPTH: usize = 256;
/// A taller tile packs less often, until fewer than `TILES` would be left for the threads.
const ROWS: [usize; 2] = [128, 512];
const TILES: usize = 32;
/// The workspace that a product may take in any case.
const LEAST_WORKSPACE: usize = 1 << 20;
/// The multiply-adds that take about as long as one element of a walk.
const PER_ELEMENT: usize = 8;

/// It does nothing and returns false for halves, which `gemm` would not sum in f32 throughout.
pub fn try_multiply(product: &mut Product<CpuStorage>) -> bool {
    let factors = product.factors.map(|(table, [alpha, ..])| (table, alpha));
    let inputs = [product.a.storage, product.b.storage];
    let layouts = [product.a.layout, product.b.layout, product.out_layout];
    let options = (product.accumulate, product.workspace);
    match product.out {
        CpuStorage::F32(out) => try_as(inputs, out, layouts, factors, options),
        CpuStorage::F64(out) => try_as(inputs, out, layouts, factors, options),
        _ => None,
    }
    .is_some()
}

fn try_as<T: WithDType>(
    inputs: [&CpuStorage; 2],
    out: &mut [T],
    layouts: [&Layout; 3],
    alpha: Option<(&CpuStorage, usize)>,
    (accumulate, workspace): (bool, usize),
) -> Option<()> {
    let [a, b] = inputs.map(|storage| storage.as_slice::<T>().ok());
    let (a, b) = (a?, b?);
    let alpha = match alpha {
        Some((table, at)) => table.as_slice::<T>().ok()?[at],
        None => T::one(),
    };
    let (m, k, n) = (
        layouts[0].dims()[0],
        layouts[0].dims()[1],
        layouts[1].dims()[1],
    );
    let a = Matrix::new(a.as_ptr().cast_mut(), a.len(), layouts[0], [m, k]);
    let b = Matrix::new(b.as_ptr().cast_mut(), b.len(), layouts[1], [k, n]);
    let out = Matrix::new(out.as_mut_ptr(), out.len(), layouts[2], [m, n]);

    let across = n.div_ceil(COLS);
    let rows = m.div_ceil(TILES.div_ceil(across)).clamp(ROWS[0], ROWS[1]);
    let fitting = workspace.max(LEAST_WORKSPACE) / (COLS * DEPTH * size_of::<T>());
    let threads = threads::worth((m * n).saturating_mul(k) / PER_ELEMENT).min(fitting);
    threads::share(threads, m.div_ceil(rows) * across, &|tiles| {
        for (row, col) in tiles.map(|tile| (tile / across * rows, tile % across * COLS)) {
            for term in (0..k).step_by(DEPTH) {
                let (a, b, out) = (a.from(row, term), b.from(term, col), out.from(row, col));
                // SAFETY: the tiles lie within the bounds that `Matrix::new` checked. The output's rows
                // do not overlap, so its tile belongs to this thread.
                unsafe {
                    gemm::gemm(
                        rows.min(m - row),
                        COLS.min(n - col),
                        DEPTH.min(k - term),
                        out.first,
                        out.strides[1],
                        out.strides[0],
                        accumulate || term > 0,
                        a.first,
                        a.strides[1],
                        a.strides[0],
                        b.first,
                        b.strides[1],
                        b.strides[0],
                        T::one(),
                        alpha,
                        false,
                        false,
                        false,
                        gemm::Parallelism::None,
                    );
                }
            }
        }
    });
    Some(())
}

struct Matrix<T> {
    first: *mut T,
    strides: [isize; 2],
}

// SAFETY: the storage stays borrowed, and threads write only their own tiles.
unsafe impl<T> Sync for Matrix<T> {}

impl<T> Matrix<T> {
    fn new(storage: *mut T, len: usize, layout: &Layout, dims: [usize; 2]) -> Self {
        let (offset, strides) = (
            layout.start_offset(),
            [0, 1].map(|dim| layout.stride()[dim]),
        );
        assert!(offset + (dims[0] - 1) * strides[0] + (dims[1] - 1) * strides[1] < len);
        Self {
            first: storage.wrapping_add(offset),
            strides: strides.map(|stride| stride as isize),
        }
    }

    fn from(&self, row: usize, col: usize) -> Self {
        let offset = row as isize * self.strides[0] + col as isize * self.strides[1];
        Self {
            first: self.first.wrapping_offset(offset),
            ..*self
        }
    }
}
