/* writer.c: write a safetensors file atomically. The bytes go to a file with no name, which is
 * synced, linked under a hidden name and renamed. A file system without O_TMPFILE, such as NFS,
 * gets the hidden name from the start. Either way the real name never holds a partial file. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/safetensors/format.h"

#define WRITEBACK_BYTES_MIN (1u << 20)

struct safetensors_writer {
    char *path;
    uint64_t *positions;
    int folder, fd;
    bool hidden; /* the file has `hidden_name` */
    char hidden_name[40];
};

static int fail_to_write(const char *path, int code, safetensors_error *error)
{
    const char *fix = "choose another path";
    if (code == ENOENT)
        fix = "create its folder first";
    else if (code == ENOSPC || code == EDQUOT)
        fix = "make room, or choose another disk";
    return safetensors_fail(error, -code, "cannot write %.400s: %s; %s", path, strerror(code), fix);
}

static int open_unnamed(safetensors_writer *writer)
{
    char *copy = strdup(writer->path);
    if (!copy)
        return -ENOMEM;
    writer->folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int rc = writer->folder < 0 ? -errno : 0;
    free(copy);
    if (rc < 0)
        return rc;

    uint64_t nonce;
    if (getrandom(&nonce, sizeof nonce, 0) < 0)
        return -errno;
    snprintf(writer->hidden_name, sizeof writer->hidden_name, ".ferry-%016" PRIx64 ".partial",
             nonce);
    writer->fd = openat(writer->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (writer->fd < 0 && errno == EOPNOTSUPP) {
        writer->fd = openat(writer->folder, writer->hidden_name,
                            O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
        writer->hidden = writer->fd >= 0;
    }
    return writer->fd < 0 ? -errno : 0;
}

int safetensors_create(const char *path, safetensors_writer **writer, safetensors_error *error)
{
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!exists && errno != ENOENT)
        return fail_to_write(path, errno, error);
    if (!*path || path[strlen(path) - 1] == '/' || (exists && !S_ISREG(old.st_mode)))
        return safetensors_fail(error, -EINVAL,
                                "cannot write '%.400s': it is not a regular file; give a file's "
                                "name, such as model.safetensors",
                                path);

    safetensors_writer *made = malloc(sizeof *made);
    if (!made)
        return fail_to_write(path, ENOMEM, error);
    *made = (safetensors_writer){.folder = -1, .fd = -1};
    /* As with cp, a symbolic link stays one, and a file keeps its permissions. */
    made->path = exists ? realpath(path, NULL) : strdup(path);
    int rc = made->path ? open_unnamed(made) : -errno;
    if (rc < 0) {
        safetensors_release(made);
        return fail_to_write(path, -rc, error);
    }
    if (exists)
        (void)fchmod(made->fd, old.st_mode & 0777);
    *writer = made;
    return 0;
}

static int write_exactly(safetensors_writer *writer, uint64_t position, const void *from,
                         uint64_t bytes, safetensors_error *error)
{
    for (uint64_t done = 0; done < bytes;) {
        ssize_t put =
            pwrite(writer->fd, (const char *)from + done, bytes - done, (off_t)(position + done));
        if (put >= 0)
            done += (uint64_t)put;
        else if (errno != EINTR)
            return fail_to_write(writer->path, errno, error);
    }
    return 0;
}

static int check_tensor(const ferry_tensor *tensor, safetensors_error *error)
{
    if (!safetensors_dtype_of(tensor->dtype))
        return safetensors_fail(error, -EINVAL,
                                "safetensors has no dtype for tensor '%.200s'; send complex32 and "
                                "complex128 as pairs of floats",
                                tensor->name);
    if (strcmp(tensor->name, SAFETENSORS_METADATA_KEY) == 0)
        return safetensors_fail(error, -EINVAL,
                                "safetensors reserves the name __metadata__; rename that tensor");
    return 0;
}

/* Appends the tensor to the header, at `*end` of the data. */
static int add_entry(json_t *header, const ferry_tensor *tensor, uint64_t *end,
                     safetensors_error *error)
{
    const safetensors_dtype *dtype = safetensors_dtype_of(tensor->dtype);
    uint64_t begin = *end, bytes;
    if (!safetensors_measure(tensor->shape, tensor->ndim, dtype->bits, &bytes) ||
        bytes > INT64_MAX / 2 - begin)
        return safetensors_fail(error, -EINVAL, "tensor '%.200s' has an impossible shape",
                                tensor->name);
    if (json_object_get(header, tensor->name))
        return safetensors_fail(error, -EINVAL,
                                "two tensors are named '%.200s'; a file needs a name for each",
                                tensor->name);
    *end += bytes;
    json_t *shape = json_array();
    for (int32_t i = 0; i < tensor->ndim; i++)
        json_array_append_new(shape, json_integer(tensor->shape[i]));
    json_t *fields = json_pack("{s:s, s:o, s:[II]}", "dtype", dtype->name, "shape", shape,
                               "data_offsets", (json_int_t)begin, (json_int_t)*end);
    if (json_object_set_new(header, tensor->name, fields) < 0)
        return safetensors_fail(error, -EINVAL,
                                "the name '%.200s' is not UTF-8, as safetensors demands; rename it",
                                tensor->name);
    return 0;
}

/* The format allows no gaps, so wider dtypes go first: that aligns every tensor. */
static int lay_out(json_t *header, const ferry_tensor *tensors, size_t count, uint64_t *positions,
                   uint64_t *end, safetensors_error *error)
{
    int rc = 0;
    for (size_t i = 0; i < count && rc == 0; i++)
        rc = check_tensor(&tensors[i], error);
    for (unsigned width = 64; width >= 8; width /= 2)
        for (size_t i = 0; i < count && rc == 0; i++) {
            unsigned bits = safetensors_dtype_of(tensors[i].dtype)->bits;
            if ((bits < 8 ? 8 : bits) == width) {
                positions[i] = *end;
                rc = add_entry(header, &tensors[i], end, error);
            }
        }
    return rc;
}

static int write_header(safetensors_writer *writer, const json_t *header, uint64_t *data_start,
                        safetensors_error *error)
{
    char *text = json_dumps(header, JSON_COMPACT);
    if (!text)
        return fail_to_write(writer->path, ENOMEM, error);
    uint64_t length = strlen(text), padded = (length + 7) / 8 * 8, prefix = htole64(padded);
    *data_start = sizeof prefix + padded;
    int rc;
    if (padded > SAFETENSORS_HEADER_MAX)
        rc = safetensors_fail(error, -EFBIG,
                              "the header needs %" PRIu64 " bytes and safetensors allows %d; write "
                              "fewer tensors to one file",
                              padded, SAFETENSORS_HEADER_MAX);
    else
        rc = write_exactly(writer, 0, &prefix, sizeof prefix, error);
    if (rc == 0)
        rc = write_exactly(writer, sizeof prefix, text, length, error);
    if (rc == 0)
        rc = write_exactly(writer, sizeof prefix + length, "       ", padded - length, error);
    free(text);
    return rc;
}

int safetensors_describe(safetensors_writer *writer, const ferry_tensor *tensors, size_t count,
                         const json_t *metadata, safetensors_error *error)
{
    writer->positions = calloc(count + 1, sizeof *writer->positions);
    json_t *header = json_pack("{s:O*}", SAFETENSORS_METADATA_KEY, metadata);
    uint64_t data_start = 0, data_bytes = 0;
    int rc = writer->positions && header
                 ? lay_out(header, tensors, count, writer->positions, &data_bytes, error)
                 : fail_to_write(writer->path, ENOMEM, error);
    if (rc == 0)
        rc = write_header(writer, header, &data_start, error);
    json_decref(header);
    if (rc < 0)
        return rc;

    for (size_t i = 0; i < count; i++)
        writer->positions[i] += data_start;
    /* A full disk should show now, before any tensor is fetched. */
    off_t file_bytes = (off_t)(data_start + data_bytes);
    if ((fallocate(writer->fd, 0, 0, file_bytes) < 0 && errno != EOPNOTSUPP && errno != EINTR) ||
        ftruncate(writer->fd, file_bytes) < 0)
        return fail_to_write(writer->path, errno, error);
    return 0;
}

int safetensors_write(safetensors_writer *writer, size_t index, uint64_t offset, const void *from,
                      uint64_t bytes, safetensors_error *error)
{
    uint64_t position = writer->positions[index] + offset;
    int rc = write_exactly(writer, position, from, bytes, error);
    /* Lets the disk work while more arrives, instead of leaving it all to the final fsync. */
    if (rc == 0 && bytes >= WRITEBACK_BYTES_MIN)
        (void)sync_file_range(writer->fd, (off_t)position, (off_t)bytes, SYNC_FILE_RANGE_WRITE);
    return rc;
}

int safetensors_commit(safetensors_writer *writer, safetensors_error *error)
{
    if (fsync(writer->fd) < 0)
        return fail_to_write(writer->path, errno, error);
    if (!writer->hidden) {
        char self[40];
        snprintf(self, sizeof self, "/proc/self/fd/%d", writer->fd);
        if (linkat(AT_FDCWD, self, writer->folder, writer->hidden_name, AT_SYMLINK_FOLLOW) < 0)
            return fail_to_write(writer->path, errno, error);
        writer->hidden = true;
    }
    if (renameat(writer->folder, writer->hidden_name, AT_FDCWD, writer->path) < 0)
        return fail_to_write(writer->path, errno, error);
    writer->hidden = false;
    /* EINVAL: this file system has no way, and no need, to sync a folder. */
    if (fsync(writer->folder) < 0 && errno != EINVAL)
        return fail_to_write(writer->path, errno, error);
    return 0;
}

void safetensors_abandon(const safetensors_writer *writer)
{
    if (writer->hidden)
        unlinkat(writer->folder, writer->hidden_name, 0);
}

void safetensors_release(safetensors_writer *writer)
{
    if (!writer)
        return;
    if (writer->fd >= 0)
        close(writer->fd);
    safetensors_abandon(writer);
    if (writer->folder >= 0)
        close(writer->folder);
    free(writer->positions);
    free(writer->path);
    free(writer);
}
