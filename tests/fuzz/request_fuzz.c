/* tests/fuzz/request_fuzz.c: a client's requests, each field and tail of which may be anything. */
#include "tests/fuzz/stage.h"

static unsigned changes; /* to the next request */

static void arm(void)
{
    changes++;
}

static void spoil(struct request *request, char *tail, size_t *tail_bytes)
{
    for (; changes; changes--) {
        uint64_t choice = draw(1);
        if (choice < 128)
            scribble(request, sizeof *request);
        else if (choice < 224)
            scribble(tail, *tail_bytes);
        else
            memset(tail, 'x', *tail_bytes = draw(2) % 600);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    changes = 0;
    stage_play(data, size, &(struct mischief){.move = arm, .with_request = spoil});
    return 0;
}
