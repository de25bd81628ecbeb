/* client/python/native/interchange.h: the two ABIs by which Python's libraries show their tensors,
 * declared from their specifications: DLPack 1.3 and version 3 of NumPy's array interface. */
#pragma once
#include <stdint.h>

enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };

enum {
    DL_INT = 0,
    DL_UINT = 1,
    DL_FLOAT = 2,
    DL_BFLOAT = 4,
    DL_COMPLEX = 5,
    DL_BOOL = 6,
    DL_FLOAT8_E4M3FN = 10,
    DL_FLOAT8_E4M3FNUZ = 11,
    DL_FLOAT8_E5M2 = 12,
    DL_FLOAT8_E5M2FNUZ = 13,
    DL_FLOAT8_E8M0FNU = 14,
    DL_FLOAT6_E2M3FN = 15,
    DL_FLOAT6_E3M2FN = 16,
    DL_FLOAT4_E2M1FN = 17
};

enum { DL_READ_ONLY = 1, DL_IS_COPIED = 2 };

#define DL_CAPSULE "dltensor"
#define DL_VERSIONED_CAPSULE "dltensor_versioned"

struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
};

struct dl_managed {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_managed *);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *);
    uint64_t flags;
    struct dl_tensor tensor;
};

/* A library's table of functions, by which its tensors are described without a Python call. */
#define DL_EXCHANGE_CAPSULE "dlpack_exchange_api"

struct dl_exchange {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, struct dl_tensor *tensor); /* may be NULL */
};

enum { ARRAY_CONTIGUOUS = 1, ARRAY_ALIGNED = 0x100, ARRAY_NATIVE = 0x200, ARRAY_WRITABLE = 0x400 };

struct array_interface {
    int two, ndim;
    char kind;
    int item_bytes, flags;
    intptr_t *shape;
    intptr_t *strides; /* in bytes; NULL for row-major */
    void *data, *description;
};

_Static_assert(sizeof(struct dl_managed) == 64 && sizeof(struct dl_versioned) == 80,
               "DLPack's ABI");
_Static_assert(sizeof(intptr_t) == sizeof(int64_t), "both kinds of shape are one kind of array");
