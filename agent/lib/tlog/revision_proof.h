/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Revision proofs: show that a worker's log entries are also in the revision
 * that a proxy trusts, when the worker's bundle proves them at another
 * revision. The CDDL and the reports call such a proof a "bridge".
 */
#ifndef RELGATE_TLOG_REVISION_PROOF_H
#define RELGATE_TLOG_REVISION_PROOF_H

#include "entry.h"
#include "merkle.h"

/* The position of an entry, as one of a bundle's inclusion proofs shows it. */
struct rg_log_inclusion {
	struct rg_revision revision;
	uint64_t index;
	uint8_t leaf[RG_DIGEST_SIZE];
};

/**
 * rg_revision_proof_build() - append a revision proof
 * @proof: the output buffer; nothing is appended if no hash is needed
 * @tree: the log's hashes
 * @inclusions: the worker's entries, indexed by kind
 * @trusted: the revision to prove the entries in
 *
 * An entry that is proved at an older revision than @trusted gets a consistency
 * proof, and one proved at a newer revision gets a new inclusion proof. A path
 * that @tree cannot supply is left empty, so that rg_revision_proof_verify()
 * names its entry.
 *
 * Return: 0, or the first error of @tree.
 */
int rg_revision_proof_build(
	struct rg_buf *proof, struct rg_tree *tree,
	const struct rg_log_inclusion inclusions[RG_TLOG_ENTRY_KINDS],
	const struct rg_revision *trusted);

/**
 * rg_revision_proof_verify() - verify that every entry is in a revision
 * @proof: untrusted; may be empty
 * @inclusions: the worker's verified entries, indexed by kind
 * @trusted: the revision that must contain them
 *
 * Return: 0, -EACCES, or for a malformed @proof -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_revision_proof_verify(
	struct rg_span proof,
	const struct rg_log_inclusion inclusions[RG_TLOG_ENTRY_KINDS],
	const struct rg_revision *trusted);

#endif
