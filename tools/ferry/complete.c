/* complete.c: candidates for the shells' completion scripts, which fall back to file names when
 * nothing is printed. Channel names come from the broker, if one answers at once. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tools/ferry/cli.h"

#define PATIENCE_SECONDS 0.3

static void offer(const char *typed, const char *prefix, const char *word)
{
    /* Anybody can name a channel, and a shell would act on other characters. */
    static const char harmless[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./";
    char candidate[2 * FERRY_NAME_MAX];
    snprintf(candidate, sizeof candidate, "%s%s", prefix, word ? word : "");
    if (word && !word[strspn(word, harmless)] && strncmp(candidate, typed, strlen(typed)) == 0)
        puts(candidate);
}

static void offer_from_broker(const char *typed, const char *list)
{
    ferry_client *client;
    char *text = NULL;
    int64_t deadline = ferry_deadline(PATIENCE_SECONDS);
    if (ferry_connect(NULL, deadline, &client) < 0)
        return;
    json_t *report = ferry_stats(client, NULL, deadline, &text) ? NULL : json_loads(text, 0, NULL);
    size_t i;
    json_t *item;
    json_array_foreach (json_object_get(report, list), i, item)
        offer(typed, "", json_string_value(json_object_get(item, "name")));
    json_decref(report);
    free(text);
    ferry_disconnect(client);
}

static bool awaits_value(const struct command *command, const char *word)
{
    for (const struct flag *flag = command->flags; flag->name; flag++)
        if (word[0] == '-' && (word[1] == '-' ? strcmp(word + 2, flag->name) == 0
                                              : word[1] && word[1] == flag->letter && !word[2]))
            return flag->value != NULL;
    return false;
}

void complete(int count, char **words)
{
    const char *typed = count ? words[count - 1] : "";
    if (count <= 1 || strcmp(words[0], "help") == 0) {
        for (const struct command *const *command = commands; *command; command++)
            offer(typed, "", (*command)->name);
        return;
    }
    const struct command *command = command_named(words[0]);
    if (!command || awaits_value(command, words[count - 2]))
        return;
    bool is_first_operand = true;
    for (int i = 1; i < count - 1; i++)
        if (words[i][0] != '-' && !awaits_value(command, words[i - 1]))
            is_first_operand = false;

    if (typed[0] == '-' && (is_first_operand || !command->wraps_command)) {
        for (const struct flag *flag = command->flags; flag->name; flag++)
            offer(typed, "--", flag->name);
        offer(typed, "--", "help");
    } else if (is_first_operand && strstr(command->operands, "CHANNEL")) {
        static const char *const kinds[] = {"mailbox/", "queue/", "topic/"};
        if (strchr(typed, '/'))
            offer_from_broker(typed, "channels");
        else
            for (size_t i = 0; i < COUNT_OF(kinds); i++)
                offer(typed, "", kinds[i]);
    } else if (is_first_operand && strstr(command->operands, "BROKER")) {
        offer_from_broker(typed, "peers");
    }
}
