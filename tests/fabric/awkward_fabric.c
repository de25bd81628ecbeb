/* tests/fabric/awkward_fabric.c: libfabric, with EFA's differences forced on TCP.
 *
 * Name it as fabric.library. It passes everything on to the real library, and aborts when its
 * caller breaks a rule that it has announced. AWKWARD_FABRIC holds any of these words:
 *
 *   no-wait      completion queues have no descriptor
 *   reorder      some reads land long after later ones, and completions come back to front
 *   small        the largest message is 8 KiB, and a read has one piece
 *   short        four operations in each direction, and sometimes fewer
 *   descriptors  registered local buffers, virtual addresses and committed pages are required
 *   stale        each send follows its own beginning under another token, as of an earlier link */
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_MESSAGE 8192
#define QUEUE_DEPTH 4
#define OVERTAKERS 9 /* reads that finish before one that is held back */
#define REGISTRATIONS_MAX 1024

#define require(condition)                                                                         \
    ((condition) ? (void)0 : (fputs("awkward fabric: violated: " #condition "\n", stderr), abort()))

/* Replace an object's table by a copy. All objects of a kind share one, so the first sets it up. */
#define intercept(table, real, copy, ...)                                                          \
    do {                                                                                           \
        if (!(real)) {                                                                             \
            (real) = (table);                                                                      \
            (copy) = *(table);                                                                     \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        (table) = &(copy);                                                                         \
    } while (0)

/* The context of a completion queue, and of the endpoint that is opened next. */
struct queue {
    unsigned sending, receiving, reads, overtaken;
    struct fid_ep *holder; /* if a read is held back */
    struct fi_msg_rma read;
    struct iovec into[4];
    struct fi_rma_iov from[4];
    void *descriptors[4];
};

static struct queue *newest_queue;
static struct {
    void *descriptor;
    struct iovec memory;
} registrations[REGISTRATIONS_MAX];
static pthread_mutex_t registrations_lock = PTHREAD_MUTEX_INITIALIZER;

static struct fi_ops_fabric *real_fabric, fabric_calls;
static struct fi_ops_domain *real_domain, domain_calls;
static struct fi_ops_mr *real_mr, mr_calls;
static struct fi_ops_cq *real_cq, cq_calls;
static struct fi_ops *real_cq_object, cq_object_calls;
static struct fi_ops_msg *real_msg, msg_calls;
static struct fi_ops_rma *real_rma, rma_calls;

static bool is_forced(const char *word)
{
    const char *words = getenv("AWKWARD_FABRIC");
    return words && strstr(words, word);
}

static size_t find_registration(void *descriptor)
{
    size_t i = 0;
    while (registrations[i].descriptor && registrations[i].descriptor != descriptor)
        require(++i < REGISTRATIONS_MAX);
    return i;
}

static void check_buffer(const void *buffer, size_t bytes, void *descriptor)
{
    require(!is_forced("small") || bytes <= LARGEST_MESSAGE);
    if (!is_forced("descriptors"))
        return;
    pthread_mutex_lock(&registrations_lock);
    struct iovec memory = registrations[find_registration(descriptor)].memory;
    pthread_mutex_unlock(&registrations_lock);
    require((const char *)buffer >= (char *)memory.iov_base &&
            (const char *)buffer + bytes <= (char *)memory.iov_base + memory.iov_len);
}

static int register_memory(struct fid *domain, const struct fi_mr_attr *attributes, uint64_t flags,
                           struct fid_mr **mr)
{
    require(!(attributes->access & FI_REMOTE_WRITE));
    require(attributes->requested_key > UINT32_MAX); /* fails by chance once in 4 billion */
    int rc = real_mr->regattr(domain, attributes, flags, mr);
    if (rc == 0) {
        pthread_mutex_lock(&registrations_lock);
        size_t i = find_registration(fi_mr_desc(*mr));
        registrations[i].descriptor = fi_mr_desc(*mr);
        registrations[i].memory = attributes->mr_iov[0];
        pthread_mutex_unlock(&registrations_lock);
    }
    return rc;
}

/* EFA also refuses below the depth that it reports, while it waits for a peer or for credit. */
static bool is_full(const struct queue *queue)
{
    return is_forced("short") && queue->sending >= QUEUE_DEPTH - 1;
}

static ssize_t send_message(struct fid_ep *ep, const void *buffer, size_t bytes, void *descriptor,
                            fi_addr_t peer, void *context)
{
    struct queue *queue = ep->fid.context;
    check_buffer(buffer, bytes, descriptor);
    if (is_forced("stale") && bytes >= 64) {
        uint64_t beginning[8];
        memcpy(beginning, buffer, sizeof beginning);
        beginning[0]++;
        real_msg->inject(ep, beginning, sizeof beginning, peer);
    }
    ssize_t rc =
        is_full(queue) ? -FI_EAGAIN : real_msg->send(ep, buffer, bytes, descriptor, peer, context);
    queue->sending += rc == 0;
    return rc;
}

static ssize_t receive_message(struct fid_ep *ep, void *buffer, size_t bytes, void *descriptor,
                               fi_addr_t peer, void *context)
{
    struct queue *queue = ep->fid.context;
    check_buffer(buffer, bytes, descriptor);
    require(!is_forced("short") || queue->receiving < QUEUE_DEPTH);
    ssize_t rc = real_msg->recv(ep, buffer, bytes, descriptor, peer, context);
    queue->receiving += rc == 0;
    return rc;
}

static ssize_t read_memory(struct fid_ep *ep, const struct fi_msg_rma *read, uint64_t flags)
{
    struct queue *queue = ep->fid.context;
    require(read->iov_count <= 4 && read->rma_iov_count <= (is_forced("small") ? 1 : 4));
    for (size_t i = 0; i < read->iov_count; i++)
        check_buffer(read->msg_iov[i].iov_base, read->msg_iov[i].iov_len, read->desc[i]);
    if (is_full(queue))
        return -FI_EAGAIN;
    ssize_t rc = 0;
    if (is_forced("reorder") && !queue->holder && queue->reads) {
        queue->holder = ep;
        queue->overtaken = 0;
        queue->read = *read;
        queue->read.msg_iov =
            memcpy(queue->into, read->msg_iov, read->iov_count * sizeof *queue->into);
        queue->read.desc = memcpy(queue->descriptors, read->desc, read->iov_count * sizeof(void *));
        queue->read.rma_iov =
            memcpy(queue->from, read->rma_iov, read->rma_iov_count * sizeof *queue->from);
    } else {
        rc = real_rma->readmsg(ep, read, flags);
    }
    queue->sending += rc == 0;
    queue->reads += rc == 0;
    return rc;
}

static ssize_t read_queue(struct fid_cq *cq, void *buffer, size_t capacity)
{
    struct queue *queue = cq->fid.context;
    struct fi_cq_msg_entry *entries = buffer;
    ssize_t count = real_cq->read(cq, buffer, capacity);
    for (ssize_t i = 0; i < count; i++) {
        --*(entries[i].flags & FI_RECV ? &queue->receiving : &queue->sending);
        queue->reads -= (entries[i].flags & FI_READ) != 0;
        queue->overtaken++;
    }
    for (ssize_t i = 0; is_forced("reorder") && i < count / 2; i++) {
        struct fi_cq_msg_entry first = entries[i];
        entries[i] = entries[count - 1 - i];
        entries[count - 1 - i] = first;
    }
    if (queue->holder && (queue->reads == 1 || queue->overtaken >= OVERTAKERS) &&
        real_rma->readmsg(queue->holder, &queue->read, FI_COMPLETION) == 0)
        queue->holder = NULL;
    return count;
}

static int close_queue(struct fid *cq)
{
    free(cq->context);
    return real_cq_object->close(cq);
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq,
                      void *context)
{
    require(!context && attributes->format == FI_CQ_FORMAT_MSG);
    if (is_forced("no-wait") && attributes->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    require((newest_queue = calloc(1, sizeof *newest_queue)));
    require(real_domain->cq_open(domain, attributes, cq, newest_queue) == 0);
    intercept((*cq)->ops, real_cq, cq_calls, cq_calls.read = read_queue);
    intercept((*cq)->fid.ops, real_cq_object, cq_object_calls, cq_object_calls.close = close_queue);
    return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep,
                         void *context)
{
    if (info->ep_attr->type != FI_EP_RDM) /* the provider's own, for a connection */
        return real_domain->endpoint(domain, info, ep, context);
    int rc = real_domain->endpoint(domain, info, ep, newest_queue);
    if (rc == 0) {
        intercept((*ep)->msg, real_msg, msg_calls, msg_calls.send = send_message,
                  msg_calls.recv = receive_message);
        intercept((*ep)->rma, real_rma, rma_calls, rma_calls.readmsg = read_memory);
    }
    return rc;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    int rc = real_fabric->domain(fabric, info, domain, context);
    if (rc == 0) {
        intercept((*domain)->ops, real_domain, domain_calls, domain_calls.cq_open = open_queue,
                  domain_calls.endpoint = open_endpoint);
        intercept((*domain)->mr, real_mr, mr_calls, mr_calls.regattr = register_memory);
    }
    return rc;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
    __typeof__(fi_fabric) *real = dlsym(RTLD_NEXT, "fi_fabric");
    int rc = real(attributes, fabric, context);
    if (rc == 0)
        intercept((*fabric)->ops, real_fabric, fabric_calls, fabric_calls.domain = open_domain);
    return rc;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info)
{
    static const int required_modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED;
    __typeof__(fi_getinfo) *real = dlsym(RTLD_NEXT, "fi_getinfo");
    /* This call is also what makes the linker keep the real library. */
    require(version <= fi_version());
    int rc = real(version, node, service, flags, hints, info);
    for (struct fi_info *entry = rc == 0 ? *info : NULL; entry; entry = entry->next) {
        if (is_forced("small")) {
            entry->ep_attr->max_msg_size = LARGEST_MESSAGE;
            entry->tx_attr->rma_iov_limit = 1;
        }
        if (is_forced("short"))
            entry->tx_attr->size = entry->rx_attr->size = QUEUE_DEPTH;
        if (is_forced("descriptors")) {
            require((hints->domain_attr->mr_mode & required_modes) == required_modes);
            entry->domain_attr->mr_mode |= required_modes;
        }
    }
    return rc;
}
