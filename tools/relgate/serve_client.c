// SPDX-License-Identifier: Apache-2.0
/* One local connection: each of its requests becomes an attested one. */
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"

#include "serve.h"
#include "stop.h"
#include "transfer.h"

#define READ_SIZE ((size_t)64 * 1024)
#define LINGER_READS 1024
#define RETRY_AFTER_SECONDS "1"
#define REPORT_HEADER "relgate-report"
#define WARNINGS_HEADER "relgate-warnings"
#define HEADER(name, value) \
	((struct rg_header){ rg_span_from_str(name), rg_span_from_str(value) })

struct client {
	const struct server *server;
	struct slot *slot;
	int fd;
	struct rg_http *http;
	struct rg_buf in;
	struct rg_buf out;
	bool eof;
	bool has_write_error;

	/* The current request. */
	struct transfer transfer;
	bool is_responding; /* the head has been written */
	char *report_name;
	char *warning_codes; /* NULL until the report is finished */
};

bool is_loopback(const struct in6_addr *address)
{
	return IN6_IS_ADDR_LOOPBACK(address) ||
	       (IN6_IS_ADDR_V4MAPPED(address) &&
		address->s6_addr[12] == IN_LOOPBACKNET);
}

static int flush_output(struct client *client)
{
	struct rg_buf *out = &client->out;
	int err = 0;

	while (!err && out->len) {
		const ssize_t len = write(client->fd, out->data, out->len);

		if (len >= 0)
			rg_buf_consume(out, len);
		else if (errno == EAGAIN)
			err = slot_wait(client->slot, client->fd, POLLOUT);
		else
			err = rg_set_system_error("cannot write");
	}
	/* A response with bytes missing must not be continued. */
	client->has_write_error |= err != 0;
	out->len = 0;
	return err ? rg_prefix_error(err, "the client") : 0;
}

/* Appends to @client->in. Sets @client->eof at EOF and after any error. */
static int fill_input(struct client *client)
{
	uint8_t *buffer = rg_buf_reserve(&client->in, READ_SIZE);
	ssize_t len;
	int err = 0;

	while (!err && (len = read(client->fd, buffer, READ_SIZE)) < 0 &&
	       errno == EAGAIN)
		err = slot_wait(client->slot, client->fd, POLLIN);
	client->eof = len <= 0;
	client->in.len += len > 0 ? len : 0;
	return err;
}

/*
 * Blocks for a part. Gives RG_MESSAGE_PART_NONE only at the connection's end.
 */
static int read_part(struct client *client, struct rg_message_part *part)
{
	for (;;) {
		int err = rg_http_read(client->http, &client->in, client->eof,
				       part);

		if (err || part->kind != RG_MESSAGE_PART_NONE || client->eof)
			return err;
		/* There may be a "100 Continue" to send. */
		err = client->is_responding ? 0 : flush_output(client);
		if (err)
			return err;
		err = fill_input(client);
		/* Between requests, the connection just closes. */
		if (err && !rg_http_is_reusable(client->http))
			return err;
	}
}

static int read_request(void *user_data, struct rg_message_part *part)
{
	struct client *client = user_data;
	const int err = read_part(client, part);

	return err ? rg_prefix_error(err, "the client's request") : 0;
}

static char *get_warning_codes(const struct client *client)
{
	json_auto_t *warnings = NULL;

	if (client->warning_codes)
		return rg_strdup(client->warning_codes);
	warnings = rg_report_preview_warnings(client->transfer.report);
	return warnings_join_codes(warnings, ", ");
}

/* Returns how many headers it wrote, which is at most 2. */
static size_t list_report_headers(const struct client *client,
				  const char *warning_codes,
				  struct rg_header *headers)
{
	size_t count = 0;

	if (client->report_name)
		headers[count++] = HEADER(REPORT_HEADER, client->report_name);
	if (warning_codes && *warning_codes)
		headers[count++] = HEADER(WARNINGS_HEADER, warning_codes);
	return count;
}

static int write_head(struct client *client, const struct rg_head *original)
{
	const bool is_head =
		rg_span_equal_str(client->transfer.head->method, "HEAD");
	rg_autofree char *warning_codes = get_warning_codes(client);
	struct rg_header headers[RG_HTTP_MAX_HEADERS + 2];
	struct rg_head head = *original;

	head.headers = headers;
	head.header_count = list_report_headers(client, warning_codes, headers);
	for (size_t i = 0; i < original->header_count; i++)
		if (!rg_span_equal_str(original->headers[i].name,
				       REPORT_HEADER) &&
		    !rg_span_equal_str(original->headers[i].name,
				       WARNINGS_HEADER))
			headers[head.header_count++] = original->headers[i];
	/* With a length, the client would not wait for the report's check. */
	if (rg_response_has_body(is_head, head.status))
		head.length = RG_LENGTH_STREAMED;
	return rg_http_write(client->http, &(struct rg_message_part){
						   .kind = RG_MESSAGE_PART_HEAD,
						   .head = &head });
}

/*
 * The trailer has every warning, those found after the head was sent included.
 */
static int write_end(struct client *client)
{
	struct rg_header headers[2];
	const struct rg_head trailers = {
		.headers = headers,
		.header_count = list_report_headers(
			client, client->warning_codes, headers),
	};

	return rg_http_write_trailers(client->http, &trailers);
}

static void set_abortive_close(const struct client *client, bool is_abortive)
{
	const struct linger option = { .l_onoff = is_abortive };

	setsockopt(client->fd, SOL_SOCKET, SO_LINGER, &option, sizeof(option));
}

/*
 * From the head to the end, closing the socket resets the connection, even if
 * this process is killed. An HTTP/1.0 client would read a FIN as a successful
 * end.
 */
static int write_response(void *user_data, const struct rg_message_part *part)
{
	struct client *client = user_data;
	int err;

	if (part->kind == RG_MESSAGE_PART_HEAD) {
		err = write_head(client, part->head);
		client->is_responding = !err;
		set_abortive_close(client, client->is_responding);
		return err;
	}
	if (part->kind == RG_MESSAGE_PART_BODY)
		return rg_http_write(client->http, part) ?:
							   flush_output(client);
	err = write_end(client) ?: flush_output(client);
	if (!err)
		set_abortive_close(client, false);
	return err;
}

static bool is_client_disconnected(void *user_data)
{
	const struct client *client = user_data;
	struct pollfd descriptor = { .fd = client->fd, .events = POLLRDHUP };

	/* A half-close cannot be distinguished from a disconnect. */
	if (poll(&descriptor, 1, 0) <= 0)
		return false;
	rg_set_error(-ECONNRESET, "the client disconnected");
	return true;
}

/* rg_get_error() in the form that the OpenAI and Anthropic SDKs both raise. */
static char *format_error(void)
{
	rg_autobuf struct rg_buf message = {};
	json_auto_t *error = NULL;

	/* JSON cannot hold the bytes that are not UTF-8 in a gateway's text. */
	rg_buf_append_escaped(&message, rg_span_from_str(rg_get_error()));
	error = json_pack("{ss s{ssss}}", "type", "error", "error", "message",
			  rg_buf_to_str(&message), "type", "relgate_error");
	return json_dumps(error, JSON_ENSURE_ASCII);
}

/* Without X-Should-Retry, those SDKs would send any failed request again. */
static void send_error_response(struct client *client, unsigned int status)
{
	rg_autofree char *text = format_error();
	struct rg_header headers[4] = {
		HEADER("content-type", "application/json"),
		client->transfer.is_retryable ?
			HEADER("retry-after", RETRY_AFTER_SECONDS) :
			HEADER("x-should-retry", "false"),
	};
	const struct rg_head head = {
		.status = status,
		.headers = headers,
		.header_count = 2 + list_report_headers(client,
							client->warning_codes,
							headers + 2),
		.length = (int64_t)strlen(text),
	};
	const struct rg_message_part parts[] = {
		{ .kind = RG_MESSAGE_PART_HEAD, .head = &head },
		{ .kind = RG_MESSAGE_PART_BODY,
		  .bytes = rg_span_from_str(text) },
		{ .kind = RG_MESSAGE_PART_END },
	};

	rg_warn("%s", rg_get_error());
	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		rg_http_write(client->http, &parts[i]);
}

/*
 * With DNS rebinding, a web page can reach this port under its own host name.
 */
static bool is_local_host(struct rg_span host)
{
	struct in6_addr address;
	struct rg_url url;

	if (!host.data || rg_url_parse_authority(&url, false, host))
		return false;
	rg_url_free(&url);
	return !strcmp(url.host, "localhost") ||
	       (!rg_address_parse(url.host, &address) && is_loopback(&address));
}

static int check_caller(const struct rg_head *head)
{
	static const char *const browser_headers[] = { "origin", "referer",
						       "sec-fetch-site" };

	for (size_t i = 0; i < ARRAY_SIZE(browser_headers); i++)
		if (rg_head_find_header(head, browser_headers[i]).data)
			return rg_set_error(
				-EACCES,
				"requests from web pages are refused, and the request has the header %s",
				browser_headers[i]);
	if (!is_local_host(rg_head_find_header(head, "host")))
		return rg_set_error(
			-EACCES,
			"the Host header must be localhost or a loopback address");
	if (head->target.data[0] != '/')
		return rg_set_error(
			-EACCES,
			"relgate serve is not an HTTP proxy: use its address as the base URL");
	return 0;
}

static bool is_header_stripped(const struct server *server, struct rg_span name)
{
	static const char *const names[] = {
		"api-key", "authorization",	  "cookie",	    "expect",
		"host",	   "openai-organization", "openai-project", "x-api-key",
	};

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (rg_span_equal_str(name, names[i]))
			return true;
	for (size_t i = 0; i < server->headers.count; i++)
		if (rg_span_equal(name, server->headers.items[i].name))
			return true;
	return false;
}

static int handle_report(void *user_data)
{
	struct client *client = user_data;
	const struct rg_report *report = client->transfer.report;
	int err;

	client->warning_codes =
		warnings_join_codes(rg_report_get_warnings(report), ", ");
	warnings_log(rg_report_get_warnings(report), client->report_name);
	err = reports_save(client->server, client->report_name, report,
			   client->transfer.is_cancelled);
	return err ? rg_prefix_error(err, "cannot save the report") : 0;
}

static int forward_request(struct client *client,
			   const struct rg_head *original)
{
	const struct server *server = client->server;
	struct rg_header headers[2 * RG_HTTP_MAX_HEADERS];
	struct rg_head head = *original;
	int err;

	head.headers = headers;
	head.header_count = headers_copy_sendable(&server->headers, headers);
	for (size_t i = 0; i < original->header_count; i++)
		if (!is_header_stripped(server, original->headers[i].name))
			headers[head.header_count++] = original->headers[i];

	client->report_name = reports_create_name();
	client->transfer = (struct transfer){
		.device = &server->device,
		.service = server->service,
		.head = &head,
		.read_request = read_request,
		.write_response = write_response,
		.is_client_disconnected = is_client_disconnected,
		.on_report = handle_report,
		.user_data = client,
		/*
		 * A document's head is then unsent at a failure, so the client
		 * gets a 502 with X-Should-Retry: false, not a reset.
		 */
		.buffer_documents = true,
	};
	err = transfer_run(&client->transfer);
	client->transfer.head = NULL;
	if (!client->transfer.report) {
		free(client->report_name);
		client->report_name = NULL;
	}
	return err;
}

/* Resets the connection, after sending an error event to an SSE client. */
static void abort_response(struct client *client)
{
	rg_autofree char *error = format_error();
	rg_autofree char *event =
		rg_asprintf("event: error\ndata: %s\n\n", error);
	const struct rg_message_part part = {
		.kind = RG_MESSAGE_PART_BODY, .bytes = rg_span_from_str(event)
	};

	rg_warn("%s: %s", client->report_name, rg_get_error());
	/* One attempt: a client that does not read must not delay the reset. */
	if (client->transfer.is_between_events && !client->has_write_error &&
	    !rg_http_write(client->http, &part))
		send(client->fd, client->out.data, client->out.len, 0);
	rg_closep(&client->fd);
}

/* True if the connection may carry another request. */
static bool serve_next_request(struct client *client)
{
	struct rg_message_part part;
	int err;

	slot_begin_phase(client->slot, true);
	err = read_part(client, &part);
	if (!err && part.kind != RG_MESSAGE_PART_HEAD)
		return false;
	slot_begin_phase(client->slot, false);
	if (err) {
		send_error_response(client, err == -EMSGSIZE ? 431 : 400);
	} else if (check_caller(part.head)) {
		send_error_response(client, 403);
	} else if (reports_check_capacity(client->server)) {
		send_error_response(client, 507);
	} else if (forward_request(client, part.head)) {
		if (client->is_responding)
			abort_response(client);
		else
			send_error_response(
				client,
				client->transfer.is_retryable ? 503 : 502);
	}
	rg_report_free(client->transfer.report);
	client->transfer = (struct transfer){};
	free(client->warning_codes);
	client->warning_codes = NULL;
	free(client->report_name);
	client->report_name = NULL;
	client->is_responding = false;
	return client->fd >= 0 && !flush_output(client) &&
	       rg_http_is_reusable(client->http);
}

/*
 * Closing with unread input would send a reset, which can discard the response.
 */
static void drain_and_close(struct client *client)
{
	slot_begin_phase(client->slot, true);
	shutdown(client->fd, SHUT_WR);
	for (int i = 0; i < LINGER_READS && !client->eof; i++) {
		client->in.len = 0;
		fill_input(client);
	}
	rg_closep(&client->fd);
}

void client_serve(const struct server *server, struct slot *slot, int fd)
{
	struct client client = { .server = server, .slot = slot, .fd = fd };

	/* A reset discards a small segment that Nagle's algorithm delayed. */
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	client.http = rg_http_new_server(&client.out);
	while (serve_next_request(&client) && !stop_is_interrupted())
		;
	if (client.fd >= 0 && !stop_is_interrupted())
		drain_and_close(&client);
	rg_http_free(client.http);
	rg_buf_free(&client.in);
	rg_buf_free(&client.out);
}
