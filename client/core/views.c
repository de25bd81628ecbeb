/* client/core/views.c: repoints a received message's tensors at memory of its own. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/core/message.h"

enum selection { THOSE_ELSEWHERE, THOSE_SHARED_THERE };

static bool is_shared(const ferry_message *message, size_t index)
{
    return message->addresses[index] != ADDRESS_PRIVATE && message->tensors[index].data;
}

static bool is_selected(const ferry_message *message, size_t index, enum selection selection,
                        ferry_device device)
{
    bool is_there = message->tensors[index].device == device;
    return selection == THOSE_ELSEWHERE ? !is_there : is_there && is_shared(message, index);
}

/* Copy the selected tensors into one new piece of the pool on `device`. */
static int move(ferry_message *message, enum selection selection, ferry_device device, void *stream,
                int64_t deadline)
{
    ferry_client *client = message->client;
    uint64_t bytes = 0;
    size_t count = 0;
    for (size_t i = 0; i < message->tensor_count; i++) {
        if (is_selected(message, i, selection, device)) {
            bytes += align_up(message->tensors[i].bytes, FERRY_ALIGNMENT);
            count++;
        }
    }
    if (!count)
        return 0;
    if (!message_reserve(message, copies, count) ||
        !message_reserve(message, pieces, message->piece_count + 1))
        return fail_out_of_memory();
    struct piece *piece;
    int pool = client_pool_on(client, device);
    int code = pool < 0 ? pool : heap_alloc(client, (unsigned)pool, bytes, deadline, &piece);
    if (code)
        return code;
    message->pieces[message->piece_count++] = piece;

    char *at = piece->memory;
    count = 0;
    for (size_t i = 0; i < message->tensor_count; i++) {
        const ferry_tensor *tensor = &message->tensors[i];
        if (!is_selected(message, i, selection, device) || !tensor->bytes)
            continue;
        message->copies[count++] = (struct copy){
            .from = {tensor->data, NULL, tensor->dtype, tensor->device, SIDE_IN_MESSAGE},
            .to = {at, NULL, tensor->dtype, device, SIDE_IN_MESSAGE | SIDE_PADDED},
            .shape = tensor->shape,
            .ndim = tensor->ndim};
        at += align_up(tensor->bytes, FERRY_ALIGNMENT);
    }
    if (count && (code = copy_all(client, message->copies, count, stream, &message->work)))
        return code;

    at = piece->memory;
    for (size_t i = 0; i < message->tensor_count; i++) {
        ferry_tensor *tensor = &message->tensors[i];
        if (!is_selected(message, i, selection, device))
            continue;
        tensor->data = at;
        tensor->device = device;
        message->addresses[i] = ADDRESS_PRIVATE;
        at += align_up(tensor->bytes, FERRY_ALIGNMENT);
    }
    message->gpus |= gpu_bit(device);
    return 0;
}

static int check_received(const ferry_message *message)
{
    if (message->client->is_forked)
        return client_fail(message->client);
    return message->is_draft ? fail(-EINVAL, "this is a draft, whose layout has placed its tensors")
                             : 0;
}

int ferry_land(ferry_message *message, ferry_device device, void *stream, int64_t deadline)
{
    int code = check_received(message);
    if (!code && message->flags & FERRY_IS_PARTIAL)
        code = fail(-EINVAL, "this lazy message's tensors are on another host: use ferry_read()");
    return code ? code : move(message, THOSE_ELSEWHERE, device, stream, deadline);
}

/* One mapping spans them all, and costs memory only for the pages that are written. */
static int map_privately(ferry_message *message, void *stream, int64_t deadline)
{
    ferry_client *client = message->client;
    uint64_t page_bytes = (uint64_t)getpagesize(), start = UINT64_MAX, end = 0;
    /* Writing to a private view of hugetlb memory needs a spare huge page, or ends in SIGBUS. */
    if (client->pools[POOL_HOST].page_bytes > page_bytes)
        return move(message, THOSE_SHARED_THERE, FERRY_HOST, stream, deadline);
    for (size_t i = 0; i < message->tensor_count; i++) {
        uint64_t address = message->addresses[i], bytes = message->tensors[i].bytes;
        if (is_selected(message, i, THOSE_SHARED_THERE, FERRY_HOST) && bytes) {
            start = address < start ? address : start;
            end = address + bytes > end ? address + bytes : end;
        }
    }
    if (!end)
        return 0;
    start = start / page_bytes * page_bytes;
    char *view = mmap(NULL, end - start, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                      client->host_fd, (off_t)start);
    if (view == MAP_FAILED)
        return fail(-ENOMEM, "cannot map a private view of the message: %s", strerror(errno));
    message->private_mapping = view;
    message->private_bytes = end - start;
    for (size_t i = 0; i < message->tensor_count; i++) {
        if (is_selected(message, i, THOSE_SHARED_THERE, FERRY_HOST) && message->tensors[i].bytes) {
            message->tensors[i].data = view + (message->addresses[i] - start);
            message->addresses[i] = ADDRESS_PRIVATE;
        }
    }
    return 0;
}

int ferry_make_writable(ferry_message *message, uint32_t which, void *stream, int64_t deadline)
{
    int code = check_received(message);
    if (code || message->flags & FERRY_IS_WRITABLE)
        return code;
    if (which & FERRY_WRITABLE_HOST)
        code = map_privately(message, stream, deadline);
    for (size_t i = 0; which & FERRY_WRITABLE_GPU && !code && i < message->tensor_count; i++)
        if (message->tensors[i].device != FERRY_HOST && is_shared(message, i))
            code = move(message, THOSE_SHARED_THERE, message->tensors[i].device, stream, deadline);
    return code;
}
