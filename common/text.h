/* common/text.h: names and sizes as they appear in sentences. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/wire.h"

struct size_text {
    char text[24];
};

/** "1.5 GiB". The result lives until the end of the statement: use size_text(n).text. */
struct size_text size_text(uint64_t bytes);

/** Whether these bytes are well-formed UTF-8 with no NUL. */
bool text_is_utf8(const char *text, size_t bytes);

struct channel_name {
    enum channel_kind kind;
    char local[FERRY_NAME_MAX + 1]; /* KIND/NAME */
    char home[FERRY_NAME_MAX + 1];  /* empty for this broker */
};

/** Split KIND/NAME[@BROKER]. On -EINVAL, `reason` says what is wrong with it. */
int channel_name_parse(const char *text, struct channel_name *name, char *reason, size_t capacity);
