/* broker/core/stock.c: see stock.h. Each shelf has records of one multiple of STOCK_GRAIN. */
#include "broker/core/stock.h"

#include "broker/core/state.h"

#ifdef __SANITIZE_ADDRESS__
#define SPARES_MOST 0 /* so that it sees each use after a free */
#else
#define SPARES_MOST 1024
#endif

struct spare {
    struct spare *next;
};

static struct shelf *shelf_for(struct stock *stock, size_t bytes)
{
    size_t index = (bytes - 1) / STOCK_GRAIN;
    return SPARES_MOST && index < STOCK_SIZES ? &stock->shelves[index] : NULL;
}

static struct spare *shelf_pop(struct shelf *shelf)
{
    struct spare *spare = shelf->first;
    shelf->first = spare->next;
    shelf->count--;
    return spare;
}

void *stock_take(struct stock *stock, size_t bytes)
{
    struct shelf *shelf = shelf_for(stock, bytes);
    if (shelf && shelf->first)
        return memset(shelf_pop(shelf), 0, bytes);
    return must_allocate(shelf ? align_up(bytes, STOCK_GRAIN) : bytes);
}

void stock_give(struct stock *stock, void *record, size_t bytes)
{
    struct shelf *shelf = shelf_for(stock, bytes);
    if (!shelf || shelf->count == SPARES_MOST) {
        free(record);
        return;
    }
    *(struct spare *)record = (struct spare){shelf->first};
    shelf->first = record;
    shelf->count++;
}

void stock_destroy(struct stock *stock)
{
    for (struct shelf *shelf = stock->shelves; shelf < stock->shelves + STOCK_SIZES; shelf++)
        while (shelf->first)
            free(shelf_pop(shelf));
}
