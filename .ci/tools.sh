# shellcheck shell=bash
# Each function installs a toolchain if it is missing, and sets up this shell to use it.
# None needs a GPU or a Mac. To work by hand: source .ci/tools.sh && use_cuda

ci=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/candle-fused

# conda_prefix NAME PACKAGE...
conda_prefix() {
  local prefix=$cache/$1 && shift
  local package missing=()
  for package in "$@"; do
    [[ $package == *=* ]] || package+="=[0-9]"
    compgen -G "$prefix/conda-meta/${package/=/-}*.json" >/dev/null || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
}

use_python() {
  conda_prefix python python=3.12 pip shellcheck
  export PATH=$cache/python/bin:$PATH
  PIP_ROOT_USER_ACTION=ignore python -m pip install --quiet --requirement "$ci/requirements.txt"
}

use_clang() {
  command -v clang++ >/dev/null && return
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends clang
}

use_cuda() {
  conda_prefix cuda cuda-version=13.0 cuda-nvcc-impl cuda-nvcc-tools cuda-cudart-dev cuda-driver-dev \
    cuda-nvrtc-dev libcublas-dev libcurand-dev cuda-cuobjdump cuda-nvdisasm
  conda_prefix nccl cuda-version=13.0 nccl
  local toolkit=$cache/cuda
  local libraries=$toolkit/targets/x86_64-linux/lib
  cmp -s "$ci/nvcc" "$toolkit/cached/nvcc" || install -D "$ci/nvcc" "$toolkit/cached/nvcc"
  export CUDA_HOME=$toolkit CUDA_PATH=$toolkit CUDA_ROOT=$toolkit NVCC=$toolkit/cached/nvcc
  export PATH=$PATH:$toolkit/bin LIBRARY_PATH=$libraries:$libraries/stubs:$cache/nccl/lib
  export CUDA_COMPUTE_CAP=90
  # Candle compiles its kernels on half of the cores unless told otherwise.
  CUDAFORGE_THREADS=$(nproc) && export CUDAFORGE_THREADS
}

# A second Rust with Apple's standard library: enough to type-check and lint, but not to link.
use_apple_rust() {
  use_clang
  conda_prefix apple-rust rust=1.96.0 rust-std-aarch64-apple-darwin=1.96.0
  export PATH=$cache/apple-rust/bin:$PATH CARGO_TARGET_DIR=$cache/apple-target
  export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
  export CC_aarch64_apple_darwin=clang CFLAGS_aarch64_apple_darwin=-ffreestanding
}
