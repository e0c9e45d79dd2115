//! Dims that a builder keeps until it meets a shape.

use std::sync::LazyLock;

use candle_core::shape::Dims;
use candle_core::{D, Result, Shape};

use crate::backend::{ensure, error};

/// Candle's `Dims` only tells its indices for a given shape. At this rank, the indices that count
/// from the start lie far from those that count from the end. An index just below it
/// passes for one from the end, so it is not near a size that might be given by mistake.
const PROBE_RANK: usize = 5903;
static PROBE: LazyLock<Shape> = LazyLock::new(|| vec![1; PROBE_RANK].into());

#[derive(Clone, Copy, Debug)]
pub enum Place {
    FromStart(usize),
    FromEnd(usize),
}

#[derive(Clone, Debug, Default)]
pub enum Reduced {
    #[default]
    Last,
    All,
    Listed(Vec<Place>),
    OutOfEveryRange,
}

impl Reduced {
    pub fn new(dims: impl Dims) -> Self {
        let place = |index| match index {
            _ if (PROBE_RANK / 2..PROBE_RANK).contains(&index) => {
                Place::FromEnd(PROBE_RANK - index)
            }
            _ => Place::FromStart(index),
        };
        match dims.to_indexes_internal(&PROBE, "") {
            Ok(indices) => Self::Listed(indices.into_iter().map(place).collect()),
            Err(_) => Self::OutOfEveryRange,
        }
    }

    /// Distinct indices into `dims`.
    pub fn resolve(&self, op: &'static str, dims: &[usize]) -> Result<Vec<usize>> {
        let out_of_range =
            |dim: &str| error(op, format!("{dim} is out of range for shape {dims:?}"));
        let places = match self {
            Self::Last => &[Place::FromEnd(1)][..],
            Self::All => return Ok((0..dims.len()).collect()),
            Self::Listed(places) => places,
            Self::OutOfEveryRange => return Err(out_of_range("the dim")),
        };
        let mut indices = Vec::with_capacity(places.len());
        for &place in places {
            let index = match place {
                Place::FromStart(index) if index < dims.len() => index,
                Place::FromEnd(back) if back <= dims.len() => dims.len() - back,
                Place::FromStart(index) => return Err(out_of_range(&format!("dim {index}"))),
                Place::FromEnd(back) => {
                    return Err(out_of_range(&format!("dim {:?}", D::Minus(back))));
                }
            };
            ensure!(
                op,
                !indices.contains(&index),
                "dim {index} of shape {dims:?} is given twice"
            );
            indices.push(index);
        }
        Ok(indices)
    }
}

/// The entries of `values` at the dims that are not reduced.
pub fn kept(values: &[usize], reduced: &[usize]) -> Vec<usize> {
    let dims = (0..values.len()).filter(|dim| !reduced.contains(dim));
    dims.map(|dim| values[dim]).collect()
}
