/* client/python/native/message.c: looking into messages, reading them out, and settling them.
 *
 * C requeues a queue's message that nobody settled. In Python, dropping an object is the ordinary
 * way to be done with it, so that acknowledges one that was read and awaits no reply. */
#include "client/python/native/native.h"

Message *message_wrap(ferry_message *message, Port *port)
{
    Message *self = object_new(types.message);
    if (!self || !(self->hold = hold_new())) {
        ferry_release(message, NULL);
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->hold->message = message;
    if (port) {
        self->port = (Port *)Py_NewRef(&port->base);
        list_append(&port->unsettled, &self->unsettled);
    }
    return self;
}

struct hold *message_enter(Message *self)
{
    if (self->hold)
        return hold_share(self->hold);
    raise_error(-EBADF, self->is_draft ? "this draft has been sent or released; to use a draft "
                                         "again, lend() it and reclaim() it"
                                       : "this message has been released; take its views inside "
                                         "its `with` block, and they stay valid afterwards");
    return NULL;
}

int message_settle(Message *self, ferry_outcome outcome)
{
    if (!list_is_listed(&self->unsettled))
        return 0;
    list_remove(&self->unsettled);
    return ferry_settle(self->hold->message, outcome);
}

static ferry_message_info info_of(const struct hold *hold)
{
    ferry_message_info info = {.size = sizeof info};
    ferry_describe(hold->message, &info);
    return info;
}

void message_leave(Message *self, bool has_failed, bool is_done)
{
    if (!list_is_listed(&self->unsettled))
        return;
    if (has_failed)
        message_settle(self, FERRY_REQUEUE);
    else if (is_done && !(info_of(self->hold).flags & FERRY_IS_REQUEST))
        message_settle(self, FERRY_ACKNOWLEDGE);
}

/* While an exception unwinds a frame it stays set, and so what the frame drops can see it. */
static bool is_unwinding(void)
{
    return PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_StopIteration) &&
           !PyErr_ExceptionMatches(PyExc_StopAsyncIteration);
}

static void message_let_go(Message *self)
{
    struct hold *hold = self->hold;
    list_remove(&self->unsettled);
    self->hold = NULL;
    if (hold)
        hold_drop(hold);
    Py_CLEAR(self->port);
    Py_CLEAR(self->pinned);
}

static void message_dealloc(Message *self)
{
    message_leave(self, is_unwinding(), self->is_read);
    message_let_go(self);
    object_free(self);
}

/* (outcome, whether to release it too) -> whether it was still unsettled */
static PyObject *method_settle(Message *self, PyObject *args)
{
    int outcome, releases;
    if (!PyArg_ParseTuple(args, "ip", &outcome, &releases))
        return NULL;
    bool was_unsettled = list_is_listed(&self->unsettled);
    int rc = message_settle(self, outcome);
    /* A failed block has its own exception, and a child must leave its parent's messages alone. */
    bool is_quiet = rc >= 0 || (releases && (outcome == FERRY_REQUEUE || rc == -ECHILD));
    PyObject *result =
        is_quiet ? PyBool_FromLong(was_unsettled) : raise_error(rc, "%s", ferry_last_error());
    if (releases)
        message_let_go(self);
    return result;
}

/* ---- Looking ------------------------------------------------------------------------------- */

static PyObject *message_info(Message *self, PyObject *Py_UNUSED(args))
{
    struct hold *hold = message_enter(self);
    if (!hold)
        return NULL;
    ferry_message_info info = info_of(hold);
    hold_drop(hold);
    return Py_BuildValue("KKIII", info.bytes, info.version, info.parts, info.deliveries,
                         info.flags);
}

static PyObject *metadata_of(const struct hold *hold, unsigned part)
{
    size_t bytes = 0;
    const char *data = ferry_metadata(hold->message, part, &bytes);
    return PyBytes_FromStringAndSize(data, (Py_ssize_t)bytes);
}

static PyObject *message_metadata(Message *self, PyObject *args)
{
    unsigned part;
    struct hold *hold;
    if (!PyArg_ParseTuple(args, "I", &part) || !(hold = message_enter(self)))
        return NULL;
    PyObject *metadata = metadata_of(hold, part);
    hold_drop(hold);
    return metadata;
}

/* Bytes that are not UTF-8 survive as they do in file names. */
static PyObject *name_to_python(const char *name)
{
    return PyUnicode_DecodeUTF8(name, (Py_ssize_t)strlen(name), "surrogateescape");
}

static bool is_present(const ferry_tensor *tensor)
{
    return tensor->data || !tensor->bytes;
}

static PyObject *message_table(Message *self, PyObject *Py_UNUSED(args))
{
    struct hold *hold = message_enter(self);
    if (!hold)
        return NULL;
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(hold->message, &count);
    PyObject *table = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; table && i < count; i++) {
        const ferry_tensor *tensor = &tensors[i];
        int ndim = tensor->ndim, global_ndim = tensor->global_shape ? ndim : 1;
        PyObject *row = Py_BuildValue(
            "NNsiKNNN", name_to_python(tensor->name), shape_to_python(tensor->shape, ndim),
            ferry_dtype_name(tensor->dtype), tensor->device, tensor->bytes,
            shape_to_python(tensor->global_shape, global_ndim),
            shape_to_python(tensor->global_offset, global_ndim),
            PyBool_FromLong(is_present(tensor)));
        if (!row || PyList_SetItem(table, (Py_ssize_t)i, row) < 0)
            Py_CLEAR(table);
    }
    hold_drop(hold);
    return table;
}

/* The GPU that its first device tensor is on, or FERRY_HOST. */
static PyObject *message_gpu(Message *self, PyObject *Py_UNUSED(args))
{
    size_t count = 0;
    const ferry_tensor *tensors = self->hold ? ferry_tensors(self->hold->message, &count) : NULL;
    for (size_t i = 0; i < count; i++)
        if (tensors[i].device != FERRY_HOST)
            return PyLong_FromLong(tensors[i].device);
    return PyLong_FromLong(FERRY_HOST);
}

static bool is_writable(const Message *self, const ferry_message_info *info, ferry_device device)
{
    return self->is_draft || info->flags & FERRY_IS_WRITABLE ||
           self->made_writable & (device == FERRY_HOST ? FERRY_WRITABLE_HOST : FERRY_WRITABLE_GPU);
}

static PyObject *message_view(Message *self, PyObject *args)
{
    size_t index, count;
    struct hold *hold;
    if (!PyArg_ParseTuple(args, "n", &index) || !(hold = message_enter(self)))
        return NULL;
    const ferry_tensor *tensors = ferry_tensors(hold->message, &count);
    ferry_message_info info = info_of(hold);
    PyObject *view =
        index < count && is_present(&tensors[index])
            ? view_new(hold, &tensors[index], is_writable(self, &info, tensors[index].device))
            : raise_error(-EINVAL, "the message has no tensor %zu on this host", index);
    hold_drop(hold);
    self->is_read = true;
    return view;
}

static int add_view(PyObject *views, const char *name, PyObject *view)
{
    PyObject *key = view ? name_to_python(name) : NULL;
    int rc = key ? PyDict_Contains(views, key) : -1;
    if (!rc)
        rc = PyDict_SetItem(views, key, view);
    Py_XDECREF(key);
    Py_XDECREF(view);
    return rc;
}

static PyObject *convert_capsule(PyObject *from_dlpack, PyObject *capsule)
{
    PyObject *tensor = capsule ? PyObject_CallFunctionObjArgs(from_dlpack, capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    return tensor;
}

/* (from_dlpack, or None for NumPy) -> ({name: view}, metadata), or no dict if views will not do */
static PyObject *message_views(Message *self, PyObject *from_dlpack)
{
    bool is_for_numpy = from_dlpack == Py_None;
    struct hold *hold;
    if ((is_for_numpy && numpy_load() < 0) || !(hold = message_enter(self)))
        return NULL;
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(hold->message, &count);
    ferry_message_info info = info_of(hold);
    bool is_plain =
        info.parts == 1 && !(info.flags & FERRY_IS_PARTIAL) && (!is_for_numpy || numpy_array_type);
    for (size_t i = 0; is_plain && is_for_numpy && i < count; i++)
        is_plain = tensors[i].device == FERRY_HOST && dtype_is_in_numpy(tensors[i].dtype);

    PyObject *views = is_plain ? PyDict_New() : Py_NewRef(Py_None);
    for (size_t i = 0; is_plain && views && i < count; i++) {
        PyObject *view = is_for_numpy
                             ? numpy_array(hold, &tensors[i], is_writable(self, &info, FERRY_HOST))
                             : convert_capsule(from_dlpack, view_capsule(hold, &tensors[i]));
        if (add_view(views, tensors[i].name, view) < 0)
            Py_CLEAR(views);
    }
    PyObject *metadata = views ? metadata_of(hold, 0) : NULL;
    PyObject *result = metadata ? PyTuple_Pack(2, views, metadata) : NULL;
    Py_XDECREF(metadata);
    Py_XDECREF(views);
    hold_drop(hold);
    self->is_read |= result && is_plain;
    return result;
}

static PyObject *message_set_stream(Message *self, PyObject *args)
{
    unsigned long long stream;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "KO", &stream, &owner))
        return NULL;
    if (self->hold)
        hold_set_stream(self->hold, (void *)(uintptr_t)stream, owner);
    Py_RETURN_NONE;
}

/* After a failure to make use of it, so that dropping it does not acknowledge it. */
static PyObject *message_mark_unread(Message *self, PyObject *Py_UNUSED(args))
{
    self->is_read = false;
    Py_RETURN_NONE;
}

static PyObject *message_is_pinning(Message *self, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(self->pinned != NULL);
}

/* ---- Moving -------------------------------------------------------------------------------- */

enum move { MOVE_SYNCHRONIZE, MOVE_LAND, MOVE_MAKE_WRITABLE };

static PyObject *message_move(Message *self, enum move move, int argument, struct attempt *attempt)
{
    struct hold *hold = message_enter(self);
    if (!hold)
        return NULL;
    void *stream = hold->stream;
    int rc;
    WITHOUT_GIL({
        pthread_mutex_lock(&hold->in_use);
        int64_t until = attempt_until(attempt);
        rc = move == MOVE_SYNCHRONIZE ? ferry_synchronize(hold->message, until)
             : move == MOVE_LAND      ? ferry_land(hold->message, argument, stream, until)
                                      : ferry_make_writable(hold->message, argument, stream, until);
        pthread_mutex_unlock(&hold->in_use);
    });
    PyObject *result = attempt_result(attempt, rc);
    hold_drop(hold);
    return result;
}

static PyObject *message_synchronize(Message *self, PyObject *args)
{
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "LL", &attempt.deadline, &attempt.patience))
        return NULL;
    return message_move(self, MOVE_SYNCHRONIZE, 0, &attempt);
}

static PyObject *message_land(Message *self, PyObject *args)
{
    struct attempt attempt;
    ferry_device device;
    if (!PyArg_ParseTuple(args, "iLL", &device, &attempt.deadline, &attempt.patience))
        return NULL;
    self->made_writable = 0;
    return message_move(self, MOVE_LAND, device, &attempt);
}

/* (which, whether views are to say so, ...) */
static PyObject *message_make_writable(Message *self, PyObject *args)
{
    struct attempt attempt;
    int which, shows;
    if (!PyArg_ParseTuple(args, "ipLL", &which, &shows, &attempt.deadline, &attempt.patience))
        return NULL;
    if (self->is_draft)
        Py_RETURN_TRUE;
    PyObject *result = message_move(self, MOVE_MAKE_WRITABLE, which, &attempt);
    if (result == Py_True && shows)
        self->made_writable |= which;
    return result;
}

/* ---- Reading ------------------------------------------------------------------------------- */

const ferry_tensor *message_match(ferry_message *message, const ferry_tensor *operand, bool cast)
{
    const ferry_tensor *tensor = ferry_find(message, operand->name);
    if (!tensor)
        raise_error(-EINVAL, "the message has no tensor '%s'", operand->name);
    else if (!cast && tensor->dtype != operand->dtype)
        raise_error(-EINVAL,
                    "tensor '%s' is %s in the message, but yours is %s; cast=True converts between "
                    "float32, float16 and bfloat16",
                    operand->name, ferry_dtype_name(tensor->dtype),
                    ferry_dtype_name(operand->dtype));
    else
        return tensor;
    return NULL;
}

static int check_shape(const ferry_tensor *tensor, const ferry_tensor *into)
{
    const int64_t *theirs = tensor->global_shape ? tensor->global_shape : tensor->shape;
    const int64_t *ours = into->global_shape ? into->global_shape : into->shape;
    if (shapes_equal(theirs, tensor->ndim, ours, into->ndim))
        return 0;
    PyObject *sent = shape_to_python(theirs, tensor->ndim);
    PyObject *wanted = shape_to_python(ours, into->ndim);
    if (sent && wanted)
        raise_error(-EINVAL, "tensor '%s' has the shape %R in the message, but yours has %R",
                    into->name, sent, wanted);
    Py_XDECREF(sent);
    Py_XDECREF(wanted);
    return -1;
}

static int read_requests(struct hold *hold, const ferry_read_request *requests,
                         const struct operands *targets, const struct attempt *attempt)
{
    /* Host memory has no stream, so it follows the one that may still be writing the message. */
    void *stream = targets->on_gpu ? targets->stream : hold->stream;
    pthread_mutex_lock(&hold->in_use);
    int rc = ferry_read(hold->message, requests, targets->count, stream, attempt_until(attempt));
    if (rc >= 0 && targets->must_wait)
        rc = ferry_synchronize(hold->message, FERRY_FOREVER);
    pthread_mutex_unlock(&hold->in_use);
    return rc;
}

static PyObject *read_operands(struct hold *hold, const struct operands *targets, bool cast,
                               const struct attempt *attempt)
{
    ferry_read_request *requests = PyMem_Calloc(targets->count + 1, sizeof *requests);
    if (!requests)
        return PyErr_NoMemory();
    for (size_t i = 0; i < targets->count; i++) {
        const ferry_tensor *into = &targets->tensors[i];
        const ferry_tensor *tensor = message_match(hold->message, into, cast);
        if (!tensor || check_shape(tensor, into) < 0) {
            PyMem_Free(requests);
            return NULL;
        }
        requests[i] = (ferry_read_request){*into, into->global_offset};
        requests[i].into.global_shape = requests[i].into.global_offset = NULL;
    }
    int rc;
    WITHOUT_GIL(rc = read_requests(hold, requests, targets, attempt));
    PyMem_Free(requests);
    return attempt_result(attempt, rc);
}

static PyObject *message_read(Message *self, PyObject *args)
{
    PyObject *entries, *result = NULL;
    int cast;
    struct attempt attempt;
    struct hold *hold;
    if (!PyArg_ParseTuple(args, "OpLL", &entries, &cast, &attempt.deadline, &attempt.patience) ||
        !(hold = message_enter(self)))
        return NULL;
    struct operands targets;
    if (!operands_open(&targets, entries, true))
        result = read_operands(hold, &targets, cast, &attempt);
    self->is_read |= result == Py_True;
    operands_close(&targets);
    hold_drop(hold);
    return result;
}

static PyMethodDef methods[] = {
    {"fill", (PyCFunction)draft_fill, METH_VARARGS, NULL},
    {"gpu", (PyCFunction)message_gpu, METH_NOARGS, NULL},
    {"info", (PyCFunction)message_info, METH_NOARGS, NULL},
    {"is_pinning", (PyCFunction)message_is_pinning, METH_NOARGS, NULL},
    {"land", (PyCFunction)message_land, METH_VARARGS, NULL},
    {"make_writable", (PyCFunction)message_make_writable, METH_VARARGS, NULL},
    {"mark_unread", (PyCFunction)message_mark_unread, METH_NOARGS, NULL},
    {"metadata", (PyCFunction)message_metadata, METH_VARARGS, NULL},
    {"read", (PyCFunction)message_read, METH_VARARGS, NULL},
    {"reclaim", draft_reclaim, METH_VARARGS, NULL},
    {"set_stream", (PyCFunction)message_set_stream, METH_VARARGS, NULL},
    {"settle", (PyCFunction)method_settle, METH_VARARGS, NULL},
    {"synchronize", (PyCFunction)message_synchronize, METH_VARARGS, NULL},
    {"table", (PyCFunction)message_table, METH_NOARGS, NULL},
    {"view", (PyCFunction)message_view, METH_VARARGS, NULL},
    {"views", (PyCFunction)message_views, METH_O, NULL},
    {0},
};

/* Message() is one that has been released. */
PyType_Spec message_spec = {
    "tensorferry._native.Message", sizeof(Message), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_dealloc, message_dealloc}, {Py_tp_methods, methods}, {0}}};

/* ---- Cursors: the message that a loop's body is working on --------------------------------- */

typedef struct {
    PyObject base;
    PyObject *message;
} Cursor;

/* Be done with the current message, and go on to another or to None. */
static PyObject *cursor_move(Cursor *self, PyObject *message)
{
    if (message != Py_None && Py_TYPE(message) != types.message)
        return PyErr_Format(PyExc_TypeError, "a cursor moves to a message or to None");
    PyObject *former = self->message;
    self->message = message == Py_None ? NULL : Py_NewRef(message);
    if (former) {
        message_leave((Message *)former, false, true);
        Py_DECREF(former);
    }
    Py_RETURN_NONE;
}

/* A loop drops its iterator as it ends, by `break` or by an exception. */
static void cursor_dealloc(Cursor *self)
{
    if (self->message)
        message_leave((Message *)self->message, is_unwinding(), true);
    Py_XDECREF(self->message);
    object_free(self);
}

static PyMethodDef cursor_methods[] = {{"move", (PyCFunction)cursor_move, METH_O, NULL}, {0}};

PyType_Spec cursor_spec = {
    "tensorferry._native.Cursor", sizeof(Cursor), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_dealloc, cursor_dealloc}, {Py_tp_methods, cursor_methods}, {0}}};
