/* broker/core/edge/replica.c: the steps of a pull. */
#include "broker/core/edge/replica.h"

#include "common/skeleton.h"

static const struct party_events events;

void transfer_start(struct transfer *transfer, struct link *link, struct space *space,
                    const struct pull_range *ranges, size_t count,
                    void (*done)(struct transfer *, const char *))
{
    *transfer = (struct transfer){{space->name, space->context, ranges, count}, done};
    space->core->io.pull(link->transport, &transfer->pull);
}

void core_pull_done(struct pull *pull, const char *reason)
{
    struct transfer *transfer = owner_of(pull, struct transfer, pull);
    transfer->done(transfer, reason);
}

struct cargo *replica_obtain(struct space *space, const struct op_message *message,
                             struct annex *annex, unsigned landing)
{
    const struct waybill *waybill = &message->waybill;
    bool has_image = annex && message->flags & MESSAGE_HAS_IMAGE;
    struct cargo_key key = {space, waybill->origin, waybill->cargo,
                            has_image ? POOL_HOST : landing};
    struct cargo *cargo = NULL;
    if (waybill->origin == space->core->self.incarnation)
        cargo = cargo_original(space, waybill->cargo);
    if (!cargo && key.landing == LANDING_NOWHERE) {
        cargo = cargo_any_replica(space, key.origin, key.id);
        cargo = cargo && cargo->state == CARGO_READY ? cargo : NULL;
    }
    if (!cargo && key.landing == LANDING_AS_SENT && space->pool_count == 1)
        key.landing = POOL_HOST;
    if (cargo || (cargo = cargo_find(key))) {
        cargo->references++;
        return cargo;
    }
    cargo = cargo_new(key);
    cargo->body.bytes = waybill->bytes;
    cargo->replica = must_allocate(sizeof *cargo->replica);
    cargo->replica->cargo = cargo;
    *(has_image ? &cargo->replica->image : &cargo->replica->origin_address) = annex_share(annex);
    return cargo;
}

static struct space *space_of(const struct replica *replica)
{
    return replica->cargo->key.space;
}

static bool is_lazy(const struct replica *replica)
{
    return replica->cargo->key.landing == LANDING_NOWHERE;
}

static void unpin(struct replica *replica)
{
    if (replica->step != STEP_LOCATING)
        party_send(&replica->party, (struct op){.type = OP_UNPIN}, NULL);
    party_leave(&replica->party);
}

static void drop_scaffolding(struct replica *replica)
{
    claim_cancel(&replica->claim);
    annex_drop(replica->skeleton);
    free(replica->plan.runs);
    replica->skeleton = NULL;
    replica->plan = (struct plan){0};
}

void replica_free(struct replica *replica)
{
    unpin(replica);
    drop_scaffolding(replica);
    annex_drop(replica->image);
    annex_drop(replica->origin_address);
    annex_drop(replica->reason);
    free(replica);
}

/* ---- Endings. Each may free the replica. ---- */

static void succeed(struct replica *replica)
{
    if (!is_lazy(replica))
        unpin(replica);
    drop_scaffolding(replica);
    replica->step = STEP_IDLE;
    replica->cargo->state = CARGO_READY;
    cargo_announce(replica->cargo);
}

static void give_up(struct replica *replica, int code, const char *reason)
{
    struct cargo *cargo = replica->cargo;
    replica->code = code;
    replica->reason = annex_new(reason, strlen(reason));
    unpin(replica);
    drop_scaffolding(replica);
    cargo_drop_blocks(cargo);
    cargo_unlist(cargo);
    cargo->state = CARGO_FAILED;
    cargo_announce(cargo);
}

static void pin_at(struct replica *replica, uint64_t source, const char *address)
{
    struct core *core = space_of(replica)->core;
    struct link *link = link_to_incarnation(core, source);
    replica->source = source;
    replica->step = STEP_PINNING;
    party_join(&replica->party, link ? link : link_named(core, address), &events);
}

static void pin_at_origin(struct replica *replica)
{
    pin_at(replica, replica->cargo->key.origin, annex_text(replica->origin_address));
}

struct sentence replica_explain_loss(const struct replica *replica, const char *reason)
{
    const char *address = annex_text(replica->origin_address);
    size_t length = strlen(address);
    bool has_name = replica->origin_address && length < replica->origin_address->bytes;
    return sentence("the broker that holds its tensors%s did not deliver them: %s",
                    has_name ? sentence(", %s at %s,", address + length + 1, address).text : "",
                    reason);
}

static void attempt_failed(struct replica *replica, const char *reason)
{
    if (replica->source == replica->cargo->key.origin) {
        give_up(replica, -ENOLINK, replica_explain_loss(replica, reason).text);
        return;
    }
    unpin(replica);
    drop_scaffolding(replica);
    cargo_drop_blocks(replica->cargo);
    replica->cargo->state = CARGO_SEEKING;
    pin_at_origin(replica);
}

/* ---- Steps ---- */

static void confirm(struct replica *replica)
{
    replica->step = STEP_CONFIRMING;
    party_send(&replica->party, (struct op){.type = OP_CONFIRM, .status.count = replica->party.id},
               NULL);
}

static void plan_room(struct replica *replica);

static void pull_ended(struct transfer *transfer, const char *reason)
{
    struct replica *replica = owner_of(transfer, struct replica, transfer);
    struct cargo *cargo = replica->cargo;
    replica->is_pulling = false;
    if (reason || !replica->party.link) {
        attempt_failed(replica, reason ? reason : "its link ended");
    } else if (replica->step == STEP_SKELETON) {
        const struct pull_range *range = &replica->skeleton_range;
        replica->skeleton =
            annex_new(space_memory(cargo->key.space, range->local, range->bytes), range->bytes);
        cargo_drop_blocks(cargo);
        plan_room(replica);
    } else {
        confirm(replica);
    }
    cargo_drop(cargo);
}

/* The reference keeps the destination out of use until the pull has ended, whoever gives up. */
static void pull(struct replica *replica, const struct pull_range *ranges, size_t count)
{
    replica->is_pulling = true;
    replica->cargo->references++;
    transfer_start(&replica->transfer, replica->party.link, space_of(replica), ranges, count,
                   pull_ended);
}

static void fill(struct replica *replica, pool_address host_area, pool_address gpu_area)
{
    struct cargo *cargo = replica->cargo;
    struct annex *skeleton = replica->skeleton;
    if (!is_lazy(replica) &&
        !plan_place(&replica->plan, skeleton->data, skeleton->bytes, host_area, gpu_area)) {
        give_up(replica, -EBADMSG, "its skeleton is malformed");
        return;
    }
    char *memory = space_memory(cargo->key.space, host_area, replica->plan.host_bytes);
    if (replica->image)
        memcpy(memory, replica->image->data, replica->image->bytes);
    memcpy(memory, skeleton->data, skeleton->bytes);
    cargo->body.skeleton = host_area;
    cargo->body.skeleton_bytes = (uint32_t)skeleton->bytes;
    if (replica->image) {
        succeed(replica);
        return;
    }
    if (replica->plan.run_count) {
        replica->step = STEP_PULLING;
        pull(replica, replica->plan.runs, replica->plan.run_count);
    } else {
        confirm(replica);
    }
    cargo->state = CARGO_FILLING;
    cargo_announce(cargo);
}

static void room_found(struct claim *claim, int code, const char *reason)
{
    struct replica *replica = owner_of(claim, struct replica, claim);
    if (code) {
        give_up(replica, code, reason);
        return;
    }
    pool_address areas[CLAIM_PARTS] = {0};
    for (int i = 0; i < CLAIM_PARTS && claim->parts[i].block; i++) {
        cargo_add_block(replica->cargo, claim->parts[i].block);
        areas[i] = block_address(claim->parts[i].block);
    }
    if (replica->step == STEP_SKELETON) {
        replica->skeleton_range.local = areas[0];
        pull(replica, &replica->skeleton_range, 1);
    } else {
        fill(replica, areas[0], areas[1]);
    }
}

static void room_lacking(struct claim *claim)
{
    cargo_announce(owner_of(claim, struct replica, claim)->cargo);
}

static void claim_room(struct replica *replica, uint64_t host_bytes, unsigned gpu_pool,
                       uint64_t gpu_bytes)
{
    replica->claim =
        (struct claim){.parts = {{POOL_HOST, host_bytes, NULL}, {gpu_pool, gpu_bytes, NULL}},
                       .done = room_found,
                       .blocked = room_lacking};
    claim_submit(space_of(replica), &replica->claim, &space_of(replica)->core->agenda.soon);
}

static void plan_room(struct replica *replica)
{
    struct annex *skeleton = replica->skeleton;
    unsigned landing = (unsigned)replica->cargo->key.landing;
    unsigned for_host = landing < POOLS_MAX ? landing : POOL_HOST;
    unsigned for_gpu = landing == LANDING_AS_SENT ? 1 : for_host;
    replica->step = STEP_ROOM;
    if (is_lazy(replica)) {
        replica->plan.host_bytes = skeleton->bytes;
    } else if (!plan_make(&replica->plan, skeleton->data, skeleton->bytes, for_host, for_gpu)) {
        attempt_failed(replica, "its skeleton is malformed");
        return;
    }
    claim_room(replica, replica->plan.host_bytes, for_gpu, replica->plan.gpu_bytes);
}

static void unpack(struct replica *replica)
{
    struct annex *image = replica->image;
    struct skeleton_cursor cursor;
    if (!skeleton_open(&cursor, image->data, image->bytes)) {
        give_up(replica, -EBADMSG, "its skeleton is malformed");
        return;
    }
    replica->skeleton = annex_new(image->data, cursor.header.blocks_offset +
                                                   cursor.header.block_count * sizeof(uint32_t));
    replica->plan.host_bytes = image->bytes;
    replica->step = STEP_ROOM;
    claim_room(replica, image->bytes, POOL_HOST, 0);
}

static void pinned(struct replica *replica, const struct op *op, const struct annex *annex)
{
    uint32_t bytes = op->pinned.skeleton_bytes;
    if (op->pinned.code) {
        attempt_failed(replica, annex_text(annex));
    } else if (bytes < sizeof(struct skeleton_header) || bytes > FERRY_SKELETON_MAX ||
               address_pool(op->pinned.skeleton) != POOL_HOST || (annex && annex->bytes != bytes)) {
        attempt_failed(replica, "its skeleton is malformed");
    } else if (annex) {
        replica->skeleton = annex_new(annex->data, bytes);
        plan_room(replica);
    } else {
        replica->step = STEP_SKELETON;
        replica->skeleton_range =
            (struct pull_range){.remote = op->pinned.skeleton, .bytes = bytes};
        claim_room(replica, bytes, POOL_HOST, 0);
    }
}

void replica_start(struct cargo *cargo, struct link *home, uint64_t handout, uint32_t part)
{
    struct replica *replica = cargo->replica;
    cargo->state = CARGO_SEEKING;
    if (replica->image) {
        unpack(replica);
    } else if (home && !is_lazy(replica)) {
        replica->handout = handout;
        replica->part = part;
        replica->step = STEP_LOCATING;
        party_join(&replica->party, home, &events);
    } else {
        pin_at_origin(replica);
    }
}

/* ---- The link ---- */

static void link_is_up(struct party *party)
{
    struct replica *replica = owner_of(party, struct replica, party);
    const struct cargo_key *key = &replica->cargo->key;
    if (replica->step == STEP_LOCATING)
        party_send(party, (struct op){.type = OP_WHERE, .where = {replica->handout, replica->part}},
                   NULL);
    else if (party->link->peer.incarnation != replica->source)
        attempt_failed(replica, "that run of it is gone");
    else
        party_send(party, (struct op){.type = OP_PIN, .pin = {key->origin, key->id}},
                   annex_new(key->space->name, strlen(key->space->name)));
}

static void link_is_down(struct party *party, int code, const char *reason)
{
    (void)code;
    struct replica *replica = owner_of(party, struct replica, party);
    struct cargo *cargo = replica->cargo;
    if (cargo->state == CARGO_READY) {
        /* A lazy one has lost its pin. Its holders keep the skeleton; later ones start afresh. */
        cargo_unlist(cargo);
    } else if (!replica->is_pulling) {
        attempt_failed(replica, reason);
    }
}

static void receive(struct party *party, const struct op *op, struct annex *annex)
{
    struct replica *replica = owner_of(party, struct replica, party);
    if (op->type == OP_SOURCE && replica->step == STEP_LOCATING) {
        party_leave(party);
        if (op->pin.origin && op->pin.origin != space_of(replica)->core->self.incarnation)
            pin_at(replica, op->pin.origin, annex_text(annex));
        else
            pin_at_origin(replica);
    } else if (op->type == OP_PINNED && replica->step == STEP_PINNING) {
        pinned(replica, op, annex);
    } else if (op->type == OP_CONFIRMED && replica->step == STEP_CONFIRMING) {
        if (op->status.code)
            attempt_failed(replica, "it let go of the message too early");
        else
            succeed(replica);
    }
}

static const struct party_events events = {link_is_up, link_is_down, receive};
