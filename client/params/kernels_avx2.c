/* client/params/kernels_avx2.c: the kernel on eight floats at a time. Built with -mavx2 -mf16c. */
#include <immintrin.h>

#include "client/params/kernels.h"

typedef __m256 lanes;
typedef uint32_t words __attribute__((vector_size(32)));
#define LANES 8
#define INLINE static inline __attribute__((always_inline))

INLINE __m128i narrow_brain(lanes value)
{
    words bits = (words)value, is_nan = (words)_mm256_cmp_ps(value, value, _CMP_UNORD_Q);
    words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    __m256i narrow = (__m256i)((rounded & ~is_nan) | (is_nan & 0x7fc0));
    return _mm_packus_epi32(_mm256_castsi256_si128(narrow), _mm256_extracti128_si256(narrow, 1));
}

INLINE lanes lanes_load(const void *array, size_t at, ferry_dtype dtype)
{
    if (dtype == FERRY_FLOAT32)
        return _mm256_loadu_ps((const float *)array + at);
    __m128i narrow = _mm_loadu_si128((const void *)((const uint16_t *)array + at));
    return dtype == FERRY_FLOAT16 ? _mm256_cvtph_ps(narrow)
                                  : (lanes)((words)_mm256_cvtepu16_epi32(narrow) << 16);
}

INLINE void lanes_store(void *array, size_t at, lanes value, ferry_dtype dtype, bool bypass_cache)
{
    if (dtype == FERRY_FLOAT32) {
        if (bypass_cache)
            _mm256_stream_ps((float *)array + at, value);
        else
            _mm256_storeu_ps((float *)array + at, value);
        return;
    }
    __m128i narrow = dtype == FERRY_FLOAT16 ? _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)
                                            : narrow_brain(value);
    if (bypass_cache)
        _mm_stream_si128((void *)((uint16_t *)array + at), narrow);
    else
        _mm_storeu_si128((void *)((uint16_t *)array + at), narrow);
}

#define lanes_sqrt _mm256_sqrt_ps
#include "client/params/formulas.h"

void step_avx2(const struct step *step, size_t begin, size_t end)
{
    step_sweep(step, begin, end, LANES);
    if (step->bypass_cache)
        _mm_sfence();
    if (end % LANES)
        step_portable(step, end - end % LANES, end);
}
