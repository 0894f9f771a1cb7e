// SPDX-License-Identifier: Apache-2.0
/*
 * The endpoints that a DNS name has recently resolved to. A server may answer
 * with a random subset and no TC bit, so one answer does not show that a node
 * is gone.
 */
#include <search.h>
#include <sys/param.h>

#include "lib/protocol/node_list.h"

#include "gateway.h"
#include "record_set.h"

#define MIN_MISSED_ROUNDS 5
/* About -ln(10^-6); see get_max_missed_rounds(). */
#define SAMPLING_FACTOR 14

struct record {
	struct rg_endpoint endpoint; /* first, so that it is a search key too */
	bool seen; /* in this round */
	size_t missed_rounds;
	size_t answer_size; /* of the last round that had it */
	LIST_ENTRY(record) link;
};

static void *set_tree;
static LIST_HEAD(, record_set) sets;

static int compare_sets(const void *left, const void *right)
{
	const struct record_set *a = left, *b = right;

	return strcmp(a->name, b->name) ?: a->port - b->port;
}

static int compare_records(const void *left, const void *right)
{
	return compare_endpoints(left, right);
}

static void insert_into_tree(void *item, void **tree,
			     int (*compare)(const void *, const void *))
{
	if (!tsearch(item, tree, compare))
		rg_die("out of memory");
}

struct record_set *record_set_get(const char *name, uint16_t port)
{
	const struct record_set key = { .name = (char *)name, .port = port };
	struct record_set **found = tfind(&key, &set_tree, compare_sets);
	struct record_set *set = found ? *found : rg_zalloc(sizeof(*set));

	if (!found) {
		set->name = rg_strdup(name);
		set->port = port;
		insert_into_tree(set, &set_tree, compare_sets);
		LIST_INSERT_HEAD(&sets, set, link);
	}
	set->configured = true;
	return set;
}

void record_set_add(struct record_set *set, const struct rg_endpoint *endpoint)
{
	struct record **found = tfind(endpoint, &set->tree, compare_records);
	struct record *record = found ? *found : NULL;

	nodes_mark_found(endpoint);
	if (!record && set->count == RG_NODE_LIST_MAX_NODES)
		return;
	if (!record) {
		record = rg_zalloc(sizeof(*record));
		record->endpoint = *endpoint;
		insert_into_tree(record, &set->tree, compare_records);
		LIST_INSERT_HEAD(&set->records, record, link);
		set->count++;
	}
	set->seen_count += !record->seen;
	record->seen = true;
}

/*
 * Answers with k of n records miss a given one r times in a row with
 * probability (1 - k/n)^r, which this limit keeps near 10^-6. It is the minimum
 * if the answers were complete, so that a deregistered node is withdrawn
 * promptly.
 */
static size_t get_max_missed_rounds(const struct record_set *set,
				    const struct record *record,
				    size_t record_count)
{
	size_t answer_size = MIN(record->answer_size, record_count);

	if (set->tcp_failed && set->seen_count)
		answer_size = MIN(answer_size, set->seen_count);
	return MIN_MISSED_ROUNDS +
	       SAMPLING_FACTOR * (record_count - answer_size) / answer_size;
}

static bool is_reachable(const struct record *record)
{
	const struct node *node = nodes_find(&record->endpoint);

	return node && !node->error;
}

static void end_round(struct record_set *set)
{
	const size_t record_count = set->count;
	struct record *record, *next;

	for (record = LIST_FIRST(&set->records); record; record = next) {
		next = LIST_NEXT(record, link);
		if (record->seen) {
			record->seen = false;
			record->missed_rounds = 0;
			record->answer_size = set->seen_count;
			continue;
		}
		record->missed_rounds += !set->failed || !is_reachable(record);
		if (record->missed_rounds <=
		    get_max_missed_rounds(set, record, record_count)) {
			nodes_mark_found(&record->endpoint);
			continue;
		}
		tdelete(record, &set->tree, compare_records);
		LIST_REMOVE(record, link);
		free(record);
		set->count--;
	}
	set->seen_count = 0;
	set->configured = false;
	set->failed = false;
	set->tcp_failed = false;
}

void record_sets_end_round(void)
{
	struct record_set *set, *next;

	for (set = LIST_FIRST(&sets); set; set = next) {
		next = LIST_NEXT(set, link);
		if (set->configured) {
			end_round(set);
			continue;
		}
		tdelete(set, &set_tree, compare_sets);
		LIST_REMOVE(set, link);
		tdestroy(set->tree, free);
		free(set->name);
		free(set);
	}
}
