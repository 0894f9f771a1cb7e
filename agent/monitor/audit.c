// SPDX-License-Identifier: Apache-2.0
/* Runs relgate-audit periodically, for the metrics of a node with no shell. */
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "monitor.h"

#define AUDIT_PERIOD_SECONDS 600

static int audit_pidfd = -1; /* -1 unless relgate-audit is running */

static void on_audit_exited(evutil_socket_t fd, short events, void *user_data)
{
	siginfo_t info;

	waitid(P_PIDFD, audit_pidfd, &info, WEXITED);
	rg_closep(&audit_pidfd);
}

static _Noreturn void exec_audit(int output_fd)
{
	char *path = rg_resolve_path_from_executable("relgate-audit");
	char *const arguments[] = { path, "--json", NULL };
	/* In a node image, bpftool is in the agent's directory. */
	char *const variables[] = { rg_asprintf("PATH=%s:/usr/sbin:/usr/bin",
						rg_resolve_path_from_executable(
							".")),
				    NULL };

	prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);
	dup2(output_fd, STDOUT_FILENO);
	closefrom(STDERR_FILENO + 1);
	execve(path, arguments, variables);
	rg_die("cannot run %s: %m", path);
}

/* The JSON output goes to front, so that no root process parses it. */
static void run_audit(evutil_socket_t fd, short events, void *user_data)
{
	rg_autoclose int cgroup_fd =
		cgroup_open(process_names[PROCESS_MONITOR]);
	int pair[2];
	pid_t pid;

	if (audit_pidfd >= 0 ||
	    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
		return;
	pid = cgroup_fork(cgroup_fd, 0, &audit_pidfd);
	if (!pid)
		exec_audit(pair[1]);
	close(pair[1]);
	fcntl(pair[0], F_SETFL, O_NONBLOCK);
	rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_AUDIT, RG_SPAN("", 0),
		    pair, 1);
	if (pid > 0)
		event_base_once(current_process.base, audit_pidfd, EV_READ,
				on_audit_exited, NULL, NULL);
}

void audit_start(void)
{
	const struct timeval period = { .tv_sec = AUDIT_PERIOD_SECONDS };
	static struct event *timer;

	if (!timer)
		timer = event_new(current_process.base, -1, EV_PERSIST,
				  run_audit, NULL);
	event_add(timer, &period);
	run_audit(-1, EV_TIMEOUT, NULL);
}
