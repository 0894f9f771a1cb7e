// SPDX-License-Identifier: Apache-2.0
/*
 * A request as callout and dispatch hold it. egress.h explains its lifetime,
 * and the ordering of records and packets.
 */
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/protocol/channel.h"

#include "egress.h"

static const struct egress_ops *ops;
/* From RG_MSG_OPEN_REQUEST until RG_MSG_CLOSE_REQUEST. */
static LIST_HEAD(, egress_request) requests;

void egress_init(const struct egress_ops *process_ops)
{
	ops = process_ops;
	egress_memory_init();
}

/* Encodes first and sets the length afterwards, to copy a body only once. */
void egress_append_event_frame(struct rg_buf *out,
			       const struct rg_rel_event *event)
{
	const size_t start = out->len;
	uint32_t len;

	rg_frame_begin(out, 0);
	rg_rel_event_encode(out, event);
	len = htobe32(out->len - start - sizeof(len));
	memcpy(out->data + start, &len, sizeof(len));
}

void egress_record_event(struct egress_request *request,
			 const struct rg_rel_event *event)
{
	egress_append_event_frame(&request->channel.out, event);
	request->event_count++;
	/* A call adds to the memory weight until its outcome is recorded. */
	if (event->kind == RG_EVENT_CALL || event->kind == RG_EVENT_OUTCOME)
		egress_memory_add_weight(request,
					 event->kind == RG_EVENT_CALL ? 1 : -1);
	/* Deferred, because flushing may free @request or resume its clients. */
	event_active(request->flush_event, 0, 0);
}

void egress_send_route(struct egress_request *request,
		       const struct rg_endpoint *worker,
		       const struct rg_bypass *bypass)
{
	rg_autobuf struct rg_buf message = { 0 };
	uint8_t ticket[RG_DIGEST_SIZE];

	rg_bypass_compute_ticket(ticket, bypass);
	rg_cbor_put_uint(&message, RG_MSG_BYPASS_ROUTE);
	rg_cbor_put_endpoint(&message, worker);
	rg_cbor_put_bytes(&message, RG_SPAN_OF(ticket));
	rg_frame_append(&request->channel.out, rg_buf_to_span(&message));
}

bool egress_flush_records(struct egress_request *request)
{
	const bool is_flushed = rg_stream_flush(&request->channel) &&
				!request->channel.hangup;

	if (!is_flushed)
		request->stalled = true;
	return is_flushed;
}

bool egress_has_capacity(struct egress_request *request)
{
	return request->channel.out.len < RG_STREAM_HIGH_WATER ||
	       request->closing || egress_flush_records(request);
}

void egress_client_close(struct egress_client *client)
{
	struct egress_request *request = client->request;

	ops->release_client(client);
	LIST_REMOVE(client, entry);
	request->client_count--;
	egress_memory_add_weight(request, -1);
	rg_stream_close(&client->stream);
	free(client);
}

void egress_client_advance(void *client)
{
	ops->advance_client(client);
}

static void refuse_client(int fd)
{
	rg_autobuf struct rg_buf out = { 0 };
	struct rg_http *http = rg_http_new_server(&out);

	rg_http_refuse(
		http, 503,
		"the request has %d connections open, which is the limit",
		EGRESS_MAX_CLIENTS);
	send(fd, out.data, out.len, MSG_NOSIGNAL);
	/* The FIN must arrive before the reset that unread input causes. */
	shutdown(fd, SHUT_WR);
	close(fd);
	rg_http_free(http);
}

static void on_accepted(void *user_data, int fd)
{
	struct egress_request *request = user_data;
	struct egress_client *client;

	if (request->client_count >= EGRESS_MAX_CLIENTS) {
		refuse_client(fd);
		return;
	}
	client = rg_zalloc(ops->client_size);
	client->request = request;
	LIST_INSERT_HEAD(&request->clients, client, entry);
	request->client_count++;
	egress_memory_add_weight(request, 1);
	rg_stream_open(&client->stream, current_process.base, fd,
		       egress_client_advance, client);
}

/* @visit may close the client that it is given, and no other. */
static void for_each_client(struct egress_request *request,
			    void (*visit)(struct egress_client *client))
{
	struct egress_client *client, *next;

	for (client = LIST_FIRST(&request->clients); client; client = next) {
		next = LIST_NEXT(client, entry);
		visit(client);
	}
}

void egress_advance_clients(void)
{
	struct egress_request *request;

	LIST_FOREACH(request, &requests, entry)
		for_each_client(request, ops->advance_client);
}

/* Starts the listener if the start frame has arrived. */
static void read_start_frame(struct egress_request *request)
{
	struct rg_span frame;
	struct rg_cbor_reader in;

	while (rg_frame_pop(&request->channel.in, &frame) != 1)
		if (!rg_stream_fill(&request->channel))
			return;
	in = RG_CBOR_READER(frame);
	request->time = rg_cbor_get_uint(&in, UINT64_MAX);
	request->attested = rg_cbor_get_bool(&in);
	request->revision.size = rg_cbor_get_uint(&in, UINT64_MAX);
	rg_cbor_get_fixed(&in, request->revision.root, RG_DIGEST_SIZE);
	rg_cbor_get_bypass(&in, &request->bypass);
	if (rg_cbor_get_end(&in))
		rg_die("invalid start frame from front: %s", rg_get_error());
	request->has_started = true;
	request->listener = rg_listener_new(
		current_process.base, request->listen_fd, on_accepted, request);
	request->listen_fd = -1;
}

static void queue_records_end(struct egress_request *request)
{
	rg_autobuf struct rg_buf message = { 0 };

	if (ops->release_request)
		ops->release_request(request);
	rg_cbor_put_uint(&message, RG_MSG_RECORDS_END);
	rg_cbor_put_uint(&message, request->event_count);
	rg_frame_append(&request->channel.out, rg_buf_to_span(&message));
	request->has_ended = true;
}

/*
 * Reads the start frame, flushes the record channel, and resumes a stalled
 * request. Frees the request once RG_MSG_RECORDS_END is written, or cannot be.
 */
static void advance_channel(void *user_data)
{
	struct egress_request *request = user_data;
	struct rg_stream *channel = &request->channel;

	if (!request->has_started && !request->closing)
		read_start_frame(request);
	if (request->closing && !request->hold_count && !request->has_ended)
		queue_records_end(request);
	if (!rg_stream_flush(channel) && !channel->hangup)
		return;

	if (request->has_ended) {
		rg_stream_close(channel);
		event_free(request->flush_event);
		egress_memory_add_weight(request, -request->memory.weight);
		explicit_bzero(&request->bypass, sizeof(request->bypass));
		free(request);
	} else if (request->stalled && !channel->hangup) {
		request->stalled = false;
		if (ops->resume_request)
			ops->resume_request(request);
		for_each_client(request, ops->advance_client);
	}
}

static void on_flush_event(evutil_socket_t fd, short events, void *request)
{
	advance_channel(request);
}

void egress_add_hold(struct egress_request *request)
{
	request->hold_count++;
}

void egress_remove_hold(struct egress_request *request)
{
	request->hold_count--;
	rg_stream_wake(&request->channel);
}

static int open_request(struct rg_ipc_message *message)
{
	const uint64_t id = rg_cbor_get_uint(&message->fields, UINT64_MAX);
	const struct rg_span name = rg_cbor_get_text(&message->fields);
	const struct rg_app *app =
		rg_policy_find_app(current_process.policy, name);
	struct egress_request *request;

	if (rg_cbor_get_end(&message->fields) || message->fd_count != 2 ||
	    (name.len && !app))
		return -EPROTO;
	request = rg_zalloc(sizeof(*request));
	request->id = id;
	request->app = app;
	request->listen_fd = rg_ipc_message_steal_fd(message, 0);
	rg_stream_open(&request->channel, current_process.base,
		       rg_ipc_message_steal_fd(message, 1), advance_channel,
		       request);
	request->flush_event = process_new_event(on_flush_event, request);
	LIST_INSERT_HEAD(&requests, request, entry);
	if (ops->init_request)
		ops->init_request(request);
	return 0;
}

/* The event loop may not have reported the app's last write yet. */
static void drain_client(struct egress_client *client)
{
	rg_stream_recheck(&client->stream);
	ops->advance_client(client);
}

static int close_request(struct rg_ipc_message *message)
{
	const uint64_t id = rg_cbor_get_uint(&message->fields, UINT64_MAX);
	struct egress_request *request;

	LIST_FOREACH(request, &requests, entry)
		if (request->id == id)
			break;
	if (rg_cbor_get_end(&message->fields) || !request)
		return -EPROTO;
	LIST_REMOVE(request, entry);
	rg_stream_recheck(&request->channel);
	if (!request->has_started)
		read_start_frame(request);
	request->closing = true;
	/* Connections still in the accept queue are recorded too. */
	if (request->listener)
		rg_listener_poll(request->listener);
	rg_listener_free(request->listener);
	request->listener = NULL;
	rg_closep(&request->listen_fd);
	for_each_client(request, drain_client);
	for_each_client(request, egress_client_close);
	advance_channel(request);
	return 0;
}

int egress_handle_message(struct rg_ipc_message *message)
{
	switch (message->type) {
	case RG_MSG_OPEN_REQUEST:
		return open_request(message);
	case RG_MSG_CLOSE_REQUEST:
		return close_request(message);
	default:
		return -EPROTO;
	}
}
