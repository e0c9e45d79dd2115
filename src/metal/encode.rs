//! A launch as the commands of a compute encoder.

use crate::gpu::Launch;
use crate::gpu::params::SLOTS;
use crate::job::kernels::X;

/// The arguments that follow the buffers of the slots.
const PARAMS: usize = SLOTS;
const DISPATCH: usize = SLOTS + 1;

/// What only Metal needs. `metal/params.metal` is the other side.
#[repr(C)]
pub struct Dispatch {
    /// What to add to a threadgroup's place in the first dim of the grid.
    pub first_group: u32,
    /// The kernel reads the input through the output's argument, since arguments must not alias.
    pub in_place: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// A stand-in, since Metal's validation wants a buffer for every argument.
    Never,
    Read,
    Write,
}

/// The calls into Metal that start a kernel whose pipeline is set.
pub trait Encoder {
    type Buffer;

    /// The most threads along one dim of a grid.
    const GRID_THREADS: u32;

    fn set_buffer(&mut self, index: usize, buffer: &Self::Buffer, access: Access);

    /// Copies a struct that has no padding.
    fn set_bytes<T>(&mut self, index: usize, value: &T);

    fn set_threadgroup_memory(&mut self, bytes: usize);

    fn dispatch(&mut self, groups: [u32; 3], threads: u32);
}

pub fn encode<E: Encoder>(encoder: &mut E, launch: &Launch<E::Buffer>) {
    let Some(any) = launch.bindings.iter().flatten().next() else {
        return;
    };
    let in_place = launch.bindings[X].as_ref().is_some_and(|x| x.written);
    for (slot, binding) in launch.bindings.iter().enumerate() {
        let (buffer, access) = match binding {
            Some(_) if slot == X && in_place => (&any.buffer, Access::Never),
            Some(binding) if binding.written => (&binding.buffer, Access::Write),
            Some(binding) => (&binding.buffer, Access::Read),
            None => (&any.buffer, Access::Never),
        };
        encoder.set_buffer(slot, buffer, access);
    }
    encoder.set_bytes(PARAMS, &launch.params);
    // Metal takes only a multiple of 16, and its validation not 0.
    encoder.set_threadgroup_memory(launch.shared_bytes.max(1).next_multiple_of(16) as usize);

    let [groups, pieces, stacks] = launch.grid;
    let at_once = E::GRID_THREADS / launch.threads;
    for first_group in (0..groups).step_by(at_once as usize) {
        let dispatch = Dispatch {
            first_group,
            in_place: in_place.into(),
        };
        encoder.set_bytes(DISPATCH, &dispatch);
        let groups = at_once.min(groups - first_group);
        encoder.dispatch([groups, pieces, stacks], launch.threads);
    }
}
