// SPDX-License-Identifier: Apache-2.0
/* Draws a request's candidates from the gateway's list, and validates them. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "candidates.h"
#include "lib/report/report.h"

/* The gateway controls the list, and must not be able to flood a report. */
#define MAX_REFUSALS 16

struct selection {
	const struct rg_selection_options *options;
	struct rg_candidates *candidates;
	struct rg_client_metadata metadata;
	struct rg_refusal refusals[MAX_REFUSALS]; /* own their strings */
};

/* A node that is listed twice must not count as two candidates. */
static bool is_selected(const struct rg_candidates *candidates,
			const struct rg_node *node)
{
	for (size_t i = 0; i < candidates->count; i++)
		if (!strcmp(candidates->nodes[i].name, node->name) ||
		    !memcmp(candidates->nodes[i].request_key, node->request_key,
			    RG_POINT_SIZE))
			return true;
	return false;
}

static void record_refusal(struct selection *selection,
			   const struct rg_node *node,
			   const struct rg_endpoint *endpoint)
{
	struct rg_client_metadata *metadata = &selection->metadata;

	/* A node whose policy lacks the service is irrelevant, not refused. */
	if (metadata->refusal_count == MAX_REFUSALS ||
	    (node->policy &&
	     !rg_policy_find_app(node->policy,
				 rg_span_from_str(metadata->service))))
		return;
	selection->refusals[metadata->refusal_count++] = (struct rg_refusal){
		.reason = rg_span_from_str(rg_strdup(rg_get_error())),
		.node = rg_span_from_str(rg_strdup(node->name)),
		.endpoint = *endpoint,
	};
}

/* The caller frees @node even after an error. */
static int validate_node(const struct rg_selection_options *options,
			 struct rg_span bundle, struct rg_node *node)
{
	const struct rg_trust *trust = rg_verifier_get_trust(options->verifier);
	const struct rg_node_requirements requirements = {
		.now = options->now,
		.service = options->service,
	};
	int err =
		rg_bundle_verify(bundle, options->verifier, node) ?:
			rg_node_check_requirements(node, trust, &requirements);

	if (err) {
		rg_checkpoint_store_record_refused(options->store, bundle,
						   options->now);
		return err;
	}
	err = rg_checkpoint_store_accept_bundle(options->store, bundle);
	if (!err && options->requires_proxy &&
	    node->policy->role != RG_ROLE_PROXY)
		return rg_set_error(
			-EINVAL,
			"the node is a worker, so there is no proxy to bypass");
	return err;
}

static void try_add_candidate(struct selection *selection,
			      const struct rg_node_list_entry *entry)
{
	struct rg_candidates *candidates = selection->candidates;
	struct rg_node *node = &candidates->nodes[candidates->count];

	if (validate_node(selection->options, entry->bundle, node)) {
		record_refusal(selection, node, &entry->endpoint);
	} else if (!is_selected(candidates, node)) {
		selection->metadata.bundles[candidates->count] = entry->bundle;
		candidates->endpoints[candidates->count++] = entry->endpoint;
		return;
	}
	rg_node_free(node);
}

static int set_no_candidate_error(const struct selection *selection)
{
	const struct rg_client_metadata *metadata = &selection->metadata;
	const struct rg_refusal *first = selection->refusals;

	if (!metadata->refusal_count)
		return rg_set_error(
			-ENOENT,
			"nothing was sent: the gateway lists no node that runs \"%s\"",
			metadata->service);
	return rg_set_error(
		-EKEYREJECTED,
		"nothing was sent: no node that runs \"%s\" can be used; %s at %s: %.*s",
		metadata->service,
		metadata->refusal_count > 1 ? "for example, the node" :
					      "the node",
		rg_endpoint_format(RG_ADDRESS_TEXT, &first->endpoint),
		RG_SPAN_ARG(first->reason));
}

int rg_candidates_select(struct rg_candidates *candidates,
			 struct rg_node_list *list,
			 const struct rg_selection_options *options)
{
	struct selection selection = {
		.options = options,
		.candidates = candidates,
		.metadata.time = options->now,
		.metadata.service = options->service,
		.metadata.refusals = selection.refusals,
		.metadata.trust = rg_verifier_get_trust(options->verifier),
	};
	int err;

	*candidates = (struct rg_candidates){ .time = options->now };
	/* Only a second usable node shows that the device had a choice. */
	while (list->count && candidates->count < MAX(options->max_count, 2)) {
		struct rg_node_list_entry *entry =
			&list->nodes[rg_get_random_below(list->count)];

		try_add_candidate(&selection, entry);
		*entry = list->nodes[--list->count];
	}
	selection.metadata.single_node = candidates->count == 1;
	if (candidates->count > options->max_count)
		rg_node_free(&candidates->nodes[--candidates->count]);
	selection.metadata.candidate_count = candidates->count;
	rg_client_metadata_encode(&candidates->client_metadata,
				  &selection.metadata);
	err = candidates->count ? 0 : set_no_candidate_error(&selection);

	for (size_t i = 0; i < selection.metadata.refusal_count; i++) {
		free((void *)selection.refusals[i].node.data);
		free((void *)selection.refusals[i].reason.data);
	}
	return err;
}

void rg_candidates_free(struct rg_candidates *candidates)
{
	for (size_t i = 0; i < candidates->count; i++)
		rg_node_free(&candidates->nodes[i]);
	rg_buf_free(&candidates->client_metadata);
}
