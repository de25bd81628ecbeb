/* common/cuda/driver.c: fills in the table of driver functions. */
#include "common/cuda/driver.h"

#include <cuda_runtime_api.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>

/* Asking for one fixed version keeps each function's signature what it was in that release. */
#define DRIVER_API_VERSION 12000

struct cuda_driver cuda;
static char obstacle[200];

static void find(const char *name, void **function)
{
    if (*obstacle)
        return;
    enum cudaDriverEntryPointQueryResult found;
    cudaError_t error = cudaGetDriverEntryPointByVersion(name, function, DRIVER_API_VERSION,
                                                         cudaEnableLegacyStream, &found);
    if (error == cudaErrorInsufficientDriver)
        snprintf(obstacle, sizeof obstacle, "no NVIDIA driver for CUDA %d or newer is installed",
                 CUDA_VERSION / 1000);
    else if (error)
        snprintf(obstacle, sizeof obstacle, "CUDA cannot start: %s", cudaGetErrorString(error));
    else if (found != cudaDriverEntryPointSuccess)
        snprintf(obstacle, sizeof obstacle, "the NVIDIA driver lacks %s; upgrade it", name);
}

static void load(void)
{
#define CUDA_FIND(name) find(#name, (void **)&cuda.name);
    CUDA_FUNCTIONS(CUDA_FIND)
    CUresult result = *obstacle ? CUDA_SUCCESS : cuda.cuInit(0);
    if (result)
        snprintf(obstacle, sizeof obstacle, "CUDA cannot start: %s", cuda_explain(result));
}

const char *cuda_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return *obstacle ? obstacle : NULL;
}

const char *cuda_explain(CUresult result)
{
    const char *text = NULL;
    cuda.cuGetErrorString(result, &text);
    return text ? text : "unknown CUDA error";
}

int cuda_errno(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return -ENOMEM;
    case CUDA_ERROR_INVALID_VALUE:
    case CUDA_ERROR_INVALID_HANDLE:
    case CUDA_ERROR_INVALID_CONTEXT:
        return -EINVAL;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_INVALID_DEVICE:
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
        return -ENODEV;
    default:
        return -EIO;
    }
}
