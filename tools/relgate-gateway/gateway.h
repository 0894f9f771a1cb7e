/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The gateway publishes a list of nodes, and relays encrypted requests to them.
 * It is untrusted: devices verify every bundle themselves, and the gateway
 * holds no key. All of it runs on one event loop, except log_fetch.c's threads.
 */
#ifndef RELGATE_GATEWAY_H
#define RELGATE_GATEWAY_H

#include <sys/queue.h>

#include "lib/net/stream.h"
#include "lib/protocol/channel.h"

#include "health.h"

#define STATUS_CONFLICT 409

extern struct event_base *event_loop;

struct client;

/* call.c */

/*
 * One HTTP request to a node, on its own connection. Never copy or move an open
 * call: its events point to it.
 */
struct call {
	struct node *node; /* NULL if the call is not open */
	struct rg_stream stream;
	struct rg_http *http;
	struct event *timer;
	bool timed_out;
	unsigned int status; /* 0 until the response head is read */
	struct rg_buf body; /* for call_collect() */
};

struct call_request {
	const char *path;
	struct rg_span body; /* the body or its first part; empty for a GET */
	bool is_streamed; /* the caller writes more of the body later */
	unsigned int timeout_ms;
};

/**
 * call_open() - connect to a node and queue a request
 * @call: output; release it with call_close()
 * @node: the node, which is not freed while the call is open
 * @request: the request, which is copied
 * @wake: called when the call can make progress or has timed out
 * @user_data: the argument of @wake
 *
 * Return: 0, or a negative errno if no socket can be created.
 */
int call_open(struct call *call, struct node *node,
	      const struct call_request *request, void (*wake)(void *user_data),
	      void *user_data);

/**
 * call_read() - read the next part of the response
 * @call: an open call
 * @part: output, valid until the next read
 *
 * Return: 1 with a part, 0 if none is available yet, -ETIMEDOUT, or an error
 * from read_http().
 */
int call_read(struct call *call, struct rg_message_part *part);

/**
 * call_collect() - read a whole response into @call->body
 * @call: an open call
 * @max: the largest body to accept, in bytes
 *
 * Return: 1 when a 200 response is complete, 0 if more is to come,
 * -ECONNREFUSED for another status, -EFBIG above @max, or an error from
 * call_read().
 */
int call_collect(struct call *call, size_t max);

/**
 * call_clear_timeout() - let the rest of the response take any time
 * @call: an open call
 */
void call_clear_timeout(struct call *call);

/**
 * call_close() - close the connection and free the buffers
 * @call: an open or zeroed call, which is left zeroed
 */
void call_close(struct call *call);
/**
 * call_is_busy() - check whether a node refused a call because of its load
 * @call: A call for which call_collect() has failed.
 *
 * Return: True for a 503 with the refusal code of a full queue or a limit.
 */
bool call_is_busy(const struct call *call);
/**
 * is_local_error() - check whether the gateway itself ran out of a resource
 * @err: A negative errno from a call.
 *
 * Return: True if @err says nothing about the node.
 */
bool is_local_error(int err);

/**
 * read_http() - read the next part of an HTTP message from a stream
 * @http: the client or server parser
 * @stream: its connection
 * @part: output, valid until the next read
 *
 * Return: 1 with a part, 0 if none is available yet, or the negative errno of
 * the socket or the parser.
 */
int read_http(struct rg_http *http, struct rg_stream *stream,
	      struct rg_message_part *part);

/**
 * write_body() - append body bytes to an HTTP message
 * @http: the writer
 * @bytes: the bytes, which are copied
 */
void write_body(struct rg_http *http, struct rg_span bytes);

/**
 * release_buffers() - free the empty buffers of a stream
 * @stream: the stream
 *
 * Most streams are idle most of the time, and then need no buffer memory.
 */
void release_buffers(struct rg_stream *stream);
/**
 * get_monotonic_ms() - read CLOCK_MONOTONIC
 *
 * Return: Milliseconds since an arbitrary point.
 */
uint64_t get_monotonic_ms(void);

/* attempt.c */

/*
 * A call that sends a client's hello. If accepted, it then carries the request.
 */
struct attempt {
	struct call call;
	enum operation operation;
	uint64_t sequence;
	uint64_t start_ms;
	uint64_t reply_ms;
	bool pending; /* until attempt_poll() has a result */
	TAILQ_ENTRY(attempt) link;
};

struct attempt_queue {
	TAILQ_HEAD(, attempt) pending; /* oldest first */
	struct attempt *detached; /* a pending attempt whose client has gone */
};

/**
 * attempt_start() - send a hello to a node
 * @node: The node.
 * @operation: OPERATION_ACCEPT or OPERATION_NACK.
 * @hello: The frame, which is copied.
 * @client: Is advanced whenever attempt_poll() may have a result.
 *
 * Return: The attempt, or NULL with rg_get_error() set.
 */
struct attempt *attempt_start(struct node *node, enum operation operation,
			      struct rg_span hello, struct client *client);
/**
 * attempt_poll() - read the node's answer, and count it towards its health
 * @attempt: A pending attempt.
 *
 * Return: 0 if it is still pending, 1 once the node has accepted or the NACK is
 * in the call's body, or a negative errno.
 */
int attempt_poll(struct attempt *attempt);
/**
 * attempt_record_response() - count the end of a response towards health
 * @attempt: An accepted attempt.
 * @result: 0 for a complete response, or the error of call_read().
 */
void attempt_record_response(const struct attempt *attempt, int result);
/**
 * attempt_release() - give up an attempt. Its client is not woken again
 * @attempt: An attempt in any state, or NULL.
 */
void attempt_release(struct attempt *attempt);
/**
 * attempts_get_stall_time() - find when requests should stop waiting for a node
 * @node: The node.
 * @operation: OPERATION_ACCEPT or OPERATION_NACK.
 *
 * A node stalls when it has pending attempts and has answered none for a while.
 *
 * Return: That time, past or future, or UINT64_MAX if no attempt is pending.
 */
uint64_t attempts_get_stall_time(const struct node *node,
				 enum operation operation);

/* nodes.c */

struct node {
	struct rg_endpoint endpoint;
	unsigned int call_count; /* open calls; the node is not freed until 0 */
	unsigned int stream_count; /* active requests, for load balancing */
	bool is_advertised; /* included in the lists that devices get */
	struct attempt_queue attempts[OPERATION_RESPONSE]; /* accepts, NACKs */
	struct health health;
	char *ejection_reason; /* of the last ejection */

	bool found; /* in this round of discovery */
	time_t lost_since; /* when discovery stopped finding it, or 0 */
	unsigned int probes_required; /* successes until it is advertised */
	struct call probe;
	char *error; /* of the last probe */
	struct rg_buf bundle;
	struct rg_policy *policy; /* the bundle's unverified policy, or NULL */
	uint8_t log_origin_hash[RG_DIGEST_SIZE]; /* unverified, or zeros */
};

/* An encoded list of nodes, shared by the clients that are reading it. */
struct encoded_list {
	struct rg_buf bytes;
	unsigned int refcount;
	char *service;
	SLIST_ENTRY(encoded_list) link;
};

/**
 * compare_endpoints() - order endpoints by address, then by port
 * @a: An endpoint.
 * @b: Another.
 *
 * Return: As memcmp().
 */
int compare_endpoints(const struct rg_endpoint *a, const struct rg_endpoint *b);

/**
 * nodes_mark_found() - record a node in this round of discovery
 * @endpoint: the node's address; a new one is added and probed
 */
void nodes_mark_found(const struct rg_endpoint *endpoint);

/**
 * nodes_end_round() - withdraw the nodes that this round did not find
 * @is_complete: false if a source could not be read. Then only missing nodes
 *   that also fail their probes are withdrawn.
 */
void nodes_end_round(bool is_complete);

/**
 * nodes_probe() - fetch each node's bundle, as its active health check
 */
void nodes_probe(void);
/**
 * nodes_record_outcome() - update a node's health, and whether it is advertised
 * @node: The node.
 * @operation: What the call was for.
 * @outcome: How it ended. For a failure, rg_get_error() must hold the cause,
 *   and is left unchanged.
 * @start_ms: When it started.
 */
void nodes_record_outcome(struct node *node, enum operation operation,
			  enum outcome outcome, uint64_t start_ms);

/**
 * nodes_are_ready() - check whether start-up discovery has finished
 *
 * Return: true once every node of the first round has been probed.
 */
bool nodes_are_ready(void);

/**
 * nodes_find() - look up a discovered node
 * @endpoint: an address, possibly from a client
 *
 * All calls go through this, so a client cannot make the gateway connect to an
 * arbitrary address.
 *
 * Return: the node, or NULL.
 */
struct node *nodes_find(const struct rg_endpoint *endpoint);
/**
 * nodes_get_all() - list the discovered nodes, advertised or not
 * @count: Receives their number.
 *
 * Return: An array that is valid until control returns to the event loop.
 */
struct node *const *nodes_get_all(size_t *count);

/**
 * encoded_list_get() - get the encoded list of advertised nodes
 * @service: list only nodes that run this service; NULL for all
 *
 * Return: a reference, to be released with encoded_list_put().
 */
struct encoded_list *encoded_list_get(const char *service);

/**
 * encoded_list_put() - release a reference to a list
 * @encoded_list: the list, or NULL
 */
void encoded_list_put(struct encoded_list *encoded_list);

/**
 * nodes_format_json() - describe every node, for GET /v1/nodes
 * @json: the buffer to append to
 */
void nodes_format_json(struct rg_buf *json);

/* discovery.c */

enum source_kind {
	SOURCE_NODE,
	SOURCE_FILE,
	SOURCE_SRV,
};

/**
 * discovery_add() - add a source of nodes, and check its syntax
 * @kind: the kind of source
 * @value: HOST[:PORT], a file name or an SRV name; not copied
 *
 * Return: 0, -EINVAL, or the error from reading the file.
 */
int discovery_add(enum source_kind kind, const char *value);

/**
 * discovery_init() - create the DNS resolvers
 * @resolver: the name server as ADDRESS[:PORT], or NULL for resolv.conf's
 *
 * Return: 0, -EINVAL if there is no source or @resolver is invalid, or -EIO.
 */
int discovery_init(const char *resolver);

/**
 * discovery_run() - start a round, unless one is still running
 */
void discovery_run(void);

/* client.c */

enum phase {
	PHASE_HEAD,
	PHASE_SENDING_LIST,
	PHASE_AWAITING_LOG,
	PHASE_RELAYING,
	PHASE_FLUSHING, /* the response is complete, but not yet sent */
	PHASE_LINGERING, /* discards input until the peer closes */
};

struct client {
	enum phase phase;
	struct rg_stream stream;
	struct rg_http *http;
	struct event *timer;
	struct encoded_list *encoded_list;
	size_t list_offset;
	struct relay *relay;
	bool awaits_log;
	LIST_ENTRY(client) log_link;
	LIST_ENTRY(client) link;
};

/**
 * client_accept() - start serving a connection
 * @user_data: unused
 * @fd: the accepted socket, which the client then owns
 */
void client_accept(void *user_data, int fd);

/**
 * client_advance() - run a client's state machine until it blocks
 * @client: a struct client
 *
 * This may free @client, so only event loop callbacks may call it.
 */
void client_advance(void *client);

/**
 * client_start_response() - write the head of a 200 response
 * @client: the client
 * @type: the content type
 * @length: the body's length, or RG_LENGTH_STREAMED
 */
void client_start_response(struct client *client, const char *type,
			   int64_t length);

/**
 * client_extend_timeout() - restart the timeout of a client that is sending
 * @client: the client
 */
void client_extend_timeout(struct client *client);

/**
 * clients_drain() - stop the event loop once all open requests have ended
 */
void clients_drain(void);

/* log_proxy.c */

/**
 * log_proxy_set_url() - read every log at one URL, whatever the nodes' policies
 *   say
 * @url: The value of --log. It is not copied.
 *
 * Return: 0, or -EINVAL if @url is not an HTTP URL prefix.
 */
int log_proxy_set_url(const char *url);
/**
 * log_proxy_add_client() - start to serve a file of a log
 * @client: Gets the response, and is woken with @client->awaits_log cleared.
 * @target: The request target after RG_PATH_LOG.
 *
 * Return: 0, or the HTTP status of a refusal, with rg_get_error() set.
 */
unsigned int log_proxy_add_client(struct client *client, const char *target);
/**
 * log_proxy_remove_client() - cancel log_proxy_add_client(), if it is pending
 * @client: Any client.
 */
void log_proxy_remove_client(struct client *client);

/* bypass.c */

#define BYPASS_LIMIT_MIB 32
/* The total for all buffered requests, as a multiple of bypass_limit. */
#define BYPASS_PAYLOADS 16

extern uint64_t bypass_limit;

/**
 * bypass_new() - create the bypass state of a request
 * @client: the requesting client, which must outlive the result
 *
 * Return: the state, to be freed with bypass_free().
 */
struct bypass *bypass_new(struct client *client);

/**
 * bypass_buffer_request() - buffer request bytes until a worker is chosen
 * @bypass: the state
 * @bytes: the next bytes of the request, which are copied
 *
 * Return: 0, or an HTTP status with rg_get_error() set: 413 above bypass_limit,
 * 503 above the total for all requests.
 */
unsigned int bypass_buffer_request(struct bypass *bypass, struct rg_span bytes);

/**
 * bypass_move_proxy_frames() - extract the frames that are for the proxy
 * @bypass: the state, with the whole request buffered
 * @out: receives the frames before the first RG_FRAME_BYPASS
 */
void bypass_move_proxy_frames(struct bypass *bypass, struct rg_buf *out);

/**
 * bypass_from_proxy() - forward the proxy's response to the client
 * @bypass: the state
 * @bytes: the next bytes of the response
 *
 * An RG_FRAME_ROUTE is not forwarded: it opens the connection to the worker.
 *
 * Return: 0, or a negative errno for an invalid frame.
 */
int bypass_from_proxy(struct bypass *bypass, struct rg_span bytes);

/**
 * bypass_advance() - send to and receive from the worker, until blocked
 * @bypass: the state
 *
 * Return: true while the connection to the worker is open.
 */
bool bypass_advance(struct bypass *bypass);

/**
 * bypass_free() - close the connection to the worker, and free the state
 * @bypass: the state, or NULL
 */
void bypass_free(struct bypass *bypass);

/* relay.c */

/**
 * relay_new() - start relaying a request
 * @client: the requesting client, which must outlive the result
 * @head: the head of its POST
 *
 * Return: the relay, to be freed with relay_free(), or NULL with rg_get_error()
 * set if the candidates or bypass header is invalid.
 */
struct relay *relay_new(struct client *client, const struct rg_head *head);

/**
 * relay_advance() - run a relay until it blocks
 * @relay: the relay
 *
 * Return: true once it will write nothing more to the client.
 */
bool relay_advance(struct relay *relay);

/**
 * relay_defers_output() - check whether to delay flushing the response
 * @relay: the relay
 *
 * nginx in front of the gateway stops sending a request once the response has
 * begun, so the first RG_STREAM_HIGH_WATER bytes wait for the request's end.
 *
 * Return: true if the client's output must not be flushed yet.
 */
bool relay_defers_output(const struct relay *relay);

/**
 * relay_free() - release a relay and its calls to nodes
 * @relay: the relay, or NULL
 */
void relay_free(struct relay *relay);

#endif
