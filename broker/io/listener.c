/* broker/io/listener.c: see listener.h. One descriptor is kept spare, so that a caller who comes at
 * the limit can still be accepted and be told about it. */
#include "broker/io/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "broker/io/log.h"

#define ACCEPTS_PER_TURN 16
#define PAUSE_NS INT64_C(50000000)

struct listener {
    struct loop *loop;
    int fd, spare;
    struct watch *watch;
    struct timer *pause;
    void (*accepted)(void *context, int fd);
    void *context;
};

static void resume(void *context)
{
    struct listener *listener = context;
    loop_rewatch(listener->watch, POLLIN);
}

static void accept_some(void *context, short events)
{
    (void)events;
    struct listener *listener = context;
    if (listener->spare < 0)
        listener->spare = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0) {
            listener->accepted(listener->context, fd);
        } else if (errno == EAGAIN || i > 1) {
            return;
        } else if (errno == EMFILE && listener->spare >= 0) {
            close(listener->spare);
            listener->spare = -1;
        } else if (errno != ECONNABORTED && errno != EINTR) {
            log_warning("cannot accept connections (%s); raise ulimit -n, or LimitNOFILE",
                        strerror(errno));
            loop_rewatch(listener->watch, 0);
            loop_timer_set(listener->pause, loop_now(listener->loop) + PAUSE_NS);
            return;
        }
    }
}

struct listener *listener_create(struct loop *loop, int fd, void (*accepted)(void *context, int fd),
                                 void *context)
{
    struct listener *listener = malloc(sizeof *listener);
    if (!listener) {
        close(fd);
        return NULL;
    }
    *listener = (struct listener){
        .loop = loop,
        .fd = fd,
        .spare = fcntl(fd, F_DUPFD_CLOEXEC, 0),
        .watch = loop_watch(loop, fd, POLLIN, accept_some, listener),
        .pause = loop_timer(loop, resume, listener),
        .accepted = accepted,
        .context = context,
    };
    if (listener->watch && listener->pause)
        return listener;
    listener_destroy(listener);
    return NULL;
}

void listener_destroy(struct listener *listener)
{
    if (!listener)
        return;
    loop_unwatch(listener->watch);
    loop_timer_free(listener->pause);
    if (listener->spare >= 0)
        close(listener->spare);
    close(listener->fd);
    free(listener);
}
