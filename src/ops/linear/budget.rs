//! How the scratch budget is spent.

use candle_core::{DType, Result};

use super::OP;
use crate::error::ensure;

/// Rows of logits are padded to this many elements, since matrix units want 16-byte alignment.
const ROW_ALIGNMENT: usize = 8;
/// Slices are multiples of the tile of a matrix product, where the budget allows.
const TILE: usize = 128;
/// A matrix product gains nothing from more workspace.
const MAX_WORKSPACE: usize = 16 << 20;
/// Each slice rounds a half-precision weight gradient once more. Past this many, errors that all have
/// one sign could reach the bound, so the gradient is computed by slices of classes instead.
const MAX_ROUNDINGS: usize = 16;
/// Room for a row's losses and z-losses, its target, upstream gradient and summary.
const BYTES_BESIDE_A_ROW: usize = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub slice_rows: usize,
    /// For a second pass, which holds a few classes of all the rows.
    pub slice_classes: Option<usize>,
    pub workspace: usize,
    /// For a copy of some columns of `hidden`, without the ignored rows.
    pub copy_bytes: usize,
}

/// What is to be cut into slices. Neither count is 0.
#[derive(Clone, Copy)]
pub struct Logits {
    /// Of the inputs, and so of the logits' gradient.
    pub dtype: DType,
    /// The logits are f32 although the inputs are halves, and so need room beside their gradient.
    pub widened: bool,
    pub rows: usize,
    /// Of the widest shard, so that all ranks cut the same slices.
    pub classes: usize,
    /// Whether the first pass needs room to copy `hidden`.
    pub copies: bool,
}

pub fn padded(classes: usize) -> usize {
    classes.next_multiple_of(ROW_ALIGNMENT)
}

impl Budget {
    /// `usable` gives the largest allocation that fits in a number of bytes.
    pub fn new(bytes: usize, logits: Logits, usable: fn(usize) -> usize) -> Result<Self> {
        let Logits {
            dtype,
            widened,
            rows,
            classes,
            copies,
        } = logits;
        // With widened logits, there is a buffer of this size and one of twice that.
        let (size, shares) = (dtype.size_in_bytes(), if widened { 3 } else { 1 });
        let row_bytes = padded(classes).saturating_mul(size * shares);
        ensure!(
            OP,
            bytes >= row_bytes,
            "scratch_bytes must be at least {row_bytes} for one row of {classes} logits, got {bytes}"
        );
        let spare = (bytes - row_bytes) / 8;
        let (workspace, copy_bytes) = (spare.min(MAX_WORKSPACE), usable(spare));
        let left = bytes - workspace - spare.min(rows.saturating_mul(BYTES_BESIDE_A_ROW));
        let for_logits =
            |copies: bool| usable((left - usize::from(copies) * copy_bytes) / shares) / size;

        let slice_rows = even_slices(rows, (for_logits(copies) / padded(classes)).max(1));
        let rounds_often = size == 2 && rows.div_ceil(slice_rows) > MAX_ROUNDINGS;
        let slice_classes = rounds_often.then(|| {
            let most = for_logits(true) / rows / ROW_ALIGNMENT;
            even_slices(padded(classes) / ROW_ALIGNMENT, most.max(1)) * ROW_ALIGNMENT
        });
        Ok(Self {
            slice_rows,
            slice_classes,
            workspace,
            copy_bytes,
        })
    }

    /// The columns of `hidden` that are copied at a time, in a slice of this many rows.
    pub fn copy_cols(&self, dtype: DType, rows: usize, width: usize) -> usize {
        match self.copy_bytes / dtype.size_in_bytes() / rows {
            cols if cols >= width => width.max(1),
            cols if cols >= ROW_ALIGNMENT => cols / ROW_ALIGNMENT * ROW_ALIGNMENT,
            cols => cols.max(1),
        }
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

    fn budget(bytes: usize, dtype: DType, rows: usize, classes: usize) -> Result<Budget> {
        let copies = false;
        Budget::new(
            bytes,
            Logits {
                dtype,
                widened: false,
                rows,
                classes,
                copies,
            },
            |bytes| bytes,
        )
    }

    #[test]
    fn allocations_that_are_rounded_up_fit_the_budget() -> Result<()> {
        let (dtype, rows, copies) = (DType::BF16, 8192, true);
        for (classes, bytes) in [(50257, 1 << 30), (50257, 600 << 20), (1025, 64 * 4 * 1025)] {
            let logits = Logits {
                dtype,
                widened: false,
                rows,
                classes,
                copies,
            };
            let budget = Budget::new(bytes, logits, |bytes| 1 << bytes.ilog2())?;
            let slice = budget.slice_rows * padded(classes) * 2;
            let taken = slice.next_power_of_two() + budget.copy_bytes.next_power_of_two();
            assert!(taken + budget.workspace <= bytes, "{budget:?}");
        }
        Ok(())
    }

    #[test]
    fn slices_and_workspace_fit_the_budget() -> Result<()> {
        for (rows, classes) in [(1, 1), (1000, 3), (8192, 50257), (70_001, 128_256)] {
            for dtype in [DType::BF16, DType::F32, DType::F64] {
                for bytes in [64 * 4 * classes, 1 << 30] {
                    let budget = budget(bytes, dtype, rows, classes)?;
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
            |bytes, dtype| budget(bytes, dtype, 8192, 128_256).map(|b| b.slice_classes);
        assert_eq!(second_pass(1 << 30, DType::BF16)?, None);
        assert_eq!(second_pass(1 << 26, DType::F32)?, None);
        assert!(
            second_pass(1 << 26, DType::BF16)?.is_some_and(|classes| classes * 8192 * 2 < 1 << 26)
        );
        Ok(())
    }
}
