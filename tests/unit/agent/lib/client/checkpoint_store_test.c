// SPDX-License-Identifier: Apache-2.0
/* The checkpoint store, with a tile reader that always times out. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/client/checkpoint_store.h"

#define POISON_SIZE 16384

static unsigned int read_count;

static int read_unreachable_log(const struct rg_tiles *tiles, const char *path,
				size_t max, struct rg_buf *out)
{
	read_count++;
	return rg_set_error(-ETIMEDOUT, "timeout in the test's reader");
}

/* Gives any uninitialized variable of the next call an invalid value. */
static __attribute__((noinline)) void poison_stack(void)
{
	volatile uint8_t bytes[POISON_SIZE];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = 0xa5;
}

static void test_accept_after_timeout_fails_without_reading(void **state)
{
	static char log_key[] = "log.test";
	const struct rg_trust trust = { .log.key = log_key };
	rg_auto_verifier struct rg_verifier *verifier = rg_verifier_new(&trust);
	struct rg_checkpoint checkpoint = {
		.signed_note = rg_span_from_str("unused"),
		.revision.size = 3,
	};
	char directory[] = "/tmp/relgate-XXXXXX";
	struct rg_checkpoint_store store;
	struct rg_tiles source;

	rg_tiles_init_reader(&source, "http://log.test/", read_unreachable_log);
	assert_non_null(mkdtemp(directory));
	assert_int_equal(rg_checkpoint_store_open(&store, directory, verifier,
						  &source),
			 0);
	assert_int_equal(rmdir(directory), 0);
	assert_int_equal(rg_checkpoint_store_accept(&store, &checkpoint), 0);
	assert_int_equal(read_count, 0);

	checkpoint.revision.size = 8;
	assert_int_equal(rg_checkpoint_store_accept(&store, &checkpoint), -EIO);
	assert_int_not_equal(read_count, 0);

	read_count = 0;
	poison_stack();
	assert_int_equal(rg_checkpoint_store_accept(&store, &checkpoint), -EIO);
	assert_non_null(strstr(rg_get_error(), "timeout in the test's reader"));
	assert_int_equal(read_count, 0);
	assert_int_equal(store.revision.size, 3);
	rg_checkpoint_store_close(&store);
}

static void test_save_after_failed_write_writes_file(void **state)
{
	static char log_key[] = "log.test";
	const struct rg_trust trust = { .log.key = log_key };
	rg_auto_verifier struct rg_verifier *verifier = rg_verifier_new(&trust);
	const struct rg_checkpoint checkpoint = {
		.signed_note = rg_span_from_str("unused"),
		.revision.size = 3,
	};
	char directory[] = "/tmp/relgate-XXXXXX";
	struct rg_checkpoint_store store;

	assert_non_null(mkdtemp(directory));
	assert_int_equal(
		rg_checkpoint_store_open(&store, directory, verifier, NULL), 0);
	assert_int_equal(rg_checkpoint_store_accept(&store, &checkpoint), 0);
	assert_int_equal(rmdir(directory), 0);
	assert_int_equal(rg_checkpoint_store_save(&store), -ENOENT);

	assert_int_equal(mkdir(directory, 0700), 0);
	assert_int_equal(rg_checkpoint_store_save(&store), 0);
	assert_int_equal(unlink(store.path), 0);
	assert_int_equal(rmdir(directory), 0);
	rg_checkpoint_store_close(&store);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_accept_after_timeout_fails_without_reading),
		cmocka_unit_test(test_save_after_failed_write_writes_file),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
