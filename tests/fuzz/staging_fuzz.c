/* tests/fuzz/staging_fuzz.c: a peer's staging frames, amid pulls of our own, with a pretended route
 * and copier. Every copy must stay in the staging area, and every pull must end once. */
#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "broker/move/copier.h"
#include "broker/move/staging.h"
#include "tests/fuzz/draw.h"

#define PULLS_MAX 8

struct frame {
    uint32_t type, slice;
    uint64_t offset;
    char text[FERRY_NAME_MAX + 1];
    uint32_t pool, count;
    struct copier_run runs[2];
};

static char host[STAGING_BYTES];
static struct copier_move *moves[64];
static struct pull *reads[64];
static void (*read_done)(struct pull *pull, const char *reason);
static size_t move_count, read_count, pulls_under_way;

struct copier *copier_create(struct loop *loop, struct cuda_pool *pool, void *memory, size_t bytes,
                             char *reason, size_t capacity)
{
    return memory;
}

void copier_start(struct copier *copier, struct copier_move *move)
{
    uint64_t at = (uint64_t)(move->host - host);
    for (size_t i = 0; i < move->count; at += move->runs[i++].bytes)
        require(span_fits(at, move->runs[i].bytes, sizeof host));
    for (size_t i = 0; i < move_count; i++)
        require(moves[i]->host != move->host);
    moves[move_count++] = move;
}

void copier_destroy(struct copier *copier)
{
}

void route_read(struct route *route, struct pull *pull,
                void (*done)(struct pull *pull, const char *reason))
{
    for (const struct pull_range *range = pull->ranges; range < pull->ranges + pull->count; range++)
        require(address_pool(range->remote) == POOL_HOST &&
                address_pool(range->local) == POOL_HOST);
    reads[read_count++] = pull;
    read_done = done;
}

void route_tell(struct route *route, const void *frame, size_t bytes)
{
    free(exact_copy(frame, bytes));
}

void route_count_staged(struct route *route, uint64_t bytes)
{
}

void core_pull_done(struct pull *pull, const char *reason)
{
    require(pull->count--);
    pulls_under_way--;
}

static void end_move(void)
{
    struct copier_move *move = moves[--move_count];
    move->failure = draw(1) == 0xff ? "it failed" : NULL;
    move->done(move);
}

static void receive_frame(const struct detour *detour, void *state)
{
    static const size_t sizes[] = {0, sizeof(struct frame), offsetof(struct frame, text),
                                   offsetof(struct frame, pool), offsetof(struct frame, offset)};
    struct frame frame = {.text = "default", .pool = 1, .count = 2};
    frame.type = draw(1) % 5;
    frame.slice = draw(1) % 17;
    frame.offset = frame.runs[0].bytes = draw_value();
    size_t bytes = sizes[frame.type];
    for (uint64_t count = draw(1) % 4; count; count--)
        scribble(&frame, sizeof frame);
    if (draw(1) >= 0xf0)
        bytes = draw(2) % sizeof frame;
    if (draw(1) == 0xff)
        memset(frame.text, 'x', sizeof frame.text);
    void *copy = exact_copy(&frame, bytes);
    detour->receive(state, copy, bytes);
    free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct loop *loop;
    log_set_level(LOG_ERROR);
    require(loop || loop_create(LOOP_EPOLL, &loop) == 0);
    struct staging *staging = staging_create(loop);
    staging_add_space(staging, "default", host, 0, &(struct cuda_pool *){NULL}, 1, NULL, 0);
    const struct detour *detour = staging_detour(staging);
    void *state = detour->open(detour->context, (struct route *)host);
    struct pull pulls[PULLS_MAX];
    struct pull_range ranges[PULLS_MAX];
    draw_from(data, size);
    for (size_t count = 0; can_draw();) {
        unsigned move = draw(1) % 8;
        if (move == 0 && count < PULLS_MAX) {
            uint64_t pools = draw(1);
            ranges[count] = (struct pull_range){address_make(pools & 1, 0),
                                                address_make(pools >> 1 & 1, 0), draw(3)};
            pulls[count] = (struct pull){"default", NULL, &ranges[count], 1};
            pulls_under_way += detour->pull(state, &pulls[count++]) == 0;
        } else if (move == 1) {
            loop_turn(loop, 0);
        } else if (move == 2 && move_count) {
            end_move();
        } else if (move == 3 && read_count) {
            read_done(reads[--read_count], draw(1) == 0xff ? "it failed" : NULL);
        } else {
            receive_frame(detour, state);
        }
    }
    while (read_count)
        read_done(reads[--read_count], "the link has ended");
    detour->close(state, "the link has ended");
    while (move_count)
        end_move();
    staging_destroy(staging);
    require(pulls_under_way == 0);
    return 0;
}
