#!/usr/bin/env bash
# Runs the CUDA tests of a built suite under the four tools of compute-sanitizer, in turn.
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

# initcheck misses some of cuBLAS's stores, and sees it load padding. So the suite fills each product's result
# and workspace with NaN first, and a value that was never written still fails.
sanitize() {
  local tool=$1 log=$logs/$1.log verdict=clean started=$SECONDS
  # Some tests provoke a failed CUDA call, and any other such call fails its test. A sanitizer's own
  # records would count as growth of memory, and NCCL's kernels wait for the other process.
  local skipped=(--skip memory:: --skip nccl::)
  # Where a graph uses one address for two allocations in turn, memcheck holds both to the last size.
  [[ $tool != memcheck ]] || skipped+=(--skip graphs::)
  # A tool takes gigabytes of the GPU for launches that are queued or come from several threads,
  # and loses track of them when it runs out.
  compute-sanitizer --tool "$tool" --target-processes all --print-limit 100000 \
    --force-synchronization-limit 1 --report-api-errors no --show-backtrace device "${options[@]}" \
    "$binary" --test-threads 1 "${filters[@]}" "${skipped[@]}" >"$log" 2>&1 || verdict=FAILED
  grep -q '^test result: ok\. [1-9]' "$log" && grep -q '^========= .*SUMMARY' "$log" || verdict=FAILED

  # racecheck faults cuBLAS's own nvjet kernels, and crashes them if it is told to leave them out.
  local reports
  reports=$(grep -E '=========  *[^ ]' "$log" |
    grep -vE 'COMPUTE-SANITIZER$|SUMMARY: [0-9]+ (errors?$|hazards?)|(Race reported between|  and) .* access at nvjet_') || true
  [[ -z $reports ]] || verdict=FAILED

  echo "$tool: $verdict in $((SECONDS - started)) s ($log)"
  grep -E '^test result|FAILED$' "$log" || true
  [[ -z $reports ]] || head -n 16 <<<"$reports" | cut -c -200
  [[ $verdict == clean ]]
}

status=0
for tool in "${tools[@]}"; do
  sanitize "$tool" || status=1
done
exit "$status"
