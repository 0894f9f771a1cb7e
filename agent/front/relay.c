// SPDX-License-Identifier: Apache-2.0
/* Relays a decrypted request to a local HTTP server, and its response back. */
#include <stdlib.h>

#include "common/process.h"
#include "connection.h"
#include "relay.h"
#include "request.h"

static void on_stream_event(void *connection)
{
	connection_advance(connection);
}

void relay_open(struct relay *relay, struct request *request, int fd)
{
	relay->request = request;
	rg_stream_open(&relay->stream, current_process.base, fd,
		       on_stream_event, request->connection);
	relay->http = rg_http_new_client(&relay->stream.out);
}

void relay_close(struct relay *relay)
{
	rg_stream_close(&relay->stream);
	rg_http_free(relay->http);
	free(relay->error);
	*relay = (struct relay){ 0 };
}

/*
 * Adds a host header if there is none. RG_HEADER_BYPASS is set only from the
 * wrap, on a proxy; a copy in @user_head is dropped.
 */
static int write_head(struct relay *relay, const struct rg_head *user_head)
{
	const char *bypass =
		rg_bypass_get_name(relay->request->bypass.directions);
	struct rg_header headers[RG_HTTP_MAX_HEADERS + 2];
	struct rg_head head = *user_head;

	head.headers = headers;
	head.header_count = 0;
	if (!rg_head_find_header(user_head, "host").data)
		headers[head.header_count++] =
			(struct rg_header){ rg_span_from_str("host"),
					    rg_span_from_str("localhost") };
	if (*bypass && current_process.policy->role == RG_ROLE_PROXY)
		headers[head.header_count++] =
			(struct rg_header){ rg_span_from_str(RG_HEADER_BYPASS),
					    rg_span_from_str(bypass) };
	for (size_t i = 0; i < user_head->header_count; i++)
		if (!rg_span_equal_str(user_head->headers[i].name,
				       RG_HEADER_BYPASS))
			headers[head.header_count++] = user_head->headers[i];
	return rg_http_write(relay->http, &(struct rg_message_part){
						  .kind = RG_MESSAGE_PART_HEAD,
						  .head = &head });
}

static int forward_request(struct relay *relay)
{
	struct rg_message_part part;
	int ret = 0;

	while (!ret && rg_stream_has_capacity(&relay->stream)) {
		ret = request_read_part(relay->request, &part);
		if (ret || part.kind == RG_MESSAGE_PART_NONE)
			break;
		if (part.kind == RG_MESSAGE_PART_HEAD)
			ret = write_head(relay, part.head);
		else
			ret = rg_http_write(relay->http, &part);
	}
	rg_stream_flush(&relay->stream);
	return ret;
}

/* Returns 1 at the END part, which is not forwarded; 0 before; or an error. */
static int forward_response(struct relay *relay)
{
	struct rg_stream *stream = &relay->stream;
	struct rg_message_part part;

	while (request_has_capacity(relay->request)) {
		/* EOF completes a body without a length. A reset must not. */
		const bool is_clean_eof = stream->eof &&
					  !rg_stream_was_truncated(stream);
		const int ret = rg_http_read(relay->http, &stream->in,
					     is_clean_eof, &part);

		if (ret)
			return ret;
		if (part.kind == RG_MESSAGE_PART_END)
			return 1;
		if (part.kind != RG_MESSAGE_PART_NONE)
			request_send_part(relay->request, &part);
		else if (stream->eof)
			return rg_set_error(-ECONNRESET, "the connection %s",
					    is_clean_eof ? "closed" :
							   "was reset");
		else if (!rg_stream_fill(stream))
			break;
	}
	return 0;
}

bool relay_transfer(struct relay *relay)
{
	int ret;

	if (forward_request(relay)) {
		request_abort(relay->request, REFUSAL_BROKEN_REQUEST,
			      "the request is broken: %s", rg_get_error());
		return false;
	}
	ret = forward_response(relay);
	if (ret < 0)
		relay->error = rg_strdup(rg_get_error());
	return ret != 0;
}

void relay_end_response(struct relay *relay, const char *server_name)
{
	static const struct rg_message_part end = {
		.kind = RG_MESSAGE_PART_END
	};
	struct request *request = relay->request;

	if (relay->error) {
		request_abort(request, REFUSAL_APP_FAILED,
			      "no whole response from %s: %s", server_name,
			      relay->error);
		return;
	}
	request_send_part(request, &end);
	request_end_response(request);
}
