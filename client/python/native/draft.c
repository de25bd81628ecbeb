/* client/python/native/draft.c: making drafts, from shapes or from the caller's tensors. */
#include "client/python/native/native.h"

#define DEVICE_OF_SOURCE (-1)

static PyObject *draft_wrap(ferry_message *draft)
{
    Message *self = message_wrap(draft, NULL);
    if (self)
        self->is_draft = true;
    return (PyObject *)self;
}

/* ---- From shapes --------------------------------------------------------------------------- */

static int take_spec(ferry_tensor *tensor, PyObject *item)
{
    PyObject *spec = PyTuple_GetItem(item, 1);
    if (!spec || !(tensor->name = name_from_python(PyTuple_GetItem(item, 0))))
        return -1;
    Py_ssize_t fields = PyTuple_Check(spec) || PyList_Check(spec) ? PySequence_Size(spec) : 0;
    if (fields != 2 && fields != 3) {
        raise_error(-EINVAL,
                    "describe '%s' as (shape, dtype) or (shape, dtype, device), or use "
                    "client.pack() for tensors that exist",
                    tensor->name);
        return -1;
    }
    if (!(spec = PySequence_Tuple(spec)))
        return -1;
    int64_t shape[FERRY_DIMS_MAX];
    int ndim = shape_from_python(PyTuple_GetItem(spec, 0), shape);
    int dtype = ndim < 0 ? -1 : look_up(hooks.dtypes, PyTuple_GetItem(spec, 1));
    if (dtype >= 0 && fields == 3)
        tensor->device = look_up(hooks.devices, PyTuple_GetItem(spec, 2));
    Py_DECREF(spec);
    if (dtype < 0 || tensor->device < 0)
        return -1;

    int64_t *dims = PyMem_Malloc(ndim * sizeof *dims);
    if (!dims) {
        PyErr_NoMemory();
        return -1;
    }
    tensor->shape = memcpy(dims, shape, ndim * sizeof *dims);
    tensor->ndim = ndim;
    tensor->dtype = dtype;
    return 0;
}

static PyObject *draft_from_layout(Connection *self, const ferry_layout *layout,
                                   const struct attempt *attempt)
{
    struct connection *connection = connection_enter(self);
    if (!connection)
        return NULL;
    ferry_message *draft;
    int rc;
    WITHOUT_GIL(rc = ferry_draft(connection->client, layout, attempt_until(attempt), &draft));
    PyObject *result = rc < 0 ? attempt_result(attempt, rc) : draft_wrap(draft);
    connection_leave(connection);
    return result;
}

PyObject *connection_draft(Connection *self, PyObject *args)
{
    ferry_layout layout = {.size = sizeof layout};
    PyObject *specs, *items, *result = NULL;
    ferry_device device;
    struct attempt attempt;
    if (!PyArg_ParseTuple(args, "Oy#iLL", &specs, &layout.metadata, &layout.metadata_bytes, &device,
                          &attempt.deadline, &attempt.patience) ||
        !(items = PyMapping_Items(specs)))
        return NULL;
    layout.count = PyList_Size(items);
    ferry_tensor *tensors = PyMem_Calloc(layout.count + 1, sizeof *tensors);
    layout.tensors = tensors;
    size_t taken = 0;
    for (; tensors && taken < layout.count; taken++) {
        tensors[taken].device = device;
        if (take_spec(&tensors[taken], PyList_GetItem(items, taken)) < 0)
            break;
    }
    if (!tensors)
        PyErr_NoMemory();
    else if (taken == layout.count)
        result = draft_from_layout(self, &layout, &attempt);
    while (taken)
        PyMem_Free((void *)tensors[--taken].shape);
    PyMem_Free(tensors);
    Py_DECREF(items);
    return result;
}

/* ---- From tensors -------------------------------------------------------------------------- */

struct packing {
    ferry_client *client;
    ferry_device device;
    ferry_dtype float_dtype; /* what floats are converted to; 0 keeps them */
    int may_lend;
    bool lends;
};

static bool is_same_tensor(const ferry_tensor *a, const ferry_tensor *b)
{
    return a->data == b->data && a->dtype == b->dtype && a->device == b->device &&
           shapes_equal(a->shape, a->ndim, b->shape, b->ndim) && !a->strides == !b->strides &&
           (!a->strides || shapes_equal(a->strides, a->ndim, b->strides, b->ndim));
}

static uint64_t hash_tensor(const ferry_tensor *tensor)
{
    const uint64_t golden = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t hash = ((uintptr_t)tensor->data + tensor->dtype) * golden;
    for (int i = 0; i < tensor->ndim; i++)
        hash =
            (hash ^ tensor->shape[i] ^ (tensor->strides ? (uint64_t)tensor->strides[i] << 20 : 0)) *
            golden;
    return hash >> 32;
}

/* Set `same_as` for each source that repeats an earlier one, as tied weights do. */
static int find_ties(ferry_tensor *sources, size_t count)
{
    if (count < 2)
        return 0;
    size_t capacity = 4;
    while (capacity < 2 * count)
        capacity *= 2;
    uint32_t *table = PyMem_Calloc(capacity, sizeof *table);
    if (!table) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t i = 0; i < count; i++) {
        if (!sources[i].bytes)
            continue;
        size_t slot = hash_tensor(&sources[i]) & (capacity - 1);
        while (table[slot] && !is_same_tensor(&sources[table[slot] - 1], &sources[i]))
            slot = (slot + 1) & (capacity - 1);
        if (table[slot])
            sources[i].same_as = table[slot];
        else
            table[slot] = i + 1;
    }
    PyMem_Free(table);
    return 0;
}

static bool is_convertible(ferry_dtype dtype)
{
    return dtype == FERRY_FLOAT32 || dtype == FERRY_FLOAT16 || dtype == FERRY_BFLOAT16;
}

/* Decide where each tensor goes. A source that needs no copy loses its `data`. */
static void lay_out(struct packing *packing, ferry_tensor *sources, ferry_tensor *tensors,
                    size_t count)
{
    ferry_device asked = FERRY_HOST, pool = FERRY_HOST;
    for (size_t i = 0; i < count; i++) {
        ferry_tensor *source = &sources[i], *tensor = &tensors[i];
        uint64_t size;
        if (packing->device == DEVICE_OF_SOURCE && source->device != asked) {
            asked = source->device;
            pool = ferry_pool_size(packing->client, asked, &size) < 0 ? FERRY_HOST : asked;
        }
        *tensor = *source;
        tensor->strides = NULL;
        tensor->device = packing->device == DEVICE_OF_SOURCE ? pool : packing->device;
        if (packing->float_dtype && is_convertible(source->dtype))
            tensor->dtype = packing->float_dtype;

        if (packing->may_lend && source->bytes && !source->same_as && !source->strides &&
            tensor->dtype == source->dtype && tensor->device == source->device &&
            ferry_is_lendable(packing->client, source->data, source->bytes) > 0) {
            tensor->flags = FERRY_TENSOR_LEND;
            packing->lends = true;
        }
        if (tensor->flags || source->same_as)
            source->data = NULL;
    }
}

/* Returns only once the caller may drop or change the sources, on their stream if they have one. */
static int fill(ferry_message *draft, const ferry_tensor *sources, size_t count, void *stream,
                bool must_wait)
{
    int rc = ferry_fill(draft, sources, count, stream);
    return rc < 0 || !must_wait ? rc : ferry_synchronize(draft, FERRY_FOREVER);
}

static int pack(struct packing *packing, struct operands *operands, ferry_layout *layout,
                const struct attempt *attempt, ferry_message **draft)
{
    lay_out(packing, operands->tensors, (ferry_tensor *)layout->tensors, layout->count);
    int rc = ferry_draft(packing->client, layout, attempt_until(attempt), draft);
    if (rc < 0)
        return rc;
    rc = fill(*draft, operands->tensors, operands->count, operands->stream, operands->must_wait);
    if (rc < 0)
        ferry_release(*draft, operands->stream);
    return rc;
}

/* torch would hand a dropped tensor's memory to another, whether or not it is still on loan. */
static int pin_lent(Message *draft, const ferry_layout *layout, PyObject *exports)
{
    for (size_t i = 0; i < layout->count; i++) {
        const ferry_tensor *tensor = &layout->tensors[i];
        if (!tensor->flags || tensor->device == FERRY_HOST || !allocator_serves(tensor->data))
            continue;
        if (!draft->pinned && !(draft->pinned = PyList_New(0)))
            return -1;
        /* An assignment to `.data` takes the memory from a tensor, but not from its alias. */
        PyObject *export = PyList_GetItem(exports, i);
        PyObject *pin = PyCapsule_CheckExact(export) ? Py_NewRef(export)
                                                     : PyObject_CallMethod(export, "detach", NULL);
        int rc = pin ? PyList_Append(draft->pinned, pin) : -1;
        Py_XDECREF(pin);
        if (rc < 0)
            return -1;
    }
    return 0;
}

static PyObject *draft_from_operands(struct packing *packing, struct operands *operands,
                                     ferry_layout *layout, const struct attempt *attempt)
{
    layout->count = operands->count;
    if (!(layout->tensors = PyMem_Calloc(layout->count + 1, sizeof *layout->tensors)))
        return PyErr_NoMemory();
    ferry_message *draft;
    int rc;
    WITHOUT_GIL(rc = pack(packing, operands, layout, attempt, &draft));
    PyObject *result = rc < 0 ? attempt_result(attempt, rc) : draft_wrap(draft);
    if (rc >= 0 && result) {
        Message *message = (Message *)result;
        message->lends = packing->lends;
        if (operands->on_gpu)
            hold_set_stream(message->hold, operands->stream, operands->stream_owner);
        if (packing->lends && pin_lent(message, layout, operands->exports) < 0)
            Py_CLEAR(result);
    }
    PyMem_Free((void *)layout->tensors);
    return result;
}

static PyObject *draft_from_entries(struct connection *connection, struct packing *packing,
                                    PyObject *entries, ferry_layout *layout,
                                    const struct attempt *attempt)
{
    packing->client = connection->client;
    packing->may_lend &= connection->has_allocated;
    PyObject *result = NULL;
    struct operands operands;
    if (!operands_open(&operands, entries, false) && !find_ties(operands.tensors, operands.count))
        result = draft_from_operands(packing, &operands, layout, attempt);
    operands_close(&operands);
    return result;
}

PyObject *connection_pack(Connection *self, PyObject *args)
{
    ferry_layout layout = {.size = sizeof layout};
    struct packing packing = {0};
    struct attempt attempt;
    struct connection *connection;
    PyObject *entries;
    if (!PyArg_ParseTuple(args, "Oy#iipLL", &entries, &layout.metadata, &layout.metadata_bytes,
                          &packing.device, &packing.float_dtype, &packing.may_lend,
                          &attempt.deadline, &attempt.patience))
        return NULL;
    if (packing.float_dtype && !is_convertible(packing.float_dtype))
        return raise_error(-EINVAL, "tensors convert to float32, float16 or bfloat16, not to %s",
                           ferry_dtype_name(packing.float_dtype));
    if (!(connection = connection_enter(self)))
        return NULL;
    PyObject *result = draft_from_entries(connection, &packing, entries, &layout, &attempt);
    connection_leave(connection);
    return result;
}

static PyObject *bare_entries(PyObject *value, ferry_layout *layout)
{
    PyObject *exporter = PyObject_GetItem(hooks.exporters, (PyObject *)Py_TYPE(value));
    if (!exporter || exporter == Py_None)
        return exporter;
    Py_DECREF(exporter);
    layout->metadata = PyBytes_AsString(hooks.bare_metadata);
    layout->metadata_bytes = PyBytes_Size(hooks.bare_metadata);
    return Py_BuildValue("[(OO)]", hooks.bare_name, value);
}

PyObject *draft_from_plain_value(struct connection *connection, PyObject *value)
{
    ferry_layout layout = {.size = sizeof layout};
    PyObject *entries =
        PyDict_CheckExact(value) ? native_flat_entries(NULL, value) : bare_entries(value, &layout);
    if (!entries || entries == Py_None)
        return entries;
    struct packing packing = {.device = DEVICE_OF_SOURCE, .may_lend = true};
    PyObject *result = draft_from_entries(connection, &packing, entries, &layout,
                                          &(struct attempt){FERRY_FOREVER, 0});
    Py_DECREF(entries);
    return result;
}

/* ---- Filling again ------------------------------------------------------------------------- */

static PyObject *fill_by_name(struct hold *hold, struct operands *operands, bool cast)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(hold->message, &count);
    ferry_tensor *sources = PyMem_Calloc(count + 1, sizeof *sources);
    if (!sources)
        return PyErr_NoMemory();
    for (size_t i = 0; i < operands->count; i++) {
        const ferry_tensor *source = &operands->tensors[i];
        const ferry_tensor *tensor = message_match(hold->message, source, cast);
        if (!tensor) {
            PyMem_Free(sources);
            return NULL;
        }
        if (source->data != tensor->data || source->strides)
            sources[tensor - tensors] = *source;
    }
    if (operands->on_gpu)
        hold_set_stream(hold, operands->stream, operands->stream_owner);
    int rc;
    WITHOUT_GIL({
        pthread_mutex_lock(&hold->in_use);
        rc = fill(hold->message, sources, count, hold->stream, operands->must_wait);
        pthread_mutex_unlock(&hold->in_use);
    });
    PyMem_Free(sources);
    return rc < 0 ? raise_error(rc, "%s", ferry_last_error()) : Py_NewRef(Py_None);
}

PyObject *draft_fill(Message *self, PyObject *args)
{
    PyObject *entries;
    int cast;
    struct hold *hold;
    if (!PyArg_ParseTuple(args, "Op", &entries, &cast) || !(hold = message_enter(self)))
        return NULL;
    struct operands operands;
    PyObject *result =
        operands_open(&operands, entries, false) < 0 ? NULL : fill_by_name(hold, &operands, cast);
    operands_close(&operands);
    hold_drop(hold);
    return result;
}
