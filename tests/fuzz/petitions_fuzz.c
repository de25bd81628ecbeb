/* tests/fuzz/petitions_fuzz.c: a real parameter server, over a pretended library that makes up its
 * trainers' requests. The leak checker sees any request that it fails to release. */
#include <errno.h>
#include <signal.h>

#include "client/params/store.h"
#include "tests/fuzz/draw.h"

#define TENSORS_MAX 2

struct ferry_message {
    char *metadata;
    size_t metadata_bytes, count;
    ferry_tensor tensors[TENSORS_MAX];
    bool is_answered;
};

static const int64_t shape[] = {16};
static const float gradient[16];
static const ferry_tensor keys[TENSORS_MAX] = {{.name = "a",
                                                .data = (void *)gradient,
                                                .shape = shape,
                                                .ndim = 1,
                                                .dtype = FERRY_FLOAT32,
                                                .device = FERRY_HOST},
                                               {.name = "b",
                                                .data = (void *)gradient,
                                                .shape = shape,
                                                .ndim = 1,
                                                .dtype = FERRY_FLOAT16,
                                                .device = FERRY_HOST}};
static uint32_t trainers, taken;
static ferry_params_group_options group;

/* Every trainer joins and declares first, so that short inputs get somewhere too. */
int ferry_recv(ferry_receiver *receiver, int64_t deadline, ferry_message **message)
{
    /* The server's thread blocks all signals, so a wild access would end it without a report. */
    if (!taken)
        pthread_sigmask(SIG_SETMASK, &(sigset_t){0}, NULL);
    if (!can_draw())
        return -ECONNRESET;
    struct petition petition = {.version = PROTOCOL_VERSION,
                                .verb = taken < trainers ? VERB_JOIN : VERB_DECLARE,
                                .rank = taken % trainers,
                                .trainers = trainers,
                                .servers = 1,
                                .count = 1};
    if (taken++ >= 2 * trainers) {
        uint64_t choices = draw(1);
        petition.verb = choices % 16;
        petition.first = choices >> 4 & 1;
        petition.count += choices >> 5 & 1;
        petition.rank = draw(1) % trainers;
    }
    void *tail;
    size_t tail_bytes;
    require(plan_declare(keys, TENSORS_MAX, &group, &tail, &tail_bytes) == 0);
    size_t bytes = sizeof petition + tail_bytes;
    char *metadata = malloc(bytes);
    memcpy(mempcpy(metadata, &petition, sizeof petition), tail, tail_bytes);
    while (draw(1) >= 0xe0)
        scribble(metadata, bytes);
    if (draw(1) == 0xff)
        bytes = draw(1) % bytes;

    *message = calloc(1, sizeof **message);
    (*message)->metadata = exact_copy(metadata, bytes);
    (*message)->metadata_bytes = bytes;
    for (uint32_t i = 0; i < petition.count; i++)
        (*message)->tensors[(*message)->count++] = keys[(petition.first + i) % TENSORS_MAX];
    free(metadata);
    free(tail);
    return 0;
}

int ferry_reply(ferry_message *request, ferry_message *reply, void *stream, int64_t deadline)
{
    require(!request->is_answered);
    request->is_answered = true;
    return 0;
}

int ferry_draft(ferry_client *client, const ferry_layout *layout, int64_t deadline,
                ferry_message **draft)
{
    *draft = calloc(1, sizeof **draft);
    return 0;
}

void ferry_release(ferry_message *message, void *stream)
{
    if (message)
        free(message->metadata);
    free(message);
}

/* The pool is small enough for every step to run inline, so that an input can be replayed. */
// clang-format off
int ferry_pool_size(ferry_client *c, ferry_device d, uint64_t *bytes) { *bytes = 8192; return 0; }
int ferry_alloc(ferry_client *c, size_t bytes, ferry_device d, int64_t t, void **memory) { return -posix_memalign(memory, FERRY_ALIGNMENT, bytes); }
int ferry_free(ferry_client *c, void *memory, void *s) { free(memory); return 0; }
const void *ferry_metadata(const ferry_message *m, uint32_t part, size_t *bytes) { *bytes = m->metadata_bytes; return m->metadata; }
const ferry_tensor *ferry_tensors(const ferry_message *m, size_t *count) { *count = m->count; return m->tensors; }
int ferry_arm(ferry_wait_item *items, size_t count) { return 1; }
int64_t ferry_deadline(double seconds) { return FERRY_FOREVER; }
int ferry_post(ferry_sender *s, ferry_message *m, const ferry_send_options *o, void *stream, int64_t t, ferry_ticket **ticket) { return 0; }
int ferry_receiver_open(ferry_client *c, const char *name, const ferry_channel_options *o, int64_t t, ferry_receiver **r) { return 0; }
int ferry_sender_open(ferry_client *c, const char *name, const ferry_channel_options *o, int64_t t, ferry_sender **s) { return 0; }
void ferry_receiver_close(ferry_receiver *r) {}
void ferry_sender_close(ferry_sender *s) {}
void ferry_ticket_release(ferry_ticket *ticket) {}
const char *ferry_version(void) { return "0"; }
int ferry_await_reply(ferry_ticket *ticket, int64_t t, ferry_message **reply) { abort(); }
int ferry_land(ferry_message *m, ferry_device d, void *s, int64_t t) { abort(); }
int ferry_synchronize(ferry_message *m, int64_t t) { abort(); }
int checkpoint_serve(struct store *s, const char *folder, const char *name, const struct petition *p, struct answer *a) { return 0; }
// clang-format on

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    draw_from(data, size);
    taken = 0;
    trainers = 1 + draw(1) % 3;
    group.rule = draw(1) % (FERRY_PARAMS_ADAMW + 1);
    group.staleness = draw(1) % 3;
    ferry_params_server *server;
    ferry_params_server_options options = {
        .size = sizeof options, .device = FERRY_HOST, .threads = 1};
    require(ferry_params_serve((ferry_client *)&options, "s", &options, FERRY_FOREVER, &server) ==
            0);
    require(ferry_params_server_wait(server, FERRY_FOREVER) != -ETIMEDOUT);
    ferry_params_server_close(server);
    return 0;
}
