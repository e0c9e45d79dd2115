//! `out = scale · factor · x`, from any float dtype to any other. Integers are copied to i64 instead, or to u8
//! as 0 and 1.

mod cpu;
pub mod gpu;

use crate::job::description::kernel;

kernel! {
    operands {
        /// Class ids. A row whose id is ignored becomes zeros.
        TARGETS: PerRow,
        /// One accumulator.
        FACTOR: Table,
    }
    constants {}
    options {
        /// Adds to what `OUT` holds, and rounds once.
        accumulate: bool,
        scale: f64,
        ignored: [i64; 2],
    }
}

impl Options {
    pub fn copy() -> Self {
        Self {
            scale: 1.,
            ..Self::default()
        }
    }
}
