// SPDX-License-Identifier: Apache-2.0
/* The file format of a log's index, and lookups in it. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/cbor.h"
#include "lib/base/text.h"

#include "index.h"

#define NODE_FIELDS 2
#define RECORD_FIELDS 3
#define NODE_SIZE_MAX ((size_t)64 * RG_INDEX_NODE_MAX_RECORDS)

void rg_index_node_free(struct rg_index_node *node)
{
	free(node->records);
}

char *rg_index_get_node_path(const struct rg_index_prefix *prefix)
{
	if (!prefix->depth)
		return rg_strdup("index/root");
	return rg_asprintf("index/%.*s", prefix->depth, prefix->digits);
}

void rg_index_encode_node(struct rg_buf *out, const struct rg_index_node *node)
{
	rg_cbor_put_array(out, NODE_FIELDS);
	rg_cbor_put_uint(out, RG_INDEX_VERSION);
	if (node->is_split) {
		rg_cbor_put_null(out);
		return;
	}
	rg_cbor_put_array(out, node->count);
	for (size_t i = 0; i < node->count; i++) {
		rg_cbor_put_array(out, RECORD_FIELDS);
		rg_cbor_put_bytes(out, RG_SPAN_OF(node->records[i].digest));
		rg_cbor_put_uint(out, node->records[i].kind);
		rg_cbor_put_uint(out, node->records[i].position);
	}
}

static int decode_node(struct rg_index_node *node, struct rg_span bytes,
		       bool may_split)
{
	struct rg_cbor_reader in = RG_CBOR_READER(bytes);

	rg_cbor_get_versioned(&in, RG_INDEX_VERSION, NODE_FIELDS);
	node->is_split = may_split && rg_cbor_get_null(&in);
	node->count = node->is_split ?
			      0 :
			      rg_cbor_get_array(&in, RG_INDEX_NODE_MAX_RECORDS);
	node->records = rg_realloc_array(node->records, node->count,
					 sizeof(*node->records));
	for (size_t i = 0; i < node->count; i++) {
		struct rg_index_record *record = &node->records[i];

		rg_cbor_get_tuple(&in, RECORD_FIELDS);
		rg_cbor_get_fixed(&in, record->digest, sizeof(record->digest));
		record->kind = rg_cbor_get_uint(&in, RG_TLOG_ENTRY_KINDS - 1);
		record->position = rg_cbor_get_uint(&in, UINT64_MAX);
	}
	return rg_cbor_get_end(&in);
}

int rg_index_read_node(const struct rg_tiles *tiles,
		       const struct rg_index_prefix *prefix,
		       struct rg_index_node *node)
{
	rg_autofree char *path = rg_index_get_node_path(prefix);
	rg_autobuf struct rg_buf file = { 0 };
	int err = rg_tiles_read(tiles, path, NODE_SIZE_MAX, &file);

	if (err)
		return err;
	err = decode_node(node, rg_buf_to_span(&file),
			  prefix->depth < RG_INDEX_MAX_DEPTH);
	return err ? rg_prefix_error(err, "%s cannot be read", path) : 0;
}

int rg_index_check_version(const struct rg_tiles *tiles)
{
	RG_CLEANUP(rg_index_node_free) struct rg_index_node root = { 0 };
	const int err = rg_index_read_node(
		tiles, &(struct rg_index_prefix){ 0 }, &root);

	return err == -EPROTONOSUPPORT ? err : 0;
}

static int check_subtrie(const struct rg_tiles *tiles,
			 const struct rg_index_prefix *prefix)
{
	RG_CLEANUP(rg_index_node_free) struct rg_index_node node = { 0 };
	int err = rg_index_read_node(tiles, prefix, &node);
	struct rg_index_prefix child = *prefix;

	child.depth++;
	for (int digit = 0; !err && node.is_split && digit < RG_INDEX_FANOUT;
	     digit++) {
		child.digits[prefix->depth] = "0123456789abcdef"[digit];
		err = check_subtrie(tiles, &child);
	}
	return err;
}

int rg_index_check(const struct rg_tiles *tiles)
{
	return check_subtrie(tiles, &(struct rg_index_prefix){ 0 });
}

bool rg_index_has_same_key(const struct rg_index_record *a,
			   const struct rg_index_record *b)
{
	return a->kind == b->kind &&
	       !memcmp(a->digest, b->digest, sizeof(a->digest));
}

/* Copies the entry that @record points at into @proof, if its key matches. */
static int read_entry(const struct rg_tiles *tiles,
		      const struct rg_index_record *record,
		      struct rg_proof *proof)
{
	rg_autobuf struct rg_buf entries = { 0 };
	struct rg_span remaining, bytes = { 0 };
	struct rg_tlog_entry entry;
	bool has_events;
	int err = rg_tiles_read_tile(tiles, RG_TILE_ENTRIES,
				     record->position / RG_TILE_WIDTH,
				     &entries);

	if (err)
		return err;
	remaining = rg_buf_to_span(&entries);
	for (size_t i = 0; i <= record->position % RG_TILE_WIDTH; i++)
		rg_tlog_entries_pop(&remaining, &bytes);
	if (rg_tlog_entry_decode_unchecked(&entry, bytes, &has_events) ||
	    entry.kind != record->kind ||
	    memcmp(entry.digest, record->digest, RG_DIGEST_SIZE) != 0)
		return rg_set_error(
			-EBADMSG,
			"the index leads to another entry, at position %" PRIu64,
			record->position);
	proof->index = record->position;
	rg_buf_free(&proof->extra);
	rg_buf_append(&proof->extra, bytes);
	return 0;
}

int rg_index_find(const struct rg_tiles *tiles, enum rg_tlog_entry_kind kind,
		  const uint8_t digest[RG_DIGEST_SIZE], struct rg_proof *proof)
{
	RG_CLEANUP(rg_index_node_free)
	struct rg_index_node node = { .is_split = true };
	struct rg_index_record key = { .kind = kind };
	struct rg_index_prefix prefix = { 0 };

	memcpy(key.digest, digest, sizeof(key.digest));
	rg_format_hex(prefix.digits, RG_SPAN_OF(key.digest));
	for (; node.is_split; prefix.depth++) {
		int err = rg_index_read_node(tiles, &prefix, &node);

		if (err)
			return err;
	}
	/* The index is written first, so it can be ahead of the checkpoint. */
	for (size_t i = 0; i < node.count; i++)
		if (rg_index_has_same_key(&node.records[i], &key) &&
		    node.records[i].position < tiles->size)
			return read_entry(tiles, &node.records[i], proof);
	return rg_set_error(-ENODATA, "the %s %s is not in the log",
			    rg_tlog_entry_get_kind_title(kind), prefix.digits);
}
