/* broker/config/keys.h: the table of sections and keys, and what the readers of config.h share. */
#pragma once
#include "broker/config/config.h"

enum value_type {
    VALUE_TEXT,
    VALUE_PATH,
    VALUE_NAME,
    VALUE_SIZE,
    VALUE_DURATION,
    VALUE_COUNT,
    VALUE_CHOICE,
    VALUE_DEVICE,
};

struct key_rule {
    const char *name;
    enum value_type type;
    bool is_reloadable, is_positive;
    const char *fallback;       /* the default, unless config_finish() works it out */
    int64_t most;               /* of a number */
    const char *const *choices; /* ended by NULL */
};

struct section_rule {
    const char *name;
    bool has_names;
    enum key first, end;
};

extern const struct key_rule key_rules[KEY_COUNT];
extern const struct section_rule section_rules[SECTION_KINDS];

/** The number that `text` stands for, or false and what it should have looked like. */
bool value_parse(const struct key_rule *rule, const char *text, int64_t *number, char *advice,
                 size_t capacity);

/** Whether `text` can name a broker, a pool or a namespace. */
bool value_is_name(const char *text);
#define NAME_ADVICE "use up to 255 ASCII letters, digits, dots, dashes and underscores"

/* The search for a "did you mean": offer it every candidate, then ask for its sentence. */
struct guess {
    const char *word, *best;
    unsigned distance;
    char sentence[300];
};
void guess_offer(struct guess *guess, const char *candidate);
const char *guess_sentence(struct guess *guess); /* "; did you mean X?", or "" */

/** Whether two words are equal but for letter case and for the choice among - _ and . */
bool words_match(const char *a, const char *b);

/** Find or add the section that `title` names. NULL after a problem. */
struct section *config_open(struct config *config, const char *title, struct origin origin);

/** Set the key called `name`. An empty `text` restores the default. */
void config_set(struct config *config, struct section *section, const char *name, const char *text,
                struct origin origin);

/** Whether two settings of `key` mean the same. */
bool config_is_same(enum key key, const struct setting *a, const struct setting *b);

/** Give a key that has no value yet a default that is known to be good. */
void config_default(struct section *section, enum key key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/** Settings are read before anything can be lost, so running out of memory simply ends ferryd. */
void *config_must(void *allocation);
