/* broker/io/access.c: see access.h. Names are looked up when the settings are read, never while a
 * client waits, because a directory service may take its time. */
#include "broker/io/access.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "broker/config/keys.h"

static bool look_up(const char *name, enum key key, uint32_t *id)
{
    char *end;
    unsigned long long number = strtoull(name, &end, 10);
    if (!*end && number < UINT32_MAX) {
        *id = (uint32_t)number;
        return true;
    }
    const struct passwd *user = key == KEY_NAMESPACE_USERS ? getpwnam(name) : NULL;
    const struct group *group = key == KEY_NAMESPACE_GROUPS ? getgrnam(name) : NULL;
    *id = user ? user->pw_uid : group ? group->gr_gid : 0;
    return user || group;
}

static struct id_list read_list(struct config *config, struct section *section, enum key key)
{
    struct id_list list = {0};
    const struct setting *setting = config_get(section, key);
    if (!setting->text)
        return list;
    char *names = config_must(strdup(setting->text)), *rest = NULL;
    list.ids = config_must(calloc(strlen(names) / 2 + 1, sizeof *list.ids));
    for (char *name = names; (name = strtok_r(name, ",; \t", &rest)); name = NULL) {
        if (strcmp(name, "*") == 0)
            list.has_everybody = true;
        else if (look_up(name, key, &list.ids[list.count]))
            list.count++;
        else
            config_problem(config, setting->origin,
                           "%.80s is not one of this machine's %s; correct it, or give its number",
                           name, key_rules[key].name);
    }
    free(names);
    return list;
}

void access_read(struct access *access, struct config *config, struct section *section)
{
    access->users = read_list(config, section, KEY_NAMESPACE_USERS);
    access->groups = read_list(config, section, KEY_NAMESPACE_GROUPS);
}

void access_clear(struct access *access)
{
    free(access->users.ids);
    free(access->groups.ids);
    *access = (struct access){0};
}

bool access_is_shared(const struct access *access)
{
    return access->users.count || access->users.has_everybody || access->groups.count ||
           access->groups.has_everybody;
}

static bool contains(const struct id_list *list, uint32_t id)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->ids[i] == id)
            return true;
    return list->has_everybody;
}

static bool has_further_group(const struct id_list *list, int socket)
{
    socklen_t bytes = 0;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, NULL, &bytes) == 0 || errno != ERANGE)
        return false;
    gid_t *groups = malloc(bytes);
    bool is_found = false;
    if (groups && getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, groups, &bytes) == 0)
        for (size_t i = 0; i < bytes / sizeof *groups; i++)
            is_found |= contains(list, groups[i]);
    free(groups);
    return is_found;
}

bool access_admits(const struct access *access, int socket)
{
    struct ucred peer;
    socklen_t bytes = sizeof peer;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) < 0)
        return false;
    return peer.uid == geteuid() || contains(&access->users, peer.uid) ||
           contains(&access->groups, peer.gid) || has_further_group(&access->groups, socket);
}
