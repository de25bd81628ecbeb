/* broker/links/tls.c: see tls.h. */
#include "broker/links/tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <poll.h>

#define IDENTITY "tensorferry"
#define RECORD_BYTES 16384 /* a read of this much leaves nothing inside OpenSSL, unseen by poll */

static int digest_key(const char *path, const char *bytes, size_t count, struct cluster_key *key,
                      struct reason *reason)
{
    if (count > KEY_FILE_MAX)
        return explain(reason, -EFBIG, "the key file %s is larger than 16 MiB", path);
    /* An editor, echo or a secret store may add or drop the last line's ending. */
    size_t kept = count;
    while (kept && (bytes[kept - 1] == '\n' || bytes[kept - 1] == '\r'))
        kept--;
    if (count < KEY_FILE_MIN || kept < KEY_FILE_MIN / 2)
        return explain(reason, -EINVAL,
                       "the key file %s holds %zu bytes, and needs %d or more; make one with "
                       "`head -c 32 /dev/urandom`, and copy it to every broker",
                       path, kept, KEY_FILE_MIN);
    return EVP_Digest(bytes, kept, key->digest, NULL, EVP_sha256(), NULL)
               ? 0
               : explain(reason, -ENOTSUP, "OpenSSL has no SHA-256");
}

int cluster_key_read(const char *path, struct cluster_key *key, struct reason *reason)
{
    FILE *file = fopen(path, "re");
    char *bytes = file ? malloc(KEY_FILE_MAX + 1) : NULL;
    size_t count = bytes ? fread(bytes, 1, KEY_FILE_MAX + 1, file) : 0;
    int rc = bytes && !ferror(file)
                 ? digest_key(path, bytes, count, key, reason)
                 : explain(reason, -errno, "cannot read fabric.key_file %s: %m", path);
    if (bytes)
        explicit_bzero(bytes, count);
    free(bytes);
    if (file)
        fclose(file);
    return rc;
}

static unsigned copy_key(SSL *ssl, unsigned char *secret, unsigned capacity)
{
    const struct cluster_key *key = SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl));
    if (capacity < sizeof key->digest)
        return 0;
    memcpy(secret, key->digest, sizeof key->digest);
    return sizeof key->digest;
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_capacity,
                          unsigned char *secret, unsigned capacity)
{
    (void)hint;
    snprintf(identity, identity_capacity, IDENTITY);
    return copy_key(ssl, secret, capacity);
}

static unsigned find_key(SSL *ssl, const char *identity, unsigned char *secret, unsigned capacity)
{
    return identity && strcmp(identity, IDENTITY) == 0 ? copy_key(ssl, secret, capacity) : 0;
}

SSL_CTX *tls_context(const struct cluster_key *key)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256")) {
        SSL_CTX_free(context);
        return NULL;
    }
    SSL_CTX_set_app_data(context, (void *)key);
    SSL_CTX_set_psk_client_callback(context, offer_key);
    SSL_CTX_set_psk_server_callback(context, find_key);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    return context;
}

int tls_start(struct tls *tls, SSL_CTX *context, int fd, bool has_dialled)
{
    *tls = (struct tls){.ssl = SSL_new(context), .events = POLLIN};
    if (!tls->ssl || !SSL_set_fd(tls->ssl, fd))
        return -ENOMEM;
    if (has_dialled)
        SSL_set_connect_state(tls->ssl);
    else
        SSL_set_accept_state(tls->ssl);
    return 0;
}

void tls_end(struct tls *tls)
{
    SSL_free(tls->ssl);
    fifo_clear(&tls->input);
    fifo_clear(&tls->output);
    *tls = (struct tls){0};
}

/* Returns 0 if the call only has to wait. */
static int judge(struct tls *tls, int result, struct reason *reason)
{
    int system_error = errno, error = SSL_get_error(tls->ssl, result);
    if (error == SSL_ERROR_WANT_WRITE)
        tls->events |= POLLOUT;
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return 0;
    if (error == SSL_ERROR_SYSCALL && system_error)
        return explain(reason, -ECONNRESET, "the connection broke (%s)", strerror(system_error));
    if (error != SSL_ERROR_SSL)
        return explain(reason, -ECONNRESET, "it closed the connection");
    unsigned long code = ERR_peek_error();
    int cause = ERR_GET_REASON(code);
    if (!tls->is_established &&
        (cause == SSL_R_BINDER_DOES_NOT_VERIFY || cause == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER ||
         cause == SSL_R_TLSV1_ALERT_DECRYPT_ERROR))
        return explain(reason, -EACCES,
                       "it has another key; give every broker the same fabric.key_file");
    const char *text = ERR_reason_error_string(code);
    return explain(reason, -EPROTO, "%s (TLS: %s)",
                   tls->is_established ? "the connection broke" : "it is not a tensorferry broker",
                   text ? text : "unknown error");
}

static int shake_hands(struct tls *tls, struct reason *reason)
{
    int result = SSL_do_handshake(tls->ssl);
    if (result != 1)
        return judge(tls, result, reason);
    /* OpenSSL lets a server ignore the key and show a certificate instead. */
    if (!SSL_session_reused(tls->ssl))
        return explain(reason, -EACCES, "it is not a tensorferry broker (it did not use the key)");
    tls->is_established = true;
    return 0;
}

int tls_pump(struct tls *tls, struct reason *reason)
{
    ERR_clear_error();
    errno = 0;
    tls->events = POLLIN;
    if (!tls->is_established)
        return shake_hands(tls, reason);
    /* A write that fails is left for the read to report, which first yields the peer's last words.
     */
    for (size_t written; fifo_bytes(&tls->output); fifo_consume(&tls->output, written)) {
        if (!SSL_write_ex(tls->ssl, fifo_front(&tls->output), fifo_bytes(&tls->output), &written)) {
            tls->events |= POLLOUT;
            break;
        }
    }
    char record[RECORD_BYTES];
    ERR_clear_error();
    int count = SSL_read(tls->ssl, record, sizeof record);
    if (count <= 0)
        return judge(tls, count, reason);
    char *place = fifo_extend(&tls->input, (size_t)count);
    if (!place)
        return explain(reason, -ENOMEM, "out of memory");
    memcpy(place, record, (size_t)count);
    return count;
}

int tls_token(struct tls *tls, uint64_t *token)
{
    static const char label[] = "EXPORTER-tensorferry-token";
    return SSL_export_keying_material(tls->ssl, (unsigned char *)token, sizeof *token, label,
                                      sizeof label - 1, NULL, 0, 0) == 1
               ? 0
               : -EIO;
}
