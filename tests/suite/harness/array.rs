//! Row-major arrays of f64, which is all that the reference knows of tensors.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

#[derive(Clone, Debug, Default)]
pub struct Array {
    pub dims: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn new(dims: &[usize], values: Vec<f64>) -> Self {
        assert_eq!(values.len(), dims.iter().product::<usize>(), "{dims:?}");
        let dims = dims.to_vec();
        Self { dims, values }
    }

    pub fn full(dims: &[usize], value: f64) -> Self {
        Self::new(dims, vec![value; dims.iter().product()])
    }

    pub fn from_fn(dims: &[usize], value: impl FnMut(usize) -> f64) -> Self {
        Self::new(dims, (0..dims.iter().product()).map(value).collect())
    }

    /// Converts on the host, so that none of Candle's GPU kernels stands between an op and its check.
    pub fn read(tensor: &Tensor) -> Result<Self> {
        if tensor.elem_count() == 0 {
            return Ok(Self::new(tensor.dims(), vec![]));
        }
        let host = tensor.detach().to_device(&Device::Cpu)?;
        let values = host.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?;
        Ok(Self::new(tensor.dims(), values))
    }

    pub fn to_tensor(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        if self.values.is_empty() {
            // Metal refuses to upload no bytes.
            return Ok(Tensor::zeros(&*self.dims, dtype, device)?);
        }
        let host = Tensor::from_slice(&self.values, &*self.dims, &Device::Cpu)?;
        Ok(host.to_dtype(dtype)?.to_device(device)?)
    }

    pub fn map(&self, f: impl Fn(f64) -> f64) -> Self {
        Self::from_fn(&self.dims, |i| f(self.values[i]))
    }

    pub fn pick(&self, indices: &[usize]) -> Vec<f64> {
        indices.iter().map(|&i| self.values[i]).collect()
    }

    pub fn broadcast(&self, dims: &[usize]) -> Self {
        Self::new(dims, self.pick(&broadcast_indices(&self.dims, dims)))
    }

    /// Undoes a broadcast as a gradient does.
    pub fn sum_to(&self, dims: &[usize]) -> Self {
        let mut sums = Self::full(dims, 0.0);
        for (i, value) in broadcast_indices(dims, &self.dims).iter().zip(&self.values) {
            sums.values[*i] += value;
        }
        sums
    }

    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        let strides = strides(&self.dims);
        let mut dims = self.dims.clone();
        dims[dim] = len;
        let indices = indices(start * strides[dim], &dims, &strides);
        Self::new(&dims, self.pick(&indices))
    }

    pub fn norm(&self) -> f64 {
        let finite = self.values.iter().filter(|v| v.is_finite());
        finite.map(|v| v * v).sum::<f64>().sqrt()
    }
}

pub fn strides(dims: &[usize]) -> Vec<usize> {
    (1..=dims.len())
        .map(|d| dims[d..].iter().product())
        .collect()
}

/// Where each element of a strided layout lies, in row-major order.
pub fn indices(start: usize, dims: &[usize], strides: &[usize]) -> Vec<usize> {
    let mut indices = vec![start];
    for (&len, &stride) in dims.iter().zip(strides) {
        let mut longer = Vec::with_capacity(indices.len() * len);
        for first in indices {
            longer.extend((0..len).map(|i| first + i * stride));
        }
        indices = longer;
    }
    indices
}

fn broadcast_indices(from: &[usize], to: &[usize]) -> Vec<usize> {
    let mut steps = vec![0; to.len() - from.len()];
    let own = from.iter().zip(strides(from));
    steps.extend(own.map(|(&len, stride)| if len == 1 { 0 } else { stride }));
    indices(0, to, &steps)
}

/// The indices of each row, where a row runs over the `reduced` dims.
pub fn rows(dims: &[usize], reduced: &[usize]) -> Vec<Vec<usize>> {
    let only = |inner: bool| -> Vec<usize> {
        let len = |d| {
            if reduced.contains(&d) == inner {
                dims[d]
            } else {
                1
            }
        };
        (0..dims.len()).map(len).collect()
    };
    let (outer, inner, strides) = (only(false), only(true), strides(dims));
    let starts = indices(0, &outer, &strides);
    let row = |start| indices(start, &inner, &strides);
    starts.into_iter().map(row).collect()
}
