//! A job as a stack of matrices with contiguous columns. The statistics are over all of one column, or
//! of a few adjacent ones.

use super::super::blocking::{elementwise, has_parameters_along, is_contiguous};
use crate::job::{Axis, Job, X};
use crate::kernels::norm::{BIAS, MEAN, PARAMETER, VARIANCE, WEIGHT};

/// Smaller planes are mostly head and tail, and so are faster as groups of columns.
const SMALL_PLANE: usize = 64;

pub struct Matrices {
    pub outer: Vec<Axis>,
    pub looped: Axis,
    pub cols: Axis,
    pub group_cols: usize,
    /// Whether each group has one weight and bias, with the strides of `cols`.
    pub by_group: bool,
}

impl Matrices {
    pub fn of(job: &Job) -> Option<Self> {
        let (mut outer, run) = (job.rows.outer.clone(), &job.rows.run);
        let mut by_group = false;
        let (looped, cols, group_cols) = match &job.rows.segments[..] {
            [] => (run.clone(), outer.pop()?, 1),
            [looped] => {
                let continues = |groups: &mut Axis| {
                    elementwise(job).all(|slot| groups.strides[slot] == run.size)
                };
                let groups = outer
                    .pop_if(continues)
                    .unwrap_or_else(|| Axis::new(1, run.strides.slots()));
                let mut cols = run.clone();
                cols.size *= groups.size;
                if !has_parameters_along(run) {
                    // These are planes, as in a batch norm, which have a kernel of their own.
                    if run.size >= SMALL_PLANE || groups.size == 1 {
                        return None;
                    }
                    by_group = true;
                    for slot in [WEIGHT, BIAS, PARAMETER, MEAN, VARIANCE] {
                        cols.strides[slot] = groups.strides[slot];
                    }
                } else if groups.size > 1 && !groups.continues(run) {
                    return None;
                }
                (looped.clone(), cols, run.size)
            }
            _ => return None,
        };
        let by_index = has_parameters_along(&looped);
        let has_one_set = !outer.iter().any(has_parameters_along)
            && !(by_index && (group_cols > 1 || has_parameters_along(&cols)));
        let sums_fit =
            !job.has(PARAMETER) || looped.strides[PARAMETER] + cols.strides[PARAMETER] == 1;
        (is_contiguous(job, &cols) && has_one_set && sums_fit).then_some(Self {
            outer,
            looped,
            cols,
            group_cols,
            by_group,
        })
    }

    pub fn count(&self) -> usize {
        self.outer.iter().map(|axis| axis.size).product()
    }

    /// Whether the parameters go with the loop's index, as a layer norm's do.
    pub fn by_index(&self) -> bool {
        has_parameters_along(&self.looped)
    }

    /// The offset of a tensor, and its strides between the rows of its matrices.
    fn row_terms(&self, job: &Job, slot: usize) -> impl Iterator<Item = usize> {
        let offset = job.bindings[slot].map_or(0, |binding| binding.offset);
        let axes = self.outer.iter().chain([&self.looped]);
        axes.map(move |axis| axis.strides[slot]).chain([offset])
    }

    /// The largest power of two, up to `most`, that every row of the input starts on.
    pub fn row_alignment(&self, job: &Job, most: usize) -> usize {
        let bits = self.row_terms(job, X).fold(most, |bits, term| bits | term);
        1 << bits.trailing_zeros()
    }

    /// Whether a row starts equally far past a multiple of `elements` in each tensor, and aligned loads
    /// of that many end with the last row.
    pub fn has_loads_of(&self, job: &Job, elements: usize) -> bool {
        let remainders = |slot| self.row_terms(job, slot).map(|term| term % elements);
        let axes = self.outer.iter().chain([&self.looped]);
        let last_indices = axes.map(|axis| axis.size - 1).chain([1]);
        let last_row: usize = remainders(X).zip(last_indices).map(|(a, b)| a * b).sum();
        elementwise(job).all(|slot| remainders(slot).eq(remainders(X)))
            && (last_row + self.cols.size).is_multiple_of(elements)
    }

    /// Whether some of those loads would take in what lies before or after a row.
    pub fn has_edges(&self, job: &Job, elements: usize) -> bool {
        self.row_alignment(job, elements) < elements || !self.cols.size.is_multiple_of(elements)
    }

    /// The fewest columns that are whole groups and a multiple of `alignment`, a power of two.
    pub fn unit(&self, alignment: usize) -> usize {
        self.group_cols * (alignment >> self.group_cols.trailing_zeros()).max(1)
    }
}
