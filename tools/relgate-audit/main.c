// SPDX-License-Identifier: Apache-2.0
/* relgate-audit: reports whether each guarantee is in force on this node. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/cli/cli.h"
#include "lib/node/ipc.h"

#include "audit.h"

#define ROW "%-20s  %-6s  %s\n"

#define FIX_UP "run \"relgatectl up POLICY\""
#define FIX_RELOAD "run \"relgatectl down\", then \"relgatectl up POLICY\""
#define FIX_REBOOT "reboot, and seal with \"relgatectl seal\""

enum guarantee {
	DEFAULT_DENY,
	ONE_PATH,
	PROXY_ONLY,
	NO_RECORD_NO_PACKET,
	WHOLE_RECORD,
	FINAL_IS_FINAL,
	FAIL_CLOSED,
	SEALED_IS_MEASURED,
	SAME_VIEW,
	NOTHING_STAYS,
	GUARANTEE_COUNT,
};

#define FOR(guarantee) (1U << (guarantee))
#define FOR_RECORD \
	(FOR(NO_RECORD_NO_PACKET) | FOR(WHOLE_RECORD) | FOR(FINAL_IS_FINAL))
#define FOR_SEAL (FOR(SEALED_IS_MEASURED) | FOR(SAME_VIEW))
#define FOR_ALL (FOR(GUARANTEE_COUNT) - 1)

static const char *const guarantee_names[GUARANTEE_COUNT] = {
	[DEFAULT_DENY] = "Default deny",
	[ONE_PATH] = "One path",
	[PROXY_ONLY] = "Proxy only",
	[NO_RECORD_NO_PACKET] = "No record, no packet",
	[WHOLE_RECORD] = "Whole record",
	[FINAL_IS_FINAL] = "Final is final",
	[FAIL_CLOSED] = "Fail closed",
	[SEALED_IS_MEASURED] = "Sealed is measured",
	[SAME_VIEW] = "Same view",
	[NOTHING_STAYS] = "Nothing stays",
};

enum condition {
	ALWAYS,
	IF_LOADED,
	IF_SEAL_EXPECTED,
	IF_SEALED,
};

static const struct check {
	const char *name;
	check_function *run;
	enum condition condition;
	unsigned int supports; /* the guarantees that it is evidence of */
	unsigned int breaks; /* others that fail with it */
	const char *fix;
} checks[] = {
	{ "module", check_module, ALWAYS, FOR(FAIL_CLOSED), FOR_ALL, FIX_UP },
	{ "state", check_state, IF_LOADED,
	  FOR(DEFAULT_DENY) | FOR(WHOLE_RECORD), FOR_ALL, FIX_UP },
	{ "policy", check_policy, IF_LOADED, FOR(DEFAULT_DENY),
	  FOR(ONE_PATH) | FOR(PROXY_ONLY) | FOR(SEALED_IS_MEASURED), FIX_UP },
	{ "devices", check_devices, IF_LOADED, FOR(DEFAULT_DENY), 0,
	  "remove it from the device" },
	{ "callout", check_callout, IF_LOADED, FOR(ONE_PATH), 0, FIX_UP },
	{ "dispatch", check_dispatch, IF_LOADED, FOR(PROXY_ONLY), 0, FIX_UP },
	{ "guards", check_guards, IF_LOADED, FOR(ONE_PATH), FOR(DEFAULT_DENY),
	  FIX_RELOAD },
	{ "ftrace", check_ftrace, IF_LOADED, FOR(ONE_PATH), FOR(DEFAULT_DENY),
	  "run \"sysctl kernel.ftrace_enabled=1\"" },
	{ "recorder", check_recorder, IF_LOADED, FOR_RECORD, 0, FIX_RELOAD },
	{ "tracepoint", check_tracepoint, IF_LOADED, FOR(NO_RECORD_NO_PACKET),
	  FOR_RECORD,
	  "detach any other that \"bpftool link\" shows there, and " FIX_UP },
	{ "maps", check_maps, IF_LOADED, FOR(NO_RECORD_NO_PACKET), FOR_RECORD,
	  FIX_RELOAD },
	{ "pins", check_pins, IF_LOADED, FOR(FAIL_CLOSED), 0, FIX_RELOAD },
	{ "swap", check_swap, IF_LOADED, FOR(NOTHING_STAYS), 0,
	  "run \"swapoff -a\", or \"relgatectl up POLICY\"" },
	{ "cores", check_cores, IF_LOADED, FOR(NOTHING_STAYS), 0, FIX_UP },
	{ "seal", check_sealed, IF_SEAL_EXPECTED, FOR(SEALED_IS_MEASURED),
	  FOR_SEAL, "run \"relgatectl seal\"" },
	{ "pcr", check_pcr, IF_SEALED, FOR_SEAL, 0,
	  "reboot, and let nothing else extend that PCR" },
	{ "frozen", check_frozen, IF_SEALED, FOR(SEALED_IS_MEASURED), 0,
	  FIX_REBOOT },
	{ "side-doors", check_bypass_paths, IF_SEALED, FOR(SEALED_IS_MEASURED),
	  FOR(DEFAULT_DENY) | FOR(NOTHING_STAYS), FIX_REBOOT },
	{ "strangers", check_foreign_bpf, IF_SEALED, FOR(NOTHING_STAYS),
	  FOR(DEFAULT_DENY) | FOR(SEALED_IS_MEASURED), FIX_REBOOT },
	{ "root", check_root, IF_SEALED, FOR(NOTHING_STAYS), FOR_SEAL,
	  FIX_REBOOT },
};

struct outcome {
	bool ran;
	bool failed;
	struct rg_buf evidence; /* safe for a terminal */
};

static bool is_applicable(const struct check *check,
			  const struct system_state *system)
{
	const bool sealed = system->status.state == RELGATE_STATE_SEALED;

	switch (check->condition) {
	case IF_LOADED:
		return system->gate;
	case IF_SEAL_EXPECTED:
		return sealed || system->must_be_sealed;
	case IF_SEALED:
		return sealed;
	default:
		return true;
	}
}

static void run_check(const struct check *check,
		      const struct system_state *system,
		      struct outcome *outcome)
{
	rg_autobuf struct rg_buf evidence = { 0 };

	if (!is_applicable(check, system))
		return;
	outcome->ran = true;
	outcome->failed = check->run(system, &evidence);
	rg_buf_append_escaped(&outcome->evidence,
			      outcome->failed ?
				      rg_span_from_str(rg_get_error()) :
				      rg_buf_to_span(&evidence));
}

static bool affects_guarantee(const struct check *check,
			      const struct outcome *outcome,
			      enum guarantee guarantee)
{
	const unsigned int broken = outcome->failed ? check->breaks : 0;

	return outcome->ran && (check->supports | broken) & FOR(guarantee);
}

/* For a failed guarantee, only the failed checks are given as evidence. */
static json_t *summarize_guarantee(enum guarantee guarantee,
				   struct outcome *outcomes)
{
	rg_autobuf struct rg_buf evidence = { 0 };
	const char *result = "ok";
	bool failed = false;

	for (size_t i = 0; i < ARRAY_SIZE(checks); i++)
		failed |=
			outcomes[i].failed &&
			affects_guarantee(&checks[i], &outcomes[i], guarantee);
	for (size_t i = 0; i < ARRAY_SIZE(checks); i++)
		if (outcomes[i].failed == failed &&
		    affects_guarantee(&checks[i], &outcomes[i], guarantee))
			rg_buf_printf(&evidence, "%s%s",
				      evidence.len ? "; " : "",
				      rg_buf_to_str(&outcomes[i].evidence));
	if (failed) {
		result = "failed";
	} else if (!evidence.len) {
		result = "off";
		rg_buf_append_str(&evidence, "applies once the node is sealed");
	} else if (guarantee == SAME_VIEW) {
		rg_buf_append_str(&evidence, "; each device checks the rest");
	}
	return json_pack("{ssssss}", "promise", guarantee_names[guarantee],
			 "result", result, "evidence",
			 rg_buf_to_str(&evidence));
}

static json_t *run_audit(const struct system_state *system)
{
	struct outcome outcomes[ARRAY_SIZE(checks)] = { 0 };
	json_t *guarantees = json_array(), *results = json_array();
	const bool is_gate_on = system->status.state != RELGATE_STATE_OFF;
	bool all_passed = true;

	for (size_t i = 0; i < ARRAY_SIZE(checks); i++) {
		struct outcome *outcome = &outcomes[i];

		run_check(&checks[i], system, outcome);
		all_passed &= !outcome->failed;
		if (outcome->ran)
			json_array_append_new(
				results,
				json_pack("{ss sb ss ss*}", "name",
					  checks[i].name, "passed",
					  !outcome->failed, "evidence",
					  rg_buf_to_str(&outcome->evidence),
					  "fix",
					  outcome->failed ? checks[i].fix :
							    NULL));
	}
	for (enum guarantee guarantee = 0; guarantee < GUARANTEE_COUNT;
	     guarantee++)
		json_array_append_new(guarantees,
				      summarize_guarantee(guarantee, outcomes));
	for (size_t i = 0; i < ARRAY_SIZE(checks); i++)
		rg_buf_free(&outcomes[i].evidence);
	return json_pack(
		"{sb ss ss? so so}", "passed", all_passed, "state",
		rg_state_get_name(system->status.state), "policyDigest",
		is_gate_on ? RG_HEX(system->status.policy_digest) : NULL,
		"promises", guarantees, "checks", results);
}

static void print_table(const json_t *findings)
{
	const char *heading = "\nTo fix:\n";
	const json_t *row;
	size_t i;

	printf("State %s, policy %s\n\n", get_json_text(findings, "state"),
	       *get_json_text(findings, "policyDigest") ?
		       get_json_text(findings, "policyDigest") :
		       "none");
	printf(ROW, "PROMISE", "RESULT", "EVIDENCE");
	json_array_foreach(json_object_get(findings, "promises"), i, row) {
		const char *result = get_json_text(row, "result");

		printf(ROW, get_json_text(row, "promise"),
		       strcmp(result, "failed") ? result : "FAILED",
		       get_json_text(row, "evidence"));
	}
	json_array_foreach(json_object_get(findings, "checks"), i, row) {
		if (!*get_json_text(row, "fix"))
			continue;
		printf("%s  %s: %s\n", heading, get_json_text(row, "evidence"),
		       get_json_text(row, "fix"));
		heading = "";
	}
}

static int run_relgate_audit(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "policy", required_argument, NULL, 'p' },
		{ "sealed", no_argument, NULL, 's' },
		{ 0 },
	};
	RG_CLEANUP(system_state_free)
	struct system_state system = { .policy_path = RG_POLICY_PATH };
	json_auto_t *findings = NULL;
	bool as_json = false;
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'j')
			as_json = true;
		else if (option == 'p')
			system.policy_path = optarg;
		else if (option == 's')
			system.must_be_sealed = true;
		else
			return rg_cli_print_usage(NULL);
	}
	if (optind < argc)
		return rg_cli_print_usage("unexpected argument \"%s\"",
					  argv[optind]);
	if (system_state_read(&system))
		return rg_cli_print_error(RG_EXIT_FAILURE);
	findings = run_audit(&system);
	if (as_json)
		rg_cli_print_json(json_incref(findings));
	else
		print_table(findings);
	return json_is_true(json_object_get(findings, "passed")) ?
		       RG_EXIT_SUCCESS :
		       RG_EXIT_FAILURE;
}

int main(int argc, char **argv)
{
	static const struct rg_command command = {
		.name = "relgate-audit",
		.run = run_relgate_audit,
		.arguments = "[--policy FILE] [--sealed] [--json]",
		.summary =
			"Ask bpftool and the kernel whether each guarantee is in force.",
		.help = "  --policy FILE  fail unless the kernel enforces this policy\n"
			"  --sealed       fail unless the node is sealed\n"
			"  --json         print each guarantee and each check as JSON\n"
			"\n"
			"The status is 1 if any check fails.\n",
	};

	return rg_cli_run(&command, argc, argv);
}
