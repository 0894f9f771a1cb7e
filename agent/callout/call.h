/* SPDX-License-Identifier: Apache-2.0 */
/* The state of a call, shared by admit.c, call.c and record.c. */
#ifndef CALLOUT_CALL_H
#define CALLOUT_CALL_H

#include "callout.h"
#include "filter.h"

/* The reason for refusing a call beyond the limit. Takes MAX_CALLS. */
#define CALL_LIMIT_FORMAT \
	"the request has tried %d calls, which is the limit; all further calls are refused"

/* One HTTP request from the app to a tool, and its response. */
struct call {
	struct egress_request *request;
	struct exchange *app;
	struct exchange *upstream; /* NULL while waiting for a connection */
	struct origin origin;
	struct secret *secret; /* NULL without a credential */
	struct filter *filter; /* NULL without a secret that can be masked */
	size_t charged_bytes; /* filter memory charged to @request */
	struct waiter waiter;
	uint64_t id; /* 0 until record_head(); each retry gets a new one */
	unsigned int status; /* 0 until the response head is forwarded */
	bool request_ended; /* the end was read from @app */
	bool request_forwarded; /* the end was written to @upstream */
	bool response_ended;
	bool made_progress; /* see call_test_and_clear_progress() */
	unsigned int retry_count;
	bool is_replayable; /* @replay_body has all of the body read so far */
	struct rg_buf replay_body;

	struct rg_buf url; /* @head's host and target point into it */
	struct rg_head head; /* as sent, but without the credential */
	struct rg_header headers[]; /* of @head; the first is "host" */
};

/**
 * is_websocket() - check whether a call is a WebSocket handshake
 * @call: an admitted call
 *
 * Return: true if the app requested the upgrade.
 */
static inline bool is_websocket(const struct call *call)
{
	return call->head.length == RG_LENGTH_WEBSOCKET;
}

/**
 * call_admit() - check a call against the policy and the request's limits
 * @call: its origin, secret, filter, URL and head are filled in; the caller
 *   frees them even on failure
 * @head: the head that the app sent, into which @call's headers point
 * @tunnel: the origin in the client's CONNECT, or NULL outside a tunnel
 *
 * Return: 0; -EDQUOT at a limit; -EACCES if no tool matches; -EPERM for
 * conflicting host names, a forbidden method or an ambiguous URL; -ENOKEY if
 * the secret has not been pushed; -EMSGSIZE for an oversized head; or -EINVAL
 * for an invalid method or URL.
 */
int call_admit(struct call *call, const struct rg_head *head,
	       const struct rg_url *tunnel);

/**
 * record_head() - assign a call its ID and queue RG_EVENT_CALL
 * @call: if it has an upstream, RG_EVENT_PEER is queued too
 */
void record_head(struct call *call);

/**
 * record_part() - queue the event for one part of a call's request body
 * @call: a call that has an ID
 * @part: body bytes, or the end with its trailers
 *
 * For a tool with a dataset, only the size of the bytes is recorded.
 */
void record_part(const struct call *call, const struct rg_message_part *part);

/**
 * record_outcome() - queue RG_EVENT_OUTCOME
 * @call: a call that has an ID, and whose upstream is not yet closed
 * @error: if not 0, rg_get_error() is recorded as the call's error
 */
void record_outcome(const struct call *call, int error);

#endif
