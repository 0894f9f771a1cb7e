// SPDX-License-Identifier: Apache-2.0
/*
 * Computes the warnings that every renderer and command displays. They depend
 * only on the report's other fields.
 *
 * STORED FORMAT: a saved report contains its warnings, and verification
 * recomputes and compares them. Everything that shapes a message is therefore
 * fixed: the three limits below, the order of enum warning, definitions[], and
 * the text that add_subjects() and report_compute_warnings() add. Only
 * WARNING_UNPINNED_FIRMWARE and the two warnings about version 1 are never
 * stored.
 */
#include "lib/base/text.h"

#include "private.h"

/* How many nodes, tools or secrets a message names. */
#define NAMED_SUBJECTS_MAX 4
#define NODE_NAME_LENGTH 12
#define SUBJECT_LENGTH_MAX 64

enum warning {
	WARNING_MISSING_CANDIDATE,
	WARNING_INCOMPLETE_WORKER,
	WARNING_SECRET_MISMATCH,
	WARNING_UNTRUSTED_ROOT,
	WARNING_PLAIN_HTTP,
	WARNING_SINGLE_NODE,
	WARNING_DEBUG,
	WARNING_SHARED_BACKEND,
	WARNING_DATASET,
	WARNING_UNPUBLISHED,
	WARNING_UNWITNESSED,
	WARNING_UNPINNED_FIRMWARE,
	WARNING_SOFTWARE_TPM,
	WARNING_UNSIGNED,
	WARNING_VERSION_1,
	WARNING_RESPONSE_KEY,
	WARNING_COUNT,
};

/* STORED FORMAT. The subjects follow the sentence, in parentheses. */
static const struct {
	const char *code;
	const char *sentence;
	const char *noun; /* of the subjects */
} definitions[WARNING_COUNT] = {
	[WARNING_MISSING_CANDIDATE] = { "missing-candidate",
					"A candidate that gave no answer may have processed the request unseen",
					"node" },
	[WARNING_INCOMPLETE_WORKER] = { "incomplete-worker",
					"A worker gave no whole record of a call",
					"node" },
	[WARNING_SECRET_MISMATCH] = { "secret-mismatch",
				      "A secret differs between nodes or changed after the node was chosen, so a tool could tell this request from others",
				      "secret" },
	[WARNING_UNTRUSTED_ROOT] = { "untrusted-root",
				     "A tool's certificate chains to a root that this device does not trust, so the server may not be the one that its URL names",
				     "tool" },
	[WARNING_PLAIN_HTTP] = { "plain-http",
				 "A tool was called without TLS, so its network could read the call and the server may not be the one that its URL names",
				 "tool" },
	[WARNING_SINGLE_NODE] = { "single-node",
				  "The gateway offered only one usable node, so the device had no choice of where the request ran" },
	[WARNING_DEBUG] = { "debug",
			    "A debug node lets its operator in, who could read the request",
			    "node" },
	[WARNING_SHARED_BACKEND] = { "shared-backend",
				     "One process serves every user, and only its own code keeps their requests apart",
				     "node" },
	[WARNING_DATASET] = { "dataset",
			      "Calls to a data set are recorded by size alone",
			      "tool" },
	[WARNING_UNPUBLISHED] = { "unpublished",
				  "A node's software or firmware is not published, so nobody outside can tell what it runs",
				  "node" },
	[WARNING_UNWITNESSED] = { "unwitnessed",
				  "No witness vouches for the log, so its operator could have made a copy for this device alone" },
	[WARNING_UNPINNED_FIRMWARE] = { "unpinned-firmware",
					"A node's firmware release is not among those that the trust file pins" },
	[WARNING_SOFTWARE_TPM] = { "software-tpm",
				   "TPMs are software: whoever runs their host can forge this report" },
	[WARNING_UNSIGNED] = { "unsigned",
			       "Nothing signs this report: it is only the node's own word" },
	[WARNING_RESPONSE_KEY] = { "response-key",
				   "The version 1 report holds the key to the response, so whoever has both the file and a capture can read the answer" },
	[WARNING_VERSION_1] = { "version-1",
				"A version 1 report does not record which server answered a call, which secret was added, or an ensemble's followers" },
};

struct findings {
	/* Each is a set of names, or NULL if the warning does not apply. */
	json_t *subjects[WARNING_COUNT];
	json_t *commitments; /* secret name -> first commitment seen */
	bool has_other_tpm; /* one that is not software */
};

/* If @applies, enables @warning and adds @subject, unless that is empty. */
static void add_finding(struct findings *findings, enum warning warning,
			bool applies, struct rg_span subject)
{
	json_t **subjects = &findings->subjects[warning];
	rg_autobuf struct rg_buf escaped = {};

	if (!applies)
		return;
	*subjects = *subjects ?: json_object();
	rg_buf_append_escaped(
		&escaped, report_truncate_utf8(subject, SUBJECT_LENGTH_MAX));
	if (escaped.len)
		report_set_field(*subjects, rg_buf_to_str(&escaped),
				 json_true());
}

static struct rg_span get_node_name(const json_t *object)
{
	return report_truncate_utf8(report_get_string(object, "node"),
				    NODE_NAME_LENGTH);
}

/* Compares each commitment of @node with the first one seen for that secret. */
static void check_secrets(struct findings *findings, const json_t *node)
{
	const json_t *secret;

	report_foreach(secret, node, "secrets") {
		const struct rg_span name = report_get_string(secret, "name");
		const struct rg_span commitment =
			report_get_string(secret, "commitment");
		const json_t *first = json_object_get(findings->commitments,
						      (const char *)name.data);

		if (first)
			add_finding(findings, WARNING_SECRET_MISMATCH,
				    !rg_span_equal(report_to_span(first),
						   commitment),
				    name);
		else
			json_object_set_new(findings->commitments,
					    (const char *)name.data,
					    report_new_string(commitment));
	}
}

static void check_node(struct findings *findings, const json_t *node)
{
	const bool software =
		report_field_equals(node, "rootOfTrust", "software");
	const json_t *published = json_object_get(node, "published"), *member;
	const struct rg_span name = get_node_name(node);

	findings->has_other_tpm |= !software;
	add_finding(findings, WARNING_SOFTWARE_TPM, software, RG_SPAN(NULL, 0));
	add_finding(findings, WARNING_DEBUG, report_field_is_set(node, "debug"),
		    name);
	add_finding(findings, WARNING_MISSING_CANDIDATE,
		    report_field_equals(node, "state", "missing"), name);
	add_finding(findings, WARNING_SHARED_BACKEND,
		    report_field_equals(node, "isolation", "shared"), name);
	add_finding(findings, WARNING_UNPUBLISHED,
		    published && !(report_field_is_set(published, "release") &&
				   report_field_is_set(published, "firmware")),
		    name);
	report_foreach(member, node, "members")
		check_node(findings, member);
}

/*
 * The candidates have filled @findings->commitments, so a call with another
 * commitment used a secret that was pushed after the device chose them.
 */
static void check_call(struct findings *findings, const json_t *call,
		       const json_t *trusted_roots)
{
	const json_t *credential = json_object_get(call, "credential");
	const struct rg_span secret = report_get_string(credential, "secret");
	const json_t *peer = json_object_get(call, "peer");
	const struct rg_span root = report_get_string(peer, "rootSha256");
	const struct rg_span tool = report_get_string(call, "tool");
	const json_t *expected = json_object_get(findings->commitments,
						 (const char *)secret.data);

	if (!peer)
		return;
	add_finding(findings, WARNING_PLAIN_HTTP, !root.len, tool);
	add_finding(findings, WARNING_UNTRUSTED_ROOT,
		    root.len && !json_object_get(trusted_roots,
						 (const char *)root.data),
		    tool);
	add_finding(findings, WARNING_SECRET_MISMATCH,
		    !rg_span_equal(report_to_span(expected),
				   report_get_string(credential, "commitment")),
		    secret);
}

static void check_report(struct findings *findings, const json_t *json)
{
	json_auto_t *trusted_roots = report_new_set(json_object_get(
		json_object_get(json, "evidence"), "trustedRoots"));
	const json_t *policy = json_object_get(json, "policy");
	const json_t *trust = json_object_get(json, "trust"), *item;
	const struct rg_span none = {};

	report_foreach(item, json, "candidates") {
		check_node(findings, item);
		check_secrets(findings, item);
	}
	report_foreach(item, json, "attestations")
		check_node(findings, item);
	report_foreach(item, json, "workerCalls")
		add_finding(findings, WARNING_INCOMPLETE_WORKER,
			    !report_field_is_set(item, "complete"),
			    get_node_name(item));
	report_foreach(item, json, "outboundCalls")
		check_call(findings, item, trusted_roots);
	report_foreach(item, policy, "tools")
		add_finding(findings, WARNING_DATASET,
			    report_field_is_set(item, "dataset"),
			    report_get_string(item, "name"));
	add_finding(findings, WARNING_SINGLE_NODE,
		    report_field_is_set(json, "singleNode"), none);
	add_finding(findings, WARNING_UNWITNESSED,
		    trust && !report_field_is_set(trust, "witnesses"), none);
	add_finding(findings, WARNING_UNPINNED_FIRMWARE,
		    report_field_is_set(json, "unpinnedFirmware"), none);
	add_finding(findings, WARNING_UNSIGNED,
		    policy && !report_field_is_set(json, "attested"), none);
	add_finding(findings, WARNING_RESPONSE_KEY,
		    report_get_integer(json, "version") == 1 &&
			    report_field_is_set(json_object_get(json, "bypass"),
						"response"),
		    none);
	add_finding(findings, WARNING_VERSION_1,
		    report_get_integer(json, "version") == 1, none);
}

static void add_subjects(struct rg_buf *message, const char *noun,
			 json_t *subjects)
{
	const size_t count = json_object_size(subjects);
	const json_t *unused;
	const char *subject;
	size_t named = 0;

	if (!count)
		return;
	rg_buf_printf(message, " (%s%s", noun, count > 1 ? "s" : "");
	json_object_foreach(subjects, subject, unused) {
		if (named == NAMED_SUBJECTS_MAX)
			break;
		rg_buf_printf(message, "%s %s", named++ ? "," : "", subject);
	}
	if (count > named)
		rg_buf_printf(message, " and %zu more", count - named);
	rg_buf_append_str(message, ")");
}

json_t *report_compute_warnings(const json_t *json)
{
	struct findings findings = { .commitments = json_object() };
	json_t *warnings = json_array();

	check_report(&findings, json);
	for (enum warning i = 0; i < WARNING_COUNT; i++) {
		rg_autobuf struct rg_buf message = {};

		if (!findings.subjects[i])
			continue;
		if (i == WARNING_SOFTWARE_TPM)
			rg_buf_append_str(&message, findings.has_other_tpm ?
							    "Some " :
							    "The ");
		rg_buf_append_str(&message, definitions[i].sentence);
		add_subjects(&message, definitions[i].noun,
			     findings.subjects[i]);
		rg_buf_append_str(&message, ".");
		json_array_append_new(warnings,
				      json_pack("{ssss}", "code",
						definitions[i].code, "message",
						rg_buf_to_str(&message)));
		json_decref(findings.subjects[i]);
	}
	json_decref(findings.commitments);
	return warnings;
}

const json_t *rg_report_get_warnings(const struct rg_report *report)
{
	return report->warnings;
}
