//! The back ends, and how much work each is given.

use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Device, Tensor};
use candle_fused::testing::{self, Strategy};

use super::Array;

#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "which kinds are tested depends on the features")]
pub enum Kind {
    Cpu,
    Cuda,
    Metal,
    Emulator,
}

#[derive(Clone)]
pub struct Backend {
    pub kind: Kind,
    pub device: Device,
    /// What `each_strategy` goes through. `None` leaves the choice to the plan.
    strategies: Vec<Option<Strategy>>,
}

/// For a sanitizer, under which every launch is slow.
pub fn is_small_run() -> bool {
    std::env::var_os("CANDLE_FUSED_SMALL").is_some_and(|value| value != "0")
}

fn open_gpu(kind: Kind) -> Result<Device> {
    static GPU: OnceLock<candle_core::Result<Device>> = OnceLock::new();
    let gpu = GPU.get_or_init(|| {
        let device = match kind {
            Kind::Cuda => Device::new_cuda(0)?,
            _ => Device::new_metal(0)?,
        };
        candle_fused::keep_device_memory(&device)?;
        Ok(device)
    });
    let gpu = gpu.as_ref().cloned();
    gpu.map_err(|error| anyhow!("this test needs a GPU: {error}"))
}

impl Backend {
    pub fn run(kind: Kind, test: fn(&Backend) -> Result<()>) -> Result<()> {
        let device = match kind {
            Kind::Cpu | Kind::Emulator => Device::Cpu,
            Kind::Cuda | Kind::Metal => open_gpu(kind)?,
        };
        let mut strategies = vec![None];
        if kind != Kind::Cpu {
            strategies.extend(Strategy::ALL.iter().copied().map(Some));
        }
        let backend = Self {
            kind,
            device,
            strategies,
        };
        // On one line, since the log of a GPU run may be all there is to go by.
        let outcome = backend.enter(|| test(&backend));
        outcome.map_err(|error| anyhow!("{error:#}"))
    }

    /// Runs `f` on this back end. The hooks are thread-local, so a new thread enters again.
    pub fn enter<T>(&self, f: impl FnOnce() -> T) -> T {
        let mut f = Some(f);
        let mut result = None;
        self.with_hooks(&mut || result = f.take().map(|f| f()));
        result.expect("a hook runs its closure")
    }

    fn with_hooks(&self, f: &mut dyn FnMut()) {
        let forced = || match self.strategies[0] {
            Some(strategy) => testing::with_strategy(strategy, &mut *f),
            None => f(),
        };
        #[cfg(feature = "metal-emulator")]
        if self.kind == Kind::Emulator {
            return testing::with_metal_emulator(forced);
        }
        testing::with_poisoned_products(forced)
    }

    /// This back end with no strategy forced, for inputs that reach one by their size.
    pub fn planned(&self) -> Self {
        self.only(None)
    }

    /// In a small run, the plan and a third of the strategies, which `turn` chooses.
    pub fn thinned(&self, turn: usize) -> Self {
        let mut thinned = self.clone();
        if is_small_run() && self.strategies.len() > 1 {
            let forced = self.strategies.iter().skip(1 + turn % 3).step_by(3);
            thinned.strategies = [None].iter().chain(forced).copied().collect();
        }
        thinned
    }

    pub fn is_forced(&self) -> bool {
        self.strategies[0].is_some()
    }

    /// This back end on another device of the same GPU.
    #[cfg(feature = "cuda")]
    pub fn on(&self, device: Device) -> Self {
        Self {
            device,
            ..self.clone()
        }
    }

    fn only(&self, strategy: Option<Strategy>) -> Self {
        let strategies = vec![strategy];
        Self {
            strategies,
            ..self.clone()
        }
    }

    /// Runs `f` as planned and then, on a GPU, with each strategy forced.
    pub fn each_strategy(&self, f: &dyn Fn(&Backend) -> Result<()>) -> Result<()> {
        for &strategy in &self.strategies {
            let variant = self.only(strategy);
            let name = || strategy.map_or("planned".into(), |s| format!("forced {s:?}"));
            variant.enter(|| f(&variant)).with_context(name)?;
        }
        Ok(())
    }

    /// Whether a bad id or temperature gives NaN, since an error would need a wait.
    pub fn is_gpu(&self) -> bool {
        self.kind != Kind::Cpu
    }

    pub fn floats(&self) -> &'static [DType] {
        match self.kind {
            Kind::Cpu | Kind::Cuda => &[DType::F32, DType::BF16, DType::F16, DType::F64],
            Kind::Metal | Kind::Emulator => &[DType::F32, DType::BF16, DType::F16],
        }
    }

    /// Whether kernels run far below their speed here: emulated, or under a sanitizer.
    pub fn is_slow(&self) -> bool {
        self.kind == Kind::Emulator || is_small_run()
    }

    pub fn size(&self, full: usize, when_slow: usize) -> usize {
        if self.is_slow() { when_slow } else { full }
    }

    pub fn tensor(&self, dims: &[usize], values: &[f64], dtype: DType) -> Result<Tensor> {
        Array::new(dims, values.to_vec()).to_tensor(dtype, &self.device)
    }

    pub fn full(&self, dims: &[usize], value: f64, dtype: DType) -> Result<Tensor> {
        Array::full(dims, value).to_tensor(dtype, &self.device)
    }
}
