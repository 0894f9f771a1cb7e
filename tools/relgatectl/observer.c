// SPDX-License-Identifier: Apache-2.0
/*
 * The observer: a daemon that records, in observe mode, the traffic that
 * enforcement would block. "policy learn" thereby covers infrequent traffic,
 * such as a lease renewal.
 *
 * OBSERVED_RULES_PATH is {"version": 1, "full": BOOLEAN, "uses": {KEY: FLOW}}.
 * A flow has "process", "peers", and either "problem" or a rule's other fields.
 */
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "relgatectl.h"

#define FLOWS_MAX 1024

struct observer {
	json_t *flows;
	bool is_full;
	bool is_dirty;
};

static json_t *verdict_to_flow(const struct rg_verdict *verdict)
{
	rg_autofree char *protocol = verdict_format_protocol(verdict);
	rg_autofree char *problem = NULL;
	struct rg_rule rule;

	if (!verdict_to_rule(verdict, &rule))
		return json_pack("{ss si sb si}", "cgroup", rule.cgroup,
				 "protocol", rule.protocol, "listen",
				 rule.listen, "port", rule.port);
	problem = rg_asprintf("%s %s %u: %s", protocol,
			      rule.listen ? "from port" : "to port", rule.port,
			      rg_get_error());
	return json_pack("{ss}", "problem", problem);
}

static json_t *get_or_add_flow(struct observer *observer,
			       const struct rg_verdict *verdict)
{
	json_auto_t *flow = verdict_to_flow(verdict);
	rg_autofree char *key = json_dumps(flow, JSON_SORT_KEYS);
	json_t *existing = json_object_get(observer->flows, key);

	if (existing)
		return existing;
	if (json_object_size(observer->flows) == FLOWS_MAX) {
		observer->is_dirty |= !observer->is_full;
		observer->is_full = true;
		return NULL;
	}
	json_object_set_new(flow, "peers", json_object());
	json_object_set(observer->flows, key, flow);
	return json_object_get(observer->flows, key);
}

static void on_verdict(void *user_data, const struct rg_verdict *verdict)
{
	struct observer *observer = user_data;
	char peer[RG_ADDRESS_TEXT_SIZE];
	json_t *flow, *peers;

	if (verdict->verdict != RELGATE_VERDICT_OBSERVED)
		return;
	flow = get_or_add_flow(observer, verdict);
	if (!flow)
		return;
	if (verdict->pid && !json_object_get(flow, "process")) {
		rg_autofree char *process = escape_text(verdict->comm);

		json_object_set_new(flow, "process", json_string(process));
		observer->is_dirty = true;
	}
	peers = json_object_get(flow, "peers");
	rg_address_format(peer, &verdict->to.address);
	if (json_object_size(peers) <= OBSERVED_PEERS_MAX &&
	    !json_object_get(peers, peer)) {
		json_object_set_new(peers, peer, json_true());
		observer->is_dirty = true;
	}
}

static int save_observations(struct observer *observer)
{
	json_auto_t *file = json_pack("{si sb sO}", "version", OBSERVED_VERSION,
				      "full", observer->is_full, "uses",
				      observer->flows);
	rg_autofree char *text = json_dumps(file, JSON_SORT_KEYS);

	observer->is_dirty = false;
	return rg_file_replace(OBSERVED_RULES_PATH, rg_span_from_str(text),
			       0600);
}

static int run_observer(int ready_fd)
{
	static const struct rg_watch_ops ops = { .verdict = on_verdict };
	struct observer observer = { .flows = json_object() };
	struct pollfd readable = { .events = POLLIN };
	struct rg_watch *watch = NULL;
	int ret = rg_watch_open(&watch, &ops, &observer) ?:
			  save_observations(&observer);

	if (ret)
		return ret;
	dprintf(ready_fd, "ready\n");
	readable.fd = rg_watch_get_fd(watch);
	while (!ret) {
		poll(&readable, 1, -1);
		ret = rg_watch_drain(watch);
		if (!ret && observer.is_dirty)
			ret = save_observations(&observer);
	}
	/* Otherwise "policy learn" would treat a partial file as complete. */
	unlink(OBSERVED_RULES_PATH);
	rg_die("the observer failed: %s", rg_get_error());
}

int observer_reset(bool is_observing)
{
	int ret = 0;

	unlink(OBSERVED_RULES_PATH);
	unlink(RG_OBSERVED_TOOLS_PATH);
	if (is_observing)
		ret = daemon_start("observer", run_observer);
	return ret ? rg_prefix_error(ret, "the observer did not start") : 0;
}
