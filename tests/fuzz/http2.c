// SPDX-License-Identifier: Apache-2.0
/*
 * Feeds the input to callout's HTTP/2 code, first as an app and then as a tool.
 * An accepted request must have the same meaning when written as HTTP/1.1.
 */
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "callout/fields.c" /* NOLINT(bugprone-suspicious-include) */
#include "callout/http2.c" /* NOLINT(bugprone-suspicious-include) */
#include "callout/peer.c" /* NOLINT(bugprone-suspicious-include) */
#include "fuzz.h"

#define CHUNK_SIZE 64
#define TOOL_CALL_COUNT 2

static const struct rg_head response_head = { .status = 200,
					      .length = RG_LENGTH_STREAMED };

static void ignore_event(void *user_data)
{
}

/*
 * A head that parsed as a different request, or as two, would let an app send a
 * call that is not recorded.
 */
static void check_http1_round_trip(const struct rg_head *head)
{
	rg_autobuf struct rg_buf serialized = { 0 }, unused = { 0 };
	struct rg_http *client = rg_http_new_client(&serialized);
	struct rg_http *server = rg_http_new_server(&unused);
	struct rg_message_part part = { .kind = RG_MESSAGE_PART_HEAD,
					.head = head };

	if (!rg_http_write(client, &part) &&
	    !rg_http_read(server, &serialized, false, &part)) {
		assert(part.kind == RG_MESSAGE_PART_HEAD && !serialized.len);
		assert(rg_span_equal(part.head->method, head->method));
		assert(rg_span_equal(part.head->target, head->target));
		assert(part.head->length == head->length);
	}
	rg_http_free(server);
	rg_http_free(client);
}

static void write_part(struct exchange *exchange,
		       enum rg_message_part_kind kind,
		       const struct rg_head *head)
{
	exchange_write(exchange,
		       &(struct rg_message_part){ .kind = kind, .head = head });
}

/* Echoes an app's body and trailers. Returns false once the exchange ends. */
static bool read_parts(struct exchange *exchange)
{
	struct rg_message_part part;

	while (!exchange_read(exchange, &part)) {
		if (part.kind == RG_MESSAGE_PART_NONE)
			return !exchange_get_write_error(exchange);
		if (!exchange->peer->is_tool)
			exchange_write(exchange, &part);
		if (part.kind == RG_MESSAGE_PART_END)
			break;
	}
	return false;
}

static void serve_peer(struct peer *peer)
{
	struct exchange *exchange, *next;
	const struct rg_head *head;
	int err;

	http2.receive(peer);
	while (!peer->is_tool && (exchange = http2.accept(peer, &head, &err))) {
		if (err) {
			exchange_refuse(exchange, 400);
			exchange_close(exchange);
		} else {
			check_http1_round_trip(head);
			write_part(exchange, RG_MESSAGE_PART_HEAD,
				   &response_head);
		}
	}
	for (exchange = LIST_FIRST(&peer->exchanges); exchange;
	     exchange = next) {
		next = LIST_NEXT(exchange, link);
		if (!read_parts(exchange))
			exchange_close(exchange);
	}
	while (http2.transmit(peer))
		peer->stream->out.len = 0;
	peer->stream->out.len = 0;
}

static void call_tool(struct peer *peer)
{
	const struct rg_header host = { rg_span_from_str("host"),
					rg_span_from_str("a") };
	const struct rg_head request_head = { .method = rg_span_from_str("GET"),
					      .target = rg_span_from_str("/"),
					      .headers = &host,
					      .header_count = 1,
					      .length = RG_LENGTH_NO_BODY };
	struct exchange *exchange = http2.open(peer);

	write_part(exchange, RG_MESSAGE_PART_HEAD, &request_head);
	write_part(exchange, RG_MESSAGE_PART_END, &no_trailers);
}

static void run_session(bool is_tool, struct rg_span input, int fd)
{
	struct callout_request_state request_state = { 0 };
	struct egress_request request = { .state = &request_state };
	struct rg_stream stream = { 0 };
	struct peer peer = { .stream = &stream,
			     .request = &request,
			     .is_tool = is_tool,
			     .serve = serve_peer };

	rg_stream_open(&stream, current_process.base, fd, ignore_event, NULL);
	peer_start(&peer, &http2);
	for (int i = 0; is_tool && i < TOOL_CALL_COUNT; i++)
		call_tool(&peer);
	rg_buf_append_str(&stream.in, is_tool ? "" : NGHTTP2_CLIENT_MAGIC);
	for (size_t len = 0; len || input.len;
	     len = MIN(input.len, CHUNK_SIZE)) {
		rg_buf_append(&stream.in, RG_SPAN(input.data, len));
		input = RG_SPAN(input.data + len, input.len - len);
		peer_schedule(&peer);
		serve_scheduled_peers(-1, 0, NULL);
	}
	while (!LIST_EMPTY(&peer.exchanges))
		exchange_close(LIST_FIRST(&peer.exchanges));
	peer_stop(&peer);
	rg_stream_close(&stream);
	assert(!request_state.app_stream_count);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static int idle_fds[2];

	if (!current_process.base) {
		current_process.base = event_base_new();
		peer_init();
		if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0,
			       idle_fds))
			rg_die("cannot make a socket: %m");
	}
	run_session(false, RG_SPAN(data, size), dup(idle_fds[0]));
	run_session(true, RG_SPAN(data, size), dup(idle_fds[0]));
	return 0;
}
