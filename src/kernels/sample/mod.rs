//! Draws a token from each row of logits, by the steps of the manual's "Sampler". A row has at most
//! 2^31 columns, and a list fewer than 2^31 entries.
//!
//! A token's score is its logit after the bitmask, the bias and the penalties, or −inf if it is
//! dropped. Dividing by the temperature keeps their order, so each filter is a threshold on scores.
//! If `OUT` is bound, it gets the probabilities as f32.

mod cpu;
pub mod gpu;

use crate::job::description::kernel;
use crate::job::fields::fields;

fields! {
    Setting {
        /// For all rows, unless its slot is bound.
        value: f64,
        /// A row whose own value lies outside these is spoilt.
        least: f64,
        most: f64,
    }
}

kernel! {
    operands {
        /// u32 or i32: the row's words.
        ALLOWED: PerRow,
        /// u32 or i64, and any float: the row's lists.
        BIAS_IDS: PerRow,
        BIAS_VALUES: PerRow,
        PROMPT: PerRow,
        GENERATED: PerRow,
        /// Any floats, in the order of `settings`.
        UNIFORM: PerRow,
        REPETITION: PerRow,
        FREQUENCY: PerRow,
        PRESENCE: PerRow,
        TEMPERATURE: PerRow,
        TOP_P: PerRow,
        MIN_P: PerRow,
        /// u32.
        TOP_K: PerRow,
        /// u32 and f32.
        TOKENS: Results,
        LOGPROBS: Results,
        /// Where each token occurs in the lists.
        OCCURRENCES: Scratch,
    }
    constants {
        SETTINGS = TOP_K - UNIFORM,
        /// On CUDA, the row is held as f32, which lists can then change.
        WITH_F32_ROW = 1,
        /// The bins of each round of a GPU's radix select.
        BINS = 64,
        /// On CUDA: a block, the tokens that a thread takes in one step, and the block's histogram and
        /// each of its messages in shared memory.
        BLOCK_THREADS = 512,
        STEP_TOKENS = 4,
        HISTOGRAM_BYTES = BINS * 32 * 8,
        MESSAGE_BYTES = BINS * 8 + 32,
    }
    options {
        settings: [Setting; SETTINGS],
        top_k: u32,
        /// The tokens from this one on are past the bitmask or the row.
        candidates: u32,
        /// The lengths of the lists. An empty one is not bound.
        biases: u32,
        prompt: u32,
        generated: u32,
        /// The rest is set for a GPU. The best token's probability, in the units of its sums.
        mass_unit: f64,
        /// Each thread's packs, the warps of a row that have only candidates, and the rows that the grid
        /// takes before its blocks go on to further ones.
        steps: u32,
        full_warps: u32,
        rows_at_once: usize,
        /// A token's word in `OCCURRENCES` has twice its count in `GENERATED`, plus 1 if it is in
        /// `PROMPT`, under `count_mask`. The word `bias_plane` further on has 1 plus its last place in
        /// `BIAS_IDS`, from bit `bias_shift` up. Those are one word wherever both fit.
        has_lists: bool,
        count_mask: u32,
        bias_shift: u32,
        bias_plane: usize,
    }
}
