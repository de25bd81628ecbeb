/* partner.h: the far end of ferry bench. It owns a mailbox, answers each request with a message of
 * PARTNER_SMALL_BYTES, and lets go of everything else. A request with metadata, which is
 * {"bytes": N, "echoes": BOOL}, asks for a plain TCP socket instead, and gets {"port": N}. */
#pragma once

#include "tools/ferry/cli.h"

#define PARTNER_MAILBOX "mailbox/ferry-bench"
#define PARTNER_SMALL_BYTES 4096
#define PARTNER_BYTES_MAX (UINT64_C(1) << 30)
#define PARTNER_IN_FLIGHT 2 /* large messages */

/** A draft of one tensor of `bytes`, with `metadata` if that is not NULL. */
int partner_draft(ferry_client *client, uint64_t bytes, const char *metadata, int64_t deadline,
                  ferry_message **draft);

/** The host in HOST:PORT or [HOST]:PORT. The caller frees it. */
char *host_of(const char *address);

/** Serve `mailbox` until the broker goes away. Returns an exit status. */
int partner_serve(const struct call *call, const char *mailbox);
