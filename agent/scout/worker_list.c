// SPDX-License-Identifier: Apache-2.0
/*
 * Sends dispatch the advertised workers' bundles, with every log tile that it
 * could need to prove their revisions consistent with a request's. dispatch
 * therefore never requests anything, and scout learns nothing about requests.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "lib/attest/claims.h"
#include "lib/protocol/channel.h"
#include "lib/protocol/node_list.h"

#include "scout.h"

#define GATEWAY_TIMEOUT_MS 10000
#define MEMBER_TIMEOUT_MS 3000
/* Exceeds the lifetime of a request key, whether this node's or a worker's. */
#define BRANCH_LIFETIME_SECONDS ((time_t)2 * 60 * 60)
#define BRANCHES_MAX 4096

/*
 * The tiles on the path from one level-0 tile to the root. A proof about a leaf
 * needs only its branch and the tiles on the log's right edge.
 */
struct branch {
	uint64_t index; /* of the level-0 tile */
	time_t expiry_time; /* monotonic seconds */
};

/* Mapped from a file, because request keys outlive a restart of scout. */
static struct {
	size_t count;
	struct branch items[BRANCHES_MAX];
} * branches;

static struct {
	struct rg_buf *source_lists; /* each source's last valid list */
	uint64_t log_size; /* at the last send_update() */
	bool stale; /* dispatch needs an update */
} worker_list;

int worker_list_init(const char *path)
{
	rg_autoclose int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

	if (fd < 0 || ftruncate(fd, sizeof(*branches)))
		return rg_set_system_error("cannot open %s", path);
	branches = mmap(NULL, sizeof(*branches), PROT_READ | PROT_WRITE,
			MAP_SHARED, fd, 0);
	if (branches == MAP_FAILED)
		return rg_set_system_error("cannot map %s", path);
	if (branches->count > BRANCHES_MAX)
		branches->count = 0;
	worker_list.stale = true;
	return 0;
}

/*
 * Adds @leaf's branch or extends its lifetime. If the table is full, evicts the
 * least recently used branch.
 */
static void retain_branch(uint64_t leaf)
{
	const struct branch needed = { leaf / RG_TILE_WIDTH,
				       rg_get_monotonic_seconds() +
					       BRANCH_LIFETIME_SECONDS };
	struct branch *oldest = branches->items;

	for (size_t i = 0; i < branches->count; i++) {
		struct branch *branch = &branches->items[i];

		if (branch->index == needed.index) {
			*branch = needed;
			return;
		}
		if (branch->expiry_time < oldest->expiry_time)
			oldest = branch;
	}
	if (branches->count < BRANCHES_MAX)
		oldest = &branches->items[branches->count++];
	*oldest = needed;
	worker_list.stale = true;
}

static void replace_list(struct rg_buf *list, struct rg_span new_list)
{
	if (rg_span_equal(new_list, rg_buf_to_span(list)))
		return;
	list->len = 0;
	rg_buf_append(list, new_list);
	worker_list.stale = true;
}

/*
 * On failure @list is unchanged, so an unreachable gateway's workers stay
 * advertised until their bundles expire.
 */
static int fetch_gateway_list(const char *gateway, struct rg_buf *list)
{
	rg_autofree char *url = rg_asprintf("%sv1/bundles", gateway);
	rg_autobuf struct rg_buf new_list = { 0 };
	struct rg_node_list node_list;
	int err =
		http_get(url, RG_NODE_LIST_MAX, GATEWAY_TIMEOUT_MS, &new_list);

	if (err ||
	    rg_span_equal(rg_buf_to_span(&new_list), rg_buf_to_span(list)))
		return err;
	err = rg_node_list_decode(&node_list, rg_buf_to_span(&new_list));
	if (err)
		return rg_prefix_error(err, "%s", url);
	rg_node_list_free(&node_list);
	replace_list(list, rg_buf_to_span(&new_list));
	return 0;
}

/* Fetches an ensemble member's bundle, and stores it as a one-entry @list. */
static int fetch_member(const struct rg_endpoint *endpoint, struct rg_buf *list)
{
	rg_autofree char *url =
		rg_asprintf("http://%s" RG_PATH_EVIDENCE,
			    rg_endpoint_format(RG_ADDRESS_TEXT, endpoint));
	rg_autobuf struct rg_buf bundle = { 0 }, new_list = { 0 };
	const int err =
		http_get(url, RG_BUNDLE_MAX, MEMBER_TIMEOUT_MS, &bundle);
	struct rg_node_list_entry member = { *endpoint,
					     rg_buf_to_span(&bundle) };

	if (err)
		return err;
	rg_node_list_encode(&new_list, &(struct rg_node_list){ &member, 1 });
	replace_list(list, rg_buf_to_span(&new_list));
	return 0;
}

/*
 * Retains the branches of each proof's leaf, and of its checkpoint's last leaf.
 * @bundle is unverified, so those indexes are checked against @log_size.
 */
static void retain_bundle_branches(struct rg_span bundle, uint64_t log_size)
{
	struct rg_tpm_evidence tpm;
	struct rg_claims claims;

	if (rg_bundle_decode(bundle, &claims, &tpm))
		return;
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++) {
		rg_autoproof struct rg_proof proof = { 0 };

		if (rg_proof_parse(&proof, claims.proofs[i]))
			continue;
		if (proof.index < log_size)
			retain_branch(proof.index);
		if (proof.checkpoint.revision.size - 1 < log_size)
			retain_branch(proof.checkpoint.revision.size - 1);
	}
}

static void send_workers(size_t source, uint64_t log_size,
			 struct rg_ipc *dispatch)
{
	const struct rg_span list =
		rg_buf_to_span(&worker_list.source_lists[source]);
	struct rg_node_list node_list;

	/* Keep any list that an earlier scout got from this source. */
	if (!list.len)
		rg_ipc_send_uint(dispatch, RG_MSG_WORKERS_KEEP, source);
	if (!list.len || rg_node_list_decode(&node_list, list))
		return;
	for (size_t i = 0; i < node_list.count; i++) {
		const struct rg_node_list_entry *node = &node_list.nodes[i];
		rg_autobuf struct rg_buf fields = { 0 };

		rg_cbor_put_uint(&fields, source);
		rg_cbor_put_bytes(&fields,
				  RG_SPAN_OF(node->endpoint.address.s6_addr));
		rg_cbor_put_uint(&fields, node->endpoint.port);
		rg_cbor_put_bytes(&fields, node->bundle);
		rg_ipc_send(dispatch, RG_MSG_WORKER, rg_buf_to_span(&fields),
			    NULL, 0);
		retain_bundle_branches(node->bundle, log_size);
	}
	rg_node_list_free(&node_list);
}

/*
 * Drops expired branches, and leaves exactly the needed tiles in the cache.
 * After an error the cache is empty.
 */
static int load_branches(struct follower *log)
{
	int err = log->checkpoint_bytes.len ?
			  rg_tiles_check_edge(&log->tiles,
					      &log->checkpoint.revision) :
			  0;
	const time_t now = rg_get_monotonic_seconds();

	for (size_t i = branches->count; !err && i--;) {
		if (branches->items[i].expiry_time < now)
			branches->items[i] = branches->items[--branches->count];
		else
			err = rg_tiles_check_branch(&log->tiles,
						    branches->items[i].index);
	}
	if (err)
		rg_tiles_free(&log->tiles);
	rg_tiles_evict_unused(&log->tiles);
	return err;
}

static void send_tiles(const struct rg_tiles *tiles, struct rg_ipc *dispatch)
{
	for (size_t i = 0; i < tiles->count; i++) {
		const struct rg_tile *tile = &tiles->cache[i];
		rg_autobuf struct rg_buf fields = { 0 };

		rg_cbor_put_uint(&fields, tile->level);
		rg_cbor_put_uint(&fields, tile->index);
		rg_cbor_put_bytes(&fields, rg_buf_to_span(&tile->hashes));
		rg_ipc_send(dispatch, RG_MSG_TILE, rg_buf_to_span(&fields),
			    NULL, 0);
	}
}

/* Sends dispatch the complete list of workers, and the tiles. */
static int send_update(struct follower *log, size_t list_count,
		       struct rg_ipc *dispatch)
{
	int err;

	rg_ipc_send(dispatch, RG_MSG_WORKERS_BEGIN, RG_SPAN(NULL, 0), NULL, 0);
	for (size_t i = 0; i < list_count; i++)
		send_workers(i, log->tiles.size, dispatch);
	err = load_branches(log);
	/* If no tile is sent, dispatch keeps its current tiles. */
	send_tiles(&log->tiles, dispatch);
	rg_ipc_send(dispatch, RG_MSG_WORKERS_END, RG_SPAN(NULL, 0), NULL, 0);
	worker_list.log_size = log->tiles.size;
	worker_list.stale = err != 0;
	return err;
}

void worker_list_mark_stale(void)
{
	worker_list.stale = true;
}

int worker_list_refresh(struct follower *log, const struct rg_policy *policy,
			struct rg_ipc *dispatch)
{
	const struct rg_ensemble *ensemble = &policy->ensemble;
	const size_t count = ensemble->size ?: policy->gateways.count;
	int err = 0;

	/* A request key may be bound to this revision. */
	if (log->tiles.size)
		retain_branch(log->tiles.size - 1);
	if (!worker_list.source_lists)
		worker_list.source_lists =
			rg_zalloc(count * sizeof(*worker_list.source_lists));
	for (size_t i = 0; i < count; i++) {
		struct rg_buf *list = &worker_list.source_lists[i];
		const int result =
			ensemble->size ?
				fetch_member(&ensemble->members[i], list) :
				fetch_gateway_list(policy->gateways.items[i],
						   list);

		err = result ?: err;
	}
	if ((worker_list.stale || worker_list.log_size != log->tiles.size) &&
	    !rg_ipc_get_queued_size(dispatch))
		err = send_update(log, count, dispatch) ?: err;
	return err;
}
