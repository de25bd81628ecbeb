/* common/cuda/driver.h: the CUDA driver's functions, found at run time through the static runtime.
 *
 * One binary therefore runs with or without a GPU. The driver API is used rather than the runtime's
 * because it has no hidden state: it never creates a context or changes a thread's device unasked,
 * and it shares streams and memory with whichever runtime the application has. */
#pragma once
#include <cuda.h>
#include <stdint.h>

/* cuda.h turns some of these names into versioned ones, here and at every call alike. */
/* clang-format off */
#define CUDA_FUNCTIONS(X) \
    X(cuInit) X(cuGetErrorString) \
    X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetUuid) X(cuDeviceGetAttribute) \
    X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) \
    X(cuDevicePrimaryCtxGetState) X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetDevice) \
    X(cuCtxSynchronize) X(cuThreadExchangeStreamCaptureMode) \
    X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize) \
    X(cuStreamWaitEvent) X(cuStreamGetId) X(cuStreamGetCtx) X(cuStreamIsCapturing) \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) X(cuEventQuery) \
    X(cuMemAlloc) X(cuMemFree) X(cuMemGetInfo) X(cuMemHostAlloc) X(cuMemFreeHost) \
    X(cuMemHostRegister) X(cuMemHostUnregister) X(cuPointerGetAttributes) \
    X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyPeerAsync) \
    X(cuMemGetAllocationGranularity) X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemCreate) \
    X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess) X(cuMemExportToShareableHandle) \
    X(cuMemImportFromShareableHandle) X(cuMemGetHandleForAddressRange) \
    X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuLaunchKernel)
/* clang-format on */

struct cuda_driver {
#define CUDA_MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
    CUDA_FUNCTIONS(CUDA_MEMBER)
#undef CUDA_MEMBER
};

/* Valid once cuda_load() has succeeded. */
extern struct cuda_driver cuda;

/** Load the driver, once for all threads. Creates no context. Returns NULL, or why no GPU can be
 * used. */
const char *cuda_load(void);

/** The driver's words for `result`. */
const char *cuda_explain(CUresult result);

/** The negative errno that stands for a failure. */
int cuda_errno(CUresult result);

static inline void *cuda_pointer(CUdeviceptr address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}
