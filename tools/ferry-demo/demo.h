/* demo.h: the program behind tools/demo. A trainer takes a model to a server by each path in turn.
 *
 * The trainer forks one server for each broker, and directs it over a socket pair that carries no
 * tensor bytes. A time runs from the trainer's first call until the server holds the model, on the
 * clock that they share. A failure in any process ends them all. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "tensorferry.h"

#define TOUR_MAILBOX "mailbox/weights"
#define TOUR_PATIENCE_SECONDS 120

struct model {
    ferry_tensor *tensors; /* each points into `memory` */
    size_t count;
    char *memory;
    uint64_t bytes; /* of the tensors */
    uint64_t span;  /* of `memory`, with the padding between them */
};

enum order_kind {
    ORDER_RECEIVE, /* a message, which lies on `device` and holds the model XOR `salt` */
    ORDER_WAKE,    /* one byte on the socket pair */
    ORDER_TCP      /* the model's bytes on the TCP socket */
};

struct order {
    enum order_kind kind;
    ferry_device device;
    uint8_t salt;
};

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
#define MUST(call) ((call) < 0 ? die("%s", ferry_last_error()) : (void)0)

double now(void);

/** Memory whose pages have been touched. */
char *warm_memory(uint64_t bytes);

/** False if the other end has closed before the first byte. */
bool read_all(int fd, void *bytes, uint64_t count);
void write_all(int fd, const void *bytes, uint64_t count);

/** The tensors of a safetensors file or, if `path` is NULL, ResNet-50's with made-up values. Their
 * bytes are loaded only `with_bytes`. */
struct model model_load(const char *path, bool with_bytes);

/** The same tensors, described in other memory. Free `tensors`. */
struct model model_moved(const struct model *model, char *memory, ferry_device device);

/** Obey orders until `control` closes: say that it is ready, then say when the thing arrived. */
void serve(const char *socket, const struct model *model, int control, int tcp);

/* device.c: the trainer's own use of CUDA, on GPU 0. */

/** NULL if a GPU can be used, and otherwise why not. */
const char *device_absence(void);
char *device_memory(uint64_t bytes);
char *device_pinned_memory(uint64_t bytes);

/** Copy in either direction, and wait for it. */
void device_copy(void *to, const void *from, uint64_t bytes);
