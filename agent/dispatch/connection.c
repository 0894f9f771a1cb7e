// SPDX-License-Identifier: Apache-2.0
/*
 * The transport of an exchange: an HTTP POST to a validated node, under a grant
 * that names the node's bundle.
 */
#include <string.h>
#include <unistd.h>

#include "dispatch.h"

static struct rg_http *start_post(const struct worker *worker,
				  struct rg_stream *stream)
{
	const struct rg_header headers[] = {
		{ rg_span_from_str("host"),
		  rg_span_from_str(rg_endpoint_format(RG_ADDRESS_TEXT,
						      &worker->endpoint)) },
		{ rg_span_from_str("content-type"),
		  rg_span_from_str(RG_CHANNEL_TYPE) },
	};
	const struct rg_head head = {
		.method = rg_span_from_str("POST"),
		.target = rg_span_from_str(RG_PATH_REQUEST),
		.headers = headers,
		.header_count = ARRAY_SIZE(headers),
		.length = RG_LENGTH_STREAMED,
	};
	struct rg_http *http = rg_http_new_client(&stream->out);

	rg_http_write(http,
		      &(struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
						 .head = &head });
	return http;
}

int connection_open(struct connection *connection, const struct worker *worker,
		    struct rg_grant grant, void (*wake)(void *user_data),
		    void *user_data)
{
	struct rg_stream *stream = &connection->stream;
	int ret;

	grant.to = worker->endpoint;
	grant.bundle_digest = worker->digest;
	grant.socket = rg_tcp_create_socket(&grant.to);
	if (grant.socket < 0)
		return grant.socket;
	ret = rg_gate_grant(&grant);
	if (ret) {
		close(grant.socket);
		return ret;
	}
	rg_tcp_enable_keepalive(grant.socket);
	rg_stream_open(stream, current_process.base, grant.socket, wake,
		       user_data);
	rg_stream_connect(stream, &grant.to);
	connection->http = start_post(worker, stream);
	return 0;
}

void connection_queue_output(struct connection *connection)
{
	const struct rg_message_part end = { .kind = RG_MESSAGE_PART_END };
	const struct rg_message_part body = {
		.kind = RG_MESSAGE_PART_BODY,
		.bytes = rg_exchange_get_output(connection->exchange),
	};

	if (!body.bytes.len)
		return;
	rg_http_write(connection->http, &body);
	rg_exchange_consume_output(connection->exchange, body.bytes.len);
	if (rg_exchange_get_state(connection->exchange)->is_request_ended)
		rg_http_write(connection->http, &end);
}

void connection_close(struct connection *connection)
{
	rg_stream_close(&connection->stream);
	rg_http_free(connection->http);
	rg_exchange_free(connection->exchange);
	*connection = (struct connection){ 0 };
}

static void end_session(evutil_socket_t fd, short events, void *user_data)
{
	struct worker *worker = user_data;

	explicit_bzero(&worker->session, sizeof(worker->session));
	worker->has_session = false;
	worker_put(worker);
}

const struct rg_encapsulation *worker_get_session(struct worker *worker)
{
	const struct timeval lifetime = { .tv_sec = RG_SESSION_SECONDS };

	if (worker->has_session)
		return &worker->session;
	rg_encapsulate(&worker->session, worker->node.request_key);
	worker->has_session = true;
	worker->refcount++;
	if (event_base_once(current_process.base, -1, EV_TIMEOUT, end_session,
			    worker, &lifetime))
		rg_die("cannot start a session's timer");
	return &worker->session;
}
