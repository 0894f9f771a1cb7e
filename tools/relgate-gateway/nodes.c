// SPDX-License-Identifier: Apache-2.0
/* The table of discovered nodes: probes, advertisement and encoded lists. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lib/attest/claims.h"
#include "lib/protocol/node_list.h"
#include "lib/tlog/checkpoint.h"

#include "gateway.h"

#define PROBE_TIMEOUT_MS (10 * 1000)
/* By a node's second successful probe, other gateways have found it too. */
#define PROBES_TO_ADVERTISE 2
/* A device may still hold a list with a node that has been withdrawn. */
#define LOST_RETENTION_SECONDS 120

/* Sorted by endpoint. */
static struct node *nodes[RG_NODE_LIST_MAX_NODES];
static size_t node_count;
static SLIST_HEAD(, encoded_list) encoded_lists;
static bool has_finished_round, is_ready;

int compare_endpoints(const struct rg_endpoint *a, const struct rg_endpoint *b)
{
	return memcmp(&a->address, &b->address, sizeof(a->address)) ?:
		       a->port - b->port;
}

static int compare_to_node(const void *endpoint, const void *node)
{
	return compare_endpoints(endpoint,
				 &(*(struct node *const *)node)->endpoint);
}

struct node *nodes_find(const struct rg_endpoint *endpoint)
{
	struct node **found = bsearch(endpoint, nodes, node_count,
				      sizeof(struct node *), compare_to_node);

	return found ? *found : NULL;
}

struct node *const *nodes_get_all(size_t *count)
{
	*count = node_count;
	return nodes;
}

void encoded_list_put(struct encoded_list *encoded_list)
{
	if (!encoded_list || --encoded_list->refcount)
		return;
	rg_buf_free(&encoded_list->bytes);
	free(encoded_list->service);
	free(encoded_list);
}

static void invalidate_lists(void)
{
	struct encoded_list *encoded_list;

	while ((encoded_list = SLIST_FIRST(&encoded_lists))) {
		SLIST_REMOVE_HEAD(&encoded_lists, link);
		encoded_list_put(encoded_list);
	}
}

static bool runs_service(const struct node *node, const char *service)
{
	return node->policy &&
	       rg_policy_find_app(node->policy, rg_span_from_str(service));
}

/*
 * A node with an unreadable bundle is in every list, so that the verifier on
 * the device reports what is wrong with it.
 */
static struct encoded_list *encoded_list_new(const char *service)
{
	struct encoded_list *encoded_list = rg_zalloc(sizeof(*encoded_list));
	struct rg_node_list list = {
		.nodes =
			rg_realloc_array(NULL, node_count, sizeof(*list.nodes)),
	};

	for (size_t i = 0; i < node_count; i++) {
		const struct node *node = nodes[i];

		if (node->is_advertised &&
		    (!service || !node->policy || runs_service(node, service)))
			list.nodes[list.count++] = (struct rg_node_list_entry){
				node->endpoint, rg_buf_to_span(&node->bundle)
			};
	}
	rg_node_list_encode(&encoded_list->bytes, &list);
	rg_node_list_free(&list);
	encoded_list->service = service ? rg_strdup(service) : NULL;
	encoded_list->refcount = 1;
	SLIST_INSERT_HEAD(&encoded_lists, encoded_list, link);
	return encoded_list;
}

struct encoded_list *encoded_list_get(const char *service)
{
	struct encoded_list *encoded_list;
	bool is_known = !service;

	/* All unknown services share one list, which bounds the cache. */
	for (size_t i = 0; i < node_count && !is_known; i++)
		is_known = runs_service(nodes[i], service);
	if (!is_known)
		service = "";
	SLIST_FOREACH(encoded_list, &encoded_lists, link)
		if (service && encoded_list->service ?
			    !strcmp(service, encoded_list->service) :
			    service == encoded_list->service)
			break;
	if (!encoded_list)
		encoded_list = encoded_list_new(service);
	encoded_list->refcount++;
	return encoded_list;
}

static bool passes_probes(const struct node *node)
{
	return !node->lost_since && !node->probes_required;
}

/*
 * Whether a node that is not ejected runs @service in @role; NULL matches any.
 */
static bool has_healthy_node(const char *service, enum rg_role role,
			     uint64_t now_ms)
{
	for (size_t i = 0; i < node_count; i++) {
		const struct node *node = nodes[i];

		if (passes_probes(node) &&
		    !health_is_ejected(&node->health, now_ms) &&
		    (!service || (runs_service(node, service) &&
				  node->policy->role == role)))
			return true;
	}
	return false;
}

/*
 * Whether each of @node's services has a healthy node. If all nodes of a
 * service fail, the cause is more likely common to them, and an empty list
 * would hide both the error and the recovery from devices.
 */
static bool is_replaceable(const struct node *node, uint64_t now_ms)
{
	const struct rg_policy *policy = node->policy;

	if (!policy)
		return has_healthy_node(NULL, RG_ROLE_PROXY, now_ms);
	for (size_t i = 0; i < policy->app_count; i++)
		if (!has_healthy_node(policy->apps[i].name, policy->role,
				      now_ms))
			return false;
	return true;
}

static void update_advertisement(struct node *node)
{
	const uint64_t now_ms = get_monotonic_ms();
	const bool is_advertised = passes_probes(node) &&
				   !(health_is_ejected(&node->health, now_ms) &&
				     is_replaceable(node, now_ms));

	if (is_advertised == node->is_advertised)
		return;
	node->is_advertised = is_advertised;
	invalidate_lists();
	if (!node->error)
		rg_warn("%s is %s",
			rg_endpoint_format(RG_ADDRESS_TEXT, &node->endpoint),
			is_advertised ? "advertised" : "withdrawn");
}

void nodes_record_outcome(struct node *node, enum operation operation,
			  enum outcome outcome, uint64_t start_ms)
{
	static const char *const operation_names[OPERATION_COUNT] = {
		[OPERATION_ACCEPT] = "POST " RG_PATH_REQUEST,
		[OPERATION_NACK] = "POST " RG_PATH_NACK,
		[OPERATION_RESPONSE] = "the response to POST " RG_PATH_REQUEST,
	};

	/*
	 * Failed probes already withdraw the node, and decide when it returns.
	 */
	if (node->error &&
	    (outcome == OUTCOME_FAILURE || outcome == OUTCOME_TIMEOUT))
		return;
	if (health_record(&node->health, operation, outcome, start_ms,
			  get_monotonic_ms())) {
		free(node->ejection_reason);
		node->ejection_reason =
			rg_asprintf("ejected for %u s: %s failed: %s",
				    node->health.ejection_ms / 1000,
				    operation_names[operation], rg_get_error());
		rg_warn("%s is %s",
			rg_endpoint_format(RG_ADDRESS_TEXT, &node->endpoint),
			node->ejection_reason);
	}
	update_advertisement(node);
}

static void free_bundle(struct node *node)
{
	if (node->policy)
		rg_policy_free(node->policy);
	node->policy = NULL;
	rg_buf_free(&node->bundle);
}

/* The release proofs of a new node may be empty, so any proof will do. */
static void set_log_origin(struct node *node, const struct rg_claims *claims)
{
	memset(node->log_origin_hash, 0, sizeof(node->log_origin_hash));
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++) {
		rg_autoproof struct rg_proof proof = {};

		if (!rg_proof_parse(&proof, claims->proofs[i])) {
			rg_sha256(node->log_origin_hash,
				  proof.checkpoint.origin);
			return;
		}
	}
}

static void store_bundle(struct node *node, struct rg_span bundle)
{
	struct rg_tpm_evidence evidence;
	struct rg_claims claims;

	if (rg_span_equal(bundle, rg_buf_to_span(&node->bundle)))
		return;
	free_bundle(node);
	invalidate_lists();
	rg_buf_append(&node->bundle, bundle);
	if (rg_bundle_decode(bundle, &claims, &evidence) ||
	    rg_policy_parse(claims.policy, &node->policy))
		node->policy = NULL;
	else
		set_log_origin(node, &claims);
}

static void end_probe(struct node *node, int result)
{
	rg_autofree char *previous_error = node->error;

	node->error = result < 0 ? rg_strdup(rg_get_error()) : NULL;
	if (result < 0) {
		node->probes_required = PROBES_TO_ADVERTISE;
		/*
		 * It is restarting or draining, which explains its failed
		 * requests.
		 */
		node->health = (struct health){};
		if (!previous_error || strcmp(previous_error, node->error) != 0)
			rg_warn("%s is down: %s",
				rg_endpoint_format(RG_ADDRESS_TEXT,
						   &node->endpoint),
				node->error);
	} else {
		store_bundle(node, rg_buf_to_span(&node->probe.body));
		node->probes_required -= node->probes_required > 0;
	}
	call_close(&node->probe);
	update_advertisement(node);
}

static void on_probe(void *user_data)
{
	struct node *node = user_data;
	const int ret = call_collect(&node->probe, RG_BUNDLE_MAX);

	/*
	 * Clients can use up a node's connections and the gateway's ports, so
	 * neither failure withdraws an advertised node.
	 */
	if (ret < 0 && node->is_advertised &&
	    (call_is_busy(&node->probe) || is_local_error(ret)))
		call_close(&node->probe);
	else if (ret)
		end_probe(node, ret);
}

/* A local error, such as EMFILE, does not count against the node. */
static void start_probe(struct node *node)
{
	static const struct call_request request = {
		.path = RG_PATH_BUNDLE,
		.timeout_ms = PROBE_TIMEOUT_MS,
	};
	int err;

	if (node->probe.node || node->lost_since)
		return;
	err = call_open(&node->probe, node, &request, on_probe, node);
	if (err && !is_local_error(err))
		end_probe(node, err);
}

void nodes_probe(void)
{
	for (size_t i = 0; i < node_count; i++)
		start_probe(nodes[i]);
}

bool nodes_are_ready(void)
{
	if (is_ready || !has_finished_round)
		return is_ready;
	for (size_t i = 0; i < node_count; i++)
		if (nodes[i]->probes_required && !nodes[i]->error)
			return false;
	is_ready = true;
	return true;
}

static struct node *node_add(const struct rg_endpoint *endpoint)
{
	struct node *node;
	size_t i;

	if (node_count == ARRAY_SIZE(nodes)) {
		rg_warn("%s is left out: %zu nodes is the limit",
			rg_endpoint_format(RG_ADDRESS_TEXT, endpoint),
			node_count);
		return NULL;
	}
	node = rg_zalloc(sizeof(*node));
	node->endpoint = *endpoint;
	for (i = 0; i < ARRAY_SIZE(node->attempts); i++)
		TAILQ_INIT(&node->attempts[i].pending);
	node->probes_required = has_finished_round ? PROBES_TO_ADVERTISE : 1;
	for (i = node_count++;
	     i && compare_endpoints(endpoint, &nodes[i - 1]->endpoint) < 0; i--)
		nodes[i] = nodes[i - 1];
	nodes[i] = node;
	start_probe(node);
	return node;
}

void nodes_mark_found(const struct rg_endpoint *endpoint)
{
	struct node *node = nodes_find(endpoint) ?: node_add(endpoint);

	if (!node)
		return;
	if (node->lost_since)
		node->probes_required = PROBES_TO_ADVERTISE;
	node->found = true;
	node->lost_since = 0;
}

void nodes_end_round(bool is_complete)
{
	const time_t now = time(NULL);
	size_t kept_count = 0;

	has_finished_round = true;
	for (size_t i = 0; i < node_count; i++) {
		struct node *node = nodes[i];

		if (!node->found && !node->lost_since &&
		    (is_complete || node->error))
			node->lost_since = now;
		node->found = false;
		update_advertisement(node);
		if (!node->lost_since || node->call_count ||
		    now - node->lost_since < LOST_RETENTION_SECONDS) {
			nodes[kept_count++] = node;
			continue;
		}
		free_bundle(node);
		free(node->error);
		free(node->ejection_reason);
		free(node);
	}
	node_count = kept_count;
}

static const char *get_error(const struct node *node)
{
	if (node->lost_since)
		return "discovery no longer finds it";
	return health_is_ejected(&node->health, get_monotonic_ms()) ?
		       node->ejection_reason :
		       node->error;
}

void nodes_format_json(struct rg_buf *out)
{
	json_auto_t *list = json_array();
	rg_autofree char *text = NULL;

	for (size_t i = 0; i < node_count; i++) {
		const struct node *node = nodes[i];

		json_array_append_new(
			list, json_pack("{ss sb si ss?}", "address",
					rg_endpoint_format(RG_ADDRESS_TEXT,
							   &node->endpoint),
					"offered", node->is_advertised,
					"streams", node->stream_count, "error",
					get_error(node)));
	}
	text = json_dumps(list, JSON_INDENT(2) | JSON_ENSURE_ASCII);
	rg_buf_printf(out, "%s\n", text);
}
