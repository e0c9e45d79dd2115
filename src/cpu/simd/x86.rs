//! Conversions and shuffles for AVX-512 and AVX2.

use std::arch::x86_64::*;

use candle_core::{DType, WithDType};
use pulp::cast;
use pulp::x86::{V3, V4};

use super::isa::{Isa, padded, round_to_bf16};

impl Isa for V4 {
    const MAX_FAVOURS_SECOND: bool = true;

    fn is_present() -> bool {
        Self::is_available()
    }

    #[inline(always)]
    fn token() -> Self {
        // SAFETY: `dispatch` names this type only if it is present.
        unsafe { Self::new_unchecked() }
    }

    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(
            enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt"
        )]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `dispatch` names this type only if it is present.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn split(value: Self::f32s) -> Option<[Self::f32s; 2]> {
        // SAFETY: the instructions are present.
        unsafe {
            let fraction = _mm512_reduce_ps::<_MM_FROUND_NO_EXC>(cast(value));
            Some([cast(_mm512_sub_ps(cast(value), fraction)), cast(fraction)])
        }
    }

    #[inline(always)]
    fn scale(value: Self::f32s, whole: Self::f32s) -> Option<Self::f32s> {
        // SAFETY: the instructions are present.
        Some(cast(unsafe {
            // A subnormal result would take Intel's cores a hundred cycles, so it is 0 instead.
            let normal = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(cast(whole), _mm512_set1_ps(-125.));
            _mm512_maskz_scalef_ps(normal, cast(value), cast(whole))
        }))
    }

    #[inline(always)]
    unsafe fn load<T: WithDType>(from: *const T, count: usize) -> Self::f32s {
        let mask = ((1u32 << count) - 1) as u16;
        // SAFETY: the instructions are present, and touch only the elements that the mask names.
        cast(unsafe {
            match T::DTYPE {
                DType::F32 => _mm512_maskz_loadu_ps(mask, from.cast()),
                DType::F16 => _mm512_cvtph_ps(_mm256_maskz_loadu_epi16(mask, from.cast())),
                DType::BF16 => {
                    let halves = _mm256_maskz_loadu_epi16(mask, from.cast());
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves)))
                }
                DType::U8 => {
                    let bytes = _mm_maskz_loadu_epi8(mask, from.cast());
                    _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes))
                }
                _ => cast(padded(from, count).map(|value| value.to_f64() as f32)),
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: WithDType>(vector: Self::f32s, to: *mut T, count: usize) {
        let mask = ((1u32 << count) - 1) as u16;
        // SAFETY: the instructions are present, and touch only the elements that the mask names.
        unsafe {
            let halves = match T::DTYPE {
                DType::F32 => return _mm512_mask_storeu_ps(to.cast(), mask, cast(vector)),
                DType::F16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(vector)),
                DType::BF16 => _mm512_cvtepi32_epi16(cast(round_to_bf16::<Self>(vector))),
                _ => unreachable!("a job that writes f64 computes in f64"),
            };
            _mm256_mask_storeu_epi16(to.cast(), mask, halves);
        }
    }

    #[inline(always)]
    fn zip(a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let low: [u32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
        let high: [u32; 16] = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];
        let (avx, a, b) = (Self::token().avx512f, cast(a), cast(b));
        [
            cast(avx._mm512_permutex2var_ps(a, cast(low), b)),
            cast(avx._mm512_permutex2var_ps(a, cast(high), b)),
        ]
    }
}

/// With F16C, which pulp leaves out of this level.
impl Isa for V3 {
    const MAX_FAVOURS_SECOND: bool = true;

    fn is_present() -> bool {
        Self::is_available() && is_x86_feature_detected!("f16c")
    }

    #[inline(always)]
    fn token() -> Self {
        // SAFETY: `dispatch` names this type only if it is present.
        unsafe { Self::new_unchecked() }
    }

    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,bmi1,bmi2,f16c,fma,lzcnt,popcnt")]
        #[inline(never)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `dispatch` names this type only if it is present.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    unsafe fn load<T: WithDType>(from: *const T, count: usize) -> Self::f32s {
        // SAFETY: the instructions are present, and the caller vouches for `count` elements.
        cast(unsafe {
            if T::DTYPE == DType::F32 && count < 8 {
                return cast(_mm256_maskload_ps(from.cast(), first_lanes(count)));
            }
            match T::DTYPE {
                DType::F32 => _mm256_loadu_ps(from.cast()),
                DType::F16 => _mm256_cvtph_ps(read_bytes(from.cast(), 2 * count)),
                DType::BF16 => {
                    let halves = read_bytes(from.cast(), 2 * count);
                    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves)))
                }
                DType::U8 => {
                    _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(read_bytes(from.cast(), count)))
                }
                _ => {
                    let values = padded(from, count).map(|value| value.to_f64() as f32);
                    _mm256_loadu_ps(values.as_ptr())
                }
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: WithDType>(vector: Self::f32s, to: *mut T, count: usize) {
        // SAFETY: the instructions are present, and the caller vouches for `count` elements.
        unsafe {
            let narrow = match T::DTYPE {
                DType::F32 if count == 8 => return _mm256_storeu_ps(to.cast(), cast(vector)),
                DType::F32 => {
                    let [low, high]: [__m128i; 2] = cast(vector);
                    write_bytes(low, to.cast(), 4 * count.min(4));
                    if count > 4 {
                        write_bytes(high, to.add(4).cast(), 4 * (count - 4));
                    }
                    return;
                }
                DType::F16 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(vector)),
                DType::BF16 => {
                    let [low, high]: [__m128i; 2] = cast(round_to_bf16::<Self>(vector));
                    _mm_packus_epi32(low, high)
                }
                _ => unreachable!("a job that writes f64 computes in f64"),
            };
            write_bytes(narrow, to.cast(), 2 * count);
        }
    }

    #[inline(always)]
    fn zip(a: Self::f32s, b: Self::f32s) -> [Self::f32s; 2] {
        let (avx, a, b) = (Self::token().avx, cast(a), cast(b));
        let (low, high) = (avx._mm256_unpacklo_ps(a, b), avx._mm256_unpackhi_ps(a, b));
        [
            cast(avx._mm256_permute2f128_ps::<0x20>(low, high)),
            cast(avx._mm256_permute2f128_ps::<0x31>(low, high)),
        ]
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __m256i {
    let (simd, lanes) = (V3::token(), cast([0i32, 1, 2, 3, 4, 5, 6, 7]));
    let count = simd.avx._mm256_set1_epi32(count as i32);
    simd.avx2._mm256_cmpgt_epi32(count, lanes)
}

/// Up to 16 bytes and then zeros, in registers: a copy of unknown length would be a call.
///
/// # Safety
/// They must be readable.
#[inline(always)]
unsafe fn read_bytes(from: *const u8, len: usize) -> __m128i {
    // SAFETY: each chunk lies below `len`, after those of the higher bits of `len`.
    unsafe {
        if len == 16 {
            return _mm_loadu_si128(from.cast());
        }
        let mut tail = 0;
        if len & 1 != 0 {
            tail = u64::from(from.add(len & 14).read());
        }
        if len & 2 != 0 {
            tail = tail << 16 | u64::from(from.add(len & 12).cast::<u16>().read_unaligned());
        }
        if len & 4 != 0 {
            tail = tail << 32 | u64::from(from.add(len & 8).cast::<u32>().read_unaligned());
        }
        match len & 8 {
            0 => _mm_cvtsi64_si128(tail as i64),
            _ => _mm_set_epi64x(tail as i64, from.cast::<i64>().read_unaligned()),
        }
    }
}

/// The first `len` bytes, which are an even number. A masked store is very slow on AMD's AVX2.
///
/// # Safety
/// That many must be writable.
#[inline(always)]
unsafe fn write_bytes(bytes: __m128i, to: *mut u8, len: usize) {
    // SAFETY: each chunk lies below `len`, after those of the higher bits of `len`.
    unsafe {
        if len == 16 {
            return _mm_storeu_si128(to.cast(), bytes);
        }
        let [mut tail, high]: [u64; 2] = cast(bytes);
        if len & 8 != 0 {
            to.cast::<u64>().write_unaligned(tail);
            tail = high;
        }
        if len & 4 != 0 {
            to.add(len & 8).cast::<u32>().write_unaligned(tail as u32);
            tail >>= 32;
        }
        if len & 2 != 0 {
            to.add(len & 12).cast::<u16>().write_unaligned(tail as u16);
        }
    }
}
