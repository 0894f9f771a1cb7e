// SPDX-License-Identifier: Apache-2.0
/* The TLS layer of a stream. Only programs that use it link libssl. */
#include <string.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "stream_private.h"

static int convert_bio_result(BIO *bio, ssize_t len, int retry_flag)
{
	BIO_clear_retry_flags(bio);
	if (len == -EAGAIN)
		BIO_set_flags(bio, retry_flag | BIO_FLAGS_SHOULD_RETRY);
	else if (len < 0)
		stream_set_error(BIO_get_data(bio), (int)len);
	return len < 0 ? -1 : (int)len;
}

static int bio_read(BIO *bio, char *buffer, int size)
{
	struct rg_stream *stream = BIO_get_data(bio);
	struct rg_buf *pre_tls_input = &stream->pre_tls_input;
	const size_t len = pre_tls_input->len < (size_t)size ?
				   pre_tls_input->len :
				   (size_t)size;

	if (!len)
		return convert_bio_result(
			bio, stream_socket_read(stream, buffer, size),
			BIO_FLAGS_READ);
	memcpy(buffer, pre_tls_input->data, len);
	rg_buf_consume(pre_tls_input, len);
	return (int)len;
}

static int bio_write(BIO *bio, const char *data, int size)
{
	return convert_bio_result(bio,
				  stream_socket_write(BIO_get_data(bio),
						      RG_SPAN(data, size)),
				  BIO_FLAGS_WRITE);
}

/* The BIO has no write buffer, so a flush succeeds; other commands fail. */
static long bio_control(BIO *bio, int command, long number, void *pointer)
{
	return command == BIO_CTRL_FLUSH;
}

/* A BIO on the stream's socket calls, which track the socket's readiness. */
static BIO *bio_new(struct rg_stream *stream)
{
	static BIO_METHOD *method;
	BIO *bio;

	if (!method) {
		method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "relgate stream");
		if (!method)
			rg_die("cannot allocate a BIO method for TLS");
		BIO_meth_set_read(method, bio_read);
		BIO_meth_set_write(method, bio_write);
		BIO_meth_set_ctrl(method, bio_control);
	}
	bio = BIO_new(method);
	if (!bio)
		rg_die("cannot allocate a BIO for TLS");
	BIO_set_data(bio, stream);
	BIO_set_init(bio, 1);
	return bio;
}

/* Converts the last SSL call's failure to 0 (close_notify) or an errno. */
static ssize_t convert_tls_error(struct rg_stream *stream)
{
	switch (SSL_get_error(stream->tls, 0)) {
	case SSL_ERROR_WANT_READ:
	case SSL_ERROR_WANT_WRITE:
		return -EAGAIN;
	case SSL_ERROR_ZERO_RETURN:
		return 0;
	case SSL_ERROR_SYSCALL:
		/* EOF without close_notify may be a truncation. */
		ERR_clear_error();
		return -ECONNRESET;
	default:
		if (!stream->tls_error)
			stream->tls_error = ERR_peek_last_error();
		ERR_clear_error();
		return -EPROTO;
	}
}

static bool tls_has_input(const struct rg_stream *stream)
{
	return stream->pre_tls_input.len || SSL_has_pending(stream->tls);
}

static ssize_t tls_read(struct rg_stream *stream, void *buffer, size_t size)
{
	size_t len;

	/* Skip SSL_read_ex() if it has nothing to read and nothing to send. */
	if (!stream->readable && !tls_has_input(stream) &&
	    SSL_is_init_finished(stream->tls) && !SSL_want_write(stream->tls))
		return -EAGAIN;
	return SSL_read_ex(stream->tls, buffer, size, &len) ?
		       (ssize_t)len :
		       convert_tls_error(stream);
}

static ssize_t tls_write(struct rg_stream *stream, struct rg_span bytes)
{
	size_t len;

	return SSL_write_ex(stream->tls, bytes.data, bytes.len, &len) ?
		       (ssize_t)len :
		       convert_tls_error(stream);
}

static bool tls_shutdown(struct rg_stream *stream)
{
	return SSL_shutdown(stream->tls) >= 0 ||
	       convert_tls_error(stream) != -EAGAIN;
}

static void tls_free(struct rg_stream *stream)
{
	SSL_free(stream->tls);
	rg_buf_free(&stream->pre_tls_input);
}

static const struct rg_stream_tls_ops ops = {
	.read = tls_read,
	.write = tls_write,
	.shutdown = tls_shutdown,
	.free = tls_free,
};

void rg_stream_start_tls(struct rg_stream *stream, SSL *tls)
{
	BIO *bio = bio_new(stream);

	stream->pre_tls_input = stream->in;
	stream->in = (struct rg_buf){ 0 };
	stream->tls = tls;
	stream->tls_ops = &ops;
	SSL_set_bio(tls, bio, bio);
	SSL_set_read_ahead(tls, 1);
	SSL_set_options(tls,
			SSL_OP_CLEANSE_PLAINTEXT | SSL_OP_NO_RENEGOTIATION);
	SSL_set_mode(tls, SSL_MODE_ENABLE_PARTIAL_WRITE |
				  SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
}
