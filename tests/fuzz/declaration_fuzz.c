/* tests/fuzz/declaration_fuzz.c: a trainer's declaration of keys, as changes to a proper one. The
 * pieces of a plan that is accepted must cover each key exactly, and lie within their slices. */
#include "client/params/plan.h"
#include "tests/fuzz/draw.h"

const ferry_tensor *ferry_tensors(const ferry_message *message, size_t *count)
{
    abort();
}

static void check_plan(const struct plan *plan, uint32_t servers)
{
    for (const struct plan_key *key = plan->keys; key < plan->keys + plan->key_count; key++) {
        uint64_t covered = 0;
        for (uint32_t i = 0; i < key->piece_count; i++) {
            const struct plan_piece *piece = &plan->pieces[key->first_piece + i];
            const struct plan_slice *slice = &plan->slices[piece->slice];
            uint64_t bytes = (uint64_t)piece->elements * plan_element_bytes(key);
            require((uint64_t)piece->begin == covered && piece->offset + bytes <= slice->bytes &&
                    slice->server < servers);
            covered += (uint64_t)piece->elements;
        }
        require(covered == key->elements);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const int64_t shape[] = {300, 7};
    static const ferry_tensor keys[] = {
        {.name = "weight", .shape = shape, .ndim = 2, .dtype = FERRY_FLOAT32},
        {.name = "bias", .shape = shape, .ndim = 1, .dtype = FERRY_BFLOAT16}};
    void *declaration;
    size_t bytes;
    struct plan proper, changed;
    draw_from(data, size);
    uint32_t servers = 1 + draw(1) % 3;
    require(plan_declare(keys, 2, &(ferry_params_group_options){0}, &declaration, &bytes) == 0);
    require(plan_build(&proper, declaration, bytes, 0, servers) == 0);
    bytes -= draw(1) % bytes;
    while (can_draw() && bytes >= 8)
        scribble(declaration, bytes);
    if (plan_build(&changed, declaration, bytes, 0, servers) == 0) {
        check_plan(&changed, servers);
        require(plan_compare(&proper, &changed, 1) < 0 ||
                proper.piece_count == changed.piece_count);
    }
    plan_destroy(&proper);
    plan_destroy(&changed);
    free(declaration);
    return 0;
}
