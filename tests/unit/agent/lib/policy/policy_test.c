// SPDX-License-Identifier: Apache-2.0
/* Policies: errors, the canonical form, derived rules and matching. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "lib/base/text.h"
#include "lib/policy/policy.h"

#define PROXY "role: proxy\n"
#define TOOL(keys) PROXY "tools:\n  t: {url: 'https://a.test/', " keys "}\n"
#define APP(keys) PROXY "apps:\n  a: {command: [x], " keys "}\n"
#define NODE "log: http://192.0.2.1/\napps: {a: {command: [x]}}\n"
#define DIGITS "012345678901234567890123456789012345678901234567890123456789"
#define RULE(keys) PROXY "infrastructure:\n- {" keys "}\n"

static const char example[] =
	"role: proxy                        # or worker\n"
	"apps:\n"
	"  assistant:\n"
	"    command: [python3, /opt/assistant/main.py]\n"
	"    env: {OPENAI_BASE_URL: \"http://llm.worker/v1\"}\n"
	"    prewarm: 4\n"
	"    tools: [search, docs]\n"
	"    workers: [llm]\n"
	"tools:\n"
	"  search:\n"
	"    url: https://api.search.test/v1/\n"
	"    methods: [GET, POST]\n"
	"    credential: {header: Authorization, secret: search-key}\n"
	"  docs:\n"
	"    url: http://*.docs.test:8080/\n"
	"    addresses: [192.0.2.0/24]\n"
	"resolvers: [192.0.2.1]\n"
	"infrastructure:\n"
	"  - service: dhcp\n"
	"  - {unit: chrony.service, to: 192.0.2.1, udp: 123}\n"
	"  - {unit: ssh.service, listen: 22}\n";

/* Also checks that the canonical form parses to the same policy. */
static struct rg_policy *parse_policy(const char *text)
{
	struct rg_policy *policy = NULL, *reparsed = NULL;

	if (rg_policy_parse(rg_span_from_str(text), &policy) ||
	    rg_policy_parse(rg_buf_to_span(&policy->canonical), &reparsed))
		fail_msg("%s\n%s", text, rg_get_error());
	assert_memory_equal(policy->digest, reparsed->digest, RG_DIGEST_SIZE);
	assert_int_equal(policy->rule_count, reparsed->rule_count);
	assert_int_equal(policy->debug, reparsed->debug);
	rg_policy_free(reparsed);
	return policy;
}

static void assert_parse_error(const char *text, const char *message)
{
	struct rg_policy *policy = NULL;

	if (rg_policy_parse(rg_span_from_str(text), &policy) >= 0)
		fail_msg("accepted: %s", text);
	if (!strstr(rg_get_error(), message))
		fail_msg("'%s' does not contain '%s'", rg_get_error(), message);
	assert_null(policy);
}

static void assert_canonical_form(const char *text, const char *canonical)
{
	struct rg_policy *policy = parse_policy(text);

	assert_string_equal(rg_buf_to_str(&policy->canonical), canonical);
	rg_policy_free(policy);
}

static void test_parse_model_requires_path_and_digest(void **state)
{
	static const char *const paths[] = { "m",     "/",	 "/m/",
					     "/a//m", "/a/../m", "'/a b'" };

	assert_canonical_form(
		APP("model: {sha256: " DIGITS "ABCD, path: /m/a-1.gguf}"),
		"{\"apps\":{\"a\":{\"command\":[\"x\"],\"model\":{\"path\":\"/m/a-1.gguf\",\"sha256\":\"" DIGITS
		"abcd\"}}},\"role\":\"proxy\"}");
	assert_parse_error(APP("model: {path: /m}"), "'sha256' is missing");
	assert_parse_error(APP("model: {path: /m, sha256: " DIGITS "}"),
			   "64 hex");
	assert_parse_error(APP("model: {path: /m, sha256: " DIGITS "abcg}"),
			   "64 hex");
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		rg_autofree char *text = rg_asprintf(
			APP("model: {path: %s, sha256: " DIGITS "abcd}"),
			paths[i]);

		assert_parse_error(text, "a plain path");
	}
}

static void test_parse_example_sets_fields(void **state)
{
	struct rg_policy *policy = parse_policy(example);
	const struct rg_app *app =
		rg_policy_find_app(policy, rg_span_from_str("assistant"));

	assert_true(policy->debug);
	assert_int_equal(policy->listen, 7443);
	assert_int_equal(app->prewarm, 4);
	assert_string_equal(app->env.items[0],
			    "OPENAI_BASE_URL=http://llm.worker/v1");
	assert_null(app->command.items[2]);
	assert_int_equal(policy->tools[1].credential.location,
			 RG_CREDENTIAL_HEADER);
	assert_string_equal(policy->tools[1].credential.secret, "search-key");
	rg_policy_free(policy);
}

/* Logged releases depend on these bytes, so they must never change. */
static void test_canonical_form_known_inputs_match_fixed_bytes(void **state)
{
	struct rg_policy *policy = parse_policy(PROXY);

	assert_string_equal(
		RG_HEX(policy->digest),
		"bd9cd48afbda3f2cd306aac8ed28bff5cb223ec8a7e24337215058b1e836f92f");
	rg_policy_free(policy);
	assert_canonical_form(
		"\xef\xbb\xbfversion: 1\r\ntools: []\r\napps:\r\n'role': \"Worker\"",
		"{\"role\":\"worker\"}");
	assert_canonical_form(
		APP("prewarm: '1', tools: [], limits: {memory: 1024M}") "listen: 7443",
		"{\"apps\":{\"a\":{\"command\":[\"x\"]}},\"role\":\"proxy\"}");
	assert_canonical_form(
		APP("prewarm: 0, env: {B: 010, A: \"\\u00e9\\n\\U0001F600\"}, workers: [w, v, w], limits: {memory: 2M, processes: 9, time: 5}") "listen: 80",
		"{\"apps\":{\"a\":{\"command\":[\"x\"],\"env\":{\"A\":\"\xc3\xa9\\n\xf0\x9f\x98\x80\",\"B\":\"010\"},"
		"\"limits\":{\"memory\":2097152,\"processes\":9,\"time\":5},\"prewarm\":0,\"workers\":[\"v\",\"w\"]}},"
		"\"listen\":80,\"role\":\"proxy\"}");
	assert_canonical_form(
		PROXY
		"tools: {t: {url: 'HTTPS://*.A.test.:443', methods: [post, GET], ca: /ca.pem,\n"
		"addresses: ['2001:DB8::0/32', 192.0.2.1/32], credential: {header: X-Key, secret: k}}}",
		"{\"role\":\"proxy\",\"tools\":{\"t\":{\"addresses\":[\"192.0.2.1\",\"2001:db8::/32\"],\"ca\":\"/ca.pem\","
		"\"credential\":{\"header\":\"x-key\",\"secret\":\"k\"},\"methods\":[\"GET\",\"POST\"],\"url\":\"https://*.a.test/\"}}}");
	assert_canonical_form(
		PROXY
		"log: http://192.0.2.1:80/l\ngateways: ['http://[::1]:81']\nresolvers: [192.0.2.2:53, 192.0.2.1:54]",
		"{\"gateways\":[\"http://[::1]:81/\"],\"log\":\"http://192.0.2.1/l/\","
		"\"resolvers\":[\"192.0.2.2\",\"192.0.2.1:54\"],\"role\":\"proxy\"}");
	assert_canonical_form(
		RULE("service: time, unit: t.service") "- {cgroup: /a, listen: 7, protocol: udp, from: 192.0.2.0/24}\n"
						       "- {cgroup: /system.slice/t.service, to: any, udp: 123}",
		"{\"infrastructure\":[{\"cgroup\":\"/a\",\"from\":\"192.0.2.0/24\",\"listen\":7,\"protocol\":\"udp\"},"
		"{\"cgroup\":\"/system.slice/t.service\",\"to\":\"any\",\"udp\":123}],\"role\":\"proxy\"}");
}

static void test_parse_invalid_input_names_line_and_cause(void **state)
{
	static const char *const cases[][2] = {
		{ "# nothing\n", "line 1: the file is empty" },
		{ "- a\n", "line 1: expected keys with values" },
		{ "tools: {}\n", "line 1: the key 'role' is missing" },
		{ "role: prox", "line 1: role: unknown value 'prox'" },
		{ PROXY "tols: {}", "line 2: unknown key 'tols'" },
		{ PROXY "\nrole: worker",
		  "line 3: role: repeated key, first on line 1" },
		{ PROXY "version: 2\nnew: 1",
		  "line 2: version: the installed relgate reads only" },
		{ PROXY "---\n" PROXY, "line 2: a second document" },
		{ PROXY "apps: &a {}\ntools: *a", "line 3: aliases" },
		{ PROXY "apps: !!map {}", "line 2: tags" },
		{ PROXY "tools:\n\tt: {}", "line 3: indented with a tab" },
		{ "role:\xc2\xa0proxy\ntools: {}",
		  "line 1: holds a no-break space" },
		{ "```yaml\n" PROXY "```", "line 1: a Markdown fence" },
		{ PROXY "trust: {version: 1, log: {key: a+00000000+AQID}}",
		  "line 2: trust.log.key: " },
		{ PROXY "[a]: b", "line 2: a key must be text" },
		{ PROXY "\n# \xe9\n", "line 3: incomplete UTF-8" },
		{ PROXY "tools: {t: {url: 'http://a", "starts on line 2" },
		{ PROXY "tools:\n  t:\n",
		  "line 3: tools.t: the key 'url' is missing" },
		{ PROXY "tools:\n  t:\n    url:",
		  "line 4: tools.t.url: expected a single value" },
		{ PROXY "tools: {t: {url: 'http://a*.test'}}", "first label" },
		{ PROXY "tools: {t: {url: 'http://a.test/?q'}}", "query" },
		{ PROXY "tools: {t: {url: 'http://llm.worker'}}", "'workers'" },
		{ PROXY "tools: {T: {url: 'http://a.test'}}", "lower-case" },
		{ "role: worker\ntools: {t: {url: 'http://a.test'}}",
		  "line 2: tools: only 'role: proxy'" },
		{ "role: worker\napps: {a: {command: [x], workers: [w]}}",
		  "only 'role: proxy'" },
		{ TOOL("methods: []"),
		  "line 3: tools.t.methods: an empty list" },
		{ TOOL("addresses: "), "an empty list" },
		{ TOOL("methods: GET"), "expected a list" },
		{ TOOL("methods: [GET POST]"), "one HTTP method" },
		{ TOOL("addresses: [192.0.2.1/24]"), "write 192.0.2.0/24" },
		{ TOOL("ca: ca.pem"), "absolute path" },
		{ TOOL("ca: '-----BEGIN CERTIFICATE-----'"),
		  "not a whole PEM" },
		{ TOOL("credential: {secret: s}"), "either" },
		{ TOOL("credential: {header: Host, secret: s}"),
		  "cannot carry" },
		{ TOOL("credential: {query: q, secret: ../s}"),
		  "expected a name" },
		{ APP("tools: [t]"),
		  "line 3: apps.a.tools: 'tools' defines no tool 't'" },
		{ APP("prewarm: 1x"), "whole number" },
		{ APP("env: {A=B: c}"), "variable's name" },
		{ APP("env: {A: \"a\\0b\"}"), "NUL" },
		{ APP("env: {A: \"a\\Nb\"}"), "control" },
		{ APP("limits: {memory: 512}"), "a size" },
		{ APP("limits: {memory: 16777217T}"), "a size" },
		{ PROXY "apps: {a: {command: python3 a.py}}",
		  "a program and its arguments" },
		{ PROXY "listen: 80", "no apps" },
		{ PROXY "log: http://log.test/", "write an address" },
		{ PROXY "resolvers: [dns.test]", "expected an address" },
		{ PROXY "trust: {}",
		  "line 2: trust: the key 'version' is missing" },
		{ RULE("to: any, tcp: 1"),
		  "line 3: infrastructure: a rule needs" },
		{ RULE("cgroup: /a, tcp: 1"), "'to' is missing" },
		{ RULE("cgroup: /a, to: any"), "give one of" },
		{ RULE("cgroup: /a, to: any, listen: 1"), "unknown key 'to'" },
		{ RULE("unit: a@b.service, listen: 1"), "give the 'cgroup'" },
		{ RULE("service: dhcp, to: any"), "unknown key 'to'" },
		{ RULE("service: smtp"), "dhcp, time or ssh" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_parse_error(cases[i][0], cases[i][1]);
}

static void test_rule_covering_agent_cgroup_fails(void **state)
{
	static const char *const cgroups[] = {
		"/",
		"/relgate",
		"/relgate/",
		"//relgate",
		"relgate",
		"/a/../relgate",
		"/./relgate",
		"/relgate/front",
		"/relgate/sandboxes/1",
		"/relgate/scout/../keys",
	};

	for (size_t i = 0; i < ARRAY_SIZE(cgroups); i++) {
		rg_autofree char *text = rg_asprintf(
			RULE("cgroup: %s, to: any, tcp: 1"), cgroups[i]);

		assert_parse_error(text, "line 3: infrastructure: ");
	}
	assert_parse_error(RULE("service: ssh, cgroup: /relgate/scout"),
			   "the agent");
	rg_policy_free(
		parse_policy(RULE("cgroup: /relgate/scout, to: any, tcp: 1")));
	rg_policy_free(
		parse_policy(RULE("cgroup: /relgate2, to: any, tcp: 1")));
}

static void test_rule_yaml_round_trip_is_identical(void **state)
{
	static const char *const cases[][2] = {
		{ "{unit: ssh.service, listen: 22, from: 192.0.2.1}", "ssh" },
		{ "{unit: a.service, to: 255.255.255.255, udp: 67}", "dhcp" },
		{ "{cgroup: /a, to: 'ff02::2', protocol: icmpv6}", "dhcp" },
		{ "{cgroup: /a, to: any, udp: 123}", "time" },
		{ "{cgroup: /a, to: '2001:db8::/32', tcp: 22}", "" },
		{ "{cgroup: /a/b\\x2dc@1.service, listen: 22, protocol: udp}",
		  "" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		rg_autofree char *text =
			rg_asprintf(PROXY "infrastructure: [%s]", cases[i][0]);
		struct rg_policy *policy = parse_policy(text);
		rg_autobuf struct rg_buf yaml = { 0 };

		rg_rule_append_yaml(&yaml, policy->rules);
		assert_string_equal(rg_buf_to_str(&yaml), cases[i][0]);
		assert_string_equal(rg_rule_find_service(policy->rules) ?: "",
				    cases[i][1]);
		rg_policy_free(policy);
	}
}

static void test_parse_over_limit_fails(void **state)
{
	rg_autobuf struct rg_buf rules = { 0 }, values = { 0 };
	rg_autofree char *large = rg_asprintf(PROXY "#%0*d", 1 << 20, 0);

	assert_parse_error(large, "larger than 1048576");
	assert_parse_error("[[[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]]]",
			   "more than 16 deep");
	for (int i = 0; i < 100000; i++)
		rg_buf_append_str(&values, "- a\n");
	assert_parse_error(rg_buf_to_str(&values), "more than 100000");

	rg_buf_append_str(&rules, PROXY "infrastructure:\n");
	for (int i = 1; i <= RG_RULES_MAX; i++)
		rg_buf_printf(&rules, "- {cgroup: /a, to: any, tcp: %d}\n", i);
	rg_policy_free(parse_policy(rg_buf_to_str(&rules)));
	rg_buf_append_str(&rules, "log: http://192.0.2.1/");
	assert_parse_error(rg_buf_to_str(&rules), "more than 1024 rules");
}

static void test_parse_truncated_input_succeeds_or_names_line(void **state)
{
	for (size_t len = 0; len < sizeof(example) - 1; len++) {
		struct rg_policy *policy = NULL;

		if (rg_policy_parse(RG_SPAN(example, len), &policy))
			assert_memory_equal(rg_get_error(), "line ", 5);
		rg_policy_free(policy);
	}
}

static void test_parse_apps_and_log_derives_front_and_scout_rules(void **state)
{
	struct rg_policy *policy = parse_policy(APP(
		"") "log: http://192.0.2.1/\ngateways: [http://192.0.2.1/g, 'https://[2001:db8::1]']");
	rg_autobuf struct rg_buf rules = { 0 };

	for (size_t i = 0; i < policy->rule_count; i++)
		rg_rule_append_yaml(&rules, &policy->rules[i]);
	assert_string_equal(
		rg_buf_to_str(&rules),
		"{cgroup: /relgate/front, listen: 7443}"
		"{cgroup: /relgate/scout, to: 192.0.2.1, tcp: 80}"
		"{cgroup: /relgate/scout, to: '2001:db8::1', tcp: 443}");
	assert_false(policy->debug);
	rg_policy_free(policy);
}

static void test_parse_invalid_fleet_keys_names_cause(void **state)
{
	static const char *const cases[][2] = {
		{ "role: worker\n" NODE "operators: [x]", "relgate node key" },
		{ "role: worker\noperators: [x]", "'apps' and a 'log'" },
		{ "role: worker\n" NODE "metrics: 7443", "requests arrive" },
		{ "role: worker\n" NODE "ensemble: {members: []}",
		  "with a 'backend'" },
		{ "role: worker\napps: {a: {backend: [x]}}\nensemble: {members: []}",
		  "'log' and 'trust'" },
		{ "role: proxy\napps: {a: {backend: [x]}}",
		  "only 'role: worker'" },
		{ "role: worker\napps: {a: {}}",
		  "either 'command' or 'backend'" },
		{ "role: worker\napps: {a: {command: [x], devices: [/dev/a]}}",
		  "only a backend" },
		{ "role: worker\napps: {a: {backend: [x], devices: [/dev/../a]}}",
		  "expected a device" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_parse_error(cases[i][0], cases[i][1]);
}

static void test_parse_metrics_port_is_not_debug(void **state)
{
	struct rg_policy *policy = parse_policy("role: worker\nmetrics: 9464");

	assert_false(policy->debug);
	assert_int_equal(policy->rule_count, 1);
	assert_string_equal(rg_buf_to_str(&policy->canonical),
			    "{\"metrics\":9464,\"role\":\"worker\"}");
	rg_policy_free(policy);
}

static void test_match_call_selects_tool_or_names_fix(void **state)
{
	static const char *const cases[][3] = {
		{ "GET", "https://API.ok.test./v1/q", "api" },
		{ "GET", "https://api.ok.test/v1/a%2Fb", "api" },
		{ "GET", "https://api.ok.test/v1?q", "api" },
		{ "GET", "https://api.ok.test/v1/deep/x", "deep" },
		{ "PUT", "https://api.ok.test/v1/q", "does not allow PUT" },
		{ "get", "https://api.ok.test/v1/q", "does not allow get" },
		{ "GET", "https://api.ok.test/v10", "only paths under" },
		{ "GET", "https://api.ok.test/v1%2Fq", "only paths under" },
		{ "GET", "https://api.ok.test/v1;x/q", "only paths under" },
		{ NULL, "https://api.ok.test/", "deep" },
		{ "GET", "https://api.ok.test:444/v1/q", "no tool allows" },
		{ "GET", "http://api.ok.test:443/v1/q", "no tool allows" },
		{ "GET", "http://a.b.ok.test/", "any" },
		{ "GET", "http://a.ok.test:81/",
		  "'url: http://a.ok.test:81/'" },
		{ "GET", "http://ok.test/", "no tool allows" },
		{ "GET", "http://xok.test/", "no tool allows" },
		{ "GET", "http://ok.test.other.test/", "no tool allows" },
		{ "GET", "http://other.test/", "may not use tool 'other'" },
	};
	struct rg_policy *policy = parse_policy(APP(
		"tools: [api, any, deep]") "tools:\n"
					   "  api: {url: 'https://api.ok.test/v1', methods: [GET]}\n"
					   "  deep: {url: 'https://api.ok.test/v1/deep/'}\n"
					   "  any: {url: 'http://*.ok.test/'}\n"
					   "  other: {url: 'http://other.test/'}\n");

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const struct rg_tool *tool;
		struct rg_url url;

		assert_int_equal(
			rg_url_parse(&url, rg_span_from_str(cases[i][1])), 0);
		tool = rg_policy_match_tool(policy, policy->apps, cases[i][0],
					    &url);
		if (tool)
			assert_string_equal(tool->name, cases[i][2]);
		else if (!strchr(cases[i][2], ' ') ||
			 !strstr(rg_get_error(), cases[i][2]))
			fail_msg("%s: %s", cases[i][1], rg_get_error());
		rg_url_free(&url);
	}
	rg_policy_free(policy);
}

static bool allows_address(const struct rg_tool *tool, const char *text)
{
	struct in6_addr address;

	assert_int_equal(rg_address_parse(text, &address), 0);
	return rg_tool_allows_address(tool, &address);
}

static void test_tool_with_addresses_refuses_public_address(void **state)
{
	struct rg_policy *policy = parse_policy(example);
	const struct rg_tool *docs = &policy->tools[0], *search = docs + 1;

	assert_true(allows_address(docs, "192.0.2.7"));
	assert_false(allows_address(docs, "11.0.0.1"));
	assert_true(allows_address(search, "11.0.0.1"));
	assert_false(allows_address(search, "192.0.2.7"));
	assert_false(allows_address(search, "::ffff:127.0.0.1"));
	rg_policy_free(policy);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_parse_example_sets_fields),
		cmocka_unit_test(test_parse_model_requires_path_and_digest),
		cmocka_unit_test(
			test_canonical_form_known_inputs_match_fixed_bytes),
		cmocka_unit_test(test_parse_invalid_input_names_line_and_cause),
		cmocka_unit_test(test_rule_covering_agent_cgroup_fails),
		cmocka_unit_test(test_rule_yaml_round_trip_is_identical),
		cmocka_unit_test(test_parse_over_limit_fails),
		cmocka_unit_test(
			test_parse_truncated_input_succeeds_or_names_line),
		cmocka_unit_test(
			test_parse_apps_and_log_derives_front_and_scout_rules),
		cmocka_unit_test(test_parse_invalid_fleet_keys_names_cause),
		cmocka_unit_test(test_parse_metrics_port_is_not_debug),
		cmocka_unit_test(test_match_call_selects_tool_or_names_fix),
		cmocka_unit_test(
			test_tool_with_addresses_refuses_public_address),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
