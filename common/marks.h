/* common/marks.h: a set of small integers in shared memory, which one side adds to and the other
 * drains. Unlike a ring it cannot fill up, so marking never waits for a stopped process; the
 * summary level keeps draining cheap however large the set may be. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define MARKS_SUMMARY_WORDS(capacity) ((capacity) / 4096)

/* The words of a set of `capacity` integers, a multiple of 4096: the summary, then the bits. */
#define MARKS(name, capacity) _Atomic uint64_t name[MARKS_SUMMARY_WORDS(capacity) + (capacity) / 64]

static inline void marks_add(_Atomic uint64_t *marks, uint32_t capacity, uint32_t value)
{
    uint32_t word = value / 64;
    uint64_t summary_bit = UINT64_C(1) << word % 64;
    atomic_fetch_or(&marks[MARKS_SUMMARY_WORDS(capacity) + word], UINT64_C(1) << value % 64);
    if (!(atomic_load(&marks[word / 64]) & summary_bit))
        atomic_fetch_or(&marks[word / 64], summary_bit);
}

struct marks_drain {
    _Atomic uint64_t *marks;
    uint32_t capacity, next_summary, word;
    uint64_t summary, bits;
};

static inline struct marks_drain marks_drain(_Atomic uint64_t *marks, uint32_t capacity)
{
    return (struct marks_drain){.marks = marks, .capacity = capacity};
}

/** Remove the next member. Call it until it returns false, or members are lost. */
static inline bool marks_next(struct marks_drain *drain, uint32_t *value)
{
    while (!drain->bits) {
        while (!drain->summary) {
            if (drain->next_summary == MARKS_SUMMARY_WORDS(drain->capacity))
                return false;
            _Atomic uint64_t *summary = &drain->marks[drain->next_summary++];
            if (atomic_load(summary))
                drain->summary = atomic_exchange(summary, 0);
        }
        drain->word = (drain->next_summary - 1) * 64 + (uint32_t)__builtin_ctzll(drain->summary);
        drain->summary &= drain->summary - 1;
        drain->bits =
            atomic_exchange(&drain->marks[MARKS_SUMMARY_WORDS(drain->capacity) + drain->word], 0);
    }
    *value = drain->word * 64 + (uint32_t)__builtin_ctzll(drain->bits);
    drain->bits &= drain->bits - 1;
    return true;
}
