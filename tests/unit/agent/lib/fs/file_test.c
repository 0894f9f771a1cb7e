// SPDX-License-Identifier: Apache-2.0
/* Reading and replacing files. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "lib/fs/file.h"

static void test_file_replace_symlink_updates_target(void **state)
{
	char directory[] = "/tmp/relgate-XXXXXX";
	rg_autofree char *file = rg_asprintf("%s/file", mkdtemp(directory));
	rg_autofree char *link = rg_asprintf("%s/link", directory);
	rg_autofree char *missing = rg_asprintf("%s/no/file", directory);
	rg_autobuf struct rg_buf text = { 0 };
	struct stat status;

	assert_int_equal(rg_file_check_writable(file), 0);
	assert_int_equal(rg_file_check_writable(directory), -EISDIR);
	assert_int_equal(rg_file_check_writable(missing), -ENOENT);
	assert_int_equal(rg_file_replace(file, rg_span_from_str("old"), 0644),
			 0);
	assert_int_equal(symlink("file", link), 0);
	assert_int_equal(rg_file_replace(link, rg_span_from_str("new"), 0600),
			 0);
	assert_int_equal(rg_file_read(file, 3, &text), 0);
	assert_string_equal(rg_buf_to_str(&text), "new");
	assert_int_equal(rg_file_read(file, 2, &text), -EFBIG);
	assert_int_equal(stat(file, &status), 0);
	assert_int_equal(status.st_mode & 0777, 0600);
	assert_int_equal(unlink(file) ?: unlink(link) ?: rmdir(directory), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_file_replace_symlink_updates_target),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
