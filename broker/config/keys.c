/* broker/config/keys.c: every key, and the spelling of values. docs/configuration.md and
 * conf/ferryd.ini list the same keys, and a test holds them to it. */
#include "broker/config/keys.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "common/wire.h"

#define SECOND INT64_C(1000000000)
#define WORD_MAX 64
#define CHOICES(...) .type = VALUE_CHOICE, .choices = ((const char *const[]){__VA_ARGS__, NULL})
#define SIZE .type = VALUE_SIZE, .most = POOL_BYTES_MAX
#define DURATION(limit) .type = VALUE_DURATION, .most = (limit)
#define COUNT(limit) .type = VALUE_COUNT, .most = (limit)
#define NOT_ZERO .is_positive = true
#define RELOADS .is_reloadable = true

const struct section_rule section_rules[SECTION_KINDS] = {
    [SECTION_BROKER] = {"broker", false, KEY_BROKER_NAME, KEY_NAMESPACE_USERS},
    [SECTION_NAMESPACE] = {"namespace", true, KEY_NAMESPACE_USERS, KEY_POOL_NAMESPACE},
    [SECTION_POOL] = {"pool", true, KEY_POOL_NAMESPACE, KEY_FABRIC_LISTEN},
    [SECTION_FABRIC] = {"fabric", false, KEY_FABRIC_LISTEN, KEY_PEER_ADDRESS},
    [SECTION_PEER] = {"peer", true, KEY_PEER_ADDRESS, KEY_METRICS_LISTEN},
    [SECTION_METRICS] = {"metrics", false, KEY_METRICS_LISTEN, KEY_COUNT},
};

/* Choices are in the order of their enums. */
const struct key_rule key_rules[KEY_COUNT] = {
    [KEY_BROKER_NAME] = {"name", .type = VALUE_NAME},
    [KEY_BROKER_SOCKET] = {"socket", .type = VALUE_PATH},
    [KEY_BROKER_LOOP] = {"loop", CHOICES("auto", "io_uring", "epoll"), .fallback = "auto"},
    [KEY_BROKER_SPIN] = {"spin", DURATION(SECOND), .fallback = "50us", RELOADS},
    [KEY_BROKER_LOG_LEVEL] = {"log_level", CHOICES("error", "warning", "info", "debug"),
                              .fallback = "info", RELOADS},
    [KEY_BROKER_DRAIN_TIMEOUT] = {"drain_timeout", DURATION(86400 * SECOND), .fallback = "0",
                                  RELOADS},
    [KEY_NAMESPACE_USERS] = {"users", .type = VALUE_TEXT, RELOADS},
    [KEY_NAMESPACE_GROUPS] = {"groups", .type = VALUE_TEXT, RELOADS},
    [KEY_NAMESPACE_MAX_CLIENTS] = {"max_clients", COUNT(INT32_MAX), NOT_ZERO, RELOADS},
    [KEY_NAMESPACE_MAX_CHANNELS] = {"max_channels", COUNT(INT32_MAX), NOT_ZERO, RELOADS},
    [KEY_NAMESPACE_MAX_CLIENT_BYTES] = {"max_client_bytes", SIZE, NOT_ZERO, RELOADS},
    [KEY_POOL_NAMESPACE] = {"namespace", .type = VALUE_NAME, .fallback = DEFAULT_NAMESPACE},
    [KEY_POOL_DEVICE] = {"device", .type = VALUE_DEVICE, .fallback = "host"},
    [KEY_POOL_SIZE] = {"size", SIZE},
    [KEY_POOL_INBOUND] = {"inbound", SIZE},
    [KEY_POOL_COMMIT] = {"commit", CHOICES("on_demand", "at_start"), .fallback = "on_demand"},
    [KEY_POOL_HUGE_PAGES] = {"huge_pages", CHOICES("auto", "no", "2MiB", "1GiB"),
                             .fallback = "auto"},
    [KEY_POOL_NUMA_NODE] = {"numa_node", COUNT(1023)},
    [KEY_POOL_GPUDIRECT] = {"gpudirect", CHOICES("auto", "no"), .fallback = "auto"},
    [KEY_FABRIC_LISTEN] = {"listen", .type = VALUE_TEXT},
    [KEY_FABRIC_ADVERTISE] = {"advertise", .type = VALUE_TEXT},
    [KEY_FABRIC_KEY_FILE] = {"key_file", .type = VALUE_PATH},
    [KEY_FABRIC_PROVIDER] = {"provider", CHOICES("auto", "tcp", "verbs", "efa"),
                             .fallback = "auto"},
    [KEY_FABRIC_NICS] = {"nics", .type = VALUE_TEXT},
    [KEY_FABRIC_RAILS] = {"rails", COUNT(32), NOT_ZERO},
    [KEY_FABRIC_THREADS] = {"threads", CHOICES("auto", "yes", "no"), .fallback = "auto"},
    [KEY_FABRIC_DATA_PORTS] = {"data_ports", .type = VALUE_TEXT},
    [KEY_FABRIC_PEER_TIMEOUT] = {"peer_timeout", DURATION(86400 * SECOND), NOT_ZERO},
    [KEY_FABRIC_RENDEZVOUS] = {"rendezvous", .type = VALUE_PATH},
    [KEY_FABRIC_LIBRARY] = {"library", .type = VALUE_PATH},
    [KEY_PEER_ADDRESS] = {"address", .type = VALUE_TEXT, RELOADS},
    [KEY_METRICS_LISTEN] = {"listen", .type = VALUE_TEXT, .fallback = "127.0.0.1:9461"},
    [KEY_METRICS_CHANNELS] = {"channels", .type = VALUE_TEXT,
                              .fallback = "mailbox/*, queue/*, topic/*"},
};

struct unit {
    const char *names; /* each between spaces */
    int64_t factor;
};

static const struct unit size_units[] = {
    {"  b byte bytes ", 1},
    {" k ki kib ", INT64_C(1) << 10},
    {" m mi mib ", INT64_C(1) << 20},
    {" g gi gib ", INT64_C(1) << 30},
    {" t ti tib ", INT64_C(1) << 40},
    {" kb ", 1000},
    {" mb ", 1000000},
    {" gb ", 1000000000},
    {" tb ", 1000000000000},
    {NULL, 0},
};

static const struct unit time_units[] = {
    {" ns ", 1},
    {" us \u00b5s \u03bcs ", 1000},
    {" ms ", 1000000},
    {" s sec secs second seconds ", SECOND},
    {" m min mins minute minutes ", 60 * SECOND},
    {" h hour hours ", 3600 * SECOND},
    {NULL, 0},
};

static char fold(char letter)
{
    return letter == '-' || letter == '.' ? '_' : (char)tolower((unsigned char)letter);
}

bool words_match(const char *a, const char *b)
{
    while (*a && fold(*a) == fold(*b)) {
        a++;
        b++;
    }
    return !*a && !*b;
}

bool value_is_name(const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || fold(text[length]) == '_')
        length++;
    return length && length <= FERRY_NAME_MAX && !text[length];
}

static bool parse_count(const char *text, int64_t most, int64_t *number)
{
    char *end;
    *number = strtoll(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && *number <= most;
}

/* A decimal number and a unit. Zero needs none. */
static bool parse_amount(const char *text, const struct unit *units, int64_t most, int64_t *number)
{
    char *end, word[WORD_MAX];
    long double amount = strtold(text, &end);
    if (end == text || end != text + strspn(text, "0123456789."))
        return false;
    end += strspn(end, " \t");
    if (strchr(end, ' ') || snprintf(word, sizeof word, " %s ", end) >= WORD_MAX)
        return false;
    while (units->names && !strcasestr(units->names, word))
        units++;
    if (!units->names && (amount != 0 || *end))
        return false;
    amount *= units->factor;
    if (amount > most || (units->factor == 1 && amount != (int64_t)amount))
        return false;
    *number = (int64_t)(amount + 0.5L);
    return true;
}

static bool is_synonym(const char *text, const char *choice)
{
    static const char *const synonyms[][2] = {
        {"true", "yes"}, {"on", "yes"}, {"1", "yes"},        {"false", "no"},
        {"off", "no"},   {"0", "no"},   {"warn", "warning"}, {"uring", "io_uring"}};
    for (size_t i = 0; i < sizeof synonyms / sizeof *synonyms; i++)
        if (words_match(text, synonyms[i][0]) && words_match(choice, synonyms[i][1]))
            return true;
    int64_t meant, offered;
    return parse_amount(choice, size_units, INT64_MAX, &offered) &&
           parse_amount(text, size_units, offered, &meant) && meant == offered;
}

static bool parse_choice(const char *const *choices, const char *text, int64_t *number,
                         char *advice, size_t capacity)
{
    struct guess guess = {.word = text};
    char list[WORD_MAX] = "";
    for (*number = 0; choices[*number]; ++*number) {
        const char *choice = choices[*number];
        if (words_match(text, choice) || is_synonym(text, choice))
            return true;
        guess_offer(&guess, choice);
        size_t used = strlen(list);
        const char *joint = !used ? "" : choices[*number + 1] ? ", " : " or ";
        snprintf(list + used, sizeof list - used, "%s%s", joint, choice);
    }
    snprintf(advice, capacity, "it must be %s%s", list, guess_sentence(&guess));
    return false;
}

static bool parse_device(const char *text, int64_t *number)
{
    *number = DEVICE_HOST;
    if (words_match(text, "host") || words_match(text, "cpu"))
        return true;
    *number = DEVICE_BY_UUID;
    if (strncmp(text, "GPU-", 4) == 0)
        return value_is_name(text);
    *number = 0;
    return words_match(text, "cuda") ||
           (strncasecmp(text, "cuda:", 5) == 0 && parse_count(text + 5, 1023, number));
}

static bool parse_by_type(const struct key_rule *rule, const char *text, int64_t *number,
                          char *advice, size_t capacity)
{
    *number = 0;
    switch (rule->type) {
    case VALUE_NAME:
        snprintf(advice, capacity, NAME_ADVICE);
        return value_is_name(text);
    case VALUE_PATH:
        snprintf(advice, capacity, "ferryd expands neither ~ nor $NAME, so write the path in full");
        return *text != '~' && *text != '$' && !strstr(text, "/$");
    case VALUE_SIZE:
        snprintf(advice, capacity, "write a size of up to %ldTiB, such as 512MiB or 1.5GiB",
                 rule->most >> 40);
        return parse_amount(text, size_units, rule->most, number);
    case VALUE_DURATION:
        snprintf(advice, capacity, "write a time of up to %lds with its unit: us, ms, s, min or h",
                 rule->most / SECOND);
        return parse_amount(text, time_units, rule->most, number);
    case VALUE_COUNT:
        snprintf(advice, capacity, "write a whole number from %d to %ld", rule->is_positive,
                 rule->most);
        return parse_count(text, rule->most, number);
    case VALUE_CHOICE:
        return parse_choice(rule->choices, text, number, advice, capacity);
    case VALUE_DEVICE:
        snprintf(advice, capacity,
                 "it must be host, cuda:NUMBER, or a GPU-UUID from nvidia-smi -L");
        return parse_device(text, number);
    default:
        return true;
    }
}

bool value_parse(const struct key_rule *rule, const char *text, int64_t *number, char *advice,
                 size_t capacity)
{
    if (!parse_by_type(rule, text, number, advice, capacity))
        return false;
    snprintf(advice, capacity, "it must be above 0; leave the key out for the default");
    return !rule->is_positive || *number > 0;
}

static unsigned least(unsigned a, unsigned b)
{
    return a < b ? a : b;
}

/* Edits from one word to the other, with a swap of neighbours counted as one. */
static unsigned distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    unsigned char edits[WORD_MAX + 1][WORD_MAX + 1] = {0};
    for (size_t i = 0; i <= a_length; i++)
        for (size_t j = 0; j <= b_length; j++) {
            unsigned best = (unsigned)(i + j);
            if (i && j)
                best = least(least(edits[i - 1][j], edits[i][j - 1]) + 1,
                             edits[i - 1][j - 1] + (fold(a[i - 1]) != fold(b[j - 1])));
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) &&
                fold(a[i - 2]) == fold(b[j - 1]))
                best = least(best, edits[i - 2][j - 2] + 1U);
            edits[i][j] = (unsigned char)best;
        }
    return edits[a_length][b_length];
}

void guess_offer(struct guess *guess, const char *candidate)
{
    size_t length = strlen(guess->word), candidate_length = strlen(candidate);
    if (length > WORD_MAX || candidate_length > WORD_MAX)
        return;
    unsigned edits = distance(guess->word, length, candidate, candidate_length);
    bool overlaps =
        length > 2 && (strcasestr(candidate, guess->word) || strcasestr(guess->word, candidate));
    if ((overlaps || edits <= (candidate_length + 2) / 3) &&
        (!guess->best || edits < guess->distance)) {
        guess->best = candidate;
        guess->distance = edits;
    }
}

const char *guess_sentence(struct guess *guess)
{
    if (!guess->best)
        return "";
    snprintf(guess->sentence, sizeof guess->sentence, "; did you mean %s?", guess->best);
    return guess->sentence;
}
