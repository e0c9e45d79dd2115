//! Classes sharded over ranks, with a thread a rank and a collective that goes through the host.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F16, F32, F64, U32};
use candle_core::{Device, Error, Tensor};
use candle_fused::{Collective, CrossEntropy, LinearCrossEntropy};

use crate::harness::{Backend, Case, Draw, Failures, Input, Stage, Want, bits, compare, refused};
use crate::ops::{LinearCase, LossCase};

on_every_backend!(
    the_loss_over_drawn_shards,
    the_linear_loss_over_drawn_shards,
    every_option_over_uneven_shards,
    ranks_exchange_a_few_numbers_a_row,
    arguments_are_checked_before_the_first_collective,
    a_failing_collective_is_an_error,
);

/// Each exchange is a barrier. A rank that stops hangs up, so the others fail rather than wait.
struct Threads {
    rank: usize,
    to: Vec<Sender<Tensor>>,
    from: Mutex<Vec<Receiver<Tensor>>>,
    numbers_sent: AtomicUsize,
}

impl Threads {
    fn group(ranks: usize) -> Vec<Arc<Self>> {
        let mut to: Vec<Vec<_>> = vec![vec![]; ranks];
        let mut from: Vec<Vec<_>> = (0..ranks).map(|_| vec![]).collect();
        for pair in 0..ranks * ranks {
            let (sender, receiver) = channel();
            to[pair / ranks].push(sender);
            from[pair % ranks].push(receiver);
        }
        let member = |(rank, (to, from))| {
            Arc::new(Self {
                rank,
                to,
                from: Mutex::new(from),
                numbers_sent: 0.into(),
            })
        };
        to.into_iter().zip(from).enumerate().map(member).collect()
    }

    fn exchange(&self, part: &Tensor) -> candle_core::Result<Tensor> {
        self.numbers_sent.fetch_add(part.elem_count(), Relaxed);
        let (part, hung_up) = (part.to_device(&Device::Cpu)?, || {
            Error::msg("a rank hung up")
        });
        for to in &self.to {
            to.send(part.clone()).map_err(|_| hung_up())?;
        }
        let from = self.from.lock().map_err(|_| hung_up())?;
        let parts: Result<Vec<_>, _> = from.iter().map(Receiver::recv).collect();
        Tensor::stack(&parts.map_err(|_| hung_up())?, 0)
    }
}

impl std::fmt::Debug for Threads {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "rank {}", self.rank)
    }
}

impl Collective for Threads {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&self, part: &Tensor) -> candle_core::Result<Tensor> {
        self.exchange(part)?.to_device(part.device())
    }

    fn all_reduce(&self, part: &Tensor) -> candle_core::Result<Tensor> {
        let sum = self.exchange(part)?.to_dtype(F64)?.sum(0)?;
        sum.to_dtype(part.dtype())?.to_device(part.device())
    }
}

/// A case of the whole loss, which can give each rank its part.
pub trait Shardable: Case {
    fn shard(&self, group: Arc<dyn Collective>, classes: &[usize]) -> Box<dyn Case>;

    /// The dim along which a result is sharded, or `None` if every rank holds all of it.
    fn sharded_dim(&self, result: &Want) -> Option<usize>;
}

fn part(input: &Input, dim: usize, classes: &[usize], rank: usize) -> Input {
    let array = input
        .array
        .narrow(dim, classes[..rank].iter().sum(), classes[rank]);
    Input {
        array,
        ..input.clone()
    }
}

impl Shardable for LossCase {
    fn shard(&self, group: Arc<dyn Collective>, classes: &[usize]) -> Box<dyn Case> {
        let (mut case, dim) = (self.clone(), self.class_dim());
        case.logits = part(&self.logits, dim, classes, group.rank());
        if self.targets.dtype.is_float() {
            case.targets = part(&self.targets, dim, classes, group.rank());
        }
        case.options.sharded = Some((group, classes.to_vec()));
        Box::new(case)
    }

    fn sharded_dim(&self, result: &Want) -> Option<usize> {
        result
            .name
            .starts_with("gradient")
            .then(|| self.class_dim())
    }
}

impl Shardable for LinearCase {
    fn shard(&self, group: Arc<dyn Collective>, classes: &[usize]) -> Box<dyn Case> {
        let mut case = self.clone();
        case.weight = part(&self.weight, 0, classes, group.rank());
        case.bias = self
            .bias
            .as_ref()
            .map(|bias| part(bias, 0, classes, group.rank()));
        case.options.sharded = Some((group, classes.to_vec()));
        Box::new(case)
    }

    fn sharded_dim(&self, result: &Want) -> Option<usize> {
        result.name.starts_with("weight").then_some(0)
    }
}

/// Joins the results of all ranks, which lie on the host, and compares them with those of the whole.
pub fn compare_ranks(whole: &dyn Shardable, wants: &[Want], ranks: &[Vec<Tensor>]) -> Result<()> {
    let mut joined = vec![];
    for (index, want) in wants.iter().enumerate() {
        let parts: Vec<_> = ranks.iter().map(|results| results[index].clone()).collect();
        joined.push(match whole.sharded_dim(want) {
            Some(dim) => Tensor::cat(&parts, dim)?,
            None => {
                let first = bits(&parts[..1])?;
                ensure!(
                    bits(&parts)? == first.repeat(parts.len()),
                    "the ranks differ in the {}",
                    want.name
                );
                parts[0].clone()
            }
        });
    }
    compare(&joined, wants)
}

pub fn run_to_host(case: &dyn Case, device: &Device) -> Result<Vec<Tensor>> {
    let results = case.prepare(&mut Stage::new(device))?()?;
    let to_host = |result: &Tensor| {
        crate::harness::Array::read(result)?.to_tensor(result.dtype(), &Device::Cpu)
    };
    results.iter().map(to_host).collect()
}

fn check_sharded(b: &Backend, whole: &dyn Shardable, classes: &[usize]) -> Result<()> {
    let wants = whole.wants();
    let outcome = b.thinned(classes[0]).each_strategy(&|b| {
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let spawn = |member| {
                scope.spawn(move || {
                    b.enter(|| run_to_host(&*whole.shard(member, classes), &b.device))
                })
            };
            let threads: Vec<_> = Threads::group(classes.len())
                .into_iter()
                .map(|member| spawn(member))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no rank panics"))
                .collect()
        });
        let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let errors: std::collections::BTreeSet<_> =
            errors.map(|error| format!("{error:#}")).collect();
        ensure!(errors.is_empty(), "{errors:?}");
        compare_ranks(
            whole,
            &wants,
            &Vec::from_iter(outcomes.into_iter().flatten()),
        )
    });
    outcome.with_context(|| format!("shards {classes:?} of {}", whole.describe()))
}

/// Uneven, and now and then empty.
fn draw_shards(draw: &mut Draw, classes: usize) -> Vec<usize> {
    let mut ends = vec![0, classes];
    for _ in 1..draw.one_of(&[1, 2, 2, 3, 3, 8]) {
        let end = if draw.chance(0.2) {
            draw.one_of(&ends)
        } else {
            draw.between(0, classes)
        };
        ends.push(end);
    }
    ends.sort_unstable();
    ends.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

fn the_loss_over_drawn_shards(b: &Backend) -> Result<()> {
    b.property(150, &|draw| {
        let case = LossCase::random(draw);
        check_sharded(
            b,
            &case,
            &draw_shards(draw, case.logits.dims()[case.class_dim()]),
        )
    })
}

fn the_linear_loss_over_drawn_shards(b: &Backend) -> Result<()> {
    b.property(60, &|draw| {
        let case = LinearCase::random(draw);
        check_sharded(
            &b.planned(),
            &case,
            &draw_shards(draw, case.weight.dims()[0]),
        )
    })
}

fn every_option_over_uneven_shards(b: &Backend) -> Result<()> {
    let (draw, mut failures) = (&mut Draw::new(b, 0), Failures::default());
    let b = b.planned();
    for classes in [
        &[61][..],
        &[60, 1],
        &[0, 61],
        &[17, 0, 44],
        &[9, 1, 0, 13, 2, 30, 6, 0],
    ] {
        for dtype in [F32, draw.one_of(&[F16, BF16])] {
            let loss = LossCase::with_every_option(draw, 9, 61, dtype);
            failures.note(check_sharded(&b, &loss, classes));
            failures.note(check_sharded(&b, &loss.with_probabilities(draw), classes));
            let mut linear = LinearCase::with_every_option(draw, [b.size(90, 20), 8, 61], dtype);
            linear.scratch_bytes = Some(draw.one_of(&[256, 4096]));
            failures.note(check_sharded(&b, &linear, classes));
        }
    }
    failures.finish()
}

fn ranks_exchange_a_few_numbers_a_row(b: &Backend) -> Result<()> {
    let (rows, width, classes) = (70, 8, 500);
    let member = Threads::group(1).remove(0);
    let sent = || member.numbers_sent.swap(0, Relaxed);
    let (op, ids) = (
        CrossEntropy::new().sharded(member.clone(), &[classes]),
        b.full(&[rows], 3., U32)?,
    );
    op.loss_and_grad(&b.full(&[rows, classes], 0., F32)?, &ids)?;
    assert_eq!(sent(), rows * 5);
    let (hidden, weight) = (
        b.full(&[rows, width], 0., F32)?,
        b.full(&[classes, width], 0., F32)?,
    );
    let op = LinearCrossEntropy::new(op).scratch_bytes(16 * classes * 4);
    op.loss_and_grads(&hidden, &weight, &ids)?;
    assert_eq!(sent(), rows * 5 + rows * width);
    hidden.apply_op3(&weight, &ids, op)?;
    assert_eq!(sent(), rows * 5);
    Ok(())
}

fn arguments_are_checked_before_the_first_collective(b: &Backend) -> Result<()> {
    let member = Threads::group(2).remove(1);
    let over = |classes: &[usize]| CrossEntropy::new().sharded(member.clone(), classes);
    let (logits, weight) = (b.full(&[2, 3], 0., F32)?, b.full(&[3, 3], 0., F32)?);
    let (ids, three) = (b.tensor(&[2], &[0., 7.], U32)?, b.full(&[3], 1., F32)?);
    for (op, ids, words) in [
        (over(&[3]), &ids, ["each of the 2 ranks", "got [3]"]),
        (over(&[3, 5]), &ids, ["rank 1 must hold 5 classes", "got 3"]),
        (over(&[usize::MAX, 3]), &ids, ["size", "overflows"]),
        (
            over(&[5, 3]).class_weights(&three),
            &ids,
            ["class_weights must have shape [8]", "got [3]"],
        ),
        (
            over(&[5, 3]).label_smoothing(2.),
            &ids,
            ["label_smoothing", "got 2"],
        ),
        (
            over(&[5, 3]),
            &ids.narrow(0, 0, 1)?,
            ["class ids", "got [1]"],
        ),
        (
            over(&[4, 3]).check_targets(),
            &ids,
            ["id 7 in row 1", "7 classes"],
        ),
    ] {
        refused(op.loss_and_grad(&logits, ids), &words);
        refused(logits.apply_op2(ids, op.clone()), &words);
        refused(
            LinearCrossEntropy::new(op).loss_and_grads(&logits, &weight, ids),
            &words,
        );
    }
    // This rank's own shard would fit, but every rank must come to the same verdict.
    let short = LinearCrossEntropy::new(over(&[5000, 3])).scratch_bytes(1000);
    refused(
        short.loss_and_grads(&logits, &weight, &ids),
        &["scratch_bytes"],
    );
    assert_eq!(member.numbers_sent.load(Relaxed), 0);
    Ok(())
}

fn a_failing_collective_is_an_error(b: &Backend) -> Result<()> {
    /// Answers with one rank's part, whatever is asked.
    #[derive(Debug)]
    struct Echo;

    impl Collective for Echo {
        fn rank(&self) -> usize {
            0
        }

        fn world_size(&self) -> usize {
            2
        }

        fn all_gather(&self, part: &Tensor) -> candle_core::Result<Tensor> {
            part.unsqueeze(0)
        }

        fn all_reduce(&self, part: &Tensor) -> candle_core::Result<Tensor> {
            Ok(part.clone())
        }
    }

    let (logits, ids) = (b.full(&[2, 3], 0., F32)?, b.full(&[2], 0., U32)?);
    let loss = |group| logits.apply_op2(&ids, CrossEntropy::new().sharded(group, &[3, 3]));
    refused(
        loss(Arc::new(Echo)),
        &[
            "cross_entropy: the result of all_gather",
            "[2, 2, 5]",
            "got [1, 2, 5]",
        ],
    );
    let abandoned = Threads::group(2).remove(0);
    refused(loss(abandoned), &["a rank hung up"]);
    Ok(())
}
