// SPDX-License-Identifier: Apache-2.0
/* Joins the proxy's call and the gateway's stream of a bypass, on a worker. */
#include <stdlib.h>
#include <string.h>

#include "bypass.h"
#include "connection.h"
#include "eviction.h"
#include "request.h"
#include "router.h"

#define JOIN_TIMEOUT_SECONDS 30
#define HTTP_STATUS_ACCEPTED 202

/* What a call and a stream have in common. It is the first member of both. */
struct bypass_half {
	struct connection *connection;
	uint8_t ticket[RG_DIGEST_SIZE];
	bool is_waiting; /* in waiting_calls or waiting_streams */
	LIST_ENTRY(bypass_half) entry;
};

struct bypass_call {
	struct bypass_half half;
	struct bypass_stream *stream; /* from the join to the response's end */
	char *service_name;
	struct rg_head head; /* the proxy's, kept until the stream's arrives */
};

struct bypass_stream {
	struct bypass_half half;
	struct bypass_call *call; /* set exactly while call->stream is */
	struct rg_channel *channel; /* NULL until the join */
};

LIST_HEAD(bypass_half_list, bypass_half);

static struct bypass_half_list waiting_calls, waiting_streams;

static void stop_waiting(struct bypass_half *half)
{
	if (half->is_waiting)
		LIST_REMOVE(half, entry);
	half->is_waiting = false;
}

/*
 * Removes and returns the member of @partners that has @half's ticket. If there
 * is none, adds @half to @wait_list and returns NULL.
 */
static void *pop_partner_or_wait(struct bypass_half *half,
				 struct bypass_half_list *partners,
				 struct bypass_half_list *wait_list)
{
	struct bypass_half *partner;

	LIST_FOREACH(partner, partners, entry) {
		if (!memcmp(partner->ticket, half->ticket, RG_DIGEST_SIZE)) {
			stop_waiting(partner);
			return partner;
		}
	}
	half->is_waiting = true;
	LIST_INSERT_HEAD(wait_list, half, entry);
	connection_set_timeout(half->connection, JOIN_TIMEOUT_SECONDS);
	return NULL;
}

static void join_halves(struct bypass_call *call, struct bypass_stream *stream)
{
	struct connection *gateway = stream->half.connection;
	struct connection *proxy = call->half.connection;

	call->stream = stream;
	stream->call = call;
	stream->channel = rg_channel_new_bypass_server(&proxy->request->bypass);
	/* Admission control counts the call, which also bounds the streams. */
	eviction_untrack(gateway);
	connection_set_timeout(gateway, 0);
	connection_set_timeout(proxy, 0);
	connection_begin_frames(gateway);
	connection_wake(gateway);
	connection_wake(proxy);
	router_select_service(proxy->request, call->service_name);
}

void bypass_call_start(struct request *request, const char *service_name)
{
	struct bypass_call *call = rg_zalloc(sizeof(*call));
	struct bypass_stream *stream;

	call->half.connection = request->connection;
	rg_bypass_compute_ticket(call->half.ticket, &request->bypass);
	call->service_name = rg_strdup(service_name);
	request->bypass_call = call;
	request->state = REQUEST_JOINING;
	stream = pop_partner_or_wait(&call->half, &waiting_streams,
				     &waiting_calls);
	if (stream)
		join_halves(call, stream);
}

int bypass_stream_accept(struct connection *connection,
			 struct rg_span route_frame)
{
	struct bypass_stream *stream;
	struct bypass_call *call;
	struct rg_route route;
	const int ret = rg_route_decode(&route, route_frame);

	if (ret)
		return ret;
	stream = rg_zalloc(sizeof(*stream));
	stream->half.connection = connection;
	memcpy(stream->half.ticket, route.ticket, RG_DIGEST_SIZE);
	connection->bypass_stream = stream;
	call = pop_partner_or_wait(&stream->half, &waiting_calls,
				   &waiting_streams);
	if (call)
		join_halves(call, stream);
	return 0;
}

void bypass_call_handle_timeout(struct bypass_call *call)
{
	stop_waiting(&call->half);
	request_abort(call->half.connection->request, REFUSAL_BROKEN_REQUEST,
		      "the gateway did not come for a bypass within %d seconds",
		      JOIN_TIMEOUT_SECONDS);
}

void bypass_stream_handle_timeout(struct bypass_stream *stream)
{
	stop_waiting(&stream->half);
	rg_set_error(-ETIMEDOUT,
		     "the proxy did not come for a bypass within %d seconds",
		     JOIN_TIMEOUT_SECONDS);
	connection_refuse(stream->half.connection, REFUSAL_NOT_FOUND);
}

void bypass_call_end_stream(struct bypass_call *call)
{
	struct bypass_stream *stream = call ? call->stream : NULL;

	if (!stream)
		return;
	call->stream = NULL;
	stream->call = NULL;
	connection_end_response(stream->half.connection);
}

void bypass_call_free(struct bypass_call *call)
{
	if (!call)
		return;
	stop_waiting(&call->half);
	bypass_call_end_stream(call);
	free(call->service_name);
	explicit_bzero(call, sizeof(*call));
	free(call);
}

void bypass_stream_free(struct bypass_stream *stream)
{
	if (!stream)
		return;
	stop_waiting(&stream->half);
	if (stream->call) {
		stream->call->stream = NULL;
		request_abort(stream->call->half.connection->request,
			      REFUSAL_BROKEN_REQUEST,
			      "the gateway closed the bypass connection");
	}
	rg_channel_free(stream->channel);
	explicit_bzero(stream, sizeof(*stream));
	free(stream);
}

struct connection *bypass_get_connection(const struct request *request)
{
	const struct bypass_call *call = request->bypass_call;

	return call && call->stream ? call->stream->half.connection : NULL;
}

void bypass_advance_partner(struct connection *connection)
{
	const struct bypass_stream *stream = connection->bypass_stream;
	const struct request *request = connection->request;

	if (request && bypass_get_connection(request))
		connection_flush(bypass_get_connection(request));
	if (stream && stream->call)
		connection_wake(stream->call->half.connection);
}

int bypass_read_part(struct request *request, struct rg_message_part *part)
{
	struct bypass_call *call = request->bypass_call;
	int ret;

	while (!request->connection->message_ended) {
		ret = connection_read_part(request->connection,
					   request->channel, RG_FRAME_MAX,
					   part);
		if (ret || part->kind == RG_MESSAGE_PART_NONE ||
		    part->kind == RG_MESSAGE_PART_ABORT)
			return ret;
		if (part->kind == RG_MESSAGE_PART_BODY)
			return rg_set_error(
				-EPROTO,
				"the proxy's request has a body, but a request bypass takes the body from the device");
		if (part->kind == RG_MESSAGE_PART_HEAD)
			call->head = *part->head;
	}
	ret = connection_read_part(call->stream->half.connection,
				   call->stream->channel, RG_FRAME_MAX, part);
	if (!ret && part->kind == RG_MESSAGE_PART_HEAD) {
		call->head.length = part->head->length;
		part->head = &call->head;
	}
	return ret;
}

bool bypass_divert_part(struct request *request,
			const struct rg_message_part *part)
{
	static const struct rg_head empty_head = {
		.status = HTTP_STATUS_ACCEPTED
	};
	const struct bypass_stream *stream = request->bypass_call->stream;

	if (!stream || !(request->bypass.directions & RG_BYPASS_RESPONSE) ||
	    part->kind == RG_MESSAGE_PART_ENTRY)
		return false;
	rg_channel_write(stream->channel,
			 &stream->half.connection->output_frames, part);
	/* The proxy's channel needs a head before the END part. */
	if (part->kind == RG_MESSAGE_PART_END)
		rg_channel_write(
			request->channel, &request->connection->output_frames,
			&(struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
						   .head = &empty_head });
	return part->kind == RG_MESSAGE_PART_HEAD ||
	       part->kind == RG_MESSAGE_PART_BODY;
}
