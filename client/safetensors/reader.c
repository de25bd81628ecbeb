/* reader.c: check a safetensors header and read its tensors. Nothing in the file is trusted: once
 * a header has passed, its tensors tile the rest of the file exactly. */
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/safetensors/format.h"

#define SNIFF_BYTES 64
#define DAMAGED "; download or save the file again"
#define CONVERT "; load it with its own framework and save it with safetensors' save_file()"

/* What people pass in place of a safetensors file. */
static const struct {
    const char *magic, *verdict;
} foreign_files[] = {
    {"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to fetch the real file"},
    {"PK\3\4", "a zip archive, as torch.save() and numpy.savez() write" CONVERT},
    {"\x80\2", "a Python pickle" CONVERT},
    {"\x80\3", "a Python pickle" CONVERT},
    {"\x80\4", "a Python pickle" CONVERT},
    {"\x80\5", "a Python pickle" CONVERT},
    {"GGUF", "a GGUF model; use the safetensors release of that model"},
    {"\x93NUMPY", "a NumPy array" CONVERT},
    {"\x89HDF", "an HDF5 file" CONVERT},
    {"\x1f\x8b", "compressed with gzip; unpack it first"},
    {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"},
    {"<", "a web page, perhaps from a download that failed; download the file again"},
    {"{", "JSON text; pass the .safetensors file, or the model's folder"},
};

static int refuse_foreign(const uint8_t *start, size_t length, safetensors_error *error)
{
    for (size_t i = 0; i < sizeof foreign_files / sizeof *foreign_files; i++) {
        size_t magic_bytes = strlen(foreign_files[i].magic);
        if (length >= magic_bytes && memcmp(start, foreign_files[i].magic, magic_bytes) == 0)
            return safetensors_fail(error, -EINVAL, "not a safetensors file, but %s",
                                    foreign_files[i].verdict);
    }
    return safetensors_fail(error, -EINVAL,
                            "not a safetensors file: it does not begin with a header of at most "
                            "%d bytes; check the path, or save the file again",
                            SAFETENSORS_HEADER_MAX);
}

static int measure_header(const uint8_t *start, size_t length, uint64_t file_bytes,
                          uint64_t *header_bytes, safetensors_error *error)
{
    if (file_bytes == 0)
        return safetensors_fail(error, -EINVAL, "the file is empty" DAMAGED);
    if (length <= SAFETENSORS_LENGTH_BYTES)
        return refuse_foreign(start, length, error);
    memcpy(header_bytes, start, SAFETENSORS_LENGTH_BYTES);
    *header_bytes = le64toh(*header_bytes);
    if (*header_bytes < 2 || *header_bytes > SAFETENSORS_HEADER_MAX)
        return refuse_foreign(start, length, error);
    if (*header_bytes + SAFETENSORS_LENGTH_BYTES <= file_bytes)
        return 0;
    if (start[SAFETENSORS_LENGTH_BYTES] != '{')
        return refuse_foreign(start, length, error);
    return safetensors_fail(error, -EINVAL,
                            "the file is truncated: it has %" PRIu64 " bytes, and its header alone "
                            "needs %" PRIu64 DAMAGED,
                            file_bytes, *header_bytes + SAFETENSORS_LENGTH_BYTES);
}

typedef struct entry {
    ferry_tensor tensor;
    uint64_t begin;
    size_t rank; /* in the header, which orders empty tensors */
} entry;

static int parse_entry(const char *name, json_t *fields, int64_t *shape, entry *parsed,
                       safetensors_error *error)
{
    const char *dtype_name;
    json_t *dimensions;
    json_int_t begin, end;
    if (json_unpack(fields, "{s:s, s:o, s:[II!]}", "dtype", &dtype_name, "shape", &dimensions,
                    "data_offsets", &begin, &end) < 0 ||
        !json_is_array(dimensions) || begin < 0 || end < begin)
        return safetensors_fail(
            error, -EINVAL, "tensor '%.200s' lacks a valid dtype, shape or data_offsets" DAMAGED,
            name);
    const safetensors_dtype *dtype = safetensors_dtype_named(dtype_name);
    if (!dtype)
        return safetensors_fail(error, -EINVAL,
                                "tensor '%.200s' has the unknown dtype '%.40s'; save it as a "
                                "dtype of the safetensors format",
                                name, dtype_name);
    if (json_array_size(dimensions) > FERRY_DIMS_MAX)
        return safetensors_fail(error, -EINVAL,
                                "tensor '%.200s' has %zu dimensions; reshape it to at most %d",
                                name, json_array_size(dimensions), FERRY_DIMS_MAX);

    int32_t ndim = (int32_t)json_array_size(dimensions);
    for (int32_t i = 0; i < ndim; i++) {
        json_t *dimension = json_array_get(dimensions, i);
        shape[i] = json_is_integer(dimension) ? json_integer_value(dimension) : -1;
    }
    uint64_t bytes;
    if (!safetensors_measure(shape, ndim, dtype->bits, &bytes) || bytes != (uint64_t)(end - begin))
        return safetensors_fail(error, -EINVAL,
                                "the shape and dtype of tensor '%.200s' do not match its %" PRIu64
                                " bytes" DAMAGED,
                                name, (uint64_t)(end - begin));
    parsed->begin = (uint64_t)begin;
    parsed->tensor = (ferry_tensor){
        .name = name, .shape = shape, .ndim = ndim, .dtype = dtype->dtype, .bytes = bytes};
    return 0;
}

static int parse_metadata(json_t *metadata, safetensors_file *file, safetensors_error *error)
{
    if (json_is_null(metadata))
        return 0;
    if (!json_is_object(metadata))
        return safetensors_fail(error, -EINVAL, "__metadata__ is not an object" DAMAGED);
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value)
        if (!json_is_string(value))
            return safetensors_fail(error, -EINVAL,
                                    "the value of '%.200s' in __metadata__ is not a string, as the "
                                    "format demands; save the file again with one",
                                    key);
    file->metadata = metadata;
    return 0;
}

static int compare_entries(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    if (a->tensor.bytes != b->tensor.bytes)
        return a->tensor.bytes < b->tensor.bytes ? -1 : 1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static int tile(entry *entries, uint64_t data_start, uint64_t file_bytes, safetensors_file *file,
                safetensors_error *error)
{
    qsort(entries, file->count, sizeof *entries, compare_entries);
    for (size_t i = 0; i < file->count; i++) {
        if (entries[i].begin != file->bytes)
            return safetensors_fail(error, -EINVAL, "tensor '%.200s' %s the one before it" DAMAGED,
                                    entries[i].tensor.name,
                                    entries[i].begin < file->bytes ? "overlaps"
                                                                   : "leaves a gap after");
        file->tensors[i] = entries[i].tensor;
        file->positions[i] = data_start + file->bytes;
        file->bytes += entries[i].tensor.bytes;
    }
    uint64_t expected = data_start + file->bytes;
    if (expected != file_bytes)
        return safetensors_fail(
            error, -EINVAL,
            "the file is %s: it has %" PRIu64 " bytes, and its header describes %" PRIu64 DAMAGED,
            expected > file_bytes ? "truncated" : "too long", file_bytes, expected);
    return 0;
}

static int parse_header(uint64_t data_start, uint64_t file_bytes, safetensors_file *file,
                        safetensors_error *error)
{
    const char *name;
    json_t *fields;
    size_t room = json_object_size(file->header) + 1, dimensions = 1;
    json_object_foreach (file->header, name, fields)
        dimensions += json_array_size(json_object_get(fields, "shape"));

    entry *entries = calloc(room, sizeof *entries);
    file->tensors = calloc(room, sizeof *file->tensors);
    file->positions = calloc(room, sizeof *file->positions);
    int64_t *shape = file->shapes = calloc(dimensions, sizeof *file->shapes);
    if (!entries || !file->tensors || !file->positions || !shape) {
        free(entries);
        return safetensors_fail(error, -ENOMEM, "out of memory for the header");
    }

    int rc = 0;
    json_object_foreach (file->header, name, fields) {
        if (strcmp(name, SAFETENSORS_METADATA_KEY) == 0) {
            rc = parse_metadata(fields, file, error);
        } else {
            entry *next = &entries[file->count];
            next->rank = file->count++;
            rc = parse_entry(name, fields, shape, next, error);
            shape += next->tensor.ndim;
        }
        if (rc < 0)
            break;
    }
    if (rc == 0)
        rc = tile(entries, data_start, file_bytes, file, error);
    free(entries);
    return rc;
}

int safetensors_parse(const void *start, size_t length, uint64_t file_bytes, safetensors_file *file,
                      safetensors_error *error)
{
    *file = (safetensors_file){.fd = -1};
    uint64_t header_bytes = 0;
    int rc = measure_header(start, length, file_bytes, &header_bytes, error);
    if (rc < 0)
        return rc;
    if (header_bytes > length - SAFETENSORS_LENGTH_BYTES)
        return safetensors_fail(error, -EINVAL, "the header is incomplete" DAMAGED);

    json_error_t syntax;
    file->header = json_loadb((const char *)start + SAFETENSORS_LENGTH_BYTES, header_bytes,
                              JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &syntax);
    if (json_is_object(file->header))
        rc = parse_header(SAFETENSORS_LENGTH_BYTES + header_bytes, file_bytes, file, error);
    else
        rc = safetensors_fail(error, -EINVAL, "the safetensors header is damaged (%s)" DAMAGED,
                              file->header ? "it is not a JSON object" : syntax.text);
    if (rc < 0)
        safetensors_close(file);
    return rc;
}

static int read_exactly(int fd, uint64_t position, void *into, uint64_t bytes,
                        safetensors_error *error)
{
    for (uint64_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, (char *)into + done, bytes - done, (off_t)(position + done));
        if (got > 0)
            done += (uint64_t)got;
        else if (got == 0)
            return safetensors_fail(error, -EIO,
                                    "the file shrank while it was read; let its writer finish");
        else if (errno != EINTR)
            return safetensors_fail(error, -errno, "cannot read it: %m");
    }
    return 0;
}

static int load_header(int fd, safetensors_file *file, safetensors_error *error)
{
    struct stat status;
    if (fstat(fd, &status) < 0)
        return safetensors_fail(error, -errno, "cannot read it: %m");
    if (!S_ISREG(status.st_mode))
        return safetensors_fail(error, -EINVAL, "it is %s; pass a .safetensors file",
                                S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");

    uint8_t first[SNIFF_BYTES];
    uint64_t file_bytes = (uint64_t)status.st_size, header_bytes = 0;
    size_t length = file_bytes < sizeof first ? file_bytes : sizeof first;
    int rc = read_exactly(fd, 0, first, length, error);
    if (rc == 0)
        rc = measure_header(first, length, file_bytes, &header_bytes, error);
    if (rc < 0)
        return rc;

    length = SAFETENSORS_LENGTH_BYTES + header_bytes;
    void *start = malloc(length);
    if (!start)
        return safetensors_fail(error, -ENOMEM, "out of memory for the header");
    rc = read_exactly(fd, 0, start, length, error);
    if (rc == 0)
        rc = safetensors_parse(start, length, file_bytes, file, error);
    free(start);
    return rc;
}

static int name_the_file(const char *path, int code, safetensors_error *error)
{
    safetensors_error cause = *error;
    return safetensors_fail(error, code, "%.400s: %s", path, cause.text);
}

int safetensors_open(const char *path, safetensors_file *file, safetensors_error *error)
{
    *file = (safetensors_file){.fd = -1};
    /* Without O_NONBLOCK, opening a FIFO would wait for its writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return safetensors_fail(error, -errno,
                                "cannot open %.400s: %m; check the path and its permissions", path);
    int rc = load_header(fd, file, error);
    file->fd = fd;
    if (rc == 0) {
        file->path = strdup(path);
        if (file->path)
            return 0;
        rc = safetensors_fail(error, -ENOMEM, "out of memory");
    }
    safetensors_close(file);
    return name_the_file(path, rc, error);
}

int safetensors_read(const safetensors_file *file, size_t index, uint64_t offset, void *into,
                     uint64_t bytes, safetensors_error *error)
{
    int rc = read_exactly(file->fd, file->positions[index] + offset, into, bytes, error);
    return rc < 0 ? name_the_file(file->path, rc, error) : 0;
}

void safetensors_close(safetensors_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    json_decref(file->header);
    free(file->tensors);
    free(file->positions);
    free(file->shapes);
    free(file->path);
    *file = (safetensors_file){.fd = -1};
}
