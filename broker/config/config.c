/* broker/config/config.c: the store behind config.h: sections, their settings, and problems. */
#include <ctype.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "broker/config/keys.h"
#include "broker/io/log.h"
#include "common/text.h"

#define TITLE_MAX (FERRY_NAME_MAX + 16)
#define PROBLEM_MAX 1024

void *config_must(void *allocation)
{
    if (!allocation) {
        log_error("out of memory");
        abort();
    }
    return allocation;
}

static void complain(struct config *config, struct origin origin, const char *severity,
                     const char *format, va_list arguments)
{
    char text[PROBLEM_MAX] = "", escaped[LOG_ESCAPED_BYTES(PROBLEM_MAX)];
    if (origin.line)
        snprintf(text, sizeof text, "%.400s:%u: ", origin.source, origin.line);
    else if (origin.source)
        snprintf(text, sizeof text, "%.400s: ", origin.source);
    size_t used = strlen(text);
    used += (size_t)snprintf(text + used, sizeof text - used, "%s", severity);
    vsnprintf(text + used, sizeof text - used, format, arguments);
    log_escape(escaped, text);
    fprintf(config->problems, "%s\n", escaped);
}

void config_problem(struct config *config, struct origin origin, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (++config->problem_count <= CONFIG_PROBLEMS_SHOWN)
        complain(config, origin, "", format, arguments);
    else if (config->problem_count == CONFIG_PROBLEMS_SHOWN + 1)
        fputs("further mistakes are not shown\n", config->problems);
    va_end(arguments);
}

void config_warning(struct config *config, struct origin origin, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    complain(config, origin, "warning: ", format, arguments);
    va_end(arguments);
}

static void write_title(char *title, enum section_kind kind, const char *name, bool is_folded)
{
    snprintf(title, TITLE_MAX, "%s%s%s", section_rules[kind].name, *name ? "." : "", name);
    for (; is_folded && *title; title++)
        *title = (char)tolower((unsigned char)*title);
}

struct section *config_find(const struct config *config, enum section_kind kind, const char *name)
{
    char folded[TITLE_MAX];
    write_title(folded, kind, name, true);
    struct section *section;
    HASH_FIND_STR(config->sections, folded, section);
    return section;
}

struct section *config_seek(struct section *section, enum section_kind kind)
{
    while (section && section->kind != kind)
        section = section->hh.next;
    return section;
}

struct setting *config_get(struct section *section, enum key key)
{
    return &section->settings[key - section_rules[section->kind].first];
}

static struct section *add_section(struct config *config, enum section_kind kind, const char *name,
                                   struct origin origin)
{
    const struct section_rule *rule = &section_rules[kind];
    struct section *section = config_must(
        calloc(1, sizeof *section + (rule->end - rule->first) * sizeof(struct setting)));
    char title[TITLE_MAX];
    write_title(title, kind, name, true);
    section->folded = config_must(strdup(title));
    /* A peer's name is that broker's own, and so keeps its letter case. */
    write_title(title, kind, name, kind != SECTION_PEER);
    section->title = config_must(strdup(title));
    section->name = section->title + strlen(title) - strlen(name);
    section->kind = kind;
    section->origin = origin;
    HASH_ADD_KEYPTR(hh, config->sections, section->folded, strlen(section->folded), section);
    return section;
}

struct section *config_open(struct config *config, const char *title, struct origin origin)
{
    char word[TITLE_MAX];
    size_t length = strcspn(title, ".: \t");
    snprintf(word, sizeof word, "%.*s", (int)length, title);
    const char *name = title + length + strspn(title + length, ".: \t");

    struct guess guess = {.word = word};
    enum section_kind kind = 0;
    for (; kind < SECTION_KINDS && !words_match(word, section_rules[kind].name); kind++)
        guess_offer(&guess, section_rules[kind].name);

    if (kind == SECTION_KINDS) {
        config_problem(config, origin, "unknown section [%.80s]%s", title,
                       guess.best ? guess_sentence(&guess)
                                  : "; there are broker, pool.NAME, namespace.NAME, fabric, "
                                    "peer.NAME and metrics");
    } else if (!section_rules[kind].has_names && *name) {
        config_problem(config, origin, "[%.80s] takes no name; write [%s]", title, word);
    } else if (section_rules[kind].has_names && !*name) {
        config_problem(config, origin, "[%s] needs a name, as in [%s.%s]", word, word,
                       kind == SECTION_POOL ? "host" : "NAME");
    } else if (*name && !value_is_name(name)) {
        config_problem(config, origin, "bad name in [%.80s]: " NAME_ADVICE, title);
    } else if (config_find(config, kind, name)) {
        return config_find(config, kind, name);
    } else if (origin.source && HASH_COUNT(config->sections) >= CONFIG_SECTIONS_MAX) {
        config_problem(config, origin, "more than %d sections", CONFIG_SECTIONS_MAX);
    } else {
        return add_section(config, kind, name, origin);
    }
    return NULL;
}

/* The key of that name among those of `kind`, or KEY_COUNT. */
static enum key find_key(enum section_kind kind, const char *name)
{
    for (enum key key = section_rules[kind].first; key < section_rules[kind].end; key++)
        if (words_match(name, key_rules[key].name))
            return key;
    return KEY_COUNT;
}

static void reject_key(struct config *config, const struct section *section, const char *name,
                       struct origin origin)
{
    for (enum section_kind kind = 0; kind < SECTION_KINDS; kind++)
        if (find_key(kind, name) != KEY_COUNT) {
            config_problem(config, origin, "unknown key %s in [%s]; did you mean it for [%s%s]?",
                           name, section->title, section_rules[kind].name,
                           section_rules[kind].has_names ? ".NAME" : "");
            return;
        }
    struct guess guess = {.word = name};
    char keys[256] = "; its keys are";
    const struct section_rule *rule = &section_rules[section->kind];
    for (enum key key = rule->first; key < rule->end; key++) {
        guess_offer(&guess, key_rules[key].name);
        size_t used = strlen(keys);
        snprintf(keys + used, sizeof keys - used, "%s %s", key == rule->first ? "" : ",",
                 key_rules[key].name);
    }
    config_problem(config, origin, "unknown key %.80s in [%s]%s", name, section->title,
                   guess.best ? guess_sentence(&guess) : keys);
}

bool config_is_same(enum key key, const struct setting *a, const struct setting *b)
{
    if (!a->text || !b->text)
        return a->text == b->text;
    enum value_type type = key_rules[key].type;
    if (type == VALUE_TEXT || type == VALUE_PATH || type == VALUE_NAME ||
        a->number == DEVICE_BY_UUID)
        return strcmp(a->text, b->text) == 0;
    return a->number == b->number;
}

void config_set(struct config *config, struct section *section, const char *name, const char *text,
                struct origin origin)
{
    enum key key = find_key(section->kind, name);
    if (key == KEY_COUNT) {
        reject_key(config, section, name, origin);
        return;
    }
    const struct key_rule *rule = &key_rules[key];
    struct setting *setting = config_get(section, key), given = {.origin = origin};
    char advice[512];
    if (strlen(text) > CONFIG_VALUE_MAX || !text_is_utf8(text, strlen(text))) {
        config_problem(config, origin, "%s.%s must be UTF-8 text of at most %d bytes",
                       section->title, rule->name, CONFIG_VALUE_MAX);
        return;
    }
    if (*text && !value_parse(rule, text, &given.number, advice, sizeof advice)) {
        config_problem(config, origin, "bad value \"%.80s\" for %s.%s: %s", text, section->title,
                       rule->name, advice);
        return;
    }
    if (*text)
        given.text = config_must(strdup(rule->choices ? rule->choices[given.number] : text));
    if (origin.line && setting->origin.line && !config_is_same(key, setting, &given))
        config_problem(config, origin, "%s.%s has another value on line %u; keep one of the two",
                       section->title, rule->name, setting->origin.line);
    free(setting->text);
    *setting = given;
}

void config_default(struct section *section, enum key key, const char *format, ...)
{
    struct setting *setting = config_get(section, key);
    if (setting->text)
        return;
    char text[PROBLEM_MAX], advice[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    *setting = (struct setting){.text = config_must(strdup(text))};
    value_parse(&key_rules[key], text, &setting->number, advice, sizeof advice);
}

void config_clear(struct config *config)
{
    struct section *section = config->sections;
    HASH_CLEAR(hh, config->sections);
    while (section) {
        struct section *next = section->hh.next;
        const struct section_rule *rule = &section_rules[section->kind];
        for (enum key key = rule->first; key < rule->end; key++)
            free(config_get(section, key)->text);
        free(section->title);
        free(section->folded);
        free(section);
        section = next;
    }
}

static void print_amount(FILE *output, int64_t amount, int64_t step, const char *const *units)
{
    for (; amount && amount % step == 0 && units[1]; units++)
        amount /= step;
    fprintf(output, "%ld%s", amount, amount ? *units : "");
}

static void print_setting(FILE *output, const struct key_rule *rule, const struct setting *setting)
{
    fprintf(output, "%s = ", rule->name);
    if (rule->type == VALUE_SIZE) {
        print_amount(output, setting->number, 1024,
                     (const char *const[]){"", "KiB", "MiB", "GiB", "TiB", NULL});
    } else if (rule->type == VALUE_DURATION) {
        print_amount(output, setting->number, 1000,
                     (const char *const[]){"ns", "us", "ms", "s", NULL});
    } else {
        char *escaped = config_must(malloc(LOG_ESCAPED_BYTES(strlen(setting->text))));
        log_escape(escaped, setting->text);
        const char *quote = strchr(escaped, '"') ? "'" : strpbrk(escaped, ";#'") ? "\"" : "";
        fprintf(output, "%s%s%s", quote, escaped, quote);
        free(escaped);
    }
    fputc('\n', output);
}

void config_print(const struct config *config, FILE *output)
{
    const char *gap = "";
    for (enum section_kind kind = 0; kind < SECTION_KINDS; kind++)
        config_each (config, kind, section) {
            fprintf(output, "%s[%s]\n", gap, section->title);
            for (enum key key = section_rules[kind].first; key < section_rules[kind].end; key++)
                if (config_text(section, key))
                    print_setting(output, &key_rules[key], config_get(section, key));
            gap = "\n";
        }
}

unsigned config_warn_of_fixed_changes(const struct config *running, struct config *wanted)
{
    unsigned count = 0;
    for (struct section *old = running->sections; old; old = old->hh.next)
        if (old->kind != SECTION_PEER && !config_find(wanted, old->kind, old->name)) {
            config_warning(wanted, (struct origin){0}, "removing [%s] takes a restart", old->title);
            count++;
        }
    for (struct section *new = wanted->sections; new; new = new->hh.next) {
        struct section *old = config_find(running, new->kind, new->name);
        if (!old && new->kind != SECTION_PEER) {
            config_warning(wanted, new->origin, "adding [%s] takes a restart", new->title);
            count++;
        }
        const struct section_rule *rule = &section_rules[new->kind];
        for (enum key key = rule->first; old && key < rule->end; key++) {
            const struct setting *was = config_get(old, key), *is = config_get(new, key);
            bool is_stated = was->origin.source || is->origin.source;
            if (is_stated && !key_rules[key].is_reloadable && !config_is_same(key, was, is)) {
                config_warning(wanted, is->origin, "changing %s.%s takes a restart", new->title,
                               key_rules[key].name);
                count++;
            }
        }
    }
    return count;
}
