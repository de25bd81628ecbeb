/* broker/config/sources.c: settings as they are spelled in a file, the environment and a flag.
 *
 * inih tells sections, comments and assignments apart. It would also cut lines at 200 bytes and
 * titles at 50, and take an indented key for the rest of the value above. So it is shown each line
 * from its first word to its separator, and titles and values are taken from the whole line. */
#include <ctype.h>
#include <errno.h>
#include <ini.h>
#include <stdlib.h>
#include <string.h>

#include "broker/config/keys.h"

#define BLANKS " \t\f\v"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"
#define KEY_SHOWN_MAX 80
#define PREFIX "FERRYD_"

struct reader {
    struct config *config;
    struct origin origin;
    char *rest; /* of the text; NULL at its end */
    char *line; /* NULL once it has been understood */
    struct section *section;
    bool is_in_section; /* perhaps in one that was refused */
};

static char *trim(char *text)
{
    text += strspn(text, BLANKS);
    size_t length = strlen(text);
    while (length && strchr(BLANKS, text[length - 1]))
        text[--length] = 0;
    return text;
}

static bool is_comment_or_nothing(const char *text)
{
    text += strspn(text, BLANKS);
    return !*text || *text == ';' || *text == '#';
}

/* A comment begins after a blank, so "a;b" is a value. NULL if a quote is not closed properly. */
static char *unwrap_value(char *value)
{
    char *start = trim(value);
    if (*start == '"' || *start == '\'') {
        char *end = strchr(start + 1, *start);
        if (!end || !is_comment_or_nothing(end + 1))
            return NULL;
        *end = 0;
        return start + 1;
    }
    for (char *at = value; *at; at++)
        if (strchr(BLANKS, at[0]) && (at[1] == ';' || at[1] == '#')) {
            *at = 0;
            break;
        }
    return trim(value);
}

static void read_title(struct reader *reader, char *line)
{
    char *end = strchr(line, ']');
    reader->is_in_section = true;
    reader->section = NULL;
    if (!end || !is_comment_or_nothing(end + 1)) {
        config_problem(reader->config, reader->origin,
                       "write a section's title as [TITLE], on a line of its own");
        return;
    }
    *end = 0;
    reader->section = config_open(reader->config, trim(line + 1), reader->origin);
}

static int take_assignment(void *context, const char *title, const char *name, const char *cut)
{
    (void)title, (void)cut;
    struct reader *reader = context;
    const char *value = unwrap_value(reader->line + strcspn(reader->line, "=:") + 1);
    reader->line = NULL;
    if (!reader->is_in_section)
        config_problem(reader->config, reader->origin,
                       "%s comes before any section; put a line such as [broker] above it", name);
    else if (!value)
        config_problem(reader->config, reader->origin,
                       "the quoted value of %s must end at a closing quote", name);
    else if (reader->section)
        config_set(reader->config, reader->section, name, value, reader->origin);
    return 1;
}

static char *next_line(char *shown, int capacity, void *context)
{
    struct reader *reader = context;
    if (reader->line && !is_comment_or_nothing(reader->line))
        config_problem(reader->config, reader->origin,
                       "\"%.80s\" is not KEY = VALUE, a [section] or a comment after ; or #",
                       reader->line);
    if (!reader->rest || reader->config->problem_count > CONFIG_PROBLEMS_SHOWN)
        return NULL;

    char *line = reader->rest, *end = strpbrk(line, "\r\n");
    reader->rest = end ? end + 1 + (end[0] == '\r' && end[1] == '\n') : NULL;
    if (end)
        *end = 0;
    reader->origin.line++;
    while (strncmp(line, BYTE_ORDER_MARK, 3) == 0)
        line += 3;
    reader->line = trim(line);
    /* inih says nothing of a section without keys, and an empty [fabric] has a meaning. */
    if (*reader->line == '[') {
        read_title(reader, reader->line);
        reader->line = NULL;
    }
    line = reader->line ? reader->line : "";
    size_t head = strcspn(line, "=:");
    snprintf(shown, (size_t)capacity, "%.*s%.1s", head < KEY_SHOWN_MAX ? (int)head : KEY_SHOWN_MAX,
             line, line + head);
    return shown;
}

void config_read_text(struct config *config, const char *source, const char *text, size_t bytes)
{
    struct reader reader = {.config = config, .origin = {.source = source}};
    if (bytes > CONFIG_BYTES_MAX) {
        config_problem(config, reader.origin, "larger than %d MiB; is it the right file?",
                       CONFIG_BYTES_MAX >> 20);
        return;
    }
    if (memchr(text, 0, bytes)) {
        config_problem(config, reader.origin, "not UTF-8 text; if it is UTF-16, save it as UTF-8");
        return;
    }
    char *copy = config_must(malloc(bytes + 1)), *end = copy;
    for (size_t i = 0; i < bytes; i++) {
        /* Text that is copied from a web page has these where it shows spaces. */
        bool is_space = i + 1 < bytes && memcmp(text + i, NO_BREAK_SPACE, 2) == 0;
        *end++ = (char)(is_space ? ' ' : text[i]);
        i += is_space;
    }
    *end = 0;
    reader.rest = copy;
    ini_parse_stream(next_line, &reader, take_assignment, &reader);
    free(copy);
}

void config_read_file(struct config *config, const char *path)
{
    FILE *file = fopen(path, "re");
    char *text = config_must(malloc(CONFIG_BYTES_MAX + 1));
    size_t bytes = file ? fread(text, 1, CONFIG_BYTES_MAX + 1, file) : 0;
    if (!file || ferror(file))
        config_problem(config, (struct origin){.source = path}, "cannot be read: %s",
                       strerror(errno));
    else
        config_read_text(config, path, text, bytes);
    if (file)
        fclose(file);
    free(text);
}

void config_read_flag(struct config *config, const char *assignment)
{
    struct origin origin = {.source = assignment};
    char *title = config_must(strdup(assignment)), *value = title;
    strsep(&value, "=");
    char *dot = strrchr(title, '.');
    if (value && dot) {
        *dot = 0;
        struct section *section = config_open(config, trim(title), origin);
        if (section)
            config_set(config, section, trim(dot + 1), trim(value), origin);
    } else {
        config_problem(config, origin, "--set takes SECTION.KEY=VALUE, as in pool.host.size=8GiB");
    }
    free(title);
}

/* In NAME_KEY both may hold underscores: the key is the longest one that fits, else the last word.
 * Returns the underscore between them, or NULL. */
static char *find_joint(enum section_kind kind, char *words)
{
    for (char *joint = words; (joint = strchr(joint, '_')); joint++)
        for (enum key key = section_rules[kind].first; key < section_rules[kind].end; key++)
            if (words_match(joint + 1, key_rules[key].name))
                return joint;
    return strrchr(words, '_');
}

/* A variable cannot spell dots, dashes or letter case, so prefer a section that exists. */
static struct section *open_named(struct config *config, enum section_kind kind, char *name,
                                  struct origin origin)
{
    config_each (config, kind, section)
        if (words_match(section->name, name))
            return section;
    for (char *at = name; *at; at++)
        *at = (char)(*at == '_' ? '-' : *at);
    char title[512];
    snprintf(title, sizeof title, "%s.%s", section_rules[kind].name, name);
    return config_open(config, title, origin);
}

/* `words` is the variable's name in lower case, without its prefix. */
static void read_variable(struct config *config, char *words, const char *value,
                          struct origin origin)
{
    struct guess guess = {.word = strsep(&words, "_")};
    enum section_kind kind = 0;
    for (; kind < SECTION_KINDS && !words_match(guess.word, section_rules[kind].name); kind++)
        guess_offer(&guess, section_rules[kind].name);
    /* Not a mistake, because Kubernetes makes up such names for a service that is called ferryd. */
    if (kind == SECTION_KINDS || !words) {
        config_warning(config, origin, "ignored, as it names no section and key%s",
                       guess_sentence(&guess));
        return;
    }
    struct section *section = NULL;
    char *joint = find_joint(kind, words);
    if (!section_rules[kind].has_names) {
        section = config_open(config, guess.word, origin);
    } else if (joint) {
        *joint = 0;
        section = open_named(config, kind, words, origin);
        words = joint + 1;
    } else {
        config_problem(config, origin,
                       "the name of the %s must come before the key, as in FERRYD_POOL_HOST_SIZE",
                       guess.word);
    }
    if (section)
        config_set(config, section, words, value, origin);
}

void config_read_environment(struct config *config, char *const *variables)
{
    for (; *variables; variables++) {
        const char *value = strchr(*variables, '=');
        /* Scripts and manifests pass on an unset variable as an empty one. */
        if (strncmp(*variables, PREFIX, strlen(PREFIX)) != 0 || !value || !value[1])
            continue;
        const char *start = *variables + strlen(PREFIX);
        char *words = config_must(strndup(start, (size_t)(value - start)));
        for (char *at = words; *at; at++)
            *at = (char)tolower((unsigned char)*at);
        if (strcmp(words, "config") != 0)
            read_variable(config, words, value + 1, (struct origin){.source = *variables});
        free(words);
    }
}
