//! Cuts tokens into windows, and stacks windows into batches.

use candle_core::{Device, Result, Tensor};

/// The target after the end of a short window. `CrossEntropy` ignores it by default.
const PADDING: u32 = u32::MAX;

/// Windows of tokens, in each of which every token but the first is predicted.
pub struct Batch {
    /// `[windows, positions]`: each window without its last token.
    pub inputs: Tensor,
    /// `[windows, positions]`: each window without its first token.
    pub targets: Tensor,
    /// How many targets are not padding.
    pub predicted: usize,
}

impl Batch {
    /// Consecutive windows of `context` tokens, `windows` to a batch, made as they are asked for.
    ///
    /// `context` is at least 2, and `windows` at least 1.
    pub fn cut<'a>(
        tokens: &'a [u32],
        context: usize,
        windows: usize,
        device: &'a Device,
    ) -> impl Iterator<Item = Result<Self>> + Clone + 'a {
        tokens
            .chunks(context.saturating_mul(windows))
            .filter(|tokens| tokens.len() > 1)
            .map(move |tokens| Self::new(tokens, context, device))
    }

    fn new(tokens: &[u32], context: usize, device: &Device) -> Result<Self> {
        let positions = context.min(tokens.len()) - 1;
        let shape = (tokens.len().div_ceil(context), positions);
        let (mut inputs, mut targets) = (Vec::new(), Vec::new());
        for window in tokens.chunks(context) {
            let end = inputs.len() + positions;
            inputs.extend(&window[..window.len() - 1]);
            targets.extend(&window[1..]);
            // Padding needs no attention mask: it comes last, and attention is causal.
            inputs.resize(end, 0u32);
            targets.resize(end, PADDING);
        }
        Ok(Self {
            inputs: Tensor::from_vec(inputs, shape, device)?,
            targets: Tensor::from_vec(targets, shape, device)?,
            predicted: predicted(tokens.len(), context),
        })
    }
}

/// How many of `tokens` tokens are predicted, in windows of `context`.
pub fn predicted(tokens: usize, context: usize) -> usize {
    tokens - tokens.div_ceil(context)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_last_window_is_padded() -> Result<()> {
        let tokens = [1, 2, 3, 4, 5, 6];
        let batch = Batch::new(&tokens, 4, &Device::Cpu)?;
        assert_eq!(batch.inputs.to_vec2::<u32>()?, [[1, 2, 3], [5, 0, 0]]);
        let targets = batch.targets.to_vec2::<u32>()?;
        assert_eq!(targets, [[2, 3, 4], [6, PADDING, PADDING]]);
        assert_eq!(batch.predicted, 4);
        Ok(())
    }

    #[test]
    fn every_token_but_the_first_of_a_window_is_a_target_once() -> Result<()> {
        for (length, windows) in (2..20).flat_map(|n| [(n, 1), (n, 3), (n, usize::MAX)]) {
            let tokens: Vec<u32> = (0..length).collect();
            let mut targets = Vec::new();
            for batch in Batch::cut(&tokens, 4, windows, &Device::Cpu) {
                let batch = batch?;
                let mut kept = batch.targets.flatten_all()?.to_vec1::<u32>()?;
                kept.retain(|&id| id != PADDING);
                assert!(!kept.is_empty());
                assert_eq!(kept.len(), batch.predicted);
                targets.extend(kept);
            }
            assert_eq!(targets.len(), predicted(tokens.len(), 4));
            assert!(targets.into_iter().eq((0..length).filter(|i| i % 4 != 0)));
        }
        Ok(())
    }
}
