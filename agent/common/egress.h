/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A request as callout and dispatch hold it: a listener inside its sandbox, the
 * app's connections to that listener, and a record channel to front.
 *
 * This is the sending half of "no record, no packet"; front/records.h has the
 * receiving half. For everything that it sends out for a request, a process
 * must
 *
 *   1. queue the event that describes it, with egress_record_event();
 *   2. call egress_flush_records(), and wait until that returns true;
 *   3. only then request a grant, or write the described bytes to the network.
 *
 * After step 2 the event is in front's receive queue, where it survives a crash
 * of the sender. If the user reads slowly, the channel fills and step 2 fails
 * until it drains. If front has closed the channel, step 2 fails forever. In
 * both cases nothing is sent. The kernel enforces the order for connections,
 * because it records each grant before it issues it. For the bytes within a
 * connection, the guarantee rests on the callers of this interface.
 *
 * A request is created by RG_MSG_OPEN_REQUEST, while its sandbox is still warm.
 * The listener accepts nothing until front's start frame arrives, because until
 * then there is no REL to record in. RG_MSG_CLOSE_REQUEST means that the
 * sandbox is gone. What the app wrote last is then still recorded, but no
 * connection is opened for it, and every client is closed. When the last hold
 * is removed, RG_MSG_RECORDS_END follows the events with their count, by which
 * front tells a complete channel from a truncated one. The request is freed
 * once that is written. So only code with a client or a hold may keep a pointer
 * to it.
 *
 * The frames on a record channel are
 *
 *   from front: one start frame, with the time, the attested flag, the log's
 *               size and root, and the bypass (null for callout);
 *   to front:   encoded events, RG_MSG_BYPASS_ROUTE after a bypass's event,
 *               and last RG_MSG_RECORDS_END.
 */
#ifndef AGENT_COMMON_EGRESS_H
#define AGENT_COMMON_EGRESS_H

#include <sys/queue.h>

#include "lib/net/stream.h"
#include "lib/protocol/rel.h"

#include "process.h"

/* For each request. A further connection gets a 503. */
#define EGRESS_MAX_CLIENTS 256
/* The delay before retrying a grant that the kernel had no space to record. */
#define GRANT_RETRY_MS 20

/* A connection from the app: the first member of the process's own client. */
struct egress_client {
	struct egress_request *request;
	LIST_ENTRY(egress_client) entry;
	struct rg_stream stream;
};

/**
 * struct egress_ops - the callbacks of callout or dispatch
 * @client_size: size of the zeroed struct to allocate for each client
 * @init_request: optional; creates &egress_request.state
 * @advance_client: does the work that is possible without blocking. Called for
 *	each event on the client's socket, and when a full channel has drained.
 * @resume_request: optional; called when a full channel has drained, for work
 *	that belongs to no client
 * @release_client: stops the client's calls, records their outcomes, and frees
 *	what the process attached to the client
 * @release_request: optional; frees &egress_request.state. Called after the
 *	last client and hold are gone, and before RG_MSG_RECORDS_END.
 */
struct egress_ops {
	size_t client_size;
	void (*init_request)(struct egress_request *request);
	void (*advance_client)(struct egress_client *client);
	void (*resume_request)(struct egress_request *request);
	void (*release_client)(struct egress_client *client);
	void (*release_request)(struct egress_request *request);
};

/* egress_memory.c's part of a request. */
struct egress_memory {
	LIST_ENTRY(egress_request) entry;
	int weight; /* connections from the app, plus open calls */
	uint64_t buffer_bytes; /* known to belong to this request */
	uint64_t estimate; /* its bytes of the rest, at the last sample */
	uint64_t charge; /* bytes, as last sent to the monitor */
};

struct egress_request {
	uint64_t id; /* the kernel's request ID */
	const struct rg_app *app; /* NULL for "relgatectl run" */
	bool closing; /* the sandbox is gone: record, but connect nowhere */
	bool stalled; /* a flush failed, and the channel has not drained yet */
	void *state; /* belongs to callout or dispatch */

	/* From the start frame. */
	uint64_t time; /* the device's, in POSIX seconds, rounded down */
	bool attested; /* false for "relgatectl run" */
	struct rg_revision revision; /* of the log, in the request's bundle */
	struct rg_bypass bypass; /* for dispatch, until one call uses it */

	/* Private to egress.c and egress_memory.c. */
	LIST_ENTRY(egress_request) entry;
	LIST_HEAD(, egress_client) clients;
	unsigned int client_count;
	int listen_fd; /* until the start frame; then @listener has it */
	struct rg_listener *listener;
	unsigned int hold_count;
	struct rg_stream channel;
	struct event *flush_event;
	bool has_started;
	bool has_ended; /* RG_MSG_RECORDS_END is queued */
	uint64_t event_count;
	struct egress_memory memory;
};

/**
 * egress_init() - register the process's callbacks
 * @process_ops: the callbacks, which must stay valid
 *
 * Call as root.
 */
void egress_init(const struct egress_ops *process_ops);

/**
 * egress_handle_message() - handle RG_MSG_OPEN_REQUEST or RG_MSG_CLOSE_REQUEST
 * @message: a message from the monitor
 *
 * Return: 0, or -EPROTO for any other or a malformed message.
 */
int egress_handle_message(struct rg_ipc_message *message);

/**
 * egress_append_event_frame() - encode an event as a frame
 * @out: the buffer to append to
 * @event: the event
 */
void egress_append_event_frame(struct rg_buf *out,
			       const struct rg_rel_event *event);

/**
 * egress_record_event() - queue an event for the request's REL
 * @request: the request
 * @event: the event, which is copied
 *
 * The event loop flushes the queue, even without egress_flush_records().
 */
void egress_record_event(struct egress_request *request,
			 const struct rg_rel_event *event);

/**
 * egress_send_route() - have front tell the gateway which worker a bypass uses
 * @request: a request whose attestation event for that worker is already queued
 * @worker: the worker's endpoint
 * @bypass: the call's bypass, of which only the nonce is read
 */
void egress_send_route(struct egress_request *request,
		       const struct rg_endpoint *worker,
		       const struct rg_bypass *bypass);

/**
 * egress_flush_records() - write the queued events to front
 * @request: the request
 *
 * Return: true if front has every event, so that what they describe may be
 * sent. After false, resume_request() and advance_client() are called when the
 * channel has drained.
 */
bool egress_flush_records(struct egress_request *request);

/**
 * egress_has_capacity() - check for back-pressure from the record channel
 * @request: the request
 *
 * Return: true if the caller may queue more events, which is always so for a
 * closing request. False leads to the callbacks of egress_flush_records().
 */
bool egress_has_capacity(struct egress_request *request);

/**
 * egress_add_hold() - delay RG_MSG_RECORDS_END, for work that outlives its
 *   client
 * @request: the request, which stays allocated until egress_remove_hold()
 */
void egress_add_hold(struct egress_request *request);

/**
 * egress_remove_hold() - undo one egress_add_hold()
 * @request: the request, which the event loop may free afterwards
 */
void egress_remove_hold(struct egress_request *request);

/**
 * egress_client_advance() - call advance_client(), as a stream's callback
 * @client: a struct egress_client
 */
void egress_client_advance(void *client);

/**
 * egress_advance_clients() - call advance_client() for every request's clients
 */
void egress_advance_clients(void);

/**
 * egress_client_close() - call release_client(), then close and free a client
 * @client: the client
 */
void egress_client_close(struct egress_client *client);

/**
 * egress_memory_init() - open the memory statistics of the process's cgroup
 *
 * Call as root. Exits the process on failure.
 */
void egress_memory_init(void);

/**
 * egress_memory_add_weight() - change a request's share of the process's memory
 * @request: the request, whose weight must be 0 before it is freed
 * @change: connections and calls opened, or if negative, closed
 */
void egress_memory_add_weight(struct egress_request *request, int change);

/**
 * egress_memory_add_buffers() - charge memory to the request that owns it
 * @request: the request, which must own none when it is freed
 * @change: bytes allocated, or if negative, freed
 */
void egress_memory_add_buffers(struct egress_request *request, int64_t change);

#endif
