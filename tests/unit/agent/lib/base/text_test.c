// SPDX-License-Identifier: Apache-2.0
/* Base64, decimal parsing and terminal escaping. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/text.h"

static void test_base64_only_canonical_form_decodes(void **state)
{
	static const char *const invalid[] = {
		"Zg", "Zh==", "Zg==\n", " Zg==", "Zg==Zg==", "====", "-_8="
	};
	rg_autobuf struct rg_buf bytes = { 0 }, text = { 0 }, decoded = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(invalid); i++)
		assert_int_equal(
			rg_buf_decode_base64(&decoded,
					     rg_span_from_str(invalid[i])),
			-EINVAL);
	/* Includes lengths around the 12,288-byte chunk boundary. */
	for (size_t len = 9200; len < 12300; len += len == 9230 ? 3050 : 1) {
		text.len = decoded.len = 0;
		while (bytes.len < len)
			rg_buf_append(&bytes,
				      RG_SPAN(&(uint8_t){ bytes.len }, 1));
		rg_buf_append_base64(&text, rg_buf_to_span(&bytes));
		assert_int_equal(rg_buf_decode_base64(&decoded,
						      rg_buf_to_span(&text)),
				 0);
		assert_true(rg_span_equal(rg_buf_to_span(&decoded),
					  rg_buf_to_span(&bytes)));
	}
}

static void test_parse_uint_noncanonical_or_large_fails(void **state)
{
	static const char *const invalid[] = {
		"", "01", "+1", "-1", " 1", "1x", "18446744073709551616"
	};
	uint64_t value;

	for (size_t i = 0; i < ARRAY_SIZE(invalid); i++)
		assert_int_equal(rg_parse_uint(rg_span_from_str(invalid[i]),
					       UINT64_MAX, &value),
				 -EINVAL);
	assert_int_equal(rg_parse_uint(rg_span_from_str("256"), 255, &value),
			 -EINVAL);
	assert_int_equal(rg_parse_uint(rg_span_from_str("255"), 255, &value),
			 0);
	assert_int_equal(value, 255);
}

static void test_escape_control_characters_are_replaced(void **state)
{
	static const char *const cases[][2] = {
		{ "caf\xc3\xa9 \xf0\x9f\x8c\x8a",
		  "caf\xc3\xa9 \xf0\x9f\x8c\x8a" },
		{ "\x1b[2J\r\n\x7f", "\\x1b[2J\\x0d\\n\\x7f" },
		{ "\xc2\x9b\xe2\x80\xa8", "\\u009b\\u2028" },
		{ "\u00ad\u3164\ufe01", "\\u00ad\\u3164\\ufe01" },
		{ "\u2764\ufe0f", "\u2764\ufe0f" },
		{ "\xc0\x80\xed\xa0\x80\xe2\x82",
		  "\\xc0\\x80\\xed\\xa0\\x80\\xe2\\x82" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		rg_autobuf struct rg_buf out = { 0 };

		rg_buf_append_escaped(&out, rg_span_from_str(cases[i][0]));
		assert_string_equal(rg_buf_to_str(&out), cases[i][1]);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_base64_only_canonical_form_decodes),
		cmocka_unit_test(test_parse_uint_noncanonical_or_large_fails),
		cmocka_unit_test(test_escape_control_characters_are_replaced),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
