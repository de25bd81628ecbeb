/* model.c: the demo's model, in one stretch of ordinary memory. */
#include <stdio.h>

#include "client/safetensors/safetensors.h"
#include "tools/tour/tour.h"

#define RESNET_TENSORS 161

static struct {
    ferry_tensor tensors[RESNET_TENSORS];
    int64_t shapes[RESNET_TENSORS][4];
    char names[RESNET_TENSORS][48];
    size_t count;
} resnet;

static void add(const char *layer, const char *role, int32_t ndim, const int64_t *shape)
{
    size_t i = resnet.count++;
    uint64_t bytes = sizeof(float);
    for (int32_t d = 0; d < ndim; d++)
        bytes *= (uint64_t)(resnet.shapes[i][d] = shape[d]);
    snprintf(resnet.names[i], sizeof resnet.names[i], "%s%s", layer, role);
    resnet.tensors[i] = (ferry_tensor){.name = resnet.names[i],
                                       .shape = resnet.shapes[i],
                                       .bytes = bytes,
                                       .dtype = FERRY_FLOAT32,
                                       .ndim = ndim};
}

/* A convolution and its batch norm. */
static void add_layer(const char *block, const char *layer, int64_t out, int64_t in, int64_t kernel)
{
    char name[32];
    snprintf(name, sizeof name, "%.15s%.15s", block, layer);
    add(name, ".conv.weight", 4, (int64_t[]){out, in, kernel, kernel});
    add(name, ".norm.weight", 1, &out);
    add(name, ".norm.bias", 1, &out);
}

static void describe_resnet(void)
{
    static const int blocks[] = {3, 4, 6, 3};
    int64_t channels = 64;
    add_layer("stem", "", channels, 3, 7);
    for (int stage = 0; stage < 4; stage++)
        for (int i = 0; i < blocks[stage]; i++) {
            char block[32];
            snprintf(block, sizeof block, "layer%d.%d", stage + 1, i);
            int64_t width = INT64_C(64) << stage;
            add_layer(block, ".reduce", width, channels, 1);
            add_layer(block, ".filter", width, width, 3);
            add_layer(block, ".expand", 4 * width, width, 1);
            if (i == 0)
                add_layer(block, ".shortcut", 4 * width, channels, 1);
            channels = 4 * width;
        }
    add("fc", ".weight", 2, (int64_t[]){1000, channels});
    add("fc", ".bias", 1, (int64_t[]){1000});
}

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
    if (!path)
        describe_resnet();
    struct model model = {.tensors = path ? file.tensors : resnet.tensors,
                          .count = path ? file.count : resnet.count};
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
