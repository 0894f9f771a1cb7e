// SPDX-License-Identifier: Apache-2.0
/* Serialises changes to the node, and loads and unloads the module. */
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "relgatectl.h"

#define LOCK_PATH RG_RUNTIME_DIRECTORY "/lock"
#define MODULE_NAME "relgate"
#define UNLOAD_TIMEOUT_SECONDS 20
#define UNLOAD_RETRY_INTERVAL_US 20000
#define MAX_OPEN_DIRECTORIES 4

/* "down" unlinks the lock file, so retry if the locked inode has no link. */
static int acquire_lock(int *lock_fd)
{
	struct stat status = { 0 };

	while (!status.st_nlink) {
		const int ret = rg_create_directory(RG_RUNTIME_DIRECTORY, 0755);

		if (ret)
			return ret;
		rg_closep(lock_fd);
		*lock_fd =
			open(LOCK_PATH, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
		if (*lock_fd < 0 && errno == ENOENT)
			continue;
		if (*lock_fd < 0 || flock(*lock_fd, LOCK_EX) ||
		    fstat(*lock_fd, &status))
			return rg_set_system_error("cannot lock " LOCK_PATH);
	}
	return 0;
}

/* A change must complete or roll back even if the login session ends. */
static void block_signals(void)
{
	sigset_t blocked;

	sigemptyset(&blocked);
	sigaddset(&blocked, SIGHUP);
	sigaddset(&blocked, SIGINT);
	sigaddset(&blocked, SIGPIPE);
	sigaddset(&blocked, SIGTERM);
	sigprocmask(SIG_BLOCK, &blocked, NULL);
}

static int open_gate(struct node *node)
{
	return rg_gate_open(&node->gate) ?:
		       rg_gate_get_status(node->gate, &node->status);
}

int node_acquire(struct node *node)
{
	int ret;

	*node = (struct node){ .lock_fd = -1 };
	if (geteuid())
		return rg_set_error(-EPERM, "only root can change the gate");
	umask(022);
	ret = acquire_lock(&node->lock_fd);
	if (ret)
		return ret;
	block_signals();
	ret = open_gate(node);
	if (node->status.state == RELGATE_STATE_SEALED)
		return rg_set_error(
			-EPERM, "the node is sealed: only a reboot changes it");
	return ret == -ENOENT ? 0 : ret;
}

void node_release(struct node *node)
{
	rg_gate_close(node->gate);
	rg_closep(&node->lock_fd);
}

int node_load_module(struct node *node)
{
	struct utsname kernel;

	if (node->gate)
		return 0;
	if (!rg_spawn_run(RG_ARGV("/sbin/modprobe", MODULE_NAME), NULL))
		return open_gate(node);
	uname(&kernel);
	return rg_set_error(
		-ENOENT,
		"cannot load the relgate module (%s): install linux-headers-%s, then relgate-dkms or \"make install\"",
		rg_get_error(), kernel.release);
}

/* A BPF link drops its module reference an RCU grace period after unpinning. */
int node_unload_module(struct node *node)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + UNLOAD_TIMEOUT_SECONDS;

	while (node->gate && rg_get_monotonic_seconds() <= deadline) {
		if (!syscall(SYS_delete_module, MODULE_NAME, O_NONBLOCK) ||
		    errno == ENOENT)
			return 0;
		if (errno != EWOULDBLOCK)
			return rg_set_system_error("cannot unload the module");
		usleep(UNLOAD_RETRY_INTERVAL_US);
	}
	if (node->gate)
		return rg_set_error(
			-EBUSY,
			"the gate is off, but the module is in use: see \"bpftool link\" for what holds it");
	return 0;
}

static int remove_entry(const char *path, const struct stat *status, int type,
			struct FTW *position)
{
	return remove(path);
}

int node_remove_files(void)
{
	if (nftw(RG_RUNTIME_DIRECTORY, remove_entry, MAX_OPEN_DIRECTORIES,
		 FTW_DEPTH | FTW_PHYS | FTW_MOUNT) &&
	    errno != ENOTEMPTY)
		return rg_set_system_error(
			"cannot remove " RG_RUNTIME_DIRECTORY);
	return 0;
}
