// SPDX-License-Identifier: Apache-2.0
/*
 * Bypass: sends a buffered request to the worker that the proxy chose, and
 * interleaves the frames from proxy and worker into one response.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "gateway.h"

/* Slightly longer than a worker waits for the proxy's call. */
#define JOIN_TIMEOUT_MS (35 * 1000)

struct bypass {
	struct client *client;
	struct rg_buf payload;
	size_t buffered_bytes; /* included in total_buffered_bytes */
	bool routed;
	struct call worker;
	bool payload_sent;
	/* Incomplete frames: only whole ones can be interleaved. */
	struct rg_buf from_proxy;
	struct rg_buf from_worker;
};

uint64_t bypass_limit = (uint64_t)BYPASS_LIMIT_MIB << 20;
static uint64_t total_buffered_bytes;

struct bypass *bypass_new(struct client *client)
{
	struct bypass *bypass = rg_zalloc(sizeof(*bypass));

	bypass->client = client;
	return bypass;
}

static void free_payload(struct bypass *bypass)
{
	rg_buf_free(&bypass->payload);
	total_buffered_bytes -= bypass->buffered_bytes;
	bypass->buffered_bytes = 0;
}

void bypass_free(struct bypass *bypass)
{
	if (!bypass)
		return;
	free_payload(bypass);
	call_close(&bypass->worker);
	rg_buf_free(&bypass->from_proxy);
	rg_buf_free(&bypass->from_worker);
	free(bypass);
}

unsigned int bypass_buffer_request(struct bypass *bypass, struct rg_span bytes)
{
	if (bypass->buffered_bytes + bytes.len > bypass_limit)
		return rg_set_error(
			413,
			"the gateway holds up to %llu MiB of a request for a bypass; send the request without --bypass",
			(unsigned long long)(bypass_limit >> 20));
	if (total_buffered_bytes + bytes.len > BYPASS_PAYLOADS * bypass_limit)
		return rg_set_error(
			503,
			"the gateway has no room for a bypass now; retry later");
	rg_buf_append(&bypass->payload, bytes);
	bypass->buffered_bytes += bytes.len;
	total_buffered_bytes += bytes.len;
	return 0;
}

void bypass_move_proxy_frames(struct bypass *bypass, struct rg_buf *out)
{
	struct rg_buf *payload = &bypass->payload;
	struct rg_span frame;

	while (rg_frame_peek(rg_buf_to_span(payload), RG_FRAME_MAX, &frame) >
		       0 &&
	       frame.len && frame.data[0] != RG_FRAME_BYPASS) {
		rg_frame_append(out, frame);
		rg_frame_pop(payload, &frame);
	}
}

/*
 * A failure is not reported here: the worker and the proxy report it to the
 * device.
 */
static void connect_to_worker(struct bypass *bypass, struct rg_span frame)
{
	rg_autobuf struct rg_buf first_frame = {};
	struct call_request request = {
		.path = RG_PATH_BYPASS,
		.is_streamed = true,
		.timeout_ms = JOIN_TIMEOUT_MS,
	};
	struct rg_route route;
	struct node *node;

	if (bypass->routed || rg_route_decode(&route, frame))
		return;
	bypass->routed = true;
	node = nodes_find(&route.worker);
	rg_frame_append(&first_frame, frame);
	request.body = rg_buf_to_span(&first_frame);
	if (node && !call_open(&bypass->worker, node, &request, client_advance,
			       bypass->client))
		rg_tcp_enable_keepalive(bypass->worker.stream.fd);
}

static int forward_frames(struct bypass *bypass, struct rg_buf *partial_frame,
			  struct rg_span bytes)
{
	struct rg_span frame;
	int ret;

	rg_buf_append(partial_frame, bytes);
	while ((ret = rg_frame_pop(partial_frame, &frame)) > 0) {
		if (frame.len && frame.data[0] == RG_FRAME_ROUTE)
			connect_to_worker(bypass, frame);
		else
			write_body(bypass->client->http,
				   RG_SPAN(frame.data - sizeof(uint32_t),
					   frame.len + sizeof(uint32_t)));
	}
	if (!partial_frame->len)
		rg_buf_free(partial_frame);
	return ret;
}

int bypass_from_proxy(struct bypass *bypass, struct rg_span bytes)
{
	return forward_frames(bypass, &bypass->from_proxy, bytes);
}

static void send_payload(struct bypass *bypass)
{
	struct rg_buf *payload = &bypass->payload;
	struct call *worker = &bypass->worker;

	while (!bypass->payload_sent &&
	       rg_stream_has_capacity(&worker->stream)) {
		const size_t len =
			MIN(payload->len, (size_t)RG_STREAM_HIGH_WATER);

		write_body(worker->http, RG_SPAN(payload->data, len));
		rg_buf_consume(payload, len);
		if (payload->len)
			continue;
		rg_http_write(worker->http,
			      &(struct rg_message_part){
				      .kind = RG_MESSAGE_PART_END });
		free_payload(bypass);
		bypass->payload_sent = true;
	}
	rg_stream_flush(&worker->stream);
}

bool bypass_advance(struct bypass *bypass)
{
	struct call *worker = &bypass->worker;
	struct rg_message_part part;

	if (worker->node)
		send_payload(bypass);
	while (worker->node &&
	       rg_stream_has_capacity(&bypass->client->stream)) {
		const int ret = call_read(worker, &part);

		if (!ret)
			break;
		if (ret < 0 || worker->status != 200 ||
		    part.kind == RG_MESSAGE_PART_END ||
		    forward_frames(bypass, &bypass->from_worker, part.bytes))
			call_close(worker);
		else if (part.kind == RG_MESSAGE_PART_HEAD)
			call_clear_timeout(worker);
	}
	release_buffers(&worker->stream);
	return worker->node;
}
