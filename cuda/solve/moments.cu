// nvcc -std=c++17 -shared -Xcompiler -fPIC moments.cu
#include "../ops/moments.cuh"
#include "launch.cuh"

using namespace fused;
using namespace fused::standalone;

// The mean and the population variance, which are NaN if N is 0. All pointers are on the device.
extern "C" void solve(const float* input, float* mean_out, float* var_out, int N) {
    using Op = moments::Moments<f32, Map, WITH_NONE>;
    const std::lock_guard<std::mutex> lock(scratch_mutex);
    auto params = rows_of<Op>(input, 1, std::max(N, 0));
    params.options.divisor = params.geometry.cols;
    params.operands[moments::MOMENTS] = operand(mean_out);
    params.operands[moments::MOMENTS].step =
        (reinterpret_cast<i64>(var_out) - reinterpret_cast<i64>(mean_out)) / i64(sizeof(f32));
    fold_splits<Op>(params);
    launch<Op>(params, {&Phases::gather});
    cudaDeviceSynchronize();
}
