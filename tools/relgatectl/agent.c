// SPDX-License-Identifier: Apache-2.0
/*
 * Starts and stops the agent, which outlives relgatectl and its login session.
 */
#include <fcntl.h>
#include <linux/major.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/gate/cgroup.h"

#include "relgatectl.h"

#define AGENT_CGROUP_PATH RG_CGROUP_MOUNT RG_CGROUP
#define AGENT_LOG_PATH RG_RUNTIME_DIRECTORY "/agent.log"
#define JOURNAL_SOCKET_PATH "/run/systemd/journal/stdout"
#define READY_FD 3
/* Longer than the agent's own start timeout, whose message is more specific. */
#define READY_TIMEOUT_MS (180 * 1000)

static int open_journal(void)
{
	/* Identifier, unit, priority, then four boolean options, all off. */
	static const char header[] = "relgated\n\n6\n0\n0\n0\n0\n";
	const struct sockaddr_un address = { AF_UNIX, JOURNAL_SOCKET_PATH };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	if (connect(fd, (const struct sockaddr *)&address, sizeof(address)) ||
	    shutdown(fd, SHUT_RD) || rg_write_all(fd, rg_span_from_str(header)))
		rg_closep(&fd);
	return fd;
}

/*
 * Never returns the caller's pipe, whose reader would never see EOF, or the
 * caller's terminal, which apps could then read and control.
 */
static int open_log_output(void)
{
	const int journal = open_journal();
	struct stat stderr_status = { 0 };

	if (journal >= 0)
		return journal;
	fstat(STDERR_FILENO, &stderr_status);
	if (S_ISREG(stderr_status.st_mode))
		return STDERR_FILENO;
	if (S_ISCHR(stderr_status.st_mode) &&
	    stderr_status.st_rdev == makedev(TTYAUX_MAJOR, 1))
		return open("/dev/console", O_WRONLY | O_NOCTTY);
	return open(AGENT_LOG_PATH, O_WRONLY | O_CREAT | O_APPEND, 0600);
}

static int detach_from_caller(const char *name, int ready_fd)
{
	rg_autofree char *cgroup = rg_asprintf(AGENT_CGROUP_PATH "/%s", name);
	rg_autofree char *procs_path = rg_asprintf("%s/cgroup.procs", cgroup);
	const int ret = rg_create_directory(cgroup, 0755) ?:
				rg_file_write_attribute(procs_path, "0");
	sigset_t empty_set;

	if (ret)
		return ret;
	if (setsid() < 0 || chdir("/") ||
	    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO) < 0 ||
	    dup2(open_log_output(), STDERR_FILENO) < 0 ||
	    dup2(STDERR_FILENO, STDOUT_FILENO) < 0 ||
	    dup2(ready_fd, READY_FD) < 0)
		return rg_set_system_error("cannot detach from the caller");
	closefrom(READY_FD + 1);
	for (int number = 1; number < NSIG; number++)
		signal(number, SIG_DFL);
	sigemptyset(&empty_set);
	return sigprocmask(SIG_SETMASK, &empty_set, NULL);
}

static int wait_for_ready(int fd)
{
	struct pollfd readable = { .fd = fd, .events = POLLIN };
	char status_line[2048] = "";

	if (poll(&readable, 1, READY_TIMEOUT_MS) != 1)
		return rg_set_error(
			-ETIMEDOUT,
			"no status on the ready descriptor within %d seconds",
			READY_TIMEOUT_MS / 1000);
	if (read(fd, status_line, sizeof(status_line) - 1) <= 0)
		return rg_set_error(
			-ECHILD,
			"the process closed its ready descriptor without reporting a status");
	status_line[strcspn(status_line, "\n")] = '\0';
	return strcmp(status_line, "ready") ?
		       rg_set_error(-ECHILD, "%s", status_line) :
		       0;
}

int daemon_start(const char *cgroup, int (*run)(int ready_fd))
{
	rg_autoclose int read_fd = -1;
	int pipe_fds[2];
	pid_t child;

	if (pipe(pipe_fds))
		return rg_set_system_error("cannot create a pipe");
	read_fd = pipe_fds[0];
	child = fork();
	if (!child) {
		const bool is_detached =
			!detach_from_caller(cgroup, pipe_fds[1]);

		if (is_detached)
			run(READY_FD);
		dprintf(is_detached ? READY_FD : pipe_fds[1], "%s\n",
			rg_get_error());
		_exit(RG_EXIT_FAILURE);
	}
	close(pipe_fds[1]);
	return child < 0 ? rg_set_system_error("cannot fork") :
			   wait_for_ready(read_fd);
}

static int exec_agent(int ready_fd)
{
	rg_autofree char *path = rg_resolve_path_from_executable("relgated");
	rg_autofree char *number = rg_asprintf("%d", ready_fd);
	char *const arguments[] = { path, "--ready-fd", number, NULL };
	char *const variables[] = { NULL };

	execve(path, arguments, variables);
	return rg_set_system_error("cannot run %s", path);
}

int agent_start(void)
{
	const int ret = daemon_start("monitor", exec_agent);

	return ret ? rg_prefix_error(ret, "the agent did not start") : 0;
}

int agent_stop(void)
{
	const int ret = rg_cgroup_destroy(AGENT_CGROUP_PATH);

	unlink(RG_CONTROL_PATH);
	return ret;
}
