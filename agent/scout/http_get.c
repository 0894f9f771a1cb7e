// SPDX-License-Identifier: Apache-2.0
/*
 * A blocking HTTP GET, built on the streams and the parser that the other
 * processes use. libcurl would add two dozen libraries to the node, and double
 * its memory usage.
 */
#include <string.h>
#include <strings.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "lib/base/gzip.h"
#include "lib/http/http.h"
#include "lib/net/stream.h"
#include "lib/net/tls.h"

#include "scout.h"

struct transfer {
	struct rg_stream stream;
	struct rg_http *http;
	struct event *timer;
	bool timed_out;
	bool is_gzipped;
	struct rg_buf body;
};

/* Separate from the process's loop, whose events must not run mid-transfer. */
static struct event_base *transfer_loop;

void http_get_init(void)
{
	transfer_loop = event_base_new();
	if (!transfer_loop)
		rg_die("cannot create an event loop");
}

static void transfer_free(struct transfer *transfer)
{
	rg_stream_close(&transfer->stream);
	rg_http_free(transfer->http);
	if (transfer->timer)
		event_free(transfer->timer);
	rg_buf_free(&transfer->body);
}

/* Any event makes event_base_loop() return to read_next_part(). */
static void on_stream_event(void *unused)
{
}

static void on_deadline(evutil_socket_t fd, short events, void *timed_out)
{
	*(bool *)timed_out = true;
}

static int start_tls(struct rg_stream *stream, const struct rg_url *url)
{
	static SSL_CTX *tls_context;
	SSL *tls;
	int err;

	tls_context = tls_context ?: rg_tls_client_new();
	err = rg_tls_trust_system(tls_context);
	if (err)
		return rg_prefix_error(-EIO, "install ca-certificates");
	tls = SSL_new(tls_context);
	if (!tls || !rg_tls_expect_host(tls, url))
		rg_die("cannot start TLS");
	SSL_set_connect_state(tls);
	rg_stream_start_tls(stream, tls);
	return 0;
}

static int connect_stream(struct rg_stream *stream, const struct rg_url *url)
{
	struct rg_endpoint endpoint = { .port = url->port };
	int fd = rg_address_parse(url->host, &endpoint.address) ?:
			 rg_tcp_create_socket(&endpoint);

	if (fd < 0)
		return fd;
	rg_stream_open(stream, transfer_loop, fd, on_stream_event, NULL);
	rg_stream_connect(stream, &endpoint);
	return url->tls ? start_tls(stream, url) : 0;
}

static int write_request(struct rg_http *http, const struct rg_url *url,
			 struct rg_span authority)
{
	const struct rg_header headers[] = {
		{ rg_span_from_str("host"), authority },
		{ rg_span_from_str("accept-encoding"),
		  rg_span_from_str("gzip") },
	};
	const struct rg_head head = {
		.method = rg_span_from_str("GET"),
		.target = rg_span_from_str(url->target),
		.headers = headers,
		.header_count = ARRAY_SIZE(headers),
		.length = RG_LENGTH_NO_BODY,
	};
	const struct rg_message_part start = { .kind = RG_MESSAGE_PART_HEAD,
					       .head = &head };
	const struct rg_message_part end = { .kind = RG_MESSAGE_PART_END };

	return rg_http_write(http, &start) ?: rg_http_write(http, &end);
}

static int get_stream_error(const struct rg_stream *stream)
{
	const long verify_result =
		stream->tls ? SSL_get_verify_result(stream->tls) : X509_V_OK;
	const char *reason =
		stream->tls_error ? ERR_reason_error_string(stream->tls_error) :
				    NULL;

	if (verify_result != X509_V_OK)
		reason = X509_verify_cert_error_string(verify_result);
	return rg_set_error(-EIO, "%s", reason ?: strerror(-stream->error));
}

static int read_next_part(struct transfer *transfer,
			  struct rg_message_part *part)
{
	struct rg_stream *stream = &transfer->stream;

	while (!transfer->timed_out) {
		int err;

		/*
		 * The parser would accept this EOF as the end of a body that
		 * has no declared length.
		 */
		if (rg_stream_was_truncated(stream))
			return get_stream_error(stream);
		err = rg_http_read(transfer->http, &stream->in, stream->eof,
				   part);
		if (err || part->kind != RG_MESSAGE_PART_NONE)
			return err;
		if (stream->eof)
			return rg_set_error(
				-EIO,
				"the connection closed without a response");
		rg_stream_flush(stream);
		if (!rg_stream_fill(stream))
			event_base_loop(transfer_loop, EVLOOP_ONCE);
	}
	return rg_set_error(-ETIMEDOUT, "timed out waiting for the response");
}

static int handle_response_head(struct transfer *transfer,
				const struct rg_head *head)
{
	rg_autofree char *coding =
		rg_span_dup(rg_head_find_header(head, "content-encoding"));

	if (head->status != 200)
		return rg_set_error(head->status == 404 ? -ENOENT : -EIO,
				    "HTTP status %u", head->status);
	transfer->is_gzipped = !strcasecmp(coding, "gzip");
	if (*coding && !transfer->is_gzipped && strcasecmp(coding, "identity"))
		return rg_set_error(
			-EIO,
			"the response's content-encoding is not gzip or identity");
	return 0;
}

static int check_size(size_t size, size_t max_size)
{
	if (size > max_size)
		return rg_set_error(
			-EFBIG, "the response is over the limit of %zu bytes",
			max_size);
	return 0;
}

static int decompress_body(struct rg_buf *body, size_t max_size)
{
	rg_autobuf struct rg_buf compressed = *body;

	*body = (struct rg_buf){ 0 };
	if (!rg_gunzip(body, rg_buf_to_span(&compressed), max_size) &&
	    body->len <= max_size)
		return rg_set_error(-EIO, "the response is not valid gzip");
	return check_size(body->len, max_size);
}

static int receive_response(struct transfer *transfer, size_t max_size)
{
	struct rg_message_part part = { 0 };
	int err = 0;

	while (!err && part.kind != RG_MESSAGE_PART_END) {
		err = read_next_part(transfer, &part);
		if (!err && part.kind == RG_MESSAGE_PART_HEAD)
			err = handle_response_head(transfer, part.head);
		if (!err && part.kind == RG_MESSAGE_PART_BODY) {
			rg_buf_append(&transfer->body, part.bytes);
			/* Allow for gzip expanding incompressible data. */
			if (transfer->body.len > max_size + max_size / 8 + 64)
				break;
		}
	}
	if (!err && transfer->is_gzipped && part.kind == RG_MESSAGE_PART_END)
		return decompress_body(&transfer->body, max_size);
	return err ?: check_size(transfer->body.len, max_size);
}

int http_get(const char *url_text, size_t max_size, unsigned int timeout_ms,
	     struct rg_buf *out)
{
	RG_CLEANUP(transfer_free) struct transfer transfer = { 0 };
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 };
	rg_autobuf struct rg_buf authority = { 0 };
	int err = rg_url_parse(&url, rg_span_from_str(url_text)) ?:
			  connect_stream(&transfer.stream, &url);

	if (err)
		return rg_prefix_error(err, "%s", url_text);
	transfer.http = rg_http_new_client(&transfer.stream.out);
	transfer.timer =
		evtimer_new(transfer_loop, on_deadline, &transfer.timed_out);
	if (!transfer.timer)
		rg_die("cannot create a timer");
	rg_timer_set(transfer.timer, timeout_ms);
	rg_url_format_authority(&authority, &url);
	err = write_request(transfer.http, &url, rg_buf_to_span(&authority)) ?:
		      receive_response(&transfer, max_size);
	if (err)
		return rg_prefix_error(err, "%s", url_text);
	rg_buf_append(out, rg_buf_to_span(&transfer.body));
	return 0;
}
