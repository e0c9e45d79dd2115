#!/usr/bin/env bash
# Builds each file of cuda/solve alone, as a user would, and checks it on a GPU.
#
#   tests/solve/run.sh                 both steps
#   tests/solve/run.sh build FOLDER    needs nvcc, but no GPU
#   tests/solve/run.sh check FOLDER    needs a GPU, but no nvcc
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
names=(cross_entropy softmax moments)

fail() {
  echo "$*" >&2
  exit 1
}

build() {
  local name calls
  mkdir -p "$1"
  for name in "${names[@]}"; do
    # The library holds the whole CUDA runtime, so only the kept object tells what `solve` calls.
    nvcc -std=c++17 -shared -Xcompiler -fPIC "$here/../../cuda/solve/$name.cu" -o "$1/$name.so" \
      --keep --keep-dir "$scratch"
    calls=$(nm --undefined-only "$scratch/$name.o")
    if grep -E 'cudaMalloc|cudaMemcpy' <<<"$calls"; then fail "$name.cu allocates or copies"; fi
    grep -q cudaDeviceSynchronize <<<"$calls" || fail "$name.cu never calls cudaDeviceSynchronize"
    nm --dynamic --defined-only "$1/$name.so" | grep ' T solve$' >/dev/null || fail "$name.cu exports no solve"
  done
  nvcc -std=c++17 -O2 -Xcompiler -Wall,-Wextra,-Werror "$here/check.cpp" -o "$1/check" -ldl
}

check() {
  local name status=0
  for name in "${names[@]}"; do
    "$1/check" "$name" "$1/$name.so" || status=1
  done
  return "$status"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
case $#:${1:-} in
0:)
  build "$scratch/built"
  check "$scratch/built"
  ;;
2:build) build "$2" ;;
2:check) check "$2" ;;
*) fail "usage: $0 [build FOLDER | check FOLDER]" ;;
esac
