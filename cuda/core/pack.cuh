// The elements of one vector load, in registers, with their memory layout.
#pragma once

#include "math.cuh"

namespace fused {

template <int Bytes> struct Unsigned;
template <> struct Unsigned<1> {
    using Type = u8;
};
template <> struct Unsigned<2> {
    using Type = unsigned short;
};
template <> struct Unsigned<4> {
    using Type = u32;
};
template <> struct Unsigned<8> {
    using Type = u64;
};

// It is stored as 32-bit words to make the compiler keep two halves in one register.
template <class T, int N> struct Pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    static constexpr int ALIGNMENT = BYTES < 16 ? BYTES : 16;
    using Bits = typename Unsigned<sizeof(T)>::Type;

    u32 words[WORDS];

    FUSED_INLINE auto operator[](int i) const {
        if constexpr (std::is_same_v<T, f32>) {
            return __uint_as_float(words[i]);
        } else if constexpr (std::is_same_v<T, f64>) {
            return __hiloint2double(words[2 * i + 1], words[2 * i]);
        } else if constexpr (std::is_same_v<T, bf16>) {
            return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        } else if constexpr (std::is_same_v<T, f16>) {
            return __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
        } else {
            return (words[i / 4] & (0xffu << (i % 4 * 8))) != 0;
        }
    }

    // Element `i` is `value(i)`, rounded to T.
    template <class F> static FUSED_INLINE Pack of(F value) {
        Pack pack;
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (std::is_same_v<T, f32>) {
                pack.words[w] = __float_as_uint(f32(value(w)));
            } else if constexpr (std::is_same_v<T, f64>) {
                pack.words[w] = w % 2 ? __double2hiint(value(w / 2)) : __double2loint(value(w / 2));
            } else if constexpr (std::is_same_v<T, u8>) {
                pack.words[w] = 0;
            } else {
                const f32 low = value(2 * w), high = N > 1 ? value(2 * w + 1) : 0;
                if constexpr (std::is_same_v<T, bf16>) {
                    pack.words[w] = bit_cast<u32>(__floats2bfloat162_rn(low, high));
                } else {
                    pack.words[w] = bit_cast<u32>(__floats2half2_rn(low, high));
                }
            }
        }
        return pack;
    }

    // From N single elements, of 16 or 32 bits.
    static FUSED_INLINE Pack join(const Pack<T, 1>* singles) {
        Pack pack;
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (sizeof(T) == 4) pack.words[w] = singles[w].words[0];
            else pack.words[w] = __byte_perm(singles[2 * w].words[0], singles[2 * w + 1].words[0], 0x5410);
        }
        return pack;
    }

    FUSED_INLINE Bits bits(int i) const {
        if constexpr (sizeof(T) == 8) return words[2 * i] | u64(words[2 * i + 1]) << 32;
        else return Bits(words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8));
    }

    // Scalar loads of the elements in `mask`. The others are 0.
    static FUSED_INLINE Pack gather(const T* from, u32 mask, i64 step = 1) {
        Pack pack{};
        FUSED_UNROLL
        for (int i = 0; i < N; ++i) {
            const Bits bits = mask >> i & 1 ? reinterpret_cast<const Bits*>(from)[i * step] : 0;
            pack.words[i * sizeof(T) / 4] |= u32(bits) << (i * sizeof(T) % 4 * 8);
            if constexpr (sizeof(T) == 8) pack.words[2 * i + 1] = bits >> 32;
        }
        return pack;
    }

    // Keeps the elements in `mask`, and takes the rest from `other`.
    FUSED_INLINE void blend(u32 mask, const Pack& other) {
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (sizeof(T) == 2 && N > 1) {
                // The multiplication moves four mask bits to the sign bits of four bytes.
                const u32 set = replicate_signs((mask >> w / 2 * 4 & 15) * 0x10204080, w);
                words[w] = (words[w] & set) | (other.words[w] & ~set);
            } else if (!(mask >> w * 4 / sizeof(T) & 1)) {
                words[w] = other.words[w];
            }
        }
    }

    // Keeps the elements whose flag is `kept`, and takes the rest from `other`.
    FUSED_INLINE void blend(const Pack<u8, N>& flags, bool kept, const Pack& other) {
        FUSED_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if constexpr (sizeof(T) == 2 && N > 1) {
                // Sets the sign bit of each byte that is not zero.
                const u32 bytes = flags.words[w / 2], signs = ((bytes & 0x7f7f7f7f) + 0x7f7f7f7f) | bytes;
                const u32 set = replicate_signs(signs ^ (kept ? 0 : ~0u), w);
                words[w] = (words[w] & set) | (other.words[w] & ~set);
            } else if (flags[w * 4 / sizeof(T)] != kept) {
                words[w] = other.words[w];
            }
        }
    }

    template <class To, class From> static FUSED_INLINE To bit_cast(const From& from) {
        To to;
        memcpy(&to, &from, sizeof(To));
        return to;
    }

  private:
    // Expands the sign bits of two bytes into two 16-bit masks: the low bytes for even `w`, the high for odd.
    static FUSED_INLINE u32 replicate_signs(u32 signs, int w) {
        asm("prmt.b32 %0, %0, 0, %1;" : "+r"(signs) : "r"(w % 2 ? 0xbbaa : 0x9988));
        return signs;
    }
};

}  // namespace fused
