/* SPDX-License-Identifier: Apache-2.0 */
/* A buffered non-blocking socket, with or without TLS, on libevent. */
#ifndef RELGATE_NET_STREAM_H
#define RELGATE_NET_STREAM_H

#include <event2/event.h>
#include <openssl/types.h>

#include "socket.h"

/* A producer stops when &rg_stream.out holds this many bytes. */
#define RG_STREAM_HIGH_WATER (64 * 1024)

/*
 * Socket events are edge-triggered and only call @wake, always from the event
 * loop and never from the functions below. The callback must then make all
 * possible progress: flush @out, consume @in, and call rg_stream_fill() until
 * it returns false. To apply back-pressure, it stops filling. A zeroed
 * structure is a closed stream.
 */
struct rg_stream {
	struct rg_buf in;
	struct rg_buf out;
	bool eof; /* @in will not grow; also set after an error */
	bool hangup; /* the peer shut down; unread input may remain */
	int error; /* negative errno; for -EPROTO, see @tls_error */
	unsigned long tls_error; /* OpenSSL's error code */
	void (*wake)(void *user_data);
	void *user_data;

	/* The remaining fields are the stream's internal state. */
	int fd;
	SSL *tls;
	const struct rg_stream_tls_ops *tls_ops;
	struct event *event;
	struct event *wake_timer;
	struct rg_buf pre_tls_input; /* received before TLS started */
	size_t read_size; /* of the next read */
	bool readable; /* false if recv() is expected to return EAGAIN */
	bool drained; /* short read, and no socket event since */
	bool writable; /* false after send() returned EAGAIN */
	bool write_shutdown;
	bool paused;
	unsigned int read_count; /* reads since the last event */
};

/**
 * rg_stream_open() - attach a stream to a socket
 * @stream: must not move until rg_stream_close()
 * @base: the event loop
 * @fd: a non-blocking socket, which the stream now owns
 * @wake: called when the stream may be able to make progress
 * @user_data: passed to @wake
 */
void rg_stream_open(struct rg_stream *stream, struct event_base *base, int fd,
		    void (*wake)(void *user_data), void *user_data);

/**
 * rg_stream_connect() - start a non-blocking connect()
 * @stream: an open stream
 * @peer: the destination
 *
 * Output is buffered until the connection is established. A failure is reported
 * in @stream->error.
 */
void rg_stream_connect(struct rg_stream *stream,
		       const struct rg_endpoint *peer);

/**
 * rg_stream_start_tls() - encrypt all further traffic
 * @stream: an open stream with no unsent output
 * @tls: already in its connect or accept state; the stream now owns it
 *
 * Unconsumed input goes to the handshake, which rg_stream_fill() and
 * rg_stream_flush() then drive.
 */
void rg_stream_start_tls(struct rg_stream *stream, SSL *tls);

/**
 * rg_stream_fill() - read from the socket once
 * @stream: an open stream
 *
 * Return: true if @stream->in grew or @stream->eof became true.
 */
bool rg_stream_fill(struct rg_stream *stream);

/**
 * rg_stream_flush() - write as much buffered output as the socket accepts
 * @stream: an open stream
 *
 * Return: true if @stream->out is now empty. After an error, the output stays
 * in the buffer.
 */
bool rg_stream_flush(struct rg_stream *stream);

/**
 * rg_stream_shutdown() - flush the output and shut down the write direction
 * @stream: an open stream
 *
 * Return: true when done; false if it must be called again after the next
 * wake-up.
 */
bool rg_stream_shutdown(struct rg_stream *stream);

/**
 * rg_stream_wake() - schedule a call of @stream->wake from the event loop
 * @stream: an open stream
 */
void rg_stream_wake(struct rg_stream *stream);

/**
 * rg_stream_pause() - ignore socket events for a time
 * @stream: an open stream; nothing changes if it is already paused
 * @milliseconds: the duration; rg_stream_wake() ends the pause early
 */
void rg_stream_pause(struct rg_stream *stream, unsigned int milliseconds);

/**
 * rg_stream_discard() - read and drop all available input
 * @stream: an open stream
 *
 * Closing a socket that has unread input would reset the connection.
 */
void rg_stream_discard(struct rg_stream *stream);

/**
 * rg_stream_set_abortive_close() - make rg_stream_close() send a TCP reset
 * @stream: the stream; ignored if closed
 *
 * Unlike a FIN, a reset cannot be mistaken for the end of a message.
 */
void rg_stream_set_abortive_close(const struct rg_stream *stream);

/**
 * rg_stream_close() - close the socket, and wipe and free the buffers
 * @stream: left zeroed; ignored if already closed
 */
void rg_stream_close(struct rg_stream *stream);

/**
 * rg_stream_is_open() - check whether a stream has a socket
 * @stream: an open or zeroed stream
 *
 * Return: true between rg_stream_open() and rg_stream_close().
 */
static inline bool rg_stream_is_open(const struct rg_stream *stream)
{
	return stream->event != NULL;
}

/**
 * rg_stream_was_truncated() - check whether an error ended the input
 * @stream: an open stream
 *
 * Without TLS, -EPIPE does not count: TCP fails a write with EPIPE only if the
 * peer's FIN arrived before its reset.
 *
 * Return: true if the input ended without the peer's orderly shutdown.
 */
static inline bool rg_stream_was_truncated(const struct rg_stream *stream)
{
	return stream->eof && stream->error &&
	       (stream->tls || stream->error != -EPIPE);
}

/**
 * rg_stream_recheck() - make the next rg_stream_fill() read without an event
 * @stream: an open stream
 */
static inline void rg_stream_recheck(struct rg_stream *stream)
{
	stream->readable = true;
	stream->drained = false;
	stream->read_count = 0;
}

/**
 * rg_stream_has_capacity() - check whether to produce more output
 * @stream: an open stream, which is flushed if its buffer is full
 *
 * Return: true if fewer than RG_STREAM_HIGH_WATER bytes are unsent.
 */
static inline bool rg_stream_has_capacity(struct rg_stream *stream)
{
	if (stream->out.len >= RG_STREAM_HIGH_WATER)
		rg_stream_flush(stream);
	return stream->out.len < RG_STREAM_HIGH_WATER;
}

/**
 * rg_timer_set() - start or restart a libevent timer
 * @timer: the timer
 * @milliseconds: the delay
 */
static inline void rg_timer_set(struct event *timer, unsigned int milliseconds)
{
	evtimer_add(timer, (&(struct timeval){ milliseconds / 1000,
					       milliseconds % 1000 * 1000L }));
}

#endif
