/* broker/core/table.h: uthash, tuned for tables that each message passes through several times. */
#pragma once
#include <stdint.h>
#include <string.h>

/* Nearly all keys are a few words, and this is one multiplication for each. */
static inline unsigned table_hash(const void *key, size_t bytes)
{
    const uint64_t golden = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t hash = 0;
    for (size_t at = 0; at < bytes; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, (const char *)key + at, bytes - at < sizeof word ? bytes - at : sizeof word);
        hash = (hash ^ word) * golden;
        hash ^= hash >> 32;
    }
    return (unsigned)(hash * golden >> 32);
}

#ifndef HASH_FUNCTION
#define HASH_FUNCTION(key, bytes, hash) ((hash) = table_hash(key, bytes))
#endif
#include <uthash.h>

/* Each step along a chain is a cache miss, so grow sooner than at the usual 10. */
#undef HASH_BKT_CAPACITY_THRESH
#define HASH_BKT_CAPACITY_THRESH 6U
