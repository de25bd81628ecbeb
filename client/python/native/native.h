/* client/python/native/native.h: what the files of the extension tensorferry._native share.
 *
 * The extension owns the library's handles and everything that is done once per tensor. The package
 * around it owns the names, the defaults and the waiting: a call here makes one bounded attempt
 * without the GIL, and returns None if it is worth making again.
 *
 * No mutex is held while the GIL is being taken, so any of them may be taken with or without it.
 * Whatever a call uses without the GIL it holds a reference to, so closing is safe at any time. */
#pragma once
#include <Python.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "common/list.h"
#include "tensorferry.h"

/* ---- module.c ------------------------------------------------------------------------------ */

/* Set by the package. Each table is a dict that fills itself. */
extern struct hooks {
    PyObject *make_error;    /* (errno, sentence) -> an exception */
    PyObject *exporters;     /* type -> (tensor, writing) -> its description; None for no tensor */
    PyObject *torch_tables;  /* type -> DLPack's table, for torch's types that may use it */
    PyObject *dtypes;        /* whatever names a dtype -> its ferry_dtype */
    PyObject *devices;       /* whatever names a device -> its ferry_device */
    PyObject *choose_stream; /* [GPU tensors] -> (stream, its owner, whether to wait for it) */
    PyObject *bare_name, *bare_metadata; /* of a tensor that is sent by itself */
} hooks;

extern struct types {
    PyTypeObject *connection, *port, *ticket, *watch, *message, *cursor, *view;
} types;

extern PyType_Spec connection_spec, port_spec, ticket_spec, watch_spec, message_spec, cursor_spec,
    view_spec;

#define TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

/* How many forks lie between the process that imported this and the present one. */
extern unsigned fork_count;

/** A zeroed instance, or NULL. */
void *object_new(PyTypeObject *type);

/** The end of every tp_dealloc. */
void object_free(void *object);

/** Raise the package's exception for the negative errno `rc`, and return NULL. */
PyObject *raise_error(int rc, const char *format, ...);

/** `table[key]` as an int; -1 with an exception. */
int look_up(PyObject *table, PyObject *key);

/* The caller's deadline, and how many nanoseconds this one attempt may take. */
struct attempt {
    long long deadline, patience;
};

int64_t attempt_until(const struct attempt *attempt);

/** What a call returns for `rc`: True, None to be called again, or NULL with an exception. */
PyObject *attempt_result(const struct attempt *attempt, int rc);

#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        statement;                                                                                 \
        PyEval_RestoreThread(saved_thread);                                                        \
    } while (0)

/* ---- connection.c -------------------------------------------------------------------------- */

/* A client, which is disconnected once it is closed and no call or port uses it. */
struct connection {
    atomic_size_t references;
    ferry_client *client;
    bool has_allocated; /* else nothing can be lent, and nobody need ask */
};

typedef struct {
    PyObject base;
    struct connection *connection; /* NULL once closed */
} Connection;

/** A new reference, or NULL with an exception if the client is closed. */
struct connection *connection_enter(Connection *self);

/** Drop a reference. Needs no GIL. */
void connection_leave(struct connection *connection);

PyObject *native_connect(PyObject *module, PyObject *args);

/* ---- allocator.c --------------------------------------------------------------------------- */

PyObject *connection_serve_torch(Connection *self, PyObject *args);

/** Whether torch's caching allocator, rather than a hold, decides when `memory` is reused. */
bool allocator_serves(const void *memory);

/* ---- view.c -------------------------------------------------------------------------------- */

/* Memory that views point into: a message, an allocation, or whatever `owner` keeps alive. The
 * last reference gives it back, on any thread, with or without the GIL. */
struct hold {
    atomic_size_t references;
    pthread_mutex_t in_use; /* around calls that change the message */
    ferry_message *message;
    ferry_client *client; /* of the allocation, which keeps it valid even once disconnected */
    void *allocation;
    void *stream;    /* the memory is in use until this stream gets here */
    PyObject *owner; /* of the stream, or of foreign memory; may be NULL */
    bool has_stream; /* even if that is the default one */
};

/** A hold on nothing yet, or NULL with an exception. */
struct hold *hold_new(void);
struct hold *hold_share(struct hold *hold);
void hold_drop(struct hold *hold);
void hold_set_stream(struct hold *hold, void *stream, PyObject *owner);

/** Its `data`, but never NULL on the host, where consumers take that as a call to allocate. */
void *view_data(const ferry_tensor *tensor);

/** An object with DLPack and NumPy's array interface. */
PyObject *view_new(struct hold *hold, const ferry_tensor *tensor, bool writable);

/** A DLPack capsule without a version, which every torch takes. */
PyObject *view_capsule(struct hold *hold, const ferry_tensor *tensor);

/** The dtype that NumPy describes with this kind and size; 0 if there is none. */
ferry_dtype dtype_from_numpy(char kind, int bytes);
ferry_dtype dtype_from_dlpack(unsigned code, unsigned bits);
bool dtype_is_in_numpy(ferry_dtype dtype);

PyObject *native_view(PyObject *module, PyObject *args);

/* ---- numpy.c ------------------------------------------------------------------------------- */

/* NULL until numpy_load(), and afterwards too if this is not a NumPy that it knows. */
extern PyTypeObject *numpy_array_type;

/** Import NumPy; -1 with an exception if there is none. */
int numpy_load(void);
PyObject *numpy_array(struct hold *hold, const ferry_tensor *tensor, bool writable);

/* ---- operands.c ---------------------------------------------------------------------------- */

/* The caller's tensors, described for the library and kept alive until operands_close(). */
struct operands {
    ferry_tensor *tensors;
    size_t count;
    PyObject *exports; /* a list of what keeps each tensor's memory alive */
    void *stream;
    PyObject *stream_owner;
    bool on_gpu;
    bool must_wait; /* their memory may change as soon as the call returns, whatever the stream */
};

/** Describe a list of (name, tensor) or (name, tensor, global_shape, offset). Close the operands
 * whether or not this fails. */
int operands_open(struct operands *operands, PyObject *entries, bool writing);
void operands_close(struct operands *operands);

/** A tensor's name, which lives as long as `name`; NULL with an exception. */
const char *name_from_python(PyObject *name);

/** Read an integer or a sequence of them into FERRY_DIMS_MAX places. How many; -1 on failure. */
int shape_from_python(PyObject *shape, int64_t *dims);
PyObject *shape_to_python(const int64_t *dims, int ndim);
bool shapes_equal(const int64_t *a, int a_ndim, const int64_t *b, int b_ndim);

/** The size of a tensor's elements together; -1 if a dimension is negative or it overflows. */
int64_t tensor_bytes(const ferry_tensor *tensor);

PyObject *native_flat_entries(PyObject *module, PyObject *mapping);

/* ---- port.c and watch.c -------------------------------------------------------------------- */

/* A sender or a receiver. `lock` makes it one thread's at a time, with its tickets and loans. */
typedef struct {
    PyObject base;
    pthread_mutex_t lock;
    ferry_sender *sender;
    ferry_receiver *receiver;
    struct list watches; /* that are not ready yet */
    int fd;              /* a duplicate of the one that ferry_arm() names, or -1 */
    atomic_bool is_contended, has_gpu_sends;
    unsigned fork_count;
    /* Under the GIL. */
    struct connection *connection; /* NULL once closed */
    struct list unsettled;
} Port;

typedef struct {
    PyObject base;
    ferry_ticket *ticket; /* under the port's lock; NULL once released */
    Port *port;
} Ticket;

/** Raise and return -1 if the port is from before a fork, when not even its lock is of use. */
int port_check(Port *port);
void port_lock(Port *port);

/** Unlock, after arming the watches again, since any call may have used up their wake-up. */
void port_unlock(Port *port);

/** Locked. Ring the bell of each watch that is ready, and arm the others. */
int watches_arm(Port *port);

PyObject *connection_open(Connection *self, PyObject *args);
PyObject *port_watch(Port *self, PyObject *args);
PyObject *port_disarm(Port *self, PyObject *args);
PyObject *draft_reclaim(PyObject *self, PyObject *args);

/* ---- message.c and draft.c ----------------------------------------------------------------- */

/* A draft or a received message. All of it is under the GIL. */
typedef struct {
    PyObject base;
    struct hold *hold; /* NULL once released */
    Port *port;        /* that received it */
    struct list unsettled;
    PyObject *pinned; /* a list of lent tensors that must outlive the loan, or NULL */
    uint32_t made_writable;
    bool is_draft, is_read, lends;
} Message;

/** Take over `message`, and release it on failure. `port` is NULL for drafts and replies. */
Message *message_wrap(ferry_message *message, Port *port);

/** A new reference to its hold, or NULL with an exception if it has been released. */
struct hold *message_enter(Message *self);

/** Settle a received message, unless that has been done. */
int message_settle(Message *self, ferry_outcome outcome);

/** Settle it as far as leaving it behind implies. A request is done only with its reply. */
void message_leave(Message *self, bool has_failed, bool is_done);

/** The message's tensor that `operand` names, if it has that dtype or `cast` allows another. */
const ferry_tensor *message_match(ferry_message *message, const ferry_tensor *operand, bool cast);

PyObject *connection_draft(Connection *self, PyObject *args);
PyObject *connection_pack(Connection *self, PyObject *args);

/** Pack a tensor or a flat dict of them, if there is room now. None for any other value. */
PyObject *draft_from_plain_value(struct connection *connection, PyObject *value);

PyObject *draft_fill(Message *self, PyObject *args);
