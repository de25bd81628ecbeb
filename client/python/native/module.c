/* client/python/native/module.c: the module's tables, and how its calls fail and wait. */
#include "client/python/native/native.h"

#include <math.h>

struct hooks hooks;
struct types types;
unsigned fork_count;

void *object_new(PyTypeObject *type)
{
    return PyType_GenericAlloc(type, 0);
}

void object_free(void *object)
{
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}

PyObject *raise_error(int rc, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    PyObject *sentence = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    PyObject *error =
        sentence ? PyObject_CallFunction(hooks.make_error, "iN", -rc, sentence) : NULL;
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

int look_up(PyObject *table, PyObject *key)
{
    PyObject *value = PyObject_GetItem(table, key);
    if (!value)
        return -1;
    int number = (int)PyLong_AsLong(value);
    Py_DECREF(value);
    return number;
}

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

int64_t attempt_until(const struct attempt *attempt)
{
    if (!attempt->patience)
        return FERRY_NOW;
    int64_t start = now();
    return attempt->deadline - start < attempt->patience ? attempt->deadline
                                                         : start + attempt->patience;
}

PyObject *attempt_result(const struct attempt *attempt, int rc)
{
    if (rc >= 0)
        Py_RETURN_TRUE;
    if (rc == -EINTR || (rc == -ETIMEDOUT && now() < attempt->deadline))
        Py_RETURN_NONE;
    return raise_error(rc, "%s", ferry_last_error());
}

static PyObject *native_deadline(PyObject *Py_UNUSED(module), PyObject *timeout)
{
    if (timeout == Py_None)
        return PyLong_FromLongLong(FERRY_FOREVER);
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred())
        return NULL;
    if (isnan(seconds))
        return raise_error(-EINVAL, "the timeout is NaN; give seconds, or None to wait for ever");
    return PyLong_FromLongLong(seconds > 0 ? ferry_deadline(seconds) : FERRY_NOW);
}

static PyObject *native_error(PyObject *Py_UNUSED(module), PyObject *args)
{
    int rc;
    if (!PyArg_ParseTuple(args, "i", &rc))
        return NULL;
    return PyObject_CallFunction(hooks.make_error, "iN", -rc,
                                 PyUnicode_FromFormat("%s", ferry_last_error()));
}

static PyObject *native_configure(PyObject *Py_UNUSED(module), PyObject *args)
{
    if (!PyArg_ParseTuple(args, "OOOOOOUS", &hooks.make_error, &hooks.exporters,
                          &hooks.torch_tables, &hooks.dtypes, &hooks.devices, &hooks.choose_stream,
                          &hooks.bare_name, &hooks.bare_metadata))
        return NULL;
    Py_INCREF(args); /* Never dropped: handles may be in use until the process ends. */
    Py_RETURN_NONE;
}

static PyObject *native_dtypes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *codes = PyDict_New();
    for (ferry_dtype dtype = FERRY_BOOL; codes && ferry_dtype_name(dtype); dtype++) {
        PyObject *code = PyLong_FromLong(dtype);
        if (!code || PyDict_SetItemString(codes, ferry_dtype_name(dtype), code) < 0)
            Py_CLEAR(codes);
        Py_XDECREF(code);
    }
    return codes;
}

static PyObject *native_load_numpy(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return numpy_load() < 0 ? NULL : Py_NewRef(Py_None);
}

static void count_fork(void)
{
    fork_count++;
}

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type ? PyModule_AddType(module, *type) : -1;
}

static PyMethodDef functions[] = {
    {"configure", native_configure, METH_VARARGS, NULL},
    {"connect", native_connect, METH_VARARGS, NULL},
    {"deadline", native_deadline, METH_O, NULL},
    {"dtypes", native_dtypes, METH_NOARGS, NULL},
    {"error", native_error, METH_VARARGS, NULL},
    {"flat_entries", native_flat_entries, METH_O, NULL},
    {"load_numpy", native_load_numpy, METH_NOARGS, NULL},
    {"view", native_view, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorferry._native",
                                        .m_size = -1, .m_methods = functions};

#define ADD_CONSTANT(module, name) PyModule_AddIntConstant(module, #name, FERRY_##name)

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (!module)
        return NULL;
    if (add_type(module, &connection_spec, &types.connection) ||
        add_type(module, &port_spec, &types.port) ||
        add_type(module, &ticket_spec, &types.ticket) ||
        add_type(module, &watch_spec, &types.watch) ||
        add_type(module, &message_spec, &types.message) ||
        add_type(module, &cursor_spec, &types.cursor) ||
        add_type(module, &view_spec, &types.view) ||
        PyModule_AddStringConstant(module, "VERSION", ferry_version()) ||
        ADD_CONSTANT(module, FOREVER) || ADD_CONSTANT(module, SPIN_NEVER) ||
        ADD_CONSTANT(module, RETAIN_NONE) || ADD_CONSTANT(module, LAZY) ||
        ADD_CONSTANT(module, ALL_VERSIONS) || ADD_CONSTANT(module, INSPECT) ||
        ADD_CONSTANT(module, LAND) || ADD_CONSTANT(module, SEND_GIFT) ||
        ADD_CONSTANT(module, SEND_REQUEST) || ADD_CONSTANT(module, SEND_NUMBERED) ||
        ADD_CONSTANT(module, IS_REQUEST) || ADD_CONSTANT(module, IS_WRITABLE) ||
        ADD_CONSTANT(module, IS_PARTIAL) || ADD_CONSTANT(module, WRITABLE_HOST) ||
        ADD_CONSTANT(module, WRITABLE_GPU) || ADD_CONSTANT(module, ACKNOWLEDGE) ||
        ADD_CONSTANT(module, REQUEUE) || ADD_CONSTANT(module, WAIT_RECV) ||
        ADD_CONSTANT(module, WAIT_SEND) || ADD_CONSTANT(module, WAIT_RECLAIM) ||
        ADD_CONSTANT(module, WAIT_REPLY) || ADD_CONSTANT(module, WAIT_READERS) ||
        ADD_CONSTANT(module, WAIT_FLUSH)) {
        Py_DECREF(module);
        return NULL;
    }
    pthread_atfork(NULL, NULL, count_fork);
    return module;
}
