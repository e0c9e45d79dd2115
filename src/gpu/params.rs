//! The one argument of every launch. It goes by value, so that a CUDA graph can capture it.

use candle_core::{DType, Result};

use super::plan::RowGroup;
use crate::error::ensure;
use crate::job::fields::{Encoded, Field, fields};
use crate::job::{Axis, Binding, Form, Job, Rows};

const TABLE_WORDS: usize = 144;
const SMALL_TABLE_SLOTS: usize = 10;

/// A dtype's code is its place here, from 1.
pub const DTYPES: [DType; 8] = {
    use DType::{BF16, F16, F32, F64, I32, I64, U8, U32};
    [F32, F16, BF16, F64, U8, U32, I32, I64]
};

#[derive(Clone, Copy)]
pub struct Params<'a> {
    pub geometry: &'a Geometry,
    /// The kernel's own, and then the partial results that the launch reads and those that it writes.
    pub operands: &'a [Operand],
    pub options: &'a dyn Field,
    pub acc: DType,
}

fields! {
    Operand {
        /// In bytes. On Metal it counts from the start of the slot's buffer.
        address: u64,
        /// Between columns, or between the entries of a table.
        step: usize,
        /// The bytes from the address on, if each of them is part of an element. A vector load may
        /// then reach past the ends of a row. Otherwise 0, since a gap may never have been written.
        dense_bytes: u64,
        /// 0 if the slot is not bound.
        dtype: u32,
    }
}

fields! {
    /// What one launch of a walk does.
    Phases {
        /// Reads its split of the row into a state.
        fold: bool,
        /// Merges the row's partial states instead.
        gather: bool,
        /// The blocks of a row are a cluster, and merge their states.
        cluster: bool,
        /// Ends by writing its state as a partial one.
        save: bool,
        /// Writes its split of the output.
        store: bool,
        /// Prefetches each fragment one ahead.
        prefetch: bool,
        /// Each warp adds up the results of the rows that it finishes, into a partial one.
        sum_rows: bool,
    }
}

fields! {
    /// How threads are laid over the rows.
    Geometry {
        /// A pack of rows counts as one.
        rows: u64,
        segments: u64,
        cols: usize,
        /// The segments, and the columns of each, that one block takes. The last takes what is left.
        split_segments: u64,
        split_cols: usize,
        phases: Phases,
        /// The partial states of a row that there are to gather.
        partials: u32,
        /// If above 1, this many consecutive rows gather the same ones.
        subrows: u32,
        /// Of one block, with its logarithm and `2^24` over it, both rounded up.
        threads_per_row: u32,
        threads_log2: u32,
        threads_reciprocal: u32,
        /// In a column reduce, adjacent threads take this many adjacent rows.
        adjacent_rows_log2: u32,
        rows_per_block: u32,
        /// In units of 16 bytes: where the cache starts in shared memory, or for short rows the size of
        /// a warp's staging area.
        shared_offset: u32,
        cached_fragments: u32,
        /// Stores are aligned to this many packs: a power of two, and 1 or at most half of a row's threads.
        store_alignment: u32,
        /// The entries of the table, and the words of each.
        rank: u32,
        entry_words: u32,
        table: StrideTable,
        small_table: SmallTable,
    }
}

fields! {
    /// The same table for up to three dims, innermost first, whose strides and size fit 31 bits.
    SmallTable {
        fits: bool,
        /// Of the two inner dims. A division by one is a multiplication and a shift.
        sizes: [u32; 2],
        multipliers: [u32; 2],
        shifts: [u32; 2],
        /// Three for each slot.
        strides: [u32; 3 * SMALL_TABLE_SLOTS],
    }
}

impl SmallTable {
    fn new<'a>(innermost_first: impl Iterator<Item = &'a Axis>, slots: usize) -> Option<Self> {
        let (mut table, mut count) = (Self::default(), 1usize);
        for (dim, axis) in innermost_first.enumerate() {
            count = count
                .checked_mul(axis.size)
                .filter(|&count| count < 1 << 31 && dim < 3)?;
            for slot in 0..slots {
                *table.strides.get_mut(3 * slot + dim)? = axis.strides[slot].try_into().ok()?;
            }
            if dim < 2 && axis.size > 0 {
                let shift = 31 + axis.size.next_power_of_two().ilog2();
                table.multipliers[dim] = (1u64 << shift).div_ceil(axis.size as u64) as u32;
                (table.sizes[dim], table.shifts[dim]) = (axis.size as u32, shift);
            }
        }
        Some(Self {
            fits: true,
            ..table
        })
    }
}

/// For each dim of the rows and then of the segments, outermost first: its size, and the strides of
/// the first slots.
#[derive(Clone, Copy, Debug)]
pub struct StrideTable([[u8; 8]; TABLE_WORDS]);

impl Default for StrideTable {
    fn default() -> Self {
        Self([[0; 8]; TABLE_WORDS])
    }
}

impl Field for StrideTable {
    fn encode(&self, to: &mut Encoded) {
        to.align(8);
        to.extend(self.0.as_flattened());
    }

    #[cfg(any(test, feature = "metal-emulator"))]
    fn declared() -> crate::job::fields::Type {
        <[usize; TABLE_WORDS]>::declared()
    }
}

impl Params<'_> {
    /// `base` gives what to add to a slot's address.
    pub fn encode(self, to: &mut Encoded, base: impl Fn(usize) -> u64) {
        self.geometry.encode(to);
        for (slot, &operand) in self.operands.iter().enumerate() {
            let address = operand.address + base(slot);
            Operand { address, ..operand }.encode(to);
        }
        self.options.encode(to);
    }
}

impl Geometry {
    /// All but how the threads are laid out.
    pub fn new(job: &Job, rows: &Rows) -> Result<Self> {
        let strided = job.description.strided;
        let words = (0..strided).rfind(|&slot| job.has(slot)).unwrap_or(0) + 2;
        let rank = (rows.outer.len() + rows.segments.len()).max(1);
        // A kernel reads a stride for all of its strided slots, also where none is bound.
        let most = (TABLE_WORDS - 1 - strided) / words + 1;
        ensure!(
            job.op,
            rank <= most,
            "a GPU takes at most {most} dims that cannot be merged with a neighbour, got {rank}: \
             make the arguments contiguous"
        );
        let axes = rows.outer.iter().chain(&rows.segments);
        let mut geometry = Self {
            small_table: SmallTable::new(axes.clone().rev(), words - 1).unwrap_or_default(),
            segments: rows.segment_count() as u64,
            cols: rows.run.size,
            rank: rank as u32,
            entry_words: words as u32,
            ..Self::default()
        };
        for (entry, axis) in geometry.table.0.chunks_mut(words).zip(axes) {
            let bytes = |value: usize| (value as i64).to_ne_bytes();
            entry[0] = bytes(axis.size);
            (1..words).for_each(|word| entry[word] = bytes(axis.strides[word - 1]));
        }
        Ok(geometry)
    }

    pub fn set_group(&mut self, group: RowGroup) {
        self.threads_per_row = group.threads_per_row as u32;
        self.threads_log2 = group.threads_per_row.next_power_of_two().ilog2();
        self.threads_reciprocal = (1usize << 24).div_ceil(group.threads_per_row) as u32;
        self.adjacent_rows_log2 = group.adjacent_rows.ilog2();
        self.rows_per_block = group.rows_per_block() as u32;
    }
}

impl Operand {
    pub fn new(
        Binding {
            dtype,
            offset,
            step,
        }: Binding,
    ) -> Self {
        let code = DTYPES.iter().position(|&known| known == dtype);
        Self {
            address: (offset * dtype.size_in_bytes()) as u64,
            step,
            dense_bytes: 0,
            dtype: code.map_or(0, |code| code as u32 + 1),
        }
    }

    pub fn of(job: &Job, slot: usize) -> Self {
        let Some(binding) = job.bindings[slot] else {
            return Self::default();
        };
        let mut operand = Self::new(binding);
        if job.description.operands[slot].1 == Form::Each {
            operand.step = job.rows.run.strides[slot];
            if operand.step == 1 {
                operand.dense_bytes =
                    (dense_len(&job.rows, slot) * binding.dtype.size_in_bytes()) as u64;
            }
        }
        operand
    }
}

/// The elements from a slot's first to its last, or 0 unless the rows reach all of them.
fn dense_len(rows: &Rows, slot: usize) -> usize {
    let axes = || rows.outer.iter().chain(&rows.segments).chain([&rows.run]);
    let reach = |axis: &Axis| axis.size.saturating_sub(1) * axis.strides[slot];
    let below = |stride| axes().filter(move |axis| axis.strides[slot] < stride);
    let leaves_no_gap = |axis: &Axis| {
        let stride = axis.strides[slot];
        stride <= 1 + below(stride).map(reach).sum::<usize>()
    };
    match rows.run.size > 0 && axes().all(leaves_no_gap) {
        true => 1 + axes().map(reach).sum::<usize>(),
        false => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of sizes and strides, with the run last.
    fn dense(axes: &[(usize, usize)]) -> usize {
        let axis = |&(size, stride): &(usize, usize)| {
            let mut axis = Axis::new(size, 1);
            axis.strides[0] = stride;
            axis
        };
        let mut outer: Vec<_> = axes.iter().map(axis).collect();
        let run = outer.split_off(outer.len() - 1);
        dense_len(&Rows::new(outer, run, 1), 0)
    }

    #[test]
    fn an_operand_is_dense_only_if_it_has_no_gap() {
        assert_eq!(dense(&[(3, 5), (5, 1)]), 15);
        assert_eq!(dense(&[(2, 5), (3, 10), (5, 1)]), 30, "transposed");
        assert_eq!(dense(&[(2, 5), (9, 0), (5, 1)]), 10, "broadcast");
        assert_eq!(dense(&[(3, 2), (5, 1)]), 9, "overlapping");
        assert_eq!(dense(&[(3, 6), (5, 1)]), 0, "padded");
        assert_eq!(dense(&[(2, 20), (3, 5), (5, 1)]), 0, "narrowed");
        assert_eq!(dense(&[(3, 1), (0, 1)]), 0, "empty");
    }
}
