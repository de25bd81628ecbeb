/* tests/fuzz/http_fuzz.c: requests to the metrics port, whole and as they trickle in. */
#include "broker/io/http.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct http_request whole, early;
    int status = http_parse((const char *)data, size, &whole);
    require(status == HTTP_INCOMPLETE || status == 200 || (status >= 400 && status < 600));
    require(status != HTTP_INCOMPLETE || size < HTTP_REQUEST_MAX);
    require(status != 200 || is_terminated(whole.path));

    char *half = exact_copy(data, size / 2);
    if (http_parse(half, size / 2, &early) == 200)
        require(status == 200 && strcmp(early.path, whole.path) == 0);
    free(half);
    return 0;
}
