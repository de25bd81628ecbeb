/* client/core/read.h: the two halves of ferry_read(). The plan checks every request and writes
 * nothing; it leaves copies of what is on this host, and cuts of what must be fetched. */
#pragma once
#include "client/core/copy.h"
#include "client/core/message.h"

/* A box of one tensor on another host. `copy.from.data` is NULL, and `source` stands in for it. */
struct remote_cut {
    size_t tensor;
    pool_address source;
    struct copy copy;
};

struct read_plan {
    struct copy *copies;
    struct remote_cut *cuts; /* in the order of their tensors, and so of their parts */
    size_t copy_count, copy_capacity, cut_count, cut_capacity;
    struct number_page *numbers; /* the shapes and strides that they point at */
};

/** Fill a zeroed plan, which must be destroyed whatever the result. No byte is planned twice. */
int read_plan_make(struct read_plan *plan, ferry_message *message,
                   const ferry_read_request *requests, size_t count);
void read_plan_destroy(struct read_plan *plan);

/** Bring the cuts across the network and into their destinations. */
int read_fetch(ferry_message *message, const struct remote_cut *cuts, size_t count, void *stream,
               int64_t deadline);
