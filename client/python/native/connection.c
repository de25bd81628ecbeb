/* client/python/native/connection.c: a client, and the calls that need nothing else. */
#include "client/python/native/native.h"

struct connection *connection_enter(Connection *self)
{
    if (!self->connection) {
        raise_error(-EBADF, "the client is closed; connect again");
        return NULL;
    }
    self->connection->references++;
    return self->connection;
}

void connection_leave(struct connection *connection)
{
    if (--connection->references)
        return;
    ferry_disconnect(connection->client);
    free(connection);
}

PyObject *native_connect(PyObject *Py_UNUSED(module), PyObject *args)
{
    ferry_options options = {.size = sizeof options, .flags = FERRY_INTERRUPTIBLE};
    struct attempt attempt;
    PyObject *socket;
    if (!PyArg_ParseTuple(args, "OzzLILL", &socket, &options.name, &options.namespace_name,
                          &options.spin_ns, &options.copy_threads, &attempt.deadline,
                          &attempt.patience))
        return NULL;
    if (socket != Py_None && PyBytes_AsStringAndSize(socket, (char **)&options.socket, NULL) < 0)
        return NULL;
    ferry_client *client;
    int rc;
    WITHOUT_GIL(rc = ferry_connect(&options, attempt_until(&attempt), &client));
    if (rc < 0)
        return attempt_result(&attempt, rc);

    Connection *self = object_new(types.connection);
    if (!self || !(self->connection = malloc(sizeof *self->connection))) {
        ferry_disconnect(client);
        Py_XDECREF((PyObject *)self);
        return PyErr_NoMemory();
    }
    *self->connection = (struct connection){.references = 1, .client = client};
    return &self->base;
}

static PyObject *connection_close(Connection *self, PyObject *Py_UNUSED(args))
{
    struct connection *connection = self->connection;
    self->connection = NULL;
    if (connection)
        WITHOUT_GIL(connection_leave(connection));
    Py_RETURN_NONE;
}

static void connection_dealloc(Connection *self)
{
    if (self->connection)
        connection_leave(self->connection);
    object_free(self);
}

/* A second handle on the same client, for code that calls the library by itself. */
static PyObject *connection_share(Connection *self, PyObject *Py_UNUSED(args))
{
    Connection *other = object_new(types.connection);
    if (!other || !(other->connection = connection_enter(self))) {
        Py_XDECREF((PyObject *)other);
        return NULL;
    }
    other->connection->has_allocated = true;
    return Py_BuildValue("NN", other, PyLong_FromVoidPtr(other->connection->client));
}

static PyObject *connection_pool_size(Connection *self, PyObject *args)
{
    ferry_device device;
    struct connection *connection;
    if (!PyArg_ParseTuple(args, "i", &device) || !(connection = connection_enter(self)))
        return NULL;
    uint64_t bytes = 0;
    int rc;
    WITHOUT_GIL(rc = ferry_pool_size(connection->client, device, &bytes));
    PyObject *result = rc < 0 && rc != -ENODEV ? raise_error(rc, "%s", ferry_last_error())
                                               : PyLong_FromUnsignedLongLong(bytes);
    connection_leave(connection);
    return result;
}

static PyObject *connection_allocate(Connection *self, PyObject *args)
{
    int64_t shape[FERRY_DIMS_MAX];
    ferry_tensor tensor = {.shape = shape};
    PyObject *shape_object;
    unsigned long long stream;
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "OiiKLL", &shape_object, &tensor.dtype, &tensor.device, &stream,
                          &attempt.deadline, &attempt.patience) ||
        (tensor.ndim = shape_from_python(shape_object, shape)) < 0)
        return NULL;
    int64_t bytes = tensor_bytes(&tensor);
    if (bytes < 0)
        return raise_error(-EINVAL, "no tensor can have the shape %R", shape_object);
    tensor.bytes = bytes;

    struct hold *hold = hold_new();
    if (!hold)
        return NULL;
    PyObject *result = NULL;
    struct connection *connection = connection_enter(self);
    if (connection) {
        connection->has_allocated = true;
        hold->client = connection->client;
        hold->stream = (void *)(uintptr_t)stream;
        int rc;
        WITHOUT_GIL(rc = ferry_alloc(hold->client, bytes ? bytes : 1, tensor.device,
                                     attempt_until(&attempt), &tensor.data));
        hold->allocation = rc < 0 ? NULL : tensor.data;
        result = rc < 0 ? attempt_result(&attempt, rc) : view_new(hold, &tensor, true);
        connection_leave(connection);
    }
    hold_drop(hold);
    return result;
}

static PyObject *connection_is_lendable(Connection *self, PyObject *entries)
{
    struct connection *connection = connection_enter(self);
    if (!connection)
        return NULL;
    struct operands operands;
    int rc = operands_open(&operands, entries, false);
    bool are_all = true;
    for (size_t i = 0; !rc && are_all && i < operands.count; i++) {
        const ferry_tensor *tensor = &operands.tensors[i];
        are_all = !tensor->bytes ||
                  (!tensor->strides &&
                   ferry_is_lendable(connection->client, tensor->data, tensor->bytes) > 0);
    }
    operands_close(&operands);
    connection_leave(connection);
    return rc ? NULL : PyBool_FromLong(are_all);
}

static PyObject *connection_purge(Connection *self, PyObject *args)
{
    const char *channel;
    int deletes, rc;
    struct attempt attempt;
    struct connection *connection;
    if (!PyArg_ParseTuple(args, "spLL", &channel, &deletes, &attempt.deadline, &attempt.patience) ||
        !(connection = connection_enter(self)))
        return NULL;
    uint64_t dropped;
    WITHOUT_GIL(rc = (deletes ? ferry_delete : ferry_purge)(connection->client, channel,
                                                            attempt_until(&attempt), &dropped));
    PyObject *result = rc < 0 ? attempt_result(&attempt, rc) : PyLong_FromUnsignedLongLong(dropped);
    connection_leave(connection);
    return result;
}

static PyObject *connection_stats(Connection *self, PyObject *args)
{
    const char *broker;
    struct attempt attempt;
    struct connection *connection;
    if (!PyArg_ParseTuple(args, "zLL", &broker, &attempt.deadline, &attempt.patience) ||
        !(connection = connection_enter(self)))
        return NULL;
    char *json = NULL;
    int rc;
    WITHOUT_GIL(rc = ferry_stats(connection->client, broker, attempt_until(&attempt), &json));
    PyObject *result = rc < 0 ? attempt_result(&attempt, rc) : PyBytes_FromString(json);
    free(json);
    connection_leave(connection);
    return result;
}

static PyObject *connection_ping(Connection *self, PyObject *args)
{
    const char *broker;
    struct attempt attempt;
    struct connection *connection;
    if (!PyArg_ParseTuple(args, "zLL", &broker, &attempt.deadline, &attempt.patience) ||
        !(connection = connection_enter(self)))
        return NULL;
    int rc;
    WITHOUT_GIL(rc = ferry_ping(connection->client, broker, attempt_until(&attempt)));
    PyObject *result = attempt_result(&attempt, rc);
    connection_leave(connection);
    return result;
}

static PyObject *connection_configure_stream(Connection *self, PyObject *args)
{
    ferry_stream_options options = {.size = sizeof options};
    ferry_device device;
    unsigned long long stream;
    struct connection *connection;
    if (!PyArg_ParseTuple(args, "iKKiiiI", &device, &stream, &options.scratch_bytes,
                          &options.host_to_device, &options.device_to_host,
                          &options.device_to_device, &options.argument_bytes) ||
        !(connection = connection_enter(self)))
        return NULL;
    const ferry_stream_options defaults = {.size = sizeof defaults};
    bool is_default = !memcmp(&options, &defaults, sizeof options);
    int rc;
    WITHOUT_GIL(rc = ferry_stream_configure(connection->client, device, (void *)(uintptr_t)stream,
                                            is_default ? NULL : &options));
    PyObject *result = rc < 0 ? raise_error(rc, "%s", ferry_last_error()) : Py_NewRef(Py_None);
    connection_leave(connection);
    return result;
}

static PyMethodDef methods[] = {
    {"allocate", (PyCFunction)connection_allocate, METH_VARARGS, NULL},
    {"close", (PyCFunction)connection_close, METH_NOARGS, NULL},
    {"configure_stream", (PyCFunction)connection_configure_stream, METH_VARARGS, NULL},
    {"draft", (PyCFunction)connection_draft, METH_VARARGS, NULL},
    {"is_lendable", (PyCFunction)connection_is_lendable, METH_O, NULL},
    {"open", (PyCFunction)connection_open, METH_VARARGS, NULL},
    {"pack", (PyCFunction)connection_pack, METH_VARARGS, NULL},
    {"ping", (PyCFunction)connection_ping, METH_VARARGS, NULL},
    {"pool_size", (PyCFunction)connection_pool_size, METH_VARARGS, NULL},
    {"purge", (PyCFunction)connection_purge, METH_VARARGS, NULL},
    {"serve_torch", (PyCFunction)connection_serve_torch, METH_VARARGS, NULL},
    {"share", (PyCFunction)connection_share, METH_NOARGS, NULL},
    {"stats", (PyCFunction)connection_stats, METH_VARARGS, NULL},
    {0},
};

PyType_Spec connection_spec = {
    "tensorferry._native.Connection", sizeof(Connection), 0, TYPE_FLAGS,
    (PyType_Slot[]){{Py_tp_dealloc, connection_dealloc}, {Py_tp_methods, methods}, {0}}};
