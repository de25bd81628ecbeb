/* common/dtype.c: the table of element types. */
#include "tensorferry.h"

static const struct {
    const char *name;
    unsigned bits;
} dtypes[] = {
    [FERRY_BOOL] = {"bool", 8},
    [FERRY_UINT8] = {"uint8", 8},
    [FERRY_INT8] = {"int8", 8},
    [FERRY_UINT16] = {"uint16", 16},
    [FERRY_INT16] = {"int16", 16},
    [FERRY_UINT32] = {"uint32", 32},
    [FERRY_INT32] = {"int32", 32},
    [FERRY_UINT64] = {"uint64", 64},
    [FERRY_INT64] = {"int64", 64},
    [FERRY_FLOAT16] = {"float16", 16},
    [FERRY_BFLOAT16] = {"bfloat16", 16},
    [FERRY_FLOAT32] = {"float32", 32},
    [FERRY_FLOAT64] = {"float64", 64},
    [FERRY_COMPLEX32] = {"complex32", 32},
    [FERRY_COMPLEX64] = {"complex64", 64},
    [FERRY_COMPLEX128] = {"complex128", 128},
    [FERRY_FLOAT8_E4M3FN] = {"float8_e4m3fn", 8},
    [FERRY_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 8},
    [FERRY_FLOAT8_E5M2] = {"float8_e5m2", 8},
    [FERRY_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 8},
    [FERRY_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 8},
    [FERRY_FLOAT6_E2M3FN] = {"float6_e2m3fn", 6},
    [FERRY_FLOAT6_E3M2FN] = {"float6_e3m2fn", 6},
    [FERRY_FLOAT4_E2M1FN] = {"float4_e2m1fn", 4},
};

const char *ferry_dtype_name(ferry_dtype dtype)
{
    return (size_t)dtype < sizeof dtypes / sizeof *dtypes ? dtypes[dtype].name : NULL;
}

unsigned ferry_dtype_bits(ferry_dtype dtype)
{
    return (size_t)dtype < sizeof dtypes / sizeof *dtypes ? dtypes[dtype].bits : 0;
}
