/* broker/io/links_absent.c: links.h for a build without ferry_links, which refuses any fabric. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "broker/io/links.h"
#include "broker/move/route.h"

int links_config_check(const struct links_config *config, char *reason, size_t capacity)
{
    (void)config;
    snprintf(reason, capacity, "this build has no fabric");
    return -ENOSYS;
}

void links_destroy(struct links *links)
{
    (void)links;
}

static void unreachable(void)
{
    abort();
}

#pragma GCC diagnostic ignored "-Wattribute-alias"
#define ABSENT(name) __typeof__(name) name __attribute__((alias("unreachable")))
ABSENT(links_create);
ABSENT(links_need_committed_pools);
ABSENT(links_reach_gpus);
ABSENT(links_add_pool);
ABSENT(links_start);
ABSENT(links_set_peers);
ABSENT(links_dial);
ABSENT(links_transmit);
ABSENT(links_pull);
ABSENT(links_describe);
ABSENT(route_read);
ABSENT(route_tell);
ABSENT(route_count_staged);
