/* client/params/checkpoint.c: a server's parameters and optimizer state, as a safetensors file.
 *
 * Server I of N writes NAME.I-of-N.GENERATION.safetensors. Each file appears whole or not at all,
 * a generation counts once all N have it, and older ones are removed only after that. So a crash at
 * any moment leaves a checkpoint whose files belong together.
 *
 * A whole key is stored under its name and shape, and a part of one flat, as KEY[BEGIN:END]. Beside
 * each are its ":step" and its ":momentum", or ":exp_avg" and ":exp_avg_sq". */
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/params/failure.h"
#include "client/params/store.h"
#include "client/safetensors/safetensors.h"

#define ARRAYS_PER_PIECE 4
#define BOUNCE_BYTES (UINT64_C(8) << 20)

/* The tensors of the file, pointing at the server's own memory. */
struct inventory {
    ferry_tensor *tensors;
    size_t count;
    struct accelerator *gpu;
    void *bounce; /* carries a GPU's bytes to and from the file */
};

static int list_array(struct inventory *inventory, const struct share *share, uint32_t index,
                      const char *suffix, void *data)
{
    const struct plan_piece *piece = &share->plan.pieces[index];
    const struct plan_key *key = &share->plan.keys[piece->key];
    bool is_whole = key->piece_count == 1;
    char *name;
    int length = is_whole ? asprintf(&name, "%s%s", key->name, suffix)
                          : asprintf(&name, "%s[%" PRId64 ":%" PRId64 "]%s", key->name,
                                     piece->begin, piece->begin + piece->elements, suffix);
    if (length < 0)
        return fail_out_of_memory();
    ferry_tensor *tensor = &inventory->tensors[inventory->count++];
    if (data == &share->pieces[index].steps)
        *tensor = (ferry_tensor){
            .name = name, .data = data, .dtype = FERRY_INT64, .bytes = sizeof(int64_t)};
    else
        *tensor = (ferry_tensor){.name = name,
                                 .data = data,
                                 .shape = is_whole ? key->shape : &piece->elements,
                                 .ndim = is_whole ? key->ndim : 1,
                                 .dtype = FERRY_FLOAT32,
                                 .bytes = (uint64_t)piece->elements * sizeof(float),
                                 .device = share->store->device};
    return 0;
}

static int list_piece(struct inventory *inventory, const struct share *share, uint32_t index)
{
    struct piece *piece = &share->pieces[index];
    const struct step *step = &piece->step;
    const char *suffixes[ARRAYS_PER_PIECE] = {"", ":step", step->second ? ":exp_avg" : ":momentum",
                                              ":exp_avg_sq"};
    void *arrays[ARRAYS_PER_PIECE] = {step->master, &piece->steps, step->first, step->second};
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < ARRAYS_PER_PIECE && arrays[i]; i++)
        rc = list_array(inventory, share, index, suffixes[i], arrays[i]);
    return rc;
}

static int take_inventory(struct store *store, struct inventory *inventory)
{
    size_t pieces = 1;
    for (const struct share *share = store->shares; share; share = share->next)
        pieces += share->plan.piece_count;
    inventory->tensors = calloc(pieces * ARRAYS_PER_PIECE, sizeof(*inventory->tensors));
    inventory->bounce = malloc(BOUNCE_BYTES);
    int rc = inventory->tensors && inventory->bounce ? 0 : fail_out_of_memory();
    for (const struct share *share = store->shares; share; share = share->next)
        for (uint32_t i = 0; rc == 0 && i < share->plan.piece_count; i++)
            if (plan_has_optimizer(&share->plan) && piece_is_here(&share->pieces[i]))
                rc = list_piece(inventory, share, i);
    return rc;
}

static void destroy_inventory(struct inventory *inventory)
{
    for (size_t i = 0; i < inventory->count; i++)
        free((char *)inventory->tensors[i].name);
    free(inventory->tensors);
    free(inventory->bounce);
}

static int checked(int rc, const safetensors_error *error)
{
    return rc < 0 ? fail(rc, "%s", error->text) : 0;
}

static uint64_t next_chunk(const ferry_tensor *tensor, uint64_t offset)
{
    return tensor->bytes - offset < BOUNCE_BYTES ? tensor->bytes - offset : BOUNCE_BYTES;
}

/* ---- Saving -------------------------------------------------------------------------------- */

static int write_tensor(safetensors_writer *writer, const struct inventory *inventory, size_t index)
{
    const ferry_tensor *tensor = &inventory->tensors[index];
    safetensors_error error;
    int rc = 0;
    for (uint64_t offset = 0; rc == 0 && offset < tensor->bytes; offset += BOUNCE_BYTES) {
        const void *from = (const char *)tensor->data + offset;
        uint64_t bytes = next_chunk(tensor, offset);
        if (tensor->device != FERRY_HOST) {
            rc = accelerator_download(inventory->gpu, inventory->bounce, from, bytes);
            from = inventory->bounce;
        }
        if (rc == 0)
            rc = checked(safetensors_write(writer, index, offset, from, bytes, &error), &error);
    }
    return rc;
}

static int save(const struct inventory *inventory, const char *path)
{
    safetensors_error error;
    safetensors_writer *writer = NULL;
    int rc = checked(safetensors_create(path, &writer, &error), &error);
    if (rc == 0)
        rc = checked(
            safetensors_describe(writer, inventory->tensors, inventory->count, NULL, &error),
            &error);
    for (size_t i = 0; rc == 0 && i < inventory->count; i++)
        rc = write_tensor(writer, inventory, i);
    if (rc == 0)
        rc = checked(safetensors_commit(writer, &error), &error);
    safetensors_release(writer);
    return rc;
}

/* ---- Restoring ----------------------------------------------------------------------------- */

static int by_name(const void *a, const void *b)
{
    return strcmp((*(const ferry_tensor *const *)a)->name, (*(const ferry_tensor *const *)b)->name);
}

static int read_tensor(const safetensors_file *file, size_t index, const ferry_tensor *tensor,
                       const struct inventory *inventory)
{
    void *bounce = inventory->bounce;
    safetensors_error error;
    int rc = 0;
    for (uint64_t offset = 0; rc == 0 && offset < tensor->bytes; offset += BOUNCE_BYTES) {
        char *to = (char *)tensor->data + offset;
        uint64_t bytes = next_chunk(tensor, offset);
        void *landing = tensor->device == FERRY_HOST ? to : bounce;
        rc = checked(safetensors_read(file, index, offset, landing, bytes, &error), &error);
        if (rc == 0 && landing == bounce)
            rc = accelerator_upload(inventory->gpu, to, bounce, bytes);
    }
    return rc;
}

#define ADVICE "restore with the model, optimizer and slice_bytes that saved it"

static int check_type(const char *path, const ferry_tensor *wanted, const ferry_tensor *found)
{
    struct plan_key key = {.shape = wanted->shape, .ndim = wanted->ndim, .dtype = wanted->dtype};
    if (plan_key_has_type(&key, found->dtype, found->shape, found->ndim))
        return 0;
    return fail(-EINVAL, "'%.300s' is %s in %s but %s in this job: " ADVICE, wanted->name,
                plan_type_text(found->dtype, found->shape, found->ndim).text, path,
                plan_type_text(wanted->dtype, wanted->shape, wanted->ndim).text);
}

static int load(const struct inventory *inventory, const char *path, bool only_checks)
{
    safetensors_error error;
    safetensors_file file;
    int rc = checked(safetensors_open(path, &file, &error), &error);
    if (rc < 0)
        return rc;
    const ferry_tensor **sorted = calloc(file.count + 1, sizeof(const ferry_tensor *));
    if (!sorted) {
        safetensors_close(&file);
        return fail_out_of_memory();
    }
    for (size_t i = 0; i < file.count; i++)
        sorted[i] = &file.tensors[i];
    qsort(sorted, file.count, sizeof(const ferry_tensor *), by_name);

    for (size_t i = 0; rc == 0 && i < inventory->count; i++) {
        const ferry_tensor *wanted = &inventory->tensors[i];
        const ferry_tensor **found =
            bsearch(&wanted, sorted, file.count, sizeof(const ferry_tensor *), by_name);
        rc = found ? check_type(path, wanted, *found)
                   : fail(-EINVAL, "%s has no '%.300s': " ADVICE, path, wanted->name);
        if (rc == 0 && !only_checks)
            rc = read_tensor(&file, (size_t)(*found - file.tensors), wanted, inventory);
    }
    if (rc == 0 && file.count != inventory->count)
        rc = fail(-EINVAL, "%s has keys that this job has not declared: " ADVICE, path);
    free(sorted);
    safetensors_close(&file);
    return rc;
}

/* A synchronous pull is answered from the result, which in 16 bits is not the master itself. */
static int refresh_results(struct store *store)
{
    size_t variants;
    step_kernel *kernel = kernel_variants(&variants)->run;
    int rc = 0;
    for (const struct share *share = store->shares; share; share = share->next) {
        if (!plan_has_optimizer(&share->plan) || share->plan.staleness)
            continue;
        for (uint32_t i = 0; rc == 0 && i < share->plan.piece_count; i++) {
            const struct piece *piece = &share->pieces[i];
            if (!piece_is_here(piece) || piece->step.dtype == FERRY_FLOAT32)
                continue;
            struct step step = piece->step;
            step.kind = STEP_READ;
            step.inputs = piece->inputs;
            step.result = piece->result;
            if (store->gpu)
                rc = accelerator_run(store->gpu, &(const struct step *){&step}, 1);
            else
                kernel(&step, 0, step.elements);
        }
    }
    return rc;
}

/* ---- Generations --------------------------------------------------------------------------- */

struct file_name {
    uint64_t server, servers, generation;
};

/* Read a number and the text that must follow it. */
static bool read_field(const char **at, uint64_t *number, const char *following)
{
    char *end;
    if (**at < '0' || **at > '9')
        return false;
    *number = strtoull(*at, &end, 10);
    *at = end + strlen(following);
    return *number < UINT64_MAX && strncmp(end, following, strlen(following)) == 0;
}

static bool read_file_name(const char *text, const char *name, struct file_name *file)
{
    size_t length = strlen(name);
    if (strncmp(text, name, length) != 0 || text[length] != '.')
        return false;
    text += length + 1;
    return read_field(&text, &file->server, "-of-") && read_field(&text, &file->servers, ".") &&
           read_field(&text, &file->generation, ".safetensors") && *text == '\0';
}

/* FIND and PRUNE. */
static int scan(const struct store *store, const char *folder, const char *name,
                const struct petition *petition, struct answer *answer)
{
    DIR *listing = opendir(folder);
    int code = errno;
    if (!listing)
        return code == ENOENT ? 0 : fail(-code, "cannot list %s: %s", folder, strerror(code));
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct file_name file;
        if (!read_file_name(entry->d_name, name, &file))
            continue;
        if (file.servers != store->servers)
            answer->other_servers = file.servers;
        else if (file.server != store->server)
            continue;
        else if (petition->verb == VERB_PRUNE && file.generation != petition->generation)
            unlinkat(dirfd(listing), entry->d_name, 0);
        else if (file.generation <= petition->generation && file.generation > answer->generation)
            answer->generation = file.generation;
    }
    closedir(listing);
    return 0;
}

int checkpoint_serve(struct store *store, const char *folder, const char *name,
                     const struct petition *petition, struct answer *answer)
{
    int rc = protocol_check_name(name, "checkpoint");
    if (rc < 0)
        return rc;
    if (petition->verb == VERB_FIND || petition->verb == VERB_PRUNE)
        return scan(store, folder, name, petition, answer);
    if (!store_is_quiet(store))
        return fail(-EBUSY, "a trainer pushed or pulled during a checkpoint: wait for it to end");

    char path[PATH_MAX + 2 * FERRY_PARAMS_NAME_MAX];
    snprintf(path, sizeof(path), "%s/%s.%u-of-%u.%" PRIu64 ".safetensors", folder, name,
             store->server, store->servers, petition->generation);
    struct inventory inventory = {.gpu = store->gpu};
    rc = take_inventory(store, &inventory);
    if (rc == 0 && petition->verb == VERB_SAVE) {
        mkdir(folder, 0777); /* if it is still missing, saving says so */
        rc = save(&inventory, path);
    } else if (rc == 0) {
        rc = load(&inventory, path, petition->verb == VERB_CHECK);
    }
    destroy_inventory(&inventory);
    return rc == 0 && petition->verb == VERB_RESTORE ? refresh_results(store) : rc;
}
