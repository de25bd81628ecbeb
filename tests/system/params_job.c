/* tests/system/params_job.c: see params_job.h. */
#include "tests/system/params_job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

ferry_client *own_client;
ferry_params_trainer *trainer;
uint32_t rank;

/* Children inherit these. */
static struct job *current;
static uint32_t server_index;
static int expected_outcome;
static void (*trainer_body)(void);

static void serve(void *argument)
{
    (void)argument;
    char name[16];
    snprintf(name, sizeof name, "ps%u", server_index);
    ferry_client *client = client_of(current->brokers[server_index % 2], name);
    ferry_params_server_options options = {sizeof options, scratch_path("checkpoints"), 2,
                                           current->device};
    ferry_params_server *server;
    assert_ok(ferry_params_serve(client, name, &options, SOON, &server));
    child_report();
    assert_fails(ferry_params_server_wait(server, FERRY_FOREVER), -expected_outcome);
    ferry_params_server_close(server);
    ferry_disconnect(client);
}

void job_start_servers(struct job *job, int outcome)
{
    current = job;
    expected_outcome = outcome;
    *job->server_list = '\0';
    for (server_index = 0; server_index < job->servers; server_index++) {
        char name[16];
        size_t used = strlen(job->server_list);
        snprintf(name, sizeof name, "ps%u", server_index);
        snprintf(job->server_list + used, sizeof job->server_list - used, "%s%s", used ? ", " : "",
                 channel_at(name, job->brokers[server_index % 2]));
        job->server_pids[server_index] = child_start(serve, NULL);
        child_await(job->server_pids[server_index]);
    }
}

static void train(void *argument)
{
    (void)argument;
    own_client = client_of(current->brokers[rank % 2], "trainer");
    ferry_params_options options = {sizeof options, current->server_list, rank,
                                    .world_size = current->trainers};
    assert_ok(ferry_params_join(own_client, &options, SOON, &trainer));
    trainer_body();
    ferry_params_leave(trainer);
    ferry_disconnect(own_client);
}

void job_start_trainers(struct job *job, void (*body)(void))
{
    current = job;
    trainer_body = body;
    for (rank = 0; rank < job->trainers; rank++)
        job->trainer_pids[rank] = child_start(train, NULL);
}

void job_finish(struct job *job)
{
    for (uint32_t i = 0; i < job->trainers; i++)
        if (job->trainer_pids[i])
            child_join(job->trainer_pids[i]);
    for (uint32_t i = 0; i < job->servers; i++)
        if (job->server_pids[i])
            child_join(job->server_pids[i]);
}

void job_run(struct job *job, void (*body)(void))
{
    job_start_servers(job, 0);
    job_start_trainers(job, body);
    job_finish(job);
}

ferry_tensor vector_of(const char *name, int64_t elements, float value)
{
    static struct vector {
        struct vector *older;
        int64_t elements;
        float values[];
    } * newest;
    struct vector *vector = malloc(sizeof *vector + (size_t)elements * sizeof(float));
    assert_non_null(vector);
    *vector = (struct vector){newest, elements};
    newest = vector;
    ferry_tensor tensor = {name, vector->values, &vector->elements, .ndim = 1,
                           .dtype = FERRY_FLOAT32};
    vector_set(&tensor, value);
    return tensor;
}

void vector_set(const ferry_tensor *vector, float value)
{
    for (int64_t i = 0; i < *vector->shape; i++)
        ((float *)vector->data)[i] = value;
}

bool vector_is(const ferry_tensor *vector, float value)
{
    for (int64_t i = 0; i < *vector->shape; i++)
        if (((float *)vector->data)[i] != value)
            return false;
    return true;
}
