// SPDX-License-Identifier: Apache-2.0
/* Adds records to a log's index, whose format is in lib/tlog/index.h. */
#include <stdlib.h>
#include <string.h>

#include "lib/attest/log_entry.h"
#include "lib/tlog/index.h"

#include "logfile.h"

/* By digest, then by kind, then by descending position. */
static int compare_records(const void *left, const void *right)
{
	const struct rg_index_record *a = left, *b = right;
	int result = memcmp(a->digest, b->digest, sizeof(a->digest));

	if (!result)
		result = (int)a->kind - (int)b->kind;
	return result ?:
			(a->position < b->position) -
			       (a->position > b->position);
}

/*
 * For each key, retains the latest record and the latest one below
 * @published_size, which readers need until the new checkpoint appears.
 */
static void merge_records(struct rg_index_node *node,
			  const struct rg_index_record *added, size_t count,
			  uint64_t published_size)
{
	size_t total = node->count + count, retained = 0;
	struct rg_index_record *all =
		rg_realloc_array(node->records, total, sizeof(*all));

	memcpy(all + node->count, added, count * sizeof(*all));
	qsort(all, total, sizeof(*all), compare_records);
	for (size_t i = 0; i < total; i++)
		if (!retained ||
		    !rg_index_has_same_key(&all[retained - 1], &all[i]) ||
		    (all[retained - 1].position >= published_size &&
		     all[i].position < published_size))
			all[retained++] = all[i];
	node->records = all;
	node->count = retained;
}

static int write_node(const struct rg_tiles *tiles,
		      const struct rg_index_prefix *prefix,
		      const struct rg_index_node *node)
{
	rg_autofree char *path = rg_index_get_node_path(prefix);
	rg_autobuf struct rg_buf file = { 0 };

	rg_index_encode_node(&file, node);
	return rg_logfile_write(tiles->location, path, rg_buf_to_span(&file));
}

static unsigned int get_hex_digit(const struct rg_index_record *record,
				  int depth)
{
	return record->digest[depth / 2] >> (depth % 2 ? 0 : 4) & 0xf;
}

static int insert_records(const struct rg_tiles *tiles,
			  const struct rg_index_prefix *prefix,
			  const struct rg_index_record *records, size_t count,
			  bool is_new);

/* Distributes the sorted @records. With @is_new, writes empty children too. */
static int insert_into_children(const struct rg_tiles *tiles,
				const struct rg_index_prefix *prefix,
				const struct rg_index_record *records,
				size_t count, bool is_new)
{
	struct rg_index_prefix child = *prefix;
	size_t end = 0;
	int err = 0;

	child.depth++;
	for (unsigned int digit = 0; !err && digit < RG_INDEX_FANOUT; digit++) {
		size_t start = end;

		while (end < count &&
		       get_hex_digit(&records[end], prefix->depth) == digit)
			end++;
		child.digits[prefix->depth] = "0123456789abcdef"[digit];
		if (is_new || end > start)
			err = insert_records(tiles, &child, records + start,
					     end - start, is_new);
	}
	return err;
}

/*
 * @is_new means that no reader can reach the node yet, so an existing file is
 * left over from an interrupted update and is overwritten unread. Children are
 * written before their parent, so a reader never follows a dangling split.
 */
static int insert_records(const struct rg_tiles *tiles,
			  const struct rg_index_prefix *prefix,
			  const struct rg_index_record *records, size_t count,
			  bool is_new)
{
	RG_CLEANUP(rg_index_node_free) struct rg_index_node node = { 0 };
	int err = is_new ? 0 : rg_index_read_node(tiles, prefix, &node);

	if (err)
		return err;
	if (node.is_split)
		return insert_into_children(tiles, prefix, records, count,
					    false);
	merge_records(&node, records, count, tiles->size);
	node.is_split = node.count > RG_INDEX_NODE_MAX_RECORDS &&
			prefix->depth < RG_INDEX_MAX_DEPTH;
	if (node.is_split)
		err = insert_into_children(tiles, prefix, node.records,
					   node.count, true);
	return err ?: write_node(tiles, prefix, &node);
}

int rg_index_update(const struct rg_tiles *tiles, struct rg_span entries)
{
	rg_autofree struct rg_index_record *records = NULL;
	struct rg_span remaining = entries, bytes;
	size_t count = 0;

	while (rg_tlog_entries_pop(&remaining, &bytes))
		count++;
	records = rg_realloc_array(NULL, count, sizeof(*records));
	for (size_t i = 0; i < count; i++) {
		struct rg_tlog_entry entry;
		int err;

		rg_tlog_entries_pop(&entries, &bytes);
		err = rg_log_entry_decode(&entry, bytes);
		if (err)
			return err;
		memcpy(records[i].digest, entry.digest, sizeof(entry.digest));
		records[i].kind = entry.kind;
		records[i].position = tiles->size + i;
	}
	qsort(records, count, sizeof(*records), compare_records);
	return insert_records(tiles, &(struct rg_index_prefix){ 0 }, records,
			      count, !tiles->size);
}
