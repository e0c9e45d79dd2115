"""Makes the copies of Candle's crates that this project builds on, in `copies`.

    candle-transformers  with only its dependency on candle-nn changed
    stock                a few of its models, as they are
    slow                 those on Candle's differentiable ops
    recipes              those on candle-fused-nn, with the manual's further recipes
    candle-nn-tests      candle-nn's own tests of what candle-fused-nn replaces

With --few the first has only those few models too, which builds far sooner.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

VERSION = "0.11.1"
HERE = Path(__file__).resolve().parent
COPIES = HERE / "copies"
MODELS = (
    "bert",
    "gemma",
    "llama",
    "qwen2",
    "resnet",
    "stable_diffusion",
    "with_tracing",
)
DIFFUSION = ("attention", "resnet", "unet_2d_blocks", "vae")
TESTS = ("batch_norm", "group_norm", "layer_norm", "loss", "ops")
THE_LINE = 'package = "candle-fused-nn"\npath = "../../.."'

# A file, a pattern that must match there, and what replaces it.
Edit = tuple[str, str, str]

SLOW: list[Edit] = [
    *(
        edit
        for name in ("gemma", "llama", "qwen2")
        for edit in (
            (name, r"softmax_last_dim\((&\w+)\)", r"softmax(\1, candle::D::Minus1)"),
            (name, r"rotary_emb::rope\(", "rotary_emb::rope_slow("),
        )
    ),
    ("with_tracing", r"(Module for RmsNorm.*?inner\.forward)", r"\1_diff"),
    (
        "with_tracing",
        r"(Module for LayerNorm.*?)self\.inner\.forward\(xs\)",
        r"\1crate::helpers::slow_layer_norm(&self.inner, xs)",
    ),
]

RECIPES: list[Edit] = [
    ("with_tracing", r"inner: (candle_nn::(Layer|Rms)Norm)", r"pub inner: \1"),
    (
        "bert",
        r"let attention_scores = \(attention_scores /.*?\};",
        (
            "let op = crate::helpers::attention(self.attention_head_size);"
            "let attention_probs = attention_scores.apply_op2(attention_mask, op)?;"
        ),
    ),
    (
        "bert",
        r"self\.layer_norm\.forward\(&\((\w+) \+ (\w+)\)\?\)",
        r"crate::helpers::add_layer_norm(&self.layer_norm.inner, &\1, \2)",
    ),
    (
        "llama",
        r"let att = \(q\.matmul.*?softmax_last_dim\(&att\)\?;",
        (
            "let op = crate::helpers::attention(self.head_dim).causal();"
            "let att = q.matmul(&k.t()?)?.apply_op1(op)?;"
        ),
    ),
    (
        "llama",
        r"let x = \((self\.attn\.[^;]*?) \+ residual\)\?;(.*?)self\.rms_2\.forward\(&x\)\?",
        r"let (normed, x) = crate::helpers::add_rms_norm(&self.rms_2.inner, &\1, residual)?;\2normed",
    ),
    (
        "qwen2",
        r"let scale = .*?\((query_states\.matmul[^;]*?) \* scale.*?softmax_last_dim[^;]*;",
        r"let attn_weights = \1.apply_op1(crate::helpers::attention(self.head_dim).causal())?;",
    ),
    ("qwen2", r"if seq_len <= 1", "if true"),
    (
        "qwen2",
        r"let xs = \(xs \+ residual\)\?;(.*?)xs\.apply\(&(self\.post_attention_layernorm)\)\?",
        r"let (normed, xs) = crate::helpers::add_rms_norm(&\2.inner, &xs, residual)?;\1normed",
    ),
    ("stable_diffusion/resnet", r"nn::GroupNorm", "nn::Func<'static>"),
    ("stable_diffusion/resnet", r"nn::group_norm", "crate::helpers::group_norm_silu"),
    ("stable_diffusion/resnet", r"nn::ops::silu\(&([^;]*?)\)\?\)\?;", r"\1)?;"),
]


def source_of(crate: str) -> Path:
    name = f"{crate}@{VERSION}"
    subprocess.run(
        ["cargo", "info", "--quiet", name], check=True, capture_output=True, cwd="/"
    )
    home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    return next(home.glob(f"registry/src/*/{crate}-{VERSION}"))


def edit(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    if count == 0:
        sys.exit(f"{path} has no {pattern}")
    path.write_text(text)


def declare(path: Path, modules: tuple[str, ...]) -> None:
    path.write_text("".join(f"pub mod {name};\n" for name in modules))


def copy(name: str, few: bool, fused: bool, edits: list[Edit]) -> None:
    folder = COPIES / name
    shutil.copytree(source_of("candle-transformers"), folder)
    manifest, source = folder / "Cargo.toml", folder / "src"
    edit(manifest, r'name = "candle-transformers"', f'name = "{name}"')
    edit(
        manifest, r'name = "candle_transformers"', f'name = "{name.replace("-", "_")}"'
    )
    if fused:
        edit(manifest, r"(\[dependencies.candle-nn\]\n)[^\n]*", rf"\1{THE_LINE}")
    if not few:
        return
    shutil.copy(
        HERE / "helpers" / f"{name}.rs" if edits else os.devnull, source / "helpers.rs"
    )
    declare(
        source / "lib.rs",
        ("generation", "helpers", "models", "quantized_var_builder", "utils"),
    )
    edit(source / "lib.rs", r"\A", "#![allow(warnings)]\n")
    declare(source / "models" / "mod.rs", MODELS)
    declare(source / "models" / "stable_diffusion" / "mod.rs", DIFFUSION)
    # In f16 its fill is −inf, and 0 times that makes every score NaN.
    for file, pattern, replacement in [("bert", r"f32::MIN", "-1e4f32"), *edits]:
        edit(source / "models" / f"{file}.rs", pattern, replacement)


def copy_tests() -> None:
    folder = COPIES / "candle-nn-tests"
    (folder / "tests").mkdir(parents=True)
    for name in TESTS:
        shutil.copy(source_of("candle-nn") / "tests" / f"{name}.rs", folder / "tests")
    # It trains on one value, whose variance is NaN in Candle and an error here.
    edit(
        folder / "tests" / "batch_norm.rs", r"\.reshape\(\(1, 1\)\)", ".repeat((2, 1))"
    )
    (folder / "Cargo.toml").write_text(f"""[workspace]
[package]
name = "candle-nn-tests"
edition = "2021"
[features]
cuda = ["candle-nn/cuda"]
[lints.rust]
unexpected_cfgs = "allow"
[dependencies]
anyhow = "1"
candle = {{ package = "candle-core", version = "0.11" }}
rand = "0.9"
[dependencies.candle-nn]
{THE_LINE}
""")
    shutil.copy(HERE / "Cargo.lock", folder)


def main() -> None:
    shutil.rmtree(COPIES, ignore_errors=True)
    # The repository's own versions, so that its builds of them serve here too.
    shutil.copy(HERE.parent.parent / "Cargo.lock", HERE)
    copy("candle-transformers", few="--few" in sys.argv, fused=True, edits=[])
    copy("stock", few=True, fused=False, edits=[])
    copy("slow", few=True, fused=False, edits=SLOW)
    copy("recipes", few=True, fused=True, edits=RECIPES)
    with (COPIES / "recipes" / "Cargo.toml").open("a") as manifest:
        manifest.write('[dependencies.candle-fused]\npath = "../../../.."\n')
    copy_tests()


if __name__ == "__main__":
    main()
