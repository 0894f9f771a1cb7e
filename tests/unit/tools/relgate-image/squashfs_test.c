// SPDX-License-Identifier: Apache-2.0
/* squashfs_compute_digest() on the fuzzer's valid and malformed volumes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "lib/fs/file.h"

#include "tools/relgate-image/squashfs.h"

static int compute_input_digest(const char *volume, const char *path,
				uint8_t digest[RG_DIGEST_SIZE])
{
	rg_autofree char *file =
		rg_asprintf("tests/fuzz/inputs/squashfs/%s", volume);
	rg_autobuf struct rg_buf image = { 0 };

	assert_int_equal(rg_file_read(file, MIB, &image), 0);
	return squashfs_compute_digest(rg_buf_to_span(&image), path, digest);
}

static void test_digest_indexed_directory_finds_file(void **state)
{
	uint8_t digest[RG_DIGEST_SIZE], expected[RG_DIGEST_SIZE];

	rg_sha256(expected, rg_span_from_str("of a file"));
	assert_int_equal(compute_input_digest("packed", "/a/c", digest), 0);
	assert_memory_equal(digest, expected, sizeof(digest));
}

static void test_digest_ambiguous_volume_fails(void **state)
{
	static const char *const volumes[] = {
		"directory-twice",   "index-elsewhere", "name-twice",
		"name-with-nul",     "name-with-slash", "number-twice",
		"tail-offset-wraps", "tail-past-end",
	};
	uint8_t digest[RG_DIGEST_SIZE];

	for (size_t i = 0; i < ARRAY_SIZE(volumes); i++)
		if (compute_input_digest(volumes[i], "/a", digest) != -EBADMSG)
			fail_msg("%s is not refused as damaged", volumes[i]);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_digest_indexed_directory_finds_file),
		cmocka_unit_test(test_digest_ambiguous_volume_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
