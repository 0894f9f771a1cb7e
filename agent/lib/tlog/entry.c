// SPDX-License-Identifier: Apache-2.0
/* Encodes and decodes the transparency log's entries. */
#include <string.h>

#include "lib/base/cbor.h"
#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "entry.h"

#define ENTRY_V1_FIELDS 6
#define ENTRY_V2_FIELDS 7

static const struct {
	const char *name;
	const char *title;
} kinds[RG_TLOG_ENTRY_KINDS] = {
	[RG_TLOG_ENTRY_IDENTITY] = { "identity", "identity" },
	[RG_TLOG_ENTRY_FIRMWARE] = { "firmware", "firmware release" },
	[RG_TLOG_ENTRY_SOFTWARE] = { "software", "software release" },
};

const char *rg_tlog_entry_get_kind_name(enum rg_tlog_entry_kind kind)
{
	return kinds[kind].name;
}

const char *rg_tlog_entry_get_kind_title(enum rg_tlog_entry_kind kind)
{
	return kinds[kind].title;
}

int rg_tlog_entry_parse_name(struct rg_tlog_entry *entry, struct rg_span name)
{
	rg_autobuf struct rg_buf digest = { 0 };
	struct rg_span hex = name, kind;

	if (rg_span_split(&hex, ':', &kind) &&
	    !rg_buf_decode_hex(&digest, hex) && digest.len == RG_DIGEST_SIZE) {
		memcpy(entry->digest, digest.data, digest.len);
		for (entry->kind = 0; entry->kind < RG_TLOG_ENTRY_KINDS;
		     entry->kind++)
			if (rg_span_equal_str(kind, kinds[entry->kind].name))
				return 0;
	}
	return rg_set_error(
		-EINVAL,
		"expected software:, firmware: or identity: and 64 hex digits, not \"%.*s\"",
		RG_SPAN_ARG(name));
}

void rg_tlog_entry_encode(struct rg_buf *out, const struct rg_tlog_entry *entry)
{
	/* Version 2 only adds the events, so each entry has one encoding. */
	const bool has_events = entry->events.len;

	rg_cbor_put_array(out, has_events ? ENTRY_V2_FIELDS : ENTRY_V1_FIELDS);
	rg_cbor_put_uint(out, has_events ? 2 : 1);
	rg_cbor_put_uint(out, entry->kind);
	rg_cbor_put_bytes(out, RG_SPAN_OF(entry->digest));
	rg_cbor_put_uint(out, entry->expires);
	rg_cbor_put_text(out, entry->location);
	rg_cbor_put_bytes(out, entry->certificate);
	if (has_events)
		rg_cbor_put_bytes(out, entry->events);
}

/* Returns true for version 2. Any version but 1 or 2 fails the reader. */
static bool read_version(struct rg_cbor_reader *in)
{
	struct rg_cbor_reader lookahead = *in;

	rg_cbor_get_array(&lookahead, SIZE_MAX);
	if (rg_cbor_get_uint(&lookahead, UINT64_MAX) == 1) {
		rg_cbor_get_versioned(in, 1, ENTRY_V1_FIELDS);
		return false;
	}
	rg_cbor_get_versioned(in, 2, ENTRY_V2_FIELDS);
	return true;
}

int rg_tlog_entry_decode_unchecked(struct rg_tlog_entry *entry,
				   struct rg_span encoded, bool *has_events)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	int err;

	*has_events = read_version(&in);

	entry->kind = rg_cbor_get_uint(&in, RG_TLOG_ENTRY_KINDS - 1);
	rg_cbor_get_fixed(&in, entry->digest, sizeof(entry->digest));
	entry->expires = rg_cbor_get_uint(&in, RG_TIME_MAX);
	entry->location = rg_cbor_get_text(&in);
	entry->certificate = rg_cbor_get_bytes(&in);
	entry->events = *has_events ? rg_cbor_get_bytes(&in) : RG_SPAN(NULL, 0);
	if ((entry->kind == RG_TLOG_ENTRY_IDENTITY) !=
	    (entry->certificate.len > 0))
		rg_cbor_set_error(
			&in,
			"an identity entry needs a certificate, and no other kind may have one");
	err = rg_cbor_get_end(&in);

	return err ? rg_prefix_error(err, "the log entry cannot be read") : 0;
}

bool rg_tlog_entry_is_unpublished(const struct rg_tlog_entry *entry)
{
	/*
	 * Every reader checks the events against the digest, whereas a location
	 * may serve anything.
	 */
	if (entry->kind == RG_TLOG_ENTRY_FIRMWARE)
		return !entry->events.len;
	return entry->kind == RG_TLOG_ENTRY_SOFTWARE && !entry->location.len;
}
