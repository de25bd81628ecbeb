/* tests/fuzz/link_fuzz.c: the frames between two cores, changed on their way. */
#include "broker/core/op.h"
#include "tests/fuzz/stage.h"

static unsigned changes, frames_spared;

static void arm(void)
{
    changes++;
    frames_spared = draw(1) % 8;
}

static void spoil(char *frame, size_t *bytes)
{
    if (frames_spared && frames_spared--)
        return;
    for (; changes; changes--) {
        uint64_t choice = draw(1);
        if (choice < 64 && *bytes)
            frame[0] = (char)(choice % (OP_TYPE_END + 1));
        else if (choice < 240)
            scribble(frame, *bytes < 4 * sizeof(struct op) ? *bytes : 4 * sizeof(struct op));
        else
            *bytes -= draw(1) % (*bytes + 1);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    changes = frames_spared = 0;
    stage_play(data, size, &(struct mischief){.move = arm, .with_frame = spoil});
    return 0;
}
