// SPDX-License-Identifier: Apache-2.0
/*
 * A transparent proxy for clients that ignore the proxy variables. /etc/hosts
 * maps each tool's host name to a loopback address, where the sandbox's first
 * process converts each connection into a CONNECT request to callout. The app
 * could send the same request itself, so this code needs no trust.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/net/stream.h"

#include "sandbox.h"

#define ADDRESS_FORMAT "127.0.1.%u"
#define MAX_LISTENERS 254
#define STATUS_LINE_OK "HTTP/1.1 200 "
#define HEAD_END "\r\n\r\n"
/* Event loop iterations that suffice to accept, connect, read and write. */
#define FLUSH_ITERATIONS 4

struct tool_listener {
	const struct rg_url *url;
	unsigned int host_byte; /* the last byte of its address */
	int fd;
};

struct relay {
	struct rg_stream app;
	struct rg_stream callout;
	bool is_head_read; /* of callout's response to CONNECT */
};

/* Set only in a sandbox's first process. */
static struct tool_listener listeners[MAX_LISTENERS];
static unsigned int listener_count;
static struct event_base *base;

static bool needs_listener(const struct rg_app *app, const struct rg_tool *tool)
{
	/* A listener on SANDBOX_APP_PORT could make the app's bind() fail. */
	return !tool->wildcard && !tool->url.host_is_address &&
	       tool->url.port != SANDBOX_APP_PORT &&
	       strcmp(tool->url.host, "localhost") != 0 &&
	       (!app || rg_strings_contain(&app->tools, tool->name));
}

/*
 * Each host name gets one address and one line in @hosts. Each of its ports
 * gets one listener, which is not yet bound.
 */
static void add_listener(const struct rg_url *url, struct rg_buf *hosts)
{
	unsigned int host_byte = listener_count + 1;

	for (unsigned int i = 0; i < listener_count; i++) {
		if (strcmp(listeners[i].url->host, url->host) != 0)
			continue;
		if (listeners[i].url->port == url->port)
			return;
		host_byte = listeners[i].host_byte;
	}
	if (host_byte > listener_count)
		rg_buf_printf(hosts, ADDRESS_FORMAT " %s\n", host_byte,
			      url->host);
	listeners[listener_count++] =
		(struct tool_listener){ url, host_byte, -1 };
}

int transparent_proxy_listen(const struct rg_app *app, struct rg_buf *hosts)
{
	const struct rg_policy *policy = current_process.policy;

	for (size_t i = 0; i < policy->tool_count; i++)
		if (listener_count < MAX_LISTENERS &&
		    needs_listener(app, &policy->tools[i]))
			add_listener(&policy->tools[i].url, hosts);
	for (unsigned int i = 0; i < listener_count; i++) {
		struct tool_listener *listener = &listeners[i];
		rg_autofree char *text = rg_asprintf(ADDRESS_FORMAT ":%u",
						     listener->host_byte,
						     listener->url->port);
		struct rg_endpoint endpoint;

		listener->fd = rg_endpoint_parse(text, &endpoint) ?:
				       rg_tcp_listen(&endpoint);
		if (listener->fd < 0)
			return listener->fd;
	}
	return 0;
}

/*
 * Discards callout's 200 response. callout accepts every CONNECT and reports a
 * policy refusal inside the tunnel. Any other response, as at its connection
 * limit, stays buffered for the app. Returns true once the head has arrived.
 */
static bool skip_connect_response(struct relay *relay)
{
	struct rg_buf *in = &relay->callout.in;
	const uint8_t *end;

	while (!relay->is_head_read && rg_stream_fill(&relay->callout)) {
		end = memmem(in->data, in->len, HEAD_END, strlen(HEAD_END));
		if (end && memmem(in->data, end - in->data, STATUS_LINE_OK,
				  strlen(STATUS_LINE_OK)))
			rg_buf_consume(in, end + strlen(HEAD_END) - in->data);
		relay->is_head_read = end;
	}
	return relay->is_head_read;
}

/* Returns true once this direction has ended, by EOF or by an error. */
static bool forward_data(struct rg_stream *source,
			 struct rg_stream *destination)
{
	do {
		rg_buf_append(&destination->out, rg_buf_to_span(&source->in));
		rg_buf_consume(&source->in, source->in.len);
	} while (!destination->error && rg_stream_has_capacity(destination) &&
		 rg_stream_fill(source));
	rg_stream_flush(destination);
	if (destination->error)
		return true;
	if (!source->eof || destination->out.len)
		return false;
	return source->error || rg_stream_shutdown(destination);
}

static void advance_relay(void *user_data)
{
	struct relay *relay = user_data;
	const bool is_upload_done = forward_data(&relay->app, &relay->callout);
	const bool is_download_done =
		skip_connect_response(relay) ?
			forward_data(&relay->callout, &relay->app) :
			relay->callout.eof;

	if (!(is_upload_done || relay->callout.error) ||
	    !(is_download_done || relay->app.error))
		return;
	/* Propagate an error as a reset, so that it cannot be taken for EOF. */
	if (relay->callout.error)
		rg_stream_set_abortive_close(&relay->app);
	if (relay->app.error)
		rg_stream_set_abortive_close(&relay->callout);
	rg_stream_close(&relay->app);
	rg_stream_close(&relay->callout);
	free(relay);
}

static void on_accepted(void *user_data, int fd)
{
	const struct rg_url *url =
		((const struct tool_listener *)user_data)->url;
	struct rg_endpoint callout;
	const int callout_fd = rg_endpoint_parse(SANDBOX_CALLOUT, &callout) ?:
				       rg_tcp_create_socket(&callout);
	struct relay *relay;

	if (callout_fd < 0) {
		close(fd);
		return;
	}
	relay = rg_zalloc(sizeof(*relay));
	rg_stream_open(&relay->app, base, fd, advance_relay, relay);
	rg_stream_open(&relay->callout, base, callout_fd, advance_relay, relay);
	rg_stream_connect(&relay->callout, &callout);
	rg_buf_printf(&relay->callout.out,
		      "CONNECT %s:%u HTTP/1.1\r\nHost: %s:%u" HEAD_END,
		      url->host, url->port, url->host, url->port);
}

void transparent_proxy_start(struct event_base *event_loop)
{
	base = event_loop;
	for (unsigned int i = 0; i < listener_count; i++)
		rg_listener_new(base, listeners[i].fd, on_accepted,
				&listeners[i]);
}

void transparent_proxy_flush(void)
{
	for (int i = 0; listener_count && i < FLUSH_ITERATIONS; i++)
		event_base_loop(base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
}
