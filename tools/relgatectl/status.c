// SPDX-License-Identifier: Apache-2.0
/* relgatectl status: prints the gate's state, counters and rules. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>

#include "lib/base/text.h"

#include "relgatectl.h"

#define LABEL_FORMAT "%-27s"

const char status_help[] = "  --json  print the status as JSON\n";

static const char *get_role_name(const struct rg_gate_status *status)
{
	return rg_role_get_name(status->role == RELGATE_ROLE_PROXY ?
					RG_ROLE_PROXY :
					RG_ROLE_WORKER);
}

json_t *counters_to_json(const struct rg_gate_status *status)
{
	json_t *json = json_object();

	for (int i = 0; i < RELGATE_COUNTERS; i++)
		json_object_set_new(
			json, rg_counter_get_name(i),
			json_integer((json_int_t)status->counters[i]));
	return json;
}

static json_t *pid_to_json(uint32_t pid)
{
	return pid ? json_integer(pid) : json_null();
}

static json_t *status_to_json(const struct rg_gate_status *status,
			      bool is_loaded, json_t *rules)
{
	const bool is_active = status->state != RELGATE_STATE_OFF;
	rg_autofree char *bypass = escape_text(status->bypass);

	return json_pack("{ss sb ss? ss? s{sososo} ss? so sO}", "state",
			 rg_state_get_name(status->state), "moduleLoaded",
			 is_loaded, "role",
			 is_active ? get_role_name(status) : NULL,
			 "policyDigest",
			 is_active ? RG_HEX(status->policy_digest) : NULL,
			 "agent", "monitor", pid_to_json(status->monitor_pid),
			 "callout", pid_to_json(status->callout_pid),
			 "dispatch", pid_to_json(status->dispatch_pid),
			 "bypass", *bypass ? bypass : NULL, "counters",
			 counters_to_json(status), "rules", rules);
}

/* Prints the camelCase @key as separate lowercase words. */
static void print_counter(const char *key, uint64_t value)
{
	rg_autobuf struct rg_buf label = { 0 };

	for (; *key; key++)
		rg_buf_printf(&label, "%s%c", isupper(*key) ? " " : "",
			      tolower(*key));
	printf(LABEL_FORMAT "%" PRIu64 "\n", rg_buf_to_str(&label), value);
}

static void print_status(const struct rg_gate_status *status, bool is_loaded,
			 const json_t *rules)
{
	rg_autofree char *bypass = escape_text(status->bypass);

	printf(LABEL_FORMAT "%s%s\n", "state", rg_state_get_name(status->state),
	       is_loaded ? "" : " (the module is not loaded)");
	if (status->state == RELGATE_STATE_OFF)
		return;
	printf(LABEL_FORMAT "%s\n", "role", get_role_name(status));
	printf(LABEL_FORMAT "%s\n", "policy", RG_HEX(status->policy_digest));
	if (status->monitor_pid)
		printf(LABEL_FORMAT "running, pid %u\n", "agent",
		       status->monitor_pid);
	else
		printf(LABEL_FORMAT "not running\n", "agent");
	if (*bypass)
		printf(LABEL_FORMAT "%s\n", "way around the gate", bypass);
	for (int i = 0; i < RELGATE_COUNTERS; i++)
		print_counter(rg_counter_get_name(i), status->counters[i]);
	for (size_t i = 0; i < json_array_size(rules); i++)
		printf("%s  - %s\n", i ? "" : "\nRules in force:\n",
		       json_string_value(json_array_get(rules, i)));
}

static void append_rule(void *rules, const struct rg_rule *rule)
{
	rg_autobuf struct rg_buf text = { 0 };

	rg_rule_append_yaml(&text, rule);
	json_array_append_new(rules, json_string(rg_buf_to_str(&text)));
}

int command_status(int argc, char **argv)
{
	int as_json = 0, ret;
	const struct option flags[] = { FLAG("json", as_json), { 0 } };
	json_auto_t *rules = json_array();
	struct rg_gate_status status = { 0 };
	struct rg_gate *gate = NULL;
	bool is_loaded;

	if (!parse_flags(argc, argv, flags, 0))
		return RG_EXIT_USAGE;
	ret = rg_gate_open(&gate) ?: rg_gate_get_status(gate, &status);
	is_loaded = ret != -ENOENT;
	ret = ret ?: rg_gate_dump_rules(gate, append_rule, rules);
	rg_gate_close(gate);
	if (ret && is_loaded)
		return rg_cli_print_error(RG_EXIT_FAILURE);
	if (as_json)
		rg_cli_print_json(status_to_json(&status, is_loaded, rules));
	else
		print_status(&status, is_loaded, rules);
	return RG_EXIT_SUCCESS;
}
