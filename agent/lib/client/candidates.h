/* SPDX-License-Identifier: Apache-2.0 */
/* Selects a request's candidates from a gateway's untrusted list of nodes. */
#ifndef RELGATE_CLIENT_CANDIDATES_H
#define RELGATE_CLIENT_CANDIDATES_H

#include "checkpoint_store.h"
#include "lib/protocol/channel.h"
#include "lib/protocol/node_list.h"

struct rg_selection_options {
	struct rg_verifier *verifier;
	/* Checks each node's checkpoints. The caller saves it afterwards. */
	struct rg_checkpoint_store *store;
	const char *service;
	uint64_t now; /* Unix time */
	size_t max_count; /* 1 to RG_MAX_CANDIDATES */
	bool requires_proxy; /* for a request with a bypass */
};

/* Distinct, validated nodes that run the service. */
struct rg_candidates {
	struct rg_node nodes[RG_MAX_CANDIDATES];
	struct rg_endpoint endpoints[RG_MAX_CANDIDATES];
	size_t count;
	uint64_t time; /* at which they were validated */
	/* Their bundles and the refused nodes, encoded for the report. */
	struct rg_buf client_metadata;
};

/**
 * rg_candidates_select() - validate nodes in random order until enough pass
 * @candidates: receives the result; call rg_candidates_free() even on failure
 * @list: the gateway's nodes; each entry that is examined is removed
 * @options: the requirements
 *
 * Return: 0 if at least one node passed; -ENOENT if no listed node runs the
 * service; or -EKEYREJECTED, with the reason for the first refusal.
 */
int rg_candidates_select(struct rg_candidates *candidates,
			 struct rg_node_list *list,
			 const struct rg_selection_options *options);

/**
 * rg_candidates_free() - free the nodes and the client metadata
 * @candidates: zeroed, or from rg_candidates_select()
 */
void rg_candidates_free(struct rg_candidates *candidates);

#endif
