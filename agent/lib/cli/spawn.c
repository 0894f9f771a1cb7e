// SPDX-License-Identifier: Apache-2.0
/* Running another program, without a shell. */
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/cli/spawn.h"

#define OUTPUT_MAX ((size_t)64 * 1024 * 1024)

pid_t rg_spawn(const char *const *argv, int stdin_fd, int stdout_fd)
{
	posix_spawn_file_actions_t actions;
	pid_t child;
	int error;

	posix_spawn_file_actions_init(&actions);
	if (stdin_fd >= 0)
		posix_spawn_file_actions_adddup2(&actions, stdin_fd,
						 STDIN_FILENO);
	if (stdout_fd >= 0)
		posix_spawn_file_actions_adddup2(&actions, stdout_fd,
						 STDOUT_FILENO);
	error = posix_spawnp(&child, argv[0], &actions, NULL,
			     (char *const *)argv, environ);
	posix_spawn_file_actions_destroy(&actions);
	if (error)
		return rg_set_error(-error, "cannot run %s: %s%s", argv[0],
				    strerror(error),
				    error == ENOENT ? "; install it" : "");
	return child;
}

int rg_spawn_wait(pid_t child, const char *name)
{
	int status;

	if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
		return rg_set_system_error("cannot wait for %s", name);
	if (WIFSIGNALED(status))
		return rg_set_error(-EINTR, "%s was killed by signal %d", name,
				    WTERMSIG(status));
	if (WEXITSTATUS(status))
		return rg_set_error(-ECHILD, "%s failed with status %d", name,
				    WEXITSTATUS(status));
	return 0;
}

int rg_spawn_run(const char *const *argv, struct rg_buf *output)
{
	rg_autoclose int stdout_fd = -1;
	rg_autofree char *path = NULL;
	pid_t child;
	int ret;

	if (output && (stdout_fd = memfd_create("output", MFD_CLOEXEC)) < 0)
		return rg_set_system_error("cannot run %s", argv[0]);
	child = rg_spawn(argv, -1, stdout_fd);
	ret = child < 0 ? child : rg_spawn_wait(child, argv[0]);
	if (ret || !output)
		return ret;
	path = rg_asprintf("/proc/self/fd/%d", stdout_fd);
	return rg_file_read(path, OUTPUT_MAX, output);
}
