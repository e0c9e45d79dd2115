// Arithmetic, all in float. The host turns fast math off, which would assume away infinities and NaN.

#define FUSED_UNROLL _Pragma("clang loop unroll(full)")

namespace fused {

constant constexpr float INF = INFINITY;
constant constexpr float LOWEST = -3.402823466e38f;
// Exponents are in base 2.
constant constexpr float PER_NAT = 1.442695041f;
// An exponent whose power is exactly 0.
constant constexpr float UNDERFLOW_EXPONENT = -2000.0f;

METAL_FUNC float not_a_number() { return as_type<float>(0x7fc00000u); }

// Unlike fmax, it keeps a NaN.
METAL_FUNC float at_least(float value, float bound) { return value < bound ? bound : value; }

// A product in which a weight of 0 wins over an infinity.
METAL_FUNC float weigh(float weight, float value) { return weight == 0.0f ? 0.0f : weight * value; }

// Metal has no log1p. The quotient makes up for what the sum rounded away.
METAL_FUNC float log_one_plus(float value) {
    const float sum = 1.0f + value;
    return sum == 1.0f ? value : precise::log(sum) * (value / (sum - 1.0f));
}

METAL_FUNC float from_f16(ushort bits) { return float(as_type<half>(bits)); }
METAL_FUNC ushort to_f16(float value) { return as_type<ushort>(half(value)); }

// By hand, since the bfloat type would need macOS 14.
METAL_FUNC float from_bf16(ushort bits) { return as_type<float>(uint(bits) << 16); }

METAL_FUNC ushort to_bf16(float value) {
    const uint bits = as_type<uint>(value);
    return ushort(isnan(value) ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

struct Capped {
    float value, slope;
};

// cap · tanh(scale · x / cap) and its slope, from one power.
METAL_FUNC Capped softcap(constant Options& options, float x) {
    const float cap = options.cap;
    const float decay = precise::exp2(-fabs(x) * options.cap_rate);
    const float inverse = 1.0f / (1.0f + decay);
    const float value = isinf(x) ? x : copysign(fma(-cap, decay, cap) * inverse, x);
    return Capped{value, 4.0f * decay * inverse * inverse};
}

}  // namespace fused
