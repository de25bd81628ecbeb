/* client/params/accelerator_absent.c: accelerator.h in a build without CUDA, where nothing gets
 * past accelerator_open(). */
#include <errno.h>

#include "client/params/accelerator.h"
#include "client/params/failure.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

int accelerator_open(ferry_client *client, ferry_device device, struct accelerator **opened)
{
    return fail(-ENODEV, "this tensorferry was built without CUDA: build it with -DFERRY_CUDA=ON");
}

/* clang-format off */
void accelerator_close(struct accelerator *gpu) {}
void *accelerator_stream(const struct accelerator *gpu, unsigned which) { return NULL; }
int accelerator_drain(struct accelerator *gpu, void *stream) { return -ENODEV; }
int accelerator_mark(struct accelerator *gpu, void **event, void *stream) { return -ENODEV; }
int accelerator_follow(struct accelerator *gpu, void *stream, void *event) { return -ENODEV; }
void accelerator_free_event(struct accelerator *gpu, void *event) {}
int accelerator_alloc(struct accelerator *gpu, size_t bytes, void **memory) { return -ENODEV; }
void accelerator_free(struct accelerator *gpu, void *memory) {}
int accelerator_upload(struct accelerator *gpu, void *to, const void *from, size_t bytes) { return -ENODEV; }
int accelerator_download(struct accelerator *gpu, void *to, const void *from, size_t bytes) { return -ENODEV; }
int accelerator_prepare(struct accelerator *gpu) { return -ENODEV; }
int accelerator_run(struct accelerator *gpu, const struct step *const *steps, size_t count) { return -ENODEV; }
/* clang-format on */
/* NOLINTEND(misc-unused-parameters) */
