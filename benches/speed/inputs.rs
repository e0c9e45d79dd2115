//! Random inputs. Each is a view of a buffer made once, since making them takes longer than timing.

use crate::case::{Case, Logits, Op};
use crate::norm::Norm;
use crate::options::Opt;
use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use std::collections::HashMap;

const STANDARD_DEVIATION: f32 = 3.0;
const MOST_VIEWS: usize = 512;
/// Candle's own CUDA ops, which make the inputs, never return from twice as many.
const MOST_ELEMENTS: usize = 1 << 31;

/// The tensors of one case. Calls take the views in turn, so that none finds its input in L2.
#[derive(Clone)]
pub struct Inputs {
    pub views: Vec<Tensor>,
    /// A second tensor for each view: the upstream gradient, a residual, or a linear layer's weight.
    pub seconds: Vec<Tensor>,
    pub targets: Option<Tensor>,
    /// Whether each call makes its arguments contiguous first.
    pub packs: bool,
}

impl Inputs {
    pub fn laid_out(&self, argument: &Tensor) -> Result<Tensor> {
        Ok(if self.packs {
            argument.contiguous()?
        } else {
            argument.clone()
        })
    }

    pub fn view(&self, index: usize) -> Result<Tensor> {
        self.laid_out(&self.views[index])
    }

    pub fn targets(&self) -> Result<&Tensor> {
        self.targets.as_ref().context("this case has no targets")
    }
}

pub struct Buffers {
    device: Device,
    by_dtype: HashMap<(DType, bool), Tensor>,
}

impl Buffers {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            by_dtype: HashMap::new(),
        }
    }

    /// The memory that the views of a small input cover: several times the L2 cache.
    pub fn rotation_bytes(&self) -> usize {
        match self.device {
            Device::Cpu => rayon::current_num_threads() * (4 << 20),
            _ => 256 << 20,
        }
    }

    pub fn inputs(&mut self, case: &Case) -> Result<Inputs> {
        let (mut views, seconds, targets) = match case.op {
            Op::Linear | Op::LinearBackward | Op::LinearTrain => {
                let (tokens, width, classes) = (case.shape[0], case.shape[1], case.shape[2]);
                let hidden = self.views(case, &[tokens, width], false)?.swap_remove(0);
                let weight = self.views(case, &[classes, width], true)?.swap_remove(0);
                // The logits then spread as the other cases' do.
                let scale = 1.0 / (f64::from(STANDARD_DEVIATION) * (width as f64).sqrt());
                let targets = self.class_ids(classes, vec![tokens])?;
                let percent = case.options.value(Opt::Ignored).unwrap_or(0);
                let mut ids = targets.to_vec1::<u32>()?;
                ids.iter_mut()
                    .enumerate()
                    .filter(|it| it.0 % 100 + percent >= 100)
                    .for_each(|it| *it.1 = u32::MAX);
                (
                    vec![hidden],
                    vec![(weight * scale)?],
                    Some(Tensor::new(ids, &self.device)?),
                )
            }
            Op::Backward | Op::NormBackward(_) | Op::Norm(Norm::ResidualRms) => {
                let upstream = self.views(case, &case.shape, true)?;
                (self.views(case, &case.shape, false)?, upstream, None)
            }
            Op::LogProbs(logits) => {
                let random = self.views(case, &case.shape, false)?;
                let tokens = self.class_ids(case.width(), vec![case.rows(), case.tokens()])?;
                (patterned(random, logits)?, vec![], Some(tokens))
            }
            Op::Sample(_, logits) => (
                patterned(self.views(case, &case.shape, false)?, logits)?,
                vec![],
                None,
            ),
            Op::Loss | Op::LossGrad => {
                let ids = self.class_ids(case.width(), case.row_shape())?;
                let targets = match case.probability_dtype() {
                    Some(dtype) => Tensor::rand(
                        0f32,
                        2.0 / case.width() as f32,
                        &case.shape[..],
                        &self.device,
                    )?
                    .to_dtype(dtype)?,
                    None if case.options.has(Opt::U8Ids) => ids.to_dtype(DType::U8)?,
                    None => ids,
                };
                (self.views(case, &case.shape, false)?, vec![], Some(targets))
            }
            _ => (self.views(case, &case.shape, false)?, vec![], None),
        };
        for view in &mut views {
            *view = with_options(case, view)?;
        }
        Ok(Inputs {
            packs: false,
            views,
            seconds,
            targets,
        })
    }

    fn views(&mut self, case: &Case, shape: &[usize], second: bool) -> Result<Vec<Tensor>> {
        let len: usize = shape.iter().product();
        let end = len.saturating_add(case.offset);
        ensure!(end <= MOST_ELEMENTS, "an input takes at most 2^31 elements");
        let step = end.next_multiple_of(256);
        let rotation = self.rotation_bytes() / case.dtype.size_in_bytes();
        let count = rotation.div_ceil(step).min(MOST_VIEWS);

        let dtype = if second {
            case.output_dtype()
        } else {
            case.dtype
        };
        let key = (dtype, second);
        if self.by_dtype.get(&key).map_or(0, Tensor::elem_count) < step * count {
            self.by_dtype.remove(&key);
            let len = (step * count).next_multiple_of(rotation);
            let values = Tensor::randn(0f32, STANDARD_DEVIATION, len, &self.device)?;
            self.by_dtype.insert(key, values.to_dtype(dtype)?);
        }
        let buffer = &self.by_dtype[&key];
        let view = |i| {
            buffer
                .narrow(0, i * step + case.offset, len)?
                .reshape(shape)
        };
        Ok((0..count).map(view).collect::<Result<_, _>>()?)
    }

    fn class_ids(&self, classes: usize, shape: Vec<usize>) -> Result<Tensor> {
        // The generator may return its upper bound, which must stay a valid id when truncated.
        let ids = Tensor::rand(0f32, classes as f32 * 0.9999, shape, &self.device)?;
        Ok(ids.to_dtype(DType::U32)?)
    }
}

fn patterned(random: Vec<Tensor>, logits: Logits) -> Result<Vec<Tensor>> {
    let (first, width) = (&random[0], random[0].dim(1)?);
    // What to keep of the random values, and what to add at each class of a row of some width.
    let (kept, added): (f64, fn(usize, usize) -> f32) = match logits {
        Logits::Random => return Ok(random),
        Logits::Banned => (1.0, |class, _| f32::from(class % 97 == 0).ln()),
        Logits::Sorted => (0.0, |class, width| 24.0 * class as f32 / width as f32),
        Logits::Tied => (0.0, |_, _| 1.0),
        Logits::Flat => (0.01, |_, _| 0.0),
        Logits::Peaked => (5.0, |_, _| 0.0),
    };
    let row = (0..width).map(|class| added(class, width));
    let row = Tensor::from_iter(row, first.device())?.to_dtype(first.dtype())?;
    let view = |xs| Ok(Tensor::affine(xs, kept, 0.0)?.broadcast_add(&row)?);
    random.iter().map(view).collect()
}

/// The values with the case's spread, in its layout.
fn with_options(case: &Case, view: &Tensor) -> Result<Tensor> {
    let (mut view, last) = (view.clone(), view.rank() - 1);
    for option in case.options.iter() {
        view = match option {
            Opt::Spread => (view * case.options.value(option).unwrap_or(1) as f64)?,
            Opt::Transposed => view.t()?.contiguous()?.t()?,
            Opt::Reversed => {
                let order: Vec<_> = (0..=last).rev().collect();
                view.permute(&order[..])?.contiguous()?.permute(order)?
            }
            Opt::Narrowed => {
                view.contiguous()?
                    .pad_with_zeros(last, 0, 1)?
                    .narrow(last, 0, view.dim(last)?)?
            }
            _ => view,
        };
    }
    Ok(view)
}
