/* client/python/native/operands.c: other libraries' tensors, described for this one.
 *
 * The package has an exporter for each type of tensor. It returns a DLPack capsule, a capsule of
 * NumPy's array interface, or (address, dtype, shape, strides, is_writable, owner) for host memory.
 * Capsules are only looked into, never consumed, so dropping them is all the cleaning up. The
 * usual tensors of NumPy and torch skip their exporters, which cost more than all the rest. */
#include "client/python/native/native.h"

#include "client/python/native/interchange.h"

/* An exporter's answer, in one form. Strides are in bytes. */
struct description {
    void *data;
    ferry_dtype dtype;
    ferry_device device;
    int ndim;
    bool has_strides, is_writable;
    int64_t shape[FERRY_DIMS_MAX], strides[FERRY_DIMS_MAX];
};

const char *name_from_python(PyObject *name)
{
    Py_ssize_t length = 0;
    const char *text = PyUnicode_Check(name) ? PyUnicode_AsUTF8AndSize(name, &length) : NULL;
    if (text && strlen(text) == (size_t)length)
        return text;
    PyErr_Clear();
    raise_error(-EINVAL, "%R cannot name a tensor; use valid Unicode text without NUL", name);
    return NULL;
}

int shape_from_python(PyObject *shape, int64_t *dims)
{
    PyObject *items = PySequence_Check(shape) ? PySequence_Tuple(shape) : PyTuple_Pack(1, shape);
    if (!items)
        return -1;
    Py_ssize_t ndim = PyTuple_Size(items);
    if (ndim > FERRY_DIMS_MAX) {
        raise_error(-EINVAL, "a tensor has at most %d dimensions, not %zd", FERRY_DIMS_MAX, ndim);
        ndim = -1;
    }
    for (Py_ssize_t i = 0; i < ndim; i++)
        if ((dims[i] = PyLong_AsLongLong(PyTuple_GetItem(items, i))) == -1 && PyErr_Occurred())
            ndim = -1;
    Py_DECREF(items);
    return (int)ndim;
}

PyObject *shape_to_python(const int64_t *dims, int ndim)
{
    if (ndim && !dims)
        Py_RETURN_NONE;
    PyObject *shape = PyTuple_New(ndim);
    for (int i = 0; shape && i < ndim; i++) {
        PyObject *dim = PyLong_FromLongLong(dims[i]);
        if (!dim || PyTuple_SetItem(shape, i, dim) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

bool shapes_equal(const int64_t *a, int a_ndim, const int64_t *b, int b_ndim)
{
    return a_ndim == b_ndim && (!a_ndim || !memcmp(a, b, a_ndim * sizeof *a));
}

int64_t tensor_bytes(const ferry_tensor *tensor)
{
    int64_t bits = ferry_dtype_bits(tensor->dtype);
    for (int i = 0; i < tensor->ndim; i++)
        if (tensor->shape[i] < 0 || __builtin_mul_overflow(bits, tensor->shape[i], &bits))
            return -1;
    return bits / 8 + (bits % 8 != 0);
}

static int refuse(const char *name, const char *reason)
{
    raise_error(-EINVAL, "tensor '%s' %s", name, reason);
    return -1;
}

static bool is_row_major(const struct description *found, int64_t item_bytes)
{
    uint64_t expected = item_bytes;
    bool matches = true;
    for (int i = found->ndim - 1; i >= 0; i--) {
        if (!found->shape[i])
            return true;
        matches &= found->shape[i] == 1 || (uint64_t)found->strides[i] == expected;
        expected *= found->shape[i];
    }
    return matches;
}

static int take_dims(struct description *found, const char *name, int ndim, const int64_t *shape,
                     const int64_t *strides, int64_t stride_unit)
{
    if (ndim < 0 || ndim > FERRY_DIMS_MAX)
        return refuse(name, "has more than " Py_STRINGIFY(FERRY_DIMS_MAX) " dimensions");
    found->ndim = ndim;
    found->has_strides = strides;
    for (int i = 0; i < ndim; i++) {
        found->shape[i] = shape[i];
        found->strides[i] = strides ? strides[i] * stride_unit : 0;
    }
    return 0;
}

static int describe_dlpack(struct description *found, const char *name,
                           const struct dl_tensor *tensor)
{
    if (tensor->device_type == DL_CPU || tensor->device_type == DL_CUDA_HOST)
        found->device = FERRY_HOST;
    else if (tensor->device_type == DL_CUDA || tensor->device_type == DL_CUDA_MANAGED)
        found->device = FERRY_CUDA(tensor->device_id);
    else
        return refuse(name, "is neither in host memory nor on a CUDA device; move it to one");

    found->dtype = dtype_from_dlpack(tensor->code, tensor->bits);
    bool is_paired = found->dtype == FERRY_FLOAT4_E2M1FN && tensor->lanes == 2;
    if (!found->dtype || (!is_paired && (tensor->lanes != 1 || tensor->bits < 8)))
        return refuse(name, "has a dtype that cannot be sent; view it as integers");
    found->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    if (take_dims(found, name, tensor->ndim, tensor->shape, tensor->strides,
                  tensor->bits * tensor->lanes / 8) < 0)
        return -1;
    if (is_paired) {
        if (!found->ndim || (found->has_strides && !is_row_major(found, 1)))
            return refuse(name, "is packed, so it must be contiguous and have a dimension");
        found->has_strides = false;
        found->shape[found->ndim - 1] *= 2;
    }
    return 0;
}

static int describe_array(struct description *found, const char *name,
                          const struct array_interface *array)
{
    found->dtype = dtype_from_numpy(array->kind, array->item_bytes);
    if (!found->dtype || !(array->flags & ARRAY_NATIVE))
        return refuse(name, "has a dtype that cannot be sent; view it as integers");
    found->data = array->data;
    found->is_writable = array->flags & ARRAY_WRITABLE;
    return take_dims(found, name, array->ndim, array->shape, array->strides, 1);
}

static int describe_tuple(struct description *found, PyObject *export)
{
    unsigned long long address;
    int is_writable;
    PyObject *shape, *strides, *owner;
    if (!PyArg_ParseTuple(export, "KiOOpO", &address, &found->dtype, &shape, &strides, &is_writable,
                          &owner))
        return -1;
    found->data = (void *)(uintptr_t)address;
    found->is_writable = is_writable;
    found->has_strides = true;
    found->ndim = shape_from_python(shape, found->shape);
    return found->ndim < 0 || shape_from_python(strides, found->strides) < 0 ? -1 : 0;
}

static int describe(struct description *found, const char *name, PyObject *export)
{
    if (PyTuple_Check(export))
        return describe_tuple(found, export);
    if (PyCapsule_IsValid(export, NULL))
        return describe_array(found, name, PyCapsule_GetPointer(export, NULL));
    if (PyCapsule_IsValid(export, DL_CAPSULE))
        return describe_dlpack(found, name, PyCapsule_GetPointer(export, DL_CAPSULE));
    if (!PyCapsule_IsValid(export, DL_VERSIONED_CAPSULE))
        return refuse(name, "gave something other than a DLPack capsule");
    const struct dl_versioned *managed = PyCapsule_GetPointer(export, DL_VERSIONED_CAPSULE);
    if (managed->major != 1)
        return refuse(name, "comes in a version of DLPack other than 1");
    found->is_writable = !(managed->flags & (DL_READ_ONLY | DL_IS_COPIED));
    return describe_dlpack(found, name, &managed->tensor);
}

/* An exporter knows what is wrong with a tensor, and only this file knows which tensor it is. */
static void name_the_culprit(const char *name)
{
    if (!PyErr_ExceptionMatches(PyExc_BufferError))
        return;
    PyObject *type, *reason, *traceback;
    PyErr_Fetch(&type, &reason, &traceback);
    PyErr_NormalizeException(&type, &reason, &traceback);
    raise_error(-EINVAL, "tensor '%s': %S", name, reason);
    Py_XDECREF(type);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
}

/* NULL with no exception for an array whose dtype takes its exporter. */
static PyObject *export_plain_array(PyObject *leaf)
{
    static PyObject *attribute;
    if (!attribute && !(attribute = PyUnicode_InternFromString("__array_struct__")))
        return NULL;
    PyObject *export = PyObject_GetAttr(leaf, attribute);
    const struct array_interface *array = export ? PyCapsule_GetPointer(export, NULL) : NULL;
    if (!array || !(array->flags & ARRAY_NATIVE) ||
        !dtype_from_numpy(array->kind, array->item_bytes))
        Py_CLEAR(export);
    return export;
}

static PyObject *export_leaf(PyObject *leaf, const char *name, bool writing)
{
    if (Py_TYPE(leaf) == numpy_array_type) {
        PyObject *export = export_plain_array(leaf);
        if (export || PyErr_Occurred())
            return export;
    }
    PyObject *exporter = PyObject_GetItem(hooks.exporters, (PyObject *)Py_TYPE(leaf));
    if (!exporter)
        return NULL;
    PyObject *export =
        exporter == Py_None
            ? PyErr_Format(PyExc_TypeError, "'%s' is no tensor, but a %R", name, Py_TYPE(leaf))
            : PyObject_CallFunctionObjArgs(exporter, leaf, writing ? Py_True : Py_False, NULL);
    Py_DECREF(exporter);
    if (!export)
        name_the_culprit(name);
    return export;
}

static const struct dl_exchange *torch_table(PyTypeObject *type)
{
    PyObject *capsule = PyDict_GetItem(hooks.torch_tables, (PyObject *)type);
    const struct dl_exchange *table = capsule && PyCapsule_IsValid(capsule, DL_EXCHANGE_CAPSULE)
                                          ? PyCapsule_GetPointer(capsule, DL_EXCHANGE_CAPSULE)
                                          : NULL;
    return table && table->major == 1 && table->describe ? table : NULL;
}

/* False for a tensor that takes its exporter. DLPack cannot say "conjugate" or "negative". */
static bool describe_plain_torch(PyObject *leaf, struct dl_tensor *tensor)
{
    static PyObject *method;
    const struct dl_exchange *table = torch_table(Py_TYPE(leaf));
    if (!table)
        return false;
    if (!method)
        method = PyUnicode_InternFromString("is_neg");
    PyObject *is_negative = method ? PyObject_CallMethodObjArgs(leaf, method, NULL) : NULL;
    bool is_plain =
        is_negative == Py_False && !table->describe(leaf, tensor) && tensor->code != DL_COMPLEX;
    Py_XDECREF(is_negative);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return is_plain;
}

/* Another thread may assign to a tensor's `.data` during the copy, which frees its storage. Device
 * memory only goes back to torch's cache, to be used again in stream order. */
static int keep_torch(PyObject *leaf, const struct description *found, PyObject *exports)
{
    static PyObject *method;
    if (found->device != FERRY_HOST)
        return PyList_Append(exports, leaf);
    if (!method && !(method = PyUnicode_InternFromString("untyped_storage")))
        return -1;
    PyObject *storage = PyObject_CallMethodObjArgs(leaf, method, NULL);
    int rc = storage ? PyList_Append(exports, storage) : -1;
    Py_XDECREF(storage);
    return rc;
}

/* Describe `leaf`, and add to `exports` what keeps its memory alive. */
static int describe_leaf(struct description *found, const char *name, PyObject *leaf, bool writing,
                         PyObject *exports)
{
    found->device = FERRY_HOST;
    found->is_writable = true;
    struct dl_tensor tensor;
    if (describe_plain_torch(leaf, &tensor))
        return describe_dlpack(found, name, &tensor) < 0 ? -1 : keep_torch(leaf, found, exports);
    PyObject *export = PyErr_Occurred() ? NULL : export_leaf(leaf, name, writing);
    int rc = export && !PyList_Append(exports, export) ? describe(found, name, export) : -1;
    Py_XDECREF(export);
    return rc;
}

static int take_place(ferry_tensor *tensor, PyObject *entry, int64_t *dims)
{
    int64_t given[FERRY_DIMS_MAX];
    for (int which = 0; which < 2; which++) {
        int ndim = shape_from_python(PyTuple_GetItem(entry, 2 + which), given);
        if (ndim < 0)
            return -1;
        if (ndim != tensor->ndim)
            return refuse(tensor->name, "needs a global shape and offset of its own length");
        memcpy(dims + which * ndim, given, ndim * sizeof *dims);
    }
    tensor->global_shape = dims;
    tensor->global_offset = dims + tensor->ndim;
    return 0;
}

/* `shape` owns one array, which also holds the strides and the place in a global tensor. */
static int take_tensor(ferry_tensor *tensor, PyObject *entry, const struct description *found,
                       bool writing)
{
    int ndim = found->ndim;
    int64_t *dims = PyMem_Malloc(4 * sizeof *dims * ndim);
    if (!dims) {
        PyErr_NoMemory();
        return -1;
    }
    tensor->shape = memcpy(dims, found->shape, ndim * sizeof *dims);
    tensor->ndim = ndim;
    tensor->data = found->data;
    tensor->dtype = found->dtype;
    tensor->device = found->device;
    if (found->has_strides && !is_row_major(found, ferry_dtype_bits(found->dtype) / 8))
        tensor->strides = memcpy(dims + ndim, found->strides, ndim * sizeof *dims);

    int64_t bytes = tensor_bytes(tensor);
    if (bytes < 0)
        return refuse(tensor->name, "is larger than any memory");
    tensor->bytes = bytes;
    if (bytes && !tensor->data)
        return refuse(tensor->name, "has no memory of its own; make it an ordinary tensor");
    if (writing && !found->is_writable)
        return refuse(tensor->name, "is read-only, so nothing can be read into it");
    for (int i = 0; writing && tensor->strides && i < ndim; i++)
        if (!tensor->strides[i] && tensor->shape[i] > 1)
            return refuse(tensor->name, "is broadcast, so nothing can be read into it");
    return PyTuple_Size(entry) == 4 ? take_place(tensor, entry, dims + 2 * ndim) : 0;
}

/* Ask the package once, showing it a tensor wherever the library or the GPU changes. */
static int choose_stream(struct operands *operands, PyObject *entries)
{
    PyObject *samples = PyList_New(0), *choice = NULL;
    const PyTypeObject *last_type = NULL;
    ferry_device last_device = FERRY_HOST;
    for (size_t i = 0; samples && i < operands->count; i++) {
        PyObject *leaf = PyTuple_GetItem(PyList_GetItem(entries, i), 1);
        ferry_device device = operands->tensors[i].device;
        if (device == FERRY_HOST || (device == last_device && Py_TYPE(leaf) == last_type))
            continue;
        last_device = device;
        last_type = Py_TYPE(leaf);
        if (PyList_Append(samples, leaf) < 0)
            Py_CLEAR(samples);
    }
    if (samples)
        choice = PyObject_CallFunctionObjArgs(hooks.choose_stream, samples, NULL);
    Py_XDECREF(samples);

    unsigned long long stream;
    PyObject *owner;
    int must_wait,
        is_chosen = choice && PyArg_ParseTuple(choice, "KOp", &stream, &owner, &must_wait);
    if (is_chosen) {
        operands->stream = (void *)(uintptr_t)stream;
        operands->stream_owner = Py_NewRef(owner);
        operands->must_wait = must_wait;
    }
    Py_XDECREF(choice);
    return is_chosen ? 0 : -1;
}

int operands_open(struct operands *operands, PyObject *entries, bool writing)
{
    *operands = (struct operands){0};
    Py_ssize_t count = PyList_Size(entries);
    if (count < 0 || !(operands->exports = PyList_New(0)))
        return -1;
    if (!(operands->tensors = PyMem_Calloc(count + 1, sizeof *operands->tensors))) {
        PyErr_NoMemory();
        return -1;
    }
    operands->count = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        ferry_tensor *tensor = &operands->tensors[i];
        PyObject *entry = PyList_GetItem(entries, i), *leaf = PyTuple_GetItem(entry, 1);
        if (!leaf || !(tensor->name = name_from_python(PyTuple_GetItem(entry, 0))))
            return -1;
        struct description found;
        if (describe_leaf(&found, tensor->name, leaf, writing, operands->exports) < 0 ||
            take_tensor(tensor, entry, &found, writing) < 0)
            return -1;
        operands->on_gpu |= tensor->device != FERRY_HOST;
    }
    return operands->on_gpu ? choose_stream(operands, entries) : 0;
}

void operands_close(struct operands *operands)
{
    for (size_t i = 0; i < operands->count; i++)
        PyMem_Free((void *)operands->tensors[i].shape);
    PyMem_Free(operands->tensors);
    Py_XDECREF(operands->exports);
    Py_XDECREF(operands->stream_owner);
}

/* A mapping's items if they are all names and tensors, which is the common case; else None. */
PyObject *native_flat_entries(PyObject *Py_UNUSED(module), PyObject *mapping)
{
    PyObject *entries = PyMapping_Items(mapping);
    if (!entries)
        return NULL;
    PyTypeObject *known = NULL;
    bool is_flat = true;
    for (Py_ssize_t i = 0, count = PyList_Size(entries); is_flat && i < count; i++) {
        PyObject *entry = PyList_GetItem(entries, i), *leaf = PyTuple_GetItem(entry, 1);
        if (leaf && Py_TYPE(leaf) != known) {
            known = Py_TYPE(leaf);
            PyObject *exporter = PyObject_GetItem(hooks.exporters, (PyObject *)known);
            is_flat = exporter && exporter != Py_None;
            Py_XDECREF(exporter);
        }
        is_flat = is_flat && leaf && PyUnicode_Check(PyTuple_GetItem(entry, 0));
    }
    if (is_flat)
        return entries;
    Py_DECREF(entries);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
