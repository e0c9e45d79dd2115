//! What every test stands on: back ends, inputs in any layout, bounds and random draws.

mod array;
mod backend;
mod bounds;
mod case;
mod company;
mod draw;
mod input;
mod known;

pub use array::{Array, rows};
pub use backend::{Backend, Kind};
pub use bounds::{Want, round, ulp, wide};
pub use case::{Call, Case, Failures, bits, compare, refused};
pub use company::Company;
#[cfg(feature = "nccl")]
pub use company::Rerun;
pub use draw::Draw;
pub use input::{Input, Stage, View};
pub use known::gradient_of;

pub const INF: f64 = f64::INFINITY;
pub const NAN: f64 = f64::NAN;

/// Makes each `fn(&Backend) -> Result<()>` a test on every back end that is compiled in.
macro_rules! on_every_backend {
    ($($tests:tt)*) => {
        on_backends!([cpu, cuda, metal, emulator], Shared, [$($tests)*]);
    };
}

/// The same for some back ends, and in any [`Company`].
macro_rules! on_backends {
    ([$($backend:ident),+], $company:ident, $tests:tt) => {
        $(on_backends!($backend $company $tests);)+
    };
    (cpu $($rest:tt)+) => {
        on_backends!(@ cpu Cpu $($rest)+);
    };
    (cuda $($rest:tt)+) => {
        #[cfg(feature = "cuda")]
        on_backends!(@ cuda Cuda $($rest)+);
    };
    (metal $($rest:tt)+) => {
        #[cfg(feature = "metal")]
        on_backends!(@ metal Metal $($rest)+);
    };
    (emulator $($rest:tt)+) => {
        #[cfg(feature = "metal-emulator")]
        on_backends!(@ emulator Emulator $($rest)+);
    };
    (@ $module:ident $kind:ident $company:ident [$($(#[$attribute:meta])* $test:ident),+ $(,)?]) => {
        mod $module {
            use crate::harness::{Company, Kind};
            $(
                #[test]
                $(#[$attribute])*
                fn $test() -> anyhow::Result<()> {
                    let path = concat!(module_path!(), "::", stringify!($test));
                    Company::$company.run(path, Kind::$kind, super::$test)
                }
            )+
        }
    };
}
