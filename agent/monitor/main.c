// SPDX-License-Identifier: Apache-2.0
/* relgated: the monitor's start-up and exit. */
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/cli/cli.h"
#include "lib/gate/recorder.h"

#include "memory.h"
#include "monitor.h"
#include "sandbox.h"

#define CLAIM_TIMEOUT_SECONDS 3
#define CLAIM_RETRY_INTERVAL_US 10000

/* --ready-fd: receives one line, either "ready" or the error message. */
static int ready_fd = -1;

void monitor_exit(void)
{
	if (ready_fd >= 0)
		dprintf(ready_fd, "%s\n", rg_get_error());
	rg_die("%s", rg_get_error());
}

static void finish_first_start(void)
{
	if (current_process.state != RELGATE_STATE_SEALED && control_start())
		monitor_exit();
	if (!current_process.policy->ensemble.size)
		backends_start();
	supervisor_notify_ready();
}

static void on_children_ready(bool is_first_start)
{
	if (is_first_start)
		finish_first_start();
	else
		backends_announce_running();
	memory_send_capacity();
	restarts_send();
	rg_ipc_send(child_get_ipc(PROCESS_FRONT), RG_MSG_READY, RG_SPAN("", 0),
		    NULL, 0);
	if (current_process.policy->metrics)
		audit_start();
	if (ready_fd >= 0)
		dprintf(ready_fd, "ready\n");
	rg_closep(&ready_fd);
	malloc_trim(0);
}

/*
 * The previous monitor's descriptors close shortly before the gate sees its
 * exit, so -EBUSY is retried.
 */
static int claim_gate(void)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + CLAIM_TIMEOUT_SECONDS;
	int ret = rg_gate_claim(current_process.gate);

	while (ret == -EBUSY && rg_get_monotonic_seconds() < deadline) {
		usleep(CLAIM_RETRY_INTERVAL_US);
		ret = rg_gate_claim(current_process.gate);
	}
	return ret;
}

/*
 * Any change of the gate's state restarts the whole agent. This matters most
 * for the seal. Before it, root could have modified any of the agent's
 * processes or sandboxes, so none of them may serve a user afterwards.
 *
 * Each process reads the state when it starts. The new monitor therefore
 * kills what the old one left, recreates the cgroups, opens no control socket
 * and discards the apps' output. keys runs only under a monitor that started
 * sealed, so no request key predates the restart.
 */
static void on_gate_state(void *user_data, enum relgate_state state)
{
	if (state == current_process.state)
		return;
	supervisor_notify_planned_exit();
	rg_set_error(-ERESTART, "the gate is now %s; restarting",
		     rg_state_get_name(state));
	monitor_exit();
}

static void on_watch_readable(evutil_socket_t fd, short events, void *watch)
{
	if (rg_watch_drain(watch))
		monitor_exit();
}

/*
 * Subscribes before it reads the state, so that a change since process_init()
 * cannot be missed.
 */
static int watch_gate_state(void)
{
	static const struct rg_watch_ops ops = { .state = on_gate_state };
	struct rg_gate_status status;
	struct rg_watch *watch;
	const int ret =
		rg_watch_open(&watch, &ops, NULL) ?:
			rg_gate_get_status(current_process.gate, &status);

	if (ret)
		return ret;
	on_gate_state(NULL, status.state);
	if (event_add(event_new(current_process.base, rg_watch_get_fd(watch),
				EV_READ | EV_PERSIST, on_watch_readable, watch),
		      NULL))
		return rg_set_error(-ENOMEM, "cannot watch the gate");
	return 0;
}

static int start_monitor(void)
{
	int ret = rlimits_apply();

	ret = ret ?: supervisor_start();
	ret = ret ?: process_init(PROCESS_MONITOR);
	ret = ret ?: supervisor_watch();
	ret = ret ?: watch_gate_state();
	ret = ret ?: rg_recorder_load();
	/*
	 * The claim is exclusive, so it must precede cgroups_reset(), which
	 * would otherwise kill the children of a running monitor.
	 */
	ret = ret ?: claim_gate();
	ret = ret ?: cgroups_reset();
	ret = ret ?: memory_init();
	if (ret)
		return ret;
	restarts_init();
	return children_start(on_children_ready) ?: sandbox_init();
}

static int run_relgated(int argc, char **argv)
{
	static const struct option options[] = {
		{ "ready-fd", required_argument, NULL, 'r' },
		{ 0 },
	};
	uint64_t fd;
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option != 'r')
			return rg_cli_print_usage(NULL);
		if (rg_parse_uint(rg_span_from_str(optarg), INT_MAX, &fd) ||
		    fcntl((int)fd, F_SETFD, FD_CLOEXEC))
			return rg_cli_print_usage(
				"%s is not an open descriptor", optarg);
		ready_fd = (int)fd;
	}
	if (optind < argc)
		return rg_cli_print_usage("unexpected argument \"%s\"",
					  argv[optind]);
	if (ready_fd < 0 && !supervisor_is_restart())
		return rg_cli_print_usage(
			"start the agent with \"relgatectl up POLICY\"");

	prctl(PR_SET_NAME, "relgated", 0, 0, 0);
	if (!start_monitor()) {
		event_base_dispatch(current_process.base);
		rg_set_error(-EIO, "the event loop stopped");
	}
	monitor_exit();
}

int main(int argc, char **argv)
{
	static const struct rg_command command = {
		.name = "relgated",
		.run = run_relgated,
		.arguments = "--ready-fd N",
		.summary = "The node's agent. \"relgatectl up\" starts it.",
		.help = "  --ready-fd N  write \"ready\", or the reason for failing, to N\n",
	};

	return rg_cli_run(&command, argc, argv);
}
