/* tests/chaos/cargo.c: makes and checks the workload's messages, and watches its deadlines. */
#include "tests/chaos/cargo.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TENSORS_MAX 3
#define PADDING_WORDS 6200 /* which make a skeleton too long to travel with its descriptor */

bool session_open(struct session *session, struct worker *worker, double patience)
{
    *session = (struct session){.worker = worker, .ledger = worker->ledger};
    ferry_options options = {.size = sizeof options,
                             .socket = worker->ledger->sockets[worker->broker],
                             .name = role_name(worker->role),
                             .spin_ns = worker->ledger->spin_ns};
    return ferry_connect(&options, ferry_deadline(patience), &session->client) == 0;
}

void call_begins(struct session *session)
{
    session->pauses = session->worker->pauses;
    int64_t now = ferry_deadline(0), timeout = (int64_t)pick(session, session->ledger->timeout_ns);
    session->deadline = pick(session, 10) ? now + timeout : FERRY_NOW;
    session->latest_return =
        session->deadline > now + FERRY_GRACE_NS ? session->deadline : now + FERRY_GRACE_NS;
    host_call_begins();
}

static bool has_had_mishap(const struct ledger *ledger)
{
    for (unsigned one = 0; one < ledger->broker_count; one++)
        for (unsigned other = 0; other < one; other++)
            if (ledger->mishaps[one][other])
                return true;
    return ledger->has_refused_a_dial;
}

int call_ended(struct session *session, const char *call, int status)
{
    struct ledger *ledger = session->ledger;
    host_call_ended(call, status);
    int64_t lateness = ferry_deadline(0) - session->latest_return;
    ledger->calls++;
    if (session->pauses == session->worker->pauses && session->pauses % 2 == 0) {
        if (lateness > ledger->lateness_ns)
            violation("%s returned %.3f s late", call, (double)lateness / 1e9);
        if (lateness > ledger->worst_lateness_ns)
            ledger->worst_lateness_ns = lateness;
    }
    switch (status < 0 ? -status : 0) {
    case ECONNRESET:
        session->is_lost = true;
        if (!ledger->mishaps[session->worker->broker][session->worker->broker])
            break;
        return status;
    case ENOLINK:
        if (!has_had_mishap(ledger))
            break;
        return status;
    case ENODATA:
    case EIDRM:
    case EMSGSIZE:
        session->farewell = -status;
        if (status == -EIDRM && !has_habit(session, HABIT_PURGES))
            break;
        return status;
    case ENOENT:
        if (session->worker->role != ROLE_JANITOR)
            break;
        return status;
    case ENOMEM:
        session->farewell = ENOMEM;
        if (!ledger->may_lack_memory)
            break;
        return status;
    case EIO:
        if (!ledger->stream)
            break;
        return status;
    case 0:
    case ETIMEDOUT:
    case EPIPE:
    case EHOSTDOWN:
    case ENOMSG:
    case EBUSY:
    case ESTALE:
        return status;
    default:
        break;
    }
    violation("%s failed with %s: %s", call, strerrorname_np(-status), ferry_last_error());
}

static uint64_t word_of(uint64_t seed, size_t index)
{
    return seed + index * UINT64_C(0x9e3779b97f4a7c15);
}

static void fill_words(uint64_t *words, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        words[i] = word_of(seed, i);
}

static void check_words(const uint64_t *words, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        if (words[i] != word_of(seed, i))
            violation("word %zu of %zu is %016" PRIx64 ", not %016" PRIx64, i, count, words[i],
                      word_of(seed, i));
}

static void fill_draft(ferry_message *draft, uint64_t seed)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(draft, &count);
    for (size_t i = 0; i < count; i++)
        fill_words(tensors[i].data, tensors[i].bytes / 8, seed + i);
}

ferry_message *cargo_draft(struct session *session, uint64_t stream, uint64_t number)
{
    struct label label = {stream, number, pick(session, UINT64_MAX)};
    ferry_tensor tensors[TENSORS_MAX];
    int64_t shapes[TENSORS_MAX];
    char names[TENSORS_MAX][48];
    size_t count = 1 + pick(session, TENSORS_MAX);
    uint64_t bytes_max = pick(session, 3) ? 512 : session->ledger->tensor_bytes_max;
    for (size_t i = 0; i < count; i++) {
        snprintf(names[i], sizeof names[i], "%zu of %" PRIx64, i, label.seed);
        shapes[i] = (int64_t)pick(session, bytes_max / 8);
        tensors[i] =
            (ferry_tensor){.name = names[i], .dtype = FERRY_UINT64, .ndim = 1, .shape = &shapes[i]};
    }
    void *lent = NULL;
    if (pick(session, 6) == 0 &&
        timed(session, ferry_alloc(session->client, (size_t)shapes[0] * 8 + 8, tensors[0].device,
                                   session->deadline, &lent)) == 0) {
        tensors[0].data = lent;
        tensors[0].flags = FERRY_TENSOR_LEND;
    }

    size_t padding =
        has_habit(session, HABIT_LONG_METADATA) && !pick(session, 8) ? PADDING_WORDS : 0;
    struct label *metadata = malloc(sizeof label + padding * 8);
    *metadata = label;
    fill_words((uint64_t *)(metadata + 1), padding, label.seed);
    ferry_layout layout = {sizeof layout, tensors, count, metadata, sizeof label + padding * 8};
    ferry_message *draft = NULL;
    if (timed(session, ferry_draft(session->client, &layout, session->deadline, &draft)) == 0)
        fill_draft(draft, label.seed);
    else
        draft = NULL;
    free(metadata);
    if (lent)
        timed(session, ferry_free(session->client, lent, NULL));
    return draft;
}

void cargo_overwrite(struct session *session, ferry_message *draft)
{
    fill_draft(draft, pick(session, UINT64_MAX));
}

struct label cargo_label(const ferry_message *message, uint32_t part)
{
    struct label label;
    size_t bytes;
    const void *metadata = ferry_metadata(message, part, &bytes);
    if (bytes != sizeof label && bytes != sizeof label + PADDING_WORDS * sizeof(uint64_t))
        violation("a label of %zu bytes", bytes);
    memcpy(&label, metadata, sizeof label);
    check_words((const uint64_t *)metadata + sizeof label / 8, (bytes - sizeof label) / 8,
                label.seed);
    return label;
}

/* Check a tensor that is on another host. */
static bool check_by_reading(struct session *session, ferry_message *message,
                             const ferry_tensor *tensor, uint64_t seed)
{
    uint64_t *words = malloc(tensor->bytes + 1);
    ferry_read_request request = {.into = {.name = tensor->name,
                                           .data = words,
                                           .dtype = FERRY_UINT64,
                                           .ndim = 1,
                                           .shape = tensor->shape}};
    int status = timed(session, ferry_read(message, &request, 1, NULL, session->deadline));
    if (status == 0)
        check_words(words, tensor->bytes / 8, seed);
    free(words);
    return status == 0;
}

bool cargo_check(struct session *session, ferry_message *message)
{
    size_t count, first = 0;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    uint32_t part = 0;
    for (size_t i = 0; i < count; i++) {
        const ferry_tensor *tensor = &tensors[i];
        if (i > 0 && tensor->name[0] == '0') {
            first = i;
            part++;
        }
        uint64_t seed = cargo_label(message, part).seed + (i - first);
        if (tensor->data || !(info.flags & FERRY_IS_PARTIAL))
            check_words(tensor->data, tensor->bytes / 8, seed);
        else if (!check_by_reading(session, message, tensor, seed))
            return false;
        session->ledger->bytes_checked += tensor->bytes;
    }
    if (count == 0 || part + 1 != info.parts)
        violation("a message of %u parts has %zu tensors in %u", info.parts, count, part + 1);
    return true;
}

ferry_message *cargo_take(struct session *session, ferry_receiver *receiver)
{
    ferry_wait_item item = {.handle = receiver, .kind = FERRY_WAIT_RECV};
    if (pick(session, 4) == 0)
        timed(session, ferry_wait(&item, 1, session->deadline));
    ferry_message *message;
    if (timed(session, ferry_recv(receiver, session->deadline, &message)) < 0) {
        cargo_release_held(session);
        return NULL;
    }
    if (cargo_check(session, message))
        return message;
    session->has_dropped = true;
    ferry_release(message, NULL);
    return NULL;
}

bool cargo_is_gapless(const struct session *session)
{
    const struct ledger *ledger = session->ledger;
    /* A send that waits for a stream is void if the stream fails or the sender dies. */
    return !session->has_dropped && !has_habit(session, HABIT_PURGES) && !ledger->stream &&
           !ledger->may_lack_memory && !has_had_mishap(ledger);
}

int cargo_do_job(struct session *session, ferry_message *message)
{
    uint64_t number = cargo_label(message, 0).number;
    if (number >= session->ledger->job_count)
        violation("there is no job %" PRIu64, number);
    session->ledger->jobs[number].is_done = true;
    return timed(session, ferry_settle(message, FERRY_ACKNOWLEDGE));
}

static void release_held(struct session *session, size_t index)
{
    if (!session->held[index])
        return;
    cargo_check(session, session->held[index]);
    ferry_release(session->held[index], NULL);
    session->held[index] = NULL;
}

void cargo_finish(struct session *session, ferry_message *message)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(message, &info);
    size_t index = pick(session, sizeof session->held / sizeof session->held[0]);
    if (pick(session, 2))
        release_held(session, index);
    if (session->held[index] || (info.flags & FERRY_IS_PARTIAL) || pick(session, 2))
        ferry_release(message, some_stream(session));
    else
        session->held[index] = message;
}

void cargo_release_held(struct session *session)
{
    for (size_t i = 0; i < sizeof session->held / sizeof session->held[0]; i++)
        release_held(session, i);
}
