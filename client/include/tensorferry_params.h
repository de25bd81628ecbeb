/* tensorferry_params.h: parameter servers, and the trainers that push to and pull from them.
 *
 * A job is a fixed number of trainers and a list of servers. The trainers declare keys in groups;
 * each group is cut into equal slices, which are dealt out to the servers. A push adds a gradient
 * to its key's next round, a pull fetches the round's result, and neither waits for the other side.
 *
 * Errors, deadlines, streams and option structs are as in tensorferry.h. When a trainer or a server
 * is lost the job is over: every later call of every trainer fails with -EPIPE or -EHOSTDOWN and a
 * sentence that names it, and destinations that were not yet waited for hold nothing useful.
 *
 * A call marked COLLECTIVE is made by all trainers in the same order, by one thread of each. One
 * that runs into its deadline ends the job. Any thread may push, pull and wait. */
#ifndef TENSORFERRY_PARAMS_H
#define TENSORFERRY_PARAMS_H

#include "tensorferry.h"

#ifdef __cplusplus
extern "C" {
#endif

#define FERRY_PARAMS_TRAINERS_MAX 1024
#define FERRY_PARAMS_SERVERS_MAX 1024
#define FERRY_PARAMS_THREADS_MAX 256
#define FERRY_PARAMS_NAME_MAX 128    /* bytes that name a server or a checkpoint */
#define FERRY_PARAMS_KEY_MAX 4000    /* bytes in the name of a key */
#define FERRY_PARAMS_KEYS_MAX 200000 /* keys in a group */
#define FERRY_PARAMS_GROUP_BYTES_MAX (UINT64_C(1) << 42)

typedef struct ferry_params_server ferry_params_server;
typedef struct ferry_params_trainer ferry_params_trainer;
typedef struct ferry_params_group ferry_params_group;
typedef struct ferry_params_hold ferry_params_hold;

/* ---- Servers ------------------------------------------------------------------------------- */

typedef struct ferry_params_server_options {
    size_t size;
    const char *checkpoints; /* the folder that it saves to and restores from; default: "." */
    uint32_t threads;        /* that sum and update on the host; default: one a core, at most 8 */
    ferry_device device;     /* where it sums and keeps parameters */
} ferry_params_server_options;

/** Serve one job under `name`, on threads of the server's own. Its trainers tell it all the rest.
 * -EBUSY if this broker has a server of that name. */
int ferry_params_serve(ferry_client *client, const char *name,
                       const ferry_params_server_options *options, int64_t deadline,
                       ferry_params_server **server);

/** Wait until every trainer that joined is gone. Returns 0 if they all left in good order,
 * -ETIMEDOUT if the job goes on, and otherwise what ended it. */
int ferry_params_server_wait(ferry_params_server *server, int64_t deadline);

/** Stop and free the server, which fails a job that is still running. No other thread may be
 * waiting for it. NULL is ignored. */
void ferry_params_server_close(ferry_params_server *server);

/* ---- Trainers ------------------------------------------------------------------------------ */

typedef struct ferry_params_options {
    size_t size;
    /** NAME or NAME@BROKER, with commas between, and alike on all trainers. Default:
     * $FERRY_PARAMS_SERVERS. */
    const char *servers;
    uint32_t rank;       /* from 0 */
    uint32_t world_size; /* how many trainers; default 1 */
    /** Asked ten times a second during a wait. A nonzero answer ends the wait with -EINTR. */
    int (*is_interrupted)(void *context);
    void *context;
} ferry_params_options;

/** COLLECTIVE. Join a job, waiting for its servers and for the other trainers. */
int ferry_params_join(ferry_client *client, const ferry_params_options *options, int64_t deadline,
                      ferry_params_trainer **trainer);

/** Leave the job, and free the trainer with its groups. Leaving in the middle of a round fails the
 * job; in asynchronous groups the others go on without this one. NULL is ignored. */
void ferry_params_leave(ferry_params_trainer *trainer);

/** Fail the job, and free the trainer as ferry_params_leave() does. The servers and the other
 * trainers get -EPIPE, with this trainer's name and the text `why`, which may be NULL. */
void ferry_params_abort(ferry_params_trainer *trainer, const char *why);

/** What a round makes of the gradients, and so what a pull returns. */
typedef enum ferry_params_rule {
    FERRY_PARAMS_AVERAGE = 0,
    FERRY_PARAMS_SUM,
    /* The servers own the parameters, in float32, and step them with the average gradient. */
    FERRY_PARAMS_SGD,
    FERRY_PARAMS_ADAMW
} ferry_params_rule;

enum { FERRY_PARAMS_NESTEROV = 1 };

/** As in torch.optim. Here zero means zero: there are no defaults. */
typedef struct ferry_params_tuning {
    size_t size;
    double learning_rate, weight_decay;
    double momentum;              /* SGD */
    double beta1, beta2, epsilon; /* AdamW */
    uint32_t flags;
    uint32_t reserved;
} ferry_params_tuning;

typedef struct ferry_params_group_options {
    size_t size;
    const ferry_params_tuning *tuning; /* needed for SGD and AdamW */
    /** The most that travels as one message. Default: 4 MiB; 64 MiB if GPUs sum or average it. */
    uint64_t slice_bytes;
    ferry_params_rule rule;
    /** 0 makes rounds synchronous. Otherwise each push is applied on its own, unless that would put
     * its trainer more than this many pushes ahead of the slowest; and a sum or an average is the
     * running total of all pushes so far. */
    uint32_t staleness;
} ferry_params_group_options;

/** COLLECTIVE. Declare keys by name, shape and dtype: float32, bfloat16 or float16. List first
 * those whose results are needed first. If the servers own them, rank 0's `data` gives the first
 * values. -EINVAL, on every trainer, if two disagree; the job then goes on. `group` may be NULL. */
int ferry_params_declare(ferry_params_trainer *trainer, const ferry_tensor *keys, size_t count,
                         const ferry_params_group_options *options, int64_t deadline,
                         ferry_params_group **group);

/** COLLECTIVE. Finish what is under way in the group, and free it with its keys. */
int ferry_params_forget(ferry_params_group *group, int64_t deadline);

/** Change the tuning, from the next push on. A synchronous round follows rank 0's. */
int ferry_params_tune(ferry_params_group *group, const ferry_params_tuning *tuning);

/** Start to push gradients, each under its key's name. They are contiguous and must not change
 * until they have been waited for. Memory from ferry_alloc() is lent; any other is copied. Small
 * keys are held back until their neighbours are pushed too, or until ferry_params_wait().
 * -EBUSY if a key's last push or pull has not been waited for. */
int ferry_params_push(ferry_params_trainer *trainer, const ferry_tensor *gradients, size_t count,
                      void *stream);

/** Start to pull the results of this trainer's latest pushes, which may still be under way. A
 * result with NULL `data` is not copied anywhere: see ferry_params_view(). */
int ferry_params_pull(ferry_params_trainer *trainer, const ferry_tensor *results, size_t count,
                      void *stream);

/** Push and pull in one round trip. results[i] is for the key of gradients[i], and may be the same
 * memory. If `results` is NULL, none is copied. */
int ferry_params_reduce(ferry_params_trainer *trainer, const ferry_tensor *gradients,
                        const ferry_tensor *results, size_t count, void *stream);

/** Wait for the pushes and pulls of `key`, or of all keys if that is NULL. Results on a GPU are
 * then ordered on `stream`. -ETIMEDOUT says who is being waited for, and cancels nothing. */
int ferry_params_wait(ferry_params_trainer *trainer, const char *key, void *stream,
                      int64_t deadline);

/** A result that was not copied, where its servers left it: flat, read-only shards in order, valid
 * until the key is next pushed or pulled. -ENODATA unless such a pull has been waited for. */
int ferry_params_view(ferry_params_trainer *trainer, const char *key, const ferry_tensor **shards,
                      size_t *count);

/** Repoint a key's view, as ferry_make_writable() does a message: what is written to the shards
 * that ferry_params_view() then returns stays in this process. Their memory holds the result until
 * the key is next pushed or pulled, and stays mapped until `hold` is released. */
int ferry_params_make_writable(ferry_params_trainer *trainer, const char *key, uint32_t which,
                               void *stream, int64_t deadline, ferry_params_hold **hold);

/** Free a hold, which may outlive its trainer but not its client. NULL is ignored. */
void ferry_params_release(ferry_params_hold *hold, void *stream);

/** COLLECTIVE. Have the servers save the parameters that they own, and the optimizer's state, as
 * the checkpoint `name`. An earlier one of that name is removed only once this one is whole. */
int ferry_params_save(ferry_params_trainer *trainer, const char *name, int64_t deadline);

/** COLLECTIVE. Go back to a checkpoint of the same groups on as many servers; then pull. -ENOENT if
 * there is none. A checkpoint that does not fit changes nothing. */
int ferry_params_restore(ferry_params_trainer *trainer, const char *name, int64_t deadline);

#ifdef __cplusplus
}
#endif
#endif
