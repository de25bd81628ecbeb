/* client/gpu/tiles.cuh: what one thread does with one tile of a table.
 *
 * Threads share nothing and never wait for each other, so this also runs on a CPU, one thread after
 * another, which is how it is tested where there is no GPU. */
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <string.h>

#include "client/gpu/table.h"

#define TILE_CODE static inline __host__ __device__
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")
#else
#define UNROLL
#define KEEP_ROLLED
#endif

/* Loads that each thread has in flight before its first store. */
constexpr unsigned DEPTH = 4;

/* Both sides are equally misaligned for a Word, so bytes at each end and words between do it. */
template <typename Word>
TILE_CODE void move_words(const char *from, char *to, unsigned bytes, unsigned thread)
{
    unsigned head = (0 - (uintptr_t)to) % sizeof(Word);
    head = head < bytes ? head : bytes;
    unsigned words = (bytes - head) / sizeof(Word), tail = head + words * sizeof(Word);
    if (thread < head)
        to[thread] = from[thread];
    if (tail + thread < bytes)
        to[tail + thread] = from[tail + thread];

    KEEP_ROLLED
    for (unsigned i = thread; i < words; i += DEPTH * TABLE_THREADS) {
        Word loaded[DEPTH] = {};
        for (unsigned k = 0; k < DEPTH; k++)
            if (i + k * TABLE_THREADS < words)
                loaded[k] = ((const Word *)(from + head))[i + k * TABLE_THREADS];
        for (unsigned k = 0; k < DEPTH; k++)
            if (i + k * TABLE_THREADS < words)
                ((Word *)(to + head))[i + k * TABLE_THREADS] = loaded[k];
    }
}

TILE_CODE void move_plain(const table_job &job, unsigned tile, unsigned thread)
{
    unsigned begin = tile * TILE_BYTES;
    unsigned bytes = job.count - begin < TILE_BYTES ? job.count - begin : TILE_BYTES;
    const char *from = (const char *)job.from + begin;
    char *to = (char *)job.to + begin;
    uint64_t difference = job.from ^ job.to;
    if (difference % 16 == 0)
        move_words<uint4>(from, to, bytes, thread);
    else if (difference % 4 == 0)
        move_words<uint32_t>(from, to, bytes, thread);
    else if (difference % 2 == 0)
        move_words<uint16_t>(from, to, bytes, thread);
    else
        move_words<uint8_t>(from, to, bytes, thread);
}

/* The other jobs choose a width or a format for each unit. All threads choose alike, so that costs
 * little, and it keeps the kernel small enough to build for every architecture. */

TILE_CODE uint4 load_unit(uint64_t address, unsigned bytes, bool is_misaligned)
{
    uint4 unit = {};
    if (is_misaligned) {
        const uint8_t *low = (const uint8_t *)address;
        unit.x = low[0] | low[1] << 8 | (bytes == 4 ? low[2] << 16 | (uint32_t)low[3] << 24 : 0);
    } else if (bytes == 4) {
        unit.x = *(const uint32_t *)address;
    } else if (bytes == 2) {
        unit.x = *(const uint16_t *)address;
    } else if (bytes == 16) {
        unit = *(const uint4 *)address;
    } else if (bytes == 8) {
        uint2 pair = *(const uint2 *)address;
        unit = {pair.x, pair.y, 0, 0};
    } else {
        unit.x = *(const uint8_t *)address;
    }
    return unit;
}

TILE_CODE void store_unit(uint64_t address, unsigned bytes, bool is_misaligned, uint4 unit)
{
    if (is_misaligned) {
        for (unsigned i = 0; i < 4; i++)
            if (i < bytes)
                ((uint8_t *)address)[i] = (uint8_t)(unit.x >> 8 * i);
    } else if (bytes == 4) {
        *(uint32_t *)address = unit.x;
    } else if (bytes == 2) {
        *(uint16_t *)address = (uint16_t)unit.x;
    } else if (bytes == 16) {
        *(uint4 *)address = unit;
    } else if (bytes == 8) {
        *(uint2 *)address = {unit.x, unit.y};
    } else {
        *(uint8_t *)address = (uint8_t)unit.x;
    }
}

TILE_CODE uint32_t convert(uint32_t bits, unsigned from, unsigned to)
{
    float number;
    bits <<= from == FORMAT_BFLOAT16 ? 16 : 0;
    memcpy(&number, &bits, sizeof number);
    if (from == FORMAT_FLOAT16)
        number = __half2float(__half_raw{(unsigned short)bits});
    if (to == FORMAT_FLOAT16)
        return __half_raw(__float2half_rn(number)).x;
    if (to == FORMAT_BFLOAT16)
        return __nv_bfloat16_raw(__float2bfloat16_rn(number)).x;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

TILE_CODE void locate(const table_layout *layout, uint64_t index, uint64_t &from, uint64_t &to)
{
    const table_dimension *dimension = (const table_dimension *)(layout + 1);
    index += layout->first;
    KEEP_ROLLED
    for (uint64_t d = 1; d < layout->ndim; d++, dimension++) {
        uint64_t outer = index / dimension->size, inner = index - outer * dimension->size;
        from += inner * dimension->from_stride;
        to += inner * dimension->to_stride;
        index = outer;
    }
    from += index * dimension->from_stride;
    to += index * dimension->to_stride;
}

TILE_CODE void move_units(const table_job &job, const table_layout *layout, unsigned tile,
                          unsigned thread)
{
    unsigned from_bytes = job.unit_bytes, to_bytes = job.unit_bytes;
    if (job.to_format != FORMAT_RAW)
        to_bytes = job.to_format == FORMAT_FLOAT32 ? 4 : 2;
    unsigned begin = tile * TILE_UNITS;
    unsigned end = job.count - begin < TILE_UNITS ? job.count : begin + TILE_UNITS;

    KEEP_ROLLED
    for (unsigned i = begin + thread; i < end; i += DEPTH * TABLE_THREADS) {
        uint4 loaded[DEPTH] = {};
        uint64_t to[DEPTH] = {};
        UNROLL
        for (unsigned k = 0; k < DEPTH; k++) {
            uint64_t index = i + k * TABLE_THREADS, from = job.from;
            if (index >= end)
                continue;
            to[k] = job.to;
            if (layout) {
                locate(layout, index, from, to[k]);
            } else {
                from += index * from_bytes;
                to[k] += index * to_bytes;
            }
            loaded[k] = load_unit(from, from_bytes, job.is_misaligned);
        }
        UNROLL
        for (unsigned k = 0; k < DEPTH; k++) {
            if (job.to_format != FORMAT_RAW)
                loaded[k].x = convert(loaded[k].x, job.from_format, job.to_format);
            if (i + k * TABLE_THREADS < end)
                store_unit(to[k], to_bytes, job.is_misaligned, loaded[k]);
        }
    }
}

TILE_CODE void move_tile(const table_header *table, unsigned block, unsigned thread)
{
    const table_job *jobs = (const table_job *)(table + 1);
    unsigned low = 0;
    for (unsigned high = table->job_count; high - low > 1;) {
        unsigned middle = (low + high) / 2;
        if (jobs[middle].first_tile <= block)
            low = middle;
        else
            high = middle;
    }
    const table_job job = jobs[low];
    const char *layouts = (const char *)(jobs + table->job_count);
    auto layout = job.layout ? (const table_layout *)(layouts + job.layout - 1) : nullptr;
    unsigned tile = block - job.first_tile;

    if (layout || job.to_format != FORMAT_RAW)
        move_units(job, layout, tile, thread);
    else
        move_plain(job, tile, thread);
}
