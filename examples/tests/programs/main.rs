//! The three programs from their arguments to their output, on the device that the build is for.

mod child;
mod configs;
#[expect(dead_code, reason = "its main")]
#[path = "../../finetune.rs"]
mod finetune;
mod fixture;
mod formats;
#[expect(dead_code, reason = "its main")]
#[path = "../../generate.rs"]
mod generate;
mod hub;
mod mock_hub;
#[expect(dead_code, reason = "its main")]
#[path = "../../perplexity.rs"]
mod perplexity;

use std::fs;

use anyhow::{Context, Result};
use clap::Parser;
use fixture::{Fixture, POSITIONS};
use formats::Format;
use serde_json::{Value, json};

const TEXT: &str = "The tide turned at noon.\nA naïve visitor waited on the pier,\nand the ferry \
                    stayed where it was.\n";

/// What a program prints, given a model's folder and its other arguments.
fn run(program: &str, model: &str, args: &[&str]) -> Result<String> {
    let (line, mut out) = ([&[program, "--model", model], args].concat(), Vec::new());
    match program {
        "perplexity" => perplexity::run(&Parser::try_parse_from(line)?, &mut out)?,
        "generate" => generate::run(&Parser::try_parse_from(line)?, &mut out)?,
        _ => finetune::run(&Parser::try_parse_from(line)?, &mut out)?,
    }
    Ok(String::from_utf8(out)?)
}

/// The number after each `label` in a program's output.
fn figures(output: &str, label: &str) -> Vec<f64> {
    let figure = |rest: &str| rest.split([' ', ',', ')', '\n']).next()?.parse().ok();
    output.split(label).skip(1).filter_map(figure).collect()
}

fn mean_loss(model: &str, text: &str) -> Result<f64> {
    let output = run("perplexity", model, &["--text", text, "--context", "40"])?;
    Ok(figures(&output, "\nmean loss: ")[0])
}

fn generated(model: &Fixture, args: &[&str]) -> Result<Vec<Value>> {
    let output = run("generate", &model.path(""), &[&["--json"], args].concat())?;
    let report: Value = serde_json::from_str(&output)?;
    report["content"].as_array().cloned().context(output)
}

#[track_caller]
fn assert_fails(outcome: Result<String>, cause: &str) {
    let error = format!("{:#}", outcome.expect_err(cause));
    assert!(error.contains(cause), "{error:?} lacks {cause:?}");
}

#[test]
fn perplexity_matches_transformers_for_each_kind_of_model() -> Result<()> {
    // The losses of Hugging Face transformers, in float64, on the same files.
    for (settings, expected) in [
        (json!({}), 7.065934),
        (
            json!({"use_parallel_residual": false, "rotary_pct": 1.0}),
            7.410199,
        ),
        (
            json!({"tie_word_embeddings": true, "attention_bias": false}),
            6.883376,
        ),
        (
            json!({"hidden_act": "gelu_fast", "rotary_emb_base": 50}),
            7.109014,
        ),
        (
            json!({"rope_scaling": {"type": "linear", "factor": 4.0}}),
            7.093712,
        ),
    ] {
        let model = Fixture::with(settings.clone())?;
        let text = model.write("text", TEXT)?;
        let args = ["--text", &text, "--context", "40", "--compare"];
        let output = run("perplexity", &model.path(""), &args)?;
        assert!(output.contains("tokens: 97 (94 predicted)"), "{output}");
        let perplexity = figures(&output, "\nperplexity: ")[0].ln();
        let mut losses = figures(&output, "(loss ");
        losses.extend([figures(&output, "\nmean loss: ")[0], perplexity]);
        let close = |loss: &&f64| (**loss - expected).abs() < 1e-5;
        assert_eq!(
            losses.iter().filter(close).count(),
            4,
            "{settings} {output}"
        );
    }
    Ok(())
}

#[test]
fn a_text_saved_on_windows_has_the_same_loss() -> Result<()> {
    let model = Fixture::new()?;
    let loss = |bytes: &[u8]| mean_loss(&model.path(""), &model.write("text", bytes)?);
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = loss(TEXT.as_bytes())?;
    assert_eq!([loss(windows.as_bytes())?, loss(&utf16)?], [expected; 2]);
    Ok(())
}

#[test]
fn weights_in_every_format_give_the_same_loss() -> Result<()> {
    for format in Format::ALL {
        let model = Fixture::new()?;
        let text = model.write("text", TEXT)?;
        let expected = mean_loss(&model.path(""), &text)?;
        formats::convert(&model, format)?;
        assert_eq!(mean_loss(&model.path(""), &text)?, expected, "{format:?}");
    }
    Ok(())
}

#[test]
fn a_bad_argument_is_named() -> Result<()> {
    let model = Fixture::new()?;
    let folder = model.path("");
    for (bytes, cause) in [
        (&b""[..], "it is empty"),
        (b"a", "a single token"),
        (b"caf\xe9 noir", "line 1 is not valid UTF-8"),
    ] {
        let args = ["--context", "8", "--text", &model.write("text", bytes)?];
        assert_fails(run("perplexity", &folder, &args), cause);
    }
    for (line, cause) in [
        ("perplexity --context 8 --text missing", "the text missing"),
        ("perplexity --context 65", "more than the 64 tokens"),
        ("perplexity --context 1", "nothing to predict"),
        ("generate --prompt=", "the prompt is empty"),
        ("generate --prompt a --max-tokens 64", "more than the 64"),
        ("generate --top-logprobs 1025", "--top-logprobs"),
        ("generate --top-p 0", "--top-p"),
        ("generate --min-p -0.1", "--min-p"),
        ("generate --repeat-penalty 0", "--repeat-penalty"),
        ("generate --temperature -1", "--temperature"),
        ("finetune --steps 0", "--steps"),
        ("finetune --learning-rate NaN", "--learning-rate"),
    ] {
        let words: Vec<_> = line.split(' ').collect();
        assert_fails(run(words[0], &folder, &words[1..]), cause);
    }
    let over_the_model = ["--context", "8", "--save", &folder];
    assert_fails(run("finetune", &folder, &over_the_model), "not empty");
    Ok(())
}

#[test]
fn a_bad_model_is_named() -> Result<()> {
    let score = |model: &str| run("perplexity", model, &["--context", "8"]);
    for (file, cause) in [
        ("config.json", "config.json: EOF"),
        ("tokenizer.json", "tokenizer.json: EOF"),
        ("model.safetensors", "is damaged or incomplete"),
    ] {
        let model = Fixture::new()?;
        assert_fails(score(&model.path("missing")), "no such folder");
        assert_fails(score(&model.path(file)), "give the model's folder");

        let bytes = fs::read(model.path(file))?;
        model.write(file, &bytes[..bytes.len() - 1])?;
        assert_fails(score(&model.path("")), cause);
        fs::remove_file(model.path(file))?;
        assert_fails(score(&model.path("")), file);
    }
    Ok(())
}

#[test]
fn generate_reports_in_the_shape_of_openai() -> Result<()> {
    let keys = |value: &Value| {
        let mut keys = Vec::from_iter(value.as_object().unwrap().keys().cloned());
        keys.sort();
        keys
    };
    let steps = generated(&Fixture::new()?, &["--top-logprobs", "3"])?;
    assert_eq!(steps.len(), 32);
    for step in &steps {
        assert_eq!(keys(step), ["bytes", "logprob", "token", "top_logprobs"]);
        let top = step["top_logprobs"].as_array().unwrap();
        assert_eq!(top.len(), 3);
        assert!(top.is_sorted_by(|a, b| a["logprob"].as_f64() >= b["logprob"].as_f64()));
        assert_eq!(keys(&top[0]), ["bytes", "logprob", "token"]);
        // Greedy decoding takes the first alternative.
        assert_eq!(step["bytes"], top[0]["bytes"]);
        assert_eq!(step["logprob"], top[0]["logprob"]);
    }
    Ok(())
}

#[test]
fn generated_text_scores_the_same_in_one_pass() -> Result<()> {
    let (model, most) = (Fixture::new()?, POSITIONS - 3);
    for temperature in ["0", "0.7"] {
        let line = format!("--check --prompt The --max-tokens {most} --temperature {temperature}");
        let args: Vec<_> = line.split(' ').chain(["--top-logprobs", "0"]).collect();
        assert_eq!(generated(&model, &args)?.len(), most);
    }
    Ok(())
}

#[test]
fn generate_follows_its_seed_and_its_filters() -> Result<()> {
    let model = Fixture::new()?;
    let tokens = |flags: &str| -> Result<Vec<Value>> {
        let args = format!("--max-tokens 24 {flags}");
        let steps = generated(&model, &args.split_whitespace().collect::<Vec<_>>())?;
        Ok(steps.iter().map(|step| step["bytes"].clone()).collect())
    };
    let (greedy, sampled) = (tokens("")?, tokens("--temperature 5 --seed 1")?);
    assert_ne!(sampled, greedy);
    assert_eq!(sampled, tokens("--temperature 5 --seed 1")?);
    assert_ne!(sampled, tokens("--temperature 5 --seed 2")?);
    for filter in ["--top-k 1", "--top-p 1e-6", "--min-p 1"] {
        assert_eq!(
            tokens(&format!("--temperature 5 {filter}"))?,
            greedy,
            "{filter}"
        );
    }
    // A penalty below 1 rewards a token that is in the text already.
    assert_ne!(
        tokens("--repeat-penalty 0.001")?,
        tokens("--repeat-penalty 1000")?
    );
    Ok(())
}

#[test]
fn generate_stops_after_an_end_of_text_token() -> Result<()> {
    let model = Fixture::with(json!({"eos_token_id": Vec::from_iter(0..256)}))?;
    assert_eq!(generated(&model, &[])?.len(), 1);
    Ok(())
}

#[test]
fn finetune_follows_candle_and_saves_a_better_model() -> Result<()> {
    let model = Fixture::new()?;
    let (text, tuned) = (model.write("text", TEXT)?, model.path("tuned"));
    let line = "--steps 10 --context 40 --learning-rate 3e-3 --compare".split(' ');
    let args: Vec<_> = line.chain(["--text", &text, "--save", &tuned]).collect();
    let output = run("finetune", &model.path(""), &args)?;

    let ours = figures(&output, "candle-fused: loss ");
    let theirs = figures(&output, "candle: loss ");
    assert_eq!((ours.len(), theirs.len()), (10, 10), "{output}");
    let close = |(ours, theirs): (&f64, f64)| (ours - theirs).abs() < 1e-3;
    assert!(ours.iter().zip(theirs).all(close), "{output}");
    assert!(
        ours.is_sorted_by(|before, after| before > after),
        "{output}"
    );
    // The text is a single batch, so each loss is that of the whole text.
    assert!((mean_loss(&model.path(""), &text)? - ours[0]).abs() < 1e-5);
    assert!(mean_loss(&tuned, &text)? < ours[9]);
    Ok(())
}

#[test]
fn a_saved_model_is_labelled_for_transformers() -> Result<()> {
    let model = Fixture::with(json!({"torch_dtype": "float16", "dtype": "bfloat16"}))?;
    let tuned = model.path("tuned");
    let args = ["--steps", "1", "--context", "8", "--save", &tuned];
    run("finetune", &model.path(""), &args)?;

    let weights = fs::read(model.path("tuned/model.safetensors"))?;
    let (_, header) = safetensors::SafeTensors::read_metadata(&weights)?;
    let metadata = serde_json::to_value(header.metadata())?;
    assert_eq!(metadata, json!({"format": "pt"}));

    model.set("torch_dtype", json!("float32"))?;
    model.set("dtype", json!("float32"))?;
    let read =
        |name| -> Result<Value> { Ok(serde_json::from_slice(&fs::read(model.path(name))?)?) };
    assert_eq!(read("tuned/config.json")?, read("config.json")?);
    Ok(())
}
