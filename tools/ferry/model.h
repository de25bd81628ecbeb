/* model.h: a model on disk, which is one safetensors file or a Hugging Face folder of shards. */
#pragma once

#include <stdbool.h>

#include "client/safetensors/safetensors.h"

struct model {
    safetensors_file *files;
    size_t file_count;
    ferry_tensor *tensors; /* those of each file in turn */
    size_t count;
    uint64_t bytes;
    json_t *metadata; /* of all files; the first to give a key wins. NULL if none has any */
};

/** Open a file, a folder or an index, and check every header. Returns an exit status, having said
 * what is wrong. Close the model either way. */
int model_open(const char *path, struct model *model);

/** Whether the file is named as one shard of a model, as model-00001-of-00004.safetensors is. */
bool model_is_shard(const char *path);

/** Read tensor i to into[i].data, for each i, advancing the progress bar. */
int model_read(const struct model *model, const ferry_tensor *into);

void model_close(struct model *model);
