#!/usr/bin/env bash
# Runs the CUDA tests of a built suite under the four tools of compute-sanitizer, side by side.
#
#   tests/sanitize.sh BINARY [FILTER...]
#
# TOOLS                 the tools to run (default: all four)
# SANITIZER_OPTIONS     more options for compute-sanitizer
# LOGS                  the folder for the full logs (default: a new temporary one)
# CANDLE_FUSED_SMALL=0  full sizes, in place of the reduced ones
set -euo pipefail

if (($# == 0)); then
  echo "usage: $0 BINARY [FILTER...]" >&2
  exit 2
fi
binary=$1 filters=("${@:2}")
((${#filters[@]})) || filters=(::cuda::)
read -ra tools <<<"${TOOLS:-memcheck racecheck initcheck synccheck}"
read -ra options <<<"${SANITIZER_OPTIONS:-}"
logs=${LOGS:-$(mktemp -d)}
mkdir -p "$logs"
export CANDLE_FUSED_SMALL=${CANDLE_FUSED_SMALL:-1}

sanitize() {
  local tool=$1 log=$logs/$1.log verdict=clean
  # Some tests provoke a failed CUDA call, and any other such call fails its test. A sanitizer's own
  # records would count as growth of memory, and NCCL's kernels wait for the other process.
  local skipped=(--skip memory:: --skip nccl::)
  # Where a graph uses one address for two allocations in turn, memcheck holds both to the last size.
  [[ $tool != memcheck ]] || skipped+=(--skip graphs::)
  compute-sanitizer --tool "$tool" --error-exitcode 99 --target-processes all --print-limit 20 \
    --report-api-errors no --show-backtrace device "${options[@]}" \
    "$binary" "${filters[@]}" "${skipped[@]}" >"$log" 2>&1 || verdict=FAILED
  grep -q '^test result: ok\. [1-9]' "$log" || verdict=FAILED

  # In one piece, since the tools end in any order.
  local report
  report=$(
    echo "$tool: $verdict in $SECONDS s ($log)"
    grep -E '^test result|SUMMARY' "$log"
    grep -E -m 16 '^=========  *[^ ]|\.\.\. FAILED$' "$log" | grep -v SUMMARY | cut -c -200
  ) || true
  echo "$report"
  [[ $verdict == clean ]]
}

pids=()
for tool in "${tools[@]}"; do
  sanitize "$tool" &
  pids+=($!)
done
status=0
for pid in "${pids[@]}"; do
  wait "$pid" || status=1
done
exit "$status"
