// SPDX-License-Identifier: Apache-2.0
/* A connection from a device, a proxy's scout or a load balancer. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "lib/protocol/node_list.h"
#include "lib/tlog/tiles.h"

#include "gateway.h"

/* Longer than load balancers keep an idle connection, so they close first. */
#define HEAD_TIMEOUT_MS (75 * 1000)
#define LINGER_MS (30 * 1000)
#define DRAINING_HEAD_TIMEOUT_MS 1000
#define SERVICE_QUERY "?service="

static LIST_HEAD(, client) clients;
static bool draining;

static void release_request(struct client *client)
{
	encoded_list_put(client->encoded_list);
	relay_free(client->relay);
	client->encoded_list = NULL;
	client->relay = NULL;
}

static void client_free(struct client *client)
{
	release_request(client);
	log_proxy_remove_client(client);
	LIST_REMOVE(client, link);
	rg_http_free(client->http);
	rg_stream_close(&client->stream);
	event_free(client->timer);
	free(client);
	if (draining && LIST_EMPTY(&clients))
		event_base_loopbreak(event_loop);
}

/*
 * Phases without a timer rely on TCP's timeout to drop a peer that stops
 * reading.
 */
static void set_phase(struct client *client, enum phase phase)
{
	client->phase = phase;
	if (phase == PHASE_HEAD)
		rg_timer_set(client->timer, draining ?
						    DRAINING_HEAD_TIMEOUT_MS :
						    HEAD_TIMEOUT_MS);
	else if (phase == PHASE_LINGERING)
		rg_timer_set(client->timer, LINGER_MS);
	else if (phase != PHASE_RELAYING)
		evtimer_del(client->timer);
	if (phase == PHASE_FLUSHING)
		release_request(client);
}

void client_extend_timeout(struct client *client)
{
	rg_timer_set(client->timer, HEAD_TIMEOUT_MS);
}

void client_start_response(struct client *client, const char *type,
			   int64_t length)
{
	const struct rg_header headers[] = {
		{ rg_span_from_str("content-type"), rg_span_from_str(type) },
		{ rg_span_from_str("cache-control"),
		  rg_span_from_str("no-store") },
		/* Without this, nginx buffers a streamed response. */
		{ rg_span_from_str("x-accel-buffering"),
		  rg_span_from_str("no") },
	};
	const struct rg_head head = {
		.status = 200,
		.headers = headers,
		.header_count = ARRAY_SIZE(headers),
		.length = length,
	};

	rg_http_write(client->http,
		      &(struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
						 .head = &head });
}

static enum phase refuse_request(struct client *client, unsigned int status,
				 const char *message)
{
	rg_http_refuse(client->http, status, "%s", message);
	return PHASE_FLUSHING;
}

static enum phase start_node_list(struct client *client, const char *query)
{
	const size_t prefix_length = strlen(SERVICE_QUERY);

	if (*query && strncmp(query, SERVICE_QUERY, prefix_length) != 0)
		return refuse_request(
			client, 400, "the only query is " SERVICE_QUERY "NAME");
	client->encoded_list =
		encoded_list_get(*query ? query + prefix_length : NULL);
	client->list_offset = 0;
	client_start_response(client, RG_NODE_LIST_TYPE,
			      (int64_t)client->encoded_list->bytes.len);
	return PHASE_SENDING_LIST;
}

static enum phase start_log_request(struct client *client, const char *target)
{
	const unsigned int status = log_proxy_add_client(client, target);

	return status ? refuse_request(client, status, rg_get_error()) :
			PHASE_AWAITING_LOG;
}

static enum phase route_get(struct client *client, const char *target)
{
	const size_t path_len = strcspn(target, "?");
	const struct rg_span path = RG_SPAN(target, path_len);
	rg_autobuf struct rg_buf body = {};

	if (rg_span_equal_str(path, RG_PATH_BUNDLES))
		return start_node_list(client, target + path_len);
	if (!strncmp(target, RG_PATH_LOG, strlen(RG_PATH_LOG)))
		return start_log_request(client, target + strlen(RG_PATH_LOG));
	if (rg_span_equal_str(path, "/v1/nodes")) {
		nodes_format_json(&body);
		rg_http_respond(client->http, 200, "application/json",
				rg_buf_to_span(&body));
	} else if (rg_span_equal_str(path, "/healthz")) {
		rg_http_respond(client->http, 200, "text/plain",
				rg_span_from_str("ok\n"));
	} else {
		return refuse_request(
			client, 404,
			"a gateway answers GET " RG_PATH_BUNDLES
			", " RG_PATH_LOG
			"..., /v1/nodes and /healthz, and POST " RG_PATH_REQUEST
			"; send requests with \"relgate request\"");
	}
	return PHASE_FLUSHING;
}

static enum phase route_request(struct client *client,
				const struct rg_head *head)
{
	rg_autofree char *target = rg_span_dup(head->target);
	struct rg_message_part end;

	if (rg_span_equal_str(head->method, "POST") &&
	    !strcmp(target, RG_PATH_REQUEST)) {
		client->relay = relay_new(client, head);
		return client->relay ?
			       PHASE_RELAYING :
			       refuse_request(client, 400, rg_get_error());
	}
	/* The empty target matches no path, so other methods get a 404. */
	if (!rg_span_equal_str(head->method, "GET") &&
	    !rg_span_equal_str(head->method, "HEAD"))
		return route_get(client, "");
	/* Consume the request's end, so that the connection can be reused. */
	read_http(client->http, &client->stream, &end);
	return route_get(client, target);
}

static enum phase read_request_head(struct client *client)
{
	struct rg_message_part part;
	const int ret = read_http(client->http, &client->stream, &part);

	if (ret < 0)
		return refuse_request(client, ret == -EMSGSIZE ? 431 : 400,
				      rg_get_error());
	return ret ? route_request(client, part.head) : PHASE_HEAD;
}

static enum phase send_node_list(struct client *client)
{
	const struct rg_buf *bytes = &client->encoded_list->bytes;

	while (client->list_offset < bytes->len) {
		const struct rg_message_part part = {
			.kind = RG_MESSAGE_PART_BODY,
			.bytes = RG_SPAN(bytes->data + client->list_offset,
					 MIN(bytes->len - client->list_offset,
					     (size_t)RG_STREAM_HIGH_WATER)),
		};

		if (!rg_stream_flush(&client->stream))
			return PHASE_SENDING_LIST;
		rg_http_write(client->http, &part);
		client->list_offset += part.bytes.len;
	}
	rg_http_write(client->http,
		      &(struct rg_message_part){ .kind = RG_MESSAGE_PART_END });
	return PHASE_FLUSHING;
}

/*
 * close() with unread input would send a reset, and could discard the response.
 */
static enum phase flush_response(struct client *client)
{
	if (!rg_stream_flush(&client->stream))
		return PHASE_FLUSHING;
	if (rg_http_is_reusable(client->http) && !draining)
		return PHASE_HEAD;
	shutdown(client->stream.fd, SHUT_WR);
	return PHASE_LINGERING;
}

static enum phase run_phase(struct client *client)
{
	switch (client->phase) {
	case PHASE_HEAD:
		return read_request_head(client);
	case PHASE_SENDING_LIST:
		return send_node_list(client);
	case PHASE_AWAITING_LOG:
		return client->awaits_log ? PHASE_AWAITING_LOG : PHASE_FLUSHING;
	case PHASE_RELAYING:
		return relay_advance(client->relay) ? PHASE_FLUSHING :
						      PHASE_RELAYING;
	case PHASE_FLUSHING:
		return flush_response(client);
	default:
		rg_stream_discard(&client->stream);
		return PHASE_LINGERING;
	}
}

static bool is_disconnected(const struct client *client)
{
	const struct rg_stream *stream = &client->stream;

	if (client->phase == PHASE_HEAD || client->phase == PHASE_LINGERING)
		return stream->eof;
	return client->phase == PHASE_RELAYING ? stream->hangup : stream->error;
}

void client_advance(void *user_data)
{
	struct client *client = user_data;
	enum phase next;

	while ((next = run_phase(client)) != client->phase)
		set_phase(client, next);
	if (!client->relay || !relay_defers_output(client->relay))
		rg_stream_flush(&client->stream);
	if (is_disconnected(client))
		client_free(client);
	else
		release_buffers(&client->stream);
}

static void on_timeout(evutil_socket_t fd, short events, void *client)
{
	client_free(client);
}

void client_accept(void *user_data, int fd)
{
	struct client *client = rg_zalloc(sizeof(*client));

	rg_stream_open(&client->stream, event_loop, fd, client_advance, client);
	client->http = rg_http_new_server(&client->stream.out);
	client->timer = evtimer_new(event_loop, on_timeout, client);
	LIST_INSERT_HEAD(&clients, client, link);
	set_phase(client, PHASE_HEAD);
}

void clients_drain(void)
{
	struct client *client;

	draining = true;
	LIST_FOREACH(client, &clients, link)
		if (client->phase == PHASE_HEAD)
			set_phase(client, PHASE_HEAD);
	if (LIST_EMPTY(&clients))
		event_base_loopbreak(event_loop);
}
