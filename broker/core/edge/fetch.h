/* broker/core/edge/fetch.h: reads chosen bytes of a lazy message into a client's block. */
#pragma once
#include "broker/core/edge/port.h"

/** A client's REQUEST_FETCH. */
void fetch_start(struct port *port, const struct request *request, const void *tail,
                 size_t tail_bytes);
