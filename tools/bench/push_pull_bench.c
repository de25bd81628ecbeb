/* tools/bench/push_pull_bench.c: rounds of two trainers and two servers, against ZeroMQ.
 *
 * Each of two brokers has a trainer and a server. The ZeroMQ side has the same kernel and one
 * thread for it in each server. It sends the gradients as one flat buffer, so small tensors cost it
 * nothing, and neither side copies a result out of the buffer in which it arrives. */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

#include "client/params/kernels.h"
#include "tensorferry_params.h"
#include "tools/bench/harness.h"

#define PARTIES 2 /* trainers, and servers */
#define KEYS_MAX 256
#define ROUNDS 7

/* ---- Models, as the sizes of torchvision's parameters ------------------------------------- */

static struct {
    int64_t elements[KEYS_MAX];
    size_t keys, total;
} model;

static void add(int64_t elements)
{
    model.elements[model.keys++] = elements;
    model.total += (size_t)elements;
}

static void biased(int64_t in, int64_t out, int64_t kernel)
{
    add(in * out * kernel * kernel);
    add(out);
}

static void normed(int64_t in, int64_t out, int64_t kernel)
{
    biased(in, out, kernel);
    add(out);
}

static void classifier(int64_t features)
{
    biased(features, 4096, 1);
    biased(4096, 4096, 1);
    biased(4096, 1000, 1);
}

static void alexnet(void)
{
    static const int64_t widths[] = {3, 64, 192, 384, 256, 256}, kernels[] = {11, 5, 3, 3, 3};
    for (int i = 0; i < 5; i++)
        biased(widths[i], widths[i + 1], kernels[i]);
    classifier(INT64_C(256) * 6 * 6);
    REQUIRE(model.total == 61100840);
}

static void vgg16(void)
{
    static const int64_t widths[] = {3,   64,  64,  128, 128, 256, 256,
                                     256, 512, 512, 512, 512, 512, 512};
    for (int i = 0; i < 13; i++)
        biased(widths[i], widths[i + 1], 3);
    classifier(INT64_C(512) * 7 * 7);
    REQUIRE(model.total == 138357544);
}

static void resnet50(void)
{
    static const int blocks[] = {3, 4, 6, 3};
    normed(3, 64, 7);
    for (int64_t stage = 0, in = 64, width = 64; stage < 4; stage++, width *= 2) {
        for (int block = 0; block < blocks[stage]; block++, in = 4 * width) {
            normed(in, width, 1);
            normed(width, width, 3);
            normed(width, 4 * width, 1);
            if (block == 0)
                normed(in, 4 * width, 1);
        }
    }
    biased(2048, 1000, 1);
    REQUIRE(model.total == 25557032);
}

static void googlenet(void)
{
    static const int64_t inceptions[][7] = {
        {192, 64, 96, 128, 16, 32, 32},     {256, 128, 128, 192, 32, 96, 64},
        {480, 192, 96, 208, 16, 48, 64},    {512, 160, 112, 224, 24, 64, 64},
        {512, 128, 128, 256, 24, 64, 64},   {512, 112, 144, 288, 32, 64, 64},
        {528, 256, 160, 320, 32, 128, 128}, {832, 256, 160, 320, 32, 128, 128},
        {832, 384, 192, 384, 48, 128, 128}};
    normed(3, 64, 7);
    normed(64, 64, 1);
    normed(64, 192, 3);
    for (int i = 0; i < 9; i++) {
        const int64_t *widths = inceptions[i];
        normed(widths[0], widths[1], 1);
        for (int branch = 2; branch < 6; branch += 2) {
            normed(widths[0], widths[branch], 1);
            normed(widths[branch], widths[branch + 1], 3);
        }
        normed(widths[0], widths[6], 1);
    }
    biased(1024, 1000, 1);
    REQUIRE(model.total == 6624904);
}

/* ---- Crews: processes that do a round each time they are told to --------------------------- */

enum mode { MODE_ROUND, MODE_PUSH, MODE_PULL, MODE_END };

struct crew {
    pthread_barrier_t barrier;
    enum mode mode;
    size_t frame_elements;
    pid_t members[2 * PARTIES];
    unsigned count;
};

struct seat {
    struct crew *crew;
    uint32_t index;
    struct bench_broker broker;
};

static int ports[PARTIES][PARTIES]; /* of each server, for each trainer */
static const char *server_list;

static struct crew *crew_new(unsigned size)
{
    struct crew *crew = bench_shared(sizeof *crew);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&crew->barrier, &shared, size + 1);
    return crew;
}

static void crew_add(struct crew *crew, void (*run)(void *), uint32_t index,
                     struct bench_broker broker)
{
    pid_t member = bench_fork(run, &(struct seat){crew, index, broker});
    crew->members[crew->count++] = member;
}

/* A member's side: report the last round as done, and wait to be told of the next. */
static enum mode next_mode(struct crew *crew)
{
    pthread_barrier_wait(&crew->barrier);
    pthread_barrier_wait(&crew->barrier);
    return crew->mode;
}

static double crew_round(void *context)
{
    struct crew *crew = context;
    double began = bench_now();
    pthread_barrier_wait(&crew->barrier);
    pthread_barrier_wait(&crew->barrier);
    return (bench_now() - began) * 1e3;
}

static void crew_end(struct crew *crew)
{
    crew->mode = MODE_END;
    pthread_barrier_wait(&crew->barrier);
    for (unsigned i = 0; i < crew->count; i++)
        bench_join(crew->members[i]);
}

static float gradient_at(size_t element, uint32_t rank)
{
    return (float)(element % 1021 + rank);
}

static void check_average(const void *result, size_t element)
{
    REQUIRE(*(const float *)result == gradient_at(element, 0) + 0.5f);
}

static void fill(float *gradients, uint32_t rank)
{
    for (size_t i = 0; i < model.total; i++)
        gradients[i] = gradient_at(i, rank);
}

/* ---- tensorferry --------------------------------------------------------------------------- */

static void ferry_server(void *argument)
{
    const struct seat *seat = argument;
    ferry_params_server *server;
    ferry_params_server_options options = {.size = sizeof options, .threads = 1};
    MUST(ferry_params_serve(bench_connect(seat->broker, NULL), seat->index ? "s1" : "s0", &options,
                            FERRY_FOREVER, &server));
    MUST(ferry_params_server_wait(server, FERRY_FOREVER));
}

static void ferry_trainer(void *argument)
{
    const struct seat *seat = argument;
    ferry_client *client = bench_connect(seat->broker, NULL);
    float *memory;
    MUST(ferry_alloc(client, model.total * sizeof(float), FERRY_HOST, FERRY_FOREVER,
                     (void **)&memory));
    fill(memory, seat->index);
    static char names[KEYS_MAX][24];
    static ferry_tensor gradients[KEYS_MAX], views[KEYS_MAX];
    for (size_t i = 0, offset = 0; i < model.keys; offset += (size_t)model.elements[i++]) {
        snprintf(names[i], sizeof names[i], "%zu", i);
        views[i].name = names[i];
        gradients[i] = (ferry_tensor){names[i], memory + offset, &model.elements[i], .ndim = 1,
                                      .dtype = FERRY_FLOAT32};
    }
    ferry_params_trainer *trainer;
    ferry_params_options options = {sizeof options, server_list, seat->index,
                                    .world_size = PARTIES};
    MUST(ferry_params_join(client, &options, ferry_deadline(60), &trainer));
    MUST(ferry_params_declare(trainer, gradients, model.keys, NULL, ferry_deadline(60), NULL));

    for (enum mode mode; (mode = next_mode(seat->crew)) != MODE_END;) {
        MUST(mode == MODE_PUSH   ? ferry_params_push(trainer, gradients, model.keys, NULL)
             : mode == MODE_PULL ? ferry_params_pull(trainer, views, model.keys, NULL)
                                 : ferry_params_reduce(trainer, gradients, NULL, model.keys, NULL));
        MUST(ferry_params_wait(trainer, NULL, NULL, ferry_deadline(60)));
        for (size_t i = 0; mode != MODE_PUSH && i < model.keys; i++) {
            const ferry_tensor *shard;
            size_t count, first = (size_t)((float *)gradients[i].data - memory);
            MUST(ferry_params_view(trainer, names[i], &shard, &count));
            for (; count--; shard++)
                check_average(shard->data, first + (size_t)*shard->global_offset);
        }
    }
    ferry_params_leave(trainer);
}

/* ---- ZeroMQ: frame f belongs to server f % PARTIES ------------------------------------------ */

static void *open_pair(void *context, int port, bool binds)
{
    void *socket = zmq_socket(context, ZMQ_PAIR);
    int unbounded = 0;
    zmq_setsockopt(socket, ZMQ_SNDHWM, &unbounded, sizeof unbounded);
    zmq_setsockopt(socket, ZMQ_RCVHWM, &unbounded, sizeof unbounded);
    char address[32];
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    REQUIRE((binds ? zmq_bind : zmq_connect)(socket, address) == 0);
    return socket;
}

static void *open_context(void)
{
    /* It allocates each frame that it receives; this spares it the page faults. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    mallopt(M_ARENA_MAX, 1);
    return zmq_ctx_new();
}

static size_t frame_count(const struct crew *crew)
{
    return (model.total + crew->frame_elements - 1) / crew->frame_elements;
}

static size_t frame_length(const struct crew *crew, size_t frame)
{
    size_t left = model.total - frame * crew->frame_elements;
    return left < crew->frame_elements ? left : crew->frame_elements;
}

static void lend(void *socket, float *data, size_t elements)
{
    zmq_msg_t message;
    zmq_msg_init_data(&message, data, elements * sizeof(float), NULL, NULL);
    REQUIRE(zmq_msg_send(&message, socket, 0) >= 0);
}

static void take(void *socket, zmq_msg_t *message)
{
    zmq_msg_init(message);
    REQUIRE(zmq_msg_recv(message, socket, 0) >= 0);
}

static void sum_frame(void **sockets, float *result, size_t elements)
{
    zmq_msg_t frames[PARTIES];
    const void *inputs[PARTIES];
    for (int rank = 0; rank < PARTIES; rank++) {
        take(sockets[rank], &frames[rank]);
        inputs[rank] = zmq_msg_data(&frames[rank]);
    }
    size_t variants;
    struct step step = {.inputs = inputs,
                        .input_count = PARTIES,
                        .result = result,
                        .dtype = FERRY_FLOAT32,
                        .bypass_cache = true,
                        .scale = 1.0f / PARTIES};
    static step_kernel *kernel;
    kernel = kernel ? kernel : kernel_variants(&variants)->run;
    kernel(&step, 0, elements);
    for (int rank = 0; rank < PARTIES; rank++)
        zmq_msg_close(&frames[rank]);
}

static void zmq_server(void *argument)
{
    const struct seat *seat = argument;
    struct crew *crew = seat->crew;
    void *context = open_context(), *sockets[PARTIES];
    for (int rank = 0; rank < PARTIES; rank++)
        sockets[rank] = open_pair(context, ports[seat->index][rank], true);
    float *results = bench_private(model.total * sizeof(float) / PARTIES + 32 * MIB);
    for (enum mode mode; (mode = next_mode(crew)) != MODE_END;) {
        for (size_t frame = seat->index; frame < frame_count(crew); frame += PARTIES) {
            float *result = results + frame / PARTIES * crew->frame_elements;
            if (mode != MODE_PULL)
                sum_frame(sockets, result, frame_length(crew, frame));
            for (int rank = 0; mode != MODE_PUSH && rank < PARTIES; rank++)
                lend(sockets[rank], result, frame_length(crew, frame));
        }
    }
}

static void zmq_trainer(void *argument)
{
    const struct seat *seat = argument;
    struct crew *crew = seat->crew;
    void *context = open_context(), *sockets[PARTIES];
    for (int server = 0; server < PARTIES; server++)
        sockets[server] = open_pair(context, ports[server][seat->index], false);
    float *gradients = bench_private(model.total * sizeof(float));
    fill(gradients, seat->index);
    zmq_msg_t *results = bench_private((model.total / KIB + 1) * sizeof *results);
    size_t held = 0;
    for (enum mode mode; (mode = next_mode(crew)) != MODE_END;) {
        while (held)
            zmq_msg_close(&results[--held]);
        for (size_t frame = 0; mode != MODE_PULL && frame < frame_count(crew); frame++)
            lend(sockets[frame % PARTIES], gradients + frame * crew->frame_elements,
                 frame_length(crew, frame));
        for (; mode != MODE_PUSH && held < frame_count(crew); held++) {
            take(sockets[held % PARTIES], &results[held]);
            check_average(zmq_msg_data(&results[held]), held * crew->frame_elements);
        }
    }
}

static void choose_frame(struct crew *crew)
{
    size_t best = 0;
    double least = 0;
    for (size_t bytes = 64 * KIB; bytes <= 16 * MIB; bytes *= 4) {
        crew->frame_elements = bytes / sizeof(float);
        for (int round = 0; round < 3; round++) {
            double took = crew_round(crew);
            if (!best || took < least)
                best = crew->frame_elements, least = took;
        }
    }
    crew->frame_elements = best;
}

/* ---- The comparison ------------------------------------------------------------------------ */

static void compare(const char *name, void (*describe)(void), bool is_apart)
{
    model.keys = model.total = 0;
    describe();
    char ini[64];
    snprintf(ini, sizeof ini, "[pool.host]\nsize = %zuMiB\n", 4 * model.total * 4 / MIB + 256);
    struct bench_broker brokers[PARTIES];
    bench_cluster(brokers, PARTIES, ini, NULL);
    server_list = is_apart ? "s0@b1,s1@b1" : "s0@b0,s1@b1";
    for (int i = 0; i < PARTIES * PARTIES; i++)
        ports[i / PARTIES][i % PARTIES] = bench_free_port();

    struct crew *ours = crew_new(PARTIES), *theirs = crew_new(2 * PARTIES);
    for (uint32_t i = 0; i < PARTIES; i++) {
        crew_add(ours, ferry_server, i, brokers[is_apart ? 1 : i]);
        crew_add(ours, ferry_trainer, i, brokers[is_apart ? 0 : i]);
        crew_add(theirs, zmq_server, i, brokers[i]);
        crew_add(theirs, zmq_trainer, i, brokers[i]);
    }
    pthread_barrier_wait(&ours->barrier);
    pthread_barrier_wait(&theirs->barrier);
    choose_frame(theirs);

    static const char *const suffixes[] = {"", "-push", "-pull"};
    for (enum mode mode = MODE_ROUND; mode < MODE_END; mode++) {
        char title[64], note[128];
        snprintf(title, sizeof title, "push-pull-%s%s", name, suffixes[mode]);
        snprintf(note, sizeof note, "%sZeroMQ with frames of %zu KiB",
                 is_apart ? "both servers on the other broker; " : "",
                 theirs->frame_elements * sizeof(float) / KIB);
        ours->mode = theirs->mode = mode;
        bench_compare(title, "ms", ROUNDS, (struct bench_side){crew_round, ours},
                      (struct bench_side){crew_round, theirs}, note);
    }
    crew_end(ours);
    crew_end(theirs);
    for (int i = 0; i < PARTIES; i++)
        bench_stop(brokers[i].pid);
}

static void push_pull(void)
{
    compare("googlenet", googlenet, false);
    compare("googlenet-apart", googlenet, true);
    compare("resnet50", resnet50, false);
    compare("resnet50-apart", resnet50, true);
    compare("alexnet", alexnet, false);
    compare("vgg16", vgg16, false);
}

BENCH_MAIN({"push-pull", push_pull})
