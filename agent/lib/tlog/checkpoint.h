/* SPDX-License-Identifier: Apache-2.0 */
/*
 * C2SP checkpoints (a log's signed size and root), and tlog-proof files (an
 * inclusion proof followed by a checkpoint).
 */
#ifndef RELGATE_TLOG_CHECKPOINT_H
#define RELGATE_TLOG_CHECKPOINT_H

#include "merkle.h"
#include "note.h"

#define RG_CHECKPOINT_NAME "checkpoint"
/* How long a cosignature counts towards the quorum, in seconds. */
#define RG_COSIGNATURE_LIFETIME (7 * 24 * 60 * 60)

/* The signers that make a checkpoint valid, as C2SP verifier keys. */
struct rg_log_anchors {
	char *key; /* the log's */
	char **witnesses;
	size_t witness_count;
	unsigned int quorum; /* how many of @witnesses must cosign */
};

/* The spans point into the bytes given to rg_checkpoint_parse(). */
struct rg_checkpoint {
	struct rg_span signed_note; /* all of those bytes */
	struct rg_note note;
	struct rg_span origin; /* the log's name */
	struct rg_revision revision;
};

/**
 * rg_checkpoint_parse() - parse a checkpoint without verifying its signatures
 * @checkpoint: receives the result
 * @bytes: the signed note, which must outlive @checkpoint
 *
 * Return: 0 or -EBADMSG.
 */
int rg_checkpoint_parse(struct rg_checkpoint *checkpoint, struct rg_span bytes);

/**
 * rg_checkpoint_sign() - append a signed checkpoint
 * @out: the output buffer
 * @revision: the size and root to sign
 * @key: the log's signing key, whose name is the origin
 */
void rg_checkpoint_sign(struct rg_buf *out, const struct rg_revision *revision,
			const struct rg_note_key *key);

/**
 * rg_checkpoint_verify_log() - verify the log's own signature
 * @checkpoint: a parsed checkpoint
 * @key: the log's key, whose name must be the checkpoint's origin
 *
 * Return: 0, -ENOKEY if @key did not sign, or -EACCES.
 */
int rg_checkpoint_verify_log(const struct rg_checkpoint *checkpoint,
			     const struct rg_note_key *key);

/**
 * rg_checkpoint_verify() - verify the log's signature and the witness quorum
 * @checkpoint: a parsed checkpoint
 * @anchors: the log's key, the witnesses and the quorum
 * @expiry: receives the POSIX time from which fewer than a quorum of the
 *   cosignatures are recent; UINT64_MAX for a quorum of 0
 *
 * Return: 0, -ENOKEY if the log did not sign, -EINVAL for a malformed key in
 * @anchors, or -EACCES.
 */
int rg_checkpoint_verify(const struct rg_checkpoint *checkpoint,
			 const struct rg_log_anchors *anchors,
			 uint64_t *expiry);

/**
 * rg_checkpoint_verify_at() - rg_checkpoint_verify(), then check the expiry
 * @checkpoint: a parsed checkpoint
 * @anchors: the log's key, the witnesses and the quorum
 * @now: the current POSIX time
 *
 * Return: as rg_checkpoint_verify(), or -EKEYEXPIRED.
 */
int rg_checkpoint_verify_at(const struct rg_checkpoint *checkpoint,
			    const struct rg_log_anchors *anchors, uint64_t now);

/**
 * rg_checkpoint_check_expiry() - check that a quorum has not expired
 * @expiry: from rg_checkpoint_verify()
 * @now: the current POSIX time
 *
 * Return: 0 or -EKEYEXPIRED.
 */
int rg_checkpoint_check_expiry(uint64_t expiry, uint64_t now);

/**
 * rg_merkle_path_parse() - parse base64 hashes, one per line, up to an empty
 * 	line
 * @path: receives the hashes
 * @text: the input, which is advanced past the empty line
 *
 * Return: 0 or -EBADMSG.
 */
int rg_merkle_path_parse(struct rg_merkle_path *path, struct rg_span *text);

/**
 * rg_merkle_path_format() - append the text that rg_merkle_path_parse() reads
 * @out: the output buffer
 * @path: the hashes
 */
void rg_merkle_path_format(struct rg_buf *out,
			   const struct rg_merkle_path *path);

/* A tlog-proof file: the inclusion proof of the entry at @index. */
struct rg_proof {
	struct rg_buf extra; /* the entry; untrusted until @path is verified */
	uint64_t index;
	struct rg_merkle_path path;
	struct rg_checkpoint checkpoint;
};

#define rg_autoproof RG_CLEANUP(rg_proof_free)

/**
 * rg_proof_parse() - parse a tlog-proof file without verifying it
 * @proof: receives the result; free it on failure too
 * @text: the file, which proof->checkpoint points into
 *
 * Return: 0 or -EBADMSG.
 */
int rg_proof_parse(struct rg_proof *proof, struct rg_span text);

/**
 * rg_proof_format() - append a tlog-proof file
 * @out: the output buffer
 * @proof: the proof
 */
void rg_proof_format(struct rg_buf *out, const struct rg_proof *proof);

/**
 * rg_proof_free() - free a proof's extra data
 * @proof: the proof
 */
void rg_proof_free(struct rg_proof *proof);

#endif
