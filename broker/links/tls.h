/* broker/links/tls.h: a link's control connection: TLS 1.3 on a non-blocking socket, in which the
 * cluster's key is the only credential that either side accepts. SIGPIPE must be ignored. */
#pragma once
#include <openssl/ssl.h>
#include <stdbool.h>

#include "broker/move/fifo.h"
#include "broker/move/reason.h"

#define KEY_FILE_MIN 32
#define KEY_FILE_MAX (16 << 20)

struct cluster_key {
    unsigned char digest[32];
};

int cluster_key_read(const char *path, struct cluster_key *key, struct reason *reason);

/** `key` must outlive the context. NULL on failure. */
SSL_CTX *tls_context(const struct cluster_key *key);

/* Zeroed when there is no connection. The socket stays the caller's. */
struct tls {
    SSL *ssl;
    struct fifo input, output;
    bool is_established;
    short events; /* what to poll for */
};

int tls_start(struct tls *tls, SSL_CTX *context, int fd, bool has_dialled);
void tls_end(struct tls *tls);

/** Go on with the handshake. After it, send the output and add some to the input.
 * Returns the number of bytes received, or a negative errno: -EACCES means the wrong key. */
int tls_pump(struct tls *tls, struct reason *reason);

/** A secret that only the two ends of this connection know. */
int tls_token(struct tls *tls, uint64_t *token);
