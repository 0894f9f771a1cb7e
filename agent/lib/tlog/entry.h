/* SPDX-License-Identifier: Apache-2.0 */
/* The transparency log's entries: each lists one identity or release. */
#ifndef RELGATE_TLOG_ENTRY_H
#define RELGATE_TLOG_ENTRY_H

#include "lib/crypto/crypto.h"

#include "timestamp.h"

#define RG_TLOG_ENTRY_MAX 65535

/* Also the order of a bundle's proofs. */
enum rg_tlog_entry_kind {
	RG_TLOG_ENTRY_IDENTITY,
	RG_TLOG_ENTRY_FIRMWARE,
	RG_TLOG_ENTRY_SOFTWARE,
	RG_TLOG_ENTRY_KINDS,
};

struct rg_tlog_entry {
	enum rg_tlog_entry_kind kind;
	uint8_t digest[RG_DIGEST_SIZE]; /* the identity or the release */
	uint64_t expires; /* POSIX seconds */
	struct rg_span location; /* of the artifacts; text, may be empty */
	struct rg_span certificate; /* DER, in an identity's entry only */
	/* In a firmware entry only; may be empty. See evidence/firmware.h. */
	struct rg_span events;
};

/**
 * rg_tlog_entry_get_kind_name() - get the KIND in an entry's name, KIND:HEX
 * @kind: the entry's kind
 *
 * Return: "identity", "firmware" or "software".
 */
const char *rg_tlog_entry_get_kind_name(enum rg_tlog_entry_kind kind);

/**
 * rg_tlog_entry_get_kind_title() - get a kind's name for use in a sentence
 * @kind: the entry's kind
 *
 * Return: "identity", "firmware release" or "software release".
 */
const char *rg_tlog_entry_get_kind_title(enum rg_tlog_entry_kind kind);

/**
 * rg_tlog_entry_parse_name() - parse an entry's name
 * @entry: receives the kind and the digest; its other fields are unchanged
 * @name: KIND:HEX
 *
 * Return: 0 or -EINVAL.
 */
int rg_tlog_entry_parse_name(struct rg_tlog_entry *entry, struct rg_span name);

/**
 * rg_tlog_entry_encode() - append an entry's CBOR encoding
 * @out: the output buffer
 * @entry: encoded as version 2 if it has events, otherwise as version 1
 */
void rg_tlog_entry_encode(struct rg_buf *out,
			  const struct rg_tlog_entry *entry);

/**
 * rg_tlog_entry_decode_unchecked() - decode an entry, leaving its events
 * 	unchecked
 * @entry: receives the entry, whose spans point into @encoded
 * @encoded: a version 1 or 2 entry
 * @has_events: set if the entry has an events field, even an empty one
 *
 * Code above this library uses rg_log_entry_decode(), which also checks that
 * the events replay to the digest.
 *
 * Return: 0, -EBADMSG, or -EPROTONOSUPPORT for another version.
 */
int rg_tlog_entry_decode_unchecked(struct rg_tlog_entry *entry,
				   struct rg_span encoded, bool *has_events);

/**
 * rg_tlog_entry_is_unpublished() - test for a release that no one can examine
 * @entry: a decoded entry
 *
 * Return: true for software with no location, and for firmware with no events.
 */
bool rg_tlog_entry_is_unpublished(const struct rg_tlog_entry *entry);

#endif
