/* tests/system/route.h: the cast that most tests of a channel need, wherever they are placed: one
 * producer with a sender and one consumer with a receiver. */
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/system/harness.h"

/* Sizes on both sides of the boundary between messages that are sent and those that are pulled. */
#define SMALL 1000
#define LARGE (300 * KiB + 3)

struct route {
    struct broker *source, *home, *sink;
    const char *name;  /* as the home's stats show it */
    char channel[128]; /* as anybody opens it */
    ferry_client *producer, *consumer;
    ferry_sender *sender;
    ferry_receiver *receiver;
};

/** Start the brokers and connect both clients, but open nothing. */
static inline struct route route_plan(void **state, const char *name,
                                      const struct broker_options *options)
{
    struct places places = places_start(state, options);
    struct route route = {.source = places.source,
                          .home = places.home,
                          .sink = places.sink,
                          .name = name,
                          .producer = client_of(places.source, "producer"),
                          .consumer = client_of(places.sink, "consumer")};
    snprintf(route.channel, sizeof route.channel, "%s", channel_at(name, places.home));
    return route;
}

/** The same, with both ends open. The receiver states `options`. */
static inline struct route route_open(void **state, const char *name,
                                      const ferry_channel_options *options)
{
    struct route route = route_plan(state, name, NULL);
    route.receiver = receiver_of(route.consumer, route.channel, options);
    route.sender = sender_of(route.producer, route.channel, NULL);
    return route;
}

static inline void route_send(const struct route *route, size_t bytes, uint64_t seed)
{
    send_pattern(route->producer, route->sender, bytes, seed);
}

/** Post a pattern, release its draft, and return its ticket. */
static inline ferry_ticket *route_post(const struct route *route, size_t bytes, uint64_t seed,
                                       const ferry_send_options *options)
{
    ferry_message *draft = pattern_draft(route->producer, bytes, seed);
    ferry_ticket *ticket;
    assert_ok(ferry_post(route->sender, draft, options, NULL, SOON, &ticket));
    ferry_release(draft, NULL);
    return ticket;
}

static inline int64_t route_stat(const struct route *route, const char *field)
{
    return stat_of(route->home, "channels", route->name, field);
}

/** Disconnect both clients, after which no broker may hold any memory. */
static inline void route_close(struct route *route)
{
    ferry_disconnect(route->producer);
    ferry_disconnect(route->consumer);
    assert_all_memory_returns();
}

/** The same, for a channel that still holds messages. */
static inline void route_delete(struct route *route)
{
    assert_ok(ferry_delete(route->consumer, route->channel, SOON, NULL));
    route_close(route);
}

static inline void assert_nothing_comes(ferry_receiver *receiver)
{
    ferry_message *message;
    assert_fails(ferry_recv(receiver, BRIEFLY, &message), ETIMEDOUT);
}

/** Overwrite whatever the broker regards as free, so that memory that was freed too early shows. */
static inline void overwrite_free_memory(const struct broker *broker)
{
    ferry_client *client = client_of(broker, "overwriter");
    void *blocks[512];
    assert_ok(ferry_alloc(client, 256 * KiB, FERRY_HOST, SOON, &blocks[0]));
    memset(blocks[0], 0xee, 256 * KiB);
    size_t count = 1;
    for (size_t bytes = 16 * MiB; bytes >= 256 * KiB; bytes /= 4)
        while (count < COUNT_OF(blocks) &&
               ferry_alloc(client, bytes, FERRY_HOST, FERRY_NOW, &blocks[count]) == 0)
            memset(blocks[count++], 0xee, bytes);
    while (count)
        assert_ok(ferry_free(client, blocks[--count], NULL));
    ferry_disconnect(client);
}

/* Bodies for child_start(), which take a route. */

static inline void take_one_and_hang(void *argument)
{
    const struct route *route = argument;
    ferry_receiver *receiver = receiver_of(client_of(route->sink, "victim"), route->channel, NULL);
    child_report();
    pattern_seed(receive(receiver));
    child_report_and_hang();
}

/** Start take_one_and_hang(), and wait until its receiver is open. */
static inline pid_t start_victim(struct route *route)
{
    pid_t victim = child_start(take_one_and_hang, route);
    child_await(victim);
    return victim;
}
