/* client/core/copy_rows.c: see copy_rows.h. The AVX2 loops and the plain ones give the same bits,
 * and the plain ones finish every row that the AVX2 loops begin. */
#include "client/core/copy_rows.h"

#include <stdbool.h>
#include <string.h>

#define LINE_BYTES 64
#define STAGE_ITEMS 512

#ifdef __x86_64__
#include <immintrin.h>

/* Every processor with AVX2 has F16C too. */
#define VECTORIZED __attribute__((target("avx2,f16c")))
#define IF_VECTORS(call) (__builtin_cpu_supports("avx2") ? (call) : 0)

/* Each of these returns how much of the row it has done. */
VECTORIZED static size_t stream_lines(char *to, const char *from, size_t bytes)
{
    size_t done = 0;
    for (; done + LINE_BYTES <= bytes; done += LINE_BYTES) {
        __m256i low = _mm256_loadu_si256((const void *)(from + done));
        __m256i high = _mm256_loadu_si256((const void *)(from + done + 32));
        _mm256_stream_si256((void *)(to + done), low);
        _mm256_stream_si256((void *)(to + done + 32), high);
    }
    return done;
}

VECTORIZED static __m256i load_as_float32(const char *from, ferry_dtype dtype)
{
    if (dtype == FERRY_FLOAT32)
        return _mm256_loadu_si256((const void *)from);
    __m128i halves = _mm_loadu_si128((const void *)from);
    if (dtype == FERRY_FLOAT16)
        return _mm256_castps_si256(_mm256_cvtph_ps(halves));
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

VECTORIZED static __m128i round_to_bfloat16(__m256i bits)
{
    __m256 values = _mm256_castsi256_ps(bits);
    __m256i top = _mm256_srli_epi32(bits, 16);
    __m256i bias =
        _mm256_add_epi32(_mm256_and_si256(top, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7fff));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    rounded = _mm256_blendv_epi8(rounded, _mm256_or_si256(top, _mm256_set1_epi32(0x40)), is_nan);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

VECTORIZED static size_t convert_vectors(char *to, ferry_dtype to_dtype, const char *from,
                                         ferry_dtype from_dtype, size_t count)
{
    size_t done = 0, from_bytes = from_dtype == FERRY_FLOAT32 ? 4 : 2;
    for (; done + 8 <= count; done += 8) {
        __m256i bits = load_as_float32(from + done * from_bytes, from_dtype);
        if (to_dtype == FERRY_FLOAT32)
            _mm256_storeu_si256((void *)(to + done * 4), bits);
        else if (to_dtype == FERRY_FLOAT16)
            _mm_storeu_si128((void *)(to + done * 2),
                             _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT));
        else
            _mm_storeu_si128((void *)(to + done * 2), round_to_bfloat16(bits));
    }
    return done;
}
#else
#define IF_VECTORS(call) 0
#endif

void copy_stream(void *to, const void *from, size_t bytes)
{
    size_t done = -(uintptr_t)to % LINE_BYTES;
    if (done > bytes)
        done = bytes;
    memcpy(to, from, done);
    done += IF_VECTORS(stream_lines((char *)to + done, (const char *)from + done, bytes - done));
    memcpy((char *)to + done, (const char *)from + done, bytes - done);
}

void copy_stream_fence(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

static inline __attribute__((always_inline)) void move_items(char *to, int64_t to_step,
                                                             const char *from, int64_t from_step,
                                                             size_t count, size_t item_bytes)
{
    for (int64_t i = 0; i < (int64_t)count; i++)
        memcpy(to + i * to_step, from + i * from_step, item_bytes);
}

void copy_items(char *to, int64_t to_step, const char *from, int64_t from_step, size_t count,
                size_t item_bytes)
{
    /* With a constant size, each memcpy() is one load and one store. */
    if (item_bytes == 1)
        move_items(to, to_step, from, from_step, count, 1);
    else if (item_bytes == 2)
        move_items(to, to_step, from, from_step, count, 2);
    else if (item_bytes == 4)
        move_items(to, to_step, from, from_step, count, 4);
    else if (item_bytes == 8)
        move_items(to, to_step, from, from_step, count, 8);
    else
        move_items(to, to_step, from, from_step, count, item_bytes);
}

static uint32_t shift_rounding(uint32_t value, unsigned shift)
{
    return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

static uint32_t float32_of_float16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
    if (magnitude >= 0x7c00)
        return sign | 0x7f800000 | magnitude << 13 | (magnitude > 0x7c00 ? 0x400000 : 0);
    if (magnitude >= 0x400)
        return sign | (magnitude + ((127 - 15) << 10)) << 13;
    if (!magnitude)
        return sign;
    /* A subnormal: move its leading one into the exponent. */
    unsigned shift = (unsigned)__builtin_clz(magnitude) - 8;
    return sign | ((magnitude << shift) + ((125 - shift) << 23));
}

static uint16_t float16_of_float32(uint32_t bits)
{
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff, exponent = magnitude >> 23;
    if (magnitude > 0x7f800000)
        return sign | 0x7e00 | (magnitude >> 13 & 0x3ff);
    if (exponent > 127 + 15)
        return sign | 0x7c00;
    if (exponent > 127 - 15)
        return sign | shift_rounding(magnitude - ((127 - 15) << 23), 13);
    if (exponent < 127 - 25)
        return sign;
    return sign | shift_rounding((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
}

static uint16_t bfloat16_of_float32(uint32_t bits)
{
    return (bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : shift_rounding(bits, 16);
}

static void convert_dense(char *to, ferry_dtype to_dtype, const char *from, ferry_dtype from_dtype,
                          size_t count)
{
    size_t i = IF_VECTORS(convert_vectors(to, to_dtype, from, from_dtype, count));
    for (; i < count; i++) {
        uint32_t bits;
        uint16_t half;
        if (from_dtype == FERRY_FLOAT32) {
            memcpy(&bits, from + 4 * i, 4);
        } else {
            memcpy(&half, from + 2 * i, 2);
            bits = from_dtype == FERRY_FLOAT16 ? float32_of_float16(half) : (uint32_t)half << 16;
        }
        if (to_dtype == FERRY_FLOAT32) {
            memcpy(to + 4 * i, &bits, 4);
        } else {
            half = to_dtype == FERRY_FLOAT16 ? float16_of_float32(bits) : bfloat16_of_float32(bits);
            memcpy(to + 2 * i, &half, 2);
        }
    }
}

void copy_converted(char *to, int64_t to_step, ferry_dtype to_dtype, const char *from,
                    int64_t from_step, ferry_dtype from_dtype, size_t count)
{
    int64_t to_bytes = ferry_dtype_bits(to_dtype) / 8,
            from_bytes = ferry_dtype_bits(from_dtype) / 8;
    char gathered[STAGE_ITEMS * 4], converted[STAGE_ITEMS * 4];
    for (size_t done = 0; done < count; done += STAGE_ITEMS) {
        size_t items = count - done < STAGE_ITEMS ? count - done : STAGE_ITEMS;
        const char *source = from + (int64_t)done * from_step;
        char *destination = to + (int64_t)done * to_step;
        if (from_step != from_bytes) {
            copy_items(gathered, from_bytes, source, from_step, items, from_bytes);
            source = gathered;
        }
        bool is_dense = to_step == to_bytes;
        convert_dense(is_dense ? destination : converted, to_dtype, source, from_dtype, items);
        if (!is_dense)
            copy_items(destination, to_step, converted, to_bytes, items, to_bytes);
    }
}
