//! A row's scores: its logits after the bias, the penalties and the bitmask.

use super::{Request, at, rounded};
use crate::cpu::simd::Vector;
use crate::cpu::view::Buffer;
use crate::cpu::walk::Tile;
use crate::job::X;
use crate::kernels::sample::{
    ALLOWED, BIAS_IDS, BIAS_VALUES, FREQUENCY, GENERATED, Options, PRESENCE, PROMPT, REPETITION,
};

impl Options {
    /// The lanes past the row's end get −inf.
    #[inline(always)]
    pub(super) fn load_scores<V: Vector>(
        &self,
        row: &Tile,
        request: &Request,
        scores: &mut Buffer<V>,
    ) {
        row.load(X, scores);
        row.pad(scores, V::neg_inf());
        self.add_biases(row, scores);
        self.penalize(row, request, scores);
        if row.has(ALLOWED) {
            self.mask(row, scores);
        }
    }

    fn add_biases<V: Vector>(&self, row: &Tile, scores: &mut [V]) {
        let mut biases: Vec<_> = listed(row, BIAS_IDS, self.biases).collect();
        biases.sort_unstable();
        for same_token in biases.chunk_by(|a, b| a.0 == b.0) {
            // The last wins, as on a GPU.
            let (id, place) = same_token[same_token.len() - 1];
            let values = row.array(BIAS_VALUES);
            let value = rounded::<V>(values.float(row.at(BIAS_VALUES, 0, 0) + place * values.step));
            let z = if value == f64::NEG_INFINITY {
                value
            } else {
                at(scores, id) + value
            };
            scores[id / V::LANES].set(id % V::LANES, z);
        }
    }

    fn penalize<V: Vector>(&self, row: &Tile, request: &Request, scores: &mut [V]) {
        let prompt = listed(row, PROMPT, self.prompt).map(|(id, _)| (id, false));
        let generated = listed(row, GENERATED, self.generated).map(|(id, _)| (id, true));
        let mut occurrences: Vec<_> = prompt.chain(generated).collect();
        occurrences.sort_unstable();
        for same_token in occurrences.chunk_by(|a, b| a.0 == b.0) {
            let (id, repetition) = (same_token[0].0, request[REPETITION]);
            let z = at(scores, id);
            let mut z = rounded::<V>(if z > 0. {
                z / repetition
            } else {
                z * repetition
            });
            if let count @ 1.. = same_token.iter().filter(|it| it.1).count() {
                z = rounded::<V>(z - request[FREQUENCY] * count as f64) - request[PRESENCE];
            }
            scores[id / V::LANES].set(id % V::LANES, z);
        }
    }

    #[inline(always)]
    fn mask<V: Vector>(&self, row: &Tile, scores: &mut [V]) {
        let (words, start, every_lane) = (
            row.array(ALLOWED),
            row.at(ALLOWED, 0, 0),
            (1 << V::LANES) - 1,
        );
        for (word, vectors) in scores.chunks_mut(32 / V::LANES).enumerate() {
            let exists = word * 32 < self.candidates as usize;
            let bits = if exists {
                words.integer(start + word * words.step) as u32
            } else {
                0
            };
            for (nth, vector) in vectors.iter_mut().enumerate() {
                let mut dropped = (!bits >> (nth * V::LANES)) & every_lane;
                if dropped == every_lane {
                    (*vector, dropped) = (V::neg_inf(), 0);
                }
                while dropped != 0 {
                    vector.set(dropped.trailing_zeros() as usize, f64::NEG_INFINITY);
                    dropped &= dropped - 1;
                }
            }
        }
    }
}

/// The ids of a list that are not padding, each with its place.
fn listed(row: &Tile, slot: usize, len: u32) -> impl Iterator<Item = (usize, usize)> {
    (0..len as usize).filter_map(move |place| {
        let ids = row.array(slot);
        let id = usize::try_from(ids.integer(row.at(slot, 0, 0) + place * ids.step)).ok()?;
        (id < row.cols).then_some((id, place))
    })
}
