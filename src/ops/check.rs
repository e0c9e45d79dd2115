//! The checks that ops share. Each error says what it got and what it takes.

use std::borrow::Cow;

use candle_core::{CpuStorage, DType, Error, Layout, Result, Tensor};

use crate::backend::Backend;
use crate::error::{element_count, ensure, error};
use crate::job::View;
use crate::job::scaling::largest_scale;

pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64];
pub const CLASS_IDS: &[DType] = &[DType::U8, DType::U32, DType::I32, DType::I64];

#[inline]
pub fn dtype(op: &str, name: &str, got: DType, takes: &[DType]) -> Result<()> {
    match takes.contains(&got) {
        true => Ok(()),
        false => Err(wrong_dtype(op, name, got, takes)),
    }
}

#[cold]
fn wrong_dtype(op: &str, name: &str, got: DType, takes: &[DType]) -> Error {
    let mut names: Vec<_> = takes.iter().map(DType::as_str).collect();
    names.dedup();
    let (takes, got) = (names.join(" or "), got.as_str());
    error(op, format!("{name} must be {takes}, got {got}"))
}

/// f32 from a half, or a half from f32.
#[inline]
pub fn output_dtype(op: &str, input: DType, output: Option<DType>) -> Result<()> {
    let Some(output) = output else { return Ok(()) };
    let takes = match input {
        DType::F32 => &[DType::F32, DType::F16, DType::BF16][..],
        DType::F64 => &[DType::F64],
        half => &[half, DType::F32],
    };
    match takes.contains(&output) {
        true => Ok(()),
        false => {
            let name = format!("output_dtype for {} input", input.as_str());
            Err(wrong_dtype(op, &name, output, takes))
        }
    }
}

pub fn shape(op: &str, name: &str, got: &[usize], takes: &[usize]) -> Result<()> {
    ensure!(
        op,
        got == takes,
        "{name} must have shape {takes:?}, got {got:?}"
    );
    Ok(())
}

pub fn broadcasts(op: &str, name: &str, got: &[usize], to: &[usize]) -> Result<()> {
    let mut pairs = got.iter().rev().zip(to.iter().rev());
    let fits = got.len() <= to.len() && pairs.all(|(got, to)| got == to || *got == 1);
    ensure!(op, fits, "{name} must broadcast to {to:?}, got {got:?}");
    Ok(())
}

/// The tensor that an op reduces.
pub fn input<B: Backend>(op: &str, name: &str, view: View<B>) -> Result<()> {
    dtype(op, name, view.dtype(), FLOATS)?;
    element_count(op, view.dims()).map(drop)
}

/// The classes, and the dims before them.
pub fn classes_last<'a>(op: &str, logits: &'a [usize]) -> Result<(usize, &'a [usize])> {
    let split = logits.split_last().map(|(&classes, rows)| (classes, rows));
    split.ok_or_else(|| error(op, "the logits must have shape [.., classes], got a scalar"))
}

pub fn positive(op: &str, name: &str, value: impl Into<Option<f64>>) -> Result<()> {
    let value = value.into().unwrap_or(1.);
    ensure!(
        op,
        value.is_finite() && value > 0.,
        "{name} must be finite and positive, got {value}"
    );
    Ok(())
}

/// Any small scale is honoured, but a large one must fit the arithmetic on `input`.
#[inline]
pub fn scale(op: &str, scale: Option<f64>, input: DType) -> Result<()> {
    positive(op, "scale", scale)?;
    let (scale, most) = (scale.unwrap_or(1.), largest_scale(input));
    ensure!(
        op,
        scale <= most,
        "scale must be above 0 and at most {most:.1e} for {} input, got {scale:e}",
        input.as_str()
    );
    Ok(())
}

/// A factor that is 0, or would not round to 0 or to infinity in the arithmetic on `input`.
pub fn factor(op: &str, name: &str, value: f64, input: DType) -> Result<()> {
    let most = if input == DType::F64 { 1e300 } else { 1e30 };
    let least = if input == DType::F64 { 1e-300 } else { 1e-30 };
    ensure!(
        op,
        value == 0. || (least..=most).contains(&value.abs()),
        "{name} must be 0, or from {least:e} to {most:e} in size, for {} input, got {value:e}",
        input.as_str()
    );
    Ok(())
}

/// A float tensor given to a setter.
pub fn constant(op: &str, name: &str, tensor: &Tensor) -> Result<()> {
    dtype(op, name, tensor.dtype(), FLOATS)?;
    ensure!(
        op,
        !tensor.track_op(),
        "{name} is a constant, but got a tensor that tracks gradients: detach it"
    );
    Ok(())
}

/// The arguments of a backward pass through `input`, whose output had `dtype` and `dims`.
pub fn backward(op: &str, input: &Tensor, grad_out: &Tensor, out: (DType, &[usize])) -> Result<()> {
    dtype(op, "the upstream gradient", grad_out.dtype(), &[out.0])?;
    shape(op, "the upstream gradient", grad_out.dims(), out.1)?;
    let count = element_count(op, input.dims())?;
    ensure!(
        op,
        !input.device().is_cuda() || count <= u32::MAX as usize,
        "backward() on CUDA takes fewer than 2^32 elements, as Candle's own add does, got {count}"
    );
    Ok(())
}

/// Fails on the first id, in row-major order, that is neither a class nor ignored. It looks at a
/// GPU's ids only if it may `wait`. Each row has `per_row` of them.
pub fn ids<B: Backend>(
    (op, name): (&str, &str),
    ids: View<B>,
    per_row: usize,
    classes: usize,
    ignored: &[i64],
    wait: bool,
) -> Result<()> {
    let values = match ids.storage.on_host() {
        Some(values) => Cow::Borrowed(values),
        None if wait => Cow::Owned(ids.storage.to_cpu_storage()?),
        None => return Ok(()),
    };
    let bad = |id: i64| !(0..classes as i64).contains(&id) && !ignored.contains(&id);
    let found = match &*values {
        CpuStorage::U8(values) => find(values, ids.layout, bad),
        CpuStorage::U32(values) => find(values, ids.layout, bad),
        CpuStorage::I32(values) => find(values, ids.layout, bad),
        CpuStorage::I64(values) => find(values, ids.layout, bad),
        _ => None,
    };
    let Some((index, id)) = found else {
        return Ok(());
    };
    let row = index / per_row;
    let cause = format!("{name} id {id} in row {row} is out of range for {classes} classes");
    Err(error(op, cause))
}

/// The row-major index and the value of the first element that is `bad`.
pub fn find<T: Copy + Into<V>, V: Copy>(
    values: &[T],
    layout: &Layout,
    bad: impl Fn(V) -> bool,
) -> Option<(usize, V)> {
    if let Some((start, end)) = layout.contiguous_offsets() {
        // With no early exit, the compiler makes vectors of the usual case.
        let values = values.get(start..end).unwrap_or_default().iter();
        if !values.fold(false, |any, &value| any | bad(value.into())) {
            return None;
        }
    }
    let position = |mut index: usize| {
        let mut position = layout.start_offset();
        for (size, stride) in layout.dims().iter().zip(layout.stride()).rev() {
            position += index % size * stride;
            index /= size;
        }
        position
    };
    (0..layout.shape().elem_count())
        .map(|index| (index, values[position(index)].into()))
        .find(|&(_, value)| bad(value))
}

/// Candle checks this before it calls an op, but its error would not name the argument.
pub fn same_device<const N: usize>(
    op: &str,
    input: &Tensor,
    others: [(&str, &Tensor); N],
) -> Result<()> {
    let here = input.device().location();
    for (name, other) in others {
        let there = other.device().location();
        if there != here {
            return Err(crate::error::elsewhere(op, name, &there, &here));
        }
    }
    Ok(())
}
