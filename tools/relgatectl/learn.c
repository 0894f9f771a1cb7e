// SPDX-License-Identifier: Apache-2.0
/*
 * relgatectl policy learn: prints the current policy as YAML, extended with the
 * rules and tools that the traffic seen in observe mode needs.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "relgatectl.h"

/* The kernel delays a verdict by up to 100 ms, to merge duplicates. */
#define VERDICT_FLUSH_DELAY_US 300000
#define OBSERVED_TOOLS_SIZE_MAX ((size_t)4 << 20)
/* Mappings nested this deep are written in flow style. */
#define BLOCK_DEPTH 3

const char learn_help[] =
	"Prints the policy that \"relgatectl up --observe\" was given, with a rule for\n"
	"each packet and a tool for each call that it would have refused since.\n"
	"The draft allows all observed traffic, intended or not: review it before use.\n";

/*
 * JSON is valid YAML, so a value is written as JSON unless it is a string that
 * is certain to parse identically without quotes.
 */
static void append_scalar(struct rg_buf *out, const json_t *value)
{
	static const char plain_characters[] =
		"abcdefghijklmnopqrstuvwxyz"
		"ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-";
	const char *text = json_string_value(value);
	rg_autofree char *quoted = json_dumps(value, JSON_ENCODE_ANY);

	if (text && *text && *text != '-' &&
	    !text[strspn(text, plain_characters)] && strcasecmp(text, "null"))
		rg_buf_append_str(out, text);
	else
		rg_buf_append_str(out, quoted);
}

static void append_key(struct rg_buf *out, const char *key)
{
	json_auto_t *text = json_string(key);

	append_scalar(out, text);
	rg_buf_append_str(out, ":");
}

static void append_flow_style(struct rg_buf *out, json_t *value)
{
	const char *key, *separator = "";
	json_t *member;
	size_t i;

	if (json_is_array(value)) {
		rg_buf_append_str(out, "[");
		json_array_foreach(value, i, member) {
			rg_buf_append_str(out, i ? ", " : "");
			append_flow_style(out, member);
		}
		rg_buf_append_str(out, "]");
	} else if (json_is_object(value)) {
		rg_buf_append_str(out, "{");
		json_object_foreach(value, key, member) {
			rg_buf_append_str(out, separator);
			append_key(out, key);
			rg_buf_append_str(out, " ");
			append_flow_style(out, member);
			separator = ", ";
		}
		rg_buf_append_str(out, "}");
	} else {
		append_scalar(out, value);
	}
}

static void append_block_style(struct rg_buf *out, json_t *map, int depth)
{
	const char *key;
	json_t *value;

	json_object_foreach(map, key, value) {
		rg_buf_printf(out, "%*s", 2 * depth, "");
		append_key(out, key);
		if (json_object_size(value) && depth + 1 < BLOCK_DEPTH) {
			rg_buf_append_str(out, "\n");
			append_block_style(out, value, depth + 1);
		} else {
			rg_buf_append_str(out, " ");
			append_flow_style(out, value);
			rg_buf_append_str(out, "\n");
		}
	}
}

static int get_observing_status(struct rg_gate_status *status)
{
	struct rg_gate *gate = NULL;
	const int ret = rg_gate_open(&gate) ?: rg_gate_get_status(gate, status);

	rg_gate_close(gate);
	if (ret == -ENOENT || (!ret && status->state != RELGATE_STATE_OBSERVE))
		return rg_set_error(
			-EINVAL,
			"the gate is not observing: run \"relgatectl up --observe POLICY\", then use the node for a while");
	return ret;
}

static int read_observations(json_t **rules, struct rg_buf *tools)
{
	json_error_t error;

	*rules = json_load_file(OBSERVED_RULES_PATH, 0, &error);
	if (!*rules)
		return rg_set_error(-ENOENT, "%s", error.text);
	if (json_integer_value(json_object_get(*rules, "version")) !=
	    OBSERVED_VERSION)
		return rg_set_error(-EPROTO, OBSERVED_RULES_PATH
				    " is from another version of relgate");
	/* callout writes the file, so a worker has none. */
	if (access(RG_OBSERVED_TOOLS_PATH, F_OK))
		return 0;
	return rg_file_read(RG_OBSERVED_TOOLS_PATH, OBSERVED_TOOLS_SIZE_MAX,
			    tools);
}

static void warn_if_incomplete(const struct rg_gate_status *status,
			       const json_t *observed)
{
	const uint64_t lost_count =
		status->counters[RELGATE_COUNTER_VERDICTS_LOST];

	if (lost_count)
		rg_warn("%" PRIu64
			" verdicts were dropped before the observer read them, so rules may be missing",
			lost_count);
	if (json_is_true(json_object_get(observed, "full")))
		rg_warn("the observer's flow table is full, so rules are missing");
}

static int write_draft(struct rg_buf *out, const struct rg_policy *policy,
		       json_t *observed, struct rg_span calls)
{
	/* The placeholder makes "role" the first key of the output. */
	json_auto_t *draft = json_pack("{ss}", "role", "");
	auto_policy struct rg_policy *reparsed = NULL;
	int ret;

	json_object_update_new(draft,
			       json_loadb((const char *)policy->canonical.data,
					  policy->canonical.len, 0, NULL));
	json_object_del(draft, "infrastructure");
	rg_buf_append_str(
		out,
		"# Drafted from observe mode. Remove whatever the node should not do.\n");
	learn_tools(out, draft, calls);
	append_block_style(out, draft, 0);
	learn_rules(out, policy, json_object_get(observed, "uses"));
	ret = rg_policy_parse(rg_buf_to_span(out), &reparsed);
	return ret ? rg_prefix_error(ret, "the draft needs editing") : 0;
}

int command_learn(int argc, char **argv)
{
	static const struct option flags[] = { { 0 } };
	auto_policy struct rg_policy *policy = NULL;
	rg_autobuf struct rg_buf calls = { 0 };
	rg_autobuf struct rg_buf draft = { 0 };
	json_auto_t *observed = NULL;
	struct rg_gate_status status = { 0 };
	int ret;

	if (!parse_flags(argc, argv, flags, 0))
		return RG_EXIT_USAGE;
	usleep(VERDICT_FLUSH_DELAY_US);
	if (get_observing_status(&status) ||
	    rg_policy_load(RG_POLICY_PATH, &policy) ||
	    read_observations(&observed, &calls))
		return rg_cli_print_error(RG_EXIT_FAILURE);
	warn_if_incomplete(&status, observed);
	ret = write_draft(&draft, policy, observed, rg_buf_to_span(&calls));
	fputs(rg_buf_to_str(&draft), stdout);
	return ret ? rg_cli_print_error(RG_EXIT_FAILURE) : RG_EXIT_SUCCESS;
}
