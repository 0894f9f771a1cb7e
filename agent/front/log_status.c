// SPDX-License-Identifier: Apache-2.0
/*
 * Checks that the log proofs in the newest bundle would satisfy a verifier. The
 * result affects only availability: each reader verifies the bundle in full.
 */
#include "lib/attest/log_entry.h"
#include "lib/base/text.h"
#include "lib/protocol/channel.h"
#include "lib/tlog/checkpoint.h"

#include "common/process.h"
#include "log_status.h"

/* 0 for an entry that has no proof. */
static uint64_t entry_expiries[RG_TLOG_ENTRY_KINDS];
/* Expiry of the cosignatures; UINT64_MAX if the policy has no trust file. */
static uint64_t quorum_expiry;
/*
 * The first of the policy's releases that has no proof; if none, their count.
 */
static size_t unlogged_release_index;

void log_status_update(const struct rg_claims *claims)
{
	static struct rg_verifier *verifier;
	const struct rg_trust *trust = current_process.policy->trust;

	if (!verifier)
		verifier = rg_verifier_new(trust);
	quorum_expiry = UINT64_MAX;
	for (int kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++) {
		rg_autoproof struct rg_proof proof = { 0 };
		struct rg_tlog_entry entry;
		uint64_t expiry;

		entry_expiries[kind] = 0;
		if (rg_proof_parse(&proof, claims->proofs[kind]) ||
		    rg_log_entry_decode(&entry, rg_buf_to_span(&proof.extra)))
			continue;
		entry_expiries[kind] = entry.expires;
		if (trust &&
		    !rg_verifier_check_checkpoint(verifier, &proof.checkpoint,
						  &expiry) &&
		    expiry < quorum_expiry)
			quorum_expiry = expiry;
	}
	unlogged_release_index = 0;
	while (unlogged_release_index < claims->release_count &&
	       claims->proofs[RG_TLOG_ENTRY_KINDS + unlogged_release_index].len)
		unlogged_release_index++;
}

uint64_t log_status_get_expiry(enum rg_tlog_entry_kind kind)
{
	return entry_expiries[kind];
}

int log_status_check(uint64_t now)
{
	static const char *const fixes[RG_TLOG_ENTRY_KINDS] = {
		[RG_TLOG_ENTRY_IDENTITY] = "enrol the machine",
		[RG_TLOG_ENTRY_FIRMWARE] =
			"publish it from the bundle at " RG_PATH_EVIDENCE,
		[RG_TLOG_ENTRY_SOFTWARE] = "publish the image's release",
	};
	const struct rg_release_set *releases =
		&current_process.policy->releases;

	for (int kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++) {
		if (!entry_expiries[kind])
			return rg_set_error(
				-ENOENT,
				"the node's %s is not in the log at %s, or the log is unreachable: %s",
				rg_tlog_entry_get_kind_title(kind),
				current_process.policy->log, fixes[kind]);
		if (now >= entry_expiries[kind])
			return rg_set_error(
				-EKEYEXPIRED,
				"the log entry of this node's %s expired at %s: renew it",
				rg_tlog_entry_get_kind_title(kind),
				RG_TIME_TEXT(entry_expiries[kind]));
	}
	if (unlogged_release_index < releases->count)
		return rg_set_error(
			-ENOENT,
			"software:%s, in the policy's 'releases', is not in the log: publish it",
			RG_HEX(releases->digests[unlogged_release_index]));
	if (now >= quorum_expiry)
		return rg_set_error(
			-EKEYEXPIRED,
			"the cosignatures on the log's checkpoint expired at %s: have the witnesses cosign it",
			RG_TIME_TEXT(quorum_expiry));
	return 0;
}
