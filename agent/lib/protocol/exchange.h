/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The client's side of one request on the encrypted channel, as a state machine
 * without I/O. The device and dispatch both drive it, each with its own HTTP
 * transport:
 *
 *   request parts -> rg_exchange_write()    rg_exchange_get_output() -> node
 *   events        <- rg_exchange_read()     rg_exchange_feed()       <- node
 *
 * The two directions are independent, so a response may stream during an
 * upload. The exchange has no timers and never retries.
 */
#ifndef RELGATE_PROTOCOL_EXCHANGE_H
#define RELGATE_PROTOCOL_EXCHANGE_H

#include "channel.h"

/* The largest REL entry that counts as naming a follower. */
#define RG_MEMBER_ENTRY_MAX (RG_BUNDLE_MAX + 64)

struct rg_exchange_options {
	/*
	 * Validated nodes. Each call that reads or verifies input uses them, so
	 * they must stay valid until the last such call.
	 */
	const struct rg_node *const *candidates;
	size_t candidate_count;
	struct rg_channel_options channel;
	const struct rg_head *head; /* of the request */
	/*
	 * Set by a device, which itself encrypts and decrypts what
	 * @channel.bypass covers. A proxy only passes those keys to a worker.
	 */
	bool is_bypass_endpoint;
	/*
	 * Send only the hello until a node has accepted and, if it leads an
	 * ensemble, has named every follower. A node that refuses then has no
	 * ciphertext to decrypt, and a truncated response cannot omit a
	 * recipient from the report. @head must stay valid until
	 * RG_EXCHANGE_WRITABLE.
	 */
	bool defer_request;
};

enum rg_exchange_event_kind {
	RG_EXCHANGE_NEED_INPUT,
	/* A candidate declined. The bytes are its verified NACK frame. */
	RG_EXCHANGE_NACK,
	/* A candidate accepted. The bytes are its wrap. No NACK follows. */
	RG_EXCHANGE_ACCEPTED,
	/* With defer_request: a REL entry that names an awaited follower. */
	RG_EXCHANGE_MEMBER_ENTRY,
	/* With defer_request: the head is now in the output. */
	RG_EXCHANGE_WRITABLE,
	/* Any other REL entry. Only the final entry's signature covers it. */
	RG_EXCHANGE_ENTRY,
	/* The part is the response's head, bytes of its body, or its end. */
	RG_EXCHANGE_RESPONSE,
	/* Replaces the rest of the response. The bytes are the reason. */
	RG_EXCHANGE_ABORTED,
};

struct rg_exchange_event {
	enum rg_exchange_event_kind kind;
	/* Its bytes are valid until the next read or feed. */
	struct rg_message_part part;
};

/* Each flag goes from false to true at most once. */
struct rg_exchange_state {
	bool is_request_started; /* the head has been added to the output */
	bool is_request_ended; /* by an end or an abort */
	bool is_request_aborted;
	bool is_accepted;
	bool is_response_ended; /* by an end or an abort */
};

struct rg_exchange;

/**
 * rg_exchange_new() - start an exchange
 * @options: not retained, except for the nodes and a deferred head
 *
 * The output then holds the hello, and the head unless that is deferred.
 *
 * Return: the exchange, for rg_exchange_free().
 */
struct rg_exchange *rg_exchange_new(const struct rg_exchange_options *options);

/**
 * rg_exchange_free() - wipe and free an exchange, in any state
 * @exchange: the exchange, or NULL
 */
void rg_exchange_free(struct rg_exchange *exchange);

/**
 * rg_exchange_get_state() - get the progress of both directions
 * @exchange: the exchange
 *
 * Return: a structure that @exchange owns and keeps up to date.
 */
const struct rg_exchange_state *
rg_exchange_get_state(const struct rg_exchange *exchange);

/**
 * rg_exchange_is_writable() - test whether rg_exchange_write() may be called
 * @exchange: the exchange
 *
 * Return: true if the request has started and has not ended.
 */
bool rg_exchange_is_writable(const struct rg_exchange *exchange);

/**
 * rg_exchange_write() - encrypt the next part of the request into the output
 * @exchange: a writable exchange
 * @part: of kind RG_MESSAGE_PART_BODY, _END or _ABORT
 *
 * The output has no size limit, so the caller applies backpressure.
 */
void rg_exchange_write(struct rg_exchange *exchange,
		       const struct rg_message_part *part);

/**
 * rg_exchange_get_output() - get the bytes that are waiting to be sent
 * @exchange: the exchange
 *
 * Return: a span that is valid until the next write or read.
 */
struct rg_span rg_exchange_get_output(const struct rg_exchange *exchange);

/**
 * rg_exchange_consume_output() - discard output that the transport has copied
 * @exchange: the exchange
 * @len: at most the length from rg_exchange_get_output()
 */
void rg_exchange_consume_output(struct rg_exchange *exchange, size_t len);

/**
 * rg_exchange_feed() - add received bytes, which may end inside a frame
 * @exchange: the exchange
 * @bytes: from the body of an HTTP response with status 200; copied
 */
void rg_exchange_feed(struct rg_exchange *exchange, struct rg_span bytes);

/**
 * rg_exchange_read() - get the next event
 * @exchange: the exchange
 * @event: receives the event; RG_EXCHANGE_NEED_INPUT if none is left, or after
 *	an error
 *
 * Every event that precedes an invalid frame is returned before the error.
 *
 * Return: 0 or an error of rg_channel_read(), which later calls repeat.
 */
int rg_exchange_read(struct rg_exchange *exchange,
		     struct rg_exchange_event *event);

/**
 * rg_exchange_verify_nack() - verify a NACK from outside the frame stream
 * @exchange: an exchange that has been fed nothing
 * @frame: a NACK frame's payload, such as one from a gateway's refusal
 *
 * Return: 0 for a candidate's first valid NACK, even if no candidate is left;
 * otherwise an error of rg_channel_read().
 */
int rg_exchange_verify_nack(struct rg_exchange *exchange, struct rg_span frame);

/**
 * rg_exchange_is_finalized() - test whether the response is complete
 * @exchange: the exchange
 *
 * Return: true if the response and a valid REL have both ended, and no read has
 * failed. The response may have ended with an abort.
 */
bool rg_exchange_is_finalized(const struct rg_exchange *exchange);

/**
 * rg_exchange_check_end() - check that the input ended at the right byte
 * @exchange: an exchange whose events have all been read
 *
 * Return: 0, -EBADMSG if @exchange is not finalized, or -EPROTO if part of a
 * further frame was fed.
 */
int rg_exchange_check_end(const struct rg_exchange *exchange);

#endif
