//! Seeded draws of shapes, layouts and awkward numbers.

use candle_core::DType;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

use super::{Array, Backend, INF, Input, NAN, View, rows};

pub struct Draw {
    rng: StdRng,
    floats: &'static [DType],
    /// Roughly the most elements in a drawn shape.
    pub limit: usize,
    gpu: bool,
}

impl Draw {
    pub fn new(backend: &Backend, seed: u64) -> Self {
        Self {
            rng: StdRng::seed_from_u64(seed),
            floats: backend.floats(),
            limit: backend.size(40_000, 3_000),
            gpu: backend.is_gpu(),
        }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    pub fn maybe<T>(&mut self, probability: f64, f: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.chance(probability).then(|| f(self))
    }

    /// Both ends included.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        self.rng.random_range(low..=high)
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    pub fn float(&mut self) -> DType {
        self.one_of(self.floats)
    }

    pub fn uniform(&mut self, dims: &[usize], low: f64, high: f64) -> Array {
        Array::from_fn(dims, |_| self.rng.random_range(low..high))
    }

    /// Whole numbers from 0 to `high`.
    pub fn whole(&mut self, dims: &[usize], high: usize) -> Array {
        Array::from_fn(dims, |_| self.between(0, high) as f64)
    }

    /// Cut off at three deviations, so that a test knows how large its scores get.
    pub fn normal(&mut self, dims: &[usize], deviation: f64) -> Array {
        let mut unit = || self.rng.sample::<f64, _>(StandardNormal).clamp(-3.0, 3.0);
        Array::from_fn(dims, |_| deviation * unit())
    }

    pub fn normal_input(&mut self, dims: &[usize], deviation: f64, dtype: DType) -> Input {
        Input::new(self.normal(dims, deviation), dtype)
    }

    /// Replaces about `share` of the elements.
    pub fn sprinkle(&mut self, array: &mut Array, share: f64, value: f64) {
        for element in &mut array.values {
            if self.chance(share) {
                *element = value;
            }
        }
    }

    /// For ids out of range, which the CPU refuses. It draws alike, so a seed means the same there.
    pub fn sprinkle_on_a_gpu(&mut self, array: &mut Array, share: f64, value: f64) {
        let mut sprinkled = array.clone();
        self.sprinkle(&mut sprinkled, share, value);
        if self.gpu {
            *array = sprinkled;
        }
    }

    pub fn width(&mut self) -> usize {
        match self.between(0, 19) {
            0..=3 => self.between(1, 9),
            4..=8 => self.between(10, 140),
            9..=11 => 8 * self.between(1, 64),
            12..=15 => (1 << self.between(3, 11)) + self.between(0, 2) - 1,
            16..=18 => self.between(141, self.limit / 8),
            _ => self.between(self.limit / 8, self.limit),
        }
    }

    /// A shape with a drawn width at `dim`. A few are empty.
    pub fn shape(&mut self, rank: usize, dim: usize) -> Vec<usize> {
        let mut dims = vec![1; rank];
        dims[dim] = self.width();
        let first = self.between(0, rank - 1);
        for d in (0..rank).map(|d| (d + first) % rank).filter(|&d| d != dim) {
            let room = self.limit / dims.iter().product::<usize>();
            let most = self.one_of(&[3, 4, 6, 9, 70]);
            dims[d] = self.between(1, room.clamp(1, most));
        }
        if self.chance(0.02) {
            dims[first] = 0;
        }
        dims
    }

    /// A shape that broadcasts to `dims`.
    pub fn shape_within(&mut self, dims: &[usize]) -> Vec<usize> {
        let missing = self.maybe(0.3, |draw| draw.between(0, dims.len()));
        let kept = dims[missing.unwrap_or(0)..].iter();
        kept.map(|&len| if self.chance(0.25) { 1 } else { len })
            .collect()
    }

    pub fn view(&mut self, rank: usize, may_repeat: bool) -> View {
        let offset = self.maybe(0.4, |draw| draw.between(1, 9));
        let mut view = View::offset(offset.unwrap_or(0));
        if self.chance(0.5) {
            return view;
        }
        view.gap = self.one_of(&[0, 0, 0, 0, 1, 2]);
        let shuffled = self.chance(0.5);
        for dim in 0..rank {
            view = view.depth(dim, if shuffled { self.between(0, 9) } else { 0 });
            view = view.padded(dim, self.one_of(&[0, 0, 0, 1, 3]));
            if may_repeat && self.chance(0.12) {
                view = view.repeated(dim);
            }
        }
        view
    }

    /// `array` in a drawn layout.
    pub fn input(&mut self, array: Array, dtype: DType) -> Input {
        let view = self.view(array.dims.len(), true);
        Input::new(array, dtype).viewed(view)
    }

    /// A tensor for a setter, which may have any float dtype.
    pub fn constant(&mut self, array: Array) -> Input {
        let dtype = self.float();
        self.input(array, dtype)
    }

    pub fn upstream(&mut self, dims: &[usize], dtype: DType) -> Input {
        let array = self.normal(dims, 1.0);
        self.input(array, dtype)
    }

    /// Rows of several characters. `tame` ones stay within ±12, which leaves room for a scale
    /// and a bias inside the ±30 for which the bounds hold.
    pub fn logits(&mut self, dims: &[usize], reduced: &[usize], tame: bool) -> Array {
        let deviation = self.one_of(&[0.1, 1.0, 3.0, if tame { 2.0 } else { 8.0 }]);
        let mut array = self.normal(dims, deviation);
        let (banning, poisoning) = (self.chance(0.4), self.chance(0.15));
        for row in rows(dims, reduced).iter().filter(|row| !row.is_empty()) {
            let mut values = array.pick(row);
            let spot = self.between(0, row.len() - 1);
            match self.between(0, 9) {
                0 => values.sort_by(f64::total_cmp),
                1 => values.sort_by(|a, b| b.total_cmp(a)),
                2 => values.iter_mut().for_each(|v| *v = v.round()),
                3 => values[spot] = if tame { 12.0 } else { 25.0 },
                4 | 5 if !tame => {
                    let offset = self.one_of(&[-200.0, 300.0, -1e4, 1e4]);
                    values.iter_mut().for_each(|v| *v += offset);
                }
                _ => {}
            }
            let banned = if banning {
                self.one_of(&[0.0, 0.0, 0.1, 0.5, 0.97, 1.0])
            } else {
                0.0
            };
            for (&i, value) in row.iter().zip(values) {
                array.values[i] = if self.chance(banned) { -INF } else { value };
            }
            if poisoning && self.chance(0.2) {
                array.values[row[spot]] = self.one_of(&[NAN, INF]);
            }
        }
        array
    }
}
