/* client/params/kernels_avx512.c: the kernel on sixteen floats at a time. Built with -mavx512f. */
#include <immintrin.h>

#include "client/params/kernels.h"

typedef __m512 lanes;
typedef uint32_t words __attribute__((vector_size(64)));
#define LANES 16
#define INLINE static inline __attribute__((always_inline))

INLINE __m256i narrow_brain(lanes value)
{
    words bits = (words)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    __mmask16 is_nan = _mm512_cmp_ps_mask(value, value, _CMP_UNORD_Q);
    return _mm512_cvtepi32_epi16(_mm512_mask_set1_epi32((__m512i)rounded, is_nan, 0x7fc0));
}

INLINE lanes lanes_load(const void *array, size_t at, ferry_dtype dtype)
{
    if (dtype == FERRY_FLOAT32)
        return _mm512_loadu_ps((const float *)array + at);
    __m256i narrow = _mm256_loadu_si256((const void *)((const uint16_t *)array + at));
    return dtype == FERRY_FLOAT16 ? _mm512_cvtph_ps(narrow)
                                  : (lanes)((words)_mm512_cvtepu16_epi32(narrow) << 16);
}

INLINE void lanes_store(void *array, size_t at, lanes value, ferry_dtype dtype, bool bypass_cache)
{
    if (dtype == FERRY_FLOAT32) {
        if (bypass_cache)
            _mm512_stream_ps((float *)array + at, value);
        else
            _mm512_storeu_ps((float *)array + at, value);
        return;
    }
    __m256i narrow = dtype == FERRY_FLOAT16 ? _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)
                                            : narrow_brain(value);
    if (bypass_cache)
        _mm256_stream_si256((void *)((uint16_t *)array + at), narrow);
    else
        _mm256_storeu_si256((void *)((uint16_t *)array + at), narrow);
}

#define lanes_sqrt _mm512_sqrt_ps
#include "client/params/formulas.h"

void step_avx512(const struct step *step, size_t begin, size_t end)
{
    step_sweep(step, begin, end, LANES);
    if (step->bypass_cache)
        _mm_sfence();
    if (end % LANES)
        step_portable(step, end - end % LANES, end);
}
