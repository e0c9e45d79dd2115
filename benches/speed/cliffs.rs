//! A search for slow calls: seeded random shapes, layouts, options and ranges of values.

use crate::case::{Case, Op};
use crate::options::{OPTIONS, Opt};
use rand::prelude::*;

const OPS: [&str; 11] = [
    "softmax",
    "softmax",
    "backward",
    "loss",
    "loss-grad",
    "moments",
    "moments-backward",
    "logprobs",
    "rms",
    "layer-backward",
    "batch",
];

/// Each case has about this many elements.
pub fn draw(seed: u64, count: usize, elements: usize) -> Vec<Case> {
    let mut random = StdRng::seed_from_u64(seed);
    let names = std::iter::repeat_with(|| name(&mut random, elements));
    // Not every draw is a case: options and dims may not fit the op.
    names
        .filter_map(|name| name?.parse().ok())
        .take(count)
        .collect()
}

fn name(random: &mut StdRng, elements: usize) -> Option<String> {
    let (op, dtype) = (OPS.choose(random)?, ["f32", "f16", "bf16"].choose(random)?);
    let (rank, mut left) = (random.random_range(2..=4), elements);
    let mut shape = vec![];
    for _ in 1..rank {
        let size = (left as f64).powf(random.random_range(0.0..0.8)).ceil() as usize;
        shape.push(if random.random() {
            size.next_power_of_two()
        } else {
            size
        });
        left = (left / shape.last()?).max(1);
    }
    shape.push(left);
    shape.shuffle(random);
    let dims: Vec<_> = match random.random_bool(0.6) {
        true => vec![rank - 1],
        false => (0..rank).filter(|_| random.random()).collect(),
    };
    let join = |list: &[usize], separator| {
        list.iter()
            .map(usize::to_string)
            .collect::<Vec<_>>()
            .join(separator)
    };
    let mut name = format!("{op}:{dtype}:{}@{}", join(&shape, "x"), join(&dims, ","));

    let op: Op = name.parse::<Case>().ok()?.op;
    for _ in 0..random.random_range(0..=2) {
        let (option, word, _) = OPTIONS.iter().filter(|it| it.0.fits(op)).choose(random)?;
        name += &match option {
            Opt::Top | Opt::Tokens | Opt::Spread => {
                format!("/{word}={}", 1 << random.random_range(1..7))
            }
            _ => format!("/{word}"),
        };
    }
    Some(name)
}
