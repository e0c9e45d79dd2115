//! The memory of a job's operands, read and written as vectors of the wide type.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use candle_core::{CpuStorage, DType, Error, Result, WithDType};
use half::{bf16, f16};

use super::simd::{MAX_LANES, Vector};
use crate::backend::error;
use crate::job::kernels::OUT;
use crate::job::{Memory, Operand, SLOTS};

pub fn allocate(dtype: DType, len: usize) -> Result<CpuStorage> {
    Ok(match dtype {
        DType::U32 => CpuStorage::U32(uninitialised(len)?),
        DType::I64 => CpuStorage::I64(uninitialised(len)?),
        DType::BF16 => CpuStorage::BF16(uninitialised(len)?),
        DType::F16 => CpuStorage::F16(uninitialised(len)?),
        DType::F32 => CpuStorage::F32(uninitialised(len)?),
        DType::F64 => CpuStorage::F64(uninitialised(len)?),
        _ => return Err(Error::msg("no kernel writes this dtype")),
    })
}

fn uninitialised<T: WithDType>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(Error::msg)?;
    #[cfg(target_os = "linux")]
    ask_for_huge_pages(values.spare_capacity_mut());
    // SAFETY: the room is there, and as with Candle's own `alloc_uninit`, each element is written
    // (here through a raw pointer) before anything reads it.
    unsafe { values.set_len(len) };
    Ok(values)
}

/// A large block comes fresh from the system, and faulting it in 4 KiB at a time takes several
/// times as long as any kernel.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages<T>(room: &mut [MaybeUninit<T>]) {
    use std::ffi::{c_int, c_void};

    const HUGE_PAGE: usize = 2 << 20;
    const MADV_HUGEPAGE: c_int = 14;
    unsafe extern "C" {
        fn madvise(address: *mut c_void, len: usize, advice: c_int) -> c_int;
    }

    let start = room.as_mut_ptr().cast::<c_void>();
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let len = size_of_val(room).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies in `room`. The advice changes no contents, and may be refused.
        unsafe { madvise(start.byte_add(skipped), len, MADV_HUGEPAGE) };
    }
}

/// Where the lanes of a sequence of vectors lie in an operand, in elements.
#[derive(Clone, Copy)]
pub struct Grid {
    pub start: usize,
    pub lane_stride: usize,
    pub vector_stride: usize,
    /// The lanes in use in each vector but the last, and in the last.
    pub lanes: usize,
    pub last_lanes: usize,
}

impl Grid {
    #[inline(always)]
    pub fn new(start: usize, (lanes, lane_stride): (usize, usize), vector_stride: usize) -> Self {
        Self {
            start,
            lane_stride,
            vector_stride,
            lanes,
            last_lanes: lanes,
        }
    }
}

/// The storage of one operand. Every access is checked against its length.
#[derive(Clone, Copy)]
pub struct Array {
    data: *mut u8,
    len: usize,
    writable: bool,
    pub dtype: DType,
    pub offset: usize,
    pub step: usize,
}

pub struct Operands<'a> {
    arrays: [Option<Array>; SLOTS],
    borrowed: PhantomData<&'a mut CpuStorage>,
}

// SAFETY: the storage stays borrowed, and threads share only what is read. The elements of an
// output do not overlap, and the walk gives each row and tile to one thread at a time.
unsafe impl Sync for Operands<'_> {}

/// Evaluates `$body` with `$values` as the storage's vector, or gives `None`.
macro_rules! with_values {
    ($storage:expr, |$values:ident| $body:expr) => {
        with_values!($storage, $values, $body, U8 U32 I32 I64 BF16 F16 F32 F64)
    };
    ($storage:expr, $values:ident, $body:expr, $($dtype:ident)+) => {
        match $storage {
            $(CpuStorage::$dtype($values) => Some($body),)+
            _ => None,
        }
    };
}

impl<'a> Operands<'a> {
    pub fn new(op: &str, operands: &'a mut [Option<Operand<CpuStorage>>; SLOTS]) -> Result<Self> {
        let mut arrays: [Option<Array>; SLOTS] = [None; SLOTS];
        // Backwards, so that an input in place finds its output.
        for (slot, operand) in operands.iter_mut().enumerate().rev() {
            let Some(operand) = operand else { continue };
            let found = match &mut operand.memory {
                Memory::Read(storage) => {
                    with_values!(storage, |values| (values.as_ptr() as *mut u8, values.len()))
                }
                Memory::Write(storage) => {
                    with_values!(storage, |values| (values.as_mut_ptr().cast(), values.len()))
                }
                Memory::InPlace => arrays[OUT].map(|out| (out.data, out.len)),
                Memory::Index => Some((std::ptr::null_mut(), 0)),
            };
            let dtype = operand.dtype;
            let (data, len) = found.ok_or_else(|| error(op, format!("cannot read {dtype:?}")))?;
            arrays[slot] = Some(Array {
                data,
                len,
                writable: matches!(operand.memory, Memory::Write(_)),
                dtype,
                offset: operand.offset,
                step: operand.step,
            });
        }
        let borrowed = PhantomData;
        Ok(Self { arrays, borrowed })
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&Array> {
        self.arrays[slot].as_ref()
    }

    #[inline(always)]
    pub fn has(&self, slot: usize) -> bool {
        self.arrays[slot].is_some()
    }
}

impl std::ops::Index<usize> for Operands<'_> {
    type Output = Array;

    #[inline(always)]
    fn index(&self, slot: usize) -> &Array {
        self.get(slot).expect("the kernel's contract binds it")
    }
}

impl Array {
    /// Entry `index` of a table.
    #[inline(always)]
    pub fn entry(&self, index: usize) -> f64 {
        self.float(self.offset + index * self.step)
    }

    #[inline(always)]
    pub fn float(&self, at: usize) -> f64 {
        match self.dtype {
            DType::F32 => self.element::<f32>(at).into(),
            DType::F64 => self.element(at),
            DType::F16 => self.element::<f16>(at).into(),
            _ => self.element::<bf16>(at).into(),
        }
    }

    #[inline(always)]
    pub fn integer(&self, at: usize) -> i64 {
        match self.dtype {
            DType::U32 => self.element::<u32>(at).into(),
            DType::I64 => self.element(at),
            DType::I32 => self.element::<i32>(at).into(),
            _ => self.element::<u8>(at).into(),
        }
    }

    #[inline(always)]
    pub fn set_float(&self, at: usize, value: f64) {
        match self.dtype {
            DType::F32 => self.set(at, value as f32),
            DType::F64 => self.set(at, value),
            DType::F16 => self.set(at, f16::from_f64(value)),
            _ => self.set(at, bf16::from_f64(value)),
        }
    }

    #[inline(always)]
    fn element<T: WithDType>(&self, at: usize) -> T {
        assert!(self.dtype == T::DTYPE && at < self.len);
        // SAFETY: the element is there, and has this type.
        unsafe { self.data.cast::<T>().add(at).read() }
    }

    #[inline(always)]
    pub fn set<T: WithDType>(&self, at: usize, value: T) {
        assert!(self.writable && self.dtype == T::DTYPE && at < self.len);
        // SAFETY: the element is there, has this type, and belongs to this thread's rows.
        unsafe { self.data.cast::<T>().add(at).write(value) }
    }

    /// Fills all of `vectors`, with some value of the operand or 0 in the lanes not in use.
    #[inline(always)]
    pub fn read<V: Vector>(&self, grid: Grid, vectors: &mut [MaybeUninit<V>]) {
        V::enable(
            #[inline(always)]
            || match self.dtype {
                DType::F32 => self.read_as::<f32, V>(grid, vectors),
                DType::F16 => self.read_as::<f16, V>(grid, vectors),
                DType::BF16 => self.read_as::<bf16, V>(grid, vectors),
                DType::F64 if V::IS_F64 => self.read_as::<f64, V>(grid, vectors),
                _ => self.read_as::<u8, V>(grid, vectors),
            },
        )
    }

    /// Writes `factor · vectors`.
    #[inline(always)]
    pub fn write<V: Vector>(&self, grid: Grid, vectors: &[V], factor: V) {
        V::enable(
            #[inline(always)]
            || match self.dtype {
                DType::F32 => self.write_as::<f32, V>(grid, vectors, factor),
                DType::F64 if V::IS_F64 => self.write_as::<f64, V>(grid, vectors, factor),
                DType::F16 => self.write_as::<f16, V>(grid, vectors, factor),
                _ => self.write_as::<bf16, V>(grid, vectors, factor),
            },
        )
    }

    /// The first element of a grid of `vectors`, all of which is checked to lie in the storage.
    #[inline(always)]
    fn first<T: WithDType, V: Vector>(&self, grid: Grid, vectors: usize) -> *mut T {
        assert!(self.dtype == T::DTYPE && grid.lanes <= V::LANES && grid.last_lanes <= grid.lanes);
        let end = |vector: usize, lanes: usize| {
            grid.start + vector * grid.vector_stride + (lanes - 1) * grid.lane_stride
        };
        assert!(end(vectors - 1, grid.last_lanes) < self.len);
        assert!(vectors == 1 || end(vectors - 2, grid.lanes) < self.len);
        self.data.cast::<T>().wrapping_add(grid.start)
    }

    #[inline(always)]
    fn read_as<T: WithDType, V: Vector>(&self, grid: Grid, vectors: &mut [MaybeUninit<V>]) {
        let Some(last) = vectors.len().checked_sub(1) else {
            return;
        };
        let mut from = self.first::<T, V>(grid, vectors.len());
        let whole = grid.lane_stride == 1 && grid.lanes == V::LANES;
        let whole = usize::from(whole) * (last + usize::from(grid.last_lanes == V::LANES));
        // SAFETY: `first` has checked every lane in use.
        unsafe {
            for vector in &mut vectors[..whole] {
                vector.write(V::load(from, V::LANES));
                from = from.wrapping_add(grid.vector_stride);
            }
            for (i, vector) in vectors.iter_mut().enumerate().skip(whole) {
                let lanes = if i == last {
                    grid.last_lanes
                } else {
                    grid.lanes
                };
                vector.write(match grid.lane_stride {
                    1 => V::load(from, lanes),
                    0 => V::splat(V::load(from, 1).get(0)),
                    stride => {
                        let mut dense = [T::zero(); MAX_LANES];
                        for (lane, value) in dense[..V::LANES].iter_mut().enumerate() {
                            *value = from.add(lane.min(lanes - 1) * stride).read();
                        }
                        V::load(dense.as_ptr(), V::LANES)
                    }
                });
                from = from.wrapping_add(grid.vector_stride);
            }
        }
    }

    #[inline(always)]
    fn write_as<T: WithDType, V: Vector>(&self, grid: Grid, vectors: &[V], factor: V) {
        let Some(last) = vectors.len().checked_sub(1) else {
            return;
        };
        assert!(self.writable);
        let mut to = self.first::<T, V>(grid, vectors.len());
        let whole = grid.lane_stride == 1 && grid.lanes == V::LANES;
        let whole = usize::from(whole) * (last + usize::from(grid.last_lanes == V::LANES));
        // SAFETY: `first` has checked every lane in use, and they belong to this thread's tile.
        unsafe {
            for &vector in &vectors[..whole] {
                (vector * factor).store(to, V::LANES);
                to = to.wrapping_add(grid.vector_stride);
            }
            for (i, &vector) in vectors.iter().enumerate().skip(whole) {
                let lanes = if i == last {
                    grid.last_lanes
                } else {
                    grid.lanes
                };
                if grid.lane_stride == 1 {
                    (vector * factor).store(to, lanes);
                } else {
                    let mut dense = [T::zero(); MAX_LANES];
                    (vector * factor).store(dense.as_mut_ptr(), V::LANES);
                    for (lane, &value) in dense[..lanes].iter().enumerate() {
                        to.add(lane * grid.lane_stride).write(value);
                    }
                }
                to = to.wrapping_add(grid.vector_stride);
            }
        }
    }
}
