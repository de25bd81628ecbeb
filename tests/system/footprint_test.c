/* What a broker costs in memory, and that a mailbox's stream needs neither malloc nor the kernel.
 * Sanitizers have allocators and system calls of their own, so these tests skip under them. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/system/harness.h"

#define BURST 100
#define BURSTS 200
#define STREAMED_BYTES 200 /* all fit in one extent, whose records then stop growing */

static unsigned long allocations;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define skip_if_sanitized() skip()
#else
#define skip_if_sanitized() (void)0

/* NOLINTBEGIN: these replace glibc's functions, by way of its reserved names for them. */
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t bytes)
{
    allocations++;
    return __libc_malloc(bytes);
}

void *calloc(size_t count, size_t bytes)
{
    allocations++;
    return __libc_calloc(count, bytes);
}

void *realloc(void *memory, size_t bytes)
{
    allocations++;
    return __libc_realloc(memory, bytes);
}
/* NOLINTEND */
#endif

/* Everything resident but the pools: code, heap, lanes and the fabric's buffers. */
static uint64_t footprint(const struct broker *broker)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/smaps", broker->pid);
    FILE *file = fopen(line, "re");
    assert_non_null(file);
    uint64_t bytes = 0;
    for (bool is_pool = false; fgets(line, sizeof line, file);) {
        if (line[strspn(line, "0123456789abcdef")] == '-')
            is_pool = strstr(line, "memfd:ferry-pool");
        else if (!is_pool && strncmp(line, "Rss:", 4) == 0)
            bytes += strtoull(line + 4, NULL, 10) * KiB;
    }
    fclose(file);
    return bytes;
}

static void an_idle_broker_with_a_link_stays_under_40_mib(void **state)
{
    (void)state;
    skip_if_sanitized();
    struct broker *brokers = cluster_start(2, NULL);
    ferry_client *near = client_of(&brokers[0], "near"), *far = client_of(&brokers[1], "far");
    ferry_sender *sender = sender_of(near, "queue/link@b1", NULL);
    ferry_receiver *receiver = receiver_of(far, "queue/link", NULL);
    for (size_t bytes = KiB; bytes <= 16 * MiB; bytes *= 4) {
        send_pattern(near, sender, bytes, bytes);
        assert_int_equal(consume_pattern(receiver), bytes);
    }
    ferry_disconnect(near);
    ferry_disconnect(far);
    for (int i = 0; i < 2; i++) {
        print_message("broker %d: %.1f MiB\n", i, (double)footprint(&brokers[i]) / MiB);
        assert_in_range(footprint(&brokers[i]), MiB, 40 * MiB);
    }
}

static void a_client_adds_under_1_mib(void **state)
{
    (void)state;
    skip_if_sanitized();
    struct broker *broker = broker_start(NULL);
    ferry_client *clients[30];
    uint64_t before = footprint(broker);
    for (size_t i = 0; i < COUNT_OF(clients); i++) {
        char channel[32];
        snprintf(channel, sizeof channel, "queue/%zu", i);
        clients[i] = client_of(broker, "client");
        send_pattern(clients[i], sender_of(clients[i], channel, NULL), 4 * KiB, i);
        assert_int_equal(consume_pattern(receiver_of(clients[i], channel, NULL)), i);
    }
    uint64_t each = (footprint(broker) - before) / COUNT_OF(clients);
    print_message("%.0f KiB for each client\n", (double)each / KiB);
    assert_in_range(each, 1, MiB);
    for (size_t i = 0; i < COUNT_OF(clients); i++)
        ferry_disconnect(clients[i]);
}

/* What one end of the stream did in its steady state. It lies in shared memory. */
struct end {
    const char *socket, *inbox, *outbox;
    bool is_first;
    volatile bool is_done;
    volatile long system_call, allocations;
};

static struct end *this_end;

static void on_system_call(int signal, siginfo_t *call, void *context)
{
    (void)signal, (void)context;
    this_end->system_call = call->si_syscall;
    this_end->is_done = true;
    _exit(0);
}

/* The clock is let through: some machines cannot read it without the kernel. */
static void forbid_system_calls(void)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    struct sock_fprog filter = {COUNT_OF(steps), steps};
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_system_call, .sa_flags = SA_SIGINFO},
              NULL);
    assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    assert_int_equal(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

static void send_burst(ferry_client *client, ferry_sender *sender)
{
    for (uint64_t i = 0; i < BURST; i++)
        send_pattern(client, sender, STREAMED_BYTES, i);
}

/* However the two are scheduled later, no more will be in flight than now. */
static void reach_high_water(ferry_client *client, ferry_sender *sender, ferry_receiver *receiver)
{
    ferry_message *drafts[2 * BURST], *received[2 * BURST];
    for (size_t i = 0; i < COUNT_OF(drafts); i++) {
        drafts[i] = pattern_draft(client, STREAMED_BYTES, i);
        assert_ok(ferry_send(sender, drafts[i], NULL, SOON));
    }
    for (size_t i = 0; i < COUNT_OF(drafts); i++)
        received[i] = receive(receiver);
    for (size_t i = 0; i < COUNT_OF(drafts); i++) {
        ferry_release(received[i], NULL);
        ferry_release(drafts[i], NULL);
    }
    /* Released messages serve again in either role, and only a draft has pieces. */
    for (size_t i = 0; i < COUNT_OF(drafts); i++) {
        drafts[i] = pattern_draft(client, 0, i);
        received[i] = pattern_draft(client, 0, i);
    }
    for (size_t i = 0; i < COUNT_OF(drafts); i++) {
        ferry_release(received[i], NULL);
        ferry_release(drafts[i], NULL);
    }
}

static void stream(void *context)
{
    struct end *end = this_end = context;
    ferry_options options = {.size = sizeof options, .socket = end->socket, .spin_ns = 60000000000};
    ferry_client *client;
    assert_ok(ferry_connect(&options, SOON, &client));
    ferry_receiver *receiver = receiver_of(client, end->inbox, NULL);
    ferry_sender *sender = sender_of(client, end->outbox, NULL);
    reach_high_water(client, sender, receiver);
    for (int burst = 0; burst < BURSTS; burst++) {
        if (burst == BURSTS / 4) {
            forbid_system_calls();
            allocations = 0;
        }
        if (end->is_first)
            send_burst(client, sender);
        for (uint64_t i = 0; i < BURST; i++)
            assert_int_equal(consume_pattern(receiver), i);
        if (!end->is_first)
            send_burst(client, sender);
    }
    end->allocations = (long)allocations;
    end->is_done = true;
    for (;;)
        continue; /* its leaving would disturb the other end */
}

static void a_spinning_stream_calls_neither_malloc_nor_the_kernel(void **state)
{
    (void)state;
    skip_if_sanitized();
    const char *socket = broker_start(NULL)->socket;
    struct end *ends =
        mmap(NULL, 2 * sizeof *ends, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ends[0] = (struct end){socket, "mailbox/a", "mailbox/b", true, false, -1, 0};
    ends[1] = (struct end){socket, "mailbox/b", "mailbox/a", false, false, -1, 0};
    pid_t children[] = {child_start(stream, &ends[0]), child_start(stream, &ends[1])};
    wait_until((ends[0].is_done && ends[1].is_done) || ends[0].system_call != -1 ||
               ends[1].system_call != -1);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ends[i].system_call, -1);
        assert_int_equal(ends[i].allocations, 0);
    }
    child_kill(children[0]);
    child_kill(children[1]);
    munmap(ends, 2 * sizeof *ends);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SYSTEM_TEST(an_idle_broker_with_a_link_stays_under_40_mib),
        SYSTEM_TEST(a_client_adds_under_1_mib),
        SYSTEM_TEST(a_spinning_stream_calls_neither_malloc_nor_the_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
