// nvcc -std=c++17 -shared -Xcompiler -fPIC cross_entropy.cu
#include "../ops/loss/loss.cuh"
#include "../ops/total.cuh"
#include "launch.cuh"

using namespace fused;
using namespace fused::standalone;

// Rows are processed in slices that fit `row_losses`, and each slice leaves one partial state.
constexpr int SLICE_ROWS = (1u << 31) / MAX_PARTIALS;
static __device__ float row_losses[SLICE_ROWS];
static __device__ uint4 slice_states[MAX_PARTIALS * STATE_BYTES / sizeof(uint4)];

// The mean loss of B rows of C logits. All pointers are on the device. As in the crate, a target of
// −100 is ignored, any other that is out of range makes the loss NaN, and the loss of nothing is 0.
extern "C" void solve(const float* logits, const int* target, float* loss, int B, int C) {
    namespace ce = fused::loss;
    using RowLoss = ce::Loss<f32, Map, WITH_NONE>;
    using Mean = total::Total<f32, Strided<f32, 4>, WITH_ALL>;
    const std::lock_guard<std::mutex> lock(scratch_mutex);
    const i64 rows = C > 0 ? std::max(B, 0) : 0;
    f32* const losses = address_of(row_losses);
    const auto states = reinterpret_cast<Mean::State*>(address_of(slice_states));
    const auto with_targets = [&](auto params, int slot, i64 first) {
        params.operands[slot] = operand(target + first, DType::I32);
        params.geometry.table[1 + slot] = 1;
        params.options.ignored[0] = params.options.ignored[1] = -100;
        params.options.classes = C;
        params.options.shrink = ce::SHRINK<f32>;
        return params;
    };

    u32 slices = 0;
    for (i64 first = 0; first < rows; first += SLICE_ROWS, ++slices) {
        const i64 count = std::min<i64>(rows - first, SLICE_ROWS);
        auto per_row = with_targets(rows_of<RowLoss>(logits + first * C, count, C), ce::TARGETS, first);
        per_row.options.scaling = UNSCALED;
        per_row.options.ids = per_row.options.confidence = 1;
        per_row.operands[ce::LOSSES] = operand(losses);
        if (count > MAX_PARTIALS / MAX_SPLITS) {
            launch<RowLoss>(per_row, {&Phases::fold, &Phases::prefetch});
        } else {
            fold_splits<RowLoss>(per_row);
            launch<RowLoss>(per_row, {&Phases::gather});
        }
        auto sum = with_targets(rows_of<Mean>(losses, 1, count), total::TARGETS, first);
        sum.partials_out = operand(states + slices);
        launch<Mean>(sum, {&Phases::fold, &Phases::save});
    }
    auto mean = with_targets(rows_of<Mean>(losses, 1, 0), total::TARGETS, 0);
    mean.options.mean = 1;
    mean.partials_in = operand(states);
    mean.operands[total::RESULT] = operand(loss);
    mean.geometry.partials = slices;
    launch<Mean>(mean, {&Phases::gather});
    cudaDeviceSynchronize();
}
