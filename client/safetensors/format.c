/* format.c: the dtypes of the safetensors format, and the sizes of its tensors. */
#include "client/safetensors/format.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const safetensors_dtype dtypes[] = {
    {"F32", FERRY_FLOAT32, 32},
    {"BF16", FERRY_BFLOAT16, 16},
    {"F16", FERRY_FLOAT16, 16},
    {"F64", FERRY_FLOAT64, 64},
    {"BOOL", FERRY_BOOL, 8},
    {"U8", FERRY_UINT8, 8},
    {"I8", FERRY_INT8, 8},
    {"U16", FERRY_UINT16, 16},
    {"I16", FERRY_INT16, 16},
    {"U32", FERRY_UINT32, 32},
    {"I32", FERRY_INT32, 32},
    {"U64", FERRY_UINT64, 64},
    {"I64", FERRY_INT64, 64},
    {"C64", FERRY_COMPLEX64, 64},
    {"F8_E4M3", FERRY_FLOAT8_E4M3FN, 8},
    {"F8_E4M3FNUZ", FERRY_FLOAT8_E4M3FNUZ, 8},
    {"F8_E5M2", FERRY_FLOAT8_E5M2, 8},
    {"F8_E5M2FNUZ", FERRY_FLOAT8_E5M2FNUZ, 8},
    {"F8_E8M0", FERRY_FLOAT8_E8M0FNU, 8},
    {"F6_E2M3", FERRY_FLOAT6_E2M3FN, 6},
    {"F6_E3M2", FERRY_FLOAT6_E3M2FN, 6},
    {"F4", FERRY_FLOAT4_E2M1FN, 4},
    {NULL, 0, 0},
};

const safetensors_dtype *safetensors_dtype_named(const char *name)
{
    for (const safetensors_dtype *entry = dtypes; entry->name; entry++)
        if (strcmp(entry->name, name) == 0)
            return entry;
    return NULL;
}

const safetensors_dtype *safetensors_dtype_of(ferry_dtype dtype)
{
    for (const safetensors_dtype *entry = dtypes; entry->name; entry++)
        if (entry->dtype == dtype)
            return entry;
    return NULL;
}

bool safetensors_measure(const int64_t *shape, int32_t ndim, unsigned bits, uint64_t *bytes)
{
    uint64_t total = bits;
    for (int32_t i = 0; i < ndim; i++)
        if (shape[i] < 0 || __builtin_mul_overflow(total, (uint64_t)shape[i], &total))
            return false;
    *bytes = total / 8;
    return total % 8 == 0;
}

int safetensors_fail(safetensors_error *error, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->text, sizeof error->text, format, arguments);
    va_end(arguments);
    return code;
}
