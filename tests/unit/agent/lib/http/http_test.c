// SPDX-License-Identifier: Apache-2.0
/* HTTP/1.1: a relay's output for each input, in one read or byte by byte. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/http/http.h"

#define GET "GET / HTTP/1.1\r\n"
#define POST "POST / HTTP/1.1\r\n"
#define OK "HTTP/1.1 200 OK\r\n"
#define CHUNKED "transfer-encoding: chunked\r\n\r\n"
#define UPGRADE "connection: upgrade\r\nupgrade: websocket\r\n\r\n"

/* A server and a client, back to back. */
struct relay {
	struct rg_http *server, *client;
	struct rg_buf from_app, to_app, from_tool, to_tool;
};

static void relay_open(struct relay *relay)
{
	*relay = (struct relay){ 0 };
	relay->server = rg_http_new_server(&relay->to_app);
	relay->client = rg_http_new_client(&relay->to_tool);
}

static void relay_close(struct relay *relay)
{
	rg_http_free(relay->server);
	rg_http_free(relay->client);
	rg_buf_free(&relay->from_app);
	rg_buf_free(&relay->to_app);
	rg_buf_free(&relay->from_tool);
	rg_buf_free(&relay->to_tool);
}

static int forward_parts(struct rg_http *from, struct rg_buf *in, bool eof,
			 struct rg_http *to)
{
	struct rg_message_part part;
	int err;

	do {
		err = rg_http_read(from, in, eof, &part);
		if (!err && part.kind == RG_MESSAGE_PART_END)
			err = rg_http_write_trailers(
				to, rg_http_get_trailers(from));
		else if (!err)
			err = rg_http_write(to, &part);
	} while (!err && part.kind != RG_MESSAGE_PART_NONE);
	return err;
}

static int relay_request(struct relay *relay, const char *text)
{
	rg_buf_append_str(&relay->from_app, text);
	return forward_parts(relay->server, &relay->from_app, false,
			     relay->client);
}

static int relay_request_bytewise(struct relay *relay, const char *text)
{
	int err = 0;

	for (; *text && !err; text++)
		err = relay_request(relay, (char[]){ *text, 0 });
	return err;
}

static int relay_response(struct relay *relay, const char *text, bool eof)
{
	rg_buf_append_str(&relay->from_tool, text);
	return forward_parts(relay->client, &relay->from_tool, eof,
			     relay->server);
}

static void assert_output(struct rg_buf *out, const char *text)
{
	assert_string_equal(rg_buf_to_str(out), text);
	rg_buf_consume(out, out->len);
}

static void test_http_valid_request_is_normalized(void **state)
{
	static const char *const cases[][2] = {
		{ GET "Host:a\r\nX-A: \t b c \r\nEmpty:\r\nX-A: \xff\r\n\r\n",
		  GET "host: a\r\nx-a: b c\r\nempty: \r\nx-a: \xff\r\n\r\n" },
		{ "\r\nQUERY http://a/?b HTTP/1.0\r\n\r\n",
		  "QUERY http://a/?b HTTP/1.1\r\n\r\n" },
		{ "CONNECT a:443 HTTP/1.0\r\n\r\n",
		  "CONNECT a:443 HTTP/1.1\r\n\r\n" },
		{ GET "A: 1\r\nConnection: x, A\r\nTE: trailers\r\nB: 2\r\n"
		      "Proxy-Authorization: s\r\nKeep-Alive: 5\r\n\r\n",
		  GET "b: 2\r\n\r\n" },
		{ GET UPGRADE, GET "\r\n" },
		{ POST "Content-Length: 0\r\n\r\n",
		  POST "content-length: 0\r\n\r\n" },
		{ POST "Content-Length: 2\r\nConnection: content-length\r\n"
		       "A: b\r\n\r\nhi",
		  POST "a: b\r\ncontent-length: 2\r\n\r\nhi" },
		{ POST "Connection: upgrade\r\nUpgrade: h2c\r\n" CHUNKED
		       "01;a=b\r\nx\r\n1\r\n\n\r\n0\r\nSum: 1\r\n\r\n",
		  POST CHUNKED "1\r\nx\r\n1\r\n\n\r\n0\r\nsum: 1\r\n\r\n" },
	};
	struct relay relay;

	for (size_t i = 0; i < 2 * ARRAY_SIZE(cases); i++) {
		relay_open(&relay);
		assert_int_equal((i % 2 ? relay_request_bytewise :
					  relay_request)(&relay,
							 cases[i / 2][0]),
				 0);
		assert_output(&relay.to_tool, cases[i / 2][1]);
		relay_close(&relay);
	}
}

static void test_http_ambiguous_request_is_refused(void **state)
{
	static const char *const cases[] = {
		POST "content-length: 1\r\n" CHUNKED,
		POST "transfer-encoding: chunked\r\ncontent-length: 1\r\n\r\n",
		POST "transfer-encoding:\r\ncontent-length: 1\r\n\r\n",
		POST "content-length: 1\r\ncontent-length: 1\r\n\r\n",
		POST "content-length: 1, 1\r\n\r\n",
		POST "content-length: +1\r\n\r\n",
		POST "content-length:\r\n\r\n",
		POST "content-length: 9223372036854775808\r\n\r\n",
		POST "content-length : 1\r\n\r\n",
		POST "transfer-encoding: gzip, chunked\r\n\r\n",
		POST "transfer-encoding: gzip\r\n" CHUNKED,
		"POST / HTTP/1.0\r\n" CHUNKED,
		POST CHUNKED "1\nx\r\n",
		POST CHUNKED "1\r\nxy\r\n",
		POST CHUNKED "\r\n",
		POST CHUNKED "0x1\r\n",
		POST CHUNKED "10000000000000000\r\n",
		POST CHUNKED "0\r\na: b\r\n c\r\n\r\n",
		GET "a: b\r\n c\r\n\r\n",
		GET "a: b\nc: d\r\n\r\n",
		GET "a: b\rxc: d\r\n\r\n",
		GET "a: \x01\r\n\r\n",
		GET ": b\r\n\r\n",
		GET "host: a\r\nhost: b\r\n\r\n",
		"GET / HTTP/1.1\n\n",
		"GET /\r\n\r\n",
		"GET / HTTP/2.0\r\n\r\n",
		"G(T / HTTP/1.1\r\n\r\n",
		"GET /\xc3\xa9 HTTP/1.1\r\n\r\n",
		"CONNECT a:1 HTTP/1.1\r\ncontent-length: 1\r\n\r\n",
	};
	struct relay relay;

	for (size_t i = 0; i < 2 * ARRAY_SIZE(cases); i++) {
		relay_open(&relay);
		if ((i % 2 ? relay_request_bytewise :
			     relay_request)(&relay, cases[i / 2]) != -EBADMSG)
			fail_msg("accepted %s", cases[i / 2]);
		rg_http_refuse(relay.server, 400, "no\033");
		assert_non_null(strstr(rg_buf_to_str(&relay.to_app),
				       "connection: close\r\n\r\nno\\"));
		assert_false(rg_http_is_reusable(relay.server));
		relay_close(&relay);
	}
}

static int relay_request_with_headers(size_t count, int value_size)
{
	rg_autobuf struct rg_buf text = { 0 };
	struct relay relay;
	int err;

	rg_buf_append_str(&text, GET);
	while (count--)
		rg_buf_printf(&text, "a: %0*d\r\n", value_size, 0);
	rg_buf_append_str(&text, "\r\n");
	relay_open(&relay);
	err = relay_request(&relay, rg_buf_to_str(&text));
	relay_close(&relay);
	return err;
}

static void test_http_head_over_limit_is_refused(void **state)
{
	const int max_value_size = RG_HTTP_MAX_HEAD - strlen(GET "a: \r\n\r\n");

	assert_int_equal(relay_request_with_headers(RG_HTTP_MAX_HEADERS, 1), 0);
	assert_int_equal(relay_request_with_headers(RG_HTTP_MAX_HEADERS + 1, 1),
			 -EMSGSIZE);
	assert_int_equal(relay_request_with_headers(1, max_value_size), 0);
	assert_int_equal(relay_request_with_headers(1, max_value_size + 1),
			 -EMSGSIZE);
}

static void test_http_valid_response_is_normalized(void **state)
{
	static const struct {
		const char *request, *response, *relayed;
		bool eof, reusable;
	} cases[] = {
		{ GET "\r\n",
		  "HTTP/1.1 103 Hints\r\nA: b\r\n\r\nHTTP/1.1 200 Fine\r\n"
		  "Content-Length: 2\r\n\r\nhi",
		  OK "content-length: 2\r\n\r\nhi", false, true },
		{ "HEAD / HTTP/1.1\r\n\r\n", OK "Content-Length: 9\r\n\r\n",
		  OK "content-length: 9\r\n\r\n", false, true },
		{ "HEAD / HTTP/1.1\r\n\r\n", OK CHUNKED, OK "\r\n", false,
		  true },
		{ GET "\r\n", "HTTP/1.1 204\r\n\r\n",
		  "HTTP/1.1 204 No Content\r\n\r\n", false, true },
		{ GET "\r\n", "HTTP/1.0 200 OK\r\n\r\nhi",
		  OK CHUNKED "2\r\nhi\r\n0\r\n\r\n", true, true },
		{ "GET / HTTP/1.0\r\n\r\n", OK CHUNKED "2\r\nhi\r\n0\r\n\r\n",
		  OK "connection: close\r\n\r\nhi", false, false },
		{ "GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n",
		  OK "content-length: 0\r\n\r\n",
		  OK "content-length: 0\r\nconnection: keep-alive\r\n\r\n",
		  false, true },
		{ "CONNECT a:1 HTTP/1.1\r\n\r\n", OK "\r\n", OK "\r\n", false,
		  false },
	};
	struct relay relay;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		relay_open(&relay);
		assert_int_equal(relay_request(&relay, cases[i].request), 0);
		assert_int_equal(relay_response(&relay, cases[i].response,
						cases[i].eof),
				 0);
		assert_output(&relay.to_app, cases[i].relayed);
		assert_int_equal(rg_http_is_reusable(relay.server),
				 cases[i].reusable);
		relay_close(&relay);
	}
}

static void test_http_invalid_response_fails(void **state)
{
	static const struct {
		const char *response;
		int error;
	} cases[] = {
		{ "", -ECONNRESET },
		{ OK, -ECONNRESET },
		{ OK "content-length: 2\r\n\r\nh", -ECONNRESET },
		{ OK CHUNKED "1\r\nh\r\n", -ECONNRESET },
		{ OK "content-length: 0\r\n\r\n" OK, -EBADMSG },
		{ OK "content-length: 1\r\n" CHUNKED, -EBADMSG },
		{ "HTTP/1.1 101 Go\r\n" UPGRADE, -EBADMSG },
		{ "HTTP/1.1 000 None\r\n\r\n", -EBADMSG },
	};
	struct relay relay;

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		relay_open(&relay);
		assert_int_equal(relay_request(&relay, GET "\r\n"), 0);
		assert_int_equal(relay_response(&relay, cases[i].response,
						true),
				 cases[i].error);
		assert_false(rg_http_is_reusable(relay.client));
		relay_close(&relay);
	}
}

static void test_http_early_response_delays_reuse(void **state)
{
	struct relay relay;

	relay_open(&relay);
	assert_int_equal(
		relay_request(&relay, POST "content-length: 2\r\n\r\na"), 0);
	assert_int_equal(relay_response(&relay, OK "content-length: 0\r\n\r\n",
					false),
			 0);
	assert_false(rg_http_is_reusable(relay.server));
	assert_false(rg_http_is_reusable(relay.client));
	assert_int_equal(relay_request(&relay, "b"), 0);
	assert_true(rg_http_is_reusable(relay.server));
	assert_true(rg_http_is_reusable(relay.client));
	relay_close(&relay);
}

static void test_http_pipelined_request_waits_for_response(void **state)
{
	struct relay relay;

	relay_open(&relay);
	assert_int_equal(relay_request(&relay, GET "\r\n" POST "\r\n"), 0);
	assert_output(&relay.to_tool, GET "\r\n");
	assert_int_equal(relay_response(&relay, OK "content-length: 0\r\n\r\n",
					false),
			 0);
	assert_int_equal(relay_request(&relay, ""), 0);
	assert_output(&relay.to_tool, POST "\r\n");
	relay_close(&relay);
}

static void test_http_continue_is_sent_only_if_body_is_read(void **state)
{
	const char *request = POST "Expect: 100-Continue\r\n" CHUNKED;
	struct rg_message_part part;
	struct relay relay;

	relay_open(&relay);
	assert_int_equal(relay_request(&relay, request), 0);
	assert_output(&relay.to_app, "HTTP/1.1 100 Continue\r\n\r\n");
	assert_output(&relay.to_tool, POST CHUNKED);
	relay_close(&relay);

	relay_open(&relay);
	rg_buf_append_str(&relay.from_app, request);
	assert_int_equal(
		rg_http_read(relay.server, &relay.from_app, false, &part), 0);
	rg_http_respond(relay.server, 200, NULL, RG_SPAN(NULL, 0));
	assert_int_equal(relay_request(&relay, ""), 0);
	assert_output(&relay.to_app,
		      OK "content-length: 0\r\nconnection: close\r\n\r\n");
	relay_close(&relay);
}

static void test_http_websocket_frames_pass_as_body(void **state)
{
	const char *accepted = "HTTP/1.1 101 Switching Protocols\r\n" UPGRADE
			       "b";
	struct relay relay;

	relay_open(&relay);
	rg_http_allow_websocket(relay.server);
	rg_http_allow_websocket(relay.client);
	assert_int_equal(relay_request(&relay, GET UPGRADE), 0);
	assert_int_equal(relay_response(&relay, accepted, false), 0);
	assert_int_equal(relay_request(&relay, "a"), 0);
	assert_output(&relay.to_tool, GET UPGRADE "a");
	assert_output(&relay.to_app, accepted);
	relay_close(&relay);
}

static void test_http_write_body_length_mismatch_fails(void **state)
{
	const struct rg_message_part end = { .kind = RG_MESSAGE_PART_END };
	const struct rg_message_part body = { .kind = RG_MESSAGE_PART_BODY,
					      .bytes = rg_span_from_str("ab") };
	struct relay relay;

	relay_open(&relay);
	assert_int_equal(rg_http_write(relay.client, &body), -EINVAL);
	assert_int_equal(rg_http_write(relay.client, &end), -EINVAL);
	assert_int_equal(
		relay_request(&relay, POST "content-length: 1\r\n\r\n"), 0);
	assert_int_equal(rg_http_write(relay.client, &body), -EBADMSG);
	assert_int_equal(rg_http_write(relay.client, &end), -EBADMSG);
	relay_close(&relay);
}

static void test_http_header_name_is_lowercased(void **state)
{
	static const char name[] = "AZ^_`|~09az-AZ-Long-Name";
	static const char lower[] = "az^_`|~09az-az-long-name";

	for (int len = 1; len < (int)sizeof(name); len++) {
		rg_autobuf struct rg_buf in = { 0 }, out = { 0 };
		struct rg_http *http = rg_http_new_server(&out);
		struct rg_message_part part;

		rg_buf_printf(&in, "GET / HTTP/1.1\r\n%.*s:VALUE\r\n\r\n", len,
			      name);
		assert_int_equal(rg_http_read(http, &in, false, &part), 0);
		assert_true(rg_span_equal(part.head->headers->name,
					  RG_SPAN(lower, len)));
		assert_true(
			rg_span_equal_str(part.head->headers->value, "VALUE"));
		rg_http_free(http);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_http_header_name_is_lowercased),
		cmocka_unit_test(test_http_valid_request_is_normalized),
		cmocka_unit_test(test_http_ambiguous_request_is_refused),
		cmocka_unit_test(test_http_head_over_limit_is_refused),
		cmocka_unit_test(test_http_valid_response_is_normalized),
		cmocka_unit_test(test_http_invalid_response_fails),
		cmocka_unit_test(test_http_early_response_delays_reuse),
		cmocka_unit_test(
			test_http_pipelined_request_waits_for_response),
		cmocka_unit_test(
			test_http_continue_is_sent_only_if_body_is_read),
		cmocka_unit_test(test_http_websocket_frames_pass_as_body),
		cmocka_unit_test(test_http_write_body_length_mismatch_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
