// SPDX-License-Identifier: Apache-2.0
/*
 * Process 1 of a sandbox. It confines itself, starts the command and then
 * serves the emulated system calls and the transparent proxy. When it exits,
 * the kernel kills every other process in the sandbox.
 */
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sandbox.h"

/* Written by the vfork() child, which shares this memory until exec. */
static volatile int exec_error;

static int install_stdio(const struct sandbox_config *config)
{
	struct statfs filesystem;

	for (int fd = 0; fd < 3; fd++) {
		if (dup2(config->stdio[fd], fd) < 0)
			return rg_set_system_error("cannot pass descriptor %d",
						   fd);
		/* Opening /dev/stdout checks the ownership of the pipe. */
		if (!config->app && !fstatfs(fd, &filesystem) &&
		    filesystem.f_type == PIPEFS_MAGIC &&
		    fchown(fd, config->uid, -1))
			return rg_set_system_error(
				"cannot change the owner of the pipe on descriptor %d",
				fd);
	}
	closefrom(3);
	return 0;
}

/*
 * The node's /dev/null is one inode, on which sandboxes could lock and watch.
 */
static int reopen_null_stdio(void)
{
	rg_autoclose int null_fd = open("/dev/null", O_RDWR | O_CLOEXEC);
	struct stat sandbox_null, inherited;

	if (null_fd < 0 || fstat(null_fd, &sandbox_null))
		return rg_set_system_error(
			"cannot open the sandbox's /dev/null");
	for (int fd = 0; fd < 3; fd++)
		if (!fstat(fd, &inherited) && S_ISCHR(inherited.st_mode) &&
		    inherited.st_rdev == sandbox_null.st_rdev &&
		    dup2(null_fd, fd) < 0)
			return rg_set_system_error(
				"cannot replace descriptor %d", fd);
	return 0;
}

/*
 * Changes to @uid and keeps only CAP_SYS_PTRACE, for sandbox_emulate_calls().
 * PR_SET_KEEPCAPS preserves the permitted set across the change of uid, and
 * capset() then reduces it. The pid namespace limits which processes the
 * capability applies to. It is neither inheritable nor ambient, so the command
 * loses it at exec.
 */
static int drop_privileges(uid_t uid)
{
	struct __user_cap_header_struct header = {
		.version = _LINUX_CAPABILITY_VERSION_3,
	};
	const struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {
		{ .effective = CAP_TO_MASK(CAP_SYS_PTRACE),
		  .permitted = CAP_TO_MASK(CAP_SYS_PTRACE) },
	};
	int ret;

	prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0);
	ret = process_drop_privileges(uid);
	if (!ret && syscall(SYS_capset, &header, sets))
		return rg_set_system_error(
			"cannot drop the sandbox's capabilities");
	return ret;
}

/*
 * Confines the first process, and through inheritance the command. Returns the
 * seccomp listener, or a negative errno. The order matters:
 *
 * 1. Close the monitor's descriptors, which fork() copied. They include the
 *    gate and other sandboxes' sockets.
 * 2. Build the mount tree and set the host name, which both need root. The
 *    sandbox's own /dev/null exists only after the mounts.
 * 3. Enter the working directory, through the new mounts.
 * 4. Change to the sandbox's uid. This also sets no_new_privs, which an
 *    unprivileged process needs in order to load a seccomp filter.
 * 5. Load the filter.
 * 6. Set the parent-death signal, which a change of uid would clear. It
 *    destroys the sandbox if the monitor exits.
 *
 * The command starts only if every step has succeeded.
 */
static int confine_process(const struct sandbox_config *config)
{
	int ret = install_stdio(config) ?: sandbox_mount_filesystems(config);

	ret = ret ?: reopen_null_stdio();
	if (ret)
		return ret;
	/* A new session has no controlling terminal to inject input into. */
	if (setsid() < 0 || sethostname("localhost", sizeof("localhost") - 1))
		return rg_set_system_error(
			"cannot set the sandbox's session or host name");
	if (chdir(config->directory))
		return rg_set_system_error("cannot enter %s",
					   config->directory);
	ret = drop_privileges(config->uid) ?: sandbox_filter_load();
	prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);
	return ret;
}

static _Noreturn void exit_with_exec_error(const char *name, int error)
{
	/*
	 * execvp() reports EACCES if any PATH directory is unsearchable, even
	 * if the command does not exist.
	 */
	if (error == EACCES && !strchr(name, '/'))
		error = ENOENT;
	rg_warn("cannot run %s as the sandbox's user: %s", name,
		strerror(error));
	_exit(error == ENOENT ? SANDBOX_EXIT_NOT_FOUND :
				SANDBOX_EXIT_CANNOT_RUN);
}

/* fork() would copy the monitor's mappings, only for exec to discard them. */
static pid_t start_command(const struct sandbox_config *config)
{
	sigset_t empty_set;
	pid_t pid;

	sigemptyset(&empty_set);
	/* relgatectl reset all signals; the monitor changed only these. */
	signal(SIGCHLD, SIG_DFL);
	signal(SIGPIPE, SIG_DFL);
	sandbox_set_environment(config);
	/* NOLINTBEGIN(*vfork,*.Vfork): posix_spawnp() runs no bare script. */
	pid = vfork();
	if (!pid) {
		sigprocmask(SIG_SETMASK, &empty_set, NULL);
		execvp(config->command[0], config->command);
		exec_error = errno;
		_exit(SANDBOX_EXIT_CANNOT_RUN);
	}
	/* NOLINTEND(*vfork,*.Vfork) */
	if (exec_error)
		exit_with_exec_error(config->command[0], exec_error);
	return pid;
}

static void on_signal_pending(evutil_socket_t fd, short events, void *loop)
{
	event_base_loopbreak(loop);
}

/* Returns a loop that runs until one of the blocked @signals is pending. */
static struct event_base *create_event_loop(const sigset_t *signals)
{
	const int fd = signalfd(-1, signals, SFD_CLOEXEC);
	struct event_base *loop = fd < 0 ? NULL : event_base_new();
	struct event *pending = NULL;

	if (loop)
		pending = event_new(loop, fd, EV_READ | EV_PERSIST,
				    on_signal_pending, loop);
	if (!pending || event_add(pending, NULL)) {
		rg_set_system_error("cannot create an event loop");
		return NULL;
	}
	return loop;
}

/*
 * Reaps orphans and forwards signals to all processes in the sandbox until
 * @command exits. Returns its exit status, or 128 plus the signal number.
 */
static int wait_for_command(pid_t command, struct event_base *loop,
			    const sigset_t *signals)
{
	int status;
	pid_t pid;

	for (;;) {
		int signal_number;

		event_base_dispatch(loop);
		signal_number = sigwaitinfo(signals, NULL);
		if (signal_number > 0 && signal_number != SIGCHLD)
			kill(-1, signal_number);
		while ((pid = waitpid(-1, &status, WNOHANG)) > 0)
			if (pid == command)
				return WIFEXITED(status) ?
					       WEXITSTATUS(status) :
					       128 + WTERMSIG(status);
	}
}

/* Returns the command's exit status, or a negative errno. */
static int run_command(const struct sandbox_config *config,
		       const sigset_t *signals)
{
	const int listener = confine_process(config);
	struct event_base *loop;
	pid_t command;
	int status;

	if (listener < 0)
		return listener;
	loop = create_event_loop(signals);
	if (!loop || sandbox_emulate_calls(loop, listener, config->limits))
		return -ENOMEM;
	transparent_proxy_start(loop);
	command = start_command(config);
	if (command < 0)
		return rg_set_system_error("cannot start %s",
					   config->command[0]);
	status = wait_for_command(command, loop, signals);
	transparent_proxy_flush();
	/*
	 * The monitor logs a backend's status, which could encode users' data.
	 */
	if (config->limits->backend &&
	    current_process.state == RELGATE_STATE_SEALED)
		return EXIT_FAILURE;
	return status;
}

void sandbox_run_first_process(const struct sandbox_config *config)
{
	sigset_t signals;
	int status;

	prctl(PR_SET_NAME, "sandbox", 0, 0, 0);
	sigfillset(&signals);
	sigprocmask(SIG_SETMASK, &signals, NULL);
	status = run_command(config, &signals);
	if (status >= 0)
		_exit(status);
	rg_warn("sandbox: %s", rg_get_error());
	_exit(SANDBOX_EXIT_SETUP_FAILED);
}
