use super::cross_entropy;
use crate::harness::Array;
use crate::ops::LinearCase;

pub struct Linear {
    pub loss: Array,
    pub d_hidden: Array,
    pub d_weight: Array,
    pub d_bias: Array,
}

pub fn logits(case: &LinearCase) -> Array {
    let (hidden, weight) = (&case.hidden.array.values, &case.weight.array.values);
    let (classes, width) = (case.weight.dims()[0], case.weight.dims()[1]);
    Array::from_fn(&[case.targets.dims(), &[classes]].concat(), |i| {
        let (r, c) = (i / classes, i % classes);
        let dot: f64 = (0..width)
            .map(|k| hidden[r * width + k] * weight[c * width + k])
            .sum();
        dot + case.bias.as_ref().map_or(0.0, |bias| bias.array.values[c])
    })
}

pub fn loss(case: &LinearCase, logits: &Array, upstream: &Array) -> Linear {
    let (hidden, weight) = (&case.hidden.array, &case.weight.array);
    let (classes, width) = (weight.dims[0], weight.dims[1]);
    let inner = cross_entropy::loss(&case.options, logits, &case.targets, upstream);
    let (mut d_hidden, mut d_weight) = (hidden.map(|_| 0.0), weight.map(|_| 0.0));
    for (i, d_logit) in inner.d_logits.values.iter().enumerate() {
        let (r, c) = (i / classes, i % classes);
        for k in 0..width {
            d_hidden.values[r * width + k] += d_logit * weight.values[c * width + k];
            d_weight.values[c * width + k] += d_logit * hidden.values[r * width + k];
        }
    }
    Linear {
        loss: inner.loss,
        d_hidden,
        d_weight,
        d_bias: inner.d_logits.sum_to(&[classes]),
    }
}
