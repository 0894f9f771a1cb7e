// SPDX-License-Identifier: Apache-2.0
/* Incremental SHA-256, and the ownership of its state. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/base/text.h"
#include "lib/crypto/crypto.h"

#define EMPTY_DIGEST \
	"e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
#define ABC_DIGEST \
	"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"

static void assert_digest_equals(const struct rg_sha256 *hash,
				 const char *expected)
{
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256_peek_digest(digest, hash);
	assert_string_equal(RG_HEX(digest), expected);
}

static void test_sha256_zeroed_or_freed_state_is_empty(void **state)
{
	struct rg_sha256 hash = { 0 };

	assert_digest_equals(&hash, EMPTY_DIGEST);
	rg_sha256_add(&hash, rg_span_from_str("abc"));
	assert_digest_equals(&hash, ABC_DIGEST);
	rg_sha256_free(&hash);
	assert_digest_equals(&hash, EMPTY_DIGEST);
}

static void test_sha256_copy_continues_independently(void **state)
{
	rg_autosha256 struct rg_sha256 original = { 0 }, copy = { 0 };

	rg_sha256_add(&copy, rg_span_from_str("overwritten"));
	rg_sha256_add(&original, rg_span_from_str("a"));
	rg_sha256_copy(&copy, &original);
	rg_sha256_add(&copy, rg_span_from_str("bc"));
	assert_digest_equals(&copy, ABC_DIGEST);
	rg_sha256_add(&original, rg_span_from_str("bc"));
	assert_digest_equals(&original, ABC_DIGEST);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_sha256_zeroed_or_freed_state_is_empty),
		cmocka_unit_test(test_sha256_copy_continues_independently),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
