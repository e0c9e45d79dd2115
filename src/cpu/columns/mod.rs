//! Passes over rows that are interleaved in memory, as with the channels last or small feature maps.
//!
//! The walk would take a few elements from each cache line or page, and set up a tile for each short
//! segment. Here the job is a stack of matrices, read line by line. A row of the job is one column of a
//! matrix, or a group of adjacent ones, and each column has a lane.

mod panel;

use super::memory::Operands;
use super::simd::Vector;
use super::threads;
use super::tuning::{GROUP_COLS, LEAST_LINES, PANEL};
use crate::job::{Axis, Offsets, Rows, X};
pub use panel::{Moments, Panel};

pub struct Matrices<'a> {
    operands: &'a Operands<'a>,
    pub stack: &'a [Axis],
    /// The dims down a matrix, from one group to the next, and within a group.
    pub lines: &'a Axis,
    pub groups: &'a Axis,
    pub group: Axis,
}

impl<'a> Matrices<'a> {
    /// It is `None` unless this is faster than the walk. The `elementwise` slots are the ones that
    /// have a value for each element, if they are bound.
    pub fn of<V: Vector>(
        rows: &'a Rows,
        operands: &'a Operands,
        elementwise: &[usize],
    ) -> Option<Self> {
        let (groups, stack) = rows.outer.split_last()?;
        let (lines, group, pays) = match &rows.segments[..] {
            [] => {
                let one_column = Axis {
                    size: 1,
                    ..groups.clone()
                };
                // With fewer columns a tile is small, and the walk takes more lines at once.
                let pays = rows.run.size >= LEAST_LINES && groups.size >= 2 * V::LANES;
                (&rows.run, one_column, pays)
            }
            [lines] => {
                // This sets up each column, and the walk each segment, which costs about twice as much.
                let pays = rows.run.size <= GROUP_COLS.min(2 * lines.size.max(V::LANES));
                (lines, rows.run.clone(), pays)
            }
            _ => return None,
        };
        let continues = |&slot: &usize| groups.strides[slot] == group.size * group.strides[slot];
        let fits = group.strides[X] == 1 && elementwise.iter().all(continues);
        // Totals are in f64, which is only precise enough for narrower inputs.
        (fits && pays && !V::IS_F64).then_some(Self {
            operands,
            stack,
            lines,
            groups,
            group,
        })
    }

    /// Gives what `work` returns for each panel, in an order that the layout fixes.
    pub fn each_panel<V: Vector, T: Send + Sync>(
        &self,
        work: impl Fn(&Panel) -> T + Sync,
    ) -> Vec<T> {
        let most = (PANEL * V::LANES / self.group.size).max(1);
        let per_matrix = self.groups.size.div_ceil(most);
        let width = self.groups.size.div_ceil(per_matrix.max(1));
        let count = per_matrix * self.stack.iter().map(|axis| axis.size).product::<usize>();
        let cost = width * self.group.size * self.lines.size;
        let [among, within] =
            threads::among_or_within(count, [threads::worth(count * cost), threads::worth(cost)]);
        threads::map(among, count, &|index| {
            let (matrix, first) = (index / per_matrix, index % per_matrix * width);
            work(&Panel {
                matrices: self,
                offsets: self.offsets(matrix, first),
                first_row: matrix * self.groups.size + first,
                groups: width.min(self.groups.size - first),
                threads: within,
            })
        })
    }

    fn offsets(&self, mut matrix: usize, group: usize) -> Offsets {
        let mut offsets = Offsets::new(self.lines.strides.slots());
        offsets.update(&self.operands.arrays, |_, array| {
            array.map_or(0, |array| array.offset)
        });
        offsets.advance(&self.groups.strides, group);
        for axis in self.stack.iter().rev() {
            offsets.advance(&axis.strides, matrix % axis.size);
            matrix /= axis.size;
        }
        offsets
    }
}
