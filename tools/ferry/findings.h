/* findings.h: what ferry doctor has found, as a JSON array of {check, status, detail, fix}. */
#pragma once

#include <jansson.h>

enum verdict { VERDICT_OK, VERDICT_WARNING, VERDICT_FAILED };

/** Append a finding. Any verdict but VERDICT_OK comes with a `fix`. */
void found(json_t *findings, const char *check, enum verdict verdict, const char *fix,
           const char *format, ...) __attribute__((format(printf, 5, 6)));

/** Check the kernel's and this process's limits. `report` is the broker's, or NULL without one. */
void check_host(json_t *findings, const json_t *report);
