/* client/python/native/watch.c: any number of threads and event loops asleep on one port.
 *
 * The library has one descriptor for a port, and whoever calls next uses its wake-up up. So each
 * sleeper leaves a watch on the port, and polls both that descriptor and a bell of its own. Whoever
 * lets go of the port's lock arms all the watches again, and rings the bell of each that is ready.
 */
#include "client/python/native/native.h"

#include <fcntl.h>
#include <sys/eventfd.h>

typedef struct {
    PyObject base;
    Port *port;
    Ticket *ticket;     /* what it waits on, if not the port itself ... */
    struct hold *draft; /* ... or this */
    ferry_wait_kind kind;
    unsigned count;
    int bell;
    struct list waiting; /* under the port's lock */
    atomic_bool is_ready;
} Watch;

/* NULL once it is closed, which its sleeper must wake to learn. */
static void *handle_of(const Watch *watch)
{
    if (watch->ticket)
        return watch->ticket->ticket;
    if (watch->draft)
        return watch->draft->message;
    return watch->kind == FERRY_WAIT_RECV ? (void *)watch->port->receiver : watch->port->sender;
}

static void ring(Watch *watch)
{
    list_remove(&watch->waiting);
    watch->is_ready = true;
    eventfd_write(watch->bell, 1);
}

/* One pass, which returns how many watches the library found ready. */
static int arm_once(Port *port, ferry_wait_item *items)
{
    size_t count = 0;
    list_each (node, &port->watches) {
        Watch *watch = owner_of(node, Watch, waiting);
        if (handle_of(watch))
            items[count++] = (ferry_wait_item){handle_of(watch), watch->kind, watch->count, 0, -1};
        else
            ring(watch);
    }
    int ready = count ? ferry_arm(items, count) : 0;
    if (ready < 0)
        return ready;
    const ferry_wait_item *item = items;
    list_each (node, &port->watches) {
        if (item->ready)
            ring(owner_of(node, Watch, waiting));
        else if (port->fd < 0 && (port->fd = fcntl(item->fd, F_DUPFD_CLOEXEC, 0)) < 0)
            return -errno;
        item++;
    }
    return ready;
}

int watches_arm(Port *port)
{
    size_t count = 0;
    list_each (node, &port->watches)
        count++;
    ferry_wait_item *items = calloc(count + 1, sizeof *items);
    int rc = items ? 1 : -ENOMEM;
    while (rc > 0)
        rc = arm_once(port, items);
    free(items);
    if (rc < 0)
        list_each (node, &port->watches)
            ring(owner_of(node, Watch, waiting));
    return rc;
}

/* (bell, kind, ticket or draft or None, count). Cancel the watch before closing its bell. */
PyObject *port_watch(Port *self, PyObject *args)
{
    int bell, kind;
    unsigned count;
    PyObject *subject;
    if (!PyArg_ParseTuple(args, "iiOI", &bell, &kind, &subject, &count) || port_check(self))
        return NULL;
    Watch *watch = object_new(types.watch);
    if (!watch)
        return NULL;
    watch->port = (Port *)Py_NewRef(&self->base);
    watch->kind = kind;
    watch->count = count;
    watch->bell = bell;
    if (Py_TYPE(subject) == types.ticket)
        watch->ticket = (Ticket *)Py_NewRef(subject);
    if (Py_TYPE(subject) == types.message && !(watch->draft = message_enter((Message *)subject))) {
        Py_DECREF(watch);
        return NULL;
    }
    port_lock(self);
    list_append(&self->watches, &watch->waiting);
    pthread_mutex_unlock(&self->lock);
    return &watch->base;
}

/* After a wait that was given up, lest a message or room be set aside for a port that is idle. */
PyObject *port_disarm(Port *self, PyObject *Py_UNUSED(args))
{
    if (self->fork_count != fork_count)
        Py_RETURN_NONE;
    port_lock(self);
    ferry_wait_item item = {.handle = self->sender ? (void *)self->sender : self->receiver,
                            .kind = self->sender ? FERRY_WAIT_SEND : FERRY_WAIT_RECV};
    bool is_wanted = false;
    list_each (node, &self->watches)
        is_wanted |= owner_of(node, Watch, waiting)->kind == item.kind;
    if (item.handle && !is_wanted)
        ferry_disarm(&item, 1);
    port_unlock(self);
    Py_RETURN_NONE;
}

static void watch_leave(Watch *self)
{
    if (self->port->fork_count != fork_count)
        return;
    port_lock(self->port);
    list_remove(&self->waiting);
    pthread_mutex_unlock(&self->port->lock);
}

static PyObject *watch_cancel(Watch *self, PyObject *Py_UNUSED(args))
{
    watch_leave(self);
    Py_RETURN_NONE;
}

static PyObject *watch_is_ready(Watch *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(self->is_ready);
}

static void watch_dealloc(Watch *self)
{
    watch_leave(self);
    if (self->draft)
        hold_drop(self->draft);
    Py_XDECREF((PyObject *)self->ticket);
    Py_DECREF(self->port);
    object_free(self);
}

static PyMethodDef methods[] = {
    {"cancel", (PyCFunction)watch_cancel, METH_NOARGS, NULL},
    {"is_ready", (PyCFunction)watch_is_ready, METH_NOARGS, NULL},
    {0},
};

PyType_Spec watch_spec = {
    "tensorferry._native.Watch", sizeof(Watch), 0, TYPE_FLAGS,
    (PyType_Slot[]){{Py_tp_dealloc, watch_dealloc}, {Py_tp_methods, methods}, {0}}};
