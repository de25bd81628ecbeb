/* tests/system/scene.h: what the files behind harness.h share. Tests do not include it. */
#pragma once
#include "tests/system/harness.h"

/** An environment variable, unless it is unset or empty. */
const char *setting(const char *name, const char *otherwise);

/** It lasts for 16 more calls. */
const char *brief_text(const char *format, ...) __attribute__((format(printf, 1, 2)));

/** The caller frees it. Empty if the file cannot be read. */
char *read_text(const char *path);

/** A fork that is killed when its parent dies. */
pid_t fork_tethered(void);

/** The wait status of a process that should be ending. One that lingers is killed. */
int reap(pid_t pid, double patience);

void children_end(void);

/** False if one did not end as it should. Shows their logs then, and after a failed test. */
bool brokers_end(bool has_passed);
