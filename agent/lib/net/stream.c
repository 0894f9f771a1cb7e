// SPDX-License-Identifier: Apache-2.0
/* A buffered non-blocking socket, with or without TLS, on libevent. */
#include <sys/socket.h>
#include <unistd.h>

#include "stream_private.h"

/* The read size doubles after each full read, so idle streams stay small. */
#define READ_SIZE_MIN ((size_t)4 * 1024)
#define READ_SIZE_MAX ((size_t)64 * 1024)
/* After this many reads, a stream yields to the others. */
#define READS_PER_EVENT 16

/* Handles socket events and @wake_timer, whose expiry also ends a pause. */
static void on_event(evutil_socket_t fd, short events, void *arg)
{
	struct rg_stream *stream = arg;

	if (stream->paused) {
		stream->paused = false;
		rg_stream_recheck(stream);
		if (event_add(stream->event, NULL))
			rg_die("cannot add socket %d to the event loop",
			       stream->fd);
	}
	/* libevent reports an error or a full hang-up as EV_READ | EV_WRITE. */
	if (events & EV_CLOSED)
		stream->hangup = true;
	if (events & (EV_READ | EV_CLOSED))
		rg_stream_recheck(stream);
	if (events & EV_WRITE)
		stream->writable = true;
	stream->read_count = 0;
	stream->wake(stream->user_data);
}

void rg_stream_open(struct rg_stream *stream, struct event_base *base, int fd,
		    void (*wake)(void *user_data), void *user_data)
{
	*stream = (struct rg_stream){
		.fd = fd,
		.wake = wake,
		.user_data = user_data,
		.readable = true,
		.writable = true,
		.read_size = READ_SIZE_MIN,
		.event = event_new(base, fd,
				   EV_READ | EV_WRITE | EV_CLOSED | EV_ET |
					   EV_PERSIST,
				   on_event, stream),
		.wake_timer = evtimer_new(base, on_event, stream),
	};
	if (!stream->event || !stream->wake_timer ||
	    event_add(stream->event, NULL))
		rg_die("cannot add socket %d to the event loop", fd);
}

void stream_set_error(struct rg_stream *stream, int error)
{
	if (!stream->error)
		stream->error = error;
	stream->hangup = true;
}

void rg_stream_connect(struct rg_stream *stream, const struct rg_endpoint *peer)
{
	union rg_sockaddr address;
	const socklen_t len = rg_endpoint_to_sockaddr(peer, &address);

	/*
	 * After EINPROGRESS, reads and writes return EAGAIN until the handshake
	 * ends. If it fails, they return its error.
	 */
	if (connect(stream->fd, &address.any, len) && errno != EINPROGRESS) {
		stream_set_error(stream, -errno);
		stream->eof = true;
		rg_stream_wake(stream);
	}
}

void rg_stream_wake(struct rg_stream *stream)
{
	/* A timer, so that the loop polls the other sockets first. */
	static const struct timeval now;

	evtimer_add(stream->wake_timer, &now);
}

void rg_stream_pause(struct rg_stream *stream, unsigned int milliseconds)
{
	if (stream->paused)
		return;
	stream->paused = true;
	event_del(stream->event);
	rg_timer_set(stream->wake_timer, milliseconds);
}

ssize_t stream_socket_read(struct rg_stream *stream, void *buffer, size_t size)
{
	ssize_t len;

	if (!stream->readable)
		return -EAGAIN;
	len = recv(stream->fd, buffer, size, 0);
	if (len < 0)
		len = -errno;
	/*
	 * A short read drained the socket's data, but a TCP reset may be
	 * pending, for which no further event would arrive. @readable therefore
	 * stays set, so that one more recv() reports the reset.
	 */
	stream->drained = len > 0 && (size_t)len < size && !stream->hangup;
	if (len == -EAGAIN)
		stream->readable = false;
	return len;
}

ssize_t stream_socket_write(struct rg_stream *stream, struct rg_span bytes)
{
	ssize_t len;

	if (!stream->writable)
		return -EAGAIN;
	len = send(stream->fd, bytes.data, bytes.len, MSG_NOSIGNAL);
	if (len < 0)
		len = -errno;
	if (len == -EAGAIN)
		stream->writable = false;
	/*
	 * A successful send() shows that no reset is pending, so the recv()
	 * after a short read in stream_socket_read() is unnecessary.
	 */
	else if (len > 0 && stream->drained)
		stream->readable = false;
	return len;
}

static ssize_t read_once(struct rg_stream *stream, void *buffer, size_t size)
{
	return stream->tls ? stream->tls_ops->read(stream, buffer, size) :
			     stream_socket_read(stream, buffer, size);
}

static ssize_t write_once(struct rg_stream *stream, struct rg_span bytes)
{
	return stream->tls ? stream->tls_ops->write(stream, bytes) :
			     stream_socket_write(stream, bytes);
}

bool rg_stream_fill(struct rg_stream *stream)
{
	ssize_t len;

	if (stream->eof || (!stream->readable && !stream->tls))
		return false;
	if (stream->read_count >= READS_PER_EVENT) {
		rg_stream_wake(stream);
		return false;
	}
	len = read_once(stream, rg_buf_reserve(&stream->in, stream->read_size),
			stream->read_size);
	if (len == -EAGAIN)
		return false;
	stream->read_count++;
	if (len <= 0) {
		stream_set_error(stream, (int)len);
		stream->eof = true;
		return true;
	}
	stream->in.len += len;
	if ((size_t)len == stream->read_size &&
	    stream->read_size < READ_SIZE_MAX)
		stream->read_size *= 2;
	return true;
}

/* Returns the number of bytes sent. */
static size_t write_until_blocked(struct rg_stream *stream,
				  struct rg_span bytes)
{
	size_t sent = 0;

	while (sent < bytes.len && !stream->error) {
		const ssize_t len = write_once(
			stream, RG_SPAN(bytes.data + sent, bytes.len - sent));

		if (len == -EAGAIN)
			break;
		if (len > 0) {
			sent += len;
			continue;
		}
		/* Read any response that the peer sent before it closed. */
		stream_set_error(stream, len ? (int)len : -EPIPE);
		rg_stream_recheck(stream);
		rg_stream_wake(stream);
	}
	return sent;
}

bool rg_stream_flush(struct rg_stream *stream)
{
	if (stream->out.len)
		rg_buf_consume(&stream->out,
			       write_until_blocked(
				       stream, rg_buf_to_span(&stream->out)));
	return !stream->out.len;
}

bool rg_stream_shutdown(struct rg_stream *stream)
{
	if (stream->write_shutdown)
		return true;
	if (!rg_stream_flush(stream))
		return false;
	if (stream->tls && !stream->tls_ops->shutdown(stream))
		return false;
	shutdown(stream->fd, SHUT_WR);
	stream->write_shutdown = true;
	return true;
}

void rg_stream_discard(struct rg_stream *stream)
{
	do
		rg_buf_consume(&stream->in, stream->in.len);
	while (rg_stream_fill(stream));
}

void rg_stream_set_abortive_close(const struct rg_stream *stream)
{
	static const struct linger no_linger = { .l_onoff = 1 };

	if (rg_stream_is_open(stream))
		setsockopt(stream->fd, SOL_SOCKET, SO_LINGER, &no_linger,
			   sizeof(no_linger));
}

void rg_stream_close(struct rg_stream *stream)
{
	if (!rg_stream_is_open(stream))
		return;
	if (stream->tls)
		stream->tls_ops->free(stream);
	event_free(stream->event);
	event_free(stream->wake_timer);
	close(stream->fd);
	rg_buf_free(&stream->in);
	rg_buf_free(&stream->out);
	*stream = (struct rg_stream){ 0 };
}
