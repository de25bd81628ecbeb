/* store.h: write a received message to a safetensors file. */
#pragma once

#include "tools/ferry/cli.h"

/** Write what the call selects of `message`, durably and atomically, and then acknowledge it; if
 * that fails, requeue it. Returns an exit status, having said what is wrong. `*is_lost` is set if
 * the message's source, not the file, was at fault. */
int store_message(const struct call *call, ferry_message *message, const char *path, bool *is_lost);
