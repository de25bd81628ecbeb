/* safetensors.h: read safetensors files, and write them so that nobody sees half of one.
 *
 * Tensor bytes move with pread and pwrite, between the file and the caller's memory. Nothing is
 * mapped, so a file that shrinks or a disk that fills is an error and never a SIGBUS.
 *
 * Calls return 0 or a negative errno, and then leave a sentence with the cause and the fix in
 * `error`. That sentence quotes the file's own text: escape it before it reaches a terminal. */
#pragma once

#include <jansson.h>
#include <stddef.h>
#include <stdint.h>

#include "tensorferry.h"

#define SAFETENSORS_HEADER_MAX 100000000 /* bytes; the format's own limit */

typedef struct safetensors_error {
    char text[1024];
} safetensors_error;

typedef struct safetensors_file {
    ferry_tensor *tensors; /* in the order of their bytes; a layout as it is, with NULL `data` */
    size_t count;
    uint64_t bytes;   /* of all tensors */
    json_t *metadata; /* __metadata__, an object of strings; NULL if there is none */

    uint64_t *positions; /* of each tensor in the file */
    int64_t *shapes;
    json_t *header; /* owns the names and the metadata */
    char *path;
    int fd;
} safetensors_file;

/** Check a header, given the first `length` bytes of a file of `file_bytes`. The result describes
 * the tensors but cannot read them. Close it afterwards; a failure leaves nothing to close. */
int safetensors_parse(const void *start, size_t length, uint64_t file_bytes, safetensors_file *file,
                      safetensors_error *error);

/** Open a file and check its header. A failure leaves nothing to close. */
int safetensors_open(const char *path, safetensors_file *file, safetensors_error *error);

/** Read `bytes` of tensor `index`, from `offset` within it. Any thread may call this. */
int safetensors_read(const safetensors_file *file, size_t index, uint64_t offset, void *into,
                     uint64_t bytes, safetensors_error *error);

void safetensors_close(safetensors_file *file);

typedef struct safetensors_writer safetensors_writer;

/** Begin a file that will replace `path`, which proves that its folder can be written. Until the
 * commit it has no name where the file system allows that, so a killed writer leaves nothing. */
int safetensors_create(const char *path, safetensors_writer **writer, safetensors_error *error);

/** Write the header, from the tensors' names, dtypes and shapes, and reserve room for their bytes.
 * `metadata` is an object of strings, or NULL. */
int safetensors_describe(safetensors_writer *writer, const ferry_tensor *tensors, size_t count,
                         const json_t *metadata, safetensors_error *error);

/** Write `bytes` of tensor `index`, from `offset` within it, in any order. */
int safetensors_write(safetensors_writer *writer, size_t index, uint64_t offset, const void *from,
                      uint64_t bytes, safetensors_error *error);

/** Make the file durable and give it its name. */
int safetensors_commit(safetensors_writer *writer, safetensors_error *error);

/** Discard the file of a process that is about to die. A signal handler may call this. */
void safetensors_abandon(const safetensors_writer *writer);

/** Free the writer, and discard its file unless that was committed. NULL is ignored. */
void safetensors_release(safetensors_writer *writer);
