// SPDX-License-Identifier: Apache-2.0
/* callout's response filter, reading from a scripted tool. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/param.h>

#include <brotli/encode.h>
#include <cmocka.h>
#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include "lib/base/text.h"

#include "callout/filter.h"

#define TOKEN "sk-Tok/en+0123456789"
#define MASKED "********************"
#define BYTES(literal) RG_SPAN(literal, sizeof(literal) - 1)
#define HEADER(name, value) ((struct rg_header){ BYTES(name), BYTES(value) })
#define GZIP_WINDOW_BITS (MAX_WBITS + 16)
#define MEBIBYTE ((size_t)1024 * 1024)

/* One call: the response that the tool sends, and what the app has received. */
struct fixture {
	struct exchange exchange;
	struct peer peer;
	struct mask mask;
	struct filter *filter;
	unsigned int large_decoder_count;

	struct rg_head head;
	struct rg_head trailers;
	bool head_sent;
	struct rg_span body; /* what is left to send */
	size_t piece_size;
	bool stays_open;

	struct rg_buf fields; /* "STATUS LENGTH\n", then "name: value\n" */
	struct rg_buf received;
	bool ended;
};

#define autofixture RG_CLEANUP(free_fixture)

static int read_scripted(struct exchange *exchange,
			 struct rg_message_part *part)
{
	struct fixture *f = (struct fixture *)exchange;
	const size_t length = MIN(f->body.len, f->piece_size);

	*part = (struct rg_message_part){ .head = &f->head };
	if (!f->head_sent) {
		f->head_sent = true;
		part->kind = RG_MESSAGE_PART_HEAD;
		return rg_head_check(&f->head);
	}
	if (length) {
		part->kind = RG_MESSAGE_PART_BODY;
		part->bytes = RG_SPAN(f->body.data, length);
		f->body = RG_SPAN(f->body.data + length, f->body.len - length);
	} else if (!f->stays_open) {
		part->kind = RG_MESSAGE_PART_END;
		part->head = &f->trailers;
	}
	return 0;
}

static void ignore_peer(struct peer *peer)
{
}

static void init_fixture(struct fixture *f, const char *credential,
			 const struct rg_header *header)
{
	static const struct protocol scripted = { .read = read_scripted };

	*f = (struct fixture){
		.exchange.peer = &f->peer,
		.peer = { .protocol = &scripted, .serve = ignore_peer },
		.head = { .status = 200,
			  .headers = header,
			  .header_count = header != NULL,
			  .length = RG_LENGTH_STREAMED },
		.piece_size = SIZE_MAX,
	};
	mask_add_credential(&f->mask, rg_span_from_str(credential));
	f->filter = filter_new(&f->mask, &f->large_decoder_count);
}

static void free_fixture(struct fixture *f)
{
	filter_free(f->filter);
	mask_free(&f->mask);
	rg_buf_free(&f->fields);
	rg_buf_free(&f->received);
}

static void append_headers(struct rg_buf *out, const struct rg_head *head)
{
	for (size_t i = 0; i < head->header_count; i++)
		rg_buf_printf(out, "%.*s: %.*s\n",
			      RG_SPAN_ARG(head->headers[i].name),
			      RG_SPAN_ARG(head->headers[i].value));
}

/* Sends @body from the tool, and collects all of the filter's output. */
static int send_body(struct fixture *f, struct rg_span body)
{
	struct rg_message_part part;
	int err = 0;

	f->body = body;
	while (!f->ended &&
	       !(err = filter_read(f->filter, &f->exchange, &part)) &&
	       part.kind != RG_MESSAGE_PART_NONE) {
		if (part.kind == RG_MESSAGE_PART_HEAD)
			rg_buf_printf(&f->fields, "%u %ld\n", part.head->status,
				      part.head->length);
		if (part.kind == RG_MESSAGE_PART_BODY)
			rg_buf_append(&f->received, part.bytes);
		else
			append_headers(&f->fields, part.head);
		f->ended = part.kind == RG_MESSAGE_PART_END;
	}
	return err;
}

static void assert_received(struct fixture *f, struct rg_span expected)
{
	assert_int_equal(f->received.len, expected.len);
	assert_memory_equal(f->received.data, expected.data, expected.len);
}

static void assert_unsearchable(struct fixture *f, struct rg_span body,
				const char *expected_message)
{
	assert_int_equal(send_body(f, body), -EBADMSG);
	if (!strstr(rg_get_error(), expected_message))
		fail_msg("unexpected error: %s", rg_get_error());
}

/* Checks that the result is the same for each size of the tool's pieces. */
static void assert_masked(const char *credential,
			  const struct rg_header *header, struct rg_span body,
			  struct rg_span expected)
{
	for (size_t size = 1; size <= body.len; size++) {
		autofixture struct fixture f;

		init_fixture(&f, credential, header);
		f.piece_size = size;
		assert_int_equal(send_body(&f, body), 0);
		assert_true(f.ended);
		assert_received(&f, expected);
	}
}

/* Masking replaces exactly @secret, between @before and @after. */
static void assert_text_masked(const char *credential, const char *before,
			       const char *secret, const char *after)
{
	rg_autofree char *body = rg_asprintf("%s%s%s", before, secret, after);
	rg_autofree char *expected = rg_strdup(body);

	memset(expected + strlen(before), '*', strlen(secret));
	assert_masked(credential, NULL, rg_span_from_str(body),
		      rg_span_from_str(expected));
}

static void test_filter_escaped_secret_in_any_pieces_is_masked(void **state)
{
	static const char *const spellings[] = {
		TOKEN,
		("Bearer " TOKEN),
		"SK-TOK/EN+0123456789",
		"sk-Tok/en 0123456789",
		"Bearer+sk-Tok%2Fen%2b0123456789",
		"%73k-Tok%252Fen%25252B012345678%39",
		"sk-Tok\\/en\\u002B0123456789",
		"\\u0073k-Tok\\\\\\/en\\\\u002b012345678\\x39",
		"sk-Tok&#x2F;en&#43;0123456789",
	};

	for (size_t i = 0; i < ARRAY_SIZE(spellings); i++) {
		assert_text_masked("Bearer " TOKEN, "", spellings[i], "");
		assert_text_masked("Bearer " TOKEN, "100% sk-sk-", spellings[i],
				   "\"sk-Tok");
	}
	assert_text_masked("a\\b\"c%41&d%", "", "a\\b\"c%41&d%", "20 more");
	assert_text_masked("a\\b\"c%41&d%", "\"", "a\\\\b\\\"c%41\\u0026d%",
			   "\"");
	assert_text_masked("a\\b\"c%41&d%", "", "a%5Cb%22c%2541%26d%25", "");
	assert_text_masked("a\\b\"c%41&d%", "", "a\\b&quot;c%41&amp;d%", "");
	assert_text_masked("p\xc3\xa4ss\xf0\x9f\x94\x91", "",
			   "p\\u00e4ss\\ud83d\\udd11", "");
	assert_text_masked("abababab", "", "abababababab", "a");
	assert_text_masked("theme=dark; id=0123456789abcdef", "dark ",
			   "0123456789abcdef", "");
}

static void test_filter_basic_credential_decoded_is_masked(void **state)
{
	const char *login = "Basic Ym9iQGV4YW1wbGUudGVzdDpodW50ZXItdHdvMg==";
	const char *key = "Basic c2tfbGl2ZV8wMTIzNDU2Nzg5Og==";

	assert_text_masked(login, "", "bob@example.test:hunter-two2", "");
	assert_text_masked(login, "bob@example.test, ", "hunter-two2", "");
	assert_text_masked(key, "key ", "sk_live_0123456789", " is wrong");
}

static void test_filter_base64_at_any_alignment_is_masked(void **state)
{
	for (size_t alignment = 0; alignment < 3; alignment++) {
		rg_autofree char *text = rg_asprintf(
			"%.*s" TOKEN "!", (int)alignment + 3, "12345");
		rg_autobuf struct rg_buf encoded = { 0 };

		rg_buf_append_base64(&encoded, rg_span_from_str(text));
		for (size_t size = 1; size <= encoded.len; size++) {
			rg_autobuf struct rg_buf decoded = { 0 };
			autofixture struct fixture f;

			init_fixture(&f, TOKEN, NULL);
			f.piece_size = size;
			send_body(&f, rg_buf_to_span(&encoded));
			assert_int_equal(rg_buf_decode_base64(
						 &decoded,
						 rg_buf_to_span(&f.received)),
					 0);
			/* Only the first and last bits can remain. */
			assert_memory_equal(decoded.data + 3 + alignment + 2,
					    MASKED, strlen(TOKEN) - 3);
		}
	}
}

static void test_filter_base64url_and_hex_are_masked(void **state)
{
	autofixture struct fixture f;

	init_fixture(&f, "a?>b~~c???d0", NULL);
	send_body(&f, BYTES("YT8-Yn5-Yz8_P2Qw 613F3E627E7E633F3F3F6430"));
	assert_received(&f, BYTES("KioqKioqKioqKioq 2a2a2a2a2a2a2a2a2a2a2a2a"));
}

static void test_filter_headers_and_trailers_are_masked(void **state)
{
	const struct rg_header headers[] = {
		HEADER("x-seen", "key token-0123456789."),
		HEADER("token-0123456789", ""),
	};
	autofixture struct fixture f;

	init_fixture(&f, "Bearer Token-0123456789", headers);
	f.head.header_count = 2;
	f.trailers = (struct rg_head){ .headers = headers, .header_count = 1 };
	send_body(&f, BYTES(""));
	assert_string_equal(rg_buf_to_str(&f.fields),
			    "200 -2\nx-seen: key ****************.\n"
			    "****************: \n"
			    "x-seen: key ****************.\n");
}

static void test_filter_error_that_quotes_the_secret_is_masked(void **state)
{
	autofixture struct fixture f;

	init_fixture(&f, "Token-0123456789", &HEADER("token-0123456789", " "));
	assert_unsearchable(&f, BYTES(""), "****************");
}

static size_t count_held_bytes(const char *piece)
{
	autofixture struct fixture f;

	init_fixture(&f, TOKEN, NULL);
	f.stays_open = true;
	send_body(&f, rg_span_from_str(piece));
	return strlen(piece) - f.received.len;
}

static void test_filter_open_stream_holds_only_a_possible_start(void **state)
{
	assert_int_equal(count_held_bytes("data: hello"), 0);
	assert_int_equal(count_held_bytes("data: sk-Tok\n\n"), 0);
	assert_int_equal(count_held_bytes("data: skip"), 0);
	assert_int_equal(count_held_bytes("data: " TOKEN), 0);
	assert_int_equal(count_held_bytes("data: sk"), 2);
	assert_int_equal(count_held_bytes("data: sk-Tok%2"), 8);
}

static void test_filter_right_and_wrong_guesses_are_held_alike(void **state)
{
	for (size_t length = 4; length < strlen(TOKEN); length++) {
		rg_autofree char *guess =
			rg_asprintf("%.*s", (int)length, TOKEN);

		assert_int_equal(count_held_bytes(guess), length);
		guess[length - 1] = '!';
		assert_int_equal(count_held_bytes(guess), length);
	}
}

static void append_deflated(struct rg_buf *out, struct rg_span text,
			    int window_bits)
{
	const size_t capacity = text.len + 64;
	z_stream stream = { .next_in = text.data,
			    .avail_in = text.len,
			    .next_out = rg_buf_reserve(out, capacity),
			    .avail_out = capacity };

	assert_int_equal(deflateInit2(&stream, 1, Z_DEFLATED, window_bits, 8,
				      Z_DEFAULT_STRATEGY),
			 Z_OK);
	assert_int_equal(deflate(&stream, Z_FINISH), Z_STREAM_END);
	out->len += stream.total_out;
	deflateEnd(&stream);
}

static void append_encoded(struct rg_buf *out, const char *coding,
			   struct rg_span text)
{
	size_t length = text.len + 64;
	uint8_t *end = rg_buf_reserve(out, length);

	if (!strcmp(coding, "zstd")) {
		out->len += ZSTD_compress(end, length, text.data, text.len, 1);
	} else if (!strcmp(coding, "br")) {
		assert_true(BrotliEncoderCompress(2, BROTLI_DEFAULT_WINDOW,
						  BROTLI_MODE_GENERIC, text.len,
						  text.data, &length, end));
		out->len += length;
	} else {
		append_deflated(out, text,
				!strcmp(coding, "gzip")	   ? GZIP_WINDOW_BITS :
				!strcmp(coding, "deflate") ? MAX_WBITS :
							     -MAX_WBITS);
	}
}

/* The capitalized one stands for deflate without the zlib header. */
static const char *const codings[] = { "gzip", "deflate", "Deflate", "zstd",
				       "br" };

static void test_filter_compressed_body_is_decoded_and_masked(void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(codings); i++) {
		const struct rg_header header = {
			BYTES("content-encoding"), rg_span_from_str(codings[i])
		};
		rg_autobuf struct rg_buf body = { 0 };
		autofixture struct fixture f;

		append_encoded(&body, codings[i], BYTES(TOKEN " " TOKEN " sk"));
		assert_masked(TOKEN, &header, rg_buf_to_span(&body),
			      BYTES(MASKED " " MASKED " sk"));
		init_fixture(&f, TOKEN, &header);
		f.head.length = (int64_t)body.len - 1;
		assert_unsearchable(&f, RG_SPAN(body.data, body.len - 1),
				    "the body ends inside");
		assert_string_equal(rg_buf_to_str(&f.fields), "200 -2\n");
	}
}

static void test_filter_decompression_bomb_yields_to_the_loop(void **state)
{
	const size_t size = 3 * MEBIBYTE;
	rg_autofree uint8_t *zeros = rg_zalloc(size);

	for (size_t i = 0; i < ARRAY_SIZE(codings); i++) {
		const struct rg_header header = {
			BYTES("content-encoding"), rg_span_from_str(codings[i])
		};
		rg_autobuf struct rg_buf body = { 0 };
		autofixture struct fixture f;

		append_encoded(&body, codings[i], RG_SPAN(zeros, size));
		init_fixture(&f, TOKEN, &header);
		assert_int_equal(send_body(&f, rg_buf_to_span(&body)), 0);
		assert_in_range(f.received.len, 1, 2 * MEBIBYTE);
		for (int iteration = 0; iteration < 10 && !f.ended;
		     iteration++) {
			event_base_loop(current_process.base, EVLOOP_ONCE);
			assert_int_equal(send_body(&f, f.body), 0);
		}
		assert_true(f.ended);
		assert_received(&f, RG_SPAN(zeros, size));
	}
}

static void test_filter_unsearchable_head_is_refused(void **state)
{
	const struct {
		struct rg_header header;
		unsigned int status;
		const char *message;
	} cases[] = {
		{ HEADER("content-encoding", "compress"), 200, "\"compress\"" },
		{ HEADER("content-encoding", "gzip, br"), 200,
		  "more than one" },
		{ HEADER("content-encoding", "br"), 200, "the limit" },
		{ HEADER("content-range", "bytes 0-3/9"), 206, "byte range" },
		{ HEADER("content-type", "multipart/byteranges"), 206,
		  "range" },
		{ HEADER("sec-websocket-extensions", "permessage-deflate"), 101,
		  "not offered" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		autofixture struct fixture f;

		init_fixture(&f, TOKEN, &cases[i].header);
		f.large_decoder_count = MAX_LARGE_DECODERS;
		f.head.status = cases[i].status;
		if (f.head.status == 101)
			f.head.length = RG_LENGTH_WEBSOCKET;
		assert_unsearchable(&f, BYTES(TOKEN), cases[i].message);
		assert_int_equal(f.fields.len + f.received.len, 0);
	}
}

static void assert_request_rewritten(struct fixture *f, const char *method,
				     struct rg_header *headers, size_t count,
				     const char *expected)
{
	struct rg_head head = { .method = rg_span_from_str(method),
				.headers = headers,
				.header_count = count };
	rg_autobuf struct rg_buf text = { 0 };

	filter_rewrite_request(f->filter, &head, headers);
	append_headers(&text, &head);
	assert_string_equal(rg_buf_to_str(&text), expected);
}

static void test_filter_request_accepts_only_searchable_codings(void **state)
{
	struct rg_header headers[] = {
		HEADER("accept-encoding", "br,GZIP;q=0.5 , *, deflate"),
		HEADER("sec-websocket-extensions", "permessage-deflate"),
		HEADER("accept-encoding", "gzip,deflate"),
		HEADER("grpc-accept-encoding", "snappy"),
		HEADER("range", "items=0-9"),
	};
	autofixture struct fixture f;

	init_fixture(&f, TOKEN, NULL);
	assert_request_rewritten(&f, "GET", headers, ARRAY_SIZE(headers),
				 "accept-encoding: GZIP;q=0.5, deflate\n"
				 "accept-encoding: gzip,deflate\n"
				 "grpc-accept-encoding: identity\n"
				 "range: items=0-9\n");
}

static void test_filter_range_inside_the_secret_is_masked(void **state)
{
	enum {
		SIZE = 10000,
		SECRET_OFFSET = 5000
	};
	static const struct {
		const char *requested, *sent;
		size_t first, last; /* of the tool's response */
		const char *fields, *body; /* the app's; NULL if refused */
	} cases[] = {
		{ "4998-5003", "902-9099", 902, 9099,
		  "206 6\ncontent-range: bytes 4998-5003/10000\n", "..****" },
		{ "0-1", "0-4097", 0, 4097,
		  "206 2\ncontent-range: bytes 0-1/10000\n", ".." },
		{ "9998-", "5902-", 5902, 9999,
		  "206 2\ncontent-range: bytes 9998-9999/10000\n", ".." },
		{ "-3", "-4099", 5901, 9999,
		  "206 3\ncontent-range: bytes 9997-9999/10000\n", "..." },
		{ "10000-10001", "5904-14097", 5904, 9999,
		  "416 0\ncontent-range: bytes */10000\n", "" },
		{ "4998-5003", "902-9099", 902, 5003, NULL, NULL },
	};
	uint8_t resource[SIZE];

	memset(resource, '.', SIZE);
	memcpy(resource + SECRET_OFFSET, TOKEN, sizeof(TOKEN) - 1);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const size_t first = cases[i].first, last = cases[i].last;
		const struct rg_span body =
			RG_SPAN(resource + first, last - first + 1);
		rg_autofree char *requested =
			rg_asprintf("bytes=%s", cases[i].requested);
		rg_autofree char *sent = rg_asprintf(
			"range: bytes=%s\naccept-encoding: identity\n",
			cases[i].sent);
		rg_autofree char *range =
			rg_asprintf("bytes %zu-%zu/%d", first, last, SIZE);
		struct rg_header request[] = {
			{ BYTES("range"), rg_span_from_str(requested) },
			HEADER("range", "bytes=5004-5007"),
			HEADER("accept-encoding", "gzip"),
		};
		const struct rg_header response = { BYTES("content-range"),
						    rg_span_from_str(range) };
		autofixture struct fixture f;

		init_fixture(&f, TOKEN, &response);
		assert_request_rewritten(&f, "GET", request,
					 ARRAY_SIZE(request), sent);
		f.head.status = 206;
		f.piece_size = 7;
		if (!cases[i].body) {
			assert_unsearchable(&f, body, "do not cover");
			continue;
		}
		assert_int_equal(send_body(&f, body), 0);
		assert_string_equal(rg_buf_to_str(&f.fields), cases[i].fields);
		assert_string_equal(rg_buf_to_str(&f.received), cases[i].body);
	}
}

static void test_filter_multiple_ranges_are_dropped(void **state)
{
	struct rg_header range = HEADER("range", "bytes=0-3,4-7");
	autofixture struct fixture f;

	init_fixture(&f, TOKEN, NULL);
	assert_request_rewritten(&f, "GET", &range, 1, "");
}

static void init_websocket(struct fixture *f)
{
	init_fixture(f, TOKEN, NULL);
	f->head.status = 101;
	f->head.length = RG_LENGTH_WEBSOCKET;
	f->stays_open = true;
}

static void test_filter_websocket_messages_are_masked_whole(void **state)
{
	autofixture struct fixture f;

	init_websocket(&f);
	/* Two fragments with a ping between them, and then a close frame. */
	send_body(&f, BYTES("\x01\x08< sk-Tok"
			    "\x89\x14" TOKEN "\x80\x11/en+0123456789 sk"
			    "\x88\x16\x03\xe8" TOKEN));
	assert_received(&f, BYTES("\x01\x02< "
				  "\x89\x14" MASKED "\x80\x17" MASKED " sk"
				  "\x88\x16\x03\xe8" MASKED));
	f.received.len = 0;
	f.piece_size = 1;
	send_body(&f, BYTES("\x82\x00\x02\x02sk\x00\x00\x80\x00"
			    "\x81\x7e\x00\x15" TOKEN "s"));
	assert_received(&f, BYTES("\x82\x00\x82\x02sk\x81\x15" MASKED "s"));
	assert_unsearchable(&f, BYTES("\xc1\x01?"), "compressed");
}

static void test_filter_grpc_messages_are_masked_whole(void **state)
{
	const struct rg_header type =
		HEADER("content-type", "application/grpc");
	rg_autobuf struct rg_buf body = { 0 };
	autofixture struct fixture f;

	rg_buf_append(&body,
		      BYTES("\0\0\0\0\x16" TOKEN "sk\0\0\0\0\0\1\0\0\0\0"));
	append_encoded(&body, "gzip", BYTES(TOKEN));
	body.data[36] = body.len - 37;
	assert_masked(TOKEN, &type, rg_buf_to_span(&body),
		      BYTES("\0\0\0\0\x16" MASKED "sk\0\0\0\0\0"
			    "\0\0\0\0\x14" MASKED));

	init_fixture(&f, TOKEN, &type);
	f.stays_open = true;
	send_body(&f, BYTES("\0\0\0\0\2sk"));
	assert_received(&f, BYTES("\0\0\0\0\2sk"));
	assert_unsearchable(&f, BYTES("\1\0\0\0\x14" TOKEN), "neither gzip");
	assert_unsearchable(&f, BYTES("\0" TOKEN), "gRPC message");
	assert_int_equal(f.received.len, 7);
}

static void test_filter_decoder_window_is_counted(void **state)
{
	static const char *const large_codings[] = { "br", "zstd" };
	rg_autofree uint8_t *zeros = rg_zalloc(3 * MEBIBYTE);

	for (size_t i = 0; i < ARRAY_SIZE(large_codings); i++) {
		const struct rg_header header = { BYTES("content-encoding"),
						  rg_span_from_str(
							  large_codings[i]) };
		rg_autobuf struct rg_buf body = { 0 };
		autofixture struct fixture f;

		append_encoded(&body, large_codings[i],
			       RG_SPAN(zeros, 3 * MEBIBYTE));
		init_fixture(&f, TOKEN, &header);
		assert_int_equal(filter_get_memory_size(f.filter), 0);
		assert_int_equal(send_body(&f, rg_buf_to_span(&body)), 0);
		assert_in_range(filter_get_memory_size(f.filter), MEBIBYTE / 2,
				8 * MEBIBYTE);
	}
}

static void
test_filter_expanded_grpc_message_is_counted_and_bounded(void **state)
{
	const struct rg_header type =
		HEADER("content-type", "application/grpc");
	const size_t size = GRPC_COMPRESSED_MESSAGE_MAX, header_size = 5;
	rg_autofree uint8_t *zeros = rg_zalloc(size);
	rg_autobuf struct rg_buf body = { 0 };
	autofixture struct fixture f;

	rg_buf_append(&body, BYTES("\1\0\0\0\0"));
	append_encoded(&body, "gzip", RG_SPAN(zeros, size));
	memcpy(body.data + 1, &(uint32_t){ htobe32(body.len - header_size) },
	       sizeof(uint32_t));
	init_fixture(&f, TOKEN, &type);
	f.stays_open = true;
	filter_set_sibling_memory(f.filter, GRPC_SIBLING_BYTES_MAX - 1);
	assert_int_equal(send_body(&f, rg_buf_to_span(&body)), 0);
	assert_in_range(f.received.len, 1, RG_STREAM_HIGH_WATER);
	assert_in_range(filter_get_memory_size(f.filter), size, 2 * size);

	event_base_loop(current_process.base, EVLOOP_ONCE);
	assert_int_equal(send_body(&f, f.body), 0);
	assert_int_equal(f.received.len, header_size + size);
	assert_memory_equal(f.received.data + header_size, zeros, size);
	assert_int_equal(filter_get_memory_size(f.filter), 0);
	assert_int_equal(f.filter->frames_output.size, 0);

	filter_set_sibling_memory(f.filter, GRPC_SIBLING_BYTES_MAX);
	assert_int_equal(send_body(&f, BYTES("\0\0\0\0\2sk")), 0);
	assert_unsearchable(&f, rg_buf_to_span(&body),
			    "33554432 buffered bytes");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_filter_escaped_secret_in_any_pieces_is_masked),
		cmocka_unit_test(
			test_filter_basic_credential_decoded_is_masked),
		cmocka_unit_test(test_filter_base64_at_any_alignment_is_masked),
		cmocka_unit_test(test_filter_base64url_and_hex_are_masked),
		cmocka_unit_test(test_filter_headers_and_trailers_are_masked),
		cmocka_unit_test(
			test_filter_error_that_quotes_the_secret_is_masked),
		cmocka_unit_test(
			test_filter_open_stream_holds_only_a_possible_start),
		cmocka_unit_test(
			test_filter_right_and_wrong_guesses_are_held_alike),
		cmocka_unit_test(
			test_filter_compressed_body_is_decoded_and_masked),
		cmocka_unit_test(
			test_filter_decompression_bomb_yields_to_the_loop),
		cmocka_unit_test(test_filter_unsearchable_head_is_refused),
		cmocka_unit_test(
			test_filter_request_accepts_only_searchable_codings),
		cmocka_unit_test(test_filter_range_inside_the_secret_is_masked),
		cmocka_unit_test(test_filter_multiple_ranges_are_dropped),
		cmocka_unit_test(
			test_filter_websocket_messages_are_masked_whole),
		cmocka_unit_test(test_filter_grpc_messages_are_masked_whole),
		cmocka_unit_test(test_filter_decoder_window_is_counted),
		cmocka_unit_test(
			test_filter_expanded_grpc_message_is_counted_and_bounded),
	};

	current_process.base = event_base_new();
	peer_init();
	return cmocka_run_group_tests(tests, NULL, NULL);
}
