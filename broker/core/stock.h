/* broker/core/stock.h: spare memory for the records that each message has.
 *
 * Messages pass through a step in hundreds, far more than malloc() keeps at hand, and its slow path
 * would be a third of the broker's work. */
#pragma once
#include <stddef.h>

#define STOCK_GRAIN 64
#define STOCK_SIZES 8

struct stock {
    struct shelf {
        struct spare *first;
        unsigned count;
    } shelves[STOCK_SIZES];
};

/** Zeroed memory. Give it back with the same `bytes`. */
void *stock_take(struct stock *stock, size_t bytes) __attribute__((returns_nonnull));
void stock_give(struct stock *stock, void *record, size_t bytes);
void stock_destroy(struct stock *stock);
