/* SPDX-License-Identifier: Apache-2.0 */
/* The interface between stream.c and stream_tls.c. */
#ifndef RELGATE_NET_STREAM_PRIVATE_H
#define RELGATE_NET_STREAM_PRIVATE_H

#include "stream.h"

/*
 * Indirect calls, so that only programs that use TLS link libssl. @read and
 * @write return a byte count, 0 at the end of input, or a negative errno.
 */
struct rg_stream_tls_ops {
	ssize_t (*read)(struct rg_stream *stream, void *buffer, size_t size);
	ssize_t (*write)(struct rg_stream *stream, struct rg_span bytes);
	/* False if it must be called again. */
	bool (*shutdown)(struct rg_stream *stream);
	void (*free)(struct rg_stream *stream);
};

/**
 * stream_socket_read() - receive from the socket, below any TLS layer
 * @stream: an open stream
 * @buffer: output
 * @size: size of @buffer
 *
 * Return: the byte count, 0 at the end of input, or a negative errno such as
 * -EAGAIN.
 */
ssize_t stream_socket_read(struct rg_stream *stream, void *buffer, size_t size);

/**
 * stream_socket_write() - send on the socket, below any TLS layer
 * @stream: an open stream
 * @bytes: the data
 *
 * Return: the byte count, or a negative errno such as -EAGAIN.
 */
ssize_t stream_socket_write(struct rg_stream *stream, struct rg_span bytes);

/**
 * stream_set_error() - mark the connection as ended
 * @stream: an open stream; its first error is retained
 * @error: a negative errno, or 0 for an orderly end of input
 */
void stream_set_error(struct rg_stream *stream, int error);

#endif
