//! What a server reports of `z = softcap(x) / temperature`. A row has at most `u32::MAX` columns.

mod cpu;
pub mod gpu;

use crate::job::description::kernel;
use crate::job::scaling::Scaling;

pub const MAX_TOP_K: usize = 1024;

kernel! {
    operands {
        /// u32 or i64: the row's `tokens` ids.
        TOKENS: PerRow,
        /// Any float, in place of `before` and `unit`. 0 counts as 1.
        TEMPERATURES: PerRow,
        /// Accumulators. Both must be bound.
        LOG_SUM_EXP: Results,
        ENTROPY: Results,
        /// Accumulators and u32, `[rows, tokens]`.
        TOKEN_LOGPROBS: Results,
        TOKEN_RANKS: Results,
        /// Accumulators and u32, `[rows, top_k]`.
        TOP_LOGPROBS: Results,
        TOP_IDS: Results,
        /// For the launches after a walk: the max of each chunk of a row, and what turns a logit into its log-probability.
        CHUNK_MAXIMA: Scratch,
        FINISHED_ROWS: Scratch,
    }
    constants {
        /// The tokens of a row that one GPU walk takes, and that one launch sorts.
        TOKENS_AT_ONCE = 4,
        SORTED_TOKENS = 255,
        /// The consecutive logits that a thread takes after the walk, on CUDA.
        RUN = 8,
        FINISHED_ROW_VALUES = 4,
    }
    options {
        /// Of the cap alone.
        scaling: Scaling,
        /// What the capped logits are multiplied by, before and after their max is subtracted.
        before: f64,
        unit: f64,
        tokens: usize,
        top_k: u32,
        /// Set for each GPU launch: the columns of a chunk, the candidates for the top k that a block has
        /// room for, and the first token that it takes.
        chunk: u32,
        top_k_capacity: u32,
        first_token: usize,
    }
}
