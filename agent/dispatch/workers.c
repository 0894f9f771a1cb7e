// SPDX-License-Identifier: Apache-2.0
/*
 * The list of advertised workers. A bundle is verified once, when it arrives,
 * and is checked against the request's requirements on every use.
 */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lib/tlog/tiles.h"

#include "dispatch.h"

#define MAX_WORKERS 4096
#define MAX_PREVIOUS_BUNDLES 4
/* The gateway controls the list, and must not be able to flood a report. */
#define MAX_REFUSALS_RECORDED 16
/* scout may first wait 10 s for the log, and as long for each gateway. */
#define FIRST_LIST_TIMEOUT_MS 30000

struct worker_list {
	struct worker *workers[MAX_WORKERS];
	/* The gateway or member that listed each worker. */
	size_t sources[MAX_WORKERS];
	size_t count;
	struct rg_tiles tiles; /* for revision proofs */
};

/* What one request's REL already contains, so that it is not repeated. */
struct request_state {
	struct rg_buf digests; /* one for each attestation event */
	unsigned int refusal_count;
	/* Digest pairs: a leader's bundle, and its last member entries. */
	struct rg_buf member_digests;
};

/* Calls use current_list, while scout's messages build next_list. */
static struct worker_list current_list, next_list;
/*
 * Set between a list's BEGIN and END. The IPC socket outlives scout and
 * dispatch, so a restart of either can lose the start or the end of a list.
 */
static bool is_receiving;
static struct event *first_list_timer; /* pending until the first list */

void worker_put(struct worker *worker)
{
	if (!worker || --worker->refcount)
		return;
	worker_put(worker->previous);
	rg_node_free(&worker->node);
	rg_buf_free(&worker->bundle);
	for (size_t i = 0; i < ARRAY_SIZE(worker->revision_proofs); i++)
		rg_buf_free(&worker->revision_proofs[i].bytes);
	free(worker->refusal);
	free(worker);
}

static bool has_endpoint(const struct worker *worker,
			 const struct rg_endpoint *endpoint)
{
	return IN6_ARE_ADDR_EQUAL(&worker->endpoint.address,
				  &endpoint->address) &&
	       worker->endpoint.port == endpoint->port;
}

static bool have_same_log_entries(const struct rg_node *a,
				  const struct rg_node *b)
{
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++)
		if (a->logged[i].index != b->logged[i].index)
			return false;
	return true;
}

/*
 * A renewed log entry is not in the revisions of this proxy's older request
 * keys, so their requests need the worker's previous bundle. A different
 * signing key means that the worker restarted, and then its old bundles are
 * useless.
 */
static void link_previous_bundle(struct worker *worker)
{
	struct worker *last = worker;

	for (size_t i = 0; !worker->previous && i < current_list.count; i++) {
		struct worker *old = current_list.workers[i];

		if (!old->refusal && has_endpoint(old, &worker->endpoint) &&
		    !memcmp(old->node.signing_key, worker->node.signing_key,
			    RG_POINT_SIZE))
			worker->previous = have_same_log_entries(
						   &old->node, &worker->node) ?
						   old->previous :
						   old;
	}
	if (worker->previous)
		worker->previous->refcount++;
	for (int i = 0; last->previous && i < MAX_PREVIOUS_BUNDLES; i++)
		last = last->previous;
	worker_put(last->previous);
	last->previous = NULL;
}

/* Returns a new reference, even if @bundle does not verify. */
static struct worker *find_or_verify_worker(const struct rg_endpoint *endpoint,
					    struct rg_span bundle)
{
	uint8_t digest[RG_DIGEST_SIZE];
	struct worker *worker;

	rg_sha256(digest, bundle);
	for (size_t i = 0; i < current_list.count; i++) {
		worker = current_list.workers[i];
		if (!memcmp(worker->digest, digest, sizeof(digest)) &&
		    has_endpoint(worker, endpoint)) {
			worker->refcount++;
			return worker;
		}
	}
	worker = rg_zalloc(sizeof(*worker));
	worker->refcount = 1;
	worker->endpoint = *endpoint;
	memcpy(worker->digest, digest, sizeof(digest));
	rg_buf_append(&worker->bundle, bundle);
	if (!current_process.policy->trust)
		worker->refusal = rg_strdup(
			"trust: the proxy's policy has no trust anchors");
	else if (rg_bundle_verify(rg_buf_to_span(&worker->bundle),
				  get_node_verifier(), &worker->node))
		worker->refusal = rg_strdup(rg_get_error());
	else
		link_previous_bundle(worker);
	return worker;
}

static void clear_workers(struct worker_list *list)
{
	while (list->count)
		worker_put(list->workers[--list->count]);
}

/* Takes over the reference to @worker. */
static void append_worker(struct worker_list *list, struct worker *worker,
			  size_t source)
{
	list->sources[list->count] = source;
	list->workers[list->count++] = worker;
}

static int begin_list(void)
{
	clear_workers(&next_list);
	rg_tiles_free(&next_list.tiles);
	is_receiving = true;
	return 0;
}

/* Copies one source's workers to the next list, if scout could not reach it. */
static int retain_source_workers(struct rg_cbor_reader *in)
{
	const size_t source = rg_cbor_get_uint(in, SIZE_MAX);

	for (size_t i = 0;
	     i < current_list.count && next_list.count < MAX_WORKERS; i++) {
		if (current_list.sources[i] != source)
			continue;
		current_list.workers[i]->refcount++;
		append_worker(&next_list, current_list.workers[i], source);
	}
	return rg_cbor_get_end(in);
}

static int add_worker(struct rg_cbor_reader *in)
{
	const size_t source = rg_cbor_get_uint(in, SIZE_MAX);
	struct rg_endpoint endpoint;
	struct rg_span bundle;

	rg_cbor_get_fixed(in, &endpoint.address, sizeof(endpoint.address));
	endpoint.port = rg_cbor_get_uint(in, UINT16_MAX);
	bundle = rg_cbor_get_bytes(in);
	if (!rg_cbor_get_end(in) && next_list.count < MAX_WORKERS)
		append_worker(&next_list,
			      find_or_verify_worker(&endpoint, bundle), source);
	return in->error;
}

static int add_tile(struct rg_cbor_reader *in)
{
	const unsigned int level = rg_cbor_get_uint(in, RG_TILE_LEVELS - 1);
	const uint64_t index = rg_cbor_get_uint(in, UINT64_MAX);
	const struct rg_span hashes = rg_cbor_get_bytes(in);

	if (rg_cbor_get_end(in))
		return in->error;
	return rg_tiles_put(&next_list.tiles, level, index, hashes);
}

static void resume_calls(evutil_socket_t fd, short events, void *unused)
{
	egress_advance_clients();
}

bool workers_are_pending(void)
{
	return evtimer_pending(first_list_timer, NULL);
}

static int end_list(void)
{
	if (!is_receiving)
		return 0;
	is_receiving = false;
	if (next_list.tiles.count) {
		rg_tiles_free(&current_list.tiles);
		current_list.tiles = next_list.tiles;
		rg_tiles_init_reader(&next_list.tiles, NULL, NULL);
	}
	clear_workers(&current_list);
	while (next_list.count) {
		next_list.count--;
		append_worker(&current_list, next_list.workers[next_list.count],
			      next_list.sources[next_list.count]);
	}
	if (workers_are_pending()) {
		evtimer_del(first_list_timer);
		egress_advance_clients();
	}
	return 0;
}

struct rg_verifier *get_node_verifier(void)
{
	static struct rg_verifier *verifier;

	if (!verifier)
		verifier = rg_verifier_new(current_process.policy->trust);
	return verifier;
}

void workers_init(void)
{
	first_list_timer = process_new_event(resume_calls, NULL);
	if (current_process.state == RELGATE_STATE_SEALED)
		rg_timer_set(first_list_timer, FIRST_LIST_TIMEOUT_MS);
	rg_tiles_init_reader(&current_list.tiles, NULL, NULL);
	rg_tiles_init_reader(&next_list.tiles, NULL, NULL);
}

int workers_handle_message(struct rg_ipc_message *message)
{
	switch (message->type) {
	case RG_MSG_WORKERS_BEGIN:
		return begin_list();
	case RG_MSG_WORKERS_KEEP:
		return retain_source_workers(&message->fields);
	case RG_MSG_WORKER:
		return add_worker(&message->fields);
	case RG_MSG_TILE:
		return add_tile(&message->fields);
	case RG_MSG_WORKERS_END:
		return end_list();
	default:
		return -EPROTO;
	}
}

uint64_t workers_get_time(const struct egress_request *request)
{
	const uint64_t local_time = time(NULL);

	return local_time > request->time ? local_time : request->time;
}

void workers_release_request(struct egress_request *request)
{
	struct request_state *state = request->state;

	if (!state)
		return;
	rg_buf_free(&state->digests);
	rg_buf_free(&state->member_digests);
	free(state);
}

bool workers_update_members(struct egress_request *request,
			    const struct worker *leader, struct rg_span entries)
{
	struct request_state *state = request->state;
	struct rg_buf *pairs = &state->member_digests;
	uint8_t pair[2 * RG_DIGEST_SIZE];

	memcpy(pair, leader->digest, RG_DIGEST_SIZE);
	rg_sha256(pair + RG_DIGEST_SIZE, entries);
	for (size_t offset = 0; offset < pairs->len; offset += sizeof(pair)) {
		uint8_t *stored_pair = pairs->data + offset;

		if (!memcmp(stored_pair, pair, sizeof(pair)))
			return false;
		if (!memcmp(stored_pair, pair, RG_DIGEST_SIZE)) {
			memcpy(stored_pair, pair, sizeof(pair));
			return true;
		}
	}
	rg_buf_append(pairs, RG_SPAN_OF(pair));
	return true;
}

/* Cached for each revision. A proof that lacked a tile is built again. */
static struct rg_span get_revision_proof(struct worker *worker,
					 const struct rg_revision *revision)
{
	struct cached_revision_proof *proof =
		&worker->revision_proofs[revision->size %
					 ARRAY_SIZE(worker->revision_proofs)];

	if (!rg_revision_equal(&proof->revision, revision)) {
		rg_buf_free(&proof->bytes);
		proof->revision = *revision;
		if (rg_revision_proof_build(&proof->bytes,
					    &current_list.tiles.tree,
					    worker->node.logged, revision))
			proof->revision.size = 0;
	}
	return rg_buf_to_span(&proof->bytes);
}

/*
 * Adds an attestation event to the REL, unless it has an equal one. If @refusal
 * is NULL, the event includes the bundle.
 */
static void record_attestation(struct egress_request *request,
			       struct worker *worker, const char *service,
			       const char *refusal,
			       const struct rg_bypass *bypass)
{
	struct rg_rel_event event = { .kind = RG_EVENT_ATTESTATION };
	const uint8_t refused = refusal != NULL;
	const struct rg_span parts[] = {
		RG_SPAN_OF(worker->digest),
		RG_SPAN_OF(worker->endpoint.address.s6_addr),
		RG_SPAN(&worker->endpoint.port, sizeof(worker->endpoint.port)),
		RG_SPAN(&refused, 1),
		RG_SPAN_OF(bypass->nonce),
		rg_span_from_str(service)
	};
	uint8_t digest[RG_DIGEST_SIZE];
	struct request_state *state;

	if (!request->state)
		request->state = rg_zalloc(sizeof(*state));
	state = request->state;
	if (refused && state->refusal_count == MAX_REFUSALS_RECORDED)
		return;
	rg_sha256_parts(digest, parts, ARRAY_SIZE(parts));
	for (size_t offset = 0; offset < state->digests.len;
	     offset += sizeof(digest))
		if (!memcmp(state->digests.data + offset, digest,
			    sizeof(digest)))
			return;
	rg_buf_append(&state->digests, RG_SPAN_OF(digest));
	state->refusal_count += refused;

	event.attestation.node = rg_span_from_str(worker->node.name);
	event.attestation.service = rg_span_from_str(service);
	event.attestation.endpoint = worker->endpoint;
	memcpy(event.attestation.release, worker->node.software_release,
	       RG_DIGEST_SIZE);
	memcpy(event.attestation.bundle_digest, worker->digest, RG_DIGEST_SIZE);
	if (refused) {
		event.attestation.refusal = rg_span_from_str(refusal);
	} else {
		event.attestation.bundle = rg_buf_to_span(&worker->bundle);
		event.attestation.revision_proof =
			get_revision_proof(worker, &request->revision);
		/* A report may be shared, so the keys stay zeros. */
		event.attestation.bypass.directions = bypass->directions;
		memcpy(event.attestation.bypass.nonce, bypass->nonce,
		       sizeof(bypass->nonce));
	}
	egress_record_event(request, &event);
	if (event.attestation.bypass.directions)
		egress_send_route(request, &worker->endpoint, bypass);
}

void workers_record_refusal(struct egress_request *request,
			    struct worker *worker, const char *service,
			    const char *reason)
{
	record_attestation(request, worker, service, reason,
			   &(struct rg_bypass){ 0 });
}

static bool has_endpoint_in_set(const struct worker *worker,
				const struct endpoint_set *set)
{
	for (size_t i = 0; i < set->count; i++)
		if (has_endpoint(worker, &set->endpoints[i]))
			return true;
	return false;
}

/*
 * A node whose policy lacks @service is skipped, and not recorded. One whose
 * policy is unknown counts as a candidate, so that its refusal is recorded.
 */
static bool may_run_service(const struct worker *worker, const char *service)
{
	return !worker->node.policy ||
	       rg_policy_find_app(worker->node.policy,
				  rg_span_from_str(service));
}

int worker_check_requirements(struct worker *worker,
			      struct rg_node_requirements requirements)
{
	if (worker->refusal)
		return rg_set_error(-EKEYREJECTED, "%s", worker->refusal);
	requirements.revision_proof =
		get_revision_proof(worker, requirements.trusted_revision);
	return rg_node_check_requirements(
		&worker->node, current_process.policy->trust, &requirements);
}

struct worker *workers_find_by_endpoint(const struct rg_endpoint *endpoint)
{
	for (size_t i = 0; i < current_list.count; i++)
		if (has_endpoint(current_list.workers[i], endpoint))
			return current_list.workers[i];
	return NULL;
}

/*
 * Returns the newest of @worker's bundles that meets @requirements, or NULL
 * with the newest bundle's error.
 */
static struct worker *
find_valid_bundle(struct worker *worker,
		  const struct rg_node_requirements *requirements)
{
	rg_autofree char *first_error = NULL;

	for (; worker; worker = worker->previous) {
		if (!worker_check_requirements(worker, *requirements))
			return worker;
		first_error = first_error ?: rg_strdup(rg_get_error());
	}
	rg_set_error(-EKEYREJECTED, "%s", first_error);
	return NULL;
}

struct worker *workers_choose(struct egress_request *request,
			      const char *service,
			      const struct rg_bypass *bypass,
			      const struct endpoint_set *excluded)
{
	const struct rg_node_requirements requirements = {
		.now = workers_get_time(request),
		.service = service,
		.trusted_revision = &request->revision,
		.releases = &current_process.policy->releases,
	};
	struct worker *chosen = NULL;
	uint32_t valid_count = 0;

	/*
	 * The loop picks one valid worker by reservoir sampling. Each invalid
	 * worker replaces this default error message.
	 */
	rg_set_error(-ENOENT, "the gateway lists none");
	for (size_t i = 0; i < current_list.count; i++) {
		struct worker *worker = current_list.workers[i], *valid_bundle;

		if (!may_run_service(worker, service) ||
		    has_endpoint_in_set(worker, excluded))
			continue;
		valid_bundle = find_valid_bundle(worker, &requirements);
		if (!valid_bundle)
			workers_record_refusal(request, worker, service,
					       rg_get_error());
		else if (!valid_count++ || !rg_get_random_below(valid_count))
			chosen = valid_bundle;
	}
	if (!chosen) {
		rg_prefix_error(-ENOENT, "no valid worker runs %s", service);
		return NULL;
	}
	record_attestation(request, chosen, service, NULL, bypass);
	chosen->refcount++;
	return chosen;
}
