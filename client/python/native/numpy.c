/* client/python/native/numpy.c: arrays made through NumPy's table of C functions, which is several
 * times faster than any Python call. The entries used here are the same in NumPy 1 and 2, so the
 * build needs no NumPy. With any other version, arrays come through the array interface instead. */
#include "client/python/native/native.h"

#include "client/python/native/interchange.h"

enum { API_VERSION = 0, API_ARRAY_TYPE = 2, API_NEW_FROM_DESCR = 94, API_SET_BASE = 282 };
#define NEWEST_MAJOR 2

PyTypeObject *numpy_array_type;

static bool is_loaded;
static PyObject *(*new_from_descr)(PyTypeObject *type, PyObject *descr, int ndim,
                                   const int64_t *shape, const int64_t *strides, void *data,
                                   int flags, PyObject *parent);
static int (*set_base)(PyObject *array, PyObject *base);
static PyObject *descrs[FERRY_FLOAT4_E2M1FN + 1];

static int load_from(PyObject *core)
{
    PyObject *capsule = PyObject_GetAttrString(core, "_ARRAY_API");
    void **table = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    Py_XDECREF(capsule);
    if (!table)
        return -1;
    if (((unsigned (*)(void))table[API_VERSION])() >> 24 > NEWEST_MAJOR)
        return 0;
    for (ferry_dtype dtype = FERRY_BOOL; dtype <= FERRY_FLOAT4_E2M1FN; dtype++)
        if (dtype_is_in_numpy(dtype) &&
            !(descrs[dtype] = PyObject_CallMethod(core, "dtype", "s", ferry_dtype_name(dtype))))
            return -1;
    new_from_descr = table[API_NEW_FROM_DESCR];
    set_base = table[API_SET_BASE];
    numpy_array_type = table[API_ARRAY_TYPE];
    return 0;
}

int numpy_load(void)
{
    if (is_loaded)
        return 0;
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (!numpy)
        return -1;
    bool is_version_1 = !PyObject_HasAttrString(numpy, "isdtype");
    Py_DECREF(numpy);
    PyObject *core = PyImport_ImportModule(is_version_1 ? "numpy.core._multiarray_umath"
                                                        : "numpy._core._multiarray_umath");
    if (!core || load_from(core) < 0)
        PyErr_Clear();
    Py_XDECREF(core);
    is_loaded = true;
    return 0;
}

static void keeper_destroy(PyObject *keeper)
{
    hold_drop(PyCapsule_GetPointer(keeper, "tensorferry.memory"));
}

PyObject *numpy_array(struct hold *hold, const ferry_tensor *tensor, bool writable)
{
    PyObject *keeper = PyCapsule_New(hold, "tensorferry.memory", keeper_destroy);
    if (!keeper)
        return NULL;
    hold_share(hold);
    PyObject *array =
        new_from_descr(numpy_array_type, Py_NewRef(descrs[tensor->dtype]), tensor->ndim,
                       tensor->shape, NULL, view_data(tensor), writable ? ARRAY_WRITABLE : 0, NULL);
    if (!array)
        Py_DECREF(keeper);
    else if (set_base(array, keeper) < 0)
        Py_CLEAR(array);
    return array;
}
