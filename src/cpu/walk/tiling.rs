//! How rows are cut into groups and chunks. It depends on the layout alone, never on the threads.

use std::ops::Range;

use crate::cpu::memory::Operands;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::tuning::{
    CACHED, JOINED_SEGMENTS, KEPT_BYTES, KEPT_ROW, LONG_TILE, PER_ROW, STREAMS, TILE,
};
use crate::job::{Axis, OUT, Offsets, Rows, X};

/// What a kernel wants of its tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TilePolicy {
    /// As `KeepsRow`, but no rows share a tile.
    OneRow,
    /// Short rows share a tile.
    Shared,
    /// As `Shared`, and if there is an output a long row is one tile too, so that the store can use
    /// what the fold has computed.
    KeepsRow,
    /// As `Shared`, and a tile may have several segments if they are short. The kernel only loads and
    /// stores whole tiles.
    JoinsSegments,
}

pub struct Tiling<'a> {
    pub operands: &'a Operands<'a>,
    /// Whether each lane has a row of its own. Otherwise the lanes lie along one row.
    pub column_reduce: bool,
    /// The dim along which the rows of a group are adjacent.
    pub adjacent: Dim,
    outer: Vec<Dim>,
    segments: Vec<Axis>,
    pub run: Axis,
    /// If short segments are joined: their own run, of which each column of `run` stands for one.
    pub joined: Option<Axis>,
    pub rows: usize,
    pub group_rows: usize,
    pub groups: usize,
    pub chunk_cols: usize,
    pub chunks: usize,
    /// Whether the output of a group, if fetched during the fold, is still in the cache for the store.
    pub stays_cached: bool,
}

/// A dim that tells rows apart, with its stride in the numbering of the rows.
pub struct Dim {
    pub axis: Axis,
    pub row_stride: usize,
}

/// The rows that share a tile, up to one for each lane.
#[derive(Clone)]
pub struct TileRows {
    /// Its number among all groups.
    pub index: usize,
    /// Where the first row starts in each operand.
    pub offsets: Offsets,
    /// Its number.
    pub row: usize,
    /// How many rows there are from it on along [`Tiling::adjacent`].
    pub rows_left: usize,
}

impl<'a> Tiling<'a> {
    #[inline]
    pub fn new(rows: &Rows, operands: &'a Operands, lanes: usize, policy: TilePolicy) -> Self {
        let may_share = policy != TilePolicy::OneRow;
        let (mut segments, mut run) = (rows.segments.clone(), rows.run.clone());
        let is_short = (2..=lanes).contains(&run.size) && policy == TilePolicy::JoinsSegments;
        let joins = is_short && dim_to_cross(&rows.outer, &run, lanes).is_some();
        let mut joined = None;
        if let Some(innermost) = segments.pop_if(|_| joins) {
            joined = Some(std::mem::replace(&mut run, innermost));
        } else {
            let longest = segments.iter_mut().max_by_key(|axis| axis.size);
            if let Some(longest) = longest.filter(|axis| run.size < 8 && axis.size > run.size) {
                std::mem::swap(longest, &mut run);
            }
        }

        let crossed =
            dim_to_cross(&rows.outer, joined.as_ref().unwrap_or(&run), lanes).filter(|_| may_share);
        let mut adjacent = Dim {
            axis: Axis::new(1, run.strides.slots()),
            row_stride: 0,
        };
        let (mut outer, mut count, mut lines) = (Vec::new(), 1, 1);
        for (i, axis) in rows.outer.iter().rev().enumerate() {
            let (size, axis, row_stride) = (axis.size, axis.clone(), count);
            if i == crossed.unwrap_or(0) {
                adjacent = Dim { axis, row_stride };
            } else {
                outer.push(Dim { axis, row_stride });
                lines *= size;
            }
            count *= size;
        }

        let column_reduce = crossed.is_some();
        let vectors = run.size.div_ceil(lanes).max(1);
        let keeps_row = matches!(policy, TilePolicy::OneRow | TilePolicy::KeepsRow)
            && operands.has(OUT)
            && segments.is_empty()
            && run.size <= widest_kept_row(operands, lanes, policy);
        let (group_rows, chunk_cols) = match column_reduce {
            true if joined.is_some() => (lanes, JOINED_SEGMENTS),
            true if run.size <= TILE => (lanes, TILE),
            true => (lanes, STREAMS),
            false if vectors > LONG_TILE && keeps_row => (1, KEPT_ROW),
            false if vectors > LONG_TILE => (1, TILE * lanes),
            false if may_share => ((TILE / vectors).clamp(1, lanes), LONG_TILE * lanes),
            false => (1, LONG_TILE * lanes),
        };
        let segment_count: usize = segments.iter().map(|axis| axis.size).product();
        let chunks = segment_count * run.size.div_ceil(chunk_cols);
        let groups = lines * adjacent.axis.size.div_ceil(group_rows);
        let stays_cached =
            chunks == 1 || !column_reduce && group_rows * segment_count * run.size <= CACHED;
        Self {
            operands,
            column_reduce,
            adjacent,
            outer,
            segments,
            run,
            joined,
            rows: count,
            group_rows,
            groups,
            chunk_cols,
            chunks,
            stays_cached,
        }
    }

    /// The number of elements in a row.
    pub fn width(&self) -> usize {
        let segments = self.segments.iter().map(|axis| axis.size);
        segments.product::<usize>() * self.run.size * self.col_len()
    }

    /// The elements of a row that one column stands for.
    #[inline(always)]
    pub fn col_len(&self) -> usize {
        self.joined.as_ref().map_or(1, |axis| axis.size)
    }

    /// The work of all rows, counted in elements.
    pub fn cost(&self) -> usize {
        self.rows.saturating_mul(self.width() + PER_ROW)
    }

    /// Whether the lanes of a vector are neighbours in an operand's memory.
    #[inline(always)]
    pub fn is_dense(&self, slot: usize) -> bool {
        let lanes = if self.column_reduce {
            &self.adjacent.axis
        } else {
            &self.run
        };
        lanes.strides[slot] == 1
    }

    /// How far the next chunk of a row is from most chunks.
    pub fn chunk_stride(&self, slot: usize) -> usize {
        match self.segments.last() {
            Some(segments) if self.run.size <= self.chunk_cols => segments.strides[slot],
            _ => self.chunk_cols * self.run.strides[slot],
        }
    }

    pub fn group(&self, index: usize) -> TileRows {
        let size = self.adjacent.axis.size;
        let mut offsets = Offsets::new(self.run.strides.slots());
        offsets.update(&self.operands.arrays, |_, array| {
            array.map_or(0, |array| array.offset)
        });
        let mut group = TileRows {
            index,
            offsets,
            row: 0,
            rows_left: size,
        };
        if index == 0 {
            return group;
        }
        let per_line = size.div_ceil(self.group_rows);
        let (mut line, first) = (index / per_line, index % per_line * self.group_rows);
        group.rows_left -= first;
        group.step(&self.adjacent, first);
        for dim in &self.outer {
            group.step(dim, line % dim.axis.size);
            line /= dim.axis.size;
        }
        group
    }

    /// Turns a group into the next, with no division but at the end of a line.
    #[inline(always)]
    pub fn advance(&self, group: &mut TileRows) {
        if group.rows_left > self.group_rows {
            group.index += 1;
            group.rows_left -= self.group_rows;
            group.step(&self.adjacent, self.group_rows);
        } else if group.index + 1 < self.groups {
            *group = self.group(group.index + 1);
        }
    }

    /// Visits some groups, in the segment that lies `shift` from their start.
    #[inline(always)]
    pub fn each_group(
        &self,
        groups: &Range<usize>,
        shift: Option<&Offsets>,
        mut visit: impl FnMut(usize, &TileRows),
    ) {
        let mut group = self.group(groups.start);
        let mut segment = group.clone();
        for index in groups.clone() {
            segment.offsets.update(&group.offsets, |_, &offset| offset);
            (segment.index, segment.row, segment.rows_left) = (index, group.row, group.rows_left);
            shift.inspect(|shift| segment.offsets.advance(shift, 1));
            visit(index - groups.start, &segment);
            if index + 1 < groups.end {
                self.advance(&mut group);
            }
        }
    }

    /// How far a chunk's segment is from the start of its row in each operand, and its columns.
    pub fn chunk(&self, index: usize) -> (Offsets, Range<usize>) {
        let per_segment = self.run.size.div_ceil(self.chunk_cols);
        let (mut segment, first) = (index / per_segment, index % per_segment * self.chunk_cols);
        let mut shift = Offsets::new(self.run.strides.slots());
        for axis in self.segments.iter().rev() {
            shift.advance(&axis.strides, segment % axis.size);
            segment /= axis.size;
        }
        (shift, first..self.run.size.min(first + self.chunk_cols))
    }
}

impl TileRows {
    #[inline(always)]
    fn step(&mut self, dim: &Dim, steps: usize) {
        self.offsets.advance(&dim.axis.strides, steps);
        self.row += dim.row_stride * steps;
    }
}

/// The dim to lay across the lanes, if rows are closer together than columns, or fit one vector.
/// It is counted from the innermost.
fn dim_to_cross(outer: &[Axis], run: &Axis, lanes: usize) -> Option<usize> {
    let fills = |dim: &Axis, least: usize| lanes > 1 && dim.size >= least;
    let dense = |dim: &Axis| run.strides[X] != 1 && dim.strides[X] == 1 && fills(dim, 3);
    let short = |dim: &Axis| run.size <= lanes && fills(dim, lanes / 2);
    let first = |test: &dyn Fn(&Axis) -> bool| outer.iter().rev().position(test);
    first(&|dim| dense(dim) && fills(dim, lanes / 2))
        .or_else(|| first(&short))
        .or_else(|| first(&dense))
}

fn widest_kept_row(operands: &Operands, lanes: usize, policy: TilePolicy) -> usize {
    match policy {
        TilePolicy::KeepsRow if lanes == MAX_LANES => KEPT_BYTES / operands[OUT].element_size,
        _ => KEPT_ROW,
    }
}
