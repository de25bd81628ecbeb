/* client/python/native/view.c: pool memory as other libraries' tensors.
 *
 * Every view and capsule shares a hold, so memory stays valid for as long as any tensor points into
 * it, whatever has been closed meanwhile. */
#include "client/python/native/native.h"

#include "client/python/native/interchange.h"

static const struct {
    uint8_t dlpack;
    char numpy; /* 0 where NumPy has no such type of its own */
} kinds[] = {
    [FERRY_BOOL] = {DL_BOOL, 'b'},
    [FERRY_UINT8] = {DL_UINT, 'u'},
    [FERRY_INT8] = {DL_INT, 'i'},
    [FERRY_UINT16] = {DL_UINT, 'u'},
    [FERRY_INT16] = {DL_INT, 'i'},
    [FERRY_UINT32] = {DL_UINT, 'u'},
    [FERRY_INT32] = {DL_INT, 'i'},
    [FERRY_UINT64] = {DL_UINT, 'u'},
    [FERRY_INT64] = {DL_INT, 'i'},
    [FERRY_FLOAT16] = {DL_FLOAT, 'f'},
    [FERRY_BFLOAT16] = {DL_BFLOAT, 0},
    [FERRY_FLOAT32] = {DL_FLOAT, 'f'},
    [FERRY_FLOAT64] = {DL_FLOAT, 'f'},
    [FERRY_COMPLEX32] = {DL_COMPLEX, 0},
    [FERRY_COMPLEX64] = {DL_COMPLEX, 'c'},
    [FERRY_COMPLEX128] = {DL_COMPLEX, 'c'},
    [FERRY_FLOAT8_E4M3FN] = {DL_FLOAT8_E4M3FN, 0},
    [FERRY_FLOAT8_E4M3FNUZ] = {DL_FLOAT8_E4M3FNUZ, 0},
    [FERRY_FLOAT8_E5M2] = {DL_FLOAT8_E5M2, 0},
    [FERRY_FLOAT8_E5M2FNUZ] = {DL_FLOAT8_E5M2FNUZ, 0},
    [FERRY_FLOAT8_E8M0FNU] = {DL_FLOAT8_E8M0FNU, 0},
    [FERRY_FLOAT6_E2M3FN] = {DL_FLOAT6_E2M3FN, 0},
    [FERRY_FLOAT6_E3M2FN] = {DL_FLOAT6_E3M2FN, 0},
    [FERRY_FLOAT4_E2M1FN] = {DL_FLOAT4_E2M1FN, 0},
};

#define DTYPE_END (sizeof kinds / sizeof *kinds)

ferry_dtype dtype_from_numpy(char kind, int bytes)
{
    for (ferry_dtype dtype = FERRY_BOOL; kind && dtype < DTYPE_END; dtype++)
        if (kinds[dtype].numpy == kind && ferry_dtype_bits(dtype) == 8u * bytes)
            return dtype;
    return 0;
}

ferry_dtype dtype_from_dlpack(unsigned code, unsigned bits)
{
    for (ferry_dtype dtype = FERRY_BOOL; dtype < DTYPE_END; dtype++)
        if (kinds[dtype].dlpack == code && ferry_dtype_bits(dtype) == bits)
            return dtype;
    return 0;
}

bool dtype_is_in_numpy(ferry_dtype dtype)
{
    return kinds[dtype].numpy;
}

/* ---- Holds --------------------------------------------------------------------------------- */

struct hold *hold_new(void)
{
    struct hold *hold = malloc(sizeof *hold);
    if (hold)
        *hold = (struct hold){.references = 1, .in_use = PTHREAD_MUTEX_INITIALIZER};
    else
        PyErr_NoMemory();
    return hold;
}

struct hold *hold_share(struct hold *hold)
{
    hold->references++;
    return hold;
}

void hold_drop(struct hold *hold)
{
    if (--hold->references)
        return;
    ferry_release(hold->message, hold->stream);
    if (hold->allocation)
        ferry_free(hold->client, hold->allocation, hold->stream);
    if (hold->owner && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(hold->owner);
        PyGILState_Release(state);
    }
    free(hold);
}

void hold_set_stream(struct hold *hold, void *stream, PyObject *owner)
{
    PyObject *former = hold->owner;
    hold->stream = stream;
    hold->has_stream = true;
    hold->owner = owner == Py_None ? NULL : Py_XNewRef(owner);
    Py_XDECREF(former);
}

void *view_data(const ferry_tensor *tensor)
{
    static _Alignas(FERRY_ALIGNMENT) char nothing[1];
    return tensor->data || tensor->device != FERRY_HOST ? tensor->data : nothing;
}

/* ---- DLPack -------------------------------------------------------------------------------- */

struct exported {
    union {
        struct dl_managed plain;
        struct dl_versioned versioned;
    };
    int64_t dims[]; /* the shape, then the strides */
};

static void plain_delete(struct dl_managed *managed)
{
    hold_drop(managed->context);
    free(managed);
}

static void versioned_delete(struct dl_versioned *managed)
{
    hold_drop(managed->context);
    free(managed);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void capsule_destroy(PyObject *capsule)
{
    if (PyCapsule_IsValid(capsule, DL_CAPSULE))
        plain_delete(PyCapsule_GetPointer(capsule, DL_CAPSULE));
    else if (PyCapsule_IsValid(capsule, DL_VERSIONED_CAPSULE))
        versioned_delete(PyCapsule_GetPointer(capsule, DL_VERSIONED_CAPSULE));
}

static PyObject *capsule_new(struct hold *hold, const ferry_tensor *tensor, bool versioned,
                             uint64_t flags)
{
    int ndim = tensor->ndim;
    struct exported *exported = malloc(sizeof *exported + 2 * sizeof(int64_t) * ndim);
    if (!exported)
        return PyErr_NoMemory();
    struct dl_tensor described = {
        .data = view_data(tensor),
        .device_type = tensor->device == FERRY_HOST ? DL_CPU : DL_CUDA,
        .device_id = tensor->device == FERRY_HOST ? 0 : tensor->device - FERRY_CUDA(0),
        .ndim = ndim,
        .code = kinds[tensor->dtype].dlpack,
        .bits = ferry_dtype_bits(tensor->dtype),
        .lanes = 1,
        .shape = exported->dims,
        .strides = exported->dims + ndim,
    };
    for (int i = 0; i < ndim; i++)
        described.shape[i] = tensor->shape[i];
    /* torch knows fp4 only as pairs. */
    if (tensor->dtype == FERRY_FLOAT4_E2M1FN && ndim && tensor->shape[ndim - 1] % 2 == 0) {
        described.lanes = 2;
        described.shape[ndim - 1] /= 2;
    }
    uint64_t stride = 1;
    for (int i = ndim - 1; i >= 0; i--) {
        described.strides[i] = (int64_t)stride;
        stride *= described.shape[i] ? described.shape[i] : 1;
    }

    if (versioned)
        exported->versioned = (struct dl_versioned){1, 1, hold, versioned_delete, flags, described};
    else
        exported->plain = (struct dl_managed){described, hold, plain_delete};
    PyObject *capsule =
        PyCapsule_New(exported, versioned ? DL_VERSIONED_CAPSULE : DL_CAPSULE, capsule_destroy);
    if (capsule)
        hold_share(hold);
    else
        free(exported);
    return capsule;
}

PyObject *view_capsule(struct hold *hold, const ferry_tensor *tensor)
{
    return capsule_new(hold, tensor, false, 0);
}

PyObject *native_view(PyObject *Py_UNUSED(module), PyObject *args)
{
    int64_t shape[FERRY_DIMS_MAX];
    ferry_tensor tensor = {.shape = shape};
    unsigned long long address;
    PyObject *dtype, *shape_object, *owner;
    if (!PyArg_ParseTuple(args, "KOOiO", &address, &dtype, &shape_object, &tensor.device, &owner))
        return NULL;
    int code = look_up(hooks.dtypes, dtype);
    struct hold *hold;
    if (code < 0 || (tensor.ndim = shape_from_python(shape_object, shape)) < 0 ||
        !(hold = hold_new()))
        return NULL;
    tensor.dtype = code;
    tensor.data = (void *)(uintptr_t)address;
    hold->owner = Py_NewRef(owner);
    PyObject *capsule = view_capsule(hold, &tensor);
    hold_drop(hold);
    return capsule;
}

/* ---- Views --------------------------------------------------------------------------------- */

typedef struct {
    PyObject base;
    struct hold *hold;
    ferry_tensor tensor;
    bool is_writable;
    struct array_interface interface;
    int64_t shape[FERRY_DIMS_MAX];
} View;

PyObject *view_new(struct hold *hold, const ferry_tensor *tensor, bool writable)
{
    View *self = object_new(types.view);
    if (!self)
        return NULL;
    self->hold = hold_share(hold);
    self->is_writable = writable;
    self->tensor = *tensor;
    self->tensor.shape = self->shape;
    for (int i = 0; i < tensor->ndim; i++)
        self->shape[i] = tensor->shape[i];
    return &self->base;
}

static void view_dealloc(View *self)
{
    hold_drop(self->hold);
    object_free(self);
}

/* A dtype that NumPy lacks is shown as unsigned integers of its size; a packed one, as bytes. */
static PyObject *view_array_struct(View *self, void *Py_UNUSED(closure))
{
    const ferry_tensor *tensor = &self->tensor;
    if (tensor->device != FERRY_HOST)
        return PyErr_Format(PyExc_TypeError, "this tensor is on a GPU; use message.numpy()");
    unsigned bits = ferry_dtype_bits(tensor->dtype);
    self->interface = (struct array_interface){
        .two = 2,
        .ndim = bits < 8 ? 1 : tensor->ndim,
        .kind = dtype_is_in_numpy(tensor->dtype) ? kinds[tensor->dtype].numpy : 'u',
        .item_bytes = bits < 8 ? 1 : bits / 8,
        .flags = ARRAY_CONTIGUOUS | ARRAY_ALIGNED | ARRAY_NATIVE |
                 (self->is_writable ? ARRAY_WRITABLE : 0),
        .shape = bits < 8 ? (intptr_t *)&self->tensor.bytes : self->shape,
        .data = view_data(tensor),
    };
    return PyCapsule_New(&self->interface, NULL, NULL);
}

static PyObject *view_dlpack_device(View *self, PyObject *Py_UNUSED(args))
{
    ferry_device device = self->tensor.device;
    return device == FERRY_HOST ? Py_BuildValue("ii", DL_CPU, 0)
                                : Py_BuildValue("ii", DL_CUDA, device - FERRY_CUDA(0));
}

/* The values are complete before a view is made, so the consumer's stream need wait for nothing. */
static PyObject *view_dlpack(View *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None, *copy = Py_None;
    int major = 0, minor;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOO", names, &stream, &version, &device,
                                     &copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)))
        return NULL;
    PyObject *own = view_dlpack_device(self, NULL);
    if (!own)
        return NULL;
    int is_here = device == Py_None ? 1 : PyObject_RichCompareBool(device, own, Py_EQ);
    Py_DECREF(own);
    if (is_here < 0)
        return NULL;
    if (!is_here || copy == Py_True)
        return PyErr_Format(PyExc_BufferError, "a view is not copied; use message.read_into()");
    return capsule_new(self->hold, &self->tensor, major >= 1, self->is_writable ? 0 : DL_READ_ONLY);
}

static PyObject *view_repr(View *self)
{
    PyObject *shape = shape_to_python(self->shape, self->tensor.ndim);
    if (!shape)
        return NULL;
    PyObject *text = PyUnicode_FromFormat("<tensorferry view of %s %R on %s>",
                                          ferry_dtype_name(self->tensor.dtype), shape,
                                          self->tensor.device == FERRY_HOST ? "the host" : "a GPU");
    Py_DECREF(shape);
    return text;
}

static PyMethodDef methods[] = {
    {"__dlpack__", (PyCFunction)(void (*)(void))view_dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
    {"__dlpack_device__", (PyCFunction)view_dlpack_device, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {{.name = "__array_struct__", .get = (getter)view_array_struct},
                                   {0}};

PyType_Spec view_spec = {"tensorferry._native.View", sizeof(View), 0, TYPE_FLAGS,
                         (PyType_Slot[]){{Py_tp_dealloc, view_dealloc},
                                         {Py_tp_repr, view_repr},
                                         {Py_tp_methods, methods},
                                         {Py_tp_getset, attributes},
                                         {0}}};
