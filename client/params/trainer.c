/* client/params/trainer.c: a trainer's life, and its collective calls: groups and checkpoints.
 *
 * Every server gathers a collective call from all trainers before it answers any, so all trainers
 * get the same answers and take the same next step. One that cannot see a call through ends the
 * job, because it could no longer tell what the servers have done. */
#include "client/params/trainer.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>
#include <utlist.h>

#include "client/params/accelerator.h"
#include "client/params/failure.h"

#define GPU_SLICE_BYTES (UINT64_C(64) << 20)

/* With the lock: have the courier leave the job, with ferry_last_error() unless `status` is 0. */
static int end_job(ferry_params_trainer *trainer, int status)
{
    if (!trainer->failure && !trainer->is_ending) {
        trainer->is_ending = true;
        trainer->end_status = status;
        snprintf(trainer->cause, sizeof(trainer->cause), "%s", status ? ferry_last_error() : "");
        courier_ring(trainer);
    }
    while (!trainer->failure)
        pthread_cond_wait(&trainer->changed, &trainer->lock);
    return status;
}

static int end_job_unlocked(ferry_params_trainer *trainer, int status)
{
    pthread_mutex_lock(&trainer->lock);
    end_job(trainer, status);
    pthread_mutex_unlock(&trainer->lock);
    return status;
}

/* ---- Calls to servers ---------------------------------------------------------------------- */

struct call {
    enum verb verb;
    uint32_t group, first, count;
    uint64_t generation;
    const void *tail;
    size_t tail_bytes;
};

/* With the lock. The caller drops the exchange. NULL if there is no memory. */
static struct exchange *post(ferry_params_trainer *trainer, uint32_t server,
                             const struct call *call)
{
    struct exchange *exchange = malloc(sizeof(*exchange));
    if (!exchange)
        return NULL;
    *exchange = (struct exchange){.link = &trainer->links[server],
                                  .petition = trainer->identity,
                                  .tail = call->tail,
                                  .tail_bytes = call->tail_bytes,
                                  .holders = 2};
    exchange->petition.verb = call->verb;
    exchange->petition.group = call->group;
    exchange->petition.first = call->first;
    exchange->petition.count = call->count;
    exchange->petition.generation = call->generation;
    DL_APPEND(trainer->posted, exchange);
    courier_ring(trainer);
    return exchange;
}

int trainer_explain_timeout(ferry_params_trainer *trainer, uint32_t server, const struct key *key,
                            uint32_t piece)
{
    char what[400] = "a collective call";
    if (key)
        snprintf(what, sizeof(what), "key '%.300s'", key->plan->name);
    struct call ask = {VERB_ASK, .group = key ? key->group->number : 0, .first = piece,
                       .count = key != NULL};
    struct exchange *exchange = trainer->failure ? NULL : post(trainer, server, &ask);
    int64_t deadline = ferry_deadline(0) + FERRY_GRACE_NS;
    while (exchange && !exchange->is_answered && !trainer->failure &&
           condition_wait(&trainer->changed, &trainer->lock, deadline))
        continue;

    struct answer answer;
    const char *title = trainer->links[server].title;
    int rc;
    if (trainer->failure)
        rc = fail(trainer->failure, "%s", trainer->cause);
    else if (!exchange || !exchange->is_answered)
        rc = fail(-ETIMEDOUT,
                  "%s is waiting for parameter server '%s', which is busy or stopped, or whose "
                  "broker's pool is full: see `ferry stats` on its host",
                  what, title);
    else if (protocol_read_answer(exchange->reply, &answer) == -ETIMEDOUT)
        rc = fail(-ETIMEDOUT, "%s is waiting for %s", what, ferry_last_error());
    else
        rc = fail(-ETIMEDOUT, "%s is still on its way to or from parameter server '%s'", what,
                  title);
    if (exchange)
        exchange_drop(exchange, NULL);
    return rc;
}

/* What the servers answered to FIND, taken together. */
struct findings {
    uint64_t oldest, newest, other_servers;
};

static int await_answers(ferry_params_trainer *trainer, struct exchange **exchanges,
                         int64_t deadline)
{
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < trainer->identity.servers; i++) {
        while (rc == 0 && !exchanges[i]->is_answered)
            rc = trainer_sleep(trainer, deadline);
        if (rc == -ETIMEDOUT)
            rc = trainer_explain_timeout(trainer, i, NULL, 0);
    }
    return rc;
}

static int read_answers(const ferry_params_trainer *trainer, struct exchange **exchanges,
                        struct findings *findings)
{
    *findings = (struct findings){.oldest = UINT64_MAX};
    for (uint32_t i = 0; i < trainer->identity.servers; i++) {
        struct answer answer;
        int rc = protocol_read_answer(exchanges[i]->reply, &answer);
        if (rc < 0)
            return rc;
        if (answer.generation < findings->oldest)
            findings->oldest = answer.generation;
        if (answer.generation > findings->newest)
            findings->newest = answer.generation;
        if (answer.other_servers)
            findings->other_servers = answer.other_servers;
    }
    return 0;
}

/* Make a collective call on all servers. `findings` may be NULL. */
static int call_all(ferry_params_trainer *trainer, struct call call, int64_t deadline,
                    struct findings *findings)
{
    uint32_t servers = trainer->identity.servers, posted = 0;
    struct exchange *exchanges[FERRY_PARAMS_SERVERS_MAX];
    pthread_mutex_lock(&trainer->lock);
    int rc = trainer->failure ? fail(trainer->failure, "%s", trainer->cause) : 0;
    trainer_flush(trainer);
    while (rc == 0 && posted < servers)
        if ((exchanges[posted] = post(trainer, posted, &call)))
            posted++;
        else
            rc = fail_out_of_memory();
    if (rc == 0)
        rc = await_answers(trainer, exchanges, deadline);
    if (rc < 0)
        end_job(trainer, rc);
    else
        rc = read_answers(trainer, exchanges, findings ? findings : &(struct findings){0});
    for (uint32_t i = 0; i < posted; i++)
        exchange_drop(exchanges[i], NULL);
    pthread_mutex_unlock(&trainer->lock);
    return rc;
}

/* Wait for a group's keys, or for all keys, and for the GPU's copies of their results. */
static int settle(ferry_params_trainer *trainer, const ferry_params_group *group, int64_t deadline)
{
    pthread_mutex_lock(&trainer->lock);
    void *stream = trainer->in_stream;
    pthread_mutex_unlock(&trainer->lock);
    int rc = group ? 0 : ferry_params_wait(trainer, NULL, stream, deadline);
    for (uint32_t i = 0; group && rc == 0 && i < group->plan.key_count; i++)
        rc = ferry_params_wait(trainer, group->plan.keys[i].name, stream, deadline);
    if (rc == 0 && stream)
        rc = accelerator_drain(trainer->gpu, stream);
    return rc < 0 ? end_job_unlocked(trainer, rc) : 0;
}

/* ---- Groups -------------------------------------------------------------------------------- */

static int read_tuning(ferry_params_tuning *tuning, const ferry_params_tuning *given)
{
    if (!given)
        return fail(-EINVAL, "SGD and AdamW need a tuning, with the learning rate");
    int rc = options_read(tuning, sizeof(*tuning), given);
    const struct {
        const char *name;
        double value, limit;
    } fields[] = {{"learning_rate (lr)", tuning->learning_rate, INFINITY},
                  {"weight_decay", tuning->weight_decay, INFINITY},
                  {"momentum", tuning->momentum, INFINITY},
                  {"beta1", tuning->beta1, 1},
                  {"beta2", tuning->beta2, 1},
                  {"epsilon (eps)", tuning->epsilon, INFINITY}};
    for (size_t i = 0; rc == 0 && i < sizeof(fields) / sizeof(*fields); i++)
        if (!(fields[i].value >= 0 && fields[i].value < fields[i].limit))
            rc = fail(-EINVAL, "%s is %g: it must be at least 0 and below %g", fields[i].name,
                      fields[i].value, fields[i].limit);
    if (rc == 0 && (tuning->flags & ~(uint32_t)FERRY_PARAMS_NESTEROV))
        rc = fail(-EINVAL, "the tuning has unknown flags, 0x%x", tuning->flags);
    return rc;
}

/* With the lock, and with nothing of the group's under way or with the courier gone. */
static void destroy_group(ferry_params_group *group)
{
    ferry_params_trainer *trainer = group->trainer;
    for (uint32_t i = 0; group->keys && i < group->plan.key_count; i++) {
        struct key *key = &group->keys[i];
        if (key->hh.tbl)
            HASH_DEL(trainer->keys, key);
        if (key->group)
            key_drop_view(key, NULL);
        accelerator_free_event(trainer->gpu, key->ready);
    }
    for (uint32_t i = 0; group->slices && i < group->plan.slice_count; i++) {
        void **staging = group->slices[i].staging;
        if (staging[0])
            ferry_free(trainer->client, staging[0], NULL);
        if (staging[1])
            ferry_free(trainer->client, staging[1], trainer->out_stream);
    }
    DL_DELETE(trainer->groups, group);
    plan_destroy(&group->plan);
    free(group->keys);
    free(group->slices);
    free(group->stages);
    free(group->shards);
    free(group->holders);
    free(group);
}

/* With the lock. */
static int build_group(ferry_params_group *group)
{
    ferry_params_trainer *trainer = group->trainer;
    const struct plan *plan = &group->plan;
    group->keys = calloc(plan->key_count, sizeof(*group->keys));
    group->slices = calloc(plan->slice_count + 1, sizeof(*group->slices));
    group->stages = calloc(plan->piece_count + 1, sizeof(*group->stages));
    group->shards = calloc(plan->piece_count + 1, sizeof(*group->shards));
    group->holders = calloc(plan->piece_count + 1, sizeof(struct exchange *));
    if (!group->keys || !group->slices || !group->stages || !group->shards || !group->holders)
        return fail_out_of_memory();
    for (uint32_t i = 0; i < plan->slice_count; i++)
        group->slices[i] = (struct slice){
            .ranked.priority = plan_priority(group->number, plan->slices[i].first_piece),
            .group = group,
            .plan = &plan->slices[i]};
    for (uint32_t i = 0; i < plan->key_count; i++) {
        struct key *key = &group->keys[i], *namesake;
        const char *name = plan->keys[i].name;
        HASH_FIND_STR(trainer->keys, name, namesake);
        if (namesake)
            return fail(-EEXIST, "key '%.300s' is declared twice: give each its own name", name);
        *key = (struct key){
            .plan = &plan->keys[i], .group = group, .has_result = plan_has_optimizer(plan)};
        HASH_ADD_KEYPTR(hh, trainer->keys, name, strlen(name), key);
        if (!key->hh.tbl)
            return fail_out_of_memory();
    }
    return 0;
}

/* On a GPU a slice costs launches and its bytes cost next to nothing. Parameters are cut alike on
 * every kind of server, so that a checkpoint fits them all. */
static bool wants_large_slices(const ferry_params_trainer *trainer, ferry_params_rule rule)
{
    for (uint32_t i = 0; i < trainer->identity.servers; i++)
        if (!trainer->links[i].is_on_gpu)
            return false;
    return rule == FERRY_PARAMS_AVERAGE || rule == FERRY_PARAMS_SUM;
}

static int plan_group(ferry_params_group *group, const ferry_tensor *keys, size_t count,
                      const ferry_params_group_options *given)
{
    const struct petition *identity = &group->trainer->identity;
    ferry_params_group_options options;
    void *declaration = NULL;
    size_t bytes;
    int rc = options_read(&options, sizeof(options), given);
    if (!options.slice_bytes && wants_large_slices(group->trainer, options.rule))
        options.slice_bytes = GPU_SLICE_BYTES;
    if (rc == 0)
        rc = plan_declare(keys, count, &options, &declaration, &bytes);
    if (rc == 0)
        rc = plan_build(&group->plan, declaration, bytes, group->number, identity->servers);
    free(declaration);
    if (rc < 0 || !plan_has_optimizer(&group->plan))
        return rc;
    rc = read_tuning(&group->tuning, options.tuning);
    return rc == 0 && identity->rank == 0 ? trainer_check_sources(keys, count) : rc;
}

static void set_initializing(ferry_params_group *group, bool is_initializing)
{
    pthread_mutex_lock(&group->trainer->lock);
    group->is_initializing = is_initializing;
    pthread_mutex_unlock(&group->trainer->lock);
}

static int send_first_values(ferry_params_group *group, const ferry_tensor *keys, int64_t deadline)
{
    ferry_params_trainer *trainer = group->trainer;
    int rc = 0;
    if (trainer->identity.rank == 0) {
        set_initializing(group, true);
        rc = ferry_params_push(trainer, keys, group->plan.key_count, NULL);
        if (rc == 0)
            rc = settle(trainer, group, deadline);
        set_initializing(group, false);
    }
    if (rc == 0)
        rc = call_all(trainer, (struct call){.verb = VERB_MEET}, deadline, NULL);
    return rc < 0 ? end_job_unlocked(trainer, rc) : 0;
}

int ferry_params_declare(ferry_params_trainer *trainer, const ferry_tensor *keys, size_t count,
                         const ferry_params_group_options *options, int64_t deadline,
                         ferry_params_group **group)
{
    int rc = trainer_check(trainer);
    if (rc < 0)
        return rc;
    ferry_params_group *made = calloc(1, sizeof(*made));
    if (!made)
        return fail_out_of_memory();
    made->trainer = trainer;
    made->number = trainer->next_group;
    rc = plan_group(made, keys, count, options);
    pthread_mutex_lock(&trainer->lock);
    DL_APPEND(trainer->groups, made);
    if (rc == 0)
        rc = build_group(made);
    pthread_mutex_unlock(&trainer->lock);

    struct call call = {VERB_DECLARE, made->number, .tail = made->plan.declaration,
                        .tail_bytes = made->plan.declaration_bytes};
    if (rc == 0)
        rc = call_all(trainer, call, deadline, NULL);
    if (rc < 0) {
        pthread_mutex_lock(&trainer->lock);
        destroy_group(made);
        pthread_mutex_unlock(&trainer->lock);
        return rc;
    }
    trainer->next_group++;
    if (plan_has_optimizer(&made->plan))
        rc = send_first_values(made, keys, deadline);
    if (rc == 0 && group)
        *group = made;
    return rc;
}

static int check_group(const ferry_params_group *group)
{
    return group ? trainer_check(group->trainer) : fail(-EINVAL, "the group is NULL");
}

int ferry_params_forget(ferry_params_group *group, int64_t deadline)
{
    int rc = check_group(group);
    if (rc < 0)
        return rc;
    ferry_params_trainer *trainer = group->trainer;
    rc = settle(trainer, group, deadline);
    if (rc == 0)
        rc = call_all(trainer, (struct call){.verb = VERB_FORGET, .group = group->number}, deadline,
                      NULL);
    if (rc < 0)
        return rc;
    pthread_mutex_lock(&trainer->lock);
    destroy_group(group);
    pthread_mutex_unlock(&trainer->lock);
    return 0;
}

int ferry_params_tune(ferry_params_group *group, const ferry_params_tuning *tuning)
{
    ferry_params_tuning checked;
    int rc = check_group(group);
    if (rc == 0)
        rc = read_tuning(&checked, tuning);
    if (rc < 0)
        return rc;
    if (!plan_has_optimizer(&group->plan))
        return fail(-EINVAL, "only a group with SGD or AdamW has a tuning");
    pthread_mutex_lock(&group->trainer->lock);
    for (const struct key *key = group->trainer->open_keys; rc == 0 && key; key = key->next)
        if (key->group == group && key->is_pushing)
            rc = fail(-EBUSY, "key '%.300s' is still being pushed: tune between rounds",
                      key->plan->name);
    if (rc == 0)
        group->tuning = checked;
    pthread_mutex_unlock(&group->trainer->lock);
    return rc;
}

/* ---- Checkpoints --------------------------------------------------------------------------- */

static int call_on_checkpoint(ferry_params_trainer *trainer, enum verb verb, const char *name,
                              uint64_t generation, int64_t deadline, struct findings *findings)
{
    struct call call = {verb, .generation = generation, .tail = name, .tail_bytes = strlen(name)};
    return call_all(trainer, call, deadline, findings);
}

static int begin_checkpoint(ferry_params_trainer *trainer, const char *name, int64_t deadline,
                            struct findings *findings)
{
    int rc = trainer_check(trainer);
    if (rc == 0)
        rc = protocol_check_name(name, "checkpoint");
    if (rc < 0)
        return rc;
    const ferry_params_group *group = trainer->groups;
    while (group && !plan_has_optimizer(&group->plan))
        group = group->next;
    if (!group)
        return fail(-EINVAL, "the servers own no parameters: declare them with SGD or AdamW first");
    rc = settle(trainer, NULL, deadline);
    return rc < 0 ? rc
                  : call_on_checkpoint(trainer, VERB_FIND, name, UINT64_MAX, deadline, findings);
}

int ferry_params_save(ferry_params_trainer *trainer, const char *name, int64_t deadline)
{
    struct findings found;
    int rc = begin_checkpoint(trainer, name, deadline, &found);
    if (rc == 0)
        rc = call_on_checkpoint(trainer, VERB_SAVE, name, found.newest + 1, deadline, NULL);
    if (rc == 0)
        rc = call_on_checkpoint(trainer, VERB_PRUNE, name, found.newest + 1, deadline, NULL);
    return rc;
}

int ferry_params_restore(ferry_params_trainer *trainer, const char *name, int64_t deadline)
{
    struct findings found;
    int rc = begin_checkpoint(trainer, name, deadline, &found);
    /* A save that was cut short left a generation that not all servers have. */
    while (rc == 0 && found.oldest && found.oldest != found.newest)
        rc = call_on_checkpoint(trainer, VERB_FIND, name, found.oldest, deadline, &found);
    if (rc < 0)
        return rc;
    if (!found.oldest && found.other_servers)
        return fail(-EINVAL,
                    "checkpoint '%s' was saved by %" PRIu64 " servers and this job has %u: "
                    "restore it on as many",
                    name, found.other_servers, trainer->identity.servers);
    if (!found.oldest)
        return fail(-ENOENT, "%s checkpoint '%s' in its folder: check the name and --checkpoints",
                    found.newest ? "not every server has a file of" : "no server has a", name);
    rc = call_on_checkpoint(trainer, VERB_CHECK, name, found.oldest, deadline, NULL);
    if (rc < 0)
        return rc;
    rc = call_on_checkpoint(trainer, VERB_RESTORE, name, found.oldest, deadline, NULL);
    return rc < 0 ? end_job_unlocked(trainer, rc) : 0;
}

/* ---- Joining and leaving ------------------------------------------------------------------- */

static int read_options(ferry_params_options *options, const ferry_params_options *given)
{
    int rc = options_read(options, sizeof(*options), given);
    if (rc < 0)
        return rc;
    if (!options->world_size)
        options->world_size = 1;
    if (!options->servers)
        options->servers = getenv("FERRY_PARAMS_SERVERS");
    if (!options->servers || !*options->servers)
        return fail(-EINVAL,
                    "a trainer needs `servers` or $FERRY_PARAMS_SERVERS, as in \"ps0,ps1@node1\"");
    if (options->world_size > FERRY_PARAMS_TRAINERS_MAX)
        return fail(-EINVAL, "a job has at most %d trainers, not %u", FERRY_PARAMS_TRAINERS_MAX,
                    options->world_size);
    if (options->rank >= options->world_size)
        return fail(-EINVAL, "rank %u is not among %u trainers: ranks begin at 0", options->rank,
                    options->world_size);
    return 0;
}

int ferry_params_join(ferry_client *client, const ferry_params_options *options, int64_t deadline,
                      ferry_params_trainer **trainer)
{
    ferry_params_options settings;
    int rc = read_options(&settings, options);
    if (rc < 0)
        return rc;
    if (!client || !trainer)
        return fail(-EINVAL, "ferry_params_join() needs a client, and a place for the trainer");
    uint64_t token;
    if (getrandom(&token, sizeof(token), 0) != sizeof(token))
        return fail(-EIO, "the kernel gives no random numbers");
    ferry_params_trainer *made = malloc(sizeof(*made));
    if (!made)
        return fail_out_of_memory();
    *made = (ferry_params_trainer){
        .client = client,
        .pid = getpid(),
        .identity = {PROTOCOL_VERSION, .token = token, .rank = settings.rank,
                     .trainers = settings.world_size},
        .is_interrupted = settings.is_interrupted,
        .context = settings.context,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .changed = PTHREAD_COND_INITIALIZER,
        .repointing = PTHREAD_MUTEX_INITIALIZER,
    };
    rc = bell_create(&made->bell);
    if (rc == 0)
        rc = trainer_reach_servers(made, settings.servers, deadline);
    if (rc == 0)
        rc = thread_spawn(&made->courier, "params-courier", courier_run, made);
    made->has_courier = rc == 0;
    if (rc == 0)
        rc = call_all(made, (struct call){.verb = VERB_MEET}, deadline, NULL);
    else if (made->links)
        courier_say_goodbye(made, rc);
    if (rc < 0)
        ferry_params_leave(made);
    else
        *trainer = made;
    return rc;
}

void ferry_params_leave(ferry_params_trainer *trainer)
{
    if (!trainer || trainer->pid != getpid())
        return;
    if (trainer->has_courier) {
        pthread_mutex_lock(&trainer->lock);
        bool is_abrupt = trainer->pending && !trainer->failure;
        end_job(trainer, is_abrupt ? fail(-ECANCELED, "it left in the middle of a round") : 0);
        pthread_mutex_unlock(&trainer->lock);
        pthread_join(trainer->courier, NULL);
    }
    while (trainer->groups)
        destroy_group(trainer->groups);
    accelerator_free_event(trainer->gpu, trainer->landed);
    accelerator_close(trainer->gpu);
    if (trainer->bell >= 0)
        close(trainer->bell);
    pthread_cond_destroy(&trainer->changed);
    pthread_mutex_destroy(&trainer->lock);
    pthread_mutex_destroy(&trainer->repointing);
    free(trainer->links);
    free(trainer);
}

void ferry_params_abort(ferry_params_trainer *trainer, const char *why)
{
    if (!trainer || trainer->pid != getpid())
        return;
    end_job_unlocked(trainer, fail(-ECANCELED, "%s", why && *why ? why : "it gave no reason"));
    ferry_params_leave(trainer);
}
