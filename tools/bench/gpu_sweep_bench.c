/* tools/bench/gpu_sweep_bench.c: single fills and reads, by size and by number of tensors. The
 * library's thresholds come from these. Each figure is from the call to the end of its copies. */
#include <stdio.h>
#include <string.h>

#include "tools/bench/gpu_common.h"

#define ROUNDS 15

struct trial {
    struct tensors tensors;
    ferry_message *message;
    void *host;
    bool is_upload;
    ferry_stream_options options;
};

static void begin(void)
{
    gpu_begin(bench_broker("gpu", "[pool.host]\nsize = 512MiB\n"
                                  "[pool.gpu0]\ndevice = cuda:0\nsize = 512MiB"));
}

static int repeats_of(const struct trial *trial)
{
    return trial->tensors.bytes > 4 * MIB ? 4 : 40;
}

static double by_library(void *context)
{
    struct trial *trial = context;
    trial->options.size = sizeof trial->options;
    MUST(ferry_stream_configure(client, GPU0, stream, &trial->options));
    ferry_read_request request = {.into = *trial->tensors.items};
    double began = bench_now();
    for (int i = 0; i < repeats_of(trial); i++) {
        MUST(trial->is_upload
                 ? ferry_read(trial->message, &request, 1, stream, FERRY_FOREVER)
                 : ferry_fill(trial->message, trial->tensors.items, trial->tensors.count, stream));
        MUST(ferry_synchronize(trial->message, FERRY_FOREVER));
    }
    return (bench_now() - began) / repeats_of(trial) * 1e6;
}

static double by_loop(void *context)
{
    struct trial *trial = context;
    size_t count;
    const ferry_tensor *to = ferry_tensors(trial->message, &count), *from = trial->tensors.items;
    double began = bench_now();
    for (int i = 0; i < 4; i++) {
        for (size_t k = 0; k < count; k++)
            CUDA(cudaMemcpyAsync(to[k].data, from[k].data, from[k].bytes, cudaMemcpyDeviceToDevice,
                                 stream));
        CUDA(cudaStreamSynchronize(stream));
    }
    return (bench_now() - began) / 4 * 1e6;
}

static double by_memcpy(void *context)
{
    struct trial *trial = context;
    void *device = trial->tensors.items->data;
    double began = bench_now();
    for (int i = 0; i < repeats_of(trial); i++) {
        CUDA(cudaMemcpyAsync(trial->is_upload ? device : trial->host,
                             trial->is_upload ? trial->host : device, trial->tensors.bytes,
                             trial->is_upload ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost,
                             stream));
        CUDA(cudaStreamSynchronize(stream));
    }
    return (bench_now() - began) / repeats_of(trial) * 1e6;
}

static struct trial trial_of(struct tensors tensors, ferry_device pool)
{
    struct trial trial = {.tensors = tensors, .message = draft_for(&tensors, pool)};
    by_library(&trial);
    require_marks(trial.message);
    return trial;
}

static void gpu_gather(void)
{
    begin();
    struct trial trial = trial_of(tensors_of(160, 4 * KIB), GPU0);
    bench_compare("gpu-gather", "us", ROUNDS, (struct bench_side){by_library, &trial},
                  (struct bench_side){by_loop, &trial}, NULL);
}

static void gpu_table(void)
{
    static const size_t counts[] = {16, 160, 255, 256, 500, 999};
    begin();
    /* From one allocation, as a framework's are. */
    struct tensors all = tensors_of(999, 4 * KIB);
    char *memory = device_memory(all.bytes), name[40];
    for (size_t i = 0; i < all.count; i++)
        all.items[i].data = memory + i * 4 * KIB;
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
        struct trial by_value =
            trial_of((struct tensors){all.items, counts[i], counts[i] * 4 * KIB}, GPU0);
        struct trial uploaded = by_value;
        by_value.options.argument_bytes = 32000;
        uploaded.options.argument_bytes = 1;
        snprintf(name, sizeof name, "gpu-table-%zu", counts[i]);
        bench_compare(name, "us", ROUNDS, (struct bench_side){by_library, &by_value},
                      (struct bench_side){by_library, &uploaded}, NULL);
    }
}

/* Both ways, at each size. */
static void sweep(void (*compare)(const char *suffix, struct trial *trial), const size_t *sizes)
{
    begin();
    ferry_receiver *receiver = bench_receiver(client, "mailbox/self", NULL);
    ferry_sender *sender = bench_sender(client, "mailbox/self", NULL);
    for (int is_upload = 0; is_upload < 2; is_upload++) {
        for (const size_t *size = sizes; *size; size++) {
            struct trial trial = trial_of(tensors_of(1, *size), FERRY_HOST);
            if ((trial.is_upload = is_upload)) {
                MUST(ferry_send(sender, trial.message, stream, FERRY_FOREVER));
                MUST(ferry_recv(receiver, FERRY_FOREVER, &trial.message));
            }
            char suffix[40];
            snprintf(suffix, sizeof suffix, "%s-%zu%s", is_upload ? "up" : "down",
                     *size / (*size < MIB ? KIB : MIB), *size < MIB ? "KiB" : "MiB");
            compare(suffix, &trial);
        }
    }
}

static void compare_memories(const char *suffix, struct trial *pool)
{
    struct trial pinned = *pool, pageable = *pool;
    pinned.host = pinned_memory(pool->tensors.bytes);
    pageable.host = memset(bench_private(pool->tensors.bytes), MARK, pool->tensors.bytes);
    struct bench_side sides[] = {{by_library, pool}, {by_memcpy, &pinned}, {by_memcpy, &pageable}};
    double samples[3][BENCH_ROUNDS_MAX];
    bench_interleave(sides, 3, ROUNDS, samples);
    for (int side = 1; side < 3; side++) {
        char name[80];
        snprintf(name, sizeof name, "gpu-sweep-%s-%s", suffix, side == 1 ? "pinned" : "pageable");
        bench_report(name, "us", samples[0], samples[side], ROUNDS, NULL);
    }
}

static void gpu_sweep(void)
{
    sweep(compare_memories, (size_t[]){KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB, 0});
}

static void compare_streams(const char *suffix, struct trial *own)
{
    struct trial merged = *own;
    own->options.host_to_device = own->options.device_to_host = FERRY_STREAM_OWN;
    merged.options.host_to_device = merged.options.device_to_host = FERRY_STREAM_MERGED;
    char name[80];
    snprintf(name, sizeof name, "gpu-merge-%s", suffix);
    bench_compare(name, "us", ROUNDS, (struct bench_side){by_library, &merged},
                  (struct bench_side){by_library, own}, NULL);
}

static void gpu_merge(void)
{
    sweep(compare_streams, (size_t[]){4 * KIB, MIB, 32 * MIB, 0});
}

BENCH_MAIN({"gpu-gather", gpu_gather}, {"gpu-table", gpu_table}, {"gpu-sweep", gpu_sweep},
           {"gpu-merge", gpu_merge})
