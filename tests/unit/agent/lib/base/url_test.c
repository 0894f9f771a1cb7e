// SPDX-License-Identifier: Apache-2.0
/* The URL parser: normalization, and the error for each refused input. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/url.h"

static void assert_normalizes_to(const char *text, const char *expected)
{
	rg_autobuf struct rg_buf out = { 0 };
	struct rg_url url;

	if (rg_url_parse(&url, rg_span_from_str(text)))
		fail_msg("%s: %s", text, rg_get_error());
	rg_url_format(&out, &url);
	assert_string_equal(rg_buf_to_str(&out), expected);
	rg_url_free(&url);
}

static void assert_refused(struct rg_span text, const char *expected_message)
{
	struct rg_url url;

	if (rg_url_parse(&url, text) >= 0)
		fail_msg("%.*s was accepted", RG_SPAN_ARG(text));
	if (!strstr(rg_get_error(), expected_message))
		fail_msg("%.*s: %s", RG_SPAN_ARG(text), rg_get_error());
	assert_null(url.target);
}

static void test_url_origin_is_normalized(void **state)
{
	assert_normalizes_to("HTTPS://API.Ok.Test.:443",
			     "https://api.ok.test/");
	assert_normalizes_to("http://ok.test:443?q", "http://ok.test:443/?q");
	assert_normalizes_to("http://192.0.2.1:80/", "http://192.0.2.1/");
	assert_normalizes_to("http://[2001:DB8:0::1]:81/",
			     "http://[2001:db8::1]:81/");
	assert_normalizes_to("http://1.a_b.test/", "http://1.a_b.test/");
}

static void test_url_target_is_unchanged(void **state)
{
	static const char *const urls[] = {
		"http://ok.test/A/%7e/a%2Fb//c;d=1",
		"http://ok.test/.well-known/.../a..b/..c",
		"http://ok.test/q?next=/../x&a[]=100%&b=\\@",
		"http://ok.test/@scope/a:b",
	};

	for (size_t i = 0; i < ARRAY_SIZE(urls); i++)
		assert_normalizes_to(urls[i], urls[i]);
}

static void test_url_ambiguous_input_is_refused(void **state)
{
	static const char *const cases[][2] = {
		{ "", "must start" },
		{ "ftp://ok.test/", "must start" },
		{ "http:///ok.test", "host is missing" },
		{ "http://ok.test@evil.test/", "user name" },
		{ "http://ok.test\\.evil.test/", "cannot contain" },
		{ "http://ok%2etest/", "cannot contain" },
		{ "http://ok.test../", "label" },
		{ "http://.ok.test/", "label" },
		{ "http://\xc3\xb6k.test/", "ASCII" },
		{ "http://[ok.test]/", "brackets" },
		{ "http://[192.0.2.1]/", "brackets" },
		{ "http://[::ffff:192.0.2.1]/", "brackets" },
		{ "http://[fe80::1%25eth0]/", "brackets" },
		{ "http://[::1/", "never closed" },
		{ "http://[::1]80/", "port" },
		{ "http://2130706433/", "number" },
		{ "http://0x7F.1/", "number" },
		{ "http://127.0.0.0x1/", "number" },
		{ "http://0177.0.0.1/", "number" },
		{ "http://ok.test:/", "port" },
		{ "http://ok.test:0/", "port" },
		{ "http://ok.test:080/", "port" },
		{ "http://ok.test:65616/", "port" },
		{ "http://ok.test#@evil.test/", "fragment" },
		{ "http://ok.test/a b", "0x20" },
		{ "http://ok.test/?a\r\nb", "0x0d" },
		{ "http://ok.test/a\\b", "backslash" },
		{ "http://ok.test/%u002e", "escape" },
		{ "http://ok.test/%2", "escape" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(rg_span_from_str(cases[i][0]), cases[i][1]);
	assert_refused(RG_SPAN("http://ok.test\0.evil.test/", 26), "0x00");
}

static void test_url_encoded_dot_segment_is_refused(void **state)
{
	static const char *const paths[] = {
		"..",	   "./a",	   "../a",	  "..?q",   "%2e%2E/a",
		".%2e/a",  "..%2fa",	   "a%2f../b",	  "..%5ca", "..;x/a",
		"..%00/a", "%252e%252e/a", "%25%32%65./",
	};

	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		rg_autofree char *url =
			rg_asprintf("http://ok.test/v1/%s", paths[i]);

		assert_refused(rg_span_from_str(url), "'..' segment");
	}
}

static void test_url_overlong_component_is_refused(void **state)
{
	rg_autofree char *label = rg_asprintf("http://a%063d.test/", 0);
	rg_autofree char *host = rg_asprintf("http://a%0253d/", 0);
	rg_autofree char *longest =
		rg_asprintf("http://a/%0*d", RG_TARGET_MAX - 1, 0);
	rg_autofree char *target = rg_asprintf("%s0", longest);

	assert_refused(rg_span_from_str(label), "1 to 63");
	assert_refused(rg_span_from_str(host), "longer than 253");
	assert_normalizes_to(longest, longest);
	assert_refused(rg_span_from_str(target), "longer than 65536");
}

static void test_url_authority_and_target_use_same_rules(void **state)
{
	struct rg_url absolute, parts;

	assert_int_equal(rg_url_parse(&absolute,
				      rg_span_from_str("https://ok.test/")),
			 0);
	assert_int_equal(
		rg_url_parse_authority(&parts, true,
				       rg_span_from_str("OK.test.:443")),
		0);
	assert_true(rg_url_is_same_origin(&absolute, &parts));
	assert_int_equal(rg_url_set_target(&parts, rg_span_from_str("/a?b")),
			 0);
	assert_int_equal(rg_url_set_target(&parts, rg_span_from_str("/../a")),
			 -EPERM);
	assert_int_equal(rg_url_set_target(&parts, rg_span_from_str("*")),
			 -EINVAL);
	assert_string_equal(parts.target, "/a?b");
	rg_url_free(&parts);
	assert_int_equal(rg_url_parse_authority(&parts, true,
						rg_span_from_str("ok.test/a")),
			 -EINVAL);
	rg_url_free(&absolute);
}

static void test_url_random_input_round_trips(void **state)
{
	static const char *const fragments[] = {
		"a", "B",  ".",	  "..",	 "/", ":", "80", "1",  "[",
		"]", "::", "%2e", "%2F", "?", "@", "\\", "0x", "-",
	};
	unsigned int seed = 1, accepted = 0;

	for (int round = 0; round < 50000; round++) {
		rg_autobuf struct rg_buf text = { 0 }, written = { 0 };
		struct rg_url url;

		rg_buf_append_str(&text, "http://");
		for (int n = rand_r(&seed) % 9; n; n--)
			rg_buf_append_str(&text,
					  fragments[rand_r(&seed) %
						    ARRAY_SIZE(fragments)]);
		if (rg_url_parse(&url, rg_buf_to_span(&text)))
			continue;
		rg_url_format(&written, &url);
		assert_normalizes_to(rg_buf_to_str(&written),
				     rg_buf_to_str(&written));
		rg_url_free(&url);
		accepted++;
	}
	assert_true(accepted > 1000);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_url_origin_is_normalized),
		cmocka_unit_test(test_url_target_is_unchanged),
		cmocka_unit_test(test_url_ambiguous_input_is_refused),
		cmocka_unit_test(test_url_encoded_dot_segment_is_refused),
		cmocka_unit_test(test_url_overlong_component_is_refused),
		cmocka_unit_test(test_url_authority_and_target_use_same_rules),
		cmocka_unit_test(test_url_random_input_round_trips),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
