/* client/python/native/allocator.c: the two functions that torch's caching allocator calls for the
 * segments of a MemPool. torch holds its own lock around them, so they never take the GIL. */
#include "client/python/native/native.h"

#define EXPORTED __attribute__((visibility("default")))

/* Long enough for a pool to commit memory, short enough for torch to report that it is full. */
#define ALLOCATION_SECONDS 2.0

struct segment {
    struct list all;
    char *memory;
    size_t bytes;
    ferry_client *client;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list segments = {&segments, &segments};

/* torch routes allocations to a MemPool thread by thread, and passes no context. */
static _Thread_local struct connection *serving;

PyObject *connection_serve_torch(Connection *self, PyObject *args)
{
    int starts;
    struct connection *connection = NULL;
    if (!PyArg_ParseTuple(args, "p", &starts))
        return NULL;
    if (starts && serving)
        return raise_error(-EINVAL, "this thread already allocates in a pool; leave that first");
    if (starts && !(connection = connection_enter(self)))
        return NULL;
    if (connection)
        connection->has_allocated = true;
    if (serving)
        connection_leave(serving);
    serving = connection;
    Py_RETURN_NONE;
}

/* Locked. */
static struct segment *segment_around(const void *memory)
{
    list_each (node, &segments) {
        struct segment *segment = owner_of(node, struct segment, all);
        if ((uintptr_t)memory - (uintptr_t)segment->memory < segment->bytes)
            return segment;
    }
    return NULL;
}

bool allocator_serves(const void *memory)
{
    pthread_mutex_lock(&lock);
    bool is_found = segment_around(memory);
    pthread_mutex_unlock(&lock);
    return is_found;
}

EXPORTED void *tensorferry_torch_alloc(size_t bytes, int device, void *Py_UNUSED(stream))
{
    struct segment *segment = serving ? calloc(1, sizeof *segment) : NULL;
    if (!segment)
        return NULL;
    int64_t deadline = ferry_deadline(ALLOCATION_SECONDS);
    void *memory;
    int rc;
    do
        rc = ferry_alloc(serving->client, bytes, FERRY_CUDA(device), deadline, &memory);
    while (rc == -EINTR);
    if (rc < 0) {
        free(segment);
        return NULL;
    }
    *segment = (struct segment){.memory = memory, .bytes = bytes, .client = serving->client};
    pthread_mutex_lock(&lock);
    list_append(&segments, &segment->all);
    pthread_mutex_unlock(&lock);
    return memory;
}

EXPORTED void tensorferry_torch_free(void *memory, size_t Py_UNUSED(bytes), int Py_UNUSED(device),
                                     void *stream)
{
    pthread_mutex_lock(&lock);
    struct segment *segment = segment_around(memory);
    if (segment)
        list_remove(&segment->all);
    pthread_mutex_unlock(&lock);
    if (!segment)
        return;
    ferry_free(segment->client, memory, stream);
    free(segment);
}
