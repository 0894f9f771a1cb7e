// SPDX-License-Identifier: Apache-2.0
/*
 * Reads HTTP/1.1 messages one part at a time. Line endings are checked here,
 * because some versions of llhttp accept a bare CR or LF, or a folded header.
 */
#include "private.h"

#define MAX_INTERIM_RESPONSES 100
#define CRLF_SIZE 2

/* A read step returns a negative errno or one of these. */
enum {
	STEP_RETURN, /* a part is ready, or more input is needed */
	STEP_CONTINUE,
};

/*
 * Returns the size of the line at @offset, including CRLF; 0 if it is
 * incomplete; or a negative errno.
 */
static int get_line_size(const struct rg_buf *in, size_t offset)
{
	const size_t limit = in->len < RG_HTTP_MAX_HEAD ? in->len :
							  RG_HTTP_MAX_HEAD;
	const uint8_t *line, *lf;

	if (offset == in->len)
		return 0;
	line = in->data + offset;
	lf = memchr(line, '\n', limit - offset);
	if (!lf)
		return in->len > limit ? rg_http_set_too_large_error() : 0;
	if (lf == line || memchr(line, '\r', lf - line) != lf - 1)
		return rg_set_error(-EBADMSG, "a line has a bare CR or LF");
	if (http_is_space(line[0]))
		return rg_set_error(
			-EBADMSG,
			"a line starts with space, as in a folded header");
	return lf + 1 - line;
}

static struct rg_span consume_bytes(struct rg_buf *in, size_t len)
{
	const struct rg_span bytes = RG_SPAN(in->data, len);

	rg_buf_consume(in, len);
	return bytes;
}

/* Consumes the lines through the first empty one, once all have arrived. */
static int consume_header_block(struct rg_http *http, struct rg_buf *in,
				struct rg_span *block)
{
	int size;

	do {
		size = get_line_size(in, http->scanned);
		if (size <= 0)
			return size;
		http->scanned += size;
	} while (size > CRLF_SIZE);
	*block = consume_bytes(in, http->scanned);
	http->scanned = 0;
	return STEP_CONTINUE;
}

static void expect_body(struct rg_http *http, int64_t length)
{
	http->unread = length > 0 ? length : 0;
	http->read_state = length == RG_LENGTH_STREAMED	 ? HTTP_CHUNKED :
			   length == RG_LENGTH_WEBSOCKET ? HTTP_UNTIL_CLOSE :
							   HTTP_FIXED_LENGTH;
}

static void begin_request(struct rg_http *http, const struct rg_head *head)
{
	http_begin_exchange(http, head);
	http->write_state = HTTP_HEAD_PENDING;
	expect_body(http, head->length);
	if (!http->unread && http->read_state != HTTP_CHUNKED)
		http->continue_pending = false;
}

/*
 * Selects how to read the body, and makes @head->length agree. A response that
 * may have a body but has no framing header ends at EOF.
 */
static void begin_response(struct rg_http *http, struct rg_head *head)
{
	if (!rg_response_has_body(http->is_head, head->status) ||
	    (http->is_connect && head->status / 100 == 2)) {
		if (head->length < 0 || head->status == 204)
			head->length = RG_LENGTH_NO_BODY;
		expect_body(http, 0);
	} else if (head->length == RG_LENGTH_NO_BODY) {
		head->length = RG_LENGTH_STREAMED;
		http->read_state = HTTP_UNTIL_CLOSE;
		http->keep_alive = false;
	} else {
		expect_body(http, head->length);
	}
}

static int read_head(struct rg_http *http, struct rg_buf *in,
		     struct rg_message_part *part)
{
	struct rg_head *head = &http->message.head;
	struct rg_span text = { 0 };
	int ret = consume_header_block(http, in, &text);

	/* An empty line may precede a message: RFC 9112, section 2.2. */
	if (ret != STEP_CONTINUE || text.len == CRLF_SIZE)
		return ret;
	ret = http_parse_head(http, text);
	if (ret)
		return ret;
	if (head->status / 100 == 1 && head->status != 101) {
		if (++http->interim_count > MAX_INTERIM_RESPONSES)
			return rg_set_error(-EBADMSG,
					    "over %d interim responses",
					    MAX_INTERIM_RESPONSES);
		return STEP_CONTINUE;
	}
	ret = rg_head_check(head);
	if (ret)
		return ret;

	if (http->server)
		begin_request(http, head);
	else
		begin_response(http, head);
	part->kind = RG_MESSAGE_PART_HEAD;
	return STEP_RETURN;
}

static int end_message(struct rg_http *http, struct rg_message_part *part)
{
	http->read_state = HTTP_ENDED;
	part->kind = RG_MESSAGE_PART_END;
	return STEP_RETURN;
}

static int read_bytes(struct rg_buf *in, uint64_t max,
		      struct rg_message_part *part)
{
	if (in->len) {
		part->kind = RG_MESSAGE_PART_BODY;
		part->bytes = consume_bytes(in, in->len < max ? in->len : max);
	}
	return STEP_RETURN;
}

static int read_fixed_length(struct rg_http *http, struct rg_buf *in,
			     struct rg_message_part *part)
{
	if (!http->unread)
		return end_message(http, part);
	read_bytes(in, http->unread, part);
	http->unread -= part->bytes.len;
	return STEP_RETURN;
}

static int read_until_close(struct rg_http *http, struct rg_buf *in, bool eof,
			    struct rg_message_part *part)
{
	return eof && !in->len ? end_message(http, part) :
				 read_bytes(in, in->len, part);
}

/* Reads a chunk's size line, or the CRLF after its data. */
static int read_chunk_line(struct rg_http *http, struct rg_buf *in)
{
	int err, size = get_line_size(in, 0);

	if (size <= 0)
		return size;
	if (http->read_state == HTTP_CHUNK_END && size != CRLF_SIZE)
		return rg_set_error(-EBADMSG,
				    "a chunk is longer than its size");
	err = http_parse(http, consume_bytes(in, size));
	if (err)
		return err;
	if (http->read_state == HTTP_CHUNK_END) {
		http->read_state = HTTP_CHUNKED;
	} else {
		http->unread = http->parser.content_length;
		http->read_state = http->unread ? HTTP_CHUNK_DATA :
						  HTTP_TRAILERS;
	}
	return STEP_CONTINUE;
}

static int read_chunk_data(struct rg_http *http, struct rg_buf *in,
			   struct rg_message_part *part)
{
	if (!in->len)
		return STEP_RETURN;
	read_fixed_length(http, in, part);
	if (!http->unread)
		http->read_state = HTTP_CHUNK_END;
	return http_parse(http, part->bytes);
}

static int read_trailers(struct rg_http *http, struct rg_buf *in,
			 struct rg_message_part *part)
{
	struct rg_span text = { 0 };
	int ret = consume_header_block(http, in, &text);

	if (ret != STEP_CONTINUE)
		return ret;
	ret = text.len > CRLF_SIZE ? http_parse_trailers(http, text) : 0;
	return ret ?: end_message(http, part);
}

static int read_between_messages(struct rg_http *http, struct rg_buf *in,
				 struct rg_message_part *part)
{
	if (!in->len || !rg_http_is_reusable(http))
		return STEP_RETURN;
	if (!http->server)
		return rg_set_error(
			-EBADMSG, "a response arrived with no request pending");
	return read_head(http, in, part);
}

static int run_read_step(struct rg_http *http, struct rg_buf *in, bool eof,
			 struct rg_message_part *part)
{
	switch (http->read_state) {
	case HTTP_ENDED:
		return read_between_messages(http, in, part);
	case HTTP_HEAD_PENDING:
		return read_head(http, in, part);
	case HTTP_FIXED_LENGTH:
		return read_fixed_length(http, in, part);
	case HTTP_UNTIL_CLOSE:
		return read_until_close(http, in, eof, part);
	case HTTP_CHUNKED:
	case HTTP_CHUNK_END:
		return read_chunk_line(http, in);
	case HTTP_CHUNK_DATA:
		return read_chunk_data(http, in, part);
	case HTTP_TRAILERS:
		return read_trailers(http, in, part);
	default:
		return rg_set_error(-EBADMSG,
				    "the connection has already failed");
	}
}

static int check_end_of_input(const struct rg_http *http,
			      const struct rg_buf *in)
{
	if (http->read_state == HTTP_HEAD_PENDING && !in->len)
		return rg_set_error(
			-ECONNRESET,
			"the connection closed before a response arrived");
	if (http->read_state != HTTP_ENDED ||
	    (in->len && rg_http_is_reusable(http)))
		return rg_set_error(
			-ECONNRESET,
			"the connection closed in the middle of a message");
	return 0;
}

int rg_http_read(struct rg_http *http, struct rg_buf *in, bool eof,
		 struct rg_message_part *part)
{
	const bool idle = rg_http_is_reusable(http);
	int ret;

	/* So that an error never exposes the previous request's head. */
	if (idle)
		http->message.head = (struct rg_head){ 0 };

	/*
	 * 100 Continue is written at the read after the head, so that a server
	 * which refuses the request at its head never asks for the body.
	 */
	if (http->continue_pending)
		rg_buf_append_str(http->out, "HTTP/1.1 100 Continue\r\n\r\n");
	http->continue_pending = false;

	*part = (struct rg_message_part){ .head = &http->message.head };
	do
		ret = run_read_step(http, in, eof, part);
	while (ret == STEP_CONTINUE);
	if (!ret && eof && part->kind == RG_MESSAGE_PART_NONE)
		ret = check_end_of_input(http, in);
	if (!ret)
		return 0;

	/* Let the server answer a request whose head was invalid. */
	if (idle && http->server) {
		http_begin_exchange(http, &(struct rg_head){ 0 });
		http->write_state = HTTP_HEAD_PENDING;
	}
	http->read_state = HTTP_FAILED;
	http->keep_alive = false;
	http->continue_pending = false;
	part->kind = RG_MESSAGE_PART_NONE;
	return ret;
}

const struct rg_head *rg_http_get_trailers(const struct rg_http *http)
{
	return &http->trailers.head;
}
