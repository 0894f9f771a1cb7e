// SPDX-License-Identifier: Apache-2.0
/*
 * Fuzzes bundle verification: an input that passes must have the genuine
 * bundle's keys, release and expiry. The input is also used as a revision
 * proof, which must never verify against a forked revision, and as a node list.
 */
#include <string.h>

#include "lib/attest/bundle.h"
#include "lib/fs/file.h"
#include "lib/protocol/node_list.h"

#include "fuzz.h"

#define TRUST_FILE "tests/fuzz/inputs/trust/operator.yaml"
#define GENUINE_BUNDLE "tests/fuzz/inputs/bundle/proxy"

static void on_check_outcome(void *user_data, const char *check,
			     enum rg_check_outcome outcome)
{
	assert(outcome != RG_CHECK_FAILED || *rg_get_error());
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct rg_trust *trust;
	static struct rg_verifier *verifier;
	static struct rg_node genuine;
	const struct rg_node_requirements requirements = { .service = "llm" };
	rg_autobuf struct rg_buf file = { 0 };
	struct rg_node_list node_list;
	struct rg_node node;

	if (!verifier) {
		if (rg_trust_load(TRUST_FILE, &trust))
			rg_die("%s", rg_get_error());
		verifier = rg_verifier_new(trust);
		if (rg_file_read(GENUINE_BUNDLE, RG_BUNDLE_MAX, &file) ||
		    rg_bundle_verify(rg_buf_to_span(&file), verifier, &genuine))
			rg_die("%s", rg_get_error());
	}
	if (rg_bundle_run_all_checks(RG_SPAN(data, size), verifier,
				     &requirements, &node, on_check_outcome,
				     NULL))
		assert(!memcmp(node.request_key, genuine.request_key,
			       RG_POINT_SIZE) &&
		       !memcmp(node.signing_key, genuine.signing_key,
			       RG_POINT_SIZE) &&
		       !memcmp(node.software_release, genuine.software_release,
			       RG_DIGEST_SIZE) &&
		       node.expires == genuine.expires);
	rg_node_free(&node);
	for (int size_delta = -1; size_delta <= 1; size_delta++) {
		const struct rg_revision forked = {
			.size = genuine.revision.size + size_delta
		};

		assert(rg_revision_proof_verify(RG_SPAN(data, size),
						genuine.logged, &forked));
	}
	if (!rg_node_list_decode(&node_list, RG_SPAN(data, size)))
		rg_node_list_free(&node_list);
	return 0;
}
