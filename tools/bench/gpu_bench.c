/* tools/bench/gpu_bench.c: messages from, to and between GPUs, beside what the bus itself does. */
#include <stdatomic.h>
#include <string.h>

#include "common/cuda/driver.h"
#include "tools/bench/gpu_common.h"

#define ROUNDS 15
#define AHEAD 4 /* messages that a stream of them keeps in flight */

extern const unsigned long long step_kernel[];

static struct bench_broker broker;
static ferry_sender *sender;
static struct tensors tensors;
static void *pinned, *landing;

/* What the receiving process reports. */
static struct arrivals {
    _Atomic uint64_t count;
    double last;
    bool is_checked;
} * arrivals;
static uint64_t sent;

static void receive_on_host(void *unused)
{
    (void)unused;
    ferry_receiver *receiver = bench_receiver(bench_connect(broker, NULL), "mailbox/out", NULL);
    for (;;) {
        ferry_message *message;
        MUST(ferry_recv(receiver, FERRY_FOREVER, &message));
        if (arrivals->is_checked)
            require_marks(message);
        arrivals->last = bench_now();
        /* Or the next message in this memory would pass without having arrived. */
        size_t count;
        for (const ferry_tensor *tensor = ferry_tensors(message, &count); count--; tensor++)
            set_mark(tensor, 0);
        ferry_release(message, NULL);
        arrivals->count++;
    }
}

static void begin(void (*other)(void *))
{
    broker = bench_broker("gpu", "[pool.host]\nsize = 1536MiB");
    arrivals = bench_shared(sizeof *arrivals);
    arrivals->is_checked = true;
    bench_fork(receive_on_host, NULL);
    if (other)
        bench_fork(other, NULL);
    gpu_begin(broker);
    sender = bench_sender(client, "mailbox/out", NULL);
}

static void await_arrivals(uint64_t in_flight)
{
    while (arrivals->count + in_flight < sent)
        continue;
}

static void send_tensors(void)
{
    ferry_message *draft = draft_for(&tensors, FERRY_HOST);
    MUST(ferry_fill(draft, tensors.items, tensors.count, stream));
    ferry_send_options gift = {.size = sizeof gift, .flags = FERRY_SEND_GIFT};
    MUST(ferry_post(sender, draft, &gift, stream, FERRY_FOREVER, NULL));
    sent++;
}

/* ---- gpu-copy and gpu-model ---------------------------------------------------------------- */

#define MESSAGES 16

static double rate_of(double seconds)
{
    return MESSAGES * (double)tensors.bytes / seconds / 1e9;
}

static double send_one_by_one(void *unused)
{
    (void)unused;
    double seconds = 0;
    for (int i = 0; i < MESSAGES; i++) {
        double began = bench_now();
        send_tensors();
        await_arrivals(0);
        seconds += arrivals->last - began;
    }
    return rate_of(seconds);
}

static double send_back_to_back(void *unused)
{
    (void)unused;
    double began = bench_now();
    for (int i = 0; i < MESSAGES; i++) {
        await_arrivals(AHEAD - 1);
        send_tensors();
    }
    await_arrivals(0);
    return rate_of(bench_now() - began);
}

static double copy_pinned(void *is_back_to_back)
{
    double began = bench_now();
    for (int i = 0; i < MESSAGES; i++) {
        CUDA(cudaMemcpyAsync(pinned, landing, tensors.bytes, cudaMemcpyDeviceToHost, stream));
        if (!is_back_to_back || i == MESSAGES - 1)
            CUDA(cudaStreamSynchronize(stream));
    }
    return rate_of(bench_now() - began);
}

static void compare_with_pinned(const char *name)
{
    pinned = pinned_memory(tensors.bytes);
    landing = device_memory(tensors.bytes);
    bench_compare(name, "GB/s", ROUNDS, (struct bench_side){send_one_by_one, NULL},
                  (struct bench_side){copy_pinned, NULL}, NULL);
}

static void gpu_copy(void)
{
    begin(NULL);
    tensors = tensors_of(1, 64 * MIB);
    compare_with_pinned("gpu-copy");
    bench_compare("gpu-copy-stream", "GB/s", ROUNDS, (struct bench_side){send_back_to_back, NULL},
                  (struct bench_side){copy_pinned, &tensors}, "back to back, on both sides");
}

/* A convolution and its batch norm, in float32. */
static void add_layer(size_t out, size_t in, size_t kernel)
{
    tensors_add(&tensors, 4 * out * in * kernel * kernel);
    tensors_add(&tensors, 4 * out);
    tensors_add(&tensors, 4 * out);
}

static void gpu_model(void)
{
    static const int blocks[] = {3, 4, 6, 3};
    begin(NULL);
    size_t channels = 64;
    add_layer(channels, 3, 7);
    for (size_t stage = 0, width = 64; stage < 4; stage++, width *= 2) {
        for (int block = 0; block < blocks[stage]; block++, channels = 4 * width) {
            add_layer(width, channels, 1);
            add_layer(width, width, 3);
            add_layer(4 * width, width, 1);
            if (block == 0)
                add_layer(4 * width, channels, 1);
        }
    }
    tensors_add(&tensors, 4000 * channels);
    tensors_add(&tensors, 4000);
    REQUIRE(tensors.count == 161 && tensors.bytes / 4 == 25557032);
    compare_with_pinned("gpu-model");
}

/* ---- gpu-duplex ---------------------------------------------------------------------------- */

#define DUPLEX_BYTES (32 * MIB)
#define DUPLEX_MESSAGES 48

static void send_from_host(void *unused)
{
    (void)unused;
    ferry_client *feeder = bench_connect(broker, NULL);
    ferry_channel_options options = {.size = sizeof options, .max_messages = AHEAD};
    ferry_sender *feed = bench_sender(feeder, "mailbox/in", &options);
    ferry_message *drafts[3 * AHEAD];
    for (size_t i = 0;; i++) {
        ferry_message **draft = &drafts[i % (sizeof drafts / sizeof(ferry_message *))];
        if (draft == drafts + i)
            memset(bench_payload(*draft = bench_draft(feeder, DUPLEX_BYTES)), MARK, DUPLEX_BYTES);
        else
            MUST(ferry_reclaim(*draft, FERRY_FOREVER));
        MUST(ferry_send(feed, *draft, NULL, FERRY_FOREVER));
    }
}

static double duplex_rate(double began)
{
    CUDA(cudaStreamSynchronize(stream));
    return 2.0 * DUPLEX_MESSAGES * DUPLEX_BYTES / (bench_now() - began) / 1e9;
}

static double exchange_messages(void *receiver)
{
    double began = bench_now();
    for (int i = 0; i < DUPLEX_MESSAGES; i++) {
        await_arrivals(AHEAD - 1);
        send_tensors();
        ferry_message *message;
        size_t count;
        MUST(ferry_recv(receiver, FERRY_FOREVER, &message));
        ferry_read_request request = {.into = *ferry_tensors(message, &count)};
        request.into.data = landing;
        request.into.device = GPU0;
        MUST(ferry_read(message, &request, 1, stream, FERRY_FOREVER));
        ferry_release(message, stream);
    }
    await_arrivals(0);
    return duplex_rate(began);
}

static double exchange_copies(void *upward)
{
    double began = bench_now();
    for (int i = 0; i < DUPLEX_MESSAGES; i++) {
        CUDA(cudaMemcpyAsync(pinned, tensors.items->data, DUPLEX_BYTES, cudaMemcpyDeviceToHost,
                             stream));
        CUDA(cudaMemcpyAsync(landing, (char *)pinned + DUPLEX_BYTES, DUPLEX_BYTES,
                             cudaMemcpyHostToDevice, upward));
    }
    CUDA(cudaStreamSynchronize(upward));
    return duplex_rate(began);
}

static void gpu_duplex(void)
{
    begin(send_from_host);
    tensors = tensors_of(1, DUPLEX_BYTES);
    pinned = pinned_memory(2 * DUPLEX_BYTES);
    landing = device_memory(DUPLEX_BYTES);
    cudaStream_t second;
    CUDA(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
    struct bench_side sides[] = {{exchange_messages, bench_receiver(client, "mailbox/in", NULL)},
                                 {exchange_copies, stream},
                                 {exchange_copies, second}};
    double samples[3][BENCH_ROUNDS_MAX];
    bench_interleave(sides, 3, ROUNDS, samples);
    bench_report("gpu-duplex", "GB/s", samples[0], samples[1], ROUNDS, NULL);
    bench_report("gpu-duplex-limit", "GB/s", samples[0], samples[2], ROUNDS,
                 "against the same copies on two streams, which is all that the bus can do");
}

/* ---- gpu-overlap --------------------------------------------------------------------------- */

#define STEPS 20
#define STEP_SECONDS 0.01

static CUfunction step;
static unsigned iterations = 1000;

/* `use` is NULL to send nothing. The time includes the last message's way to its receiver. */
static double run_steps(void *use)
{
    if (use)
        CONFIGURE(.device_to_host = *(ferry_stream_use *)use);
    uint64_t count = tensors.bytes / sizeof(float);
    void *arguments[] = {&tensors.items->data, &count, &iterations};
    double began = bench_now();
    for (int i = 0; i < STEPS; i++) {
        REQUIRE(!cuda.cuLaunchKernel(step, 16384, 1, 1, 256, 1, 1, 0, stream, arguments, NULL));
        await_arrivals(AHEAD - 1);
        if (use)
            send_tensors();
    }
    CUDA(cudaStreamSynchronize(stream));
    await_arrivals(0);
    return (bench_now() - began) / STEPS * 1e3;
}

static void gpu_overlap(void)
{
    begin(NULL);
    arrivals->is_checked = false;
    tensors = tensors_of(1, 100000000);
    CUmodule module;
    REQUIRE(!cuda_load() && !cuda.cuModuleLoadData(&module, step_kernel) &&
            !cuda.cuModuleGetFunction(&step, module, "step"));
    for (int i = 0; i < 4; i++)
        iterations = (unsigned)(iterations * STEP_SECONDS * 1e3 / run_steps(NULL));

    struct bench_side sides[] = {{run_steps, &(ferry_stream_use){FERRY_STREAM_AUTO}},
                                 {run_steps, NULL},
                                 {run_steps, &(ferry_stream_use){FERRY_STREAM_MERGED}}};
    double samples[3][BENCH_ROUNDS_MAX];
    bench_interleave(sides, 3, 5, samples);
    bench_report("gpu-overlap", "ms", samples[0], samples[1], 5, NULL);
    bench_report("gpu-overlap-merged", "ms", samples[2], samples[1], 5,
                 "with the copy merged into the compute stream");
}

/* ---- gpu-remote ---------------------------------------------------------------------------- */

static ferry_receiver *far_receiver;

static double send_far(void *draft)
{
    static char mark;
    ferry_message *message;
    size_t count;
    set_mark(ferry_tensors(draft, &count), ++mark);
    double began = bench_now();
    MUST(ferry_send(sender, draft, NULL, FERRY_FOREVER));
    MUST(ferry_recv(far_receiver, FERRY_FOREVER, &message));
    double seconds = bench_now() - began;
    REQUIRE(ferry_tensors(message, &count)->device == ferry_tensors(draft, &count)->device);
    REQUIRE(mark_of(ferry_tensors(message, &count)) == mark);
    ferry_release(message, NULL);
    MUST(ferry_reclaim(draft, FERRY_FOREVER));
    return GIB / seconds / 1e9;
}

static void gpu_remote(void)
{
    struct bench_broker brokers[2];
    bench_cluster(brokers, 2, "[pool.host]\nsize = 2GiB\n[pool.gpu0]\ndevice = cuda:0\nsize = 2GiB",
                  NULL);
    gpu_begin(brokers[0]);
    far_receiver = bench_receiver(bench_connect(brokers[1], NULL), "mailbox/far", NULL);
    sender = bench_sender(client, "mailbox/far@b1", NULL);
    tensors = tensors_of(1, GIB);
    ferry_message *drafts[] = {draft_for(&tensors, GPU0), draft_for(&tensors, FERRY_HOST)};
    for (int i = 0; i < 2; i++) {
        MUST(ferry_fill(drafts[i], tensors.items, 1, stream));
        MUST(ferry_synchronize(drafts[i], FERRY_FOREVER));
    }
    bench_compare("gpu-remote", "GB/s", 9, (struct bench_side){send_far, drafts[0]},
                  (struct bench_side){send_far, drafts[1]}, NULL);
}

BENCH_MAIN({"gpu-copy", gpu_copy}, {"gpu-model", gpu_model}, {"gpu-duplex", gpu_duplex},
           {"gpu-overlap", gpu_overlap}, {"gpu-remote", gpu_remote})
