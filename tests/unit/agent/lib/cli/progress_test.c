// SPDX-License-Identifier: Apache-2.0
/* The progress line's output on a terminal and in a pipe. */
#include <pty.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <utmp.h>

#include <cmocka.h>

#include "lib/cli/progress.h"

#define BLOCKS 100000
#define LINE(text) "\r\033[K\033[?7l" text " \033[?7h"
#define ERASED "\r\033[K"

static void hash_blocks(void)
{
	rg_autoprogress struct rg_progress progress = rg_progress_start(
		(uint64_t)BLOCKS * 4096, "Hashing %s", "é\033[2J");

	for (int i = 0; i < BLOCKS; i++)
		rg_progress_add(&progress, 4096);
}

static void download_unknown_size(void)
{
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(0, "Downloading");

	usleep(150 * 1000);
	rg_progress_add(&progress, 3 << 19);
}

static void hash_in_the_background(void)
{
	if (fork()) {
		wait(NULL);
	} else {
		setpgid(0, 0);
		hash_blocks();
	}
}

/* Runs @operation with stderr on a terminal, or on a pipe if @term is NULL. */
static const char *capture_stderr(void (*operation)(void), const char *term)
{
	static char output[1 << 20];
	size_t len = 0;
	int fds[2], status;
	ssize_t read_len;
	pid_t child;

	assert_false(term ? openpty(&fds[0], &fds[1], NULL, NULL, NULL) :
			    pipe(fds));
	child = fork();
	if (!child) {
		setenv("TERM", term ?: "xterm", 1);
		if ((term ? login_tty(fds[1]) : dup2(fds[1], 2)) < 0)
			_exit(1);
		operation();
		_exit(0);
	}
	close(fds[1]);
	while ((read_len = read(fds[0], output + len,
				sizeof(output) - 1 - len)) > 0)
		len += read_len;
	close(fds[0]);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
	output[len] = '\0';
	return output;
}

static void test_progress_known_total_prints_percentage(void **state)
{
	const char *first = LINE("Hashing é\\x1b[2J: 0% of 390.6 MiB");
	const char *last = LINE("Hashing é\\x1b[2J: 100% of 390.6 MiB") ERASED;
	const char *output = capture_stderr(hash_blocks, "xterm");

	assert_in_range(strlen(output), strlen(first) + strlen(last), BLOCKS);
	assert_memory_equal(output, first, strlen(first));
	assert_string_equal(output + strlen(output) - strlen(last), last);
}

static void test_progress_unknown_total_prints_bytes(void **state)
{
	assert_string_equal(capture_stderr(download_unknown_size, "xterm"),
			    LINE("Downloading") LINE("Downloading: 1.5 MiB")
				    ERASED);
}

static void test_progress_no_foreground_terminal_is_silent(void **state)
{
	assert_string_equal(capture_stderr(hash_blocks, NULL), "");
	assert_string_equal(capture_stderr(hash_blocks, "dumb"), "");
	assert_string_equal(capture_stderr(hash_in_the_background, "xterm"),
			    "");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_progress_known_total_prints_percentage),
		cmocka_unit_test(test_progress_unknown_total_prints_bytes),
		cmocka_unit_test(
			test_progress_no_foreground_terminal_is_silent),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
