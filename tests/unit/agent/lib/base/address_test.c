// SPDX-License-Identifier: Apache-2.0
/* Parsing, formatting and classifying IP addresses. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/address.h"

static bool is_public(const char *text)
{
	struct in6_addr address;

	assert_int_equal(rg_address_parse(text, &address), 0);
	return rg_address_is_public(&address);
}

static void test_address_special_ranges_are_not_public(void **state)
{
	static const char *const special[] = {
		"0.0.0.0",
		"10.255.255.255",
		"100.64.0.0",
		"127.0.0.1",
		"169.254.0.1",
		"172.31.0.1",
		"192.168.0.1",
		"198.19.0.1",
		"224.0.0.1",
		"255.255.255.255",
		"::",
		"::1",
		"::10.0.0.1",
		"::ffff:10.0.0.1",
		"64:ff9b::10.0.0.1",
		"64:ff9b:1::1",
		"2002:a00:1::",
		"2001::1",
		"2001:db8::1",
		"fc00::1",
		"fe80::1",
		"ff02::1",
	};
	static const char *const public[] = {
		"11.0.0.0",	   "100.128.0.0",	"172.32.0.0",
		"223.255.255.255", "64:ff9b::11.0.0.0", "2001:200::",
		"2a00::",
	};

	for (size_t i = 0; i < ARRAY_SIZE(special); i++)
		assert_false(is_public(special[i]));
	for (size_t i = 0; i < ARRAY_SIZE(public); i++)
		assert_true(is_public(public[i]));
}

static void test_endpoint_parse_and_format_round_trip(void **state)
{
	static const char *const valid[] = { "192.0.2.1:80",
					     "[2001:db8::1]:443" };
	static const char *const invalid[] = { "192.0.2.1", "2001:db8::1:80",
					       "192.0.2.1:65536", "a.test:80",
					       "[::1]" };
	struct rg_endpoint endpoint;

	for (size_t i = 0; i < ARRAY_SIZE(valid); i++) {
		assert_int_equal(rg_endpoint_parse(valid[i], &endpoint), 0);
		assert_string_equal(rg_endpoint_format(RG_ADDRESS_TEXT,
						       &endpoint),
				    valid[i]);
	}
	for (size_t i = 0; i < ARRAY_SIZE(invalid); i++)
		assert_int_equal(rg_endpoint_parse(invalid[i], &endpoint),
				 -EINVAL);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_address_special_ranges_are_not_public),
		cmocka_unit_test(test_endpoint_parse_and_format_round_trip),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
