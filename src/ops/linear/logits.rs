//! The room for one slice of logits, and for their gradient.

use candle_core::{DType, Layout, Result};

use crate::backend::{Backend, Call};
use crate::job::{View, X};
use crate::ops::cross_entropy::LossJob;

pub struct LogitBuffers<B> {
    pub logits: B,
    /// The products take the gradient in the inputs' dtype. If the logits have that too, it replaces them.
    gradient: Option<B>,
}

impl<B: Backend> LogitBuffers<B> {
    pub fn new(call: Call<B>, [logits, gradient]: [DType; 2], dims: &[usize]) -> Result<Self> {
        Ok(Self {
            logits: call.allocate(logits, dims)?,
            gradient: call.allocate_if(gradient != logits, gradient, dims)?,
        })
    }

    pub fn gradient(&self) -> &B {
        self.gradient.as_ref().unwrap_or(&self.logits)
    }

    /// Has a job read the logits, and write their gradient.
    pub fn bind<'j>(&'j mut self, job: LossJob<'j, B>, layout: &'j Layout) -> LossJob<'j, B> {
        match &mut self.gradient {
            Some(gradient) => job
                .each(X, View::new(&self.logits, layout))
                .strided_output(gradient, layout),
            None => job.strided_output(&mut self.logits, layout).in_place(),
        }
    }
}
