/* progress.h: the one line of progress on standard error. It is drawn only on a terminal. */
#pragma once

#include <stdint.h>

/** Show what the program is waiting for. */
void progress_wait(const char *what, const char *channel);

/** Begin a bar. `verb` must outlive it. */
void progress_begin(const char *verb, uint64_t total_bytes);
void progress_add(uint64_t bytes);

/** Replace the line with a summary that stays. */
void progress_end(const char *verb, uint64_t tensors);

void progress_erase(void);
