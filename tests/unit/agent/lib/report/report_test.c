// SPDX-License-Identifier: Apache-2.0
/* Tests that reports are built, saved and loaded exactly, in bounded memory. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include <uapi/relgate.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/render/render.h"
#include "lib/report/private.h"

#define MIB ((size_t)1024 * 1024)

/* The state of an unattested node, and the report that receives its entries. */
struct fixture {
	struct rg_policy *policy;
	struct rg_report *report;
	struct rg_chain chain;
	uint64_t grants;
	char directory[32];
	char *path;
};

static int set_up(void **state)
{
	struct fixture *fixture = rg_zalloc(sizeof(*fixture));

	*state = fixture;
	strcpy(fixture->directory, "/var/tmp/report.XXXXXX");
	if (!mkdtemp(fixture->directory) ||
	    setenv("TMPDIR", fixture->directory, 1) ||
	    rg_policy_parse(rg_span_from_str("role: proxy"), &fixture->policy))
		return -1;
	fixture->path = rg_asprintf("%s/report.json", fixture->directory);
	fixture->report = rg_report_new_local(fixture->policy);
	return 0;
}

/* Fails if anything was left in the temporary directory. */
static int tear_down(void **state)
{
	rg_autofree struct fixture *fixture = *state;

	rg_report_free(fixture->report);
	rg_chain_free(&fixture->chain);
	rg_policy_free(fixture->policy);
	unlink(fixture->path);
	free(fixture->path);
	return rmdir(fixture->directory);
}

static int add_event(struct fixture *fixture, const struct rg_rel_event *event)
{
	rg_autobuf struct rg_buf encoded = {};
	rg_autobuf struct rg_buf entry = {};

	rg_rel_event_encode(&encoded, event);
	rg_chain_append(&fixture->chain, &entry, rg_buf_to_span(&encoded));
	rg_chain_extend(&fixture->chain, rg_buf_to_span(&entry));
	fixture->grants += event->kind == RG_EVENT_CONNECTION;
	return rg_report_add_entry(fixture->report, rg_buf_to_span(&entry));
}

#define ADD_EVENT(fixture, type, ...)                                       \
	add_event(fixture, &(struct rg_rel_event){ .kind = RG_EVENT_##type, \
						   __VA_ARGS__ })
#define EMIT(...) assert_int_equal(ADD_EVENT(__VA_ARGS__), 0)

static void start_call(struct fixture *fixture, uint64_t id, int64_t length)
{
	const struct rg_header header = { rg_span_from_str("x-note"),
					  rg_span_from_str("caf\xe9") };

	EMIT(fixture, CALL, .call.id = id,
	     .call.tool = rg_span_from_str("search"),
	     .call.head = { .method = rg_span_from_str("POST"),
			    .target = rg_span_from_str("http://search.test/q"),
			    .headers = &header,
			    .header_count = 1,
			    .length = length });
	EMIT(fixture, PEER, .peer.call = id);
}

static void end_call(struct fixture *fixture, uint64_t id)
{
	EMIT(fixture, OUTCOME,
	     .outcome = {
		     .call = id, .status = 200, .is_request_complete = true });
}

static void add_final_entry(struct fixture *fixture, const char *gap)
{
	struct rg_summary summary = { .entries = fixture->chain.entries,
				      .grants = fixture->grants,
				      .time = 86400,
				      .gap = rg_span_from_str(gap) };
	rg_autobuf struct rg_buf encoded = {};

	rg_chain_get_digest(summary.chain, &fixture->chain);
	memcpy(summary.policy_digest, fixture->policy->digest, RG_DIGEST_SIZE);
	rg_summary_encode(&encoded, &summary);
	EMIT(fixture, FINAL, .final.bytes = rg_buf_to_span(&encoded));
}

/* Finishes and saves the report, and parses the file with Jansson alone. */
static json_t *save_and_parse(struct fixture *fixture)
{
	json_t *json;

	rg_report_finish(fixture->report);
	assert_int_equal(rg_report_save(fixture->report, fixture->path), 0);
	json = json_load_file(fixture->path, JSON_ALLOW_NUL, NULL);
	assert_non_null(json);
	return json;
}

static json_t *get_item(const json_t *report, const char *list, size_t index)
{
	return json_array_get(json_object_get(report, list), index);
}

static void expect_json(const json_t *value, const char *expected)
{
	rg_autofree char *text =
		json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);

	for (char *quote = text; (quote = strchr(quote, '"'));)
		*quote = '\'';
	assert_string_equal(text, expected);
}

static void expect_problem(struct fixture *fixture,
			   const char *expected_message)
{
	json_auto_t *json = save_and_parse(fixture);
	const char *problem = json_string_value(get_item(json, "problems", 0));

	assert_true(json_is_false(json_object_get(json, "complete")));
	if (!problem || !strstr(problem, expected_message))
		fail_msg("the problem is: %s", problem);
}

static void test_report_local_request_has_documented_fields(void **state)
{
	struct fixture *fixture = *state;
	json_auto_t *json = NULL;
	struct rg_endpoint to;
	struct stat file;

	assert_int_equal(rg_endpoint_parse("192.0.2.1:80", &to), 0);
	EMIT(fixture, LOOKUP, .lookup.name = rg_span_from_str("search.test"));
	EMIT(fixture, CONNECTION,
	     .connection = { .class = RELGATE_CLASS_TOOL,
			     .protocol = IPPROTO_TCP,
			     .to = to });
	start_call(fixture, 7, 5);
	EMIT(fixture, BODY, .body = { 7, rg_span_from_str("tides") });
	end_call(fixture, 7);
	EMIT(fixture, DENIED, .denied = { IPPROTO_UDP, to, 2 });
	EMIT(fixture, DENIED, .denied = { IPPROTO_UDP, to, 1 });
	add_final_entry(fixture, NULL);
	json = save_and_parse(fixture);

	expect_json(json_object_get(json, "complete"), "true");
	expect_json(json_object_get(json, "attested"), "false");
	expect_json(json_object_get(json, "time"), "'1970-01-02T00:00:00Z'");
	expect_json(json_object_get(json, "lookups"),
		    "[{'name':'search.test','entry':0}]");
	expect_json(
		json_object_get(json, "connections"),
		"[{'address':'192.0.2.1','port':80,'protocol':'tcp','entry':1,'class':'tool'}]");
	expect_json(
		json_object_get(json, "denied"),
		"[{'address':'192.0.2.1','port':80,'protocol':'udp','entry':6,'count':3}]");
	expect_json(json_object_get(get_item(json, "outboundCalls", 0), "body"),
		    "'tides'");
	expect_json(json_object_get(get_item(json, "outboundCalls", 0),
				    "headers"),
		    "[['x-note','caf\\\\xe9','Y2Fm6Q==']]");
	assert_int_equal(stat(fixture->path, &file), 0);
	assert_int_equal(file.st_mode & 0777, 0600);
	assert_int_equal(rg_report_verify(fixture->report, NULL), -EPERM);
}

static void test_report_missing_final_entry_is_incomplete(void **state)
{
	start_call(*state, 1, 5);
	expect_problem(*state, "no final entry");
}

static void test_report_summary_with_gap_is_incomplete(void **state)
{
	add_final_entry(*state, "observe mode");
	expect_problem(*state, "observe mode");
}

static void test_report_dropped_entry_is_incomplete(void **state)
{
	struct fixture *fixture = *state;

	fixture->chain.entries++;
	assert_true(ADD_EVENT(fixture, LOOKUP,
			      .lookup.name = rg_span_from_str("a.test")) < 0);
	expect_problem(fixture, "unexpected entry index 1");
}

static void test_report_body_shorter_than_declared_is_incomplete(void **state)
{
	start_call(*state, 1, 5);
	EMIT(*state, BODY, .body = { 1, rg_span_from_str("tide") });
	end_call(*state, 1);
	add_final_entry(*state, NULL);
	expect_problem(*state, "another body than its head states");
}

static void test_report_body_after_outcome_is_incomplete(void **state)
{
	start_call(*state, 1, RG_LENGTH_STREAMED);
	end_call(*state, 1);
	EMIT(*state, BODY, .body = { 1, rg_span_from_str("late") });
	add_final_entry(*state, NULL);
	expect_problem(*state, "belongs to no open call");
}

static void test_report_unknown_worker_connection_is_incomplete(void **state)
{
	EMIT(*state, CONNECTION, .connection.class = RELGATE_CLASS_WORKER);
	add_final_entry(*state, NULL);
	expect_problem(*state, "no validated worker");
}

static void test_report_spool_write_failure_is_incomplete(void **state)
{
	rg_autofree uint8_t *bytes = rg_zalloc(5 * MIB);

	setenv("TMPDIR", "/nonexistent", 1);
	start_call(*state, 1, RG_LENGTH_STREAMED);
	assert_int_equal(ADD_EVENT(*state, BODY,
				   .body = { 1, RG_SPAN(bytes, 5 * MIB) }),
			 -ENOENT);
	expect_problem(*state, "TMPDIR");
}

static size_t get_random_below(unsigned int *seed, size_t bound)
{
	return (size_t)rand_r(seed) % bound;
}

/*
 * Mixes characters and escapes of every length, so that each kind falls on some
 * piece boundary.
 */
static void make_body(struct rg_buf *body, size_t size, bool text,
		      unsigned int *seed)
{
	static const char *const fragments[] = {
		"a",	      "\"",	      "\\",
		"\\ud83d",    "\n",	      "\x1b",
		"\xc3\xa9",   "\xe2\x82\xac", "\xf0\x9f\x8c\x8a",
		"\"body\":\""
	};

	while (body->len < size)
		rg_buf_append_str(
			body, !text && !get_random_below(seed, 4) ?
				      "\xff" :
				      fragments[get_random_below(
					      seed, ARRAY_SIZE(fragments))]);
}

static void expect_body(const json_t *call, struct rg_span expected)
{
	rg_autobuf struct rg_buf decoded = {};

	assert_int_equal(json_integer_value(json_object_get(call, "bodySize")),
			 expected.len);
	assert_int_equal(
		rg_buf_decode_base64(&decoded,
				     report_get_string(call, "bodyBase64")),
		0);
	assert_true(rg_span_equal(rg_is_utf8(expected) ?
					  report_get_string(call, "body") :
					  rg_buf_to_span(&decoded),
				  expected));
}

static void send_interleaved(struct fixture *fixture,
			     const struct rg_buf *bodies, size_t count,
			     unsigned int *seed)
{
	rg_autofree size_t *sent = rg_zalloc(count * sizeof(*sent));
	size_t open = count;

	for (size_t i = 0; i < count; i++)
		start_call(fixture, i, RG_LENGTH_STREAMED);
	while (open) {
		const size_t i = get_random_below(seed, count);
		size_t len =
			1 + get_random_below(seed, get_random_below(seed, 2) ?
							   9 :
							   100000);

		if (sent[i] == bodies[i].len)
			continue;
		if (len > bodies[i].len - sent[i])
			len = bodies[i].len - sent[i];
		EMIT(fixture, BODY,
		     .body = { i, RG_SPAN(bodies[i].data + sent[i], len) });
		sent[i] += len;
		if (sent[i] == bodies[i].len) {
			end_call(fixture, i);
			open--;
		}
	}
}

static void test_report_interleaved_bodies_round_trip(void **state)
{
	static const size_t sizes[] = { 1, 1024, SPOOL_PIECE_SIZE,
					5 * MIB / 2 };
	struct rg_buf bodies[2 * ARRAY_SIZE(sizes)] = {};
	rg_autoreport struct rg_report *loaded = NULL;
	json_auto_t *json = NULL, *reloaded = NULL;
	struct fixture *fixture = *state;
	unsigned int seed = 1;

	for (size_t i = 0; i < ARRAY_SIZE(bodies); i++)
		make_body(&bodies[i], sizes[i / 2], i % 2, &seed);
	send_interleaved(fixture, bodies, ARRAY_SIZE(bodies), &seed);
	add_final_entry(fixture, NULL);
	json = save_and_parse(fixture);
	for (size_t i = 0; i < ARRAY_SIZE(bodies); i++) {
		expect_body(get_item(json, "outboundCalls", i),
			    rg_buf_to_span(&bodies[i]));
		rg_buf_free(&bodies[i]);
	}

	for (int ascii = 0; ascii < 2; ascii++) {
		assert_int_equal(
			json_dump_file(json, fixture->path,
				       JSON_SORT_KEYS |
					       (ascii ? JSON_ENSURE_ASCII : 0)),
			0);
		rg_report_free(loaded);
		assert_int_equal(rg_report_load(fixture->path,
						RG_REPORT_TO_VERIFY, &loaded),
				 0);
		assert_int_equal(rg_report_save(loaded, fixture->path), 0);
		json_decref(reloaded);
		reloaded = json_load_file(fixture->path, 0, NULL);
		assert_true(json_equal(json, reloaded));
	}
}

static void send_repeated(struct fixture *fixture, size_t mebibytes, char byte)
{
	static uint8_t piece[32 * 1024];

	memset(piece, byte, sizeof(piece));
	start_call(fixture, 1, (int64_t)(mebibytes * MIB));
	for (size_t n = mebibytes * MIB / sizeof(piece); n; n--)
		EMIT(fixture, BODY, .body = { 1, RG_SPAN_OF(piece) });
	end_call(fixture, 1);
	add_final_entry(fixture, NULL);
}

static void test_spool_temporary_file_is_encrypted(void **state)
{
	rg_autobuf struct rg_buf stored = {};
	const int fd = dup(STDIN_FILENO);
	rg_autofree char *path = rg_asprintf("/proc/self/fd/%d", fd);

	close(fd);
	send_repeated(*state, 6, 's');
	assert_int_equal(rg_file_read(path, 8 * MIB, &stored), 0);
	assert_true(stored.len > MIB);
	assert_null(memmem(stored.data, stored.len, "ssssssss", 8));
}

static void test_report_large_upload_uses_bounded_memory(void **state)
{
	rg_autobuf struct rg_buf text = {};
	struct fixture *fixture = *state;

	send_repeated(fixture, 64, '\0');
	rg_report_finish(fixture->report);
	assert_int_equal(rg_report_save(fixture->report, fixture->path), 0);
	rg_report_free(fixture->report);
	fixture->report = NULL;
	assert_int_equal(rg_report_load(fixture->path, RG_REPORT_TO_VERIFY,
					&fixture->report),
			 0);
	assert_true(rg_report_is_complete(fixture->report));
	rg_report_append_text(&text, fixture->report);
	assert_non_null(strstr(rg_buf_to_str(&text), "which starts"));
#ifndef __SANITIZE_ADDRESS__ /* ASan quarantines freed memory */
	struct rusage usage;

	assert_int_equal(getrusage(RUSAGE_SELF, &usage), 0);
	assert_in_range(usage.ru_maxrss, 0, 48 * 1024);
#endif
}

static size_t count_system_roots(const json_t *digests)
{
	json_auto_t *trusted = report_filter_system_roots(digests);

	return json_array_size(trusted);
}

static void test_roots_changed_file_is_reloaded(void **state)
{
	/* Roots are hashed and not parsed, so the DER can be the byte "a". */
	static const char pem[] = "-----BEGIN CERTIFICATE-----\nYQ==\n"
				  "-----END CERTIFICATE-----\n";
	const struct fixture *fixture = *state;
	uint8_t digest[RG_DIGEST_SIZE];
	json_auto_t *digests = NULL;

	rg_sha256(digest, rg_span_from_str("a"));
	digests = json_pack("[s]", RG_HEX(digest));
	setenv("SSL_CERT_FILE", fixture->path, 1);
	assert_int_equal(
		rg_file_replace(fixture->path, rg_span_from_str(pem), 0600), 0);
	assert_int_equal(count_system_roots(digests), 1);
	assert_int_equal(count_system_roots(digests), 1);
	assert_int_equal(truncate(fixture->path, 0), 0);
	assert_int_equal(count_system_roots(digests), 0);
	assert_int_equal(
		rg_file_replace(fixture->path, rg_span_from_str(pem), 0600), 0);
	assert_int_equal(count_system_roots(digests), 1);
	assert_int_equal(unlink(fixture->path), 0);
	assert_int_equal(count_system_roots(digests), 0);
	unsetenv("SSL_CERT_FILE");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		/* Must run first: it checks the process's peak memory use. */
		TEST(test_report_large_upload_uses_bounded_memory),
		TEST(test_report_local_request_has_documented_fields),
		TEST(test_report_missing_final_entry_is_incomplete),
		TEST(test_report_summary_with_gap_is_incomplete),
		TEST(test_report_dropped_entry_is_incomplete),
		TEST(test_report_body_shorter_than_declared_is_incomplete),
		TEST(test_report_body_after_outcome_is_incomplete),
		TEST(test_report_unknown_worker_connection_is_incomplete),
		TEST(test_report_spool_write_failure_is_incomplete),
		TEST(test_report_interleaved_bodies_round_trip),
		TEST(test_spool_temporary_file_is_encrypted),
		TEST(test_roots_changed_file_is_reloaded),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
