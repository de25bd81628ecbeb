/* server.c: the receiving process. It notes the time as soon as it holds a model, and then compares
 * every name, dtype, shape and byte with its own copy. */
#include <stdlib.h>
#include <string.h>

#include "tools/ferry-demo/demo.h"

static void check_bytes(const ferry_tensor *expected, const uint8_t *got, uint8_t salt)
{
    const uint8_t *wanted = expected->data;
    uint8_t difference = 0;
    for (uint64_t i = 0; i < expected->bytes; i++)
        difference |= got[i] ^ wanted[i] ^ salt;
    if (difference)
        die("tensor %s arrived with wrong bytes", expected->name);
}

static void check(ferry_message *message, const struct model *model, struct order order,
                  char *scratch)
{
    size_t count;
    const ferry_tensor *tensors = ferry_tensors(message, &count);
    if (count != model->count)
        die("%zu tensors arrived, of %zu", count, model->count);
    for (size_t i = 0; i < count; i++) {
        const ferry_tensor *got = &tensors[i], *expected = &model->tensors[i];
        if (strcmp(got->name, expected->name) != 0 || got->dtype != expected->dtype ||
            got->ndim != expected->ndim ||
            (got->ndim && memcmp(got->shape, expected->shape, got->ndim * sizeof(int64_t)) != 0))
            die("tensor %s arrived with a wrong name, dtype or shape", expected->name);
        if (got->bytes && got->device != order.device)
            die("tensor %s arrived on the wrong device", expected->name);

        ferry_read_request request = {.into = *expected};
        request.into.data = got->device == FERRY_HOST ? got->data : scratch;
        if (got->device != FERRY_HOST)
            MUST(ferry_read(message, &request, 1, NULL, ferry_deadline(TOUR_PATIENCE_SECONDS)));
        check_bytes(expected, request.into.data, order.salt);
    }
}

void serve(const char *socket, const struct model *model, int control, int tcp)
{
    ferry_options options = {.size = sizeof options, .socket = socket, .name = "server"};
    ferry_client *client;
    ferry_receiver *receiver;
    MUST(ferry_connect(&options, ferry_deadline(TOUR_PATIENCE_SECONDS), &client));
    MUST(ferry_receiver_open(client, TOUR_MAILBOX, NULL, ferry_deadline(TOUR_PATIENCE_SECONDS),
                             &receiver));
    char *scratch = warm_memory(model->span);

    for (struct order order; read_all(control, &order, sizeof order);) {
        ferry_message *message = NULL;
        write_all(control, "", 1);
        if (order.kind == ORDER_RECEIVE)
            MUST(ferry_recv(receiver, ferry_deadline(TOUR_PATIENCE_SECONDS), &message));
        else if (order.kind == ORDER_WAKE)
            read_all(control, scratch, 1);
        else
            read_all(tcp, scratch, model->bytes);
        double arrived = now();
        if (message)
            check(message, model, order, scratch);
        ferry_release(message, NULL);
        write_all(control, &arrived, sizeof arrived);
    }
    free(scratch);
    ferry_disconnect(client);
}
