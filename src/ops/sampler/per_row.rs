//! An option that is one number for all rows, or a tensor with one for each.

use candle_core::Tensor;

use crate::locks::Argument;

/// A number of the kind `T`, or a tensor `[..]` with one for each row.
pub trait PerRow<T> {
    #[doc(hidden)]
    fn value(self, name: &'static str) -> Value;
}

#[derive(Clone, Debug, Default)]
pub struct Value(Option<Given>);

#[derive(Clone, Debug)]
enum Given {
    Number(f64),
    Tensor(Argument),
}

impl Value {
    pub(super) fn number(&self) -> Option<f64> {
        match self.0 {
            Some(Given::Number(number)) => Some(number),
            _ => None,
        }
    }

    pub(super) fn tensor(&self) -> Option<&Argument> {
        match &self.0 {
            Some(Given::Tensor(tensor)) => Some(tensor),
            _ => None,
        }
    }
}

macro_rules! numbers {
    ($kind:ty: $($number:ty)+) => {$(
        impl PerRow<$kind> for $number {
            fn value(self, _: &'static str) -> Value {
                Value(Some(Given::Number(self as f64)))
            }
        }
    )+};
}

numbers!(f64: f64 f32);
numbers!(usize: usize u32 u64 i32 i64);

impl<T> PerRow<T> for &Tensor {
    fn value(self, name: &'static str) -> Value {
        Value(Some(Given::Tensor(Argument::new(name, self))))
    }
}
