/* broker/daemon.c: see daemon.h. All of it runs on the conductor's thread.
 *
 * The socket's path is claimed first, so that a second broker touches nothing of a live one's, and
 * is listened on last, so that a client who can connect finds everything ready. */
#include "broker/daemon.h"

#include <errno.h>
#include <jansson.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/config/keys.h"
#include "broker/io/clients.h"
#include "broker/io/http.h"
#include "broker/io/log.h"
#include "broker/io/loop.h"
#include "broker/io/monitor.h"
#include "broker/io/parent.h"
#include "broker/io/socket_file.h"
#include "broker/io/tenant.h"
#include "broker/move/staging.h"

#define DRAIN_CHECK_NS INT64_C(20000000)
#define COMPANION_CHECK_NS INT64_C(250000000)
#define FILES_ADVISED 1024

struct daemon {
    const struct launch *launch;
    struct premises premises;
    struct section *broker;
    struct peer_identity self;
    struct core_io io;
    struct duty *core_duty;
    struct tenant *tenants;
    struct socket_file *socket_file;
    struct clients *clients;
    struct monitor monitor;
    struct http *http;

    int signals, companion; /* a signalfd, and the pidfd of --exit-with */
    struct watch *signal_watch, *companion_watch;
    struct timer *drain_timer, *companion_timer;
    int64_t drain_timeout, drain_deadline;
    bool is_finished;

    char reason[2 * NOTICE_BYTES]; /* why the start failed */
};

static int64_t tell_time(void *context)
{
    const struct daemon *daemon = context;
    return loop_now(daemon->premises.loop);
}

static void log_for_core(void *context, enum log_level level, const char *text)
{
    (void)context;
    /* Four formats, so that each level has a budget of its own. */
    static const char formats[LOG_DEBUG + 1][3] = {"%s", "%s", "%s", "%s"};
    log_write(level, formats[level], text);
}

static int dial(void *context, struct link *link, const char *target, char *reason, size_t capacity)
{
    const struct daemon *daemon = context;
    if (daemon->premises.links)
        return links_dial(daemon->premises.links, link, target, reason, capacity);
    snprintf(reason, capacity, "the broker is stopping");
    return -ESHUTDOWN;
}

static void describe(void *context, void *tenant, json_t *report)
{
    struct daemon *daemon = context;
    monitor_describe(&daemon->monitor, tenant, report);
}

static bool step_core(void *core)
{
    return core_step(core);
}

static int64_t prepare_core_to_sleep(void *core)
{
    return core_prepare_to_sleep(core);
}

/* Put into effect whatever can change while the broker runs. It takes the lists of users. */
static void apply(struct daemon *daemon, struct settings *settings)
{
    struct section *broker = config_find(&settings->config, SECTION_BROKER, "");
    log_set_level(config_number(broker, KEY_BROKER_LOG_LEVEL));
    loop_set_spin(daemon->premises.loop, config_number(broker, KEY_BROKER_SPIN));
    daemon->drain_timeout = config_number(broker, KEY_BROKER_DRAIN_TIMEOUT);

    bool is_shared = false;
    struct tenant *tenant;
    LL_FOREACH (daemon->tenants, tenant) {
        access_clear(&tenant->access);
        struct access *access = settings->access;
        config_each (&settings->config, SECTION_NAMESPACE, section) {
            if (strcmp(section->name, tenant->name) == 0) {
                tenant->access = *access;
                *access = (struct access){0};
                struct space_quotas quotas = {
                    .clients = (uint32_t)config_number(section, KEY_NAMESPACE_MAX_CLIENTS),
                    .channels = (uint32_t)config_number(section, KEY_NAMESPACE_MAX_CHANNELS),
                    .client_bytes =
                        (uint64_t)config_number(section, KEY_NAMESPACE_MAX_CLIENT_BYTES)};
                core_set_quotas(tenant->space, &quotas);
            }
            access++;
        }
        is_shared |= access_is_shared(&tenant->access);
    }
    socket_file_share(daemon->socket_file, is_shared);
}

static void reload(struct daemon *daemon)
{
    char *problems = NULL, *rest = NULL;
    size_t bytes;
    FILE *stream = config_must(open_memstream(&problems, &bytes));
    struct settings *settings = config_must(calloc(1, sizeof *settings));
    bool is_good = settings_load(settings, &daemon->launch->sources, stream);
    if (is_good && daemon->premises.links &&
        links_set_peers(daemon->premises.links, settings->fabric.peers, settings->fabric.peer_count,
                        daemon->reason, sizeof daemon->reason) < 0) {
        fprintf(stream, "%s\n", daemon->reason);
        is_good = false;
    }
    if (is_good) {
        apply(daemon, settings);
        config_warn_of_fixed_changes(daemon->premises.config, &settings->config);
    }
    fclose(stream);
    for (char *line = problems; (line = strtok_r(line, "\n", &rest)); line = NULL)
        log_write(is_good ? LOG_WARNING : LOG_ERROR, "reload: %s", line);
    if (is_good)
        log_info("reloaded the configuration");
    else
        log_error("kept the old configuration, because the new one has mistakes");
    daemon->monitor.has_failed_reload = !is_good;
    settings_clear(settings);
    free(settings);
    free(problems);
}

static void check_drain(void *context)
{
    struct daemon *daemon = context;
    uint64_t backlog = core_backlog(daemon->premises.core);
    int64_t now = loop_now(daemon->premises.loop);
    if (backlog && now < daemon->drain_deadline) {
        loop_timer_set(daemon->drain_timer, now + DRAIN_CHECK_NS);
        return;
    }
    if (backlog)
        log_warning("stopping with %lu message%s undelivered or retained; broker.drain_timeout "
                    "sets how long "
                    "receivers have to take them",
                    backlog, backlog == 1 ? "" : "s");
    daemon->is_finished = true;
}

/* Clients and peers are served as before, since it is they who empty the channels. A second
 * request to stop ends the wait. */
static void begin_drain(struct daemon *daemon)
{
    int64_t timeout = daemon->monitor.is_draining ? 0 : daemon->drain_timeout;
    if (timeout)
        log_info("draining for up to %g s", (double)timeout / 1e9);
    parent_notify("STOPPING=1");
    daemon->monitor.is_draining = true;
    daemon->drain_deadline = loop_now(daemon->premises.loop) + timeout;
    /* A moment later, so that the core has seen what was sent just before. */
    loop_timer_set(daemon->drain_timer,
                   loop_now(daemon->premises.loop) + (timeout ? DRAIN_CHECK_NS : 0));
}

static void on_signal(void *context, short events)
{
    (void)events;
    struct daemon *daemon = context;
    struct signalfd_siginfo signal;
    if (read(daemon->signals, &signal, sizeof signal) != sizeof signal)
        return;
    if (signal.ssi_signo == SIGHUP)
        reload(daemon);
    else
        begin_drain(daemon);
}

static void on_companion_exit(void *context, short events)
{
    (void)events;
    struct daemon *daemon = context;
    log_info("process %d has exited", daemon->launch->exit_with);
    loop_unwatch(daemon->companion_watch);
    daemon->companion_watch = NULL;
    if (!daemon->monitor.is_draining)
        begin_drain(daemon);
}

static bool companion_exists(const struct daemon *daemon)
{
    return kill(daemon->launch->exit_with, 0) == 0 || errno != ESRCH;
}

/* For kernels before Linux 5.3, and sandboxes, that give no pidfd. */
static void check_companion(void *context)
{
    struct daemon *daemon = context;
    if (companion_exists(daemon))
        loop_timer_set(daemon->companion_timer,
                       loop_now(daemon->premises.loop) + COMPANION_CHECK_NS);
    else
        on_companion_exit(daemon, 0);
}

static bool fail(struct daemon *daemon, const char *what, int error)
{
    snprintf(daemon->reason, sizeof daemon->reason, "%s (%s)", what, strerror(error));
    return false;
}

static void raise_limit(int resource)
{
    struct rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
    if (resource == RLIMIT_NOFILE && limit.rlim_max < FILES_ADVISED)
        log_warning("only %lu file descriptors are allowed, and a client takes 3, and 1 for each "
                    "sender or receiver; raise ulimit -Hn, or LimitNOFILE",
                    limit.rlim_max);
}

/* Before any thread exists, so that all of them inherit the blocked signals. */
static bool start_loop(struct daemon *daemon)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGHUP);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    enum loop_kind kind = config_number(daemon->broker, KEY_BROKER_LOOP);
    int rc = loop_create(kind, &daemon->premises.loop);
    if (rc < 0)
        return fail(daemon,
                    kind == LOOP_IO_URING ? "io_uring is not available; allow it, or set "
                                            "broker.loop = auto"
                                          : "cannot start the event loop",
                    -rc);
    struct loop *loop = daemon->premises.loop;
    daemon->drain_timer = config_must(loop_timer(loop, check_drain, daemon));
    daemon->signals = signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (daemon->signals < 0)
        return fail(daemon, "cannot receive signals", errno);
    daemon->signal_watch =
        config_must(loop_watch(loop, daemon->signals, POLLIN, on_signal, daemon));
    if (!daemon->launch->exit_with)
        return true;
    daemon->companion = (int)syscall(SYS_pidfd_open, daemon->launch->exit_with, 0);
    if (daemon->companion >= 0) {
        daemon->companion_watch =
            config_must(loop_watch(loop, daemon->companion, POLLIN, on_companion_exit, daemon));
        return true;
    }
    if (!companion_exists(daemon))
        return fail(daemon, "cannot watch the process of --exit-with", ESRCH);
    daemon->companion_timer = config_must(loop_timer(loop, check_companion, daemon));
    check_companion(daemon);
    return true;
}

static bool start_core(struct daemon *daemon, const struct settings *settings)
{
    struct premises *premises = &daemon->premises;
    snprintf(daemon->self.name, sizeof daemon->self.name, "%s",
             config_text(daemon->broker, KEY_BROKER_NAME));
    if (getrandom(&daemon->self.incarnation, sizeof daemon->self.incarnation, 0) < 0)
        return fail(daemon, "cannot get random bytes", errno);
    daemon->self.incarnation |= 1;

    daemon->io = (struct core_io){
        .context = daemon,
        .now = tell_time,
        .log = log_for_core,
        .respond = clients_respond,
        .respond_document = clients_respond_document,
        .expel = clients_expel,
        .bell_open = clients_bell_open,
        .bell_ring = clients_bell_ring,
        .bell_close = clients_bell_close,
        .cell_map = tenant_cell_map,
        .cell_wipe = tenant_cell_wipe,
        .commit = tenant_commit,
        .decommit = tenant_decommit,
        .describe = describe,
    };
    if (config_find(premises->config, SECTION_FABRIC, "")) {
        premises->links = links_create(premises->loop, &settings->fabric, &daemon->self,
                                       daemon->reason, sizeof daemon->reason);
        if (!premises->links)
            return false;
        premises->staging = config_must(staging_create(premises->loop));
        daemon->io.dial = dial;
        daemon->io.transmit = links_transmit;
        daemon->io.pull = links_pull;
    }
    premises->core = config_must(core_create(&daemon->io, &daemon->self));
    static const struct duty_cycle cycle = {step_core, prepare_core_to_sleep};
    daemon->core_duty = config_must(loop_add_duty(premises->loop, &cycle, premises->core));

    config_each (premises->config, SECTION_NAMESPACE, section) {
        struct tenant *tenant = config_must(calloc(1, sizeof *tenant));
        LL_APPEND(daemon->tenants, tenant);
        if (tenant_open(tenant, premises, section->name, daemon->reason, sizeof daemon->reason) < 0)
            return false;
    }
    return true;
}

static bool open_doors(struct daemon *daemon)
{
    const struct premises *premises = &daemon->premises;
    char *reason = daemon->reason;
    size_t capacity = sizeof daemon->reason;
    monitor_start(&daemon->monitor, premises, daemon->tenants);
    config_each (premises->config, SECTION_METRICS, metrics) {
        daemon->http = http_create(premises->loop, config_text(metrics, KEY_METRICS_LISTEN),
                                   monitor_serve, &daemon->monitor, reason, capacity);
        if (!daemon->http)
            return false;
        log_info("metrics are at http://%s/metrics", http_address(daemon->http));
    }
    if (premises->links && links_start(premises->links, premises->core,
                                       staging_detour(premises->staging), reason, capacity) < 0)
        return false;
    int fd = socket_file_listen(daemon->socket_file, reason, capacity);
    if (fd < 0)
        return false;
    daemon->clients = config_must(clients_create(premises->loop, fd, daemon->tenants));
    return true;
}

static bool start(struct daemon *daemon, struct settings *settings)
{
    log_set_level(config_number(daemon->broker, KEY_BROKER_LOG_LEVEL));
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    if (!start_loop(daemon))
        return false;
    const char *path = config_text(daemon->broker, KEY_BROKER_SOCKET);
    daemon->socket_file = socket_file_claim(path, daemon->reason, sizeof daemon->reason);
    if (!daemon->socket_file || !start_core(daemon, settings) || !open_doors(daemon))
        return false;
    apply(daemon, settings);

    log_info("broker %s " FERRY_VERSION " is ready on %s, using %s", daemon->self.name, path,
             loop_name(daemon->premises.loop));
    parent_notify("READY=1");
    if (daemon->launch->ready_fd >= 0)
        parent_report_ready(daemon->launch->ready_fd, daemon->self.name, path,
                            daemon->premises.links ? daemon->self.address : NULL,
                            daemon->http ? http_address(daemon->http) : NULL);
    return true;
}

/* Links end before clients do, so that peers hear of a lost broker and not of closed senders. */
static void stop(struct daemon *daemon)
{
    struct premises *premises = &daemon->premises;
    struct tenant *tenant, *next;
    LL_FOREACH (daemon->tenants, tenant)
        tenant_stop(tenant);
    http_destroy(daemon->http);
    struct links *links = premises->links;
    premises->links = NULL;
    links_destroy(links);
    staging_destroy(premises->staging);
    clients_destroy(daemon->clients);
    loop_remove_duty(daemon->core_duty);
    if (premises->core)
        core_destroy(premises->core);
    monitor_stop(&daemon->monitor);

    loop_unwatch(daemon->signal_watch);
    loop_unwatch(daemon->companion_watch);
    loop_timer_free(daemon->drain_timer);
    loop_timer_free(daemon->companion_timer);
    if (premises->loop)
        loop_destroy(premises->loop);
    socket_file_release(daemon->socket_file);
    LL_FOREACH_SAFE (daemon->tenants, tenant, next) {
        tenant_close(tenant);
        free(tenant);
    }
}

int daemon_run(const struct launch *launch, struct settings *settings)
{
    struct daemon daemon = {.launch = launch,
                            .premises.config = &settings->config,
                            .broker = config_find(&settings->config, SECTION_BROKER, "")};
    bool has_started = start(&daemon, settings);
    if (!has_started)
        log_error("%s", daemon.reason);
    while (has_started && !daemon.is_finished)
        loop_turn(daemon.premises.loop, INT64_MAX);
    stop(&daemon);
    if (has_started)
        log_info("stopped");
    return has_started ? EXIT_SUCCESS : EXIT_FAILURE;
}
