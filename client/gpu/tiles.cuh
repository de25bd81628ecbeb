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

template <typename Word> struct raw_units {
    using value = Word;
    static constexpr unsigned from_bytes = sizeof(Word), to_bytes = sizeof(Word);

    TILE_CODE Word load(const table_job &, uint64_t address)
    {
        return *(const Word *)address;
    }

    TILE_CODE void store(const table_job &, uint64_t address, Word word)
    {
        *(Word *)address = word;
    }
};

template <typename From, typename To> struct cast_units {
    using value = From;
    static constexpr unsigned from_bytes = sizeof(From), to_bytes = sizeof(To);

    TILE_CODE From load(const table_job &job, uint64_t address)
    {
        if (!job.is_misaligned)
            return *(const From *)address;
        From number;
        memcpy((void *)&number, (const char *)address, sizeof number);
        return number;
    }

    TILE_CODE void store(const table_job &job, uint64_t address, From number)
    {
        To rounded = To(float(number));
        if (job.is_misaligned)
            memcpy((char *)address, (const void *)&rounded, sizeof rounded);
        else
            *(To *)address = rounded;
    }
};

TILE_CODE void locate(const table_layout *layout, uint64_t index, uint64_t &from, uint64_t &to)
{
    const table_dimension *dimension = (const table_dimension *)(layout + 1);
    index += layout->first;
    for (uint64_t d = 1; d < layout->ndim; d++, dimension++) {
        uint64_t outer = index / dimension->size, inner = index - outer * dimension->size;
        from += inner * dimension->from_stride;
        to += inner * dimension->to_stride;
        index = outer;
    }
    from += index * dimension->from_stride;
    to += index * dimension->to_stride;
}

template <typename Units>
TILE_CODE void move_units(const table_job &job, const table_layout *layout, unsigned tile,
                          unsigned thread)
{
    unsigned begin = tile * TILE_UNITS;
    unsigned end = job.count - begin < TILE_UNITS ? job.count : begin + TILE_UNITS;
    for (unsigned i = begin + thread; i < end; i += DEPTH * TABLE_THREADS) {
        typename Units::value loaded[DEPTH] = {};
        uint64_t to[DEPTH] = {};
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
        for (unsigned k = 0; k < DEPTH; k++) {
            uint64_t index = i + k * TABLE_THREADS, from = job.from;
            if (index >= end)
                continue;
            to[k] = job.to;
            if (layout) {
                locate(layout, index, from, to[k]);
            } else {
                from += index * Units::from_bytes;
                to[k] += index * Units::to_bytes;
            }
            loaded[k] = Units::load(job, from);
        }
        for (unsigned k = 0; k < DEPTH; k++)
            if (i + k * TABLE_THREADS < end)
                Units::store(job, to[k], loaded[k]);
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

    if (job.from_format == FORMAT_FLOAT32 && job.to_format == FORMAT_FLOAT16)
        move_units<cast_units<float, __half>>(job, layout, tile, thread);
    else if (job.from_format == FORMAT_FLOAT32)
        move_units<cast_units<float, __nv_bfloat16>>(job, layout, tile, thread);
    else if (job.from_format == FORMAT_FLOAT16 && job.to_format == FORMAT_FLOAT32)
        move_units<cast_units<__half, float>>(job, layout, tile, thread);
    else if (job.from_format == FORMAT_FLOAT16)
        move_units<cast_units<__half, __nv_bfloat16>>(job, layout, tile, thread);
    else if (job.from_format == FORMAT_BFLOAT16 && job.to_format == FORMAT_FLOAT32)
        move_units<cast_units<__nv_bfloat16, float>>(job, layout, tile, thread);
    else if (job.from_format == FORMAT_BFLOAT16)
        move_units<cast_units<__nv_bfloat16, __half>>(job, layout, tile, thread);
    else if (!layout)
        move_plain(job, tile, thread);
    else if (job.unit_bytes == 16)
        move_units<raw_units<uint4>>(job, layout, tile, thread);
    else if (job.unit_bytes == 8)
        move_units<raw_units<uint64_t>>(job, layout, tile, thread);
    else if (job.unit_bytes == 4)
        move_units<raw_units<uint32_t>>(job, layout, tile, thread);
    else if (job.unit_bytes == 2)
        move_units<raw_units<uint16_t>>(job, layout, tile, thread);
    else
        move_units<raw_units<uint8_t>>(job, layout, tile, thread);
}
