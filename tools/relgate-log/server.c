// SPDX-License-Identifier: Apache-2.0
/* A minimal HTTP server: buffers each request and responds synchronously. */
#include <signal.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "lib/tlog/note.h"

#include "server.h"

#define CLIENTS_MAX 512
#define BODY_MAX RG_NOTE_MAX
#define REQUEST_TIMEOUT_S 30

struct client {
	struct server *server;
	TAILQ_ENTRY(client) list_entry;
	struct rg_stream stream;
	struct event *deadline;
	struct rg_http *http;
	const struct rg_head *head;
	struct rg_buf body;
	bool closing; /* close once the output is flushed */
};

struct server {
	struct event_base *base;
	server_handler handle;
	void *user_data;
	TAILQ_HEAD(, client) clients;
	size_t client_count;
};

static void client_free(struct client *client)
{
	TAILQ_REMOVE(&client->server->clients, client, list_entry);
	client->server->client_count--;
	event_free(client->deadline);
	rg_http_free(client->http);
	rg_stream_close(&client->stream);
	rg_buf_free(&client->body);
	free(client);
}

static void on_deadline(evutil_socket_t fd, short events, void *client)
{
	client_free(client);
}

static void start_next_request(struct client *client)
{
	const struct timeval timeout = { .tv_sec = REQUEST_TIMEOUT_S };

	rg_buf_free(&client->body);
	evtimer_add(client->deadline, &timeout);
}

static void handle_message_part(struct client *client,
				const struct rg_message_part *part)
{
	const struct server *server = client->server;

	if (part->kind == RG_MESSAGE_PART_HEAD) {
		client->head = part->head;
	} else if (part->kind == RG_MESSAGE_PART_END) {
		server->handle(server->user_data, client->head,
			       rg_buf_to_span(&client->body), client->http);
		client->closing = !rg_http_is_reusable(client->http);
		start_next_request(client);
	} else if (part->bytes.len <= BODY_MAX - client->body.len) {
		rg_buf_append(&client->body, part->bytes);
	} else {
		rg_http_refuse(client->http, 413,
			       "a request holds at most %d bytes", BODY_MAX);
		client->closing = true;
	}
}

static void on_stream_ready(void *user_data)
{
	struct client *client = user_data;
	struct rg_stream *stream = &client->stream;

	while (rg_stream_flush(stream) && !client->closing) {
		struct rg_message_part part;

		if (rg_http_read(client->http, &stream->in, stream->eof,
				 &part)) {
			rg_http_refuse(client->http, 400, "%s", rg_get_error());
			client->closing = true;
		} else if (part.kind != RG_MESSAGE_PART_NONE) {
			handle_message_part(client, &part);
		} else if (stream->eof) {
			client->closing = true;
		} else if (!stream->out.len && !rg_stream_fill(stream)) {
			return;
		}
	}
	if (stream->error || !stream->out.len)
		client_free(client);
}

static void on_accepted(void *user_data, int fd)
{
	struct client *client = rg_zalloc(sizeof(*client));
	struct server *server = user_data;

	/*
	 * Evict the oldest, so that idle connections cannot block a publisher.
	 */
	if (server->client_count == CLIENTS_MAX)
		client_free(TAILQ_FIRST(&server->clients));
	server->client_count++;
	TAILQ_INSERT_TAIL(&server->clients, client, list_entry);
	client->server = server;
	client->deadline = evtimer_new(server->base, on_deadline, client);
	if (!client->deadline)
		rg_die("cannot make a timer");
	rg_stream_open(&client->stream, server->base, fd, on_stream_ready,
		       client);
	client->http = rg_http_new_server(&client->stream.out);
	start_next_request(client);
}

int server_run(int fd, server_handler handle, void *user_data)
{
	struct server server = { .base = event_base_new(),
				 .handle = handle,
				 .user_data = user_data };

	if (!server.base)
		return rg_set_error(-ENOMEM, "cannot make an event loop");
	signal(SIGPIPE, SIG_IGN);
	TAILQ_INIT(&server.clients);
	rg_listener_new(server.base, fd, on_accepted, &server);
	event_base_dispatch(server.base);
	return rg_set_error(-EIO, "the event loop stopped");
}
