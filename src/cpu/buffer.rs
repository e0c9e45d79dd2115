//! Room for the vectors of a tile: on the stack, or for a long row in a block that the thread keeps.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};

use super::tuning::LONG_TILE;

/// Blocks grow by this much, so that rows which lengthen from call to call seldom need a new one.
#[repr(C, align(64))]
struct Chunk([u8; 1 << 16]);

type Block = Box<[MaybeUninit<Chunk>]>;

thread_local! {
    /// A block that went back to the allocator could come with fresh pages in every call.
    static SPARE: RefCell<Vec<Block>> = const { RefCell::new(Vec::new()) };
}

pub struct Buffer<V> {
    short: [MaybeUninit<V>; LONG_TILE],
    /// Holds the vectors if they are too many for `short`.
    long: Block,
    len: usize,
}

impl<V> Buffer<V> {
    /// Calls `body` with empty buffers, which are too large to be moved about.
    #[inline(always)]
    pub fn with<const N: usize>(body: impl FnOnce(&mut [Self; N])) {
        let mut buffers = MaybeUninit::<[Self; N]>::uninit();
        let first = buffers.as_mut_ptr().cast::<Self>();
        // SAFETY: these are all the fields that need a value.
        let buffers = unsafe {
            for i in 0..N {
                (&raw mut (*first.add(i)).long).write(Block::default());
                (&raw mut (*first.add(i)).len).write(0);
            }
            buffers.assume_init_mut()
        };
        body(buffers);
        for buffer in buffers.iter_mut().filter(|buffer| !buffer.long.is_empty()) {
            let block = std::mem::take(&mut buffer.long);
            // A thread that is ending keeps nothing.
            let _ = SPARE.try_with(|spare| spare.borrow_mut().push(block));
        }
    }

    /// Replaces the contents with `len` vectors.
    ///
    /// # Safety
    /// `write` must give each of them a value.
    #[inline(always)]
    pub unsafe fn refill(&mut self, len: usize, write: impl FnOnce(&mut [MaybeUninit<V>])) {
        const { assert!(align_of::<V>() <= align_of::<Chunk>()) };
        self.len = 0;
        write(match self.short.get_mut(..len) {
            Some(room) => room,
            None => {
                grow(&mut self.long, len * size_of::<V>());
                // SAFETY: the block is large enough now, and aligned.
                unsafe { std::slice::from_raw_parts_mut(self.long.as_mut_ptr().cast(), len) }
            }
        });
        self.len = len;
    }
}

fn grow(block: &mut Block, bytes: usize) {
    if block.is_empty() {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
        *block = spare.ok().flatten().unwrap_or_default();
    }
    if size_of_val::<[_]>(block) < bytes {
        *block = Box::new_uninit_slice(bytes.div_ceil(size_of::<Chunk>()));
    }
}

impl<V> Deref for Buffer<V> {
    type Target = [V];

    #[inline(always)]
    fn deref(&self) -> &[V] {
        let first = match self.len <= LONG_TILE {
            true => self.short.as_ptr().cast(),
            false => self.long.as_ptr().cast(),
        };
        // SAFETY: `refill` has had that many vectors written there.
        unsafe { std::slice::from_raw_parts(first, self.len) }
    }
}

impl<V> DerefMut for Buffer<V> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [V] {
        let first = match self.len <= LONG_TILE {
            true => self.short.as_mut_ptr().cast(),
            false => self.long.as_mut_ptr().cast(),
        };
        // SAFETY: `refill` has had that many vectors written there.
        unsafe { std::slice::from_raw_parts_mut(first, self.len) }
    }
}
