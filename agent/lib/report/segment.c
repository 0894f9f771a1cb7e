// SPDX-License-Identifier: Apache-2.0
/* Keeps the items of long JSON arrays in the spool, and reads them back. */
#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/crypto/crypto.h"

#include "fields.h"

#define PARSE_FLAGS (JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL)
#define PREFIX_SIZE 16

struct segment {
	/*
	 * Represents each of the segment's items in the array. Like
	 * json_null(), it has no reference count. The parser returns only
	 * json_null() itself, so a file cannot forge a placeholder. It is the
	 * first member, so its address is the segment's.
	 */
	json_t placeholder;
	struct segment_store *store;
	json_t *text; /* a reference into the spool */
	size_t item_count;
	size_t first_index; /* in its array */
};

struct segment_store {
	struct spool *spool;
	/* Starts each reference. It is random, so a file cannot forge one. */
	char prefix[2 * PREFIX_SIZE + 1];
	struct segment **segments;
	size_t count;
};

struct segment_store *segment_store_new(struct spool *spool)
{
	struct segment_store *store = rg_zalloc(sizeof(*store));
	uint8_t prefix[PREFIX_SIZE];

	store->spool = spool;
	rg_get_random_bytes(prefix, sizeof(prefix));
	rg_format_hex(store->prefix, RG_SPAN_OF(prefix));
	return store;
}

void segment_store_free(struct segment_store *store)
{
	if (!store)
		return;
	for (size_t i = 0; i < store->count; i++) {
		json_decref(store->segments[i]->text);
		free(store->segments[i]);
	}
	free(store->segments);
	free(store);
}

int segment_store_add(struct segment_store *store, struct rg_span text,
		      size_t item_count, json_t **reference)
{
	rg_autobuf struct rg_buf array = {};
	struct spool_string spooled = {};
	json_auto_t *items = NULL;
	struct segment *segment;
	json_error_t error;
	int err;

	rg_buf_reserve(&array, text.len + 2);
	rg_buf_append_str(&array, "[");
	rg_buf_append(&array, text);
	rg_buf_append_str(&array, "]");
	items = json_loadb((const char *)array.data, array.len, PARSE_FLAGS,
			   &error);
	if (!items || json_array_size(items) != item_count)
		return rg_set_error(-EINVAL, "not JSON in UTF-8: %s",
				    items ? "an array item is missing" :
					    error.text);
	err = spool_append(store->spool, &spooled, rg_buf_to_span(&array));
	if (err)
		return err;
	segment = rg_zalloc(sizeof(*segment));
	segment->placeholder = *json_null();
	segment->store = store;
	segment->text = spool_register_string(store->spool, &spooled);
	segment->item_count = item_count;
	store->segments = report_grow_array(store->segments, store->count,
					    sizeof(struct segment *));
	store->segments[store->count] = segment;
	*reference = json_sprintf("%s%zu", store->prefix, store->count++);
	return 0;
}

static struct segment *find_segment(const struct segment_store *store,
				    const json_t *value)
{
	struct rg_span text = report_to_span(value);
	uint64_t index;

	if (!rg_span_skip_prefix(&text, store->prefix) ||
	    rg_parse_uint(text, store->count - 1, &index))
		return NULL;
	return store->segments[index];
}

static void append_item(json_t *array, json_t *item)
{
	if (json_array_append(array, item))
		rg_die("out of memory");
}

/* Replaces each reference in the tree by its segment's placeholders. */
static void expand_references(const struct segment_store *store, json_t *value)
{
	json_auto_t *items = NULL;
	bool has_reference = false;
	const char *name;
	json_t *item;
	size_t i;

	json_object_foreach(value, name, item)
		expand_references(store, item);
	json_array_foreach(value, i, item) {
		expand_references(store, item);
		has_reference |= find_segment(store, item) != NULL;
	}
	if (!has_reference)
		return;
	items = json_copy(value);
	json_array_clear(value);
	json_array_foreach(items, i, item) {
		struct segment *segment = find_segment(store, item);

		if (!segment) {
			append_item(value, item);
			continue;
		}
		segment->first_index = json_array_size(value);
		for (size_t count = segment->item_count; count; count--)
			append_item(value, &segment->placeholder);
	}
}

json_t *segment_store_parse(struct segment_store *store, struct rg_span text,
			    json_error_t *error)
{
	json_t *tree = json_loadb(text.len ? (const char *)text.data : "",
				  text.len, PARSE_FLAGS, error);

	if (store->count)
		expand_references(store, tree);
	return tree;
}

static json_t *load_segment(const struct segment *segment)
{
	spool_autoclose struct spool_reader reader =
		spool_open(segment->store->spool, segment->text);
	rg_autobuf struct rg_buf text = {};
	struct rg_span piece;
	json_error_t error;
	json_t *items;

	while (spool_read(&reader, &piece))
		rg_buf_append(&text, piece);
	items = segment_store_parse(segment->store, rg_buf_to_span(&text),
				    &error);
	if (!items)
		rg_die("cannot reload report items from index %zu: %s",
		       segment->first_index,
		       reader.error ? rg_get_error() : error.text);
	return items;
}

json_t *report_cursor_get(struct report_cursor *cursor, size_t index)
{
	json_t *item = json_array_get(cursor->array, index);
	const struct segment *segment = (const struct segment *)item;

	if (!json_is_null(item) || item == json_null())
		return item;
	if (cursor->segment != segment) {
		json_decref(cursor->items);
		cursor->items = load_segment(segment);
		cursor->segment = segment;
	}
	return json_array_get(cursor->items, index - segment->first_index);
}

void report_cursor_close(struct report_cursor *cursor)
{
	json_decref(cursor->items);
}
