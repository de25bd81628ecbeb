/* broker/io/pulse.h: lets clients see the broker's death in shared memory. */
#pragma once
#include "common/lane.h"

struct pulse;

/** Have the kernel set PULSE_STOPPED in `page` if this process dies. NULL if no thread could be
 * started. Call it with the daemon's signals already blocked. */
struct pulse *pulse_start(struct namespace_page *page);

/** Set PULSE_STOPPED now, before the page is unmapped. NULL is ignored. */
void pulse_stop(struct pulse *pulse);
