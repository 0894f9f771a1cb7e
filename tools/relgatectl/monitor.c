// SPDX-License-Identifier: Apache-2.0
/* relgatectl monitor: prints verdicts, or a sealed node's counters. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "relgatectl.h"

#define COUNTER_PERIOD_MS 1000
#define ROW_FORMAT "%-8s  %-8s  %-22s  %-30s  %7s  %s\n"

const char monitor_help[] =
	"  --all   also show the packets that a rule allows\n"
	"  --json  print one JSON object a line\n"
	"\n"
	"Runs until it is interrupted or the gate goes down. A sandbox's denials go\n"
	"only to its own report, and a sealed node shows only counters.\n";

struct monitor {
	int show_all;
	int as_json;
	struct rg_gate *gate;
	struct rg_gate_status status;
};

static const char *format_current_time(char *out, size_t size)
{
	const time_t now = time(NULL);
	struct tm local;

	strftime(out, size, "%T", localtime_r(&now, &local));
	return out;
}

#define CURRENT_TIME_TEXT format_current_time((char[16]){ 0 }, 16)

static void print_json_line(json_t *json)
{
	json_object_set_new(json, "time", json_integer(time(NULL)));
	json_dumpf(json, stdout, JSON_ENSURE_ASCII);
	putchar('\n');
	json_decref(json);
}

static void print_verdict_json(const struct rg_verdict *verdict,
			       const char *rule, const char *no_rule_reason)
{
	rg_autofree char *comm = escape_text(verdict->comm);
	rg_autofree char *cgroup = escape_text(verdict->cgroup);
	rg_autofree char *protocol = verdict_format_protocol(verdict);

	print_json_line(json_pack(
		"{ss sI sI ss ss ss ss* si si sb ss* ss*}", "verdict",
		rg_verdict_get_name(verdict->verdict), "count",
		(json_int_t)verdict->count, "pid", (json_int_t)verdict->pid,
		"process", comm, "cgroup", cgroup, "protocol", protocol,
		"address",
		verdict->ethertype ? NULL :
				     rg_address_format(RG_ADDRESS_TEXT,
						       &verdict->to.address),
		"port", verdict->to.port, "localPort", verdict->local_port,
		"reply", verdict->listen, "rule", rule, "noRule",
		no_rule_reason));
}

static void print_verdict_row(const struct rg_verdict *verdict,
			      const char *advice)
{
	rg_autofree char *comm = escape_text(verdict->comm);
	rg_autofree char *protocol = verdict_format_protocol(verdict);
	rg_autofree char *process =
		verdict->pid ? rg_asprintf("%s[%u]", comm, verdict->pid) :
			       rg_strdup("-");
	rg_autofree char *count = rg_asprintf("%u", verdict->count);
	rg_autofree char *destination = NULL;
	char peer[RG_ADDRESS_TEXT_SIZE] = "";

	if (verdict->to.port)
		rg_endpoint_format(peer, &verdict->to);
	else if (!verdict->ethertype)
		rg_address_format(peer, &verdict->to.address);
	destination = rg_asprintf("%s %s", protocol, peer);
	printf(ROW_FORMAT, CURRENT_TIME_TEXT,
	       rg_verdict_get_name(verdict->verdict), process, destination,
	       count, advice ?: "");
}

static void on_verdict(void *user_data, const struct rg_verdict *verdict)
{
	const struct monitor *monitor = user_data;
	const char *text = NULL, *no_rule_reason = NULL;
	rg_autobuf struct rg_buf yaml = { 0 };
	struct rg_rule rule;

	if (verdict->verdict == RELGATE_VERDICT_RULE && !monitor->show_all)
		return;
	if (verdict->verdict == RELGATE_VERDICT_DENIED ||
	    verdict->verdict == RELGATE_VERDICT_OBSERVED) {
		if (verdict_to_rule(verdict, &rule)) {
			no_rule_reason = rg_get_error();
		} else {
			rg_rule_append_yaml(&yaml, &rule);
			text = rg_buf_to_str(&yaml);
		}
	}
	if (monitor->as_json)
		print_verdict_json(verdict, text, no_rule_reason);
	else
		print_verdict_row(verdict, text ?: no_rule_reason);
}

static void print_counters(const struct monitor *monitor)
{
	const uint64_t *counters = monitor->status.counters;

	if (monitor->as_json)
		print_json_line(json_pack("{so}", "counters",
					  counters_to_json(&monitor->status)));
	else
		printf("%s  sealed    %" PRIu64 " open requests, %" PRIu64
		       " grants, %" PRIu64 " packets denied\n",
		       CURRENT_TIME_TEXT, counters[RELGATE_COUNTER_REQUESTS],
		       counters[RELGATE_COUNTER_GRANTS],
		       counters[RELGATE_COUNTER_DENIED]);
}

/* Reports lost verdicts and, on a sealed node, changes in the counters. */
static int refresh_status(struct monitor *monitor)
{
	const struct rg_gate_status previous = monitor->status;
	const struct rg_gate_status *now = &monitor->status;
	const int ret = rg_gate_get_status(monitor->gate, &monitor->status);
	const uint64_t lost_count =
		now->counters[RELGATE_COUNTER_VERDICTS_LOST] -
		previous.counters[RELGATE_COUNTER_VERDICTS_LOST];

	if (ret)
		return ret == -ENOENT ? 0 : ret;
	if (lost_count && previous.state != RELGATE_STATE_OFF)
		rg_warn("%" PRIu64
			" verdicts were dropped before they could be shown",
			lost_count);
	if (now->state == RELGATE_STATE_SEALED &&
	    (previous.state != now->state ||
	     memcmp(previous.counters, now->counters,
		    sizeof(previous.counters))))
		print_counters(monitor);
	return 0;
}

static int watch_gate(struct monitor *monitor, struct rg_watch *watch)
{
	struct pollfd readable = { .fd = rg_watch_get_fd(watch),
				   .events = POLLIN };
	int ret = refresh_status(monitor);

	if (!ret && monitor->status.state == RELGATE_STATE_OFF)
		return rg_set_error(
			-ENETDOWN,
			"the gate is off: run \"relgatectl up POLICY\"");
	/* The subscription is active, so a script can wait for this line. */
	rg_warn("watching the gate, whose state is \"%s\"",
		rg_state_get_name(monitor->status.state));
	if (!monitor->as_json && monitor->status.state != RELGATE_STATE_SEALED)
		printf(ROW_FORMAT, "TIME", "VERDICT", "PROCESS", "DESTINATION",
		       "PACKETS", "RULE THAT WOULD ALLOW IT");
	while (!ret && monitor->status.state != RELGATE_STATE_OFF &&
	       !fflush(stdout)) {
		poll(&readable, 1, COUNTER_PERIOD_MS);
		ret = rg_watch_drain(watch) ?: refresh_status(monitor);
	}
	return ret;
}

int command_monitor(int argc, char **argv)
{
	static const struct rg_watch_ops ops = { .verdict = on_verdict };
	struct monitor monitor = { 0 };
	const struct option flags[] = {
		FLAG("all", monitor.show_all),
		FLAG("json", monitor.as_json),
		{ 0 },
	};
	struct rg_watch *watch = NULL;
	int ret;

	if (!parse_flags(argc, argv, flags, 0))
		return RG_EXIT_USAGE;
	ret = rg_gate_open(&monitor.gate);
	ret = ret ?: rg_watch_open(&watch, &ops, &monitor);
	ret = ret ?: watch_gate(&monitor, watch);
	rg_watch_close(watch);
	rg_gate_close(monitor.gate);
	return ret ? rg_cli_print_error(RG_EXIT_FAILURE) : RG_EXIT_SUCCESS;
}
