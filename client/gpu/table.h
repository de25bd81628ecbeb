/* client/gpu/table.h: the table of copies that one launch of the kernel carries out.
 *
 * It is a header, the jobs, and then the layouts of the strided ones, with no pointer into itself,
 * so the same bytes serve as kernel arguments and as an upload. Each block of the grid moves one
 * tile of one job. This file is both C and CUDA. */
#pragma once
#include <stdint.h>

#define TABLE_THREADS 256
#define TILE_BYTES 16384 /* of a plain job */
#define TILE_UNITS 4096  /* of any other */
#define JOB_UNITS_MAX (1u << 30)

/* A launch pays for all of a kernel's arguments, used or not, so each size has a kernel. */
#define TABLE_SMALL_BYTES 1024
#define TABLE_MEDIUM_BYTES 8192
#define TABLE_LARGE_BYTES 32000
/* The most that CUDA uploads from ordinary memory without waiting for the stream. */
#define TABLE_BYTES_MAX 65536

enum number_format { FORMAT_RAW, FORMAT_FLOAT32, FORMAT_FLOAT16, FORMAT_BFLOAT16 };

struct table_header {
    uint32_t job_count, reserved;
};

/* A plain job has neither a layout nor formats, and its units are bytes at any alignment. */
struct table_job {
    uint64_t from, to;
    uint32_t count; /* of units */
    uint32_t first_tile;
    uint32_t layout;    /* 0, or 1 + its offset from the end of the jobs */
    uint8_t unit_bytes; /* at the source; raw units are aligned to it on both sides */
    uint8_t from_format, to_format;
    uint8_t is_misaligned; /* numbers have to be moved byte by byte */
};

struct table_dimension {
    uint64_t size;
    int64_t from_stride, to_stride;
};

/* Followed by its dimensions, innermost first. */
struct table_layout {
    uint64_t first; /* the row-major index of the job's first unit */
    uint64_t ndim;
};
