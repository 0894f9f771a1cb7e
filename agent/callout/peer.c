// SPDX-License-Identifier: Apache-2.0
/* Scheduling, flushing and error responses, for both HTTP versions. */
#include <string.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "lib/base/text.h"

#include "peer.h"

#define GRPC_PERMISSION_DENIED "7"
#define GRPC_UNAVAILABLE "14"

const struct rg_head no_trailers;

static TAILQ_HEAD(, peer) run_queue = TAILQ_HEAD_INITIALIZER(run_queue);
static struct event *run_queue_event;

static void unschedule_peer(struct peer *peer)
{
	if (peer->scheduled)
		TAILQ_REMOVE(&run_queue, peer, run_queue_link);
	peer->scheduled = false;
}

/*
 * The loop terminates because only progress schedules a peer, and
 * rg_stream_fill() limits each stream's reads per event.
 */
static void serve_scheduled_peers(evutil_socket_t fd, short events,
				  void *unused)
{
	struct peer *peer;

	while ((peer = TAILQ_FIRST(&run_queue))) {
		unschedule_peer(peer);
		peer->serve(peer);
	}
}

void peer_init(void)
{
	run_queue_event = process_new_event(serve_scheduled_peers, NULL);
}

void peer_schedule(struct peer *peer)
{
	if (peer->scheduled)
		return;
	if (TAILQ_EMPTY(&run_queue))
		event_active(run_queue_event, 0, 0);
	TAILQ_INSERT_TAIL(&run_queue, peer, run_queue_link);
	peer->scheduled = true;
}

void peer_start(struct peer *peer, const struct protocol *protocol)
{
	peer->protocol = protocol;
	peer->is_closing = false;
	protocol->start(peer);
}

void peer_stop(struct peer *peer)
{
	if (peer->protocol)
		peer->protocol->stop(peer);
	peer->protocol = NULL;
	unschedule_peer(peer);
}

void peer_flush(struct peer *peer)
{
	const struct protocol *protocol = peer->protocol;
	bool has_more;

	do {
		has_more = protocol && protocol->transmit &&
			   protocol->transmit(peer);
		if (!peer->stream->out.len)
			return;
		/* No record, no packet: see callout.h. */
		if (peer->is_tool && !egress_flush_records(peer->request))
			return;
	} while (rg_stream_flush(peer->stream) && has_more);
}

int peer_get_error(const struct peer *peer)
{
	const struct rg_stream *stream = peer->stream;
	const long verify_result =
		stream->tls ? SSL_get_verify_result(stream->tls) : X509_V_OK;

	if (verify_result != X509_V_OK)
		return rg_set_error(
			-EKEYREJECTED,
			"the tool's certificate is not trusted: %s (a private issuer goes in the tool's 'ca')",
			X509_verify_cert_error_string(verify_result));
	if (stream->tls_error)
		return rg_set_error(
			-EPROTO, "TLS failed: %s",
			ERR_reason_error_string(stream->tls_error) ?:
				"unknown error");
	if (stream->error && stream->error != -ECONNRESET)
		return rg_set_error(stream->error, "%s",
				    strerror(-stream->error));
	return rg_set_error(-ECONNRESET,
			    "the connection was closed unexpectedly");
}

struct exchange *exchange_begin(struct exchange *exchange)
{
	LIST_INSERT_HEAD(&exchange->peer->exchanges, exchange, link);
	exchange->peer->total_exchange_count++;
	return exchange;
}

int exchange_write(struct exchange *exchange,
		   const struct rg_message_part *part)
{
	peer_schedule(exchange->peer);
	return exchange->peer->protocol->write(exchange, part);
}

/* Returns whether under @limit bytes are unsent, flushing first if needed. */
static bool flush_to_below(struct exchange *exchange, size_t limit)
{
	const struct protocol *protocol = exchange->peer->protocol;

	if (protocol->get_unsent_size(exchange) < limit)
		return true;
	peer_flush(exchange->peer);
	return protocol->get_unsent_size(exchange) < limit;
}

bool exchange_has_capacity(struct exchange *exchange)
{
	return flush_to_below(exchange, RG_STREAM_HIGH_WATER);
}

bool exchange_is_flushed(struct exchange *exchange)
{
	return flush_to_below(exchange, 1);
}

static void write_response(struct exchange *exchange,
			   const struct rg_head *head, struct rg_span body)
{
	const struct rg_message_part parts[] = {
		{ .kind = RG_MESSAGE_PART_HEAD, .head = head },
		{ .kind = RG_MESSAGE_PART_BODY, .bytes = body },
		{ .kind = RG_MESSAGE_PART_END, .head = &no_trailers },
	};

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		if (exchange_write(exchange, &parts[i]))
			return;
}

/* A gRPC client ignores the body, so @reason goes in grpc-message. */
static void refuse_grpc(struct exchange *exchange, unsigned int status,
			struct rg_span reason)
{
	rg_autobuf struct rg_buf message = { 0 };
	struct rg_header headers[] = {
		{ rg_span_from_str("content-type"),
		  rg_span_from_str(GRPC_TYPE) },
		{ rg_span_from_str("grpc-status"),
		  rg_span_from_str(status == 403 ? GRPC_PERMISSION_DENIED :
						   GRPC_UNAVAILABLE) },
		{ .name = rg_span_from_str("grpc-message") },
	};
	const struct rg_head head = {
		.status = 200,
		.headers = headers,
		.header_count = ARRAY_SIZE(headers),
		.length = RG_LENGTH_NO_BODY,
	};

	for (size_t i = 0; i < reason.len; i++) {
		const uint8_t byte = reason.data[i];

		rg_buf_printf(&message,
			      byte == '%' || byte > '~' ? "%%%02X" : "%c",
			      byte);
	}
	headers[2].value = rg_buf_to_span(&message);
	write_response(exchange, &head, RG_SPAN(NULL, 0));
}

void exchange_refuse(struct exchange *exchange, unsigned int status)
{
	rg_autobuf struct rg_buf text = { 0 };
	const struct rg_header type = {
		.name = rg_span_from_str("content-type"),
		.value = rg_span_from_str("text/plain; charset=utf-8"),
	};
	struct rg_head head = {
		.status = status,
		.headers = &type,
		.header_count = 1,
	};

	rg_buf_append_str(&text, "relgate: ");
	rg_buf_append_escaped(&text, rg_span_from_str(rg_get_error()));
	if (exchange->is_grpc) {
		refuse_grpc(exchange, status, rg_buf_to_span(&text));
		return;
	}
	rg_buf_append_str(&text, "\n");
	head.length = (int64_t)text.len;
	write_response(exchange, &head, rg_buf_to_span(&text));
}

void exchange_close(struct exchange *exchange)
{
	LIST_REMOVE(exchange, link);
	exchange->call = NULL;
	peer_schedule(exchange->peer);
	exchange->peer->protocol->close(exchange);
}
