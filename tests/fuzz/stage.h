/* tests/fuzz/stage.h: two real cores, their clients and their link, driven by a fuzzer's input.
 *
 * Most of the input is read as proper moves (open, send, receive, fetch, close, die), which take
 * the cores into deep states. The rest is the target's mischief. At the end all is torn down, and
 * the leak checker sees whatever the cores failed to let go of. */
#pragma once
#include "broker/core/core.h"
#include "tests/fuzz/draw.h"

#define STAGE_POOL_BYTES (512 * 1024)

struct side;

struct actor {
    struct side *side;
    struct client *client; /* NULL until its first move, and after its death */
    struct client_page *page;
    struct response response; /* the latest */
    pool_address skeleton;    /* of the last message that it sent */
    bool is_expelled;
};

/* One end of a lane. */
struct prop {
    struct actor *actor; /* NULL if it is not open */
    struct lane *lane;
    uint32_t handle;
    enum lane_side side;
    struct ring_writer writer;
    struct ring_reader reader;
    uint64_t last_token;
};

struct actor *draw_actor(void);

/** NULL if the one that was drawn is not open. */
struct prop *draw_prop(void);
char *actor_pool(const struct actor *actor);

/* Where a target may interfere. All but `move` may be NULL. */
struct mischief {
    void (*move)(void);
    void (*with_request)(struct request *request, char *tail, size_t *tail_bytes);
    void (*with_message)(struct slot_body *body, char *skeleton);
    void (*with_frame)(char *frame, size_t *bytes);
};

void stage_play(const uint8_t *data, size_t size, const struct mischief *mischief);
