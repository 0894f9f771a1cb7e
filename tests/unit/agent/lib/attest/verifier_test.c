// SPDX-License-Identifier: Apache-2.0
/* The verifier's cache of checkpoints and policies. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

#include "lib/attest/private.h"

/* More than the cache's capacity. */
#define INSERT_COUNT 100

static void sign_checkpoint(struct rg_buf *out, char **vkey)
{
	rg_autokey struct rg_note_key key = { .type = RG_NOTE_ED25519 };
	rg_autobuf struct rg_buf text = { 0 };
	char directory[] = "/tmp/relgate-XXXXXX";
	rg_autofree char *path = rg_asprintf("%s/key", mkdtemp(directory));

	assert_int_equal(rg_note_key_load_or_create(&key, path, RG_NOTE_ED25519,
						    "log.test"),
			 0);
	remove(path);
	remove(directory);
	rg_checkpoint_sign(out, &(struct rg_revision){ .size = 7 }, &key);
	rg_note_key_format(&text, &key);
	*vkey = rg_strdup(rg_buf_to_str(&text));
}

static int verify_checkpoint(const struct rg_buf *note,
			     struct rg_verifier *verifier, uint64_t *expiry)
{
	struct rg_checkpoint checkpoint;

	return rg_checkpoint_parse(&checkpoint, rg_buf_to_span(note)) ?:
		       rg_verifier_check_checkpoint(verifier, &checkpoint,
						    expiry);
}

static void test_check_checkpoint_modified_after_caching_fails(void **state)
{
	struct rg_trust trust = { 0 };
	struct rg_verifier *verifier;
	rg_autobuf struct rg_buf note = { 0 };
	rg_autofree char *vkey = NULL;
	uint64_t expiry;

	sign_checkpoint(&note, &vkey);
	trust.log.key = vkey;
	verifier = rg_verifier_new(&trust);
	assert_int_equal(verify_checkpoint(&note, verifier, &expiry), 0);
	expiry = 0;
	assert_true(rg_verify_cache_get_checkpoint(
		verifier->cache, rg_buf_to_span(&note), &expiry));
	assert_int_equal(expiry, UINT64_MAX);
	/* Twice, to show that a failure is not cached as a success. */
	for (size_t i = 0; i < note.len; i++) {
		note.data[i] ^= 4;
		assert_true(verify_checkpoint(&note, verifier, &expiry) < 0);
		assert_true(verify_checkpoint(&note, verifier, &expiry) < 0);
		note.data[i] ^= 4;
	}
	rg_verifier_free(verifier);
}

static void test_check_checkpoint_cached_by_other_verifier_fails(void **state)
{
	struct rg_trust trust = { 0 }, other_trust = { 0 };
	rg_autobuf struct rg_buf note = { 0 }, other_note = { 0 };
	struct rg_verifier *verifier, *other_verifier;
	uint64_t expiry;

	sign_checkpoint(&note, &trust.log.key);
	sign_checkpoint(&other_note, &other_trust.log.key);
	verifier = rg_verifier_new(&trust);
	other_verifier = rg_verifier_new(&other_trust);
	assert_int_equal(verify_checkpoint(&note, verifier, &expiry), 0);
	assert_int_equal(verify_checkpoint(&note, other_verifier, &expiry),
			 -ENOKEY);
	rg_verifier_free(verifier);
	rg_verifier_free(other_verifier);
	free(trust.log.key);
	free(other_trust.log.key);
}

static void test_cache_when_full_evicts_oldest_checkpoints(void **state)
{
	struct rg_verify_cache *cache = rg_verify_cache_new();
	uint64_t expiry, hit_count = 0;

	for (uint64_t i = 0; i < INSERT_COUNT; i++)
		rg_verify_cache_put_checkpoint(cache, RG_SPAN(&i, sizeof(i)),
					       i);
	for (uint64_t i = 0; i < INSERT_COUNT; i++) {
		if (!rg_verify_cache_get_checkpoint(
			    cache, RG_SPAN(&i, sizeof(i)), &expiry)) {
			assert_int_equal(hit_count, 0);
			continue;
		}
		assert_int_equal(expiry, i);
		hit_count++;
	}
	assert_in_range(hit_count, 2, INSERT_COUNT - 1);
	rg_verify_cache_free(cache);
}

static struct rg_policy *parse_policy_with_port(int port)
{
	rg_autofree char *text =
		rg_asprintf("{role: worker, metrics: %d}", port);
	struct rg_policy *policy;

	assert_int_equal(rg_policy_parse(rg_span_from_str(text), &policy), 0);
	return policy;
}

static void test_cache_evicted_policy_stays_valid_while_referenced(void **state)
{
	struct rg_policy *first = parse_policy_with_port(1000), *shared;
	struct rg_verify_cache *cache = rg_verify_cache_new();

	assert_null(rg_verify_cache_get_policy(
		cache, rg_buf_to_span(&first->canonical)));
	rg_verify_cache_put_policy(cache, first);
	shared = rg_verify_cache_get_policy(cache,
					    rg_buf_to_span(&first->canonical));
	assert_ptr_equal(shared, first);
	rg_policy_free(first);
	for (int i = 1; i < INSERT_COUNT; i++) {
		struct rg_policy *other = parse_policy_with_port(1000 + i);

		rg_verify_cache_put_policy(cache, other);
		rg_policy_free(other);
	}
	assert_null(rg_verify_cache_get_policy(
		cache, rg_buf_to_span(&shared->canonical)));
	rg_verify_cache_free(cache);
	assert_int_equal(shared->metrics, 1000);
	rg_policy_free(shared);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_check_checkpoint_modified_after_caching_fails),
		cmocka_unit_test(
			test_check_checkpoint_cached_by_other_verifier_fails),
		cmocka_unit_test(
			test_cache_when_full_evicts_oldest_checkpoints),
		cmocka_unit_test(
			test_cache_evicted_policy_stays_valid_while_referenced),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
