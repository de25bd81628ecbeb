/* model.c: the demo's model, in one stretch of ordinary memory. */
#include <stdio.h>

#include "client/safetensors/safetensors.h"
#include "tools/ferry-demo/demo.h"
#include "tools/ferry-demo/resnet.h"

static uint64_t padded(uint64_t bytes)
{
    return (bytes + FERRY_ALIGNMENT - 1) / FERRY_ALIGNMENT * FERRY_ALIGNMENT;
}

static void make_up_values(const struct model *model)
{
    float *values = (float *)model->memory;
    uint64_t state = 1;
    for (uint64_t i = 0; i < model->span / sizeof *values; i++) {
        state = state * UINT64_C(6364136223846793005) + 1;
        values[i] = (float)(state >> 40) / (1 << 24) - 0.5F;
    }
}

struct model model_load(const char *path, bool with_bytes)
{
    static safetensors_file file; /* it owns the names and shapes for good */
    safetensors_error error;
    if (path && safetensors_open(path, &file, &error) < 0)
        die("%s", error.text);
    struct model model = {.tensors = path ? file.tensors : resnet_tensors(),
                          .count = path ? file.count : RESNET_TENSORS};
    for (size_t i = 0; i < model.count; i++) {
        model.bytes += model.tensors[i].bytes;
        model.span += padded(model.tensors[i].bytes);
    }
    if (model.bytes == 0)
        die("%s holds no tensor bytes, so there is nothing to time; pass a model", path);
    if (!with_bytes)
        return model;

    char *next = model.memory = warm_memory(model.span);
    for (size_t i = 0; i < model.count; i++) {
        model.tensors[i].data = next;
        if (path && safetensors_read(&file, i, 0, next, model.tensors[i].bytes, &error) < 0)
            die("%s", error.text);
        next += padded(model.tensors[i].bytes);
    }
    if (!path)
        make_up_values(&model);
    return model;
}

struct model model_moved(const struct model *model, char *memory, ferry_device device)
{
    struct model moved = *model;
    moved.memory = memory;
    moved.tensors = (ferry_tensor *)warm_memory(model->count * sizeof *moved.tensors);
    for (size_t i = 0; i < model->count; i++) {
        moved.tensors[i] = model->tensors[i];
        moved.tensors[i].data = memory + ((char *)model->tensors[i].data - model->memory);
        moved.tensors[i].device = device;
    }
    return moved;
}
