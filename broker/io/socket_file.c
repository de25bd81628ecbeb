/* broker/io/socket_file.c: see socket_file.h. */
#include "broker/io/socket_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "broker/io/log.h"

#define PATH_BYTES sizeof((struct sockaddr_un *)0)->sun_path
#define PATIENCE_STEPS 50
#define STEP_US 10000

struct socket_file {
    struct sockaddr_un address;
    char lock_path[PATH_BYTES + sizeof ".lock"];
    int lock;
    struct stat bound; /* zero until there is a socket */
    bool is_in_private_folder;
};

static bool is_file(const char *path, const struct stat *file)
{
    struct stat found;
    return lstat(path, &found) == 0 && found.st_dev == file->st_dev && found.st_ino == file->st_ino;
}

/* Anybody may have made the default folder under /tmp, to stand in for this user's broker. */
static int prepare_folder(struct socket_file *file, char *reason, size_t capacity)
{
    char copy[PATH_BYTES], private_folder[64];
    memcpy(copy, file->address.sun_path, sizeof copy);
    const char *folder = dirname(copy);
    snprintf(private_folder, sizeof private_folder, "/tmp/tensorferry-%u", geteuid());
    file->is_in_private_folder = strcmp(folder, private_folder) == 0;

    struct stat found;
    if (mkdir(folder, file->is_in_private_folder ? 0700 : 0755) < 0 && errno != EEXIST) {
        snprintf(reason, capacity,
                 "cannot make %s for the socket (%s); make it, or set broker.socket", folder,
                 strerror(errno));
        return -1;
    }
    if (file->is_in_private_folder && (lstat(folder, &found) < 0 || !S_ISDIR(found.st_mode) ||
                                       found.st_uid != geteuid() || chmod(folder, 0700) < 0)) {
        snprintf(reason, capacity,
                 "%s is not a folder of this user's own; remove it, or set FERRY_SOCKET", folder);
        return -1;
    }
    return 0;
}

static int take_lock(struct socket_file *file)
{
    for (;;) {
        struct stat locked;
        int fd = open(file->lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
        if (fd < 0)
            return -errno;
        int rc = flock(fd, LOCK_EX | LOCK_NB) < 0 || fstat(fd, &locked) < 0 ? -errno : 0;
        /* Its last holder may have removed the file between our opening and our locking it. */
        if (rc == 0 && is_file(file->lock_path, &locked)) {
            file->lock = fd;
            return 0;
        }
        close(fd);
        if (rc < 0)
            return rc;
    }
}

static bool is_answered(const struct socket_file *file)
{
    int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int rc = connect(probe, (const struct sockaddr *)&file->address, sizeof file->address);
    bool is_dead = rc < 0 && (errno == ECONNREFUSED || errno == ENOENT);
    close(probe);
    return !is_dead;
}

/* The socket may be another program's, or a broker's whose lock file was cleaned away. A broker
 * that has just been killed keeps both its lock and its socket for a moment. */
static int evict_the_dead(struct socket_file *file)
{
    int rc = 0;
    for (int step = 0; step < PATIENCE_STEPS; step++) {
        rc = file->lock < 0 ? take_lock(file) : 0;
        if (rc == 0 && is_answered(file))
            rc = -EWOULDBLOCK;
        if (rc != -EWOULDBLOCK)
            break;
        usleep(STEP_US);
    }
    if (rc == 0 && unlink(file->address.sun_path) < 0 && errno != ENOENT)
        rc = -errno;
    return rc;
}

struct socket_file *socket_file_claim(const char *path, char *reason, size_t capacity)
{
    struct stat found;
    if (lstat(path, &found) == 0 && !S_ISSOCK(found.st_mode)) {
        snprintf(reason, capacity, "%s exists and is not a socket; set another broker.socket",
                 path);
        return NULL;
    }
    struct socket_file *file = malloc(sizeof *file);
    if (!file) {
        snprintf(reason, capacity, "out of memory");
        return NULL;
    }
    *file = (struct socket_file){.address.sun_family = AF_UNIX, .lock = -1};
    snprintf(file->address.sun_path, PATH_BYTES, "%s", path);
    snprintf(file->lock_path, sizeof file->lock_path, "%s.lock", file->address.sun_path);
    if (prepare_folder(file, reason, capacity) == 0) {
        int rc = evict_the_dead(file);
        if (rc == 0)
            return file;
        if (rc == -EWOULDBLOCK)
            snprintf(reason, capacity,
                     "a broker is already running on %s; use it, stop it, or set another "
                     "broker.socket",
                     path);
        else
            snprintf(reason, capacity,
                     "cannot take over %s (%s); set broker.socket to a path that this user can "
                     "write",
                     path, strerror(-rc));
    }
    socket_file_release(file);
    return NULL;
}

int socket_file_listen(struct socket_file *file, char *reason, size_t capacity)
{
    const char *path = file->address.sun_path;
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && fchmod(fd, 0600) == 0 &&
        bind(fd, (struct sockaddr *)&file->address, sizeof file->address) == 0 &&
        lstat(path, &file->bound) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int rc = -errno;
    snprintf(reason, capacity, "cannot listen on %s (%s); set another broker.socket", path,
             strerror(-rc));
    if (fd >= 0)
        close(fd);
    return rc;
}

void socket_file_share(struct socket_file *file, bool is_shared)
{
    const char *path = file->address.sun_path;
    if (is_shared && file->is_in_private_folder)
        log_warning("other users cannot reach %s; set broker.socket to a path in a folder that "
                    "they may enter",
                    path);
    if (is_file(path, &file->bound) && chmod(path, is_shared ? 0666 : 0600) < 0)
        log_warning("cannot change who may connect to %s (%s)", path, strerror(errno));
}

void socket_file_release(struct socket_file *file)
{
    if (!file)
        return;
    struct stat locked;
    if (is_file(file->address.sun_path, &file->bound))
        unlink(file->address.sun_path);
    if (file->lock >= 0) {
        if (fstat(file->lock, &locked) == 0 && is_file(file->lock_path, &locked))
            unlink(file->lock_path);
        close(file->lock);
    }
    free(file);
}
