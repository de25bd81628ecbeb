/* tests/fuzz/lane_fuzz.c: slots, skeletons and all else that a client can write in shared memory,
 * both before the broker first reads it and afterwards. */
#include "tests/fuzz/stage.h"

static unsigned changes; /* to the next message */

static void scribble_somewhere(void)
{
    uint64_t choice = draw(1);
    struct prop *prop = draw_prop();
    if (choice % 8 < 3 || !prop) {
        changes++;
        return;
    }
    struct ring *ring = choice & 8 ? &prop->lane->forward : &prop->lane->back;
    if (choice % 8 == 3)
        scribble(prop->lane, offsetof(struct lane, fault.text));
    else if (choice % 8 == 4)
        scribble(ring, offsetof(struct ring, judged) + 64);
    else if (choice % 8 == 5)
        scribble(ring->slots, 4 * sizeof(struct slot));
    else if (choice % 8 == 6)
        scribble(actor_pool(prop->actor) + prop->actor->skeleton, 64);
    else
        marks_add(prop->actor->page->freed, CLIENT_BLOCKS_MAX, draw_value() % CLIENT_BLOCKS_MAX);
    marks_add(prop->actor->page->kicked, CLIENT_LANES_MAX, prop->handle);
    core_client_kicked(prop->actor->client);
}

static void spoil(struct slot_body *body, char *skeleton)
{
    for (; changes; changes--)
        if (draw(1) % 2)
            scribble(body, sizeof *body);
        else
            scribble(skeleton, 64);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    changes = 0;
    stage_play(data, size, &(struct mischief){.move = scribble_somewhere, .with_message = spoil});
    return 0;
}
