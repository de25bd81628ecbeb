/* broker/io/listener.h: accepting on a socket without spinning when descriptors run out. */
#pragma once
#include "broker/io/loop.h"

struct listener;

/** Call `accepted` with each new connection, which is non-blocking and now the callee's. The
 * listener owns `fd`, also when it fails and returns NULL. */
struct listener *listener_create(struct loop *loop, int fd, void (*accepted)(void *context, int fd),
                                 void *context);
void listener_destroy(struct listener *listener);
