/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A loaded report's long arrays. Runs of their items, called segments, are kept
 * in the spool as JSON text and parsed one at a time. The array in the tree has
 * its true size, but holds a null for each such item: read it with a cursor.
 */
#ifndef RELGATE_REPORT_SEGMENT_H
#define RELGATE_REPORT_SEGMENT_H

#include "spool.h"

struct segment;
struct segment_store;

/**
 * segment_store_new() - create an empty store
 * @spool: holds the segments' text, and must outlive the store
 *
 * Return: the store, for segment_store_free().
 */
struct segment_store *segment_store_new(struct spool *spool);

/**
 * segment_store_free() - free a store
 * @store: may be NULL. Every tree that refers to it must be freed first.
 */
void segment_store_free(struct segment_store *store);

/**
 * segment_store_add() - move a run of array items to the spool
 * @store: the store
 * @text: JSON values with commas between them, and no enclosing brackets
 * @item_count: how many values @text must have
 * @reference: receives a new JSON string, which replaces @text in the array
 *
 * Return: 0, -EINVAL if @text is not valid, or the spool's error.
 */
int segment_store_add(struct segment_store *store, struct rg_span text,
		      size_t item_count, json_t **reference);

/**
 * segment_store_parse() - parse JSON text in which arrays may hold references
 * @store: the store that made the references
 * @text: an array or an object
 * @error: receives the parser's error
 *
 * Return: a new tree, or NULL.
 */
json_t *segment_store_parse(struct segment_store *store, struct rg_span text,
			    json_error_t *error);

/* Initialize @array and zero the rest. Anything but an array reads as empty. */
struct report_cursor {
	const json_t *array;
	size_t index; /* for report_foreach() */
	const struct segment *segment; /* the last one that was read */
	json_t *items; /* of @segment */
};

/**
 * report_cursor_get() - get an item of any array
 * @cursor: caches one segment, so ascending indexes are cheap
 * @index: the item's index
 *
 * Terminates the process if the spool is unreadable, since omitting an item
 * would hide it.
 *
 * Return: the item, borrowed until the next use of @cursor; NULL past the end.
 */
json_t *report_cursor_get(struct report_cursor *cursor, size_t index);

/**
 * report_cursor_close() - release a cursor's cached segment
 * @cursor: the cursor
 */
void report_cursor_close(struct report_cursor *cursor);
#define cursor_autoclose RG_CLEANUP(report_cursor_close)

/*
 * Iterates over the array @object[@list], whether or not it has segments, and
 * declares the cursor ITEM_cursor. The next iteration may free @item, so
 * increment its reference count to retain it.
 */
#define report_foreach(item, object, list)                                     \
	for (cursor_autoclose struct report_cursor                             \
		     item##_cursor = { .array = json_object_get(object,        \
								list) };       \
	     ((item) =                                                         \
		      report_cursor_get(&item##_cursor, item##_cursor.index)); \
	     item##_cursor.index++)

#endif
