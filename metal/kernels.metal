// The entry points. All take the same arguments: a buffer for each slot, and then the two structs.

// Declared to the compiler, so that a pipeline can run this many whatever registers it needs.
#define FUSED_THREADS 512

#define FUSED_KERNEL(name, body)                                                               \
    [[max_total_threads_per_threadgroup(FUSED_THREADS)]] kernel void name(                     \
        device uchar* x [[buffer(0)]],                                                         \
        device uchar* out [[buffer(1)]],                                                       \
        device uchar* slot2 [[buffer(2)]],                                                     \
        device uchar* slot3 [[buffer(3)]],                                                     \
        device uchar* slot4 [[buffer(4)]],                                                     \
        device uchar* slot5 [[buffer(5)]],                                                     \
        device uchar* slot6 [[buffer(6)]],                                                     \
        device uchar* slot7 [[buffer(7)]],                                                     \
        device uchar* slot8 [[buffer(8)]],                                                     \
        device uchar* slot9 [[buffer(9)]],                                                     \
        device uchar* slot10 [[buffer(10)]],                                                   \
        device uchar* partials_in [[buffer(11)]],                                              \
        device uchar* partials_out [[buffer(12)]],                                             \
        constant fused::Params& params [[buffer(13)]],                                         \
        constant fused::Dispatch& dispatch [[buffer(14)]],                                     \
        threadgroup uint* shared [[threadgroup(0)]],                                           \
        uint3 group [[threadgroup_position_in_grid]],                                          \
        uint3 groups [[threadgroups_per_grid]],                                                \
        uint3 threads [[threads_per_threadgroup]],                                             \
        uint simd_group [[simdgroup_index_in_threadgroup]],                                    \
        uint simd_lane [[thread_index_in_simdgroup]]) {                                        \
        const fused::Context cx = {                                                            \
            &params,                                                                           \
            {dispatch.in_place != 0 ? out : x, out, slot2, slot3, slot4, slot5, slot6, slot7,  \
             slot8, slot9, slot10, partials_in, partials_out},                                 \
            shared,                                                                            \
            ulong(dispatch.first_group) + group.x,                                             \
            group.y, groups.y,                                                                 \
            group.z, groups.z,                                                                 \
            simd_group * fused::SIMD_WIDTH + simd_lane, threads.x};                            \
        body(cx);                                                                              \
    }

#define FUSED_PACKED_AND_SINGLE(name, walk, Op)              \
    FUSED_KERNEL(name##_packed, walk<Op<fused::PACK>>)       \
    FUSED_KERNEL(name##_single, walk<Op<1>>)

FUSED_PACKED_AND_SINGLE(softmax, fused::reduce_and_store, fused::Softmax)
FUSED_PACKED_AND_SINGLE(softmax_gradient, fused::reduce_and_store, fused::SoftmaxGradient)
FUSED_PACKED_AND_SINGLE(loss, fused::reduce, fused::Loss)
FUSED_PACKED_AND_SINGLE(loss_gradient, fused::reduce_and_store, fused::Loss)
FUSED_PACKED_AND_SINGLE(moments, fused::reduce, fused::Moments)
FUSED_PACKED_AND_SINGLE(moments_gradient, fused::reduce_and_store, fused::Moments)
FUSED_PACKED_AND_SINGLE(log_probs, fused::reduce, fused::log_probs::LogProbs)
FUSED_KERNEL(top_k, fused::log_probs::top_k)
FUSED_KERNEL(total_single, fused::reduce<fused::Total>)
FUSED_KERNEL(convert_single, fused::convert)
