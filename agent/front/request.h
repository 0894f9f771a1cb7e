/* SPDX-License-Identifier: Apache-2.0 */
/*
 * One request: its encrypted channel, its sandbox, its REL and its signature.
 *
 * A request is created when its hello arrives, and its connection owns it. It
 * never outlives the connection, because the REL can reach the user only there:
 * freeing a request destroys its sandbox, so no app keeps running unrecorded.
 *
 * The response and the REL end separately. When the response ends, for any
 * reason, front has the sandbox destroyed. The request stays in
 * REQUEST_SERVING until records_advance() has collected the sandbox's last
 * event. Only then does keys sign the summary, which becomes the final entry.
 * An aborted request therefore also ends with a complete, signed REL.
 */
#ifndef AGENT_FRONT_REQUEST_H
#define AGENT_FRONT_REQUEST_H

#include "lib/protocol/channel.h"
#include "lib/protocol/rel.h"

#include "admission.h"
#include "keyring.h"
#include "keys_client.h"
#include "refusal.h"

/* A sealed frame's type, its content type, up to 1 KiB of padding, its tag. */
#define MAX_FRAME_OVERHEAD 2048

struct bypass_call;
struct connection;
struct request;
struct sandbox;

/* The state only increases, and may skip values. */
enum request_state {
	REQUEST_ADMITTING, /* waits for the node to have capacity */
	REQUEST_UNWRAPPING, /* waits for keys to open or decline the wrap */
	REQUEST_JOINING, /* waits for the gateway's bypass stream */
	REQUEST_QUEUED, /* waits for a sandbox */
	REQUEST_SERVING, /* sends the response and the REL */
	REQUEST_SIGNING, /* waits for keys to sign the summary */
	REQUEST_FINISHED, /* signed, declined or refused */
};

/**
 * struct request_ops - a service: what consumes a request and responds to it
 * @data_size: size of the zeroed &request.service_data to allocate
 * @max_frame_size: the largest frame that the peer may send, in bytes
 * @start_service: called once, with the service name from the wrap. Leads to
 *	request_begin_serving() or request_abort(), at once or later.
 * @advance_service: does the work that is possible without blocking. Called in
 *	REQUEST_SERVING until request_end_response() or request_abort().
 * @handle_timeout: called if the timeout of request_begin_serving() expires
 *	before the response ends. If NULL, the connection is closed.
 * @stop_service: releases what the service holds. Called once, when the
 *	response ends or the request is freed, possibly from inside the other
 *	operations.
 *	&request.service_data itself stays allocated until request_free().
 */
struct request_ops {
	size_t data_size;
	size_t max_frame_size;
	void (*start_service)(struct request *request, const char *name);
	void (*advance_service)(struct request *request);
	void (*handle_timeout)(struct request *request);
	void (*stop_service)(struct request *request);
};

/* The services, in app.c, admin_command.c and member_link.c. */
extern const struct request_ops app_ops;
extern const struct request_ops admin_command_ops;
extern const struct request_ops member_link_ops;

struct request {
	struct connection *connection;
	enum request_state state;
	struct admission_slot admission;
	struct keys_call keys_call;

	/* From the wrap. A local request has only @time. */
	struct request_key key;
	uint8_t wrap_digest[RG_DIGEST_SIZE]; /* identifies the request */
	uint64_t time; /* the sender's, in POSIX seconds, rounded down */
	struct rg_channel *channel; /* from the unwrap until the REL ends */
	struct rg_bypass bypass;
	struct bypass_call *bypass_call; /* on a worker, if there is a bypass */

	/* NULL until the request is routed, and for a local request. */
	const struct request_ops *ops;
	void *service_data;
	bool response_ended;

	const struct rg_app *app; /* NULL unless an app serves the request */
	TAILQ_ENTRY(request) pool_entry; /* in REQUEST_QUEUED */
	struct sandbox *sandbox; /* in REQUEST_SERVING, if there is one */
	struct rg_chain chain; /* the REL's hash chain */
};

/**
 * request_new() - create a connection's request
 * @connection: an active connection, which owns the result
 *
 * Return: the request.
 */
struct request *request_new(struct connection *connection);

/**
 * request_accept() - create a request from its hello, and submit it
 * @connection: an active connection, which owns the request
 * @hello_frame: the connection's first frame
 *
 * Return: 0, also if the request was refused; or the error of
 * rg_hello_decode().
 */
int request_accept(struct connection *connection, struct rg_span hello_frame);

/**
 * request_start_local() - record a command of "relgatectl run"
 * @fd: the socket to relgatectl, which the new connection owns
 * @sandbox: the command's sandbox, which the new request owns
 *
 * A local request has no channel and no service. Its REL is sent unencrypted
 * and unsigned.
 */
void request_start_local(int fd, struct sandbox *sandbox);

/**
 * request_free() - stop a request in any state, and destroy its sandbox
 * @request: the request, or NULL; only its connection may free it
 */
void request_free(struct request *request);

/**
 * request_free_channel() - wipe and free the channel
 * @request: a request in REQUEST_FINISHED
 */
void request_free_channel(struct request *request);

/**
 * request_advance() - run the service, collect records, and sign when both end
 * @request: the request; nothing happens outside REQUEST_SERVING
 */
void request_advance(struct request *request);

/**
 * request_handle_timeout() - handle the expiry of the connection's timer
 * @request: the request
 *
 * Return: false if the caller must close the connection.
 */
bool request_handle_timeout(struct request *request);

/**
 * request_is_waiting_for_app() - check whether nothing reads the body yet
 * @request: the request
 *
 * Return: true if admission control counts it, its app does not listen yet, and
 * its response has not ended.
 */
bool request_is_waiting_for_app(const struct request *request);

/**
 * request_handle_unwrapped() - open the channel, and route the request
 * @request: a request in REQUEST_UNWRAPPING
 * @secrets: the wrap's contents, which the caller wipes
 */
void request_handle_unwrapped(struct request *request,
			      const struct rg_request_secrets *secrets);

/**
 * request_handle_declined() - respond with a NACK
 * @request: a request in REQUEST_UNWRAPPING
 * @nack: the payload of the NACK frame
 */
void request_handle_declined(struct request *request, struct rg_span nack);

/**
 * request_handle_signed() - append the REL's final entry, and finish
 * @request: a request in REQUEST_SIGNING
 * @summary: a COSE_Sign1, or for a local request the unsigned summary
 */
void request_handle_signed(struct request *request, struct rg_span summary);

/**
 * request_refuse() - finish a request with an unencrypted HTTP error
 * @request: a request that has no sandbox
 * @refusal: selects the status and the code; the text is rg_get_error()
 */
void request_refuse(struct request *request, enum refusal refusal);

/**
 * request_start_service() - pass a request to a service
 * @request: a request whose channel is open
 * @ops: the service
 * @name: the service name from the wrap
 */
void request_start_service(struct request *request,
			   const struct request_ops *ops, const char *name);

/**
 * request_begin_serving() - enter REQUEST_SERVING
 * @request: the request
 * @sandbox: the sandbox, which @request now owns. NULL for one of the agent's
 *           own services, which admission control then stops counting.
 * @timeout_seconds: the time allowed for the response, or 0 for no limit
 */
void request_begin_serving(struct request *request, struct sandbox *sandbox,
			   unsigned int timeout_seconds);

/**
 * request_read_part() - get the next part of the user's request
 * @request: a request whose service is running
 * @part: as for connection_read_part()
 *
 * Return: 0, -ECANCELED if the sender aborted the request, or the error of
 * connection_read_part() or bypass_read_part().
 */
int request_read_part(struct request *request, struct rg_message_part *part);

/**
 * request_has_capacity() - check for back-pressure from the request's peers
 * @request: the request
 *
 * Return: true if the caller may send more. After false, the request is
 * advanced when that may have changed.
 */
bool request_has_capacity(struct request *request);

/**
 * request_send_part() - queue a part of the response, or entries of the REL
 * @request: a local request, or one whose channel is open
 * @part: the part, which is copied
 */
void request_send_part(struct request *request,
		       const struct rg_message_part *part);

/**
 * request_end_response() - stop the service, and have the sandbox destroyed
 * @request: a request whose END or ABORT part has been sent
 *
 * The REL is completed and signed afterwards.
 */
void request_end_response(struct request *request);

/**
 * request_abort() - send an ABORT part, and call request_end_response()
 * @request: a request whose channel is open and whose response has not ended
 * @refusal: supplies the code that prefixes the message
 * @format: printf format of the message, which is encrypted to the sender
 * @...: the arguments, which may include rg_get_error()
 */
void request_abort(struct request *request, enum refusal refusal,
		   const char *format, ...) RG_PRINTF(3, 4);

#endif
