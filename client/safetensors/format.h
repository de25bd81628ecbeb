/* format.h: what the safetensors reader and writer agree on. A file is a little-endian 64-bit
 * length, a JSON header of that length, and then the tensors' bytes with no gap between them. */
#pragma once

#include <stdbool.h>

#include "client/safetensors/safetensors.h"

#define SAFETENSORS_LENGTH_BYTES 8
#define SAFETENSORS_METADATA_KEY "__metadata__"

typedef struct safetensors_dtype {
    const char *name;
    ferry_dtype dtype;
    unsigned bits;
} safetensors_dtype;

/** NULL if the format has no such dtype. */
const safetensors_dtype *safetensors_dtype_named(const char *name);
const safetensors_dtype *safetensors_dtype_of(ferry_dtype dtype);

/** False if the shape is negative, overflows or does not fill whole bytes. */
bool safetensors_measure(const int64_t *shape, int32_t ndim, unsigned bits, uint64_t *bytes);

/** Put the sentence in `error`, and return `code`. */
int safetensors_fail(safetensors_error *error, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
