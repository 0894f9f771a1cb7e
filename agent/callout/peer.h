/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The interface that hides the HTTP version from calls. A peer is a connection
 * to the app or to a tool, and carries exchanges. http1.c and http2.c each
 * implement struct protocol.
 */
#ifndef CALLOUT_PEER_H
#define CALLOUT_PEER_H

#include "common/egress.h"

#define GRPC_TYPE "application/grpc"

/* One HTTP request and its response. Valid until exchange_close(). */
struct exchange {
	struct peer *peer;
	struct call *call;
	LIST_ENTRY(exchange) link;
	bool is_grpc; /* a refusal must be sent as a gRPC status */
};

/*
 * A connection. Code that is working on one peer must never free another, whose
 * functions may be further up the stack. It calls peer_schedule() instead, and
 * the other peer's @serve callback decides whether to close.
 */
struct peer {
	struct rg_stream *stream;
	struct egress_request *request; /* NULL in the pool */
	bool is_tool; /* otherwise the remote end is the app */
	/* Processes all pending I/O, and may free the peer. */
	void (*serve)(struct peer *peer);

	const struct protocol *protocol; /* NULL until peer_start() */
	void *state; /* private to @protocol */
	LIST_HEAD(, exchange) exchanges;
	uint64_t total_exchange_count; /* including closed ones */
	bool is_closing; /* no new exchange may start */
	/* The last message is incomplete, which only a TCP reset can signal. */
	bool needs_reset;

	TAILQ_ENTRY(peer) run_queue_link;
	bool scheduled;
};

/* The operations of one HTTP version. */
struct protocol {
	const char *name; /* as in ALPN */
	/* Allocate and free peer->state. */
	void (*start)(struct peer *peer);
	void (*stop)(struct peer *peer);
	/* Processes input that no call to @read would consume. */
	void (*receive)(struct peer *peer);
	/*
	 * Serializes pending frames into the stream's output buffer. Returns
	 * true if more may be pending. May be NULL.
	 */
	bool (*transmit)(struct peer *peer);
	/*
	 * Discards the state of past exchanges. Returns false if some must
	 * remain, in which case the connection cannot be pooled.
	 */
	bool (*prepare_for_pool)(struct peer *peer);

	/*
	 * Returns the app's next HTTP request, or NULL. *@head is valid until
	 * the exchange is closed. If *@error is not 0, the exchange can only be
	 * refused.
	 */
	struct exchange *(*accept)(struct peer *peer,
				   const struct rg_head **head, int *error);
	/* Returns a new exchange with a tool, or NULL if none can start now. */
	struct exchange *(*open)(struct peer *peer);

	/*
	 * @read returns -EAGAIN only if the tool did not process the request,
	 * so a retry is safe. For both @read and @write, the head of an
	 * RG_MESSAGE_PART_END holds the trailers.
	 */
	int (*read)(struct exchange *exchange, struct rg_message_part *part);
	int (*write)(struct exchange *exchange,
		     const struct rg_message_part *part);
	/*
	 * Returns the bytes that @write buffered and the socket has not taken.
	 */
	size_t (*get_unsent_size)(const struct exchange *exchange);
	/* Returns 0, or the error that prevents further writes. */
	int (*get_write_error)(const struct exchange *exchange);
	/* Ends the exchange, aborting any message that is incomplete. */
	void (*close)(struct exchange *exchange);
};

extern const struct protocol http1, http2;
/* An empty head, for an RG_MESSAGE_PART_END. */
extern const struct rg_head no_trailers;

/**
 * peer_init() - create the event that serves scheduled peers
 */
void peer_init(void);

/**
 * peer_start() - start using an HTTP version on a connection
 * @peer: a peer with no protocol
 * @protocol: &http1 or &http2
 */
void peer_start(struct peer *peer, const struct protocol *protocol);

/**
 * peer_stop() - free a peer's protocol state and unschedule it
 * @peer: must have no open exchanges; its stream stays open
 */
void peer_stop(struct peer *peer);

/**
 * peer_schedule() - call a peer's serve callback later in this loop iteration
 * @peer: may already be scheduled
 *
 * Deferring the callback avoids re-entering the caller, and lets several writes
 * share one system call.
 */
void peer_schedule(struct peer *peer);

/**
 * peer_flush() - send a peer's buffered output
 * @peer: the peer
 *
 * This is the only function that sends a call's bytes to a tool. Before each
 * write to a tool it flushes the request's record channel, and if that fails
 * the bytes stay buffered until routes_resume(). Callers record data before
 * they buffer it, so a tool cannot receive anything whose record has not
 * reached front's socket.
 */
void peer_flush(struct peer *peer);

/**
 * peer_get_error() - describe why a connection ended
 * @peer: a peer whose stream has failed or reached EOF
 *
 * Return: with rg_get_error() set, -EKEYREJECTED for an untrusted certificate,
 * -EPROTO for another TLS error, the socket's error, or else -ECONNRESET.
 */
int peer_get_error(const struct peer *peer);

/**
 * exchange_begin() - add a new exchange to its peer's list
 * @exchange: allocated by the protocol, with its peer set
 *
 * Return: @exchange.
 */
struct exchange *exchange_begin(struct exchange *exchange);

/**
 * exchange_write() - buffer one part of a message and schedule the peer
 * @exchange: the exchange
 * @part: the head, body bytes or end; copied
 *
 * Return: 0, or a negative errno if @part is out of order, contradicts the
 * head's length or is rejected by nghttp2.
 */
int exchange_write(struct exchange *exchange,
		   const struct rg_message_part *part);

/**
 * exchange_has_capacity() - check whether more may be written
 * @exchange: the exchange
 *
 * Flushes the peer if necessary.
 *
 * Return: true if under RG_STREAM_HIGH_WATER bytes are unsent. After false, the
 * peer is served when that may have changed.
 */
bool exchange_has_capacity(struct exchange *exchange);

/**
 * exchange_is_flushed() - check whether the socket has taken all output
 * @exchange: the exchange
 *
 * Flushes the peer if necessary.
 *
 * Return: true if nothing is unsent. After false, the peer is served when that
 * may have changed.
 */
bool exchange_is_flushed(struct exchange *exchange);

/**
 * exchange_refuse() - write an error response that contains rg_get_error()
 * @exchange: an exchange with the app that has no response yet; stays open
 * @status: the HTTP status, which is translated for a gRPC client
 */
void exchange_refuse(struct exchange *exchange, unsigned int status);

/**
 * exchange_close() - end an exchange, aborting any incomplete message
 * @exchange: invalid on return
 */
void exchange_close(struct exchange *exchange);

/**
 * exchange_read() - read the next part of the incoming message
 * @exchange: the exchange
 * @part: RG_MESSAGE_PART_NONE if more input is needed; valid until the
 *   connection is next read
 *
 * Return: 0; -EAGAIN if the tool refused the request without processing it;
 * -EBADMSG, -EMSGSIZE or -EPROTO for invalid input; or an error from
 * peer_get_error().
 */
static inline int exchange_read(struct exchange *exchange,
				struct rg_message_part *part)
{
	return exchange->peer->protocol->read(exchange, part);
}

/**
 * exchange_get_write_error() - check whether the remote end still reads
 * @exchange: the exchange
 *
 * Return: 0 if it does, or a negative errno with rg_get_error() set.
 */
static inline int exchange_get_write_error(const struct exchange *exchange)
{
	return exchange->peer->protocol->get_write_error(exchange);
}

#endif
