// SPDX-License-Identifier: Apache-2.0
/* Validation of heads that are decoded from CBOR. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/http/http.h"

static bool round_trip_cbor(const char *target, const char *name,
			    const char *value)
{
	const struct rg_header header = { rg_span_from_str(name),
					  rg_span_from_str(value) };
	const struct rg_head head = { .method = rg_span_from_str("GET"),
				      .target = rg_span_from_str(target),
				      .headers = &header,
				      .header_count = 1,
				      .length = RG_LENGTH_STREAMED };
	struct rg_header headers[RG_HTTP_MAX_HEADERS];
	rg_autobuf struct rg_buf encoded = { 0 };
	struct rg_cbor_reader in;
	struct rg_head copy;

	rg_cbor_put_head(&encoded, &head);
	in = RG_CBOR_READER(rg_buf_to_span(&encoded));
	rg_cbor_get_head(&in, &copy, headers);
	if (rg_cbor_get_end(&in))
		return false;
	assert_true(rg_span_equal_str(copy.target, target));
	assert_true(rg_span_equal_str(rg_head_find_header(&copy, name), value));
	assert_int_equal(copy.length, head.length);
	return true;
}

static void test_head_cbor_unsafe_head_is_refused(void **state)
{
	assert_true(round_trip_cbor("/", "a", "b \xff"));
	assert_false(round_trip_cbor("/ x", "a", "b"));
	assert_false(round_trip_cbor("/", "A", "b"));
	assert_false(round_trip_cbor("/", "a", "b\r\nc: d"));
	assert_false(round_trip_cbor("/", "a", " b"));
	assert_false(round_trip_cbor("/", "content-length", "1"));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_head_cbor_unsafe_head_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
