// SPDX-License-Identifier: Apache-2.0
/*
 * A connection from the app. It carries HTTP proxy requests, or one CONNECT
 * tunnel that callout terminates in order to read the requests inside.
 */
#include <stdlib.h>
#include <string.h>

#include "callout.h"

#define TLS_HANDSHAKE_RECORD 0x16
#define HTTP2_PREFACE "PRI * HTTP/2"
/*
 * After EOF from the app, which may only have shut down its sending side, a
 * call is abandoned once it has made no progress for this long.
 */
#define HALF_CLOSED_TIMEOUT_MS (10 * 1000)

struct client {
	struct egress_client base;
	struct peer peer;
	struct event *half_closed_timer;
	bool is_tunnel_recorded; /* as a call or as a refusal */
	char *authority; /* CONNECT's target; NULL outside a tunnel */
	struct rg_url tunnel; /* assumed https until the first byte arrives */
};

const size_t client_size = sizeof(struct client);

static void record_tunnel_refusal(struct client *client)
{
	if (!client->is_tunnel_recorded)
		record_refusal(client->base.request,
			       rg_span_from_str("CONNECT"),
			       rg_span_from_str(client->authority));
	client->is_tunnel_recorded = true;
}

bool client_check_server_name(struct client *client, const char *name)
{
	RG_CLEANUP(rg_url_free) struct rg_url server_name_url = { 0 };

	if (!strcmp(name, client->tunnel.host) ||
	    (!rg_url_parse_authority(&server_name_url, true,
				     rg_span_from_str(name)) &&
	     !strcmp(server_name_url.host, client->tunnel.host)))
		return true;
	rg_set_error(-EPERM, "CONNECT names %s, but the TLS handshake names %s",
		     client->tunnel.host, name);
	record_tunnel_refusal(client);
	return false;
}

/*
 * Accepts any well-formed CONNECT, since the tunnel ends in callout. The policy
 * is applied to the requests inside: HTTP clients hide the body of a refused
 * CONNECT, whereas a refusal inside shows the app the reason and records the
 * full URL.
 */
static void open_tunnel(struct client *client, struct exchange *exchange,
			const struct rg_head *head)
{
	const struct rg_head response = { .status = 200,
					  .length = RG_LENGTH_NO_BODY };
	int err = rg_url_parse_authority(&client->tunnel, true, head->target);

	if (err) {
		call_refuse(exchange, head, NULL, err);
		return;
	}
	client->authority = rg_span_dup(head->target);
	exchange_write(exchange,
		       &(struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
						  .head = &response });
	exchange_close(exchange);
	peer_stop(&client->peer);
	client->peer.is_closing = false;
}

static void start_tls(struct client *client)
{
	struct tool *tool =
		tools_match(client->base.request, NULL, &client->tunnel);

	rg_stream_start_tls(&client->base.stream,
			    authority_create_tls_server(client, &client->tunnel,
							tool));
}

/*
 * Starts TLS if the tunnel's first byte is a handshake record, then identifies
 * the HTTP version from the plaintext. Returns NULL if more input is needed.
 */
static const struct protocol *detect_protocol(struct client *client)
{
	struct rg_stream *stream = &client->base.stream;
	const size_t len = strlen(HTTP2_PREFACE);

	if (!stream->in.len)
		return NULL;
	if (!stream->tls && stream->in.data[0] == TLS_HANDSHAKE_RECORD) {
		start_tls(client);
		return NULL;
	}
	if (memcmp(stream->in.data, HTTP2_PREFACE,
		   stream->in.len < len ? stream->in.len : len))
		return &http1;
	return stream->in.len < len ? NULL : &http2;
}

/* Sends the response to CONNECT, then starts the protocol once it is known. */
static void start_tunnel_protocol(struct client *client)
{
	struct rg_stream *stream = &client->base.stream;
	const struct protocol *protocol;

	if (!rg_stream_flush(stream))
		return;
	while (!(protocol = detect_protocol(client)) && rg_stream_fill(stream))
		continue;
	if (!protocol) {
		client->peer.is_closing = stream->eof;
		return;
	}
	/* Parse again, now that the scheme is known. */
	rg_url_free(&client->tunnel);
	rg_url_parse_authority(&client->tunnel, stream->tls,
			       rg_span_from_str(client->authority));
	peer_start(&client->peer, protocol);
}

/* Starts or refuses each pending request. True if one opened a tunnel. */
static bool accept_requests(struct client *client)
{
	const struct rg_url *tunnel = client->authority ? &client->tunnel :
							  NULL;
	struct peer *peer = &client->peer;
	const struct rg_head *head;
	struct exchange *exchange;
	int err;

	while (egress_has_capacity(peer->request) &&
	       (exchange = peer->protocol->accept(peer, &head, &err))) {
		if (err) {
			call_refuse(exchange, head, tunnel, err);
		} else if (!tunnel &&
			   rg_span_equal_str(head->method, "CONNECT")) {
			open_tunnel(client, exchange, head);
			if (!peer->protocol)
				return true;
		} else {
			call_start(exchange, head, tunnel);
		}
		/* A call or refusal inside a tunnel also records the tunnel. */
		client->is_tunnel_recorded = tunnel;
	}
	return false;
}

static void abandon_calls(struct client *client)
{
	const struct exchange *exchange;

	while ((exchange = LIST_FIRST(&client->peer.exchanges)))
		call_abandon(exchange->call);
}

static void on_half_closed_timeout(evutil_socket_t fd, short events, void *arg)
{
	struct client *client = arg;
	const struct exchange *exchange = LIST_FIRST(&client->peer.exchanges);

	if (!exchange)
		return;
	if (call_test_and_clear_progress(exchange->call))
		rg_timer_set(client->half_closed_timer, HALF_CLOSED_TIMEOUT_MS);
	else
		egress_client_close(&client->base);
}

/*
 * Shuts the connection down; returns true while it must stay open. Input is
 * discarded until EOF, because close() with unread input sends a reset, which
 * could destroy the response before the app reads it.
 */
static bool advance_shutdown(struct client *client)
{
	struct rg_stream *stream = &client->base.stream;

	if (stream->error)
		return false;
	if (client->peer.needs_reset && rg_stream_flush(stream)) {
		rg_stream_set_abortive_close(stream);
		return false;
	}
	if (client->peer.needs_reset || !rg_stream_shutdown(stream))
		return true;
	rg_stream_discard(stream);
	return !stream->eof;
}

/* Flushes output and arms the timeout. Returns false to close the client. */
static bool flush_client(struct client *client)
{
	const struct rg_stream *stream = &client->base.stream;
	struct peer *peer = &client->peer;

	peer_flush(peer);
	if (LIST_EMPTY(&peer->exchanges)) {
		if (peer->is_closing)
			return advance_shutdown(client);
		/* If stalled, unread requests must still be recorded. */
		return !stream->error || peer->request->stalled;
	}
	if (stream->hangup && !client->half_closed_timer)
		client->half_closed_timer =
			process_new_event(on_half_closed_timeout, client);
	if (stream->hangup && !evtimer_pending(client->half_closed_timer, NULL))
		rg_timer_set(client->half_closed_timer, HALF_CLOSED_TIMEOUT_MS);
	return true;
}

static void serve_client(struct peer *peer)
{
	struct client *client = peer->stream->user_data;

	do {
		if (!peer->protocol && !peer->is_closing)
			start_tunnel_protocol(client);
		if (!peer->protocol)
			break;
		peer->protocol->receive(peer);
		peer_flush(peer);
		calls_advance(peer);
	} while (accept_requests(client));
	if (!flush_client(client))
		egress_client_close(&client->base);
}

void client_advance(struct egress_client *base)
{
	struct client *client = (struct client *)base;
	struct peer *peer = &client->peer;

	if (!peer->stream) {
		peer->stream = &base->stream;
		peer->request = base->request;
		peer->serve = serve_client;
		peer_start(peer, &http1);
	}
	serve_client(peer);
}

/*
 * Records a tunnel that carried no request, if no tool allows its origin or the
 * app abandoned the TLS handshake. The user should see either attempt.
 */
static void record_unused_tunnel(struct client *client)
{
	const struct rg_stream *stream = &client->base.stream;
	struct rg_url http_url = client->tunnel;

	http_url.tls = false;
	if (!tools_match(client->base.request, NULL, &http_url) &&
	    !tools_match(client->base.request, NULL, &client->tunnel)) {
		record_tunnel_refusal(client);
	} else if (stream->tls && !client->peer.protocol) {
		rg_set_error(
			-EPROTO,
			"the app disconnected after receiving relgate's certificate. Calls are recorded, so the app cannot pin a certificate or use its own CAs: have it trust $SSL_CERT_FILE");
		record_tunnel_refusal(client);
	}
}

void client_release(struct egress_client *base)
{
	struct client *client = (struct client *)base;

	abandon_calls(client);
	if (client->authority && !client->is_tunnel_recorded)
		record_unused_tunnel(client);
	peer_stop(&client->peer);
	if (client->half_closed_timer)
		event_free(client->half_closed_timer);
	rg_url_free(&client->tunnel);
	free(client->authority);
}
