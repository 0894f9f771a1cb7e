// SPDX-License-Identifier: Apache-2.0
/*
 * The supervisor is the monitor's parent. Each restarts the agent if the other
 * exits, so only the simultaneous death of both needs an operator.
 *
 * They share a socket pair. The monitor detects the supervisor's exit as EOF on
 * it. The supervisor reaps the monitor, and only then reads the notifications
 * that the monitor wrote, so none can be missed. A restart executes relgated
 * again, which forks a new pair of processes; only RESTART_VARIABLE carries
 * state across it.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backoff.h"
#include "monitor.h"

/* The value is "RESTART_COUNT DELAY_MS NEXT_DELAY_MS". */
#define RESTART_VARIABLE "RELGATED_RESTARTED"
/* The supervisor's end of the socket pair. */
#define MONITOR_FD (STDERR_FILENO + 1)

/* One byte each, from the monitor to the supervisor. */
enum notification {
	NOTIFICATION_READY,
	NOTIFICATION_PLANNED_EXIT,
	NOTIFICATION_COUNT,
};

static int supervisor_fd = -1;
static uint64_t restart_count;
static struct backoff backoff;

bool supervisor_is_restart(void)
{
	return getenv(RESTART_VARIABLE);
}

uint64_t supervisor_get_restart_count(void)
{
	return restart_count;
}

static _Noreturn void restart_agent(bool is_planned)
{
	const unsigned int delay_ms =
		is_planned ? 0 : backoff_get_next_delay(&backoff);
	char *const arguments[] = { "relgated", NULL };
	char *const variables[] = { rg_asprintf(RESTART_VARIABLE "=%" PRIu64
								 " %u %u",
						restart_count + !is_planned,
						delay_ms, backoff.next_ms),
				    NULL };

	closefrom(STDERR_FILENO + 1);
	/* The running executable, even if its path has since been replaced. */
	execve("/proc/self/exe", arguments, variables);
	rg_die("cannot restart the agent: %m");
}

static void apply_restart_delay(void)
{
	char *state = getenv(RESTART_VARIABLE);

	backoff = BACKOFF_AGENT;
	if (state) {
		unsigned long delay_ms;

		restart_count = strtoull(state, &state, 10);
		delay_ms = strtoul(state, &state, 10);
		backoff.next_ms = strtoul(state, NULL, 10);
		usleep(MIN(delay_ms, BACKOFF_MAX_MS) * 1000);
	}
	backoff.start_time = rg_get_monotonic_seconds();
}

static _Noreturn void run_supervisor(pid_t monitor_pid, int fd)
{
	siginfo_t info;
	bool received[NOTIFICATION_COUNT] = { 0 };
	uint8_t notification;

	/* The kernel truncates a process name to 15 characters. */
	prctl(PR_SET_NAME, "relgated-parent", 0, 0, 0);
	dup2(fd, MONITOR_FD);
	closefrom(MONITOR_FD + 1);
	/* If this process is stopped, the monitor's exit sends it SIGCONT. */
	fcntl(MONITOR_FD, F_SETSIG, SIGCONT);
	fcntl(MONITOR_FD, F_SETOWN, getpid());
	fcntl(MONITOR_FD, F_SETFL, O_ASYNC);
	/* A stopped monitor cannot serve requests, so it is killed too. */
	waitid(P_PID, monitor_pid, &info, WEXITED | WSTOPPED | WNOWAIT);
	kill(monitor_pid, SIGKILL);
	waitpid(monitor_pid, NULL, 0);
	while (recv(MONITOR_FD, &notification, 1, MSG_DONTWAIT) > 0 &&
	       notification < NOTIFICATION_COUNT)
		received[notification] = true;
	/* A failed first start was reported on --ready-fd, and is final. */
	if (!received[NOTIFICATION_READY] && !supervisor_is_restart())
		_exit(EXIT_FAILURE);
	restart_agent(received[NOTIFICATION_PLANNED_EXIT]);
}

int supervisor_start(void)
{
	int pair[2];
	pid_t pid;

	apply_restart_delay();
	/* An inherited SIG_IGN would make every wait for a child fail. */
	signal(SIGCHLD, SIG_DFL);
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
		return rg_set_system_error(
			"cannot create the supervisor's socket pair");
	pid = fork();
	if (pid < 0)
		return rg_set_system_error("cannot start the monitor");
	if (pid) {
		close(pair[0]);
		run_supervisor(pid, pair[1]);
	}
	close(pair[1]);
	supervisor_fd = pair[0];
	return 0;
}

static void on_supervisor_exited(evutil_socket_t fd, short events,
				 void *user_data)
{
	if (!fork())
		restart_agent(false);
	rg_set_error(-ECHILD, "the supervisor exited");
	monitor_exit();
}

int supervisor_watch(void)
{
	if (event_base_once(current_process.base, supervisor_fd, EV_READ,
			    on_supervisor_exited, NULL, NULL))
		return rg_set_error(-ENOMEM, "cannot watch the supervisor");
	return 0;
}

static void send_notification(uint8_t notification)
{
	send(supervisor_fd, &notification, 1, MSG_NOSIGNAL);
}

void supervisor_notify_ready(void)
{
	send_notification(NOTIFICATION_READY);
}

void supervisor_notify_planned_exit(void)
{
	send_notification(NOTIFICATION_PLANNED_EXIT);
}
