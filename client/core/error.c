/* client/core/error.c: each thread's last error. */
#include "client/core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define ERROR_BYTES 1024

static _Thread_local char last_error[ERROR_BYTES];

void ferry_set_error(const char *format, ...)
{
    char text[ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(last_error, text, strlen(text) + 1);
}

const char *ferry_last_error(void)
{
    return last_error;
}
