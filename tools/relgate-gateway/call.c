// SPDX-License-Identifier: Apache-2.0
/* HTTP requests to nodes, and I/O helpers for all connections. */
#include <string.h>
#include <sys/param.h>

#include "gateway.h"

#define REFUSAL_MAX 300

uint64_t get_monotonic_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void release_buffers(struct rg_stream *stream)
{
	if (!stream->in.len)
		rg_buf_free(&stream->in);
	if (!stream->out.len)
		rg_buf_free(&stream->out);
}

int read_http(struct rg_http *http, struct rg_stream *stream,
	      struct rg_message_part *part)
{
	int err;

	do {
		err = rg_http_read(http, &stream->in, stream->eof, part);
	} while (!err && part->kind == RG_MESSAGE_PART_NONE &&
		 rg_stream_fill(stream));
	if (err && stream->error)
		return rg_set_error(stream->error, "%s",
				    strerror(-stream->error));
	return err ?: part->kind != RG_MESSAGE_PART_NONE;
}

void write_body(struct rg_http *http, struct rg_span bytes)
{
	rg_http_write(http,
		      &(struct rg_message_part){ .kind = RG_MESSAGE_PART_BODY,
						 .bytes = bytes });
}

static void on_timeout(evutil_socket_t fd, short events, void *user_data)
{
	struct call *call = user_data;

	call->timed_out = true;
	rg_stream_wake(&call->stream);
}

static void write_request(struct call *call, const struct call_request *request)
{
	const bool is_post = request->body.len;
	const struct rg_header headers[] = {
		{ rg_span_from_str("host"),
		  rg_span_from_str(rg_endpoint_format(RG_ADDRESS_TEXT,
						      &call->node->endpoint)) },
		{ rg_span_from_str("content-type"),
		  rg_span_from_str(RG_CHANNEL_TYPE) },
	};
	const struct rg_head head = {
		.method = rg_span_from_str(is_post ? "POST" : "GET"),
		.target = rg_span_from_str(request->path),
		.headers = headers,
		.header_count = is_post ? 2 : 1,
		.length = request->is_streamed ? RG_LENGTH_STREAMED :
			  is_post	       ? (int64_t)request->body.len :
						 RG_LENGTH_NO_BODY,
	};
	const struct rg_message_part parts[] = {
		{ .kind = RG_MESSAGE_PART_HEAD, .head = &head },
		{ .kind = RG_MESSAGE_PART_BODY, .bytes = request->body },
		{ .kind = request->is_streamed ? RG_MESSAGE_PART_NONE :
						 RG_MESSAGE_PART_END },
	};

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		rg_http_write(call->http, &parts[i]);
}

int call_open(struct call *call, struct node *node,
	      const struct call_request *request, void (*wake)(void *user_data),
	      void *user_data)
{
	const int fd = rg_tcp_create_socket(&node->endpoint);

	if (fd < 0)
		return fd;
	*call = (struct call){
		.node = node,
		.http = rg_http_new_client(&call->stream.out),
		.timer = evtimer_new(event_loop, on_timeout, call),
	};
	node->call_count++;
	rg_timer_set(call->timer, request->timeout_ms);
	rg_stream_open(&call->stream, event_loop, fd, wake, user_data);
	rg_stream_connect(&call->stream, &node->endpoint);
	write_request(call, request);
	return 0;
}

int call_read(struct call *call, struct rg_message_part *part)
{
	int ret;

	if (!call->status)
		rg_stream_flush(&call->stream);
	ret = read_http(call->http, &call->stream, part);
	if (ret > 0 && part->kind == RG_MESSAGE_PART_HEAD)
		call->status = part->head->status;
	if (!ret && call->timed_out)
		return rg_set_error(-ETIMEDOUT,
				    "the node did not answer in time");
	return ret;
}

int call_collect(struct call *call, size_t max)
{
	struct rg_message_part part;
	const char *text;
	int ret;

	while ((ret = call_read(call, &part)) > 0 &&
	       part.kind != RG_MESSAGE_PART_END) {
		if (call->body.len + part.bytes.len > max)
			return rg_set_error(
				-EFBIG, "the response body is over %zu bytes",
				max);
		rg_buf_append(&call->body, part.bytes);
	}
	if (ret <= 0 || call->status == 200)
		return ret;
	text = rg_buf_to_str(&call->body);
	return rg_set_error(-ECONNREFUSED, "the node answered %u: %.*s",
			    call->status,
			    (int)MIN(strcspn(text, "\r\n"), REFUSAL_MAX), text);
}

bool call_is_busy(const struct call *call)
{
	static const char *const codes[] = {
		"busy:",
		"keys_busy:",
		"too_many_connections:",
	};

	for (size_t i = 0; call->status == 503 && i < ARRAY_SIZE(codes); i++)
		if (call->body.len >= strlen(codes[i]) &&
		    !memcmp(call->body.data, codes[i], strlen(codes[i])))
			return true;
	return false;
}

bool is_local_error(int err)
{
	return err == -EMFILE || err == -ENFILE || err == -ENOBUFS ||
	       err == -ENOMEM || err == -EADDRNOTAVAIL;
}

void call_clear_timeout(struct call *call)
{
	evtimer_del(call->timer);
	call->timed_out = false;
}

void call_close(struct call *call)
{
	if (!call->node)
		return;
	call->node->call_count--;
	rg_stream_close(&call->stream);
	rg_http_free(call->http);
	event_free(call->timer);
	rg_buf_free(&call->body);
	*call = (struct call){};
}
