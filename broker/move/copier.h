/* broker/move/copier.h: moves between one GPU pool and pinned host memory, on the copy engines.
 *
 * Each direction has a stream and a thread of its own, so the two overlap. The conductor waits for
 * them only to commit or give back a segment, and then for one move. The functions and callbacks
 * belong to the conductor's thread. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct copier;
struct cuda_pool;
struct loop;

struct copier_run {
    uint64_t offset, bytes; /* in the pool; checked before they are used */
};

/* The caller's, and untouched by it until `done`. */
struct copier_move {
    bool is_upload;
    char *host; /* the runs lie here one after another */
    const struct copier_run *runs;
    size_t count;
    void (*done)(struct copier_move *move);
    const char *failure; /* set by the copier: NULL, or a literal */
    struct copier_move *prev, *next;
};

/** Start a copier and pin `host`, which copiers may share. NULL with the reason. */
struct copier *copier_create(struct loop *loop, struct cuda_pool *pool, void *host, size_t bytes,
                             char *reason, size_t capacity);

/** `move->done` comes exactly once, and never before this returns. */
void copier_start(struct copier *copier, struct copier_move *move);

/** Finish every move and call its `done`, which must start no other. NULL is ignored. */
void copier_destroy(struct copier *copier);
