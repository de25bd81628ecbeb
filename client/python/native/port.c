/* client/python/native/port.c: senders, receivers and tickets.
 *
 * The library gives each of these to one thread at a time, so every call takes the port's lock. A
 * call waits only briefly with it, and not at all once two threads have met on it; longer waits go
 * through watch.c, which holds no lock while it sleeps. */
#include "client/python/native/native.h"

#include <unistd.h>

#define CLOSED 1 /* no errno: the handle went before the call got the lock */
#define LINGER_SECONDS 30.0

int port_check(Port *port)
{
    if (port->fork_count == fork_count)
        return 0;
    raise_error(-ECHILD, "this was opened before a fork, and belongs to the parent; connect anew "
                         "in the child");
    return -1;
}

void port_lock(Port *port)
{
    if (pthread_mutex_trylock(&port->lock)) {
        port->is_contended = true;
        pthread_mutex_lock(&port->lock);
    }
}

void port_unlock(Port *port)
{
    if (!list_is_empty(&port->watches))
        watches_arm(port);
    pthread_mutex_unlock(&port->lock);
}

/* Make `call`, in which `until` is the deadline, if `handle` is still there. Sets `rc`. */
#define PORT_CALL(port, attempt, handle, call)                                                     \
    WITHOUT_GIL({                                                                                  \
        port_lock(port);                                                                           \
        int64_t until = (port)->is_contended ? FERRY_NOW : attempt_until(attempt);                 \
        rc = (handle) ? (call) : CLOSED;                                                           \
        port_unlock(port);                                                                         \
    })

static PyObject *port_result(const struct attempt *attempt, int rc, const char *closed)
{
    return rc == CLOSED ? raise_error(-EBADF, closed) : attempt_result(attempt, rc);
}

static const char sender_closed[] = "the sender is closed; open another";
static const char receiver_closed[] = "the receiver is closed; open another";
static const char ticket_released[] = "the ticket has been released";

PyObject *connection_open(Connection *self, PyObject *args)
{
    ferry_channel_options options = {.size = sizeof options};
    const char *channel;
    int sends, rc;
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "sp(KIIIiIIi)LL", &channel, &sends, &options.max_bytes,
                          &options.max_messages, &options.max_deliveries, &options.senders,
                          &options.retain, &options.prefetch, &options.flags, &options.device,
                          &attempt.deadline, &attempt.patience))
        return NULL;
    Port *port = object_new(types.port);
    if (!port)
        return NULL;
    pthread_mutex_init(&port->lock, NULL);
    list_init(&port->watches);
    list_init(&port->unsettled);
    port->fd = -1;
    port->fork_count = fork_count;
    if (!(port->connection = connection_enter(self))) {
        Py_DECREF(port);
        return NULL;
    }
    ferry_client *client = port->connection->client;
    int64_t until = attempt_until(&attempt);
    WITHOUT_GIL(rc = sends
                         ? ferry_sender_open(client, channel, &options, until, &port->sender)
                         : ferry_receiver_open(client, channel, &options, until, &port->receiver));
    if (rc >= 0)
        return &port->base;
    PyObject *result = attempt_result(&attempt, rc);
    Py_DECREF(port);
    return result;
}

/* A message that its GPU is still writing would die with the process, which may be about to end. */
static void port_shut(Port *port, struct connection *connection)
{
    if (port->fork_count == fork_count) {
        port_lock(port);
        if (port->sender && port->has_gpu_sends)
            ferry_flush(port->sender, ferry_deadline(LINGER_SECONDS));
        ferry_sender_close(port->sender);
        ferry_receiver_close(port->receiver);
        port->sender = NULL;
        port->receiver = NULL;
        port_unlock(port);
    }
    connection_leave(connection);
}

/* (whether an exception closes it). Messages that nobody has read yet keep their chance. */
static PyObject *port_close(Port *self, PyObject *has_failed)
{
    struct connection *connection = self->connection;
    if (!connection)
        Py_RETURN_NONE;
    self->connection = NULL;
    list_each (node, &self->unsettled) {
        Message *message = owner_of(node, Message, unsettled);
        message_leave(message, has_failed == Py_True, message->is_read);
    }
    WITHOUT_GIL(port_shut(self, connection));
    Py_RETURN_NONE;
}

static void port_dealloc(Port *self)
{
    if (self->connection && self->has_gpu_sends)
        WITHOUT_GIL(port_shut(self, self->connection));
    else if (self->connection)
        port_shut(self, self->connection);
    if (self->fd >= 0)
        close(self->fd);
    object_free(self);
}

static PyObject *port_is_closed(Port *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(!self->connection);
}

/* The message also goes into the list, since a signal's exception discards what a call returns. */
static PyObject *port_recv(Port *self, PyObject *args)
{
    struct attempt attempt;
    PyObject *taken;
    if (!PyArg_ParseTuple(args, "O!LL", &PyList_Type, &taken, &attempt.deadline,
                          &attempt.patience) ||
        port_check(self))
        return NULL;
    ferry_message *message = NULL;
    int rc;
    PORT_CALL(self, &attempt, self->receiver, ferry_recv(self->receiver, until, &message));
    if (rc)
        return port_result(&attempt, rc, receiver_closed);
    PyObject *result = (PyObject *)message_wrap(message, self);
    if (result && PyList_Append(taken, result) < 0)
        Py_CLEAR(result);
    return result;
}

static PyObject *ticket_wrap(ferry_ticket *ticket, Port *port)
{
    Ticket *self = object_new(types.ticket);
    if (!self) {
        port_lock(port);
        ferry_ticket_release(ticket);
        port_unlock(port);
        return NULL;
    }
    self->ticket = ticket;
    self->port = (Port *)Py_NewRef(&port->base);
    return &self->base;
}

/* FERRY_SEND_GIFT means that the draft is released if it is sent. The library hears of it only if
 * that leaves the receiver alone with the memory, with no view and no lender on this side. */
static PyObject *post(Port *self, Message *draft, ferry_send_options options, bool wants_ticket,
                      struct attempt attempt)
{
    struct hold *hold;
    if (port_check(self) || !(hold = message_enter(draft)))
        return NULL;
    int rc;
    bool gives = options.flags & FERRY_SEND_GIFT;
    if (gives) {
        draft->hold = NULL;
        hold_drop(hold);
        if (hold->references > 1 || draft->lends)
            options.flags &= ~FERRY_SEND_GIFT;
    }
    ferry_ticket *ticket = NULL;
    void *stream = hold->stream;
    if (hold->has_stream)
        self->has_gpu_sends = true;
    PORT_CALL(self, &attempt, self->sender,
              ferry_post(self->sender, hold->message, &options, stream, until,
                         wants_ticket ? &ticket : NULL));
    PyObject *result =
        !rc && ticket ? ticket_wrap(ticket, self) : port_result(&attempt, rc, sender_closed);
    if (!rc && options.flags & FERRY_SEND_GIFT)
        hold->message = NULL;
    if (rc && gives)
        draft->hold = hold;
    else
        hold_drop(hold);
    return result;
}

static PyObject *port_post(Port *self, PyObject *args)
{
    ferry_send_options options = {.size = sizeof options};
    Message *draft;
    int wants_ticket;
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "O!(IKII)pLL", types.message, &draft, &options.flags,
                          &options.version, &options.part, &options.parts, &wants_ticket,
                          &attempt.deadline, &attempt.patience))
        return NULL;
    return post(self, draft, options, wants_ticket, attempt);
}

/* The usual send in one call, for when nothing has to wait: give away a draft, a tensor or a flat
 * dict of them. Returns True; or else None, or the draft that it made, to go the long way. */
static PyObject *port_offer(Port *self, PyObject *value)
{
    const ferry_send_options gift = {.size = sizeof gift, .flags = FERRY_SEND_GIFT};
    const struct attempt once = {FERRY_FOREVER, 0};
    if (Py_TYPE(value) == types.message)
        return post(self, (Message *)value, gift, false, once);
    struct connection *connection = self->connection;
    if (!connection)
        Py_RETURN_NONE;
    connection->references++;
    PyObject *draft = draft_from_plain_value(connection, value);
    connection_leave(connection);
    if (!draft || draft == Py_None || ((Message *)draft)->pinned)
        return draft;
    PyObject *result = post(self, (Message *)draft, gift, false, once);
    Py_DECREF(result == Py_None ? result : draft);
    return result == Py_None ? draft : result;
}

/* A reply needs no room in a channel, so it never waits. */
static PyObject *port_reply(Port *self, PyObject *args)
{
    Message *request, *draft;
    struct attempt attempt = {FERRY_NOW, 0};
    struct hold *asked, *answer;
    if (!PyArg_ParseTuple(args, "O!O!", types.message, &request, types.message, &draft) ||
        port_check(self) || !(asked = message_enter(request)))
        return NULL;
    PyObject *result = NULL;
    if ((answer = message_enter(draft))) {
        void *stream = answer->stream;
        int rc;
        PORT_CALL(self, &attempt, self->receiver,
                  ferry_reply(asked->message, answer->message, stream, until));
        if (!rc)
            list_remove(&request->unsettled);
        result = port_result(&attempt, rc, receiver_closed);
        hold_drop(answer);
    }
    hold_drop(asked);
    return result;
}

static PyObject *port_flush(Port *self, PyObject *args)
{
    struct attempt attempt;
    int finishes, rc;
    if (!PyArg_ParseTuple(args, "pLL", &finishes, &attempt.deadline, &attempt.patience) ||
        port_check(self))
        return NULL;
    PORT_CALL(self, &attempt, self->sender,
              (finishes ? ferry_finish : ferry_flush)(self->sender, until));
    return port_result(&attempt, rc, sender_closed);
}

/* (the ports that it was lent through, ordered by address, ...) */
PyObject *draft_reclaim(PyObject *self, PyObject *args)
{
    PyObject *lenders;
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "O!LL", &PyTuple_Type, &lenders, &attempt.deadline,
                          &attempt.patience))
        return NULL;
    Py_ssize_t count = PyTuple_Size(lenders);
    Port **ports = PyMem_Calloc(count + 1, sizeof *ports);
    if (!ports)
        return PyErr_NoMemory();
    PyObject *result = NULL;
    Py_ssize_t taken = 0;
    while (taken < count &&
           PyArg_Parse(PyTuple_GetItem(lenders, taken), "O!", types.port, &ports[taken]) &&
           !port_check(ports[taken]))
        taken++;
    struct hold *hold = taken == count ? message_enter((Message *)self) : NULL;
    if (hold) {
        int rc;
        WITHOUT_GIL({
            for (Py_ssize_t i = 0; i < count; i++) {
                port_lock(ports[i]);
                attempt.patience = ports[i]->is_contended ? 0 : attempt.patience;
            }
            rc = ferry_reclaim(hold->message, attempt_until(&attempt));
            for (Py_ssize_t i = 0; i < count; i++)
                port_unlock(ports[i]);
        });
        result = attempt_result(&attempt, rc);
        hold_drop(hold);
    }
    PyMem_Free(ports);
    return result;
}

/* -> the descriptor that turns readable when the port is worth arming again, or -1 */
static PyObject *port_arm(Port *self, PyObject *Py_UNUSED(args))
{
    if (port_check(self))
        return NULL;
    int rc, fd;
    WITHOUT_GIL({
        port_lock(self);
        rc = watches_arm(self);
        fd = self->fd;
        pthread_mutex_unlock(&self->lock);
    });
    return rc < 0 ? raise_error(rc, "cannot wait: %s", strerror(-rc)) : PyLong_FromLong(fd);
}

static PyMethodDef port_methods[] = {
    {"arm", (PyCFunction)port_arm, METH_NOARGS, NULL},
    {"close", (PyCFunction)port_close, METH_O, NULL},
    {"disarm", (PyCFunction)port_disarm, METH_NOARGS, NULL},
    {"flush", (PyCFunction)port_flush, METH_VARARGS, NULL},
    {"is_closed", (PyCFunction)port_is_closed, METH_NOARGS, NULL},
    {"offer", (PyCFunction)port_offer, METH_O, NULL},
    {"post", (PyCFunction)port_post, METH_VARARGS, NULL},
    {"recv", (PyCFunction)port_recv, METH_VARARGS, NULL},
    {"reply", (PyCFunction)port_reply, METH_VARARGS, NULL},
    {"watch", (PyCFunction)port_watch, METH_VARARGS, NULL},
    {0},
};

PyType_Spec port_spec = {
    "tensorferry._native.Port", sizeof(Port), 0, TYPE_FLAGS,
    (PyType_Slot[]){{Py_tp_dealloc, port_dealloc}, {Py_tp_methods, port_methods}, {0}}};

/* ---- Tickets ------------------------------------------------------------------------------- */

static PyObject *ticket_await_reply(Ticket *self, PyObject *args)
{
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "LL", &attempt.deadline, &attempt.patience) ||
        port_check(self->port))
        return NULL;
    ferry_message *reply = NULL;
    int rc;
    PORT_CALL(self->port, &attempt, self->ticket, ferry_await_reply(self->ticket, until, &reply));
    return rc ? port_result(&attempt, rc, ticket_released) : (PyObject *)message_wrap(reply, NULL);
}

static PyObject *ticket_await_readers(Ticket *self, PyObject *args)
{
    struct attempt attempt;
    unsigned count;
    if (!PyArg_ParseTuple(args, "ILL", &count, &attempt.deadline, &attempt.patience) ||
        port_check(self->port))
        return NULL;
    int rc;
    PORT_CALL(self->port, &attempt, self->ticket, ferry_await_readers(self->ticket, count, until));
    return port_result(&attempt, rc, ticket_released);
}

static void ticket_let_go(Ticket *self)
{
    if (self->port->fork_count != fork_count)
        return;
    port_lock(self->port);
    ferry_ticket_release(self->ticket);
    self->ticket = NULL;
    port_unlock(self->port);
}

static PyObject *ticket_release(Ticket *self, PyObject *Py_UNUSED(args))
{
    ticket_let_go(self);
    Py_RETURN_NONE;
}

static void ticket_dealloc(Ticket *self)
{
    if (self->ticket)
        ticket_let_go(self);
    Py_DECREF(self->port);
    object_free(self);
}

static PyMethodDef ticket_methods[] = {
    {"await_readers", (PyCFunction)ticket_await_readers, METH_VARARGS, NULL},
    {"await_reply", (PyCFunction)ticket_await_reply, METH_VARARGS, NULL},
    {"release", (PyCFunction)ticket_release, METH_NOARGS, NULL},
    {0},
};

PyType_Spec ticket_spec = {
    "tensorferry._native.Ticket", sizeof(Ticket), 0, TYPE_FLAGS,
    (PyType_Slot[]){{Py_tp_dealloc, ticket_dealloc}, {Py_tp_methods, ticket_methods}, {0}}};
