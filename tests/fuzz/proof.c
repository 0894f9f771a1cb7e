// SPDX-License-Identifier: Apache-2.0
/*
 * Fuzzes tlog-proof, checkpoint, entry and identity certificate parsing: a
 * proof must survive a round trip through rg_proof_format().
 */
#include "lib/attest/log_entry.h"
#include "lib/attest/identity.h"
#include "lib/tlog/checkpoint.h"
#include "lib/tlog/entry.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	rg_autoproof struct rg_proof proof = { 0 }, reparsed = { 0 };
	rg_autobuf struct rg_buf text = { 0 };
	uint8_t leaf[RG_DIGEST_SIZE];
	struct rg_identity identity;
	struct rg_tlog_entry entry;
	int err;

	if (rg_proof_parse(&proof, RG_SPAN(data, size)))
		return 0;
	rg_merkle_hash_leaf(leaf, rg_buf_to_span(&proof.extra));
	rg_inclusion_verify(&proof.checkpoint.revision, proof.index, leaf,
			    &proof.path);
	if (!rg_log_entry_decode(&entry, rg_buf_to_span(&proof.extra)))
		rg_identity_read(entry.certificate, &identity);

	rg_proof_format(&text, &proof);
	err = rg_proof_parse(&reparsed, rg_buf_to_span(&text));
	assert(!err && reparsed.index == proof.index);
	assert(rg_revision_equal(&reparsed.checkpoint.revision,
				 &proof.checkpoint.revision));
	return 0;
}
