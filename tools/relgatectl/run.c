// SPDX-License-Identifier: Apache-2.0
/* relgatectl run: one command as one request on this node. */
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "lib/cli/cli.h"
#include "lib/fs/file.h"
#include "lib/gate/gate.h"
#include "lib/net/stream.h"
#include "lib/node/ipc.h"
#include "lib/report/report.h"

#include "relgatectl.h"

/* As in env(1), 125 is a failure of the wrapper and not of the command. */
#define EXIT_RELGATE_FAILED 125
/* Covers a restart of the agent, during which connect() fails. */
#define CONNECT_TIMEOUT_SECONDS 15
#define CONNECT_RETRY_INTERVAL_US 20000

const char run_help[] =
	"  --report FILE  write the request's report to FILE\n"
	"\n"
	"COMMAND runs in a sandbox, as a user of its own, with every tool of the\n"
	"policy. It can read the node's public files and write only to /tmp.\n"
	"The exit status is the command's, or 125 if the record is incomplete.\n";

struct run_context {
	struct event_base *base;
	struct rg_ipc *monitor;
	struct rg_stream rel;
	struct rg_report *report;
	int status; /* negative until the command has ended */
	bool has_monitor_result;
	bool is_refused;
};

static const int forwarded_signals[] = { SIGHUP,  SIGINT,  SIGQUIT, SIGTERM,
					 SIGUSR1, SIGUSR2, SIGWINCH };

static int check_gate_state(struct rg_gate_status *status)
{
	struct rg_gate *gate;
	int ret = rg_gate_open(&gate);

	if (ret == -ENOENT)
		status->state = RELGATE_STATE_OFF;
	else if (ret)
		return ret;
	if (!ret) {
		ret = rg_gate_get_status(gate, status);
		rg_gate_close(gate);
		if (ret)
			return ret;
	}
	if (status->state == RELGATE_STATE_OFF)
		return rg_set_error(
			-ENETDOWN,
			"relgate is down; run \"relgatectl up POLICY\" first");
	if (status->state == RELGATE_STATE_SEALED)
		return rg_set_error(
			-EPERM,
			"the node is sealed, and runs only the apps of its policy");
	return 0;
}

static int connect_to_monitor(void)
{
	const struct sockaddr_un address = { AF_UNIX, RG_CONTROL_PATH };
	const int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	const time_t deadline =
		rg_get_monotonic_seconds() + CONNECT_TIMEOUT_SECONDS;
	int ret;

	while (fd >= 0 && rg_get_monotonic_seconds() < deadline) {
		if (!connect(fd, (const struct sockaddr *)&address,
			     sizeof(address)))
			return fd;
		if (errno != ENOENT && errno != ECONNREFUSED)
			break;
		usleep(CONNECT_RETRY_INTERVAL_US);
	}
	ret = errno == EACCES ?
		      rg_set_error(-EACCES, "only root can run a request") :
		      rg_set_system_error(
			      "cannot connect to the agent; run \"relgatectl up POLICY\" again");
	close(fd);
	return ret;
}

static void encode_strings(struct rg_buf *out, char *const *strings)
{
	size_t count = 0;

	while (strings[count])
		count++;
	rg_cbor_put_array(out, count);
	for (size_t i = 0; i < count; i++)
		rg_cbor_put_bytes(out, rg_span_from_str(strings[i]));
}

static void stop_if_done(const struct run_context *run)
{
	if (run->has_monitor_result && !rg_stream_is_open(&run->rel))
		event_base_loopbreak(run->base);
}

static void on_monitor_message(void *user_data, struct rg_ipc_message *message)
{
	struct run_context *run = user_data;
	struct rg_span reason;

	if (run->has_monitor_result)
		return;
	if (message && message->type == RG_MSG_EXITED) {
		rg_cbor_get_uint(&message->fields, UINT64_MAX);
		run->status =
			(int)rg_cbor_get_uint(&message->fields, UINT8_MAX);
		reason = rg_cbor_get_text(&message->fields);
		if (reason.len)
			rg_warn("the command was killed: %.*s",
				RG_SPAN_ARG(reason));
	} else if (message) {
		reason = rg_cbor_get_text(&message->fields);
		rg_warn("%.*s", RG_SPAN_ARG(reason));
		run->is_refused = true;
	}
	run->has_monitor_result = true;
	stop_if_done(run);
}

/*
 * Closing the REL stream ends the request, so the command cannot continue
 * unrecorded after an invalid entry.
 */
static void on_rel_readable(void *user_data)
{
	struct run_context *run = user_data;
	struct rg_span entry;
	int ret;

	do {
		while ((ret = rg_frame_peek(rg_buf_to_span(&run->rel.in),
					    RG_REL_ENTRY_MAX, &entry)) > 0) {
			rg_buf_consume(&run->rel.in,
				       sizeof(uint32_t) + entry.len);
			ret = rg_report_add_entry(run->report, entry);
			if (ret)
				break;
		}
	} while (!ret && rg_stream_fill(&run->rel));
	if (ret)
		rg_warn("the REL is invalid: %s", rg_get_error());
	if (ret || run->rel.eof)
		rg_stream_close(&run->rel);
	stop_if_done(run);
}

static void on_signal(evutil_socket_t signal_number, short events,
		      void *user_data)
{
	const struct run_context *run = user_data;

	rg_ipc_send_uint(run->monitor, RG_MSG_SIGNAL, signal_number);
}

static int send_run_message(struct run_context *run, char **command)
{
	rg_autofree char *directory = get_current_dir_name();
	rg_autofree char *real_directory =
		directory ? realpath(directory, NULL) : NULL;
	rg_autobuf struct rg_buf fields = { 0 };
	int fds[4], pair[2];

	if (!real_directory)
		return rg_set_system_error("cannot find the current directory");
	rg_cbor_put_bytes(&fields, rg_span_from_str(real_directory));
	encode_strings(&fields, command);
	encode_strings(&fields, environ);
	if (fields.len > RG_IPC_MESSAGE_MAX / 2)
		return rg_set_error(
			-E2BIG,
			"the command and its environment are larger than %d bytes",
			RG_IPC_MESSAGE_MAX / 2);
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0,
		       pair))
		return rg_set_system_error("cannot create the REL socket pair");
	for (int fd = 0; fd < 3; fd++)
		fds[fd] = fcntl(fd, F_DUPFD_CLOEXEC, 3);
	fds[3] = pair[1];
	rg_stream_open(&run->rel, run->base, pair[0], on_rel_readable, run);
	rg_ipc_send(run->monitor, RG_MSG_RUN, rg_buf_to_span(&fields), fds,
		    ARRAY_SIZE(fds));
	return 0;
}

static int run_request(struct run_context *run, int monitor_fd, char **command)
{
	struct event *signals[ARRAY_SIZE(forwarded_signals)];
	int ret;

	run->base = event_base_new();
	if (!run->base)
		rg_die("cannot create an event loop");
	run->monitor =
		rg_ipc_new(run->base, monitor_fd, on_monitor_message, run);
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
		signals[i] = evsignal_new(run->base, forwarded_signals[i],
					  on_signal, run);
		evsignal_add(signals[i], NULL);
	}
	ret = send_run_message(run, command);
	if (!ret)
		event_base_dispatch(run->base);
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		event_free(signals[i]);
	rg_ipc_free(run->monitor);
	event_base_free(run->base);
	return ret;
}

static int finish_report(struct run_context *run, bool is_observing,
			 const char *report_path)
{
	rg_autoreport struct rg_report *report = run->report;
	int status = run->status;

	if (status < 0)
		rg_report_interrupt(report,
				    "the agent stopped during the request");
	rg_report_finish(report);
	if (run->is_refused) {
		status = RG_EXIT_FAILURE;
	} else if (status < 0 ||
		   (!is_observing && !rg_report_is_complete(report))) {
		rg_warn("the request's record is incomplete");
		status = EXIT_RELGATE_FAILED;
	}
	if (report_path && !run->is_refused &&
	    rg_report_save(report, report_path)) {
		rg_warn("%s", rg_get_error());
		status = EXIT_RELGATE_FAILED;
	}
	return status;
}

int command_run(int argc, char **argv)
{
	static const struct option options[] = {
		{ "report", required_argument, NULL, 'r' },
		{ 0 },
	};
	struct run_context run = { .status = -1 };
	struct rg_gate_status gate_status = { 0 };
	struct rg_policy *policy;
	const char *report_path = NULL;
	int option, monitor_fd, status;

	while ((option = getopt_long(argc, argv, "+", options, NULL)) != -1) {
		if (option != 'r')
			return rg_cli_print_usage(NULL);
		report_path = optarg;
	}
	if (optind == argc)
		return rg_cli_print_usage("name a command to run");
	if (report_path && rg_file_check_writable(report_path))
		return rg_cli_print_error(RG_EXIT_USAGE);
	monitor_fd = check_gate_state(&gate_status) ?: connect_to_monitor();
	/*
	 * Load the policy after connecting. A later policy change kills the
	 * connected agent, so the report cannot name the wrong policy.
	 */
	if (monitor_fd < 0 || rg_policy_load(RG_POLICY_PATH, &policy))
		return rg_cli_print_error(RG_EXIT_FAILURE);

	run.report = rg_report_new_local(policy);
	if (run_request(&run, monitor_fd, argv + optind)) {
		rg_warn("%s", rg_get_error());
		run.is_refused = true;
	}
	status = finish_report(&run, gate_status.state == RELGATE_STATE_OBSERVE,
			       report_path);
	rg_policy_free(policy);
	return status;
}
