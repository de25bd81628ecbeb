/* broker/move/endpoint.c: see endpoint.h. */
#include "broker/move/endpoint.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define REAP_BATCH 64

/* libfabric 2 deprecates wait sets, which only the "net" provider of 1.17 needs. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static int open_queue(struct endpoint *endpoint, const struct provider *provider)
{
    struct domain *domain = endpoint->domain;
    struct fi_cq_attr attributes = {
        .size = 2 * ENDPOINT_DEPTH, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    if (provider->needs_wait_set) {
        struct fi_wait_attr wait = {.wait_obj = FI_WAIT_FD};
        int rc = fi_wait_open(domain->nic->fabric, &wait, &endpoint->wait_set);
        if (rc < 0)
            return rc;
        attributes.wait_obj = FI_WAIT_SET;
        attributes.wait_set = endpoint->wait_set;
    }
    int rc = provider->must_be_polled ? -FI_ENOSYS
                                      : fi_cq_open(domain->fid, &attributes, &endpoint->cq, NULL);
    if (rc == 0)
        return fi_control(&endpoint->cq->fid, FI_GETWAIT, &endpoint->fd);
    if (rc != -FI_ENOSYS && rc != -FI_EINVAL && rc != -FI_EOPNOTSUPP)
        return rc;
    attributes.wait_obj = FI_WAIT_NONE;
    attributes.wait_set = NULL;
    return fi_cq_open(domain->fid, &attributes, &endpoint->cq, NULL);
}

static int create(struct endpoint *endpoint, const union ip_address *address)
{
    struct fi_info bound = nic_info_at(endpoint->domain->nic, address);
    struct fi_info *info = libfabric.dupinfo(&bound);
    if (!info)
        return -FI_ENOMEM;
    if (info->tx_attr->size > ENDPOINT_DEPTH)
        info->tx_attr->size = ENDPOINT_DEPTH;
    if (info->rx_attr->size > ENDPOINT_DEPTH)
        info->rx_attr->size = ENDPOINT_DEPTH;
    int rc = fi_endpoint(endpoint->domain->fid, info, &endpoint->ep, NULL);
    libfabric.freeinfo(info);
    return rc;
}

/* Otherwise EFA sets a CUDA attribute on the first read into a GPU pool, and fails the read because
 * virtual memory cannot have it. It refuses if the NIC cannot reach the GPU by itself. */
static int forbid_cuda_calls(struct endpoint *endpoint)
{
    const int cuda_api_permitted = FI_OPT_XPU_TRIGGER + 1; /* named since libfabric 1.18 */
    return fi_setopt(&endpoint->ep->fid, FI_OPT_ENDPOINT, cuda_api_permitted, &(bool){false},
                     sizeof(bool));
}

int endpoint_open(struct endpoint *endpoint, const struct endpoint_options *options,
                  struct reason *reason)
{
    *endpoint = (struct endpoint){
        .domain = options->shared_domain ? options->shared_domain : &endpoint->own_domain,
        .peer = FI_ADDR_NOTAVAIL,
        .fd = -1,
        .greeting = {.sent = {options->token},
                     .bytes = MIN(options->packet_bytes, GREETING_BYTES_MAX),
                     .speaks_first = options->speaks_first}};
    int rc = options->shared_domain
                 ? 0
                 : domain_open(endpoint->domain, options->nic, options->address, reason);
    if (rc < 0)
        return rc;
    if ((rc = open_queue(endpoint, options->provider)) < 0)
        return explain_call(reason, rc, "fi_cq_open");
    struct fi_av_attr table = {.type = FI_AV_TABLE, .count = 8};
    if ((rc = fi_av_open(endpoint->domain->fid, &table, &endpoint->av, NULL)) < 0)
        return explain_call(reason, rc, "fi_av_open");
    if ((rc = create(endpoint, options->address)) < 0)
        return explain_call(reason, rc, "fi_endpoint");
    if ((rc = fi_ep_bind(endpoint->ep, &endpoint->cq->fid, FI_TRANSMIT | FI_RECV)) < 0 ||
        (rc = fi_ep_bind(endpoint->ep, &endpoint->av->fid, 0)) < 0)
        return explain_call(reason, rc, "fi_ep_bind");
    endpoint->needs_cuda_calls =
        options->provider->reaches_gpus && forbid_cuda_calls(endpoint) == -FI_EOPNOTSUPP;
    if ((rc = fi_enable(endpoint->ep)) < 0)
        return explain_call(reason, rc, "fi_enable");
    return domain_register_buffer(endpoint->domain, endpoint->greeting.sent,
                                  2 * sizeof endpoint->greeting.sent, &endpoint->greeting.mr,
                                  reason);
}

void endpoint_stop(struct endpoint *endpoint)
{
    if (endpoint->ep)
        fi_close(&endpoint->ep->fid);
    endpoint->ep = NULL;
}

void endpoint_close(struct endpoint *endpoint)
{
    endpoint_stop(endpoint);
    if (endpoint->greeting.mr)
        fi_close(&endpoint->greeting.mr->fid);
    if (endpoint->av)
        fi_close(&endpoint->av->fid);
    if (endpoint->cq)
        fi_close(&endpoint->cq->fid);
    if (endpoint->wait_set)
        fi_close(&endpoint->wait_set->fid);
    domain_close(&endpoint->own_domain);
}

int endpoint_name(struct endpoint *endpoint, void *name, size_t *bytes, struct reason *reason)
{
    int rc = fi_getname(&endpoint->ep->fid, name, bytes);
    return rc < 0 ? explain_call(reason, rc, "fi_getname") : 0;
}

int endpoint_aim(struct endpoint *endpoint, const void *name, struct reason *reason)
{
    int rc = fi_av_insert(endpoint->av, name, 1, &endpoint->peer, 0, NULL);
    return rc == 1 ? 0 : explain_call(reason, rc < 0 ? rc : -FI_EADDRNOTAVAIL, "fi_av_insert");
}

static void change_state(struct endpoint *endpoint, enum endpoint_state state)
{
    endpoint->state = state;
    endpoint->has_news = true;
}

static void fail(struct endpoint *endpoint, long code, const char *call)
{
    if (endpoint->state == ENDPOINT_FAILED)
        return;
    explain_call(&endpoint->failure, code, call);
    change_state(endpoint, ENDPOINT_FAILED);
}

bool endpoint_posted(struct endpoint *endpoint, ssize_t result, const char *call)
{
    if (result == -FI_EAGAIN)
        endpoint->is_blocked = true;
    else if (result < 0)
        fail(endpoint, result, call);
    return result == 0;
}

static bool greet(struct endpoint *endpoint)
{
    __typeof__(endpoint->greeting) *greeting = &endpoint->greeting;
    void *descriptor = fi_mr_desc(greeting->mr);
    if (!greeting->is_listening && !greeting->has_heard)
        greeting->is_listening =
            endpoint_posted(endpoint,
                            fi_recv(endpoint->ep, greeting->received, greeting->bytes, descriptor,
                                    FI_ADDR_UNSPEC, &greeting->receiving),
                            "fi_recv");
    if (!greeting->has_spoken && endpoint->peer != FI_ADDR_NOTAVAIL &&
        (greeting->speaks_first || greeting->has_heard))
        greeting->has_spoken =
            endpoint_posted(endpoint,
                            fi_send(endpoint->ep, greeting->sent, greeting->bytes, descriptor,
                                    endpoint->peer, &greeting->sending),
                            "fi_send");
    if (!greeting->has_heard || !greeting->has_spoken)
        return false;
    change_state(endpoint, ENDPOINT_READY);
    return true;
}

static bool post(struct endpoint *endpoint)
{
    endpoint->is_blocked = false;
    bool has_greeted = endpoint->state == ENDPOINT_GREETING && greet(endpoint);
    return (endpoint->state == ENDPOINT_READY && endpoint->calls->post(endpoint->user)) ||
           has_greeted;
}

static bool reap(struct endpoint *endpoint)
{
    struct fi_cq_msg_entry entries[REAP_BATCH];
    ssize_t count = fi_cq_read(endpoint->cq, entries, REAP_BATCH);
    if (count == -FI_EAVAIL) {
        /* With room for the longer struct of a library that is newer than these headers. */
        struct fi_cq_err_entry error[2] = {0};
        fi_cq_readerr(endpoint->cq, error, 0);
        fail(endpoint, error->err ? -abs(error->err) : -FI_EOTHER, "a transfer failed");
    } else if (count < 0 && count != -FI_EAGAIN) {
        fail(endpoint, count, "fi_cq_read");
    }
    for (ssize_t i = 0; i < count; i++) {
        struct operation *operation = entries[i].op_context;
        if (operation == &endpoint->greeting.receiving) {
            endpoint->greeting.is_listening = false;
            endpoint->greeting.has_heard =
                endpoint->greeting.received[0] == endpoint->greeting.sent[0];
        } else if (operation != &endpoint->greeting.sending) {
            endpoint->calls->complete(endpoint->user, operation, entries[i].len);
        }
    }
    return count > 0;
}

bool endpoint_step(struct endpoint *endpoint)
{
    bool has_posted = post(endpoint);
    return (endpoint->state != ENDPOINT_FAILED && reap(endpoint)) || has_posted;
}

bool endpoint_may_sleep(struct endpoint *endpoint)
{
    /* Waiting on a wait set for no time clears its descriptor, as fi_trywait() should. */
    if (endpoint->wait_set)
        return fi_wait(endpoint->wait_set, 0) == -FI_ETIMEDOUT;
    struct fid *queue = &endpoint->cq->fid;
    return fi_trywait(endpoint->domain->nic->fabric, &queue, 1) == FI_SUCCESS;
}
