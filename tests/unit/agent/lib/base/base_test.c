// SPDX-License-Identifier: Apache-2.0
/* Byte buffers and error messages. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/text.h"

static void test_buf_random_appends_and_consumes_keep_order(void **state)
{
	rg_autobuf struct rg_buf queue = { 0 };
	uint8_t next_in = 0, next_out = 0;
	unsigned int seed = 1;

	for (int round = 0; round < 5000; round++) {
		size_t len = rand_r(&seed) % 700;

		for (; len; len--, next_in++)
			rg_buf_append(&queue, RG_SPAN(&next_in, 1));
		len = rand_r(&seed) % (queue.len + 1);
		for (size_t i = 0; i < len; i++)
			assert_int_equal(queue.data[i], next_out++);
		rg_buf_consume(&queue, len);
	}
	assert_in_range(queue.size, 1, 16 * 1024);
}

static void test_error_invalid_utf8_is_replaced(void **state)
{
	rg_set_error(-EINVAL, "bad \xff name");
	assert_int_equal(rg_prefix_error(-EIO, "line %d", 3), -EIO);
	assert_string_equal(rg_get_error(), "line 3: bad ? name");
	rg_set_error(-EINVAL, "%1022s\xc3\xa9", "");
	assert_true(rg_is_utf8(rg_span_from_str(rg_get_error())));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_buf_random_appends_and_consumes_keep_order),
		cmocka_unit_test(test_error_invalid_utf8_is_replaced),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
