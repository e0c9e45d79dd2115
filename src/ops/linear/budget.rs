//! How the scratch budget is spent.

use candle_core::{DType, Result};

use super::OP;
use crate::backend::ensure;

/// Rows of logits are padded to this many elements, since matrix units want 16-byte alignment.
const ROW_ALIGNMENT: usize = 8;
/// Slices are multiples of the tile of a matrix product, where the budget allows.
const TILE: usize = 128;
/// A matrix product gains nothing from more workspace.
const MAX_WORKSPACE: usize = 16 << 20;
/// Each slice rounds a half-precision weight gradient once more, and the error grows with the
/// root of their number. Past this many, the gradient is computed by slices of classes instead.
const MAX_ROUNDINGS: usize = 8;
/// Room for a row's loss, z-loss, target, upstream gradient and summary.
const BYTES_BESIDE_A_ROW: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub slice_rows: usize,
    /// For a second pass, which holds a few classes of all the rows.
    pub slice_classes: Option<usize>,
    pub workspace: usize,
}

pub fn padded(classes: usize) -> usize {
    classes.next_multiple_of(ROW_ALIGNMENT)
}

impl Budget {
    /// `classes` is the widest shard, so that all ranks cut the same slices. Neither count is 0.
    pub fn new(bytes: usize, dtype: DType, rows: usize, classes: usize) -> Result<Self> {
        let row_bytes = padded(classes).saturating_mul(dtype.size_in_bytes());
        ensure!(
            OP,
            bytes >= row_bytes,
            "scratch_bytes must be at least {row_bytes} for one row of {classes} logits, got {bytes}"
        );
        let spare = (bytes - row_bytes) / 8;
        let workspace = spare.min(MAX_WORKSPACE);
        let for_logits = bytes - workspace - spare.min(rows.saturating_mul(BYTES_BESIDE_A_ROW));

        let slice_rows = even_slices(rows, for_logits / row_bytes);
        let rounds_often = dtype.size_in_bytes() == 2 && rows.div_ceil(slice_rows) > MAX_ROUNDINGS;
        let slice_classes = rounds_often.then(|| {
            let most = for_logits / dtype.size_in_bytes() / rows / ROW_ALIGNMENT;
            even_slices(padded(classes) / ROW_ALIGNMENT, most.max(1)) * ROW_ALIGNMENT
        });
        Ok(Self {
            slice_rows,
            slice_classes,
            workspace,
        })
    }
}

/// The length of the fewest slices of at most `most` that cover `len`, with no sliver at the end.
fn even_slices(len: usize, most: usize) -> usize {
    let even = len.div_ceil(len.div_ceil(most));
    even.next_multiple_of(TILE).min(most).min(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_and_workspace_fit_the_budget() -> Result<()> {
        for (rows, classes) in [(1, 1), (1000, 3), (8192, 50257), (70_001, 128_256)] {
            for dtype in [DType::BF16, DType::F32, DType::F64] {
                for bytes in [64 * 4 * classes, 1 << 30] {
                    let budget = Budget::new(bytes, dtype, rows, classes)?;
                    let logits = budget.slice_rows * padded(classes) * dtype.size_in_bytes();
                    assert!(
                        logits > 0 && logits + budget.workspace <= bytes,
                        "{budget:?}"
                    );
                }
            }
        }
        Ok(())
    }

    #[test]
    fn only_many_half_precision_slices_take_a_second_pass() -> Result<()> {
        let second_pass =
            |bytes, dtype| Budget::new(bytes, dtype, 8192, 128_256).map(|b| b.slice_classes);
        assert_eq!(second_pass(1 << 30, DType::BF16)?, None);
        assert_eq!(second_pass(1 << 26, DType::F32)?, None);
        assert!(
            second_pass(1 << 26, DType::BF16)?.is_some_and(|classes| classes * 8192 * 2 < 1 << 26)
        );
        Ok(())
    }
}
