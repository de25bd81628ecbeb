/* broker/core/query.h: stats and pings, of this broker or a peer. */
#pragma once
#include "broker/core/link.h"

/** A client's REQUEST_STATS or REQUEST_PING. */
void query_start(struct client *client, const struct request *request, const char *target);

/** Answer an OP_QUERY. */
void query_answer(struct link *link, const struct op *op, const struct annex *annex);
