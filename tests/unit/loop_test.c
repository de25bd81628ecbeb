/* The event loop's promises, on both of its pollers. */
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "broker/io/loop.h"
#include "common/crowding.h"

#define MILLISECOND INT64_C(1000000)
#define MANY 700 /* more than the ring and its completions hold */
#define POSTS 20000

static struct loop *loop;

static int create_loop(void **state)
{
    loop = NULL;
    loop_create(*(enum loop_kind *)*state, &loop);
    return 0;
}

static int destroy_loop(void **state)
{
    (void)state;
    if (loop)
        loop_destroy(loop);
    return 0;
}

#define begin(state)                                                                               \
    do {                                                                                           \
        (void)(state);                                                                             \
        if (!loop)                                                                                 \
            skip();                                                                                \
    } while (0)

#define turn_until(condition)                                                                      \
    do {                                                                                           \
        int64_t limit = loop_now(loop) + 30000 * MILLISECOND;                                      \
        while (!(condition)) {                                                                     \
            loop_turn(loop, limit);                                                                \
            assert_true(loop_now(loop) < limit);                                                   \
        }                                                                                          \
    } while (0)

static unsigned turn_for(int64_t nanoseconds)
{
    unsigned turns = 0;
    for (int64_t end = loop_now(loop) + nanoseconds; loop_now(loop) < end; turns++)
        loop_turn(loop, end);
    return turns;
}

static void count_event(void *context, short events)
{
    (void)events;
    ++*(unsigned *)context;
}

static void a_descriptor_is_reported_for_as_long_as_it_is_ready_and_wanted(void **state)
{
    begin(state);
    int bell = eventfd(0, 0);
    unsigned calls = 0;
    struct watch *watch = loop_watch(loop, bell, POLLIN, count_event, &calls);
    turn_for(MILLISECOND);
    assert_int_equal(calls, 0);
    loop_rewatch(watch, POLLOUT);
    turn_until(calls == 3);
    loop_rewatch(watch, POLLIN);
    turn_for(MILLISECOND);
    assert_int_equal(calls, 3);
    eventfd_write(bell, 1);
    turn_until(calls == 6);
    loop_unwatch(watch);
    close(bell);
}

static void a_watched_socket_really_closes(void **state)
{
    begin(state);
    int pair[2];
    unsigned calls = 0, hang_ups = 0;
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), 0);
    struct watch *near = loop_watch(loop, pair[0], POLLIN, count_event, &calls);
    struct watch *far = loop_watch(loop, pair[1], 0, count_event, &hang_ups);
    turn_for(MILLISECOND);
    loop_unwatch(near);
    close(pair[0]);
    turn_until(hang_ups);
    assert_int_equal(calls, 0);
    loop_unwatch(far);
    close(pair[1]);
}

static struct watch *watches[MANY];

static void remove_all(void *context, short events)
{
    count_event(context, events);
    for (size_t i = 0; i < MANY; i++)
        loop_unwatch(watches[i]);
}

static void a_callback_may_remove_watches_whose_events_are_pending(void **state)
{
    begin(state);
    int bells[MANY];
    unsigned calls = 0;
    for (size_t i = 0; i < MANY; i++) {
        bells[i] = eventfd(1, 0);
        watches[i] = loop_watch(loop, bells[i], POLLIN, remove_all, &calls);
    }
    turn_until(calls);
    turn_for(MILLISECOND);
    assert_int_equal(calls, 1);
    for (size_t i = 0; i < MANY; i++)
        close(bells[i]);
}

static unsigned served;

static void count_first_event(void *context, short events)
{
    served += !*(unsigned *)context;
    count_event(context, events);
}

static void busy_descriptors_starve_no_other(void **state)
{
    begin(state);
    int bells[MANY];
    unsigned calls[MANY] = {0};
    served = 0;
    for (size_t i = 0; i < MANY; i++) {
        bells[i] = eventfd(1, 0);
        watches[i] = loop_watch(loop, bells[i], POLLIN, count_first_event, &calls[i]);
    }
    turn_until(served == MANY);
    for (size_t i = 0; i < MANY; i++) {
        loop_unwatch(watches[i]);
        close(bells[i]);
    }
}

static int64_t last_due;

static void check_timer(void *context)
{
    int64_t due = *(int64_t *)context;
    assert_true(due >= last_due && due <= loop_now(loop));
    last_due = due;
    served++;
}

static void timers_fire_once_in_order_and_never_early(void **state)
{
    begin(state);
    struct timer *timers[MANY];
    int64_t due[MANY], start = loop_now(loop);
    unsigned seed = 7, expected = 0;
    served = last_due = 0;
    for (size_t i = 0; i < MANY; i++)
        timers[i] = loop_timer(loop, check_timer, &due[i]);
    for (int round = 0; round < 3; round++)
        for (size_t i = 0; i < MANY; i++) {
            due[i] = rand_r(&seed) % 4 ? start + rand_r(&seed) % (20 * MILLISECOND) : INT64_MAX;
            loop_timer_set(timers[i], due[i]);
            expected += round == 2 && due[i] != INT64_MAX;
        }
    turn_until(served == expected);
    turn_for(MILLISECOND);
    assert_int_equal(served, expected);
    for (size_t i = 0; i < MANY; i++)
        loop_timer_free(timers[i]);
}

static char sequence[POSTS];

static void check_order(void *context)
{
    assert_ptr_equal(context, &sequence[served++]);
}

static void *post_all(void *context)
{
    for (size_t i = 0; i < POSTS; i++) {
        loop_post(loop, check_order, &sequence[i]);
        if (i % 500 == 0)
            usleep(100);
    }
    return context;
}

static void tasks_from_another_thread_wake_the_loop_and_keep_their_order(void **state)
{
    begin(state);
    pthread_t thread;
    served = 0;
    assert_int_equal(pthread_create(&thread, NULL, post_all, NULL), 0);
    turn_until(served == POSTS);
    pthread_join(thread, NULL);
}

static bool work_once(void *context)
{
    (void)context;
    return served++ == 0;
}

static int64_t note_sleep(void *context)
{
    *(int64_t *)context = loop_now(loop);
    return 0;
}

static void it_spins_after_work_and_sleeps_when_idle(void **state)
{
    begin(state);
    int64_t start = loop_now(loop), slept_at = 0;
    served = 0;
    loop_set_spin(loop, CROWDED_YIELD_NS); /* a longer spin is cut short on a busy core */
    struct duty *duty = loop_add_duty(loop, &(struct duty_cycle){work_once, note_sleep}, &slept_at);
    turn_until(slept_at);
    assert_true(slept_at - start >= CROWDED_YIELD_NS);
    loop_remove_duty(duty);
    assert_in_range(turn_for(50 * MILLISECOND), 1, 5);
}

int main(void)
{
    static enum loop_kind uring = LOOP_IO_URING, epoll = LOOP_EPOLL;
#define ON_BOTH(test)                                                                              \
    {#test "/io_uring", test, create_loop, destroy_loop, &uring},                                  \
        ((struct CMUnitTest){#test "/epoll", test, create_loop, destroy_loop, &epoll})
    const struct CMUnitTest tests[] = {
        ON_BOTH(a_descriptor_is_reported_for_as_long_as_it_is_ready_and_wanted),
        ON_BOTH(a_watched_socket_really_closes),
        ON_BOTH(a_callback_may_remove_watches_whose_events_are_pending),
        ON_BOTH(busy_descriptors_starve_no_other),
        ON_BOTH(timers_fire_once_in_order_and_never_early),
        ON_BOTH(tasks_from_another_thread_wake_the_loop_and_keep_their_order),
        ON_BOTH(it_spins_after_work_and_sleeps_when_idle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
