// SPDX-License-Identifier: Apache-2.0
/* Parses, signs and verifies C2SP checkpoints; reads and writes tlog-proofs. */
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "checkpoint.h"
#include "entry.h"

#define PROOF_HEADER "c2sp.org/tlog-proof@v1\n"

static bool parse_hash(uint8_t hash[RG_DIGEST_SIZE], struct rg_span base64)
{
	rg_autobuf struct rg_buf bytes = { 0 };

	if (rg_buf_decode_base64(&bytes, base64) || bytes.len != RG_DIGEST_SIZE)
		return false;
	memcpy(hash, bytes.data, RG_DIGEST_SIZE);
	return true;
}

static int parse_body(struct rg_checkpoint *checkpoint, struct rg_span text)
{
	struct rg_span size, root, extension;

	if (!rg_span_split(&text, '\n', &checkpoint->origin) ||
	    !rg_span_split(&text, '\n', &size) ||
	    !rg_span_split(&text, '\n', &root) || !checkpoint->origin.len)
		return rg_set_error(-EBADMSG,
				    "the origin, size or root line is missing");
	if (rg_parse_uint(size, UINT64_MAX, &checkpoint->revision.size))
		return rg_set_error(-EBADMSG, "the size is not a plain number");
	if (!parse_hash(checkpoint->revision.root, root))
		return rg_set_error(-EBADMSG,
				    "the root is not 32 bytes in base64");
	while (rg_span_split(&text, '\n', &extension))
		if (!extension.len)
			return rg_set_error(-EBADMSG,
					    "the text has an empty line");
	return 0;
}

int rg_checkpoint_parse(struct rg_checkpoint *checkpoint, struct rg_span bytes)
{
	int err;

	*checkpoint = (struct rg_checkpoint){ .signed_note = bytes };
	err = rg_note_parse(&checkpoint->note, bytes);
	if (!err)
		err = parse_body(checkpoint, checkpoint->note.text);
	return err ? rg_prefix_error(err, "the checkpoint is malformed") : 0;
}

void rg_checkpoint_sign(struct rg_buf *out, const struct rg_revision *revision,
			const struct rg_note_key *key)
{
	rg_autobuf struct rg_buf text = { 0 };

	rg_buf_printf(&text, "%s\n%" PRIu64 "\n", key->name, revision->size);
	rg_buf_append_base64(&text, RG_SPAN_OF(revision->root));
	rg_buf_append_str(&text, "\n");
	rg_buf_append(out, rg_buf_to_span(&text));
	rg_buf_append_str(out, "\n");
	rg_note_sign(out, rg_buf_to_span(&text), key, 0);
}

int rg_checkpoint_verify_log(const struct rg_checkpoint *checkpoint,
			     const struct rg_note_key *key)
{
	uint64_t time;
	int err = rg_note_verify(&checkpoint->note, key, &time);

	if (err)
		return rg_prefix_error(err, "the checkpoint");
	/*
	 * Witnesses track each origin separately, so a log that could sign
	 * under a second origin could show a split view.
	 */
	if (!rg_span_equal_str(checkpoint->origin, key->name))
		return rg_set_error(-EACCES,
				    "the checkpoint's origin is not %s",
				    key->name);
	return 0;
}

struct witness {
	struct rg_note_key key;
	uint64_t time; /* of the latest cosignature; 0 if there is none */
};

/*
 * Fills in witnesses[@index]. A missing cosignature is not an error. A key that
 * is listed under two names counts once.
 */
static int verify_cosignature(const struct rg_note *note, const char *vkey,
			      struct witness *witnesses, size_t index)
{
	struct witness *witness = &witnesses[index];
	int err = rg_note_key_parse(&witness->key, rg_span_from_str(vkey));

	if (!err && witness->key.type != RG_NOTE_COSIGNATURE)
		err = rg_set_error(-EINVAL, "%s is not a cosignature key",
				   witness->key.name);
	if (err)
		return rg_prefix_error(err, "witness %zu of the trust file",
				       index + 1);
	err = rg_note_verify(note, &witness->key, &witness->time);
	for (size_t i = 0; i < index; i++)
		if (witnesses[i].time &&
		    EVP_PKEY_eq(witnesses[i].key.key, witness->key.key) == 1)
			witness->time = 0;
	return err == -ENOKEY ? 0 : err;
}

static int compare_time_descending(const void *left, const void *right)
{
	const struct witness *a = left, *b = right;

	return (a->time < b->time) - (a->time > b->time);
}

static int check_quorum(const struct rg_note *note,
			const struct rg_log_anchors *anchors, uint64_t *expiry)
{
	size_t count = anchors->witness_count, cosignature_count = 0;
	rg_autofree struct witness *witnesses =
		rg_zalloc((count + 1) * sizeof(*witnesses));
	int err = 0;

	for (size_t i = 0; i < count && !err; i++) {
		err = verify_cosignature(note, anchors->witnesses[i], witnesses,
					 i);
		cosignature_count += witnesses[i].time != 0;
	}
	for (size_t i = 0; i < count; i++)
		rg_note_key_free(&witnesses[i].key);
	if (err)
		return err;
	if (cosignature_count < anchors->quorum)
		return rg_set_error(
			-EACCES,
			"the checkpoint has %zu of the %u witness cosignatures required",
			cosignature_count, anchors->quorum);
	/* The quorum expires with the oldest of its most recent members. */
	qsort(witnesses, count, sizeof(*witnesses), compare_time_descending);
	*expiry = anchors->quorum ? witnesses[anchors->quorum - 1].time +
					    RG_COSIGNATURE_LIFETIME :
				    UINT64_MAX;
	return 0;
}

int rg_checkpoint_verify(const struct rg_checkpoint *checkpoint,
			 const struct rg_log_anchors *anchors, uint64_t *expiry)
{
	rg_autokey struct rg_note_key key = { 0 };
	int err;

	err = rg_note_key_parse(&key, rg_span_from_str(anchors->key));
	if (err)
		return rg_prefix_error(err, "the trust file's log key");
	return rg_checkpoint_verify_log(checkpoint, &key) ?:
		       check_quorum(&checkpoint->note, anchors, expiry);
}

int rg_checkpoint_verify_at(const struct rg_checkpoint *checkpoint,
			    const struct rg_log_anchors *anchors, uint64_t now)
{
	uint64_t expiry = 0;
	int err = rg_checkpoint_verify(checkpoint, anchors, &expiry);

	return err ?: rg_checkpoint_check_expiry(expiry, now);
}

int rg_checkpoint_check_expiry(uint64_t expiry, uint64_t now)
{
	if (now >= expiry)
		return rg_set_error(-EKEYEXPIRED,
				    "the quorum of cosignatures expired at %s",
				    RG_TIME_TEXT(expiry));
	return 0;
}

int rg_merkle_path_parse(struct rg_merkle_path *path, struct rg_span *text)
{
	struct rg_span line;

	for (path->count = 0; rg_span_split(text, '\n', &line); path->count++) {
		if (!line.len)
			return 0;
		if (path->count == RG_MERKLE_PATH_MAX_HASHES)
			return rg_set_error(-EBADMSG,
					    "the proof has too many hashes");
		if (!parse_hash(path->hashes[path->count], line))
			return rg_set_error(
				-EBADMSG,
				"hash %zu of the proof is not 32 bytes in base64",
				path->count + 1);
	}
	return rg_set_error(-EBADMSG, "the proof ends before its checkpoint");
}

void rg_merkle_path_format(struct rg_buf *out,
			   const struct rg_merkle_path *path)
{
	for (size_t i = 0; i < path->count; i++) {
		rg_buf_append_base64(out, RG_SPAN_OF(path->hashes[i]));
		rg_buf_append_str(out, "\n");
	}
	rg_buf_append_str(out, "\n");
}

int rg_proof_parse(struct rg_proof *proof, struct rg_span text)
{
	struct rg_span line;

	*proof = (struct rg_proof){ 0 };
	if (!rg_span_skip_prefix(&text, PROOF_HEADER))
		return rg_set_error(-EBADMSG,
				    "the proof does not start with %.*s",
				    (int)strlen(PROOF_HEADER) - 1,
				    PROOF_HEADER);
	if (rg_span_skip_prefix(&text, "extra ") &&
	    (!rg_span_split(&text, '\n', &line) ||
	     rg_buf_decode_base64(&proof->extra, line)))
		return rg_set_error(-EBADMSG,
				    "the proof's extra data is not base64");
	if (!rg_span_skip_prefix(&text, "index ") ||
	    !rg_span_split(&text, '\n', &line) ||
	    rg_parse_uint(line, UINT64_MAX, &proof->index))
		return rg_set_error(-EBADMSG,
				    "the proof has no line \"index NUMBER\"");
	return rg_merkle_path_parse(&proof->path, &text) ?:
		       rg_checkpoint_parse(&proof->checkpoint, text);
}

void rg_proof_format(struct rg_buf *out, const struct rg_proof *proof)
{
	rg_buf_append_str(out, PROOF_HEADER);
	if (proof->extra.len) {
		rg_buf_append_str(out, "extra ");
		rg_buf_append_base64(out, rg_buf_to_span(&proof->extra));
		rg_buf_append_str(out, "\n");
	}
	rg_buf_printf(out, "index %" PRIu64 "\n", proof->index);
	rg_merkle_path_format(out, &proof->path);
	rg_buf_append(out, proof->checkpoint.signed_note);
}

void rg_proof_free(struct rg_proof *proof)
{
	rg_buf_free(&proof->extra);
}
