/* SPDX-License-Identifier: Apache-2.0 */
/*
 * callout: the only path from an app to its tools.
 *
 * A client (client.c) is a connection from the app. Each HTTP request on it
 * that the policy allows (admit.c) becomes a call (call.c). The call's route
 * (route.c) supplies an upstream (upstream.c), which is a connection to the
 * tool: one that the request already has, a pooled one, or a new one (lookup.c,
 * dial.c). Clients and upstreams are both peers (peer.h). If callout injects a
 * credential, the response passes through a filter (filter.h). "Request" alone
 * means the user's request to the node, a struct egress_request, for which the
 * app may make many calls.
 *
 * No record, no packet: nothing is sent for a request before its record has
 * left callout. Five steps enforce that, in this order:
 *
 * 1. Record. egress_record_event() appends an event to the output buffer of the
 *    request's record channel. The event is still in callout's memory and would
 *    be lost in a crash, so this step alone permits nothing.
 * 2. Flush. egress_flush_records() writes that buffer to the socket from which
 *    front builds the REL. It returns true only if the socket took every byte
 *    and front has not closed it. Otherwise the caller must stop, and the
 *    request is resumed when the channel drains. A user who stops reading
 *    therefore stalls only their own request.
 * 3. Grant. dial_grant_socket() asks the gate to let one socket reach one
 *    endpoint for this request. The kernel writes its own record of the grant
 *    to the ring, and refuses the grant if it cannot. The flush comes first so
 *    that a stalled request cannot fill the ring, which all requests share.
 * 4. Connect. dial_connect() calls connect() only after the grant succeeds, and
 *    the gate drops the packets of a socket that has none. The grant's record
 *    covers the TCP and TLS handshakes, which carry no part of a call. A host
 *    name is recorded and flushed before its DNS query starts.
 * 5. Send. A call's head and each part of its body are recorded before they are
 *    added to the upstream's output buffer. peer_flush() is the only function
 *    that sends that buffer, and it repeats step 2 before every write.
 *
 * A pooled connection skips only step 4; upstream.c explains its reuse.
 */
#ifndef CALLOUT_H
#define CALLOUT_H

#include <openssl/ssl.h>

#include "lib/crypto/crypto.h"

#include "mask.h"
#include "peer.h"

/* Limits per request. Refused calls count towards MAX_CALLS. */
#define MAX_CALLS 100000
#define MAX_OPEN_CALLS 256
#define MAX_APP_STREAMS (2 * MAX_OPEN_CALLS)
/* Addresses that are used from one DNS lookup, per address family. */
#define MAX_ADDRESSES 8
/* The lease of a grant. upstream.c renews it long before it expires. */
#define GRANT_LIFETIME_MS (10 * 60 * 1000)

#define ALPN_HTTP1 "\x08http/1.1"
#define ALPN_HTTP2_OR_HTTP1 "\x02h2" ALPN_HTTP1

struct client;

/*
 * A reference-counted credential value. A call holds the secret with which it
 * started, even if an operator pushes a new one in the meantime.
 */
struct secret {
	unsigned int refcount;
	struct rg_buf value; /* percent-encoded if sent in the query */
	struct mask mask;
	bool is_pushed; /* by an operator; otherwise read from a file */
	uint8_t commitment[RG_DIGEST_SIZE]; /* valid if @is_pushed */
};

/* SHA-256 digests of the certificates that authenticated a tool. */
struct certificate_digests {
	uint8_t leaf[RG_DIGEST_SIZE];
	uint8_t root[RG_DIGEST_SIZE]; /* the trust anchor */
};

/* A resumed handshake verifies no chain, so it inherits the digests. */
struct tls_session {
	SSL_SESSION *state; /* NULL if there is none to resume */
	struct certificate_digests certificates;
};

/* Run-time state of one tool in the policy. */
struct tool {
	const struct rg_tool *rule;
	SSL_CTX *tls; /* NULL for plain HTTP; tools may share one */
	struct tls_session session; /* used if tool_has_fixed_host() */
	X509 *certificate; /* cached leaf that is presented to apps */
	struct secret *secret; /* NULL until it is loaded or pushed */
};

/* callout's state for one request, stored in egress_request.state. */
struct callout_request_state {
	TAILQ_HEAD(route_list, route) routes; /* most recently used first */
	unsigned int route_count;
	unsigned int upstream_count;
	unsigned int open_call_count;
	unsigned int app_stream_count; /* HTTP/2, including answered ones */
	unsigned int large_decoder_count;
	uint64_t attempt_count; /* calls plus refusals */
	uint64_t last_call_id;
};

/* The HTTP versions that a connection to a tool may use. */
enum http_versions {
	VERSIONS_HTTP1,
	VERSIONS_HTTP2,
	VERSIONS_ANY, /* negotiated by ALPN */
};

/* The key of routes and pooled connections: see origin_equal(). */
struct origin {
	struct tool *tool;
	struct rg_url url; /* without a target */
	enum http_versions http_versions;
};

struct address_list {
	struct in6_addr items[2 * MAX_ADDRESSES];
	size_t count;
};

/* One request's connections to one origin, and the calls that wait for one. */
struct route {
	struct egress_request *request;
	struct origin origin;
	TAILQ_ENTRY(route) link;
	struct event *event; /* activated by route_schedule() */
	TAILQ_HEAD(, waiter) waiters;
	unsigned int waiter_count;
	LIST_HEAD(, upstream) upstreams;
	unsigned int dial_count; /* upstreams that are still connecting */
	bool needs_connection_per_call; /* the origin uses HTTP/1.1 */
	struct tls_session session; /* used unless tool_has_fixed_host() */

	bool lookup_recorded; /* the next lookup's event is already queued */
	struct lookup *lookup; /* NULL unless one is in progress */
	struct address_list addresses; /* those that the policy allows */
	time_t addresses_expiry_time; /* monotonic seconds */
};

/* A call's entry in its route's wait queue. */
struct waiter {
	struct call *call;
	struct route *route; /* NULL unless the call is queued */
	TAILQ_ENTRY(waiter) link;
};

/**
 * get_request_state() - get callout's state for a request
 * @request: the request
 *
 * Return: the state, which @request owns.
 */
static inline struct callout_request_state *
get_request_state(const struct egress_request *request)
{
	return request->state;
}

/* authority.c */

/**
 * authority_init() - generate the CA that sandboxes trust
 * @pem: the CA's certificate is appended to it
 *
 * The CA is new each time callout starts. Exits the process on failure.
 */
void authority_init(struct rg_buf *pem);

/**
 * authority_create_tls_server() - create the TLS server for a tunnel
 * @client: passed to client_check_server_name() during the handshake
 * @url: the tunnel's origin, for whose host a certificate is issued
 * @tool: the tool that matches @url, or NULL; may cache the certificate
 *
 * Return: an SSL object in the accept state, which the caller owns.
 */
SSL *authority_create_tls_server(struct client *client,
				 const struct rg_url *url, struct tool *tool);

/* tools.c */

/**
 * tools_init() - load the CAs, client certificates and secrets of every tool
 * @front: gets RG_MSG_SECRET_STORED for each credential found in a file
 *
 * Must run as root, before process_run().
 *
 * Return: 0, -ENOENT for a missing file, -EINVAL for invalid contents, or
 * another negative errno from secret_read() or observe_init().
 */
int tools_init(struct rg_ipc *front);

/**
 * tools_handle_secret() - install a secret that an operator pushed
 * @message: RG_MSG_SECRET from front: name, value and commitment
 *
 * Return: 0, or -EPROTO for any other or a malformed message.
 */
int tools_handle_secret(struct rg_ipc_message *message);

/**
 * tools_match() - find the tool that allows a call
 * @request: its app selects the tools to consider
 * @method: the HTTP method, or NULL to match only the origin
 * @url: the call's URL
 *
 * Return: the tool, or NULL with the reason in rg_get_error(). In observe mode
 * a call that matches no tool gets a placeholder tool instead of NULL.
 */
struct tool *tools_match(const struct egress_request *request,
			 const char *method, const struct rg_url *url);

/**
 * tool_may_dial() - check whether callout may connect to an address
 * @tool: the call's tool
 * @address: the destination
 *
 * Return: true if the policy allows @address. In observe mode, also true for
 * any address that is not unspecified, loopback or link-local.
 */
bool tool_may_dial(const struct tool *tool, const struct in6_addr *address);

/**
 * tool_is_allowed() - check a call against the policy, ignoring observe mode
 * @tool: from tools_match()
 * @address: the destination, or NULL to check only @tool
 *
 * Return: true if @tool is in the policy and may use @address.
 */
bool tool_is_allowed(const struct tool *tool, const struct in6_addr *address);

/**
 * tool_has_fixed_host() - check whether a tool's host is not a wildcard
 * @tool: the tool
 *
 * A host that matched a wildcard is user data, so nothing that contains it
 * (certificate, TLS session, connection) may outlive the request.
 *
 * Return: true if the policy itself names the host.
 */
bool tool_has_fixed_host(const struct tool *tool);

/* observe.c */

/**
 * observe_init() - open RG_OBSERVED_TOOLS_PATH, enabling observe_call()
 *
 * Return: 0, or the negative errno of open().
 */
int observe_init(void);

/**
 * observe_call() - log a call that only observe mode allows
 * @request: supplies the app's name
 * @method: the HTTP method
 * @origin: the call's origin
 * @address: the tool's address, or NULL if no connection was made
 *
 * Does nothing for an allowed call or a duplicate, or without observe_init().
 */
void observe_call(const struct egress_request *request, struct rg_span method,
		  const struct origin *origin, const struct in6_addr *address);

/* client.c */

/* sizeof(struct client), for egress_ops. */
extern const size_t client_size;

/**
 * client_advance() - process the pending I/O of a connection from the app
 * @base: the connection, which may be closed and freed on return
 */
void client_advance(struct egress_client *base);

/**
 * client_release() - abandon a connection's calls and free its state
 * @base: the connection, which the caller then closes and frees
 */
void client_release(struct egress_client *base);

/**
 * client_check_server_name() - compare a tunnel's SNI with its CONNECT host
 * @client: the connection
 * @name: the server name in the TLS handshake
 *
 * Return: true if they match. Otherwise a refusal has been recorded.
 */
bool client_check_server_name(struct client *client, const char *name);

/* call.c */

/**
 * call_start() - admit and start a call, or refuse it
 * @app: the exchange with the app; ownership passes to this function
 * @head: the HTTP request's head, valid until @app is closed
 * @tunnel: the origin in the client's CONNECT, or NULL outside a tunnel
 */
void call_start(struct exchange *app, const struct rg_head *head,
		const struct rg_url *tunnel);

/**
 * call_refuse() - record and answer an HTTP request that is not admitted
 * @app: the exchange with the app, which is closed
 * @head: the HTTP request's head, which may be incomplete
 * @tunnel: the origin in the client's CONNECT, or NULL outside a tunnel
 * @error: a negative errno that selects the status; rg_get_error() is the
 *   reason
 */
void call_refuse(struct exchange *app, const struct rg_head *head,
		 const struct rg_url *tunnel, int error);

/**
 * call_attach() - assign a connection to a call and start forwarding
 * @call: a call with no upstream; may be freed on return
 * @upstream: a new exchange with the tool, which the call then owns
 */
void call_attach(struct call *call, struct exchange *upstream);

/**
 * call_fail() - record a call's failure, answer the app and free the call
 * @call: the call
 * @error: a negative errno, described by rg_get_error(). -EACCES means that the
 *   policy allows none of the host's addresses, and is recorded as a refusal.
 */
void call_fail(struct call *call, int error);

/**
 * call_abandon() - record and free a call whose app has disconnected
 * @call: the call
 */
void call_abandon(struct call *call);

/**
 * call_test_and_clear_progress() - check whether a call is making progress
 * @call: the call
 *
 * Return: true if @call has forwarded data since the previous check, or is
 * still waiting for a connection.
 */
bool call_test_and_clear_progress(struct call *call);

/**
 * calls_advance() - forward pending data for every call on a connection
 * @peer: a client or an upstream
 *
 * Calls that finish are freed.
 */
void calls_advance(struct peer *peer);

/* record.c */

/**
 * record_refusal() - queue RG_EVENT_REFUSED, with rg_get_error() as the reason
 * @request: the refusal counts towards its MAX_CALLS
 * @method: the HTTP method
 * @url: the URL as the app sent it
 */
void record_refusal(struct egress_request *request, struct rg_span method,
		    struct rg_span url);

/* route.c */

/**
 * route_assign_call() - find a connection for a call, or queue the call
 * @request: the call's request
 * @origin: copied if the request has no route to it yet
 * @waiter: the call's queue entry
 *
 * Unless the waiter is removed first, call_attach() or call_fail() follows.
 * call_attach() may run before this returns.
 */
void route_assign_call(struct egress_request *request,
		       const struct origin *origin, struct waiter *waiter);

/**
 * origin_equal() - check whether two origins can share a connection
 * @a: an origin
 * @b: another origin
 *
 * Return: true if the tool, HTTP versions, scheme, host and port all match.
 */
bool origin_equal(const struct origin *a, const struct origin *b);

/**
 * route_remove_waiter() - remove a call from its route's queue
 * @waiter: need not be queued
 */
void route_remove_waiter(struct waiter *waiter);

/**
 * route_schedule() - have the event loop find connections for queued calls
 * @route: ignored if its queue is empty
 */
void route_schedule(struct route *route);

/**
 * route_finish_dial() - handle the result of upstream_dial()
 * @route: the route
 * @peer: the established connection, or NULL on failure
 * @error: if @peer is NULL, a negative errno described by rg_get_error()
 */
void route_finish_dial(struct route *route, struct peer *peer, int error);

/**
 * routes_resume() - continue work that stalled on a full record channel
 * @request: the request whose channel has drained
 */
void routes_resume(struct egress_request *request);

/**
 * routes_free() - free a request's routes, and pool or close its connections
 * @request: must have no open calls
 */
void routes_free(struct egress_request *request);

/* upstream.c */

/**
 * upstream_init_tls() - install the session and verification callbacks
 * @tls: a client context for tools
 */
void upstream_init_tls(SSL_CTX *tls);

/**
 * upstreams_open_exchange() - start an exchange on an existing connection
 * @route: its own connections are tried first, and then the pool
 *
 * Return: the exchange, or NULL if no connection is available now.
 */
struct exchange *upstreams_open_exchange(struct route *route);

/**
 * upstream_dial() - start a new connection
 * @route: must have at least one address
 *
 * The event loop reports the result to route_finish_dial(), unless @route is
 * freed first.
 */
void upstream_dial(struct route *route);

/**
 * upstreams_schedule() - call peer_schedule() on a route's connections
 * @route: the route
 */
void upstreams_schedule(struct route *route);

/**
 * upstreams_are_idle() - check whether a route's connections are unused
 * @route: the route
 *
 * Return: true if none has an open exchange.
 */
bool upstreams_are_idle(const struct route *route);

/**
 * upstreams_release() - pool a route's reusable connections and close the rest
 * @route: must have no open exchanges
 */
void upstreams_release(struct route *route);

/**
 * upstream_get_endpoint() - get a connection's remote address and port
 * @peer: a connection to a tool
 *
 * Return: the endpoint, which @peer owns.
 */
const struct rg_endpoint *upstream_get_endpoint(struct peer *peer);

/**
 * upstream_get_certificates() - get the digests of a tool's certificates
 * @peer: a connection to a tool
 *
 * Return: the digests, which @peer owns, or NULL without TLS.
 */
const struct certificate_digests *upstream_get_certificates(struct peer *peer);

/**
 * upstream_disable_pooling() - close a connection when its request ends
 * @peer: a connection to a tool
 */
void upstream_disable_pooling(struct peer *peer);

/* dial.c */

/**
 * dial_start() - start connecting to one of several addresses
 * @request: the request for which each socket is granted
 * @addresses: at least one, in order of preference; copied
 * @port: the TCP port
 * @on_complete: called once from the event loop, and must call dial_free(). It
 *   owns @fd, a socket connected to @to. On failure @fd is -ETIMEDOUT or
 *   -ECONNREFUSED, and @to is NULL.
 * @user_data: passed to @on_complete
 *
 * Return: the dial, which dial_free() cancels.
 */
struct dial *dial_start(struct egress_request *request,
			const struct address_list *addresses, uint16_t port,
			void (*on_complete)(void *user_data, int fd,
					    const struct rg_endpoint *to),
			void *user_data);

/**
 * dial_test_and_clear_stalled() - check whether recording delayed a dial
 * @dial: the dial
 *
 * Return: true if an attempt got -ENOBUFS since the previous check.
 */
bool dial_test_and_clear_stalled(struct dial *dial);

/**
 * dial_free() - cancel a dial's remaining attempts and free it
 * @dial: may be NULL
 */
void dial_free(struct dial *dial);

/**
 * dial_grant_socket() - get or renew a socket's grant
 * @request: the request that will hold the lease
 * @class: RELGATE_CLASS_TOOL or RELGATE_CLASS_LOOKUP
 * @fd: the socket
 * @to: the only endpoint that the socket may reach
 *
 * Return: 0, or a negative errno from rg_gate_grant(), such as -ENOBUFS if the
 * ring is full or -ESRCH if the request is closed.
 */
int dial_grant_socket(const struct egress_request *request,
		      enum relgate_class class, int fd,
		      const struct rg_endpoint *to);

/**
 * dial_connect() - flush the records, get a grant and start connect()
 * @request: the request that will hold the lease
 * @class: RELGATE_CLASS_TOOL or RELGATE_CLASS_LOOKUP
 * @fd: a non-blocking socket
 * @to: the destination
 *
 * Return: 0; -ENOBUFS if the record channel or the ring is full, in which case
 * the caller should retry later; or the error of the grant or of connect().
 */
int dial_connect(struct egress_request *request, enum relgate_class class,
		 int fd, const struct rg_endpoint *to);

/* lookup.c */

struct lookup_result {
	int error; /* 0, or a negative errno with rg_get_error() set */
	struct address_list addresses;
	int ttl; /* seconds */
};

/**
 * lookup_start() - start resolving a host name
 * @request: must already have flushed its RG_EVENT_LOOKUP for @name
 * @name: not copied, so it must outlive the lookup
 * @on_complete: called once from the event loop, and must call lookup_free().
 *   The result's error is 0, -ENOENT or -ETIMEDOUT.
 * @user_data: passed to @on_complete
 *
 * Return: the lookup, which lookup_free() cancels.
 */
struct lookup *
lookup_start(struct egress_request *request, const char *name,
	     void (*on_complete)(void *user_data,
				 const struct lookup_result *result),
	     void *user_data);

/**
 * lookup_free() - cancel a lookup, close its sockets and free it
 * @lookup: may be NULL
 */
void lookup_free(struct lookup *lookup);

/* credential.c */

/**
 * credential_load() - load a tool's credential from its file
 * @tool: need not have a credential
 *
 * A missing file is not an error if the policy has operators, who can push the
 * secret later.
 *
 * Return: 0, -EINVAL for an invalid value, or an error from secret_read().
 */
int credential_load(struct tool *tool);

/**
 * credential_set() - replace a tool's secret for all later calls
 * @tool: a tool that has a credential
 * @value: the secret; copied
 * @commitment: RG_DIGEST_SIZE bytes if an operator pushed the secret, or NULL
 */
void credential_set(struct tool *tool, struct rg_span value,
		    const uint8_t *commitment);

/**
 * secret_get() - acquire a reference
 * @secret: may be NULL
 *
 * Return: @secret.
 */
struct secret *secret_get(struct secret *secret);

/**
 * secret_put() - release a reference; the last one wipes and frees the secret
 * @secret: may be NULL
 */
void secret_put(struct secret *secret);

/**
 * secret_read() - read a secret from systemd's credentials or RG_LAYOUT_SECRETS
 * @name: the secret's name in the policy
 * @out: receives the file's contents
 *
 * Return: 0; -ENOENT if neither directory has it; -EPERM if the file is
 * world-readable, or on a sealed node image is not measured; or an error from
 * rg_file_read().
 */
int secret_read(const char *name, struct rg_buf *out);

/**
 * credential_remove_from_query() - remove the app's own value of a credential
 * @tool: ignored unless its credential is a query parameter
 * @target: the path and query, edited in place
 */
void credential_remove_from_query(const struct tool *tool, char *target);

/**
 * credential_is_header() - check whether a header carries a tool's credential
 * @tool: the tool
 * @name: the header's name, in lower case
 *
 * Return: true if callout sets that header, so the app's must be dropped.
 */
bool credential_is_header(const struct tool *tool, struct rg_span name);

/**
 * credential_write_request() - write a call's head with the credential added
 * @tool: the call's tool
 * @secret: the call's secret, or NULL if @tool has no credential
 * @upstream: the exchange with the tool
 * @head: the head as it was recorded; not modified
 *
 * Return: 0, or an error from rg_head_check() or exchange_write().
 */
int credential_write_request(const struct tool *tool,
			     const struct secret *secret,
			     struct exchange *upstream,
			     const struct rg_head *head);

#endif
