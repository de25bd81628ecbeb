/* resnet.c: see resnet.h. */
#include "tools/ferry-demo/resnet.h"

#include <stdio.h>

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

ferry_tensor *resnet_tensors(void)
{
    static const int blocks[] = {3, 4, 6, 3};
    int64_t channels = 64;
    resnet.count = 0;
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
    return resnet.tensors;
}
