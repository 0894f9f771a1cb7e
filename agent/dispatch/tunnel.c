// SPDX-License-Identifier: Apache-2.0
/* Carries TCP connections between the members' backends, over their links. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ensemble.h"

#define MAX_TUNNELS 1024
/* The most bytes in flight, in each direction of a tunnel. */
#define WINDOW_SIZE ((uint64_t)512 * 1024)
/* The local backend may start later than the backend that connects to it. */
#define CONNECT_RETRY_MS 100
#define CONNECT_TIMEOUT_SECONDS 300

struct tunnel {
	LIST_ENTRY(tunnel) entry;
	struct member *member;
	uint64_t id;
	struct rg_stream stream; /* closed until the backend has accepted */
	uint64_t credit; /* bytes that this node may still send */
	uint64_t uncredited; /* bytes received, not yet returned as credit */
	bool sent_end;
	bool received_end;

	/* For a tunnel that @member opened, until the backend accepts. */
	struct rg_buf pending_data;
	struct event *connect_timer;
	time_t connect_deadline; /* by rg_get_monotonic_seconds() */
	int socket;
};

static unsigned int tunnel_count;
/* Only the monitor can create a socket in the backend's network namespace. */
static int spare_socket = -1;
static bool is_socket_requested;

static void send_control_message(const struct tunnel *tunnel,
				 enum member_message_type type)
{
	outbound_link_send(tunnel->member,
			   &(struct member_message){ .type = type,
						     .id = tunnel->id });
}

static struct tunnel *tunnel_new(struct member *member, uint64_t id)
{
	struct tunnel *tunnel = rg_zalloc(sizeof(*tunnel));

	*tunnel = (struct tunnel){
		.member = member, .id = id, .credit = WINDOW_SIZE, .socket = -1
	};
	LIST_INSERT_HEAD(&member->tunnels, tunnel, entry);
	tunnel_count++;
	return tunnel;
}

static void tunnel_free(struct tunnel *tunnel)
{
	LIST_REMOVE(tunnel, entry);
	tunnel_count--;
	rg_stream_close(&tunnel->stream);
	rg_closep(&tunnel->socket);
	rg_buf_free(&tunnel->pending_data);
	if (tunnel->connect_timer)
		event_free(tunnel->connect_timer);
	free(tunnel);
}

/* Resets the backend's connection, so that it does not see a clean EOF. */
static void abort_tunnel(struct tunnel *tunnel)
{
	rg_stream_set_abortive_close(&tunnel->stream);
	tunnel_free(tunnel);
}

/* Also sends a CREDIT once a quarter of the window has been delivered. */
static void flush_to_backend(struct tunnel *tunnel)
{
	struct rg_stream *stream = &tunnel->stream;
	uint64_t delivered;

	if (rg_stream_flush(stream) && tunnel->received_end)
		shutdown(stream->fd, SHUT_WR);
	delivered = tunnel->uncredited - stream->out.len;
	if (delivered < WINDOW_SIZE / 4)
		return;
	tunnel->uncredited -= delivered;
	outbound_link_send(
		tunnel->member,
		&(struct member_message){ .type = MEMBER_MESSAGE_CREDIT,
					  .id = tunnel->id,
					  .count = delivered });
}

static void forward_from_backend(struct tunnel *tunnel)
{
	struct rg_stream *stream = &tunnel->stream;

	while (tunnel->credit && (stream->in.len || rg_stream_fill(stream))) {
		const size_t len = MIN(stream->in.len, tunnel->credit);

		if (len)
			outbound_link_send(
				tunnel->member,
				&(struct member_message){
					.type = MEMBER_MESSAGE_DATA,
					.id = tunnel->id,
					.bytes = RG_SPAN(stream->in.data,
							 len) });
		rg_buf_consume(&stream->in, len);
		tunnel->credit -= len;
	}
}

static void advance_tunnel(void *user_data)
{
	struct tunnel *tunnel = user_data;
	const struct rg_stream *stream = &tunnel->stream;

	flush_to_backend(tunnel);
	forward_from_backend(tunnel);
	if (!stream->eof || stream->in.len)
		return;
	if (stream->error) {
		send_control_message(tunnel, MEMBER_MESSAGE_RESET);
		tunnel_free(tunnel);
		return;
	}
	if (!tunnel->sent_end)
		send_control_message(tunnel, MEMBER_MESSAGE_END);
	tunnel->sent_end = true;
	if (tunnel->received_end && !stream->out.len)
		tunnel_free(tunnel);
}

/* Returns the spare socket or -1, and requests another from the monitor. */
static int pop_spare_socket(void)
{
	const int fd = spare_socket;

	spare_socket = -1;
	if (ensemble.is_joined && !is_socket_requested) {
		rg_ipc_send(current_process.monitor, RG_MSG_BACKEND_SOCKET,
			    RG_SPAN("", 0), NULL, 0);
		is_socket_requested = true;
	}
	return fd;
}

static void try_connect_backend(evutil_socket_t fd, short events,
				void *user_data)
{
	const uint16_t port = current_process.policy->ensemble.port +
			      ensemble.local_member->rank;
	struct tunnel *tunnel = user_data;

	if (tunnel->socket < 0)
		tunnel->socket = pop_spare_socket();
	if (tunnel->socket >= 0 &&
	    process_connect_to_app(tunnel->socket, port)) {
		evtimer_del(tunnel->connect_timer);
		rg_stream_open(&tunnel->stream, current_process.base,
			       tunnel->socket, advance_tunnel, tunnel);
		tunnel->socket = -1;
		tunnel->stream.out = tunnel->pending_data;
		tunnel->pending_data = (struct rg_buf){ 0 };
	} else if (rg_get_monotonic_seconds() <= tunnel->connect_deadline) {
		rg_timer_set(tunnel->connect_timer, CONNECT_RETRY_MS);
	} else {
		send_control_message(tunnel, MEMBER_MESSAGE_RESET);
		tunnel_free(tunnel);
	}
}

static void open_tunnel_to_backend(struct member *member, uint64_t id)
{
	struct tunnel *tunnel;

	if (tunnel_count == MAX_TUNNELS) {
		outbound_link_send(member, &(struct member_message){
						   .type = MEMBER_MESSAGE_RESET,
						   .id = id });
		return;
	}
	tunnel = tunnel_new(member, id);
	tunnel->connect_timer = process_new_event(try_connect_backend, tunnel);
	tunnel->connect_deadline =
		rg_get_monotonic_seconds() + CONNECT_TIMEOUT_SECONDS;
	try_connect_backend(-1, EV_TIMEOUT, tunnel);
}

int tunnels_handle_message(struct member *member,
			   const struct member_message *message)
{
	struct tunnel *tunnel;
	bool is_open;

	LIST_FOREACH(tunnel, &member->tunnels, entry)
		if (tunnel->id == message->id)
			break;
	if (!tunnel && message->type == MEMBER_MESSAGE_OPEN)
		open_tunnel_to_backend(member, message->id);
	/*
	 * Ignore any other message for an unknown tunnel: @member sent it
	 * before it learned that this node had closed the tunnel.
	 */
	if (!tunnel)
		return 0;
	if (message->type == MEMBER_MESSAGE_RESET) {
		abort_tunnel(tunnel);
		return 0;
	}
	tunnel->uncredited += message->bytes.len;
	if (tunnel->uncredited > WINDOW_SIZE)
		return rg_set_error(-EPROTO,
				    "tunnel data exceeds the window of %" PRIu64
				    " bytes",
				    WINDOW_SIZE);
	is_open = rg_stream_is_open(&tunnel->stream);
	rg_buf_append(is_open ? &tunnel->stream.out : &tunnel->pending_data,
		      message->bytes);
	tunnel->credit += message->count;
	tunnel->received_end |= message->type == MEMBER_MESSAGE_END;
	if (is_open)
		advance_tunnel(tunnel);
	return 0;
}

/* The local backend has connected to a member's port: open a tunnel to it. */
static void on_backend_connection(void *user_data, int fd)
{
	struct member *member = user_data;
	struct tunnel *tunnel;

	if (tunnel_count == MAX_TUNNELS) {
		close(fd);
		return;
	}
	/* The lower rank uses odd IDs, so the two ends' IDs never collide. */
	tunnel = tunnel_new(member, 2 * ++member->opened_tunnel_count +
					    (ensemble.local_member < member));
	rg_stream_open(&tunnel->stream, current_process.base, fd,
		       advance_tunnel, tunnel);
	send_control_message(tunnel, MEMBER_MESSAGE_OPEN);
}

static void connect_first_waiting_tunnel(void)
{
	struct tunnel *tunnel;

	for (size_t rank = 0; rank < current_process.policy->ensemble.size;
	     rank++) {
		LIST_FOREACH(tunnel, &ensemble.members[rank].tunnels, entry) {
			if (tunnel->socket < 0 &&
			    !rg_stream_is_open(&tunnel->stream)) {
				try_connect_backend(-1, EV_TIMEOUT, tunnel);
				return;
			}
		}
	}
}

int tunnels_handle_monitor_message(struct rg_ipc_message *message)
{
	if (message->fd_count != 1)
		return -EPROTO;
	if (message->type == RG_MSG_MEMBER_PORT) {
		const uint64_t rank =
			rg_cbor_get_uint(&message->fields, RG_MEMBERS_MAX - 1);

		rg_listener_new(current_process.base,
				rg_ipc_message_steal_fd(message, 0),
				on_backend_connection, &ensemble.members[rank]);
		return rg_cbor_get_end(&message->fields);
	}
	if (message->type != RG_MSG_BACKEND_SOCKET)
		return -EPROTO;
	rg_closep(&spare_socket);
	spare_socket = rg_ipc_message_steal_fd(message, 0);
	is_socket_requested = false;
	connect_first_waiting_tunnel();
	return 0;
}
