/* broker/move/reason.h: the sentence that goes with an error, on its way to the log or a client. */
#pragma once
#include <stdarg.h>
#include <stdio.h>

struct reason {
    char text[768];
};

/** Set the sentence, whose arguments may quote the old one, and return `status`. */
__attribute__((format(printf, 3, 4))) static inline int explain(struct reason *reason, int status,
                                                                const char *format, ...)
{
    struct reason fresh;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.text, sizeof fresh.text, format, arguments);
    va_end(arguments);
    *reason = fresh;
    return status;
}

/** If `status` is an error, copy the sentence to a caller's buffer. Returns `status`. */
static inline int tell(int status, const struct reason *reason, char *text, size_t capacity)
{
    if (status < 0)
        snprintf(text, capacity, "%s", reason->text);
    return status;
}
