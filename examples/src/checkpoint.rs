//! A GPT-NeoX checkpoint as `transformers` saves it: configuration, tokenizer and weights.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarBuilder;
use serde::Deserialize;

use crate::config::Config;
use crate::hub::Source;
use crate::model::Model;
use crate::ops::Ops;
use crate::text::{SAMPLE, TextReader};
use crate::vocabulary::Vocabulary;

pub(crate) const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const SAFETENSORS: &str = "model.safetensors";
const PYTORCH: &str = "pytorch_model.bin";

/// A checkpoint. Its weights are fetched only when a model is built, so that a mistake in the
/// other arguments is reported before a long download.
pub struct Checkpoint {
    name: String,
    source: Source,
    /// The model's sizes and options.
    pub config: Config,
    /// The model's tokenizer.
    pub vocabulary: Vocabulary,
}

impl Checkpoint {
    /// Opens a folder, or a repository on the Hugging Face Hub.
    pub fn open(name: &str) -> Result<Self> {
        let open = || -> Result<Self> {
            let source = Source::new(name)?;
            let json = fs::read_to_string(source.get(CONFIG)?).context(CONFIG)?;
            let config = Config::parse(&json).context(CONFIG)?;
            let tokenizer = source.get(TOKENIZER)?;
            let vocabulary = Vocabulary::load(&tokenizer, config.vocab_size).context(TOKENIZER)?;
            Ok(Self {
                name: name.to_string(),
                source,
                config,
                vocabulary,
            })
        };
        open().with_context(|| format!("cannot load the model {name}"))
    }

    /// The tokens of a text file, or of the built-in sample: at least two.
    pub fn read_tokens(&self, file: Option<&Path>) -> Result<Vec<u32>> {
        let read = |bytes: &mut dyn Read| {
            let tokens = self.vocabulary.encode(TextReader::new(bytes))?;
            ensure!(
                tokens.len() > 1,
                "it is a single token, which leaves nothing to predict"
            );
            Ok(tokens)
        };
        let Some(path) = file else {
            return read(&mut SAMPLE.as_bytes());
        };
        let open = || read(&mut fs::File::open(path)?);
        open().with_context(|| format!("cannot use the text {}", path.display()))
    }

    /// The model in f32, for inference.
    pub fn model(&self, ops: Ops, device: &Device) -> Result<Model> {
        self.build(ops, device, |_, weight| Ok(weight))
    }

    /// The model in f32, and its weights as variables by name.
    pub fn trainable_model(
        &self,
        ops: Ops,
        device: &Device,
    ) -> Result<(Model, HashMap<String, Var>)> {
        let mut vars = HashMap::new();
        let model = self.build(ops, device, |name, weight| {
            let var = Var::from_tensor(&weight)?;
            vars.insert(name.to_string(), var.clone());
            Ok(var.into_inner())
        })?;
        Ok((model, vars))
    }

    /// Writes this checkpoint into `folder`, with `vars` as its weights.
    pub fn save(&self, vars: &HashMap<String, Var>, folder: &Path) -> Result<()> {
        for name in [CONFIG, TOKENIZER] {
            fs::write(folder.join(name), fs::read(self.source.get(name)?)?)?;
        }
        let weights = vars
            .iter()
            .map(|(name, var)| (name, var.as_tensor().clone()));
        candle_core::safetensors::save(&weights.collect(), folder.join(SAFETENSORS))?;
        Ok(())
    }

    fn build(
        &self,
        ops: Ops,
        device: &Device,
        mut adopt: impl FnMut(&str, Tensor) -> Result<Tensor>,
    ) -> Result<Model> {
        let mut build = || {
            let shards = self.shards()?;
            Model::new(&self.config, ops, &mut |name, shape| {
                // A state dict from transformers 5 has a new name for the output layer.
                for stored in [name, &name.replace("embed_out", "lm_head")] {
                    if let Some(shard) = shards.iter().find(|s| s.contains_tensor(stored)) {
                        return adopt(name, shard.get(shape, stored)?.to_device(device)?);
                    }
                }
                bail!("it has no weight {name}")
            })
        };
        build().with_context(|| format!("cannot load the model {}", self.name))
    }

    fn shards(&self) -> Result<Vec<VarBuilder<'static>>> {
        for format in [SAFETENSORS, PYTORCH] {
            let Some(paths) = self.weight_files(format)? else {
                continue;
            };
            let open = |path: &PathBuf| {
                let shard = if format == PYTORCH {
                    VarBuilder::from_pth(path, DType::F32, &Device::Cpu)
                } else {
                    // SAFETY: nothing writes to a checkpoint while a model is built from it, and
                    // the mapping ends there, since each weight is copied out of it.
                    unsafe {
                        VarBuilder::from_mmaped_safetensors(&[path], DType::F32, &Device::Cpu)
                    }
                };
                shard.with_context(|| format!("{} is damaged or incomplete", path.display()))
            };
            return paths.iter().map(open).collect();
        }
        bail!("it has neither {SAFETENSORS} nor {PYTORCH}, whole or in shards")
    }

    /// The file `whole`, or the shards that stand for it.
    fn weight_files(&self, whole: &str) -> Result<Option<Vec<PathBuf>>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if let Some(path) = self.source.find(whole)? {
            return Ok(Some(vec![path]));
        }
        let name = format!("{whole}.index.json");
        let Some(path) = self.source.find(&name)? else {
            return Ok(None);
        };
        let index: Index = serde_json::from_slice(&fs::read(path)?).context(name)?;
        let shards: BTreeSet<_> = index.weight_map.into_values().collect();
        let fetch = |shard: &String| {
            let inside = Path::new(shard).file_name() == Some(shard.as_ref());
            ensure!(inside, "its shard {shard} is not a plain file name");
            self.source.get(shard)
        };
        shards.iter().map(fetch).collect::<Result<_>>().map(Some)
    }
}
