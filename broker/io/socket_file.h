/* broker/io/socket_file.h: the path of the Unix socket, which one broker at a time may own.
 *
 * Ownership is a lock on PATH.lock, which the kernel drops when its holder dies. So a dead broker's
 * socket is replaced, and of two brokers that start together exactly one goes on. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

struct socket_file;

/** Take the path, making its folder if need be. NULL with the reason, and nothing harmed. */
struct socket_file *socket_file_claim(const char *path, char *reason, size_t capacity);

/** A listening descriptor, which the caller owns, or a negative errno with the reason. */
int socket_file_listen(struct socket_file *file, char *reason, size_t capacity);

/** Whether other users may connect. At first they may not. */
void socket_file_share(struct socket_file *file, bool is_shared);

/** Remove the socket and its lock. NULL is ignored. */
void socket_file_release(struct socket_file *file);
