/* tests/system/params_job.h: a job of the parameter service, with a process for each of its parts.
 * Even ranks and servers are on one broker and odd ones on the other, which may be the same. */
#pragma once
#include "tensorferry_params.h"
#include "tests/system/harness.h"

#define JOB_PARTS_MAX 8

struct job {
    struct broker *brokers[2];
    uint32_t trainers, servers;
    ferry_device device; /* of the servers */
    pid_t trainer_pids[JOB_PARTS_MAX], server_pids[JOB_PARTS_MAX];
    char server_list[256];
};

/* What the body of a trainer works with. */
extern ferry_client *own_client;
extern ferry_params_trainer *trainer;
extern uint32_t rank;

/** Start the servers. Each must see its job end with `outcome`, 0 or a negative errno. */
void job_start_servers(struct job *job, int outcome);

/** Start the trainers, which join, run `body` and leave. */
void job_start_trainers(struct job *job, void (*body)(void));

/** Wait for every part whose pid has not been set to 0. */
void job_finish(struct job *job);

void job_run(struct job *job, void (*body)(void));

#define GROUP_OPTIONS(...)                                                                         \
    (&(ferry_params_group_options){.size = sizeof(ferry_params_group_options), __VA_ARGS__})
#define TUNING(...) (&(ferry_params_tuning){.size = sizeof(ferry_params_tuning), __VA_ARGS__})

/** A float32 vector on the host, which is never freed, with each element set to `value`. */
ferry_tensor vector_of(const char *name, int64_t elements, float value);
void vector_set(const ferry_tensor *vector, float value);
bool vector_is(const ferry_tensor *vector, float value);
