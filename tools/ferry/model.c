/* model.c: find a model's files. An index and its shards must agree exactly, since a model with a
 * tensor missing or twice is worse than none. */
#include "tools/ferry/model.h"

#include <dirent.h>
#include <fnmatch.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/ferry/cli.h"
#include "tools/ferry/progress.h"

#define READ_BYTES (UINT64_C(32) << 20) /* between two updates of the progress bar */
#define INDEX_BYTES_MAX SAFETENSORS_HEADER_MAX

static bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), wanted = strlen(suffix);
    return length >= wanted && strcasecmp(text + length - wanted, suffix) == 0;
}

static int add_file(struct model *model, const char *path)
{
    safetensors_error error;
    model->files = must(reallocarray(model->files, model->file_count + 1, sizeof *model->files));
    safetensors_file *file = &model->files[model->file_count];
    if (safetensors_open(path, file, &error) < 0)
        return fail("%s", error.text);
    model->file_count++;
    model->count += file->count;
    model->bytes += file->bytes;
    if (!model->metadata)
        model->metadata = json_copy(file->metadata);
    else if (file->metadata)
        json_object_update_missing(model->metadata, file->metadata);
    return STATUS_DONE;
}

/* Opens one shard, and strikes its tensors from the index's `missing`. */
static int add_shard(struct model *model, const char *index_path, const char *shard,
                     json_t *missing)
{
    if (shard[0] == '/' || strncmp(shard, "../", 3) == 0 || strstr(shard, "/../"))
        return fail("%s names the shard '%s', which is outside its folder; correct the index",
                    index_path, shard);
    char folder[PATH_MAX], path[2 * PATH_MAX];
    snprintf(folder, sizeof folder, "%s", index_path);
    snprintf(path, sizeof path, "%s/%s", dirname(folder), shard);
    if (add_file(model, path))
        return STATUS_FAILED;

    const safetensors_file *file = &model->files[model->file_count - 1];
    for (size_t i = 0; i < file->count; i++) {
        const char *name = file->tensors[i].name;
        const char *listed = json_string_value(json_object_get(missing, name));
        if (!listed || strcmp(listed, shard) != 0)
            return fail("%s holds '%s', which its index does not list there; the files are from "
                        "different saves, so save or download the model again",
                        path, name);
        json_object_del(missing, name);
    }
    return STATUS_DONE;
}

static int add_shards(struct model *model, const char *index_path, json_t *weight_map)
{
    /* All shards stay open, and a large model has more of them than the usual soft limit. */
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
        descriptors.rlim_cur = descriptors.rlim_max;
        setrlimit(RLIMIT_NOFILE, &descriptors);
    }
    json_t *missing = must(json_copy(weight_map)), *opened = must(json_object()), *listed;
    const char *name;
    int status = STATUS_DONE;
    json_object_foreach (weight_map, name, listed) {
        const char *shard = json_string_value(listed);
        if (!shard)
            status = fail("%s gives no file name for '%s'; correct the index", index_path, name);
        else if (!json_object_get(opened, shard))
            status = add_shard(model, index_path, shard, missing);
        if (!status && json_object_get(missing, name))
            status = fail("%s lists '%s' in %s, which does not hold it; save or download the "
                          "model again",
                          index_path, name, shard);
        if (status)
            break;
        json_object_set_new(opened, shard, json_true());
    }
    json_decref(missing);
    json_decref(opened);
    return status;
}

static int open_index(struct model *model, const char *path)
{
    struct stat status;
    if (stat(path, &status) == 0 && (!S_ISREG(status.st_mode) || status.st_size > INDEX_BYTES_MAX))
        return fail("%s is not an index, which is a file of at most %d bytes", path,
                    INDEX_BYTES_MAX);
    FILE *file = fopen(path, "re");
    if (!file)
        return fail("cannot open %s: %m; check the path and its permissions", path);
    char mark[3];
    if (fread(mark, 1, sizeof mark, file) < sizeof mark || memcmp(mark, "\xef\xbb\xbf", 3) != 0)
        rewind(file);
    json_error_t error;
    json_t *index = json_loadf(file, JSON_REJECT_DUPLICATES, &error);
    fclose(file);
    if (!index)
        return fail("%s, line %d: %s; an index is JSON in UTF-8, so mend it or download it again",
                    path, error.line, error.text);

    json_t *weight_map = json_object_get(index, "weight_map");
    int result = json_object_size(weight_map) > 0
                     ? add_shards(model, path, weight_map)
                     : fail("%s lists no tensors under \"weight_map\"; pass the model's folder, "
                            "or its model.safetensors.index.json",
                            path);
    json_decref(index);
    return result;
}

static int open_file(struct model *model, const char *path)
{
    return ends_with(path, ".json") ? open_index(model, path) : add_file(model, path);
}

static int is_index(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && ends_with(entry->d_name, ".safetensors.index.json");
}

static int is_weights(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && ends_with(entry->d_name, ".safetensors");
}

/* How many entries match, with the path of the first. */
static int find(const char *folder, int (*matches)(const struct dirent *), char path[PATH_MAX])
{
    struct dirent **entries;
    int count = scandir(folder, &entries, matches, alphasort);
    if (count > 0)
        snprintf(path, PATH_MAX, "%s/%s", folder, entries[0]->d_name);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    if (count >= 0)
        free(entries);
    return count;
}

static int is_pickled(const struct dirent *entry)
{
    return ends_with(entry->d_name, ".bin") || ends_with(entry->d_name, ".pt") ||
           ends_with(entry->d_name, ".pth") || ends_with(entry->d_name, ".ckpt");
}

/* Say what the folder is instead: a pipeline, a trainer's output, the hub's cache, an older save.
 */
static int refuse_folder(const char *folder)
{
    char path[PATH_MAX];
    static const char *const below[] = {"*", "snapshots/*"};
    for (size_t i = 0; i < COUNT_OF(below); i++) {
        glob_t files;
        snprintf(path, sizeof path, "%s/%s/*.safetensors", folder, below[i]);
        bool has_files = glob(path, 0, NULL, &files) == 0;
        if (has_files)
            fail(
                "%s holds no .safetensors file, but folders in it do; pass one of them, such as %s",
                folder, dirname(files.gl_pathv[0]));
        globfree(&files);
        if (has_files)
            return STATUS_FAILED;
    }
    if (find(folder, is_pickled, path) > 0)
        return fail(
            "%s holds no .safetensors file, only the like of %s; load the model and save it "
            "with save_pretrained(safe_serialization=True) or safetensors' save_file()",
            folder, basename(path));
    return fail("%s holds no .safetensors file; pass a model's folder, as save_pretrained() "
                "writes it",
                folder);
}

bool model_is_shard(const char *path)
{
    const char *slash = strrchr(path, '/');
    return fnmatch("*[0-9]-of-[0-9]*.safetensors", slash ? slash + 1 : path, 0) == 0;
}

static int open_folder(struct model *model, const char *folder)
{
    /* In the order in which transformers looks for them. */
    static const char *const usual[] = {"model.safetensors", "model.safetensors.index.json"};
    char path[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(usual); i++) {
        snprintf(path, sizeof path, "%s/%s", folder, usual[i]);
        if (access(path, F_OK) == 0)
            return open_file(model, path);
    }
    int indexes = find(folder, is_index, path);
    int count = indexes ? indexes : find(folder, is_weights, path);
    if (count < 0)
        return fail("cannot read the folder %s: %m; check its permissions", folder);
    if (count == 0)
        return refuse_folder(folder);
    if (!indexes && model_is_shard(path))
        return fail("%s holds shards but no model.safetensors.index.json; download that too",
                    folder);
    if (count > 1)
        return fail("%s holds %d models; name the one to send, such as %s", folder, count, path);
    return open_file(model, path);
}

int model_open(const char *path, struct model *model)
{
    *model = (struct model){0};
    struct stat status;
    bool is_folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    if (is_folder ? open_folder(model, path) : open_file(model, path))
        return STATUS_FAILED;
    ferry_tensor *next = model->tensors = must(calloc(model->count + 1, sizeof *next));
    for (size_t i = 0; i < model->file_count; i++)
        next = mempcpy(next, model->files[i].tensors, model->files[i].count * sizeof *next);
    return STATUS_DONE;
}

int model_read(const struct model *model, const ferry_tensor *into)
{
    safetensors_error error;
    for (size_t f = 0; f < model->file_count; f++) {
        const safetensors_file *file = &model->files[f];
        for (size_t i = 0; i < file->count; i++, into++)
            for (uint64_t done = 0; done < file->tensors[i].bytes; done += READ_BYTES) {
                uint64_t left = file->tensors[i].bytes - done;
                uint64_t bytes = left < READ_BYTES ? left : READ_BYTES;
                if (safetensors_read(file, i, done, (char *)into->data + done, bytes, &error) < 0)
                    return fail("%s", error.text);
                progress_add(bytes);
            }
    }
    return STATUS_DONE;
}

void model_close(struct model *model)
{
    for (size_t i = 0; i < model->file_count; i++)
        safetensors_close(&model->files[i]);
    free(model->files);
    free(model->tensors);
    json_decref(model->metadata);
}
