//! Room for the vectors of a tile, in blocks that the thread keeps.
//!
//! On the stack, every call would probe each of their pages. From the allocator, they could come
//! with fresh pages in every call.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

/// Blocks grow by this much, so that rows which lengthen from call to call seldom need a new one.
#[repr(C, align(64))]
struct Chunk([u8; 1 << 14]);

type Block = Box<[MaybeUninit<Chunk>]>;

pub type Scratch<V> = [Buffer<V>; 4];

thread_local! {
    static SPARE: Cell<Option<Box<[Block; 4]>>> = const { Cell::new(None) };
}

pub struct Buffer<V> {
    block: Block,
    len: usize,
    vector: PhantomData<V>,
}

impl<V> Buffer<V> {
    /// Calls `body` with empty buffers.
    #[inline(always)]
    pub fn with(body: impl FnOnce(&mut Scratch<V>)) {
        // A thread that is ending keeps nothing.
        let mut spare = SPARE
            .try_with(Cell::take)
            .ok()
            .flatten()
            .unwrap_or_default();
        let mut buffers = std::array::from_fn(|i| Self {
            block: std::mem::take(&mut spare[i]),
            len: 0,
            vector: PhantomData,
        });
        body(&mut buffers);
        for (block, buffer) in spare.iter_mut().zip(&mut buffers) {
            std::mem::swap(block, &mut buffer.block);
        }
        let _ = SPARE.try_with(|kept| kept.set(Some(spare)));
    }

    #[inline(always)]
    pub fn fill_with(&mut self, len: usize, value: V)
    where
        V: Copy,
    {
        // SAFETY: it fills the room.
        unsafe { self.refill(len, |room| room.fill(MaybeUninit::new(value))) }
    }

    /// Replaces the contents with `len` vectors.
    ///
    /// # Safety
    /// `write` must give each of them a value.
    #[inline(always)]
    pub unsafe fn refill(&mut self, len: usize, write: impl FnOnce(&mut [MaybeUninit<V>])) {
        const { assert!(align_of::<V>() <= align_of::<Chunk>()) };
        self.len = 0;
        if size_of_val::<[_]>(&self.block) < len * size_of::<V>() {
            grow(&mut self.block, len * size_of::<V>());
        }
        // SAFETY: the block is large enough now, and aligned.
        write(unsafe { std::slice::from_raw_parts_mut(self.block.as_mut_ptr().cast(), len) });
        self.len = len;
    }
}

#[cold]
fn grow(block: &mut Block, bytes: usize) {
    *block = Box::new_uninit_slice(bytes.div_ceil(size_of::<Chunk>()));
}

impl<V> Deref for Buffer<V> {
    type Target = [V];

    #[inline(always)]
    fn deref(&self) -> &[V] {
        // SAFETY: `refill` has had that many vectors written there.
        unsafe { std::slice::from_raw_parts(self.block.as_ptr().cast(), self.len) }
    }
}

impl<V> DerefMut for Buffer<V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [V] {
        // SAFETY: `refill` has had that many vectors written there.
        unsafe { std::slice::from_raw_parts_mut(self.block.as_mut_ptr().cast(), self.len) }
    }
}
