/* SPDX-License-Identifier: Apache-2.0 */
/* dispatch: validates workers, obtains their grants and calls them. */
#ifndef AGENT_DISPATCH_DISPATCH_H
#define AGENT_DISPATCH_DISPATCH_H

#include "lib/protocol/exchange.h"

#include "common/egress.h"

/* From a worker's proofs to the log revision of one of this proxy's keys. */
struct cached_revision_proof {
	struct rg_revision revision;
	struct rg_buf bytes;
};

/*
 * One advertised bundle. The gateway that listed it is untrusted, so only
 * @node, the result of verification, may be relied on.
 */
struct worker {
	unsigned int refcount;
	struct rg_endpoint endpoint;
	struct rg_buf bundle;
	uint8_t digest[RG_DIGEST_SIZE]; /* of @bundle */
	struct rg_node node;
	char *refusal; /* why the bundle does not verify, or NULL */
	struct cached_revision_proof revision_proofs[4];
	bool has_session;
	struct rg_encapsulation session;
	struct worker *previous; /* its bundle before a log entry's renewal */
};

/* Each attempt adds a worker's bundle to the request's REL. */
#define MAX_CALL_ATTEMPTS 8

struct endpoint_set {
	struct rg_endpoint endpoints[MAX_CALL_ATTEMPTS];
	size_t count;
};

/* workers.c */

/**
 * workers_init() - initialize the empty list of workers
 */
void workers_init(void);
/**
 * get_node_verifier() - get the verifier for workers' and members' bundles
 *
 * Return: the process's one verifier, or NULL if the policy has no trust file.
 */
struct rg_verifier *get_node_verifier(void);

/**
 * workers_are_pending() - test whether calls must wait for scout's first list
 *
 * Return: false once that list is complete or has timed out. Every client is
 * advanced at that moment.
 */
bool workers_are_pending(void);

/**
 * workers_handle_message() - handle a message from scout
 * @message: part of a list of workers, or a log tile
 *
 * Return: 0, -EPROTO for an unknown type, or an error for malformed fields.
 */
int workers_handle_message(struct rg_ipc_message *message);

/**
 * workers_choose() - choose a random worker that is valid for a request
 * @request: its REL gets an attestation event for the chosen worker and for
 *	each refused one, up to MAX_REFUSALS_RECORDED
 * @service: the service that the app called
 * @bypass: the call's bypass, for the attestation event
 * @excluded: endpoints that the call has already tried
 *
 * Return: a reference for worker_put(), or NULL with rg_get_error() set.
 */
struct worker *workers_choose(struct egress_request *request,
			      const char *service,
			      const struct rg_bypass *bypass,
			      const struct endpoint_set *excluded);
/**
 * workers_record_refusal() - record that a worker was not used
 * @request: whose REL gets the entry, once for each worker and service
 * @worker: the worker
 * @service: the service that was called
 * @reason: the text for the report
 */
void workers_record_refusal(struct egress_request *request,
			    struct worker *worker, const char *service,
			    const char *reason);

/**
 * workers_find_by_endpoint() - find the advertised worker at an endpoint
 * @endpoint: its address and port
 *
 * Return: a borrowed worker, whose bundle may be invalid; or NULL.
 */
struct worker *workers_find_by_endpoint(const struct rg_endpoint *endpoint);

/**
 * worker_check_requirements() - check that a worker may be used
 * @worker: the worker
 * @requirements: the revision proof is filled in here
 *
 * Return: 0, -EKEYREJECTED if the bundle did not verify, or an error of
 * rg_node_check_requirements().
 */
int worker_check_requirements(struct worker *worker,
			      struct rg_node_requirements requirements);
/**
 * workers_update_members() - remember the member entries of a call to a leader
 * @request: the request whose REL gets the call's worker event next
 * @leader: from workers_choose() for @request
 * @entries: all of the member entries, joined
 *
 * Return: false if @entries are those that were last remembered for @leader.
 */
bool workers_update_members(struct egress_request *request,
			    const struct worker *leader,
			    struct rg_span entries);

/**
 * worker_put() - drop a reference, and free the worker with the last one
 * @worker: the worker, or NULL
 */
void worker_put(struct worker *worker);

/**
 * workers_release_request() - free what was tracked for a request's REL
 * @request: a request that is being freed
 */
void workers_release_request(struct egress_request *request);

/**
 * workers_get_time() - get the time at which a request's workers must be valid
 * @request: the request
 *
 * Return: the later of this node's clock and the device's, in Unix seconds. The
 * operator controls the former, but not the latter.
 */
uint64_t workers_get_time(const struct egress_request *request);

/* connection.c */

/* One exchange with a worker or a member, over a TCP connection of its own. */
struct connection {
	struct rg_stream stream; /* open once the kernel has granted it */
	struct rg_http *http; /* the POST whose bodies are the frames */
	struct rg_exchange *exchange; /* set by the caller */
};

/**
 * connection_open() - obtain a grant, connect, and queue the POST's head
 * @connection: its stream is closed; its exchange is not touched
 * @worker: a validated node, whose endpoint and bundle digest the grant names
 * @grant: supplies the class, and any request and lifetime
 * @wake: called for each event on the stream
 * @user_data: passed to @wake
 *
 * Return: 0; -ENOBUFS if the grant cannot be recorded yet, so a retry may
 * succeed; or another error from socket() or rg_gate_grant().
 */
int connection_open(struct connection *connection, const struct worker *worker,
		    struct rg_grant grant, void (*wake)(void *user_data),
		    void *user_data);

/**
 * connection_queue_output() - move the exchange's output to the stream
 * @connection: an open connection, whose stream the caller then flushes
 *
 * The POST ends when the exchange's request does.
 */
void connection_queue_output(struct connection *connection);

/**
 * connection_close() - close the socket, and free the exchange
 * @connection: in any state; left zeroed
 */
void connection_close(struct connection *connection);

/**
 * worker_get_session() - get the HPKE encapsulation to reuse for a worker
 * @worker: a validated worker, whose TPM runs one ECDH for each session
 *
 * Return: the current session, or a new one. It is wiped after
 * RG_SESSION_SECONDS.
 */
const struct rg_encapsulation *worker_get_session(struct worker *worker);

/* call.c */

struct call;

/* A connection from the app. */
struct client {
	struct egress_client base;
	struct rg_http *http;
	struct call *call;
	bool is_closing; /* close once the output is sent */
	bool is_truncated; /* the app got only part of a response */
	bool workers_busy; /* no worker accepted its call, and one was busy */
};

/**
 * call_start() - start a call, and set @client->call
 * @client: the app's connection
 * @worker: from workers_choose(); the call takes over the reference
 * @service: copied
 * @head: the last head that @client read
 * @bypass: the keys for the worker's wrap; not retained
 */
void call_start(struct client *client, struct worker *worker,
		const char *service, const struct rg_head *head,
		const struct rg_bypass *bypass);

/**
 * call_advance() - move as much data as possible in both directions
 * @call: freed unless the result is 0
 *
 * Return: 0 to wait for an event, 1 if the call succeeded, or a negative errno.
 */
int call_advance(struct call *call);

/**
 * call_abandon() - detach a call from an app that has disconnected
 * @call: now owns itself
 *
 * If the request was sent in full, the worker gets a few seconds to send its
 * final entry.
 */
void call_abandon(struct call *call);

#endif
