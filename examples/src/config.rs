//! A GPT-NeoX `config.json`, in the spellings of old and new `transformers`.

use anyhow::{Result, bail, ensure};
use candle_nn::Activation;
use serde::Deserialize;
use serde_json::Value;

/// A model's sizes and options, under the names that they have in `config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) layer_norm_eps: f64,
    pub(crate) use_parallel_residual: bool,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) attention_bias: bool,
    /// The most tokens that the model can hold at once.
    pub max_position_embeddings: usize,
    eos_token_id: Value,
    #[serde(skip)]
    pub(crate) activation: Activation,
    /// Radians a position, for each rotated pair of a head's dims.
    #[serde(skip)]
    pub(crate) rotary_frequencies: Vec<f32>,
}

/// `transformers` may leave out a value that equals its default, which is that of GPT-NeoX-20B.
impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50432,
            hidden_size: 6144,
            intermediate_size: 24576,
            num_hidden_layers: 44,
            num_attention_heads: 64,
            layer_norm_eps: 1e-5,
            use_parallel_residual: true,
            tie_word_embeddings: false,
            attention_bias: true,
            max_position_embeddings: 2048,
            eos_token_id: Value::Null,
            activation: Activation::Gelu,
            rotary_frequencies: Vec::new(),
        }
    }
}

impl Config {
    /// Reads and checks the text of a `config.json`.
    pub fn parse(json: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(json.trim_start_matches('\u{feff}'))?;
        let kind = &json["model_type"];
        ensure!(
            kind == "gpt_neox",
            "model_type is {kind}, and only \"gpt_neox\" is supported"
        );
        let mut config = Self::deserialize(&json)?;
        let (width, heads) = (config.hidden_size, config.num_attention_heads);
        ensure!(
            width > 0 && width.is_multiple_of(heads),
            "hidden_size {width} does not split into {heads} attention heads"
        );
        config.activation = activation(&json)?;
        config.rotary_frequencies = rotary_frequencies(&json, config.head_size())?;
        Ok(config)
    }

    /// Checks that the model can hold windows of `context` tokens.
    pub fn check_context(&self, context: usize) -> Result<()> {
        let most = self.max_position_embeddings;
        ensure!(
            context >= 2,
            "--context {context} leaves nothing to predict: it takes 2 to {most} tokens"
        );
        ensure!(
            context <= most,
            "--context {context} is more than the {most} tokens that this model can hold"
        );
        Ok(())
    }

    /// Whether `token` ends a text.
    pub fn is_end(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Value::Array(ids) => ids.iter().any(|id| *id == token),
            id => *id == token,
        }
    }

    pub(crate) fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

fn activation(json: &Value) -> Result<Activation> {
    Ok(match json["hidden_act"].as_str().unwrap_or("gelu") {
        "gelu" | "gelu_python" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::NewGelu,
        "relu" => Activation::Relu,
        "silu" | "swish" => Activation::Silu,
        other => bail!("hidden_act {other:?} is not supported; gelu, relu and silu are"),
    })
}

fn rotary_frequencies(json: &Value, head_size: usize) -> Result<Vec<f32>> {
    // Each setting has moved or changed its name, and a file may hold several spellings.
    let setting = |names: &[&str]| {
        [&json["rope_scaling"], &json["rope_parameters"], json]
            .into_iter()
            .flat_map(|place| names.iter().map(move |name| &place[name]))
            .find(|value| !value.is_null())
            .cloned()
    };
    let number = |names: &[&str], default: f64| match setting(names) {
        None => Ok(default),
        Some(value) => match value.as_f64() {
            Some(number) if number >= 0. => Ok(number),
            _ => bail!("{} is {value}, not a number from 0 up", names.join(" or ")),
        },
    };
    let share = number(&["rotary_pct", "partial_rotary_factor"], 0.25)?;
    let base = number(&["rotary_emb_base", "rope_theta"], 10_000.)? as f32;
    let kind = setting(&["rope_type", "type"]).unwrap_or("default".into());
    let stretch = match kind.as_str() {
        // Dynamic scaling begins only past max_position_embeddings.
        Some("default" | "dynamic") => 1.,
        Some("linear") => number(&["factor"], 1.)? as f32,
        _ => bail!("rotary scaling {kind} is not supported; linear and dynamic are"),
    };
    let dims = (head_size as f64 * share) as usize;
    ensure!(
        dims <= head_size && dims.is_multiple_of(2),
        "the rotary embedding covers {dims} of a head's {head_size} dims, which do not form pairs"
    );
    let frequency = |dim| 1. / base.powf(dim as f32 / dims as f32) / stretch;
    Ok((0..dims).step_by(2).map(frequency).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &str) -> Result<Config> {
        Config::parse(&format!(
            r#"{{"model_type": "gpt_neox", "hidden_size": 16, "num_attention_heads": 2, {fields}}}"#
        ))
    }

    #[test]
    fn every_spelling_of_the_rotary_settings_is_read() -> Result<()> {
        for fields in [
            r#""rotary_pct": 0.5, "rotary_emb_base": 16, "rope_scaling": null"#,
            r#""partial_rotary_factor": 0.5, "rope_theta": 16.0"#,
            r#""rotary_pct": 0.5, "partial_rotary_factor": 0.5, "rope_theta": 16"#,
            r#""rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 16}"#,
        ] {
            assert_eq!(parse(fields)?.rotary_frequencies, [1., 0.25], "{fields}");
        }
        let stretched = parse(r#""rope_scaling": {"type": "linear", "factor": 4}"#)?;
        assert_eq!(stretched.rotary_frequencies, [0.25]);
        Ok(())
    }

    #[test]
    fn what_cannot_run_is_named() -> Result<()> {
        for (fields, cause) in [
            (r#""model_type": "gpt2""#, "gpt2"),
            (r#""num_attention_heads": 0"#, "0 attention heads"),
            (r#""hidden_act": "mish""#, "mish"),
            (r#""rotary_pct": 2"#, "16 of a head's 8 dims"),
            (r#""rotary_pct": "half""#, "rotary_pct"),
            (r#""rope_scaling": {"rope_type": "yarn"}"#, "yarn"),
        ] {
            let error = parse(fields).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let config = parse(r#""max_position_embeddings": 8"#)?;
        let fitting = (0..12).filter(|&context| config.check_context(context).is_ok());
        assert!(fitting.eq(2..=8));
        Ok(())
    }

    #[test]
    fn one_token_or_several_end_a_text() -> Result<()> {
        assert!(parse(r#""eos_token_id": 3"#)?.is_end(3));
        assert!(parse(r#""eos_token_id": [2, 3]"#)?.is_end(3));
        assert!(!parse(r#""eos_token_id": null"#)?.is_end(0));
        Ok(())
    }
}
