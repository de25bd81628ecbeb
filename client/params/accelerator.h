/* client/params/accelerator.h: all that the parameter service asks of CUDA. None of it runs until a
 * GPU tensor or a GPU server is used. Any thread may call it, and keeps its own current device. */
#pragma once
#include "client/params/kernels.h"

struct accelerator;

/** Hold a GPU's primary context. -ENODEV in a build without CUDA. */
int accelerator_open(ferry_client *client, ferry_device device, struct accelerator **opened);

/** Destroys its streams too. NULL is ignored. */
void accelerator_close(struct accelerator *gpu);

/** One of two streams of the highest priority, on which the library makes its copies directly. */
void *accelerator_stream(const struct accelerator *gpu, unsigned which);
int accelerator_drain(struct accelerator *gpu, void *stream);

/** Mark the present end of `stream` with `*event`, which is created if it is NULL. */
int accelerator_mark(struct accelerator *gpu, void **event, void *stream);
int accelerator_follow(struct accelerator *gpu, void *stream, void *event);
void accelerator_free_event(struct accelerator *gpu, void *event);

/** Zeroed memory outside the pools. */
int accelerator_alloc(struct accelerator *gpu, size_t bytes, void **memory);
void accelerator_free(struct accelerator *gpu, void *memory);

/** These are done on return. */
int accelerator_upload(struct accelerator *gpu, void *to, const void *from, size_t bytes);
int accelerator_download(struct accelerator *gpu, void *to, const void *from, size_t bytes);

/** Load the kernel, which can wait for the process's other GPU work and so is best done early. */
int accelerator_prepare(struct accelerator *gpu);

/** Do steps in as few launches as their table allows, and wait for them. One thread at a time. */
int accelerator_run(struct accelerator *gpu, const struct step *const *steps, size_t count);
