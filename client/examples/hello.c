/* hello.c: send a tensor through a queue, and receive it with no copy.
 *
 *   cc hello.c $(pkg-config --cflags --libs tensorferry) && ferry run -- ./a.out */
#include <stdio.h>
#include <stdlib.h>
#include <tensorferry.h>

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "%s\n", ferry_last_error());
        exit(1);
    }
}

int main(void)
{
    int64_t deadline = ferry_deadline(10);
    ferry_client *client;
    ferry_sender *sender;
    ferry_receiver *receiver;
    ferry_message *draft, *message;
    check(ferry_connect(NULL, deadline, &client));

    /* The sender allocates in the broker's pool, and writes there. */
    int64_t shape[] = {2, 3};
    ferry_tensor tensor = {.name = "x", .dtype = FERRY_FLOAT32, .ndim = 2, .shape = shape};
    ferry_layout layout = {.size = sizeof layout, .tensors = &tensor, .count = 1};
    check(ferry_sender_open(client, "queue/hello", NULL, deadline, &sender));
    check(ferry_draft(client, &layout, deadline, &draft));
    float *values = ferry_find(draft, "x")->data;
    for (int i = 0; i < 6; i++)
        values[i] = (float)i;
    check(ferry_send(sender, draft, NULL, deadline));
    ferry_release(draft, NULL);

    /* The receiver, which may be any process, reads those very bytes. */
    check(ferry_receiver_open(client, "queue/hello", NULL, deadline, &receiver));
    check(ferry_recv(receiver, deadline, &message));
    const float *x = ferry_find(message, "x")->data;
    printf("x[1][2] = %g\n", x[5]);
    check(ferry_settle(message, FERRY_ACKNOWLEDGE));
    ferry_release(message, NULL);

    ferry_disconnect(client);
    return 0;
}
