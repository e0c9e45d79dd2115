// nvcc -std=c++17 -shared -Xcompiler -fPIC softmax.cu
#include "../ops/softmax.cuh"
#include "launch.cuh"

using namespace fused;
using namespace fused::standalone;

// The softmax of the whole vector. Both pointers are on the device.
extern "C" void solve(const float* input, float* output, int N) {
    using Op = softmax::Softmax<f32, Map, WITH_NONE>;
    const std::lock_guard<std::mutex> lock(scratch_mutex);
    if (N > 0) {
        auto params = rows_of<Op>(input, 1, N);
        params.options.scaling = UNSCALED;
        params.operands[OUT] = operand(output);
        const i64 splits = fold_splits<Op>(params);
        launch<Op>(params, {&Phases::gather, &Phases::store}, splits);
    }
    cudaDeviceSynchronize();
}
