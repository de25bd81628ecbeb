/* client/gpu/groups.c: stream groups, and the scratch memory that lets their copies run ahead.
 *
 * A group holds nothing of its caller's stream but the number, so the stream may be destroyed at
 * any time. Past GROUPS_MAX, a new stream takes over the least recently used group that has no
 * options. Idle scratch goes to whichever group asks, but a group only ever waits for scratch of
 * its own. */
#include <stdlib.h>

#include "client/gpu/state.h"
#include "client/gpu/table.h"

#define GROUPS_MAX 64
#define SCRATCH_DEFAULT_BYTES (UINT64_C(256) << 20)
#define SCRATCH_COUNT_MAX 64 /* of one kind, in use by one group */

struct group {
    struct list listed;
    unsigned long long id;
    bool is_configured;
    ferry_stream_options options;
    CUstream streams[GROUP_STREAMS];
};

static const uint64_t kind_bytes[SCRATCH_KINDS] = {TABLE_BYTES_MAX, SCRATCH_MEDIUM_BYTES,
                                                   SCRATCH_BYTES_MAX};

/* Locked. */
static int find(struct device *device, unsigned long long id, struct group **found)
{
    struct group *group = NULL, *oldest = NULL;
    unsigned count = 0;
    for (struct list *node = device->groups.previous; node != &device->groups && !group;
         node = node->previous, count++) {
        struct group *other = owner_of(node, struct group, listed);
        if (other->id == id)
            group = other;
        else if (!other->is_configured)
            oldest = other;
    }
    if (!group && count == GROUPS_MAX && !(group = oldest))
        return fail(-ENOSPC,
                    "%d streams have options on cuda:%d, which is the limit; configure those that "
                    "are no longer used with NULL",
                    GROUPS_MAX, device->ordinal);
    if (!group && !(group = calloc(1, sizeof *group)))
        return fail_out_of_memory();
    group->id = id;
    list_remove(&group->listed);
    list_append(&device->groups, &group->listed);
    *found = group;
    return 0;
}

int group_find(struct device *device, unsigned long long id, struct group **group,
               ferry_stream_options *options)
{
    pthread_mutex_lock(&device->gpu->lock);
    int status = find(device, id, group);
    *options = status ? (ferry_stream_options){0} : (*group)->options;
    pthread_mutex_unlock(&device->gpu->lock);
    if (!options->scratch_bytes)
        options->scratch_bytes = SCRATCH_DEFAULT_BYTES;
    if (!options->argument_bytes)
        options->argument_bytes = TABLE_LARGE_BYTES;
    return status;
}

CUresult group_stream(struct device *device, struct group *group, enum group_stream which,
                      CUstream *stream)
{
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&device->gpu->lock);
    /* The caller's stream waits for these, so they go first. */
    if (!group->streams[which])
        result = cuda.cuStreamCreateWithPriority(&group->streams[which], CU_STREAM_NON_BLOCKING,
                                                 which == STREAM_WITHIN ? HIGHEST_PRIORITY : 0);
    *stream = group->streams[which];
    pthread_mutex_unlock(&device->gpu->lock);
    return result;
}

static int options_check(const ferry_stream_options *options)
{
    if ((unsigned)options->host_to_device > FERRY_STREAM_MERGED ||
        (unsigned)options->device_to_host > FERRY_STREAM_MERGED ||
        (unsigned)options->device_to_device > FERRY_STREAM_MERGED)
        return fail(-EINVAL, "each kind of copy takes FERRY_STREAM_AUTO, _OWN or _MERGED");
    if (options->argument_bytes > TABLE_LARGE_BYTES)
        return fail(-EINVAL, "argument_bytes is %u, but a kernel's arguments hold at most %d",
                    options->argument_bytes, TABLE_LARGE_BYTES);
    return 0;
}

/* With the device current. */
static int configure(struct device *device, CUstream stream, const ferry_stream_options *options,
                     bool is_configured)
{
    unsigned long long id;
    struct device *home;
    struct group *group;
    int status = stream ? device_of_stream(device->gpu, stream, &home) : 0;
    if (status || (status = stream_identify(stream, &id)) || (status = device_load_kernels(device)))
        return status;
    pthread_mutex_lock(&device->gpu->lock);
    if (!(status = find(device, id, &group))) {
        group->options = *options;
        group->is_configured = is_configured;
    }
    pthread_mutex_unlock(&device->gpu->lock);
    return status;
}

int ferry_stream_configure(ferry_client *client, ferry_device device, void *stream,
                           const ferry_stream_options *options)
{
    if (!client || device <= FERRY_HOST)
        return fail(-EINVAL, "ferry_stream_configure() needs a client and a FERRY_CUDA() device");
    ferry_stream_options current;
    struct gpu *gpu;
    struct device *opened;
    int status = options_copy_in(&current, sizeof current, options);
    if (status || (status = options_check(&current)) || (status = gpu_of(client, &gpu)) ||
        (status = device_open(gpu, device - 1, &opened)))
        return status;
    CUstreamCaptureMode entered = device_enter(opened);
    status = configure(opened, stream, &current, options != NULL);
    device_leave(entered);
    return status;
}

static CUresult scratch_create(uint64_t bytes, struct scratch **made)
{
    struct scratch *scratch = calloc(1, sizeof *scratch);
    if (!scratch)
        return CUDA_ERROR_OUT_OF_MEMORY;
    scratch->bytes = bytes;
    CUresult result = cuda.cuEventCreate(&scratch->last_use, CU_EVENT_DISABLE_TIMING);
    if (!result && (result = cuda.cuMemAlloc(&scratch->address, bytes)))
        cuda.cuEventDestroy(scratch->last_use);
    if (result)
        free(scratch);
    else
        *made = scratch;
    return result;
}

/* Locked. Take idle scratch, or else the group's oldest if it has `allowed` already. */
static struct scratch *scratch_reuse(struct list *shelf, struct group *group, uint64_t allowed)
{
    struct scratch *found = NULL, *oldest = NULL;
    uint64_t owned = 0;
    for (struct list *node = shelf->next; node != shelf && !found; node = node->next) {
        struct scratch *scratch = owner_of(node, struct scratch, listed);
        bool is_ours = scratch->user == group;
        /* If the group's oldest is busy, its later ones are not worth asking about. */
        if (!(is_ours && oldest) && cuda.cuEventQuery(scratch->last_use) == CUDA_SUCCESS)
            found = scratch;
        else if (is_ours && !owned++)
            oldest = scratch;
    }
    if (!found && owned >= allowed)
        found = oldest;
    if (found)
        list_remove(&found->listed);
    return found;
}

CUresult scratch_take(struct device *device, struct group *group, uint64_t limit, uint64_t bytes,
                      CUstream stream, struct scratch **scratch)
{
    int kind = 0;
    while (kind < SCRATCH_KINDS - 1 && kind_bytes[kind] < bytes)
        kind++;
    uint64_t allowed = limit / kind_bytes[kind];

    pthread_mutex_lock(&device->gpu->lock);
    *scratch = scratch_reuse(&device->scratch[kind], group, smaller(allowed, SCRATCH_COUNT_MAX));
    pthread_mutex_unlock(&device->gpu->lock);

    CUresult result = *scratch ? CUDA_SUCCESS : scratch_create(kind_bytes[kind], scratch);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        pthread_mutex_lock(&device->gpu->lock);
        *scratch = scratch_reuse(&device->scratch[kind], group, 0);
        pthread_mutex_unlock(&device->gpu->lock);
    }
    if (!*scratch)
        return result;
    (*scratch)->user = group;
    return cuda.cuStreamWaitEvent(stream, (*scratch)->last_use, 0);
}

void scratch_put(struct device *device, struct scratch *scratch, CUstream stream)
{
    int kind = 0;
    while (kind_bytes[kind] != scratch->bytes)
        kind++;
    /* This fails only in a context that is lost, where nothing runs any more. */
    cuda.cuEventRecord(scratch->last_use, stream);
    pthread_mutex_lock(&device->gpu->lock);
    list_append(&device->scratch[kind], &scratch->listed);
    pthread_mutex_unlock(&device->gpu->lock);
}

void groups_destroy(struct device *device)
{
    for (int kind = 0; kind < SCRATCH_KINDS; kind++) {
        for (struct list *node; (node = list_pop(&device->scratch[kind]));) {
            struct scratch *scratch = owner_of(node, struct scratch, listed);
            cuda.cuEventDestroy(scratch->last_use);
            cuda.cuMemFree(scratch->address);
            free(scratch);
        }
    }
    for (struct list *node; (node = list_pop(&device->groups));) {
        struct group *group = owner_of(node, struct group, listed);
        for (int i = 0; i < GROUP_STREAMS; i++)
            if (group->streams[i])
                cuda.cuStreamDestroy(group->streams[i]);
        free(group);
    }
}
