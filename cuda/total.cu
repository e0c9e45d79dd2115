#include "core/kernel.cuh"
#include "ops/convert.cuh"
#include "ops/total.cuh"

FUSED_KERNEL(total_f32_single, 256, Total<f32>)
FUSED_KERNEL(total_f64_single, 256, Total<f64>)
FUSED_KERNEL(convert_f32_single, 256, Convert<f32>)
FUSED_KERNEL(convert_f64_single, 256, Convert<f64>)
