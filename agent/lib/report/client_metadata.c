// SPDX-License-Identifier: Apache-2.0
/*
 * Encodes and parses client metadata, and tracks which candidate declined or
 * accepted the request. The encoding is signed and stored.
 */
#include <string.h>

#include "lib/base/text.h"
#include "lib/protocol/node_list.h"

#include "private.h"

#define METADATA_FIELD_COUNT(version) ((version) == 1 ? 6 : 9)
#define SALT_SIZE 32

void rg_client_metadata_encode(struct rg_buf *out,
			       const struct rg_client_metadata *metadata)
{
	uint8_t salt[SALT_SIZE];

	rg_get_random_bytes(salt, sizeof(salt));
	rg_cbor_put_array(out, METADATA_FIELD_COUNT(RG_REPORT_VERSION));
	rg_cbor_put_uint(out, RG_REPORT_VERSION);
	rg_cbor_put_bytes(out, RG_SPAN_OF(salt));
	rg_cbor_put_uint(out, metadata->time);
	rg_cbor_put_str(out, metadata->service ?: "");
	rg_cbor_put_array(out, metadata->candidate_count);
	for (size_t i = 0; i < metadata->candidate_count; i++)
		rg_cbor_put_bytes(out, metadata->bundles[i]);
	rg_cbor_put_array(out, metadata->refusal_count);
	for (size_t i = 0; i < metadata->refusal_count; i++) {
		rg_cbor_put_array(out, 3);
		rg_cbor_put_bytes(out, metadata->refusals[i].node);
		rg_cbor_put_endpoint(out, &metadata->refusals[i].endpoint);
		rg_cbor_put_bytes(out, metadata->refusals[i].reason);
	}
	rg_cbor_put_bool(out, metadata->single_node);
	rg_cbor_put_uint(out, metadata->trust->log.quorum);
	rg_cbor_put_bool(out, metadata->trust->firmware_count);
}

static void parse_candidate(struct rg_cbor_reader *in, struct rg_report *report,
			    const char *service)
{
	struct rg_node *node = &report->candidates[report->candidate_count];
	const struct rg_node_requirements requirements = {
		.now = report->time,
		.service = *service ? service : NULL,
		.all_services = !*service,
	};
	struct rg_span bundle = rg_cbor_get_bytes(in);

	if (in->error)
		return;
	if (rg_bundle_verify_stored(bundle, report->version, report->verifier,
				    node) ||
	    rg_node_check_requirements(node, report->trust, &requirements)) {
		report_add_problem(report, "candidate %s is refused: %s",
				   node->name, rg_get_error());
		rg_node_free(node);
		memset(node, 0, sizeof(*node));
		return;
	}
	report->candidate_count++;
	json_array_append_new(json_object_get(report->json, "candidates"),
			      report_describe_node(node, bundle,
						   rg_span_from_str(service)));
}

static void parse_refusal(struct rg_cbor_reader *in, struct rg_report *report)
{
	struct rg_endpoint endpoint;
	json_t *json = json_object();

	rg_cbor_get_tuple(in, 3);
	report_set_field(json, "node",
			 report_new_string(rg_cbor_get_bytes(in)));
	rg_cbor_get_endpoint(in, &endpoint);
	json_object_update_new(json, report_describe_endpoint(&endpoint));
	report_set_field(json, "reason",
			 report_new_string(rg_cbor_get_bytes(in)));
	json_array_append_new(
		json_object_get(report->json, "refusedCandidates"), json);
}

/*
 * Sets "singleNode" and "trust". Version 1 metadata lacks their fields, so it
 * gets the reader's quorum.
 */
static void parse_selection_fields(struct rg_cbor_reader *in,
				   struct rg_report *report)
{
	const char *log_key = report->trust->log.key;
	json_int_t quorum = report->trust->log.quorum;
	bool single_node = false, pinned = false;

	if (report->version > 1) {
		single_node = rg_cbor_get_bool(in);
		quorum = (json_int_t)rg_cbor_get_uint(in, UINT32_MAX);
		pinned = rg_cbor_get_bool(in);
	}
	report_set_field(report->json, "singleNode", json_boolean(single_node));
	report_set_field(
		report->json, "trust",
		json_pack("{so sI sb}", "log",
			  report_new_string(
				  RG_SPAN(log_key, strcspn(log_key, "+"))),
			  "witnesses", quorum, "firmwarePinned", pinned));
}

struct rg_report *report_new_from_metadata(struct rg_verifier *verifier,
					   struct rg_span metadata,
					   unsigned int version)
{
	struct rg_report *report = report_new();
	struct rg_cbor_reader in = RG_CBOR_READER(metadata);
	rg_autofree char *service = NULL;
	uint8_t salt[SALT_SIZE];

	report->version = version;
	report->verifier = verifier;
	report->trust = rg_verifier_get_trust(verifier);
	rg_sha256(report->commitment, metadata);
	report_set_field(report->evidence, "notes",
			 report_new_base64(metadata));
	report_set_field(report->evidence, "nacks", json_array());

	/* The version is signed, so a report cannot select earlier checks. */
	rg_cbor_get_versioned(&in, version, METADATA_FIELD_COUNT(version));
	rg_cbor_get_fixed(&in, salt, sizeof(salt));
	report->time = rg_cbor_get_uint(&in, RG_TIME_MAX);
	service = rg_span_dup(rg_cbor_get_text(&in));
	report_set_field(report->json, "time", report_new_time(report->time));
	report_set_field(report->json, "service", json_string(service));
	for (size_t n = rg_cbor_get_array(&in, RG_MAX_CANDIDATES); n; n--)
		parse_candidate(&in, report, service);
	for (size_t n = rg_cbor_get_array(&in, RG_NODE_LIST_MAX_NODES); n; n--)
		parse_refusal(&in, report);
	parse_selection_fields(&in, report);
	if (rg_cbor_get_end(&in))
		report_add_problem(report, "the device's notes: %s",
				   rg_get_error());
	return report;
}

struct rg_report *rg_report_new_attested(struct rg_verifier *verifier,
					 struct rg_span metadata)
{
	return report_new_from_metadata(verifier, metadata, RG_REPORT_VERSION);
}

/*
 * Returns the candidate that the wrap @encoded is for. Sets the error and
 * returns NULL if there is none, or if that candidate has already sent a NACK.
 */
static const struct rg_node *
find_pending_candidate(const struct rg_report *report, struct rg_span encoded)
{
	uint8_t key_id[RG_DIGEST_SIZE];
	struct rg_wrap wrap;

	if (rg_wrap_decode(&wrap, encoded))
		return NULL;
	if (memcmp(wrap.commitment, report->commitment, RG_DIGEST_SIZE) != 0) {
		rg_set_error(-EBADMSG, "the wrap was made with other notes");
		return NULL;
	}
	for (size_t i = 0; i < report->candidate_count; i++) {
		rg_compute_key_id(key_id, report->candidates[i].request_key);
		if (memcmp(key_id, wrap.key_id, sizeof(key_id)) != 0)
			continue;
		if (!report->declined[i])
			return &report->candidates[i];
		rg_set_error(-EBADMSG, "%s has already declined the request",
			     report->candidates[i].name);
		return NULL;
	}
	rg_set_error(-EBADMSG, "the wrap is for no validated candidate");
	return NULL;
}

int rg_report_add_nack(struct rg_report *report, struct rg_span frame)
{
	const struct rg_node *node = NULL;
	struct rg_nack nack;

	if (!rg_nack_decode(&nack, frame))
		node = find_pending_candidate(report, nack.wrap);
	if (!node || rg_nack_check(&nack, node)) {
		rg_report_interrupt(report, rg_get_error());
		return -EBADMSG;
	}
	report->declined[node - report->candidates] = true;
	json_array_append_new(json_object_get(report->evidence, "nacks"),
			      report_new_base64(frame));
	return 0;
}

void rg_report_set_accepted_wrap(struct rg_report *report, struct rg_span wrap)
{
	const struct rg_node *node = find_pending_candidate(report, wrap);

	if (!node) {
		rg_report_interrupt(report, rg_get_error());
		return;
	}
	rg_sha256(report->request, wrap);
	report->rel.node = node;
	report->rel.policy = node->policy;
	report->rel.request = report->request;
	report_set_field(report->evidence, "wrap", report_new_base64(wrap));
	report_set_field(report->json, "attested", json_true());
	report_set_field(report->json, "request",
			 json_string(RG_HEX(report->request)));
	report_set_policy(report, report->json, node->policy);
}
