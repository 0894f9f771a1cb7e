// SPDX-License-Identifier: Apache-2.0
/*
 * Starts and restarts the agent's unprivileged processes. Each inherits only
 * standard I/O and one IPC socket for each of its peers.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "backoff.h"
#include "monitor.h"

#define CHILD_COUNT PROCESS_MONITOR
#define START_TIMEOUT_SECONDS 120
/* Lets front send its last records before it is killed. */
#define EXIT_GRACE_MS 100U

struct child {
	enum process_kind kind;
	struct rg_ipc *ipc;
	pid_t pid; /* 0 once it is reaped */
	bool is_running; /* false from a failure until the restart */
	bool is_ready;
	/* Only for a process that restarts alone. */
	struct backoff backoff;
	struct event *restart_timer;
};

static const enum process_kind ipc_pairs[][2] = {
	{ PROCESS_MONITOR, PROCESS_FRONT },
	{ PROCESS_MONITOR, PROCESS_CALLOUT },
	{ PROCESS_MONITOR, PROCESS_DISPATCH },
	{ PROCESS_MONITOR, PROCESS_KEYS },
	{ PROCESS_MONITOR, PROCESS_SCOUT },
	{ PROCESS_FRONT, PROCESS_KEYS },
	{ PROCESS_FRONT, PROCESS_CALLOUT },
	{ PROCESS_FRONT, PROCESS_DISPATCH },
	{ PROCESS_KEYS, PROCESS_SCOUT },
	{ PROCESS_SCOUT, PROCESS_DISPATCH },
};

static struct child children[CHILD_COUNT];
/* ipc_fds[a][b] is a's socket to b, or -1 if the monitor does not hold it. */
static int ipc_fds[PROCESS_KIND_COUNT][PROCESS_KIND_COUNT];
static bool is_starting; /* until all started children are ready */
static bool was_ready; /* all children have been ready at least once */
static void (*on_all_ready)(bool is_first_start);
static struct backoff all_backoff;
static struct event *restart_all_timer, *start_timer;
static struct rg_buf ca_pem;

struct rg_ipc *child_get_ipc(enum process_kind kind)
{
	return children[kind].ipc;
}

struct rg_span children_get_ca(void)
{
	return rg_buf_to_span(&ca_pem);
}

static bool is_enabled(enum process_kind kind)
{
	switch (kind) {
	case PROCESS_CALLOUT:
		return current_process.policy->role == RG_ROLE_PROXY;
	case PROCESS_DISPATCH:
		return current_process.policy->role == RG_ROLE_PROXY ||
		       current_process.policy->ensemble.size;
	case PROCESS_KEYS:
	case PROCESS_SCOUT:
		/* A request key is unverifiable without a transparency log. */
		return current_process.state == RELGATE_STATE_SEALED &&
		       current_process.policy->log;
	default:
		return true;
	}
}

/*
 * scout holds no request state. Outside an ensemble, dispatch holds only that
 * of the requests whose app has workers.
 */
static bool restarts_alone(enum process_kind kind)
{
	return kind == PROCESS_SCOUT ||
	       (kind == PROCESS_DISPATCH &&
		!current_process.policy->ensemble.size);
}

/*
 * An ensemble's backends hold state for each other, and must restart together.
 */
static bool should_keep_backends(void)
{
	for (size_t i = 0; i < current_process.policy->app_count; i++)
		if (current_process.policy->apps[i].backend)
			return !current_process.policy->ensemble.size;
	return false;
}

static void finish_start_if_all_ready(void)
{
	const bool is_first_start = !was_ready;

	for (int kind = 0; kind < CHILD_COUNT; kind++)
		if (is_enabled(kind) && !children[kind].is_ready)
			return;
	is_starting = false;
	was_ready = true;
	evtimer_del(start_timer);
	on_all_ready(is_first_start);
}

static int handle_ready(struct child *child, struct rg_cbor_reader *fields)
{
	const struct rg_span certificate = rg_cbor_get_bytes(fields);

	if (rg_cbor_get_end(fields) || child->is_ready)
		return rg_set_error(-EPROTO,
				    "malformed or duplicate RG_MSG_READY");
	if (child->kind == PROCESS_CALLOUT)
		rg_buf_append(&ca_pem, certificate);
	child->is_ready = true;
	if (is_starting)
		finish_start_if_all_ready();
	else if (child->kind == PROCESS_DISPATCH &&
		 child_get_ipc(PROCESS_SCOUT))
		rg_ipc_send(child_get_ipc(PROCESS_SCOUT), RG_MSG_RESEND_WORKERS,
			    RG_SPAN("", 0), NULL, 0);
	return 0;
}

/*
 * Children exit when a peer dies, so @disconnected may not be the cause.
 * Returns the child that a signal killed, or else @disconnected, and sets
 * rg_get_error(). A child that restarts alone neither causes nor follows
 * another's exit.
 */
static struct child *find_failed_child(struct child *disconnected)
{
	int status;

	for (int kind = 0; kind < CHILD_COUNT; kind++) {
		struct child *child = &children[kind];

		if (!child->is_running || !child->pid ||
		    (child != disconnected &&
		     (restarts_alone(kind) ||
		      restarts_alone(disconnected->kind))) ||
		    waitpid(child->pid, &status, WNOHANG) <= 0)
			continue;
		child->pid = 0;
		if (WIFSIGNALED(status)) {
			rg_set_error(-ECHILD, "%s was killed by signal %d",
				     process_names[kind], WTERMSIG(status));
			return child;
		}
	}
	rg_set_error(-ECHILD, "%s exited", process_names[disconnected->kind]);
	return disconnected;
}

static int handle_message(struct child *child, struct rg_ipc_message *message)
{
	struct rg_span reason;

	switch (message->type) {
	case RG_MSG_READY:
		return handle_ready(child, &message->fields);
	case RG_MSG_FAILED:
		reason = rg_cbor_get_text(&message->fields);
		return rg_set_error(-ECHILD, "%.*s", RG_SPAN_ARG(reason));
	case RG_MSG_MEMORY_CHARGE:
		return request_handle_charge(child->kind, &message->fields);
	default:
		if (child->kind == PROCESS_FRONT && was_ready)
			return request_handle_message(message);
		if (child->kind == PROCESS_DISPATCH &&
		    current_process.policy->ensemble.size)
			return ensemble_handle_message(message);
		return rg_set_error(-EPROTO, "unexpected IPC message type %d",
				    message->type);
	}
}

static void recover_from_failure(struct child *child);

static void on_message(void *user_data, struct rg_ipc_message *message)
{
	struct child *child = user_data;

	if (!message)
		child = find_failed_child(child);
	else if (handle_message(child, message))
		rg_prefix_error(-ECHILD, "%s", process_names[child->kind]);
	else
		return;
	recover_from_failure(child);
}

/* A stopped child cannot serve requests, so it is treated as failed. */
static void on_child_signal(evutil_socket_t signal_number, short events,
			    void *user_data)
{
	for (int kind = 0; kind < CHILD_COUNT; kind++) {
		struct child *child = &children[kind];
		siginfo_t info = { 0 };

		if (child->is_running && child->pid &&
		    !waitid(P_PID, child->pid, &info, WSTOPPED | WNOHANG) &&
		    info.si_pid) {
			rg_set_error(-ECHILD, "%s was stopped by a signal",
				     process_names[kind]);
			recover_from_failure(child);
		}
	}
}

static _Noreturn void exec_child(enum process_kind kind, const int *peer_fds)
{
	const int first_free_fd = PROCESS_IPC_FD(PROCESS_KIND_COUNT);
	rg_autofree char *relative_path =
		rg_asprintf("../libexec/relgate/%s", process_names[kind]);
	char *path = rg_resolve_path_from_executable(relative_path);
	char *const arguments[] = { path, NULL };
	char *const variables[] = { NULL };
	const int null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
	int moved_fds[PROCESS_KIND_COUNT];

	/*
	 * Copy above the target range first, so that no dup2() closes a source.
	 */
	for (int peer = 0; peer < PROCESS_KIND_COUNT; peer++)
		moved_fds[peer] =
			fcntl(peer_fds[peer] < 0 ? null_fd : peer_fds[peer],
			      F_DUPFD, first_free_fd);
	for (int peer = 0; peer < PROCESS_KIND_COUNT; peer++)
		if (dup2(moved_fds[peer], PROCESS_IPC_FD(peer)) < 0)
			rg_die("cannot pass an IPC socket to %s: %m",
			       process_names[kind]);
	closefrom(first_free_fd);
	execve(path, arguments, variables);
	rg_die("cannot run %s: %m", path);
}

static void create_ipc_pair(enum process_kind a, enum process_kind b)
{
	int pair[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair)) {
		rg_set_system_error(
			"cannot create an IPC socket pair for %s and %s",
			process_names[a], process_names[b]);
		monitor_exit();
	}
	rg_closep(&ipc_fds[a][b]);
	rg_closep(&ipc_fds[b][a]);
	ipc_fds[a][b] = pair[0];
	ipc_fds[b][a] = pair[1];
	if (a != PROCESS_MONITOR)
		return;
	/* Messages sent before the child starts are queued on the socket. */
	rg_ipc_free(children[b].ipc);
	children[b].ipc = rg_ipc_new(current_process.base, pair[0], on_message,
				     &children[b]);
	children[b].is_running = false;
	children[b].is_ready = false;
	ipc_fds[a][b] = -1;
}

static void create_all_ipc_pairs(void)
{
	is_starting = true;
	for (size_t i = 0; i < ARRAY_SIZE(ipc_pairs); i++)
		if (is_enabled(ipc_pairs[i][0]) && is_enabled(ipc_pairs[i][1]))
			create_ipc_pair(ipc_pairs[i][0], ipc_pairs[i][1]);
}

static void kill_and_reap(struct child *child)
{
	if (!child->pid)
		return;
	kill(child->pid, SIGKILL);
	waitpid(child->pid, NULL, 0);
	child->pid = 0;
}

static int start_child(struct child *child)
{
	const enum process_kind kind = child->kind;
	rg_autoclose int cgroup_fd = cgroup_open(process_names[kind]);
	rg_autoclose int pidfd = -1;
	const pid_t pid = cgroup_fd < 0 ? cgroup_fd :
					  cgroup_fork(cgroup_fd, 0, &pidfd);

	if (pid < 0)
		return pid;
	if (!pid)
		exec_child(kind, ipc_fds[kind]);
	child->pid = pid;
	child->is_running = true;
	child->backoff.start_time = rg_get_monotonic_seconds();
	/*
	 * The monitor keeps the sockets of a child that restarts alone, so its
	 * peers see no EOF and its replacement inherits the same sockets.
	 */
	for (int peer = 0; peer < PROCESS_KIND_COUNT; peer++)
		if (peer == PROCESS_MONITOR || !restarts_alone(kind))
			rg_closep(&ipc_fds[kind][peer]);
	if (kind == PROCESS_CALLOUT)
		return rg_gate_register(current_process.gate,
					RELGATE_PARTY_CALLOUT, pidfd);
	if (kind == PROCESS_DISPATCH)
		return rg_gate_register(current_process.gate,
					RELGATE_PARTY_DISPATCH, pidfd);
	return 0;
}

static int start_all_children(void)
{
	int ret = 0;

	all_backoff.start_time = rg_get_monotonic_seconds();
	rg_timer_set(start_timer, START_TIMEOUT_SECONDS * 1000);
	for (int kind = 0; kind < CHILD_COUNT; kind++)
		kill_and_reap(&children[kind]);
	for (int kind = 0; !ret && kind < CHILD_COUNT; kind++)
		if (is_enabled(kind))
			ret = start_child(&children[kind]);
	return ret;
}

/* @child is NULL for a restart of all. */
static void on_restart_timer(evutil_socket_t fd, short events, void *child)
{
	if (child ? start_child(child) : start_all_children())
		monitor_exit();
}

/*
 * Restarts scout or dispatch alone. The kernel revokes the grants of a dispatch
 * that has exited, so nothing is sent without a record.
 */
static void restart_child(struct child *child)
{
	const unsigned int delay_ms = backoff_get_next_delay(&child->backoff);

	rg_warn("%s; restarting it in %u ms", rg_get_error(), delay_ms);
	kill_and_reap(child);
	create_ipc_pair(PROCESS_MONITOR, child->kind);
	requests_kill_users_of(child->kind);
	restarts_count_process(child->kind);
	rg_timer_set(child->restart_timer, delay_ms);
}

/*
 * Replacing the IPC sockets makes each child see EOF from the monitor and exit.
 * start_all_children() kills any that remain after the delay.
 */
static void restart_all_but_backends(const struct child *failed)
{
	const unsigned int delay_ms =
		EXIT_GRACE_MS + backoff_get_next_delay(&all_backoff);

	rg_warn("%s; restarting all but the backends in %u ms", rg_get_error(),
		delay_ms);
	for (int kind = 0; kind < CHILD_COUNT; kind++)
		evtimer_del(children[kind].restart_timer);
	create_all_ipc_pairs();
	requests_kill_users_of(PROCESS_FRONT);
	restarts_count_process(failed->kind);
	rg_timer_set(restart_all_timer, delay_ms);
}

/*
 * Restarts the smallest set of processes that is safe. The caller has set
 * rg_get_error() to the cause.
 */
static void recover_from_failure(struct child *child)
{
	if (!is_starting && restarts_alone(child->kind))
		restart_child(child);
	else if (was_ready && should_keep_backends())
		restart_all_but_backends(child);
	else
		monitor_exit();
}

static void on_start_timeout(evutil_socket_t fd, short events, void *user_data)
{
	rg_set_error(-ETIMEDOUT, "the agent was not ready after %d seconds",
		     START_TIMEOUT_SECONDS);
	monitor_exit();
}

int children_start(void (*on_ready)(bool is_first_start))
{
	on_all_ready = on_ready;
	if (evsignal_add(evsignal_new(current_process.base, SIGCHLD,
				      on_child_signal, NULL),
			 NULL))
		return rg_set_error(-ENOMEM, "cannot add the SIGCHLD event");
	all_backoff = BACKOFF_AGENT;
	restart_all_timer = process_new_event(on_restart_timer, NULL);
	start_timer = process_new_event(on_start_timeout, NULL);
	for (int kind = 0; kind < CHILD_COUNT; kind++) {
		struct child *child = &children[kind];

		child->kind = kind;
		child->backoff = BACKOFF_AGENT;
		child->restart_timer =
			process_new_event(on_restart_timer, child);
	}
	memset(ipc_fds, -1, sizeof(ipc_fds));
	create_all_ipc_pairs();
	return start_all_children();
}
