// SPDX-License-Identifier: Apache-2.0
/*
 * Connections to tools. Each is either leased to one request, through one of
 * its routes, or idle in the pool that all requests share.
 *
 * A connection enters the pool only when its route is freed, and only if
 * nothing of that request could be sent or received during the next lease.
 * Every exchange must have ended cleanly, every buffer must be empty, and the
 * socket must have no input. rg_gate_release() comes last: it ends the lease,
 * and fails if the kernel still holds unsent or unacknowledged bytes. The
 * buffers are then wiped. Two kinds of connection are never pooled: one on
 * which a call may have left state at the server (see call_attach()), and one
 * to a host that matched a wildcard.
 *
 * A pooled socket has no grant, so the gate lets it send no data, not even a
 * reply to an HTTP/2 PING. Any input or EOF therefore closes it, as does a
 * timeout.
 *
 * Reuse follows the order in callout.h. The new request's records are flushed,
 * the socket is checked for input once more, and a new grant is obtained, which
 * the kernel records for the new request. Only then is the connection linked to
 * the route. Each call on it records the endpoint and the certificate digests
 * that were saved at the handshake, so the user's report identifies the server
 * just as it does for a new connection.
 */
#include <linux/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "lib/net/tls.h"

#include "callout.h"

/*
 * The timer renews a connection's lease, or closes a connection that has been
 * connecting, pooled or unused for a full interval.
 */
#define TIMER_INTERVAL_SECONDS 30
#define MAX_POOLED 256
/* Above this many, a request's connections are closed as they become idle. */
#define UPSTREAMS_SOFT_LIMIT (2 * MAX_OPEN_CALLS)

struct upstream {
	struct peer peer; /* must be first */
	struct rg_stream stream;
	struct origin origin;
	struct rg_endpoint endpoint;
	struct certificate_digests certificates;
	struct route *route; /* NULL in the pool */
	LIST_ENTRY(upstream) link; /* in @route or in the pool */
	struct dial *dial; /* NULL once TCP is connected */
	struct event *timer;
	uint64_t exchange_count_at_timer; /* to detect an unused interval */
	bool pooling_disabled;
};

static LIST_HEAD(, upstream) pool;
static unsigned int pooled_count;

static struct upstream *get_upstream(struct peer *peer)
{
	return (struct upstream *)peer;
}

static void unlink_upstream(struct upstream *upstream)
{
	LIST_REMOVE(upstream, link);
	if (upstream->route)
		get_request_state(upstream->route->request)->upstream_count--;
	else
		pooled_count--;
}

/* Adds @upstream to @route, or to the pool if @route is NULL. */
static void link_upstream(struct upstream *upstream, struct route *route)
{
	upstream->route = route;
	upstream->peer.request = route ? route->request : NULL;
	if (route) {
		LIST_INSERT_HEAD(&route->upstreams, upstream, link);
		get_request_state(route->request)->upstream_count++;
	} else {
		LIST_INSERT_HEAD(&pool, upstream, link);
		pooled_count++;
	}
	rg_timer_set(upstream->timer, TIMER_INTERVAL_SECONDS * 1000);
}

static bool is_all_acknowledged(const struct rg_stream *stream)
{
	struct tcp_info info;
	socklen_t len = sizeof(info);

	return !getsockopt(stream->fd, IPPROTO_TCP, TCP_INFO, &info, &len) &&
	       !info.tcpi_unacked && !info.tcpi_notsent_bytes;
}

static void upstream_free(struct upstream *upstream)
{
	SSL *tls = upstream->stream.tls;

	/*
	 * After a normal close(), the kernel answers further data from the tool
	 * with a reset that belongs to no socket. The gate drops that, so the
	 * tool would keep sending. An abortive close sends the reset from this
	 * socket, which the gate allows. It discards unacknowledged output, so
	 * it is used only when there is none.
	 */
	if ((tls || upstream->peer.needs_reset) &&
	    is_all_acknowledged(&upstream->stream))
		rg_stream_set_abortive_close(&upstream->stream);
	/*
	 * The grant may have been released, so skip close_notify.
	 * SSL_SENT_SHUTDOWN keeps the TLS session resumable.
	 */
	if (tls)
		SSL_set_shutdown(tls, SSL_SENT_SHUTDOWN);
	unlink_upstream(upstream);
	dial_free(upstream->dial);
	peer_stop(&upstream->peer);
	rg_stream_close(&upstream->stream);
	event_free(upstream->timer);
	explicit_bzero(upstream, sizeof(*upstream));
	free(upstream);
}

static void fail_dial(struct upstream *upstream, int error)
{
	struct route *route = upstream->route;

	upstream_free(upstream);
	route_finish_dial(route, NULL, error);
}

static const struct protocol *
get_negotiated_protocol(const struct upstream *upstream)
{
	const uint8_t *name;
	unsigned int len;

	if (!upstream->stream.tls)
		return upstream->origin.http_versions == VERSIONS_HTTP2 ?
			       &http2 :
			       &http1;
	SSL_get0_alpn_selected(upstream->stream.tls, &name, &len);
	return rg_span_equal_str(RG_SPAN(name, len), http2.name) ? &http2 :
								   &http1;
}

/*
 * Passes the connection to its route only when the TLS handshake is complete,
 * so no call is sent before the tool's certificate has been verified.
 */
static void advance_handshake(struct upstream *upstream)
{
	struct rg_stream *stream = &upstream->stream;

	if (stream->tls)
		rg_stream_fill(stream);
	if (stream->eof) {
		fail_dial(upstream, peer_get_error(&upstream->peer));
	} else if (!stream->tls || SSL_is_init_finished(stream->tls)) {
		peer_start(&upstream->peer, get_negotiated_protocol(upstream));
		peer_schedule(&upstream->peer);
		route_finish_dial(upstream->route, &upstream->peer, 0);
	}
}

/* False if the socket has data, an EOF or an error pending. */
static bool has_no_input(const struct upstream *upstream)
{
	return recv(upstream->stream.fd, &(char){ 0 }, 1, MSG_PEEK) < 0 &&
	       errno == EAGAIN;
}

static void serve_leased_upstream(struct upstream *upstream)
{
	struct peer *peer = &upstream->peer;

	peer->protocol->receive(peer);
	peer_flush(peer);
	calls_advance(peer);
	peer_flush(peer);
	route_schedule(upstream->route);
	if (LIST_EMPTY(&peer->exchanges) &&
	    (peer->is_closing ||
	     get_request_state(peer->request)->upstream_count >
		     UPSTREAMS_SOFT_LIMIT))
		upstream_free(upstream);
}

static void serve_upstream(struct peer *peer)
{
	struct upstream *upstream = get_upstream(peer);

	if (!upstream->route) {
		if (!has_no_input(upstream))
			upstream_free(upstream);
	} else if (peer->protocol) {
		serve_leased_upstream(upstream);
	} else if (!upstream->dial) {
		advance_handshake(upstream);
	}
}

static void on_stream_event(void *upstream)
{
	serve_upstream(upstream);
}

/* Starts or renews @request's lease on the connection. */
static int grant_upstream(const struct upstream *upstream,
			  const struct egress_request *request)
{
	return dial_grant_socket(request, RELGATE_CLASS_TOOL,
				 upstream->stream.fd, &upstream->endpoint);
}

static void on_timer(evutil_socket_t fd, short events, void *arg)
{
	struct upstream *upstream = arg;
	struct peer *peer = &upstream->peer;

	if (upstream->dial && dial_test_and_clear_stalled(upstream->dial)) {
		rg_timer_set(upstream->timer, TIMER_INTERVAL_SECONDS * 1000);
	} else if (!peer->protocol) {
		fail_dial(upstream,
			  rg_set_error(-ETIMEDOUT,
				       "no connection after %d seconds",
				       TIMER_INTERVAL_SECONDS));
	} else if (!upstream->route || (LIST_EMPTY(&peer->exchanges) &&
					upstream->exchange_count_at_timer ==
						peer->total_exchange_count)) {
		upstream_free(upstream);
	} else {
		/* On failure the lease expires, and the socket reports it. */
		grant_upstream(upstream, peer->request);
		upstream->exchange_count_at_timer = peer->total_exchange_count;
		rg_timer_set(upstream->timer, TIMER_INTERVAL_SECONDS * 1000);
	}
}

/*
 * A TLS session contains the host name, so it is shared between requests only
 * if the policy names that host.
 */
static struct tls_session *get_tls_session(struct route *route)
{
	struct tool *tool = route->origin.tool;

	return tool_has_fixed_host(tool) ? &tool->session : &route->session;
}

/* Caches @session for resumption. Returning 1 keeps OpenSSL's reference. */
static int on_new_session(SSL *tls, SSL_SESSION *session)
{
	const struct upstream *upstream = SSL_get_app_data(tls);
	struct tls_session *cached = get_tls_session(upstream->route);

	SSL_SESSION_free(cached->state);
	*cached = (struct tls_session){ session, upstream->certificates };
	return 1;
}

static bool digest_certificate(uint8_t digest[RG_DIGEST_SIZE],
			       const X509 *certificate)
{
	return certificate &&
	       X509_digest(certificate, EVP_sha256(), digest, NULL);
}

/*
 * Verifies the chain and saves the digests of its leaf and trust anchor. The
 * anchor is the first trusted certificate, which is not always the last: a
 * pinned leaf is followed by whatever else the server sent.
 */
static int verify_chain(X509_STORE_CTX *store, void *unused)
{
	struct upstream *upstream = SSL_get_app_data(X509_STORE_CTX_get_ex_data(
		store, SSL_get_ex_data_X509_STORE_CTX_idx()));
	struct certificate_digests *digests = &upstream->certificates;

	return X509_verify_cert(store) == 1 &&
	       digest_certificate(digests->leaf,
				  X509_STORE_CTX_get0_cert(store)) &&
	       digest_certificate(
		       digests->root,
		       sk_X509_value(X509_STORE_CTX_get0_chain(store),
				     X509_STORE_CTX_get_num_untrusted(store)));
}

void upstream_init_tls(SSL_CTX *tls)
{
	SSL_CTX_set_session_cache_mode(
		tls, SSL_SESS_CACHE_CLIENT | SSL_SESS_CACHE_NO_INTERNAL_STORE);
	SSL_CTX_sess_set_new_cb(tls, on_new_session);
	SSL_CTX_set_cert_verify_callback(tls, verify_chain, NULL);
}

static void start_tls(struct upstream *upstream)
{
	const struct origin *origin = &upstream->origin;
	const char *alpn = origin->http_versions == VERSIONS_ANY ?
				   ALPN_HTTP2_OR_HTTP1 :
				   ALPN_HTTP1;
	const struct tls_session *session = get_tls_session(upstream->route);
	SSL *tls = SSL_new(origin->tool->tls);

	/* If the tool declines to resume, verify_chain() overwrites these. */
	upstream->certificates = session->certificates;
	if (!tls || !rg_tls_expect_host(tls, &origin->url) ||
	    SSL_set_alpn_protos(tls, (const uint8_t *)alpn, strlen(alpn)) ||
	    !SSL_set_session(tls, session->state) ||
	    !SSL_set_app_data(tls, upstream))
		rg_die("cannot start TLS");
	SSL_set_connect_state(tls);
	rg_stream_start_tls(&upstream->stream, tls);
}

static void on_dial_result(void *user_data, int fd,
			   const struct rg_endpoint *endpoint)
{
	struct upstream *upstream = user_data;

	if (fd < 0) {
		fail_dial(upstream, fd);
		return;
	}
	upstream->endpoint = *endpoint;
	rg_timer_set(upstream->timer, TIMER_INTERVAL_SECONDS * 1000);
	dial_free(upstream->dial);
	upstream->dial = NULL;
	rg_stream_open(&upstream->stream, current_process.base, fd,
		       on_stream_event, upstream);
	if (upstream->origin.url.tls)
		start_tls(upstream);
	advance_handshake(upstream);
}

void upstream_dial(struct route *route)
{
	struct upstream *upstream = rg_zalloc(sizeof(*upstream));

	upstream->peer.stream = &upstream->stream;
	upstream->peer.is_tool = true;
	upstream->peer.serve = serve_upstream;
	upstream->origin = route->origin;
	upstream->timer = process_new_event(on_timer, upstream);
	link_upstream(upstream, route);
	upstream->dial = dial_start(route->request, &route->addresses,
				    route->origin.url.port, on_dial_result,
				    upstream);
}

/*
 * Leases a pooled connection to @route's request, and opens an exchange on it.
 */
static struct exchange *open_pooled_exchange(struct route *route)
{
	struct upstream *upstream, *next;
	int err;

	for (upstream = LIST_FIRST(&pool); upstream; upstream = next) {
		next = LIST_NEXT(upstream, link);
		if (!origin_equal(&upstream->origin, &route->origin))
			continue;
		if (!egress_flush_records(route->request))
			return NULL;
		err = has_no_input(upstream) ?
			      grant_upstream(upstream, route->request) :
			      -ECONNRESET;
		/* A full ring or a closed request leaves the socket usable. */
		if (err == -ENOBUFS || err == -ESRCH)
			return NULL;
		if (err) {
			upstream_free(upstream);
			continue;
		}
		unlink_upstream(upstream);
		link_upstream(upstream, route);
		return upstream->peer.protocol->open(&upstream->peer);
	}
	return NULL;
}

struct exchange *upstreams_open_exchange(struct route *route)
{
	struct upstream *upstream;

	LIST_FOREACH(upstream, &route->upstreams, link) {
		struct peer *peer = &upstream->peer;
		struct exchange *exchange =
			peer->protocol ? peer->protocol->open(peer) : NULL;

		if (exchange)
			return exchange;
	}
	return open_pooled_exchange(route);
}

void upstreams_schedule(struct route *route)
{
	struct upstream *upstream;

	LIST_FOREACH(upstream, &route->upstreams, link)
		peer_schedule(&upstream->peer);
}

bool upstreams_are_idle(const struct route *route)
{
	const struct upstream *upstream;

	LIST_FOREACH(upstream, &route->upstreams, link)
		if (!LIST_EMPTY(&upstream->peer.exchanges))
			return false;
	return true;
}

const struct rg_endpoint *upstream_get_endpoint(struct peer *peer)
{
	return &get_upstream(peer)->endpoint;
}

const struct certificate_digests *upstream_get_certificates(struct peer *peer)
{
	return peer->stream->tls ? &get_upstream(peer)->certificates : NULL;
}

void upstream_disable_pooling(struct peer *peer)
{
	get_upstream(peer)->pooling_disabled = true;
}

/* Checks the conditions for pooling. If all hold, ends the lease. */
static bool try_release_to_pool(struct upstream *upstream)
{
	struct peer *peer = &upstream->peer;
	const struct rg_stream *stream = &upstream->stream;

	if (!peer->protocol || upstream->pooling_disabled ||
	    pooled_count >= MAX_POOLED)
		return false;
	/*
	 * Reuse needs no lookup, so a report without one would reveal that
	 * another user had called the same host.
	 */
	if (!tool_has_fixed_host(upstream->origin.tool))
		return false;
	return peer->protocol->prepare_for_pool(peer) && !peer->is_closing &&
	       !stream->hangup && !stream->in.len && !stream->out.len &&
	       !(stream->tls && SSL_has_pending(stream->tls)) &&
	       has_no_input(upstream) && !rg_gate_release(stream->fd);
}

void upstreams_release(struct route *route)
{
	struct upstream *upstream;

	while ((upstream = LIST_FIRST(&route->upstreams))) {
		if (!try_release_to_pool(upstream)) {
			upstream_free(upstream);
			continue;
		}
		/* rg_buf_free() wipes the request's data from the buffers. */
		rg_buf_free(&upstream->stream.in);
		rg_buf_free(&upstream->stream.out);
		if (upstream->stream.tls)
			SSL_free_buffers(upstream->stream.tls);
		unlink_upstream(upstream);
		link_upstream(upstream, NULL);
	}
}
