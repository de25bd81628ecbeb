/* tools/bench/gpu_common.c: see gpu_common.h. */
#include "tools/bench/gpu_common.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ferry_client *client;
cudaStream_t stream;

void gpu_begin(struct bench_broker broker)
{
    client = bench_connect(broker, NULL);
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
}

void *device_memory(size_t bytes)
{
    void *memory;
    CUDA(cudaMalloc(&memory, bytes));
    CUDA(cudaMemset(memory, MARK, bytes));
    CUDA(cudaDeviceSynchronize());
    return memory;
}

void *pinned_memory(size_t bytes)
{
    void *memory;
    CUDA(cudaMallocHost(&memory, bytes));
    return memset(memory, MARK, bytes);
}

void tensors_add(struct tensors *tensors, size_t bytes)
{
    char *name;
    int64_t *shape = malloc(sizeof *shape);
    tensors->items = reallocarray(tensors->items, tensors->count + 1, sizeof *tensors->items);
    REQUIRE(shape && tensors->items && asprintf(&name, "tensor%zu", tensors->count) > 0);
    *shape = (int64_t)bytes;
    tensors->items[tensors->count++] = (ferry_tensor){.name = name,
                                                      .data = device_memory(bytes),
                                                      .shape = shape,
                                                      .bytes = bytes,
                                                      .dtype = FERRY_UINT8,
                                                      .ndim = 1,
                                                      .device = GPU0};
    tensors->bytes += bytes;
}

struct tensors tensors_of(size_t count, size_t bytes)
{
    struct tensors tensors = {0};
    while (tensors.count < count)
        tensors_add(&tensors, bytes);
    return tensors;
}

ferry_message *draft_for(const struct tensors *tensors, ferry_device pool)
{
    ferry_message *draft;
    ferry_layout layout = {
        .size = sizeof layout, .tensors = tensors->items, .count = tensors->count};
    for (size_t i = 0; i < tensors->count; i++)
        tensors->items[i].device = pool;
    MUST(ferry_draft(client, &layout, FERRY_FOREVER, &draft));
    for (size_t i = 0; i < tensors->count; i++)
        tensors->items[i].device = GPU0;
    return draft;
}

char mark_of(const ferry_tensor *tensor)
{
    const char *last = (const char *)tensor->data + tensor->bytes - 1;
    if (tensor->device == FERRY_HOST)
        return *last;
    char mark = 0;
    CUDA(cudaMemcpy(&mark, last, 1, cudaMemcpyDeviceToHost));
    return mark;
}

void set_mark(const ferry_tensor *tensor, char mark)
{
    char *last = (char *)tensor->data + tensor->bytes - 1;
    if (tensor->device == FERRY_HOST) {
        *last = mark;
        return;
    }
    CUDA(cudaMemset(last, mark, 1));
    CUDA(cudaDeviceSynchronize());
}

void require_marks(const ferry_message *message)
{
    size_t count;
    for (const ferry_tensor *tensor = ferry_tensors(message, &count); count--; tensor++)
        REQUIRE(mark_of(tensor) == MARK);
}
