//! A matrix product that scales and accumulates in place.

use candle_core::backend::BackendStorage;
use candle_core::{Layout, Result};

use super::View;

/// `out = alpha · a · b`, summed in the accumulator's dtype and rounded once. No dim is empty.
///
/// `a` and `b` have one dtype, and pass [`is_plain_matrix`]. `out` has that dtype or the accumulator's, and
/// dense rows.
pub struct Product<'a, B> {
    pub a: View<'a, B>,
    pub b: View<'a, B>,
    pub out: &'a mut B,
    pub out_layout: &'a Layout,
    /// For an alpha that only the device knows: a table, and the places in it of alpha, of a 0 and
    /// of a 1. Without it alpha is 1.
    pub factors: Option<(&'a B, [usize; 3])>,
    /// Adds to what `out` holds.
    pub accumulate: bool,
    /// The bytes that the product may allocate.
    pub workspace: usize,
}

/// Whether the rows or the columns are dense and do not overlap, as BLAS asks.
pub fn is_plain_matrix(layout: &Layout) -> bool {
    match (layout.dims(), layout.stride()) {
        (&[rows, _], &[1, col_stride]) if col_stride >= rows => true,
        (&[_, cols], &[row_stride, 1]) => row_stride >= cols,
        _ => false,
    }
}

/// Candle's own product of an `[m, k]` and a `[k, n]` matrix.
pub fn matmul<B: BackendStorage>(a: &(B, Layout), b: &(B, Layout)) -> Result<B> {
    let (m, k, n) = (a.1.dims()[0], a.1.dims()[1], b.1.dims()[1]);
    a.0.matmul(&b.0, (1, m, n, k), &a.1, &b.1)
}
