// SPDX-License-Identifier: Apache-2.0
/*
 * scout's entry point and polling loop. scout may block, because requests use
 * data that it fetched earlier. Calls wait only for its first list of workers.
 */
#include <stdlib.h>
#include <string.h>

#include <seccomp.h>

#include "lib/attest/bundle.h"

#include "common/process.h"
#include "scout.h"

#define POLL_INTERVAL_MS 2000
#define RETRY_INTERVAL_MS 1000

/* Proofs that must share one checkpoint, as last sent to keys. */
struct proof_group {
	struct rg_buf proofs; /* CBOR byte strings, empty for absent entries */
	size_t capacity; /* bytes that the bundle has for @proofs */
	unsigned int missing_count; /* entries that were absent */
	/* The checkpoint of @proofs if none is missing; otherwise empty. */
	struct rg_buf complete_checkpoint;
};

static struct {
	struct follower log;
	struct rg_verifier *verifier; /* NULL without a trust file */
	struct rg_ipc *keys;
	struct rg_ipc *dispatch;
	struct event *timer;
	bool proofs_requested; /* keys has sent @digests */
	uint8_t digests[RG_TLOG_ENTRY_KINDS][RG_DIGEST_SIZE];
	struct proof_group identity;
	struct proof_group releases;
} scout;

static int add_proof(struct proof_group *group, enum rg_tlog_entry_kind kind,
		     const uint8_t *digest)
{
	rg_autobuf struct rg_buf proof = { 0 };
	int err = follower_prove(&scout.log, kind, digest, &proof);

	rg_cbor_put_bytes(&group->proofs, rg_buf_to_span(&proof));
	group->missing_count += !proof.len;
	return err;
}

static int prove_identity(struct proof_group *group)
{
	return add_proof(group, RG_TLOG_ENTRY_IDENTITY,
			 scout.digests[RG_TLOG_ENTRY_IDENTITY]);
}

static int prove_releases(struct proof_group *group)
{
	const struct rg_release_set *set = &current_process.policy->releases;
	int err = 0;

	for (size_t i = RG_TLOG_ENTRY_FIRMWARE; !err && i < RG_TLOG_ENTRY_KINDS;
	     i++)
		err = add_proof(group, i, scout.digests[i]);
	for (size_t i = 0; !err && i < set->count; i++)
		err = add_proof(group, RG_TLOG_ENTRY_SOFTWARE, set->digests[i]);
	return err;
}

/*
 * Rebuilds @group at the current checkpoint, and sets *@changed if it differs.
 * The log's index is unsigned, and a cache may serve an old one. So an absent
 * entry is looked up again at every poll, and a result with more missing proofs
 * never replaces the previous one.
 */
static int refresh_group(struct proof_group *group,
			 int (*prove)(struct proof_group *), bool *changed)
{
	const struct rg_span checkpoint =
		rg_buf_to_span(&scout.log.checkpoint_bytes);
	struct proof_group candidate = { 0 };
	int err;

	if (rg_span_equal(checkpoint,
			  rg_buf_to_span(&group->complete_checkpoint)))
		return 0;
	err = prove(&candidate);
	/* An intermediary can pad a checkpoint with unknown signatures. */
	if (!err && candidate.proofs.len > group->capacity)
		err = rg_set_error(
			-EFBIG,
			"the log's proofs, of %zu bytes, would not fit in a bundle",
			candidate.proofs.len);
	if (!err && (!group->proofs.len ||
		     candidate.missing_count <= group->missing_count)) {
		*changed |= !rg_span_equal(rg_buf_to_span(&candidate.proofs),
					   rg_buf_to_span(&group->proofs));
		group->proofs.len = group->complete_checkpoint.len = 0;
		rg_buf_append(&group->proofs,
			      rg_buf_to_span(&candidate.proofs));
		group->missing_count = candidate.missing_count;
		if (!candidate.missing_count)
			rg_buf_append(&group->complete_checkpoint, checkpoint);
	}
	rg_buf_free(&candidate.proofs);
	return err;
}

static int refresh_proofs(void)
{
	rg_autobuf struct rg_buf fields = { 0 };
	bool changed = false;
	int err;

	if (!scout.proofs_requested)
		return 0;
	err = refresh_group(&scout.identity, prove_identity, &changed) ?:
		      refresh_group(&scout.releases, prove_releases, &changed);
	if (changed && scout.releases.proofs.len) {
		rg_buf_append(&fields, rg_buf_to_span(&scout.identity.proofs));
		rg_buf_append(&fields, rg_buf_to_span(&scout.releases.proofs));
		rg_ipc_send(scout.keys, RG_MSG_PROOFS, rg_buf_to_span(&fields),
			    NULL, 0);
	}
	return err;
}

/* Logs rg_get_error() unless it equals *@last_message. Returns @err != 0. */
static bool warn_once(char **last_message, int err)
{
	if (err && (!*last_message || strcmp(*last_message, rg_get_error())))
		rg_warn("%s", rg_get_error());
	free(*last_message);
	*last_message = err ? rg_strdup(rg_get_error()) : NULL;
	return err;
}

static void poll_sources(evutil_socket_t fd, short events, void *unused)
{
	static char *log_error, *worker_list_error, *proofs_error;
	const struct rg_policy *policy = current_process.policy;
	bool failed;

	failed = warn_once(&log_error,
			   follower_refresh(&scout.log, scout.verifier));
	/* Send dispatch a revision's tiles before keys binds a key to it. */
	if (scout.dispatch)
		failed |= warn_once(&worker_list_error,
				    worker_list_refresh(&scout.log, policy,
							scout.dispatch));
	failed |= warn_once(&proofs_error, refresh_proofs());
	/* The fetches blocked, so libevent's cached time is out of date. */
	event_base_update_cache_time(current_process.base);
	rg_timer_set(scout.timer,
		     failed ? RETRY_INTERVAL_MS : POLL_INTERVAL_MS);
}

static int handle_keys_message(struct rg_ipc_message *message)
{
	size_t capacity;

	if (message->type != RG_MSG_REQUEST_PROOFS || scout.proofs_requested)
		return -EPROTO;
	for (size_t i = 0; i < RG_TLOG_ENTRY_KINDS; i++)
		rg_cbor_get_fixed(&message->fields, scout.digests[i],
				  RG_DIGEST_SIZE);
	capacity = rg_cbor_get_uint(&message->fields, RG_BUNDLE_MAX);
	scout.identity.capacity = capacity / RG_TLOG_ENTRY_KINDS;
	scout.releases.capacity = capacity - scout.identity.capacity;
	scout.proofs_requested = true;
	event_active(scout.timer, EV_TIMEOUT, 0);
	return rg_cbor_get_end(&message->fields);
}

static int handle_monitor_message(struct rg_ipc_message *message)
{
	if (message->type != RG_MSG_RESEND_WORKERS)
		return -EPROTO;
	worker_list_mark_stale();
	event_active(scout.timer, EV_TIMEOUT, 0);
	return rg_cbor_get_end(&message->fields);
}

int main(void)
{
	/* openat() reads the system's CAs at the first https source. */
	static const int syscalls[] = {
		SCMP_SYS(connect),
		SCMP_SYS(openat),
		SCMP_SYS(setsockopt),
		SCMP_SYS(socket),
	};

	process_start(PROCESS_SCOUT, handle_monitor_message);
	scout.keys = process_open_ipc(PROCESS_KEYS, handle_keys_message);
	scout.dispatch = process_open_ipc(PROCESS_DISPATCH, NULL);
	scout.timer = process_new_event(poll_sources, NULL);
	if (!scout.keys || !current_process.policy->log)
		rg_die("scout requires the keys process and a 'log' in the policy");
	/* keys sends its request once, so leave it queued for a restart. */
	rg_ipc_peek_once(scout.keys);
	if (scout.dispatch && worker_list_init(RG_BRANCHES_PATH))
		rg_die("%s", rg_get_error());
	http_get_init();
	scout.verifier = rg_verifier_new(current_process.policy->trust);
	follower_init(&scout.log, current_process.policy->log);
	event_active(scout.timer, EV_TIMEOUT, 0);
	process_run(syscalls, ARRAY_SIZE(syscalls), RG_SPAN(NULL, 0));
}
