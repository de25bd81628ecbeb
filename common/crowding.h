/* common/crowding.h: when to stop spinning with sched_yield().
 *
 * A yield to a partner comes back in microseconds. A yield to a busy stranger costs a whole time
 * slice, whereas a sleeper is run as soon as it is woken. So after one slow yield, sleep instead.
 */
#pragma once
#include <stdint.h>

#define CROWDED_YIELD_NS INT64_C(700000)
#define CROWDED_PAUSE_NS INT64_C(100000000)
