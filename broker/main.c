/* broker/main.c: ferryd's command line. Exit status: 0 done, 1 failed, 2 wrong call. */
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "broker/config/keys.h"
#include "broker/daemon.h"

#define EXIT_USAGE 2
#define GO_ON (-1)

static const char usage[] =
    "Usage: ferryd [--config FILE] [--set SECTION.KEY=VALUE]... [--check]\n"
    "\n"
    "Run this host's tensorferry broker in the foreground. It needs no file: by\n"
    "default it serves its own user from a quarter of the memory, and opens no port.\n"
    "\n"
    "  -c, --config FILE    read settings from an INI file (default: $FERRYD_CONFIG)\n"
    "  -s, --set KEY=VALUE  override a setting, as in --set pool.host.size=8GiB;\n"
    "                       so does a variable, as in FERRYD_POOL_HOST_SIZE=8GiB\n"
    "      --check          print the resulting settings or their mistakes, and exit\n"
    "      --ready-fd N     once ready, write a line of JSON to descriptor N\n"
    "      --exit-with PID  stop when that process exits\n"
    "  -h, --help           show this\n"
    "      --version        show the version\n"
    "\n"
    "SIGHUP reloads the settings. SIGTERM and SIGINT drain and stop the broker.\n";

static bool parse_number(const char *text, int least, int *number)
{
    char *end;
    long value = strtol(text, &end, 10);
    *number = (int)value;
    return end != text && !*end && value >= least && value <= INT_MAX;
}

static int wrong_call(const char *problem, const char *word)
{
    fprintf(stderr, "ferryd: %s%s; see ferryd --help\n", problem, word);
    return EXIT_USAGE;
}

static int parse_arguments(int count, char **words, struct launch *launch, bool *only_checks)
{
    static const struct option options[] = {
        {"config", required_argument, NULL, 'c'},    {"set", required_argument, NULL, 's'},
        {"check", no_argument, NULL, 'k'},           {"ready-fd", required_argument, NULL, 'r'},
        {"exit-with", required_argument, NULL, 'x'}, {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},         {NULL, 0, NULL, 0}};
    for (int option; (option = getopt_long(count, words, ":c:s:h", options, NULL)) != -1;) {
        switch (option) {
        case 'c':
            if (launch->sources.file)
                return wrong_call("there can be only one --config, so drop ", optarg);
            launch->sources.file = optarg;
            break;
        case 's':
            launch->sources.flags[launch->sources.flag_count++] = optarg;
            break;
        case 'k':
            *only_checks = true;
            break;
        case 'r':
            if (!parse_number(optarg, 0, &launch->ready_fd) || fcntl(launch->ready_fd, F_GETFD) < 0)
                return wrong_call("--ready-fd takes an open descriptor, not ", optarg);
            break;
        case 'x':
            if (!parse_number(optarg, 1, &launch->exit_with))
                return wrong_call("--exit-with takes a process id, not ", optarg);
            break;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        case 'v':
            puts("ferryd " FERRY_VERSION);
            return EXIT_SUCCESS;
        case ':':
            return wrong_call("a value must follow ", words[optind - 1]);
        default:
            return wrong_call("unknown option ",
                              optopt ? (char[]){'-', (char)optopt, 0} : words[optind - 1]);
        }
    }
    if (optind < count)
        return wrong_call("to read a file, write --config ", words[optind]);
    const char *file = getenv("FERRYD_CONFIG");
    if (!launch->sources.file && file && *file)
        launch->sources.file = file;
    return GO_ON;
}

/* Otherwise a pool could get the number of a closed stream, and log lines would land in it. */
static void occupy_standard_descriptors(void)
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    if (fd >= 0)
        close(fd);
}

int main(int count, char **words)
{
    occupy_standard_descriptors();
    static struct settings settings;
    struct launch launch = {.sources.flags = config_must(calloc((size_t)count, sizeof(char *))),
                            .ready_fd = -1};
    bool only_checks = false;
    int status = parse_arguments(count, words, &launch, &only_checks);
    if (status == GO_ON) {
        bool is_good = settings_load(&settings, &launch.sources, stderr) &&
                       settings_check_for_start(&settings);
        status = is_good ? EXIT_SUCCESS : EXIT_FAILURE;
        if (is_good && only_checks)
            config_print(&settings.config, stdout);
        else if (is_good)
            status = daemon_run(&launch, &settings);
    }
    settings_clear(&settings);
    free(launch.sources.flags);
    return status;
}
