name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      # The toolkits and target folders need more room than a fresh runner has.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: rustup default 1.95.0 && rustup component add clippy rustfmt
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/candle-fused/objs
            ~/.cache/huggingface
          key: kernels-and-model-${{ hashFiles('Cargo.lock', '.ci/tools.sh') }}
          restore-keys: kernels-and-model-
      - run: .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95.0 && rustup component add clippy
      - run: cargo clippy --release --locked --features metal --all-targets -- -D warnings
      - run: cargo test --release --locked --features metal
      - run: cargo run --release --locked --features metal --example perplexity
      - run: cargo bench --locked --features metal --bench speed -- softmax:f32:4096x4096 loss-grad:bf16:512x50257
