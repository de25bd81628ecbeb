/* tests/model/wake_test.c: what lane.pml proves of the protocol, tried on the C code and the real
 * processor. Two threads meet again and again, one to publish and one to fall asleep, as nearly at
 * the same instant as they can. Each time, at least one must notice the other. */
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <cmocka.h>

#include "common/lane.h"

enum { WRITER, READER, ROUNDS = 300000, SECONDS_MAX = 4 };

struct race {
    struct lane lane;
    struct {
        alignas(64) _Atomic uint64_t meetings;
    } sides[2];
    bool did_ring, is_over; /* the writer's, read after a meeting */
};

static void meet(struct race *race, unsigned side)
{
    uint64_t meeting = ++race->sides[side].meetings;
    for (unsigned spins = 0; race->sides[!side].meetings < meeting; spins++)
        if (spins > 2000)
            sched_yield();
}

/* Sweeps one side's timing across the other's. */
static void linger(uint64_t steps)
{
    for (volatile uint64_t left = steps; left; left--)
        continue;
}

static void *publish(void *argument)
{
    struct race *race = argument;
    struct ring_writer writer = {.ring = &race->lane.forward};
    uint32_t rung = 0;
    time_t began = time(NULL);
    for (uint64_t round = 0; !race->is_over && ring_reserve(&writer) == 0; round++) {
        meet(race, WRITER);
        linger(round % 61);
        uint64_t token =
            ring_publish(&writer, (struct slot_body){.number = round}, STAMP_READY, race);
        race->did_ring = lane_must_wake(&race->lane.ends[SIDE_RECEIVER], &rung);
        race->is_over = round == ROUNDS || time(NULL) - began > SECONDS_MAX;
        meet(race, WRITER);
        meet(race, WRITER);
        ring_recycle(&writer, token_slot(token));
    }
    ring_writer_destroy(&writer);
    return NULL;
}

static void a_message_and_a_sleep_never_miss_each_other(void **state)
{
    (void)state;
    static struct race race;
    struct lane_end *end = &race.lane.ends[SIDE_RECEIVER];
    struct ring_reader reader = {.ring = &race.lane.forward};
    pthread_t writer;
    assert_int_equal(pthread_create(&writer, NULL, publish, &race), 0);

    uint32_t sleeps = 0;
    uint64_t missed = 0, torn = 0;
    bool is_over = false;
    uint64_t round = 0;
    for (; !is_over; round++) {
        meet(&race, READER);
        linger(round % 127);
        lane_will_sleep(end, &sleeps);
        bool did_see = ring_has_next(&reader);
        struct slot_body body;
        uint64_t token;
        torn += did_see && (ring_take(&reader, &body, &token) < 0 || body.number != round);
        meet(&race, READER);
        missed += !did_see && !race.did_ring;
        torn += !did_see && (ring_take(&reader, &body, &token) < 0 || body.number != round);
        end->asleep = 0;
        is_over = race.is_over;
        meet(&race, READER);
    }
    pthread_join(writer, NULL);
    assert_int_equal(missed, 0);
    assert_int_equal(torn, 0);
    if (round < ROUNDS / 30)
        skip(); /* the two threads hardly ever ran at once */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_message_and_a_sleep_never_miss_each_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
