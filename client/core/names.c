/* client/core/names.c: finds a message's tensors by name, through an index made on first use. */
#include <stdlib.h>
#include <string.h>

#include "client/core/message.h"

/* The tensors in order of name, and for each tensor its place in that order. */
struct name_index {
    size_t count;
    uint32_t numbers[];
};

static int by_name(const void *left, const void *right, void *context)
{
    const ferry_tensor *tensors = context;
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    int order = strcmp(tensors[a].name, tensors[b].name);
    return order ? order : (a > b) - (a < b);
}

static const struct name_index *index_of(ferry_message *message)
{
    struct name_index *index = message->names, *other = NULL;
    size_t count = message->tensor_count;
    if (index || !(index = malloc(sizeof *index + 2 * count * sizeof(uint32_t))))
        return index;
    index->count = count;
    for (size_t i = 0; i < count; i++)
        index->numbers[i] = (uint32_t)i;
    qsort_r(index->numbers, count, sizeof(uint32_t), by_name, message->tensors);
    for (size_t place = 0; place < count; place++)
        index->numbers[count + index->numbers[place]] = (uint32_t)place;
    if (atomic_compare_exchange_strong(&message->names, &other, index))
        return index;
    free(index); /* another reader was quicker */
    return other;
}

static int64_t match_at(const ferry_message *message, size_t place, const char *name)
{
    const struct name_index *index = message->names;
    if (place == index->count || strcmp(message->tensors[index->numbers[place]].name, name) != 0)
        return -ENOENT;
    return index->numbers[place];
}

int64_t message_find(ferry_message *message, const char *name)
{
    const struct name_index *index = index_of(message);
    if (!index)
        return fail_out_of_memory();
    size_t low = 0, high = index->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(message->tensors[index->numbers[middle]].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return match_at(message, low, name);
}

int64_t message_find_next(const ferry_message *message, size_t index)
{
    const struct name_index *names = message->names;
    return match_at(message, names->numbers[names->count + index] + 1,
                    message->tensors[index].name);
}

const ferry_tensor *ferry_find(ferry_message *message, const char *name)
{
    /* A short search needs no index, and so no allocation. */
    if (message->tensor_count <= 16) {
        for (size_t i = 0; i < message->tensor_count; i++)
            if (strcmp(message->tensors[i].name, name) == 0)
                return &message->tensors[i];
        return NULL;
    }
    int64_t index = message_find(message, name);
    return index < 0 ? NULL : &message->tensors[index];
}
