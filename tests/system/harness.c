/* tests/system/harness.c: one test's course, its assertions and its files. */
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tests/system/scene.h"

static struct {
    char folder[40];
    bool has_passed;
} scene;

const char *setting(const char *name, const char *otherwise)
{
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

const char *brief_text(const char *format, ...)
{
    static _Thread_local char texts[17][PATH_MAX];
    static _Thread_local unsigned next;
    char *text = texts[next++ % COUNT_OF(texts)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, PATH_MAX, format, arguments);
    va_end(arguments);
    return text;
}

char *read_text(const char *path)
{
    FILE *file = fopen(path, "re");
    char *text = NULL;
    size_t capacity = 0;
    bool has_text = file && getdelim(&text, &capacity, '\0', file) > 0;
    if (file)
        fclose(file);
    if (has_text)
        return text;
    free(text);
    return strdup("");
}

__attribute__((constructor)) static void apply_filter(void)
{
    cmocka_set_test_filter(setting("FERRY_TEST_FILTER", NULL));
    cmocka_set_skip_filter(setting("FERRY_TEST_SKIP", NULL));
    setvbuf(stdout, NULL, _IOLBF, 0);
}

bool is_long_form(void)
{
    return strcmp(setting("FERRY_FULL", "0"), "1") == 0;
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void sleep_seconds(double seconds)
{
    struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    while (nanosleep(&left, &left) < 0 && errno == EINTR)
        continue;
}

void check_status(int status, int expected, const char *call, const char *file, int line)
{
    if (status == expected)
        return;
    print_error("%s\n  gave %s, not %s%s%s\n", call,
                status < 0 ? strerrorname_np(-status) : "success",
                expected ? strerrorname_np(-expected) : "0", status < 0 ? ": " : "",
                status < 0 ? ferry_last_error() : "");
    _fail(file, line);
}

bool is_unanswered(int status)
{
    return status == -ETIMEDOUT && strstr(ferry_last_error(), "has not answered");
}

void check_contains(const char *text, const char *part, const char *file, int line)
{
    if (strstr(text, part))
        return;
    print_error("\"%s\" is missing from: %s\n", part, text);
    _fail(file, line);
}

void keep_waiting(double began, const char *condition, const char *file, int line)
{
    double waited = seconds_now() - began;
    if (waited > PATIENCE_SECONDS) {
        print_error("still not true: %s\n", condition);
        _fail(file, line);
    }
    sleep_seconds(0.0005 + waited / 20);
}

const char *scratch_path(const char *name)
{
    if (!scene.folder[0]) {
        /* Not $TMPDIR, which may be too long for a socket's path. */
        strcpy(scene.folder, "/tmp/ferry-test-XXXXXX");
        assert_non_null(mkdtemp(scene.folder));
    }
    return brief_text("%s/%s", scene.folder, name);
}

const char *build_path(const char *name)
{
    const char *build = setting("FERRY_BUILD", NULL);
    if (build)
        return brief_text("%s/%s", build, name);
    char program[PATH_MAX];
    assert_non_null(realpath("/proc/self/exe", program));
    *strrchr(program, '/') = '\0';
    return brief_text("%s/../%s", program, name);
}

void harness_run(void **state)
{
    ((const struct harness_case *)*state)->test(state);
    scene.has_passed = true;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int harness_teardown(void **state)
{
    (void)state;
    children_end();
    bool is_clean = brokers_end(scene.has_passed);
    if (scene.folder[0])
        nftw(scene.folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    memset(&scene, 0, sizeof scene);
    return is_clean ? 0 : -1;
}
