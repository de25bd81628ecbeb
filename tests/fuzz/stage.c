/* tests/fuzz/stage.c: see stage.h. */
#include "tests/fuzz/stage.h"

#include <jansson.h>
#include <sys/mman.h>

#include "common/list.h"
#include "common/skeleton.h"

enum { ACTORS = 4, PROPS = 4, CELLS = 48, MOVES_MAX = 100, ROUNDS_MAX = 10000 };

/* A frame, a pull or a dial that has yet to reach a side. */
struct errand {
    struct list node;
    struct pull *pull;
    struct link *dialled;
    size_t bytes;
    alignas(8) char frame[];
};

struct side {
    struct peer_identity identity;
    struct core *core;
    struct space *space;
    char *pool, *cells;
    struct link *link;
    struct list errands;
    int bells;
};

static struct {
    const struct mischief *mischief;
    int64_t now;
    struct side sides[2];
    struct actor actors[ACTORS];
    struct prop props[PROPS];
} stage;

/* ---- What the cores ask for ---------------------------------------------------------------- */

static struct side *far_side(const struct side *side)
{
    return &stage.sides[side == stage.sides];
}

static struct errand *errand_add(struct side *side, size_t bytes)
{
    struct errand *errand = calloc(1, sizeof *errand + bytes);
    list_append(&side->errands, &errand->node);
    return errand;
}

static int64_t now(void *context)
{
    (void)context;
    return stage.now;
}

static void log_line(void *context, enum log_level level, const char *text)
{
    (void)context, (void)level;
    require(strlen(text) < NOTICE_BYTES);
}

static void respond(void *connection, const struct response *response, const void *tail,
                    size_t tail_bytes, int fd)
{
    (void)fd;
    require(tail_bytes <= WIRE_TAIL_MAX);
    if (tail_bytes)
        free(exact_copy(tail, tail_bytes));
    ((struct actor *)connection)->response = *response;
}

static void respond_document(void *connection, const struct response *response,
                             const char *document, size_t bytes)
{
    (void)document, (void)bytes;
    respond(connection, response, NULL, 0, -1);
}

static void expel(void *connection, const char *reason)
{
    (void)reason;
    ((struct actor *)connection)->is_expelled = true;
}

static int bell_open(void *side)
{
    return ++((struct side *)side)->bells;
}

static void bell_ring(void *side, int bell)
{
    require(bell > 0 && ((struct side *)side)->bells > 0);
}

static void bell_close(void *side, int bell)
{
    require(bell > 0 && ((struct side *)side)->bells-- > 0);
}

static void *cell_map(void *side, uint32_t cell)
{
    return cell < CELLS ? ((struct side *)side)->cells + cell * CELL_BYTES : NULL;
}

static void cell_wipe(void *side, uint32_t cell)
{
    void *memory = cell_map(side, cell);
    madvise(memory, CELL_BYTES, MADV_DONTNEED);
}

static int dial(void *side, struct link *link, const char *target, char *reason, size_t capacity)
{
    (void)target, (void)reason, (void)capacity;
    errand_add(side, 0)->dialled = link;
    return 0;
}

static void transmit(void *side, const void *frame, size_t bytes)
{
    require(bytes <= LINK_FRAME_MAX);
    struct errand *errand = errand_add(far_side(side), bytes);
    errand->bytes = bytes;
    memcpy(errand->frame, frame, bytes);
}

static void pull(void *side, struct pull *request)
{
    errand_add(side, 0)->pull = request;
}

static void describe(void *context, void *space_context, struct json_t *report)
{
    (void)context, (void)space_context;
    require(json_is_array(json_object_get(report, "channels")));
}

/* ---- The network --------------------------------------------------------------------------- */

static void break_link(void)
{
    for (struct side *side = stage.sides; side < stage.sides + 2; side++) {
        list_each (node, &side->errands)
            if (owner_of(node, struct errand, node)->bytes) {
                list_remove(node);
                free(owner_of(node, struct errand, node));
            }
        if (side->link)
            core_link_down(side->link, "it broke");
        side->link = NULL;
    }
}

static const char *copy_ranges(struct side *side, const struct pull *request)
{
    for (const struct pull_range *range = request->ranges; range < request->ranges + request->count;
         range++) {
        require(span_fits(range->local, range->bytes, STAGE_POOL_BYTES));
        if (!span_fits(range->remote, range->bytes, STAGE_POOL_BYTES))
            return "it is outside the peer's pool";
        memcpy(side->pool + range->local, far_side(side)->pool + range->remote, range->bytes);
    }
    return NULL;
}

static void run_errand(struct side *side, struct errand *errand, bool may_connect)
{
    struct side *far = far_side(side);
    if (errand->pull) {
        core_pull_done(errand->pull, copy_ranges(side, errand->pull));
    } else if (errand->dialled && (side->link || !may_connect)) {
        core_link_down(errand->dialled, "it was refused");
    } else if (errand->dialled) {
        far->link = core_link_accept(far->core, far, &side->identity);
        core_link_up(side->link = errand->dialled, side, &far->identity);
    } else {
        if (stage.mischief->with_frame)
            stage.mischief->with_frame(errand->frame, &errand->bytes);
        char *frame = exact_copy(errand->frame, errand->bytes);
        if (core_link_receive(side->link, frame, errand->bytes) < 0)
            break_link();
        free(frame);
    }
    free(errand);
}

/* Run both cores for `rounds` or until they rest, and return whether they do. */
static bool run_rounds(unsigned rounds, bool may_connect)
{
    bool is_busy = true;
    for (; is_busy && rounds; rounds--) {
        is_busy = false;
        for (struct side *side = stage.sides; side < stage.sides + 2; side++) {
            struct list *node = list_pop(&side->errands);
            if (node)
                run_errand(side, owner_of(node, struct errand, node), may_connect);
            is_busy |= core_step(side->core) || node || !list_is_empty(&far_side(side)->errands);
        }
    }
    return !is_busy;
}

static void settle(void)
{
    require(run_rounds(ROUNDS_MAX, true));
    for (struct side *side = stage.sides; side < stage.sides + 2; side++)
        core_prepare_to_sleep(side->core);
}

/* ---- Proper moves -------------------------------------------------------------------------- */

char *actor_pool(const struct actor *actor)
{
    return actor->side->pool;
}

static void prop_clear(struct prop *prop)
{
    ring_writer_destroy(&prop->writer);
    *prop = (struct prop){0};
}

static void actor_die(struct actor *actor)
{
    for (struct prop *prop = stage.props; prop < stage.props + PROPS; prop++)
        if (prop->actor == actor)
            prop_clear(prop);
    if (actor->client)
        core_client_gone(actor->client);
    *actor = (struct actor){0};
}

struct actor *draw_actor(void)
{
    size_t index = draw(1) % ACTORS;
    struct actor *actor = &stage.actors[index];
    if (!actor->client) {
        struct welcome welcome;
        char reason[NOTICE_BYTES];
        actor->side = &stage.sides[index % 2];
        actor->client = core_client_attach(actor->side->space, actor, "actor", 1, &welcome, reason,
                                           sizeof reason);
        if (!actor->client)
            return NULL;
        actor->page = cell_map(actor->side, welcome.cell);
    }
    return actor;
}

struct prop *draw_prop(void)
{
    struct prop *prop = &stage.props[draw(1) % PROPS];
    return prop->actor ? prop : NULL;
}

/* Whether the request was granted at once. */
static bool ask(struct actor *actor, struct request request, const void *tail, size_t tail_bytes)
{
    static uint32_t last_id;
    char buffer[600] = "";
    uint32_t type = request.type;
    request.id = ++last_id;
    memcpy(buffer, tail, tail_bytes);
    if (stage.mischief->with_request)
        stage.mischief->with_request(&request, buffer, &tail_bytes);
    char *copy = exact_copy(buffer, tail_bytes);
    actor->response.status = -1;
    core_client_request(actor->client, &request, copy, tail_bytes);
    free(copy);
    settle();
    return actor->response.id == last_id && actor->response.type == type && !actor->response.status;
}

static void kick(const struct prop *prop)
{
    marks_add(prop->actor->page->kicked, CLIENT_LANES_MAX, prop->handle);
    core_client_kicked(prop->actor->client);
}

static void adopt_lane(struct actor *actor, enum lane_side side)
{
    struct prop *prop = &stage.props[draw(1) % PROPS];
    if (!actor->response.port.cell)
        return;
    prop_clear(prop);
    struct lane *lane = cell_map(actor->side, actor->response.port.cell);
    *prop = (struct prop){.actor = actor,
                          .lane = lane,
                          .handle = actor->response.port.handle,
                          .side = side,
                          .writer.ring = side == SIDE_SENDER ? &lane->forward : &lane->back,
                          .reader.ring = side == SIDE_SENDER ? &lane->back : &lane->forward};
}

static void open_port(struct actor *actor)
{
    static const char *const channels[] = {"queue/q@a", "topic/t@a", "mailbox/m@a",
                                           "queue/q.dead@a"};
    uint64_t choice = draw(1), limits = draw(1);
    const char *channel = channels[choice % 4];
    struct port_settings settings = {.role = choice / 4 % 8 < 6 ? 1 + choice / 4 % 2
                                                                : choice / 4 % 8 - 3,
                                     .flags = choice / 32,
                                     .max_messages = limits % 4,
                                     .max_deliveries = limits / 4 % 4,
                                     .prefetch = limits / 16 % 4,
                                     .retain = (int32_t)(limits / 64) - 1};
    if (ask(actor, (struct request){.type = REQUEST_OPEN, .open = settings}, channel,
            strlen(channel)))
        adopt_lane(actor, settings.role == ROLE_SENDER ? SIDE_SENDER : SIDE_RECEIVER);
}

static bool allocate(struct actor *actor, uint64_t bytes)
{
    return ask(actor, (struct request){.type = REQUEST_ALLOC, .alloc.bytes = bytes}, "", 0) &&
           actor->response.alloc.bytes >= bytes;
}

static void give_back(struct actor *actor, uint32_t block)
{
    marks_add(actor->page->freed, CLIENT_BLOCKS_MAX, block);
    core_client_kicked(actor->client);
}

static uint32_t write_skeleton(char *skeleton, pool_address tensor_address, int64_t bytes,
                               uint32_t block)
{
    ferry_tensor copy, tensor = {.name = "x", .dtype = FERRY_UINT8, .ndim = 1, .shape = &bytes};
    struct skeleton_header *header = (void *)skeleton;
    struct skeleton_record *record = (void *)(header + 1);
    uint32_t end = (uint32_t)(skeleton_put(record, &tensor, &copy) - skeleton);
    record->address = tensor_address;
    *header = (struct skeleton_header){SKELETON_MAGIC, 1, end, 0, end, 1};
    memcpy(skeleton + end, &block, sizeof block);
    return end + 8;
}

static void send_message(struct prop *prop)
{
    struct actor *actor = prop->actor;
    struct lane *lane = prop->lane;
    uint64_t choice = draw(1), numbers = draw(1), bytes = choice % 2 ? 120000 : 100;
    if (!allocate(actor, FERRY_ALIGNMENT + bytes) || ring_reserve(&prop->writer) < 0)
        return;
    uint32_t block = actor->response.alloc.block;
    actor->skeleton = actor->response.alloc.address;
    char *skeleton = actor_pool(actor) + actor->skeleton;
    struct slot_body body = {
        .skeleton = actor->skeleton,
        .skeleton_bytes =
            write_skeleton(skeleton, actor->skeleton + FERRY_ALIGNMENT, (int64_t)bytes, block),
        .bytes = bytes,
        .number = prop->side == SIDE_SENDER ? numbers / 4 : prop->last_token,
        .flags = choice / 2 % 8,
        .parts = 1 + numbers % 2,
        .part = numbers % 4 == 3};
    if (prop->side == SIDE_SENDER && lane->credits && bytes <= CREDIT_BYTES) {
        lane->credits--;
        body.flags |= SLOT_CREDIT;
    } else if (prop->side == SIDE_SENDER && !lane->max_messages) {
        lane->want = (struct want){bytes, body.number, body.part, body.parts, body.flags, true};
        lane->want_serial += 2;
        kick(prop);
        settle();
        if (atomic_exchange(&lane->grant, 0) != lane->want_serial)
            return;
    }
    if (stage.mischief->with_message)
        stage.mischief->with_message(&body, skeleton);
    ring_publish(&prop->writer, body, choice < 240 ? STAMP_READY : choice % 4, prop);
    kick(prop);
    give_back(actor, block);
}

static void receive_message(struct prop *prop)
{
    struct slot_body body;
    prop->lane->asked = prop->reader.taken + 1;
    kick(prop);
    settle();
    if (ring_has_next(&prop->reader))
        ring_take(&prop->reader, &body, &prop->last_token);
    kick(prop);
}

static void fetch(struct prop *prop)
{
    struct actor *actor = prop->actor;
    struct request request = {.type = REQUEST_PARTS,
                              .port = {.handle = prop->handle, .token = prop->last_token}};
    if (!ask(actor, request, "", 0) || !allocate(actor, 1024))
        return;
    struct fetch_range range = {0, actor->response.alloc.address, 256, 4, 512};
    request.type = REQUEST_FETCH;
    request.port.block = actor->response.alloc.block;
    ask(actor, request, &range, sizeof range);
    give_back(actor, request.port.block);
}

static void move_prop(struct prop *prop, uint64_t move)
{
    struct request attach = {.type = REQUEST_ATTACH, .port.handle = prop->handle};
    if (move < 3) {
        send_message(prop);
    } else if (move < 5) {
        receive_message(prop);
    } else if (move == 5) {
        uint64_t verdict = draw(1);
        ring_judge(prop->reader.ring, prop->last_token,
                   verdict % 4 | (verdict & 4 ? VERDICT_RELEASED : 0));
        kick(prop);
    } else if (move == 6) {
        fetch(prop);
    } else if (move == 7) {
        ask(prop->actor, (struct request){.type = REQUEST_BELL, .port = attach.port}, "", 0);
        if (ask(prop->actor, attach, "", 0))
            adopt_lane(prop->actor, prop->side);
    } else {
        uint64_t state = draw(1) % 3;
        prop->lane->is_finishing = state == END_OPEN;
        prop->lane->ends[prop->side].seal = END_SEAL;
        prop->lane->ends[prop->side].state = (uint32_t)state;
        kick(prop);
        if (state == END_DETACHED)
            prop_clear(prop);
    }
}

static void make_move(void)
{
    uint64_t choice = draw(1), move = choice % 16;
    struct prop *prop = move < 9 ? draw_prop() : NULL;
    struct actor *actor = move >= 9 && move < 14 ? draw_actor() : NULL;
    if (prop)
        move_prop(prop, move);
    else if (actor && move < 12)
        open_port(actor);
    else if (actor && move == 12)
        ask(actor, (struct request){.type = REQUEST_STATS}, "a", 1);
    else if (actor)
        actor_die(actor);
    else if (move == 14 && draw(1) % 2)
        break_link();
    else if (move == 14)
        stage.now += FERRY_GRACE_NS;
    else if (move == 15)
        stage.mischief->move();

    /* Sometimes the next move comes while the cores are still at work on this one. */
    run_rounds(choice / 16 < 6 ? choice / 16 : ROUNDS_MAX, true);
    for (actor = stage.actors; actor < stage.actors + ACTORS; actor++)
        if (actor->is_expelled)
            actor_die(actor);
}

/* ---- Setting up and tearing down ----------------------------------------------------------- */

static void side_open(struct side *side, const struct peer_identity *identity)
{
    const struct core_io io = {.context = side,
                               .now = now,
                               .log = log_line,
                               .respond = respond,
                               .respond_document = respond_document,
                               .expel = expel,
                               .bell_open = bell_open,
                               .bell_ring = bell_ring,
                               .bell_close = bell_close,
                               .cell_map = cell_map,
                               .cell_wipe = cell_wipe,
                               .dial = dial,
                               .transmit = transmit,
                               .pull = pull,
                               .describe = describe};
    if (!side->pool) {
        side->pool = calloc(1, STAGE_POOL_BYTES);
        side->cells = mmap(NULL, CELLS * CELL_BYTES, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        require(side->cells != MAP_FAILED);
        madvise(side->cells, CELLS * CELL_BYTES, MADV_NOHUGEPAGE);
    }
    memset(side->pool, 0, STAGE_POOL_BYTES);
    const struct pool_config pool = {
        .name = "host",
        .description = {STAGE_POOL_BYTES, STAGE_POOL_BYTES / 4, 4096, {0}},
        .memory = side->pool,
        .is_committed = true};
    side->identity = *identity;
    list_init(&side->errands);
    side->core = core_create(&io, identity);
    side->space = core_add_space(side->core, "default", &pool, 1, side);
}

/* A sender and a receiver of one channel, so that short inputs get somewhere too. */
static void open_first_ports(void)
{
    uint8_t cast = (uint8_t)draw(1), channel = cast % 4, flags = cast / 32 % 4 * 32;
    const uint8_t script[] = {cast / 4 % 2,        channel, 64, 0, 2 + cast / 8 % 2,
                              channel + 4 + flags, 64,      1};
    struct input rest = draw_from(script, sizeof script);
    open_port(draw_actor());
    open_port(draw_actor());
    draw_from(rest.next, rest.bytes);
}

void stage_play(const uint8_t *data, size_t size, const struct mischief *mischief)
{
    static const struct mischief none;
    draw_from(data, size);
    stage.mischief = mischief;
    stage.now = 1;
    side_open(&stage.sides[0], &(struct peer_identity){1, "a", "a:1"});
    side_open(&stage.sides[1], &(struct peer_identity){2, "b", "b:1"});
    open_first_ports();
    for (unsigned moves = 0; moves < MOVES_MAX && can_draw(); moves++)
        make_move();

    stage.mischief = &none;
    for (struct actor *actor = stage.actors; actor < stage.actors + ACTORS; actor++)
        actor_die(actor);
    break_link();
    require(run_rounds(ROUNDS_MAX, false));
    for (struct side *side = stage.sides; side < stage.sides + 2; side++) {
        core_destroy(side->core);
        require(side->bells == 0);
        madvise(side->cells, CELLS * CELL_BYTES, MADV_DONTNEED);
    }
}
