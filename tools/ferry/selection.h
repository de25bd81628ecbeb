/* selection.h: which tensors of a message go into a file, and which region of each. */
#pragma once

#include "tools/ferry/cli.h"

struct selection {
    ferry_tensor *tensors; /* name, dtype, shape and bytes; `data` where it can be read in place */
    const int64_t **offsets; /* of each region in its whole tensor */
    size_t count;
    uint64_t bytes;
    int64_t *dimensions; /* the memory of shapes and offsets */
};

/** Whether the call has no --select, or one that matches `name`. */
bool selection_matches(const struct call *call, const char *name);

/** Apply --select, --part and --dim, joining the shards of each name. Returns an exit status,
 * having said what is wrong. Free the selection either way; it points into the message. */
int selection_make(const struct call *call, const ferry_message *message,
                   struct selection *selection);

void selection_free(struct selection *selection);
