/* client/params/trainer.h: a trainer's state, which the caller's threads share with its courier.
 *
 * Callers stage pushes and pulls on pieces and ring the bell. The courier, a thread that owns every
 * sender and ticket, turns runs of staged pieces into exchanges, and copies gradients out and
 * results in. `lock` guards all that is not marked otherwise, and is never held across a copy.
 *
 * Only the courier sets `failure`, and only once neither it nor the GPU will touch the caller's
 * memory again. */
#pragma once
#define HASH_NONFATAL_OOM 1
#include <uthash.h>

#include "client/params/plan.h"
#include "client/params/protocol.h"
#include "client/params/ranking.h"

enum stage { STAGE_IDLE, STAGE_STAGED, STAGE_SENT };

struct piece_stages {
    uint8_t push, pull;
};

/* The caller's memory. The courier reads this without the lock while the key is under way. */
struct place {
    char *data;
    ferry_device device;
};

struct key {
    const struct plan_key *plan;
    ferry_params_group *group;
    UT_hash_handle hh;
    struct key *prev, *next; /* among the open keys, which have yet to be waited for */
    struct place source, target;
    void *ready;      /* marks the caller's stream at the last push or pull on a GPU */
    uint32_t pending; /* pushes and pulls of pieces that are not done */
    bool is_pushing, is_pulling, is_awaited, has_result, has_view;
    uint64_t call; /* the last that named it */
};

struct slice {
    struct ranked ranked;
    struct slice *prev, *next; /* among those with staged pushes */
    ferry_params_group *group;
    const struct plan_slice *plan;
    uint32_t staged_pushes;
    bool is_due, must_flush;
    void
        *staging[2]; /* the courier's, for gradients that cannot be lent: on the host, on the GPU */
};

struct ferry_params_group {
    ferry_params_trainer *trainer;
    ferry_params_group *prev, *next;
    uint32_t number;
    struct plan plan;
    ferry_params_tuning tuning;
    bool is_initializing; /* pushes are rank 0's first values */
    struct key *keys;
    struct slice *slices;
    /* For each piece. */
    struct piece_stages *stages;
    ferry_tensor *shards;
    struct exchange **holders; /* whose reply a shard lies in */
};

/* One request and its reply. */
struct exchange {
    struct exchange *prev, *next;
    struct link *link;
    struct slice *slice; /* NULL for a call that is not about pieces */
    struct petition petition;
    const void *tail;
    size_t tail_bytes;
    void *stream; /* orders the request; NULL if no GPU is involved */
    ferry_message *draft, *reply;
    ferry_ticket *ticket;
    _Atomic uint32_t holders; /* the courier, and a waiting caller or shards and their holds */
    bool is_answered;
};

/* One server. After the join it is the courier's, but for the fields that never change. */
struct link {
    char title[CHANNEL_BYTES]; /* NAME or NAME@BROKER */
    bool is_on_gpu, is_lost;
    ferry_sender *sender;
    ferry_receiver *lifeline;
    ferry_message *welcome;
    ferry_ticket *join;
    struct exchange *unsent, *sent;
};

struct ferry_params_trainer {
    ferry_client *client;
    pid_t pid;
    struct petition identity;
    int (*is_interrupted)(void *context);
    void *context;
    struct link *links;

    pthread_t courier;
    bool has_courier;
    int bell;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_mutex_t repointing; /* one thread at a time makes replies writable, without `lock` */
    bool is_rung;               /* since the courier last looked */

    ferry_params_group *groups;
    uint32_t next_group;
    struct key *keys, *open_keys;
    uint64_t pending, calls;
    struct slice *staged;
    struct ranked *due;
    struct exchange *posted; /* by callers, for the courier to send */

    /* Set once, with the first tensor on a GPU. */
    struct accelerator *gpu;
    ferry_device device;
    bool has_gpu_pool;
    void *out_stream, *in_stream;
    void *landed; /* marks `in_stream` at the last wait */

    bool is_ending; /* a caller's wish, with the status and cause below */
    int end_status, failure;
    char cause[CAUSE_BYTES];
};

/* ---- courier.c ----------------------------------------------------------------------------- */

/** The courier's thread, whose argument is the trainer. */
void *courier_run(void *argument);

/** Leave every server that was joined, with ferry_last_error() if `status` is an error. */
void courier_say_goodbye(ferry_params_trainer *trainer, int status);

/* These need the lock. */
void courier_ring(ferry_params_trainer *trainer);
void slice_make_due(struct slice *slice);

/** Needs no lock, and no trainer. */
void exchange_drop(struct exchange *exchange, void *stream);

/* ---- transfers.c --------------------------------------------------------------------------- */

/** -EINVAL for NULL, -ECHILD after a fork. */
int trainer_check(const ferry_params_trainer *trainer);

/* These need the lock. */

/** Sleep until something changes. Returns 0, the job's failure, -EINTR or -ETIMEDOUT. */
int trainer_sleep(ferry_params_trainer *trainer, int64_t deadline);

/** Send the pushes that were held back for their neighbours. */
void trainer_flush(ferry_params_trainer *trainer);

/** Let go of the replies that a key's view lies in. */
void key_drop_view(struct key *key, void *stream);

/** Check the tensors as a push would, for a group that is about to be declared. */
int trainer_check_sources(const ferry_tensor *tensors, size_t count);

/* ---- trainer.c ----------------------------------------------------------------------------- */

/** With the lock: ask a server who holds up `key`'s `piece`, or with NULL the collective call.
 * Fails with -ETIMEDOUT and a sentence that names them. */
int trainer_explain_timeout(ferry_params_trainer *trainer, uint32_t server, const struct key *key,
                            uint32_t piece);

/* ---- joining.c ----------------------------------------------------------------------------- */

/** Make `links` from a list of servers, and be welcomed by each. */
int trainer_reach_servers(ferry_params_trainer *trainer, const char *servers, int64_t deadline);
