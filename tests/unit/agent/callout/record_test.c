// SPDX-License-Identifier: Apache-2.0
/* The refusals that are recorded when a request reaches MAX_CALLS. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "callout/call.h"

#define LIMIT_TEXT "all further calls are refused"

static struct callout_request_state request_state;
static struct egress_request request = { .state = &request_state };

static void ignore_event(evutil_socket_t fd, short events, void *unused)
{
}

static int set_up_request(void **state)
{
	current_process.base = event_base_new();
	request.flush_event =
		event_new(current_process.base, -1, 0, ignore_event, NULL);
	return 0;
}

static int tear_down_request(void **state)
{
	event_free(request.flush_event);
	event_base_free(current_process.base);
	rg_buf_free(&request.channel.out);
	return 0;
}

/* Replaces the channel's output with the event for rg_get_error(), if any. */
static void record_tunnel_refusal(void)
{
	request.channel.out.len = 0;
	record_refusal(&request, rg_span_from_str("CONNECT"),
		       rg_span_from_str("tool.test:443"));
}

static size_t count_in_output(const char *text)
{
	const struct rg_buf *out = &request.channel.out;
	const size_t len = strlen(text);
	size_t count = 0;

	for (size_t i = 0; i + len <= out->len; i++)
		count += !memcmp(out->data + i, text, len);
	return count;
}

static void test_record_refusal_at_limit_states_limit(void **state)
{
	request_state.attempt_count = MAX_CALLS - 1;
	rg_set_error(-EBADMSG, "malformed request");
	record_tunnel_refusal();
	assert_int_equal(count_in_output("malformed request"), 1);
	assert_int_equal(count_in_output(LIMIT_TEXT), 0);

	record_tunnel_refusal();
	assert_int_equal(count_in_output("malformed request"), 1);
	assert_int_equal(count_in_output(LIMIT_TEXT), 1);
	assert_string_equal(rg_get_error(), "malformed request");

	record_tunnel_refusal();
	assert_int_equal(request.channel.out.len, 0);
}

static void test_record_refusal_of_limit_error_states_limit_once(void **state)
{
	struct call call = { .request = &request };

	request_state.attempt_count = MAX_CALLS;
	assert_int_equal(call_admit(&call, &(struct rg_head){ 0 }, NULL),
			 -EDQUOT);
	record_tunnel_refusal();
	assert_int_equal(count_in_output(LIMIT_TEXT), 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_record_refusal_at_limit_states_limit),
		cmocka_unit_test(
			test_record_refusal_of_limit_error_states_limit_once),
	};

	return cmocka_run_group_tests(tests, set_up_request, tear_down_request);
}
