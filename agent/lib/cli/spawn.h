/* SPDX-License-Identifier: Apache-2.0 */
/* Running another program, without a shell. */
#ifndef RELGATE_CLI_SPAWN_H
#define RELGATE_CLI_SPAWN_H

#include <sys/types.h>

#include "lib/base/base.h"

#define RG_ARGV(...) ((const char *const[]){ __VA_ARGS__, NULL })

/**
 * rg_spawn() - start a program, which inherits standard error
 * @argv: NULL-terminated; argv[0] is searched for in PATH
 * @stdin_fd: the child's standard input, or -1 to inherit it
 * @stdout_fd: the child's standard output, or -1 to inherit it
 *
 * Return: the child's pid, or the negative errno of posix_spawnp().
 */
pid_t rg_spawn(const char *const *argv, int stdin_fd, int stdout_fd);

/**
 * rg_spawn_wait() - wait for a child to exit
 * @child: from rg_spawn()
 * @name: the program's name, for the error message
 *
 * Return: 0 if it exited with status 0; -ECHILD for another status; -EINTR if a
 * signal killed it; or the negative errno of waitpid().
 */
int rg_spawn_wait(pid_t child, const char *name);

/**
 * rg_spawn_run() - start a program and wait for it
 * @argv: as for rg_spawn()
 * @output: the program's standard output is appended, up to 64 MiB; with NULL,
 *   the program inherits the caller's
 *
 * Return: 0, or an error of rg_spawn(), rg_spawn_wait() or rg_file_read().
 */
int rg_spawn_run(const char *const *argv, struct rg_buf *output);

#endif
