/* SPDX-License-Identifier: Apache-2.0 */
/* DNS results that are kept across rounds of discovery. */
#ifndef RELGATE_GATEWAY_RECORD_SET_H
#define RELGATE_GATEWAY_RECORD_SET_H

#include <sys/queue.h>

#include "lib/base/address.h"

struct record_set {
	char *name;
	uint16_t port; /* 0 for SRV */
	void *tree; /* of the records, for tsearch() */
	LIST_HEAD(, record) records;
	size_t count;
	LIST_ENTRY(record_set) link;

	/* For the current round. Discovery sets the last two. */
	bool configured;
	size_t seen_count;
	bool failed; /* a lookup gave no answer, so healthy nodes do not expire */
	bool tcp_failed; /* the answer may be a smaller subset than before */
};

/**
 * record_set_get() - find or create the set of a name that this round looks up
 * @name: A DNS name, which is copied.
 * @port: The nodes' port, or 0 for SRV records.
 *
 * Return: The set. It is freed after a round that does not call this for it.
 */
struct record_set *record_set_get(const char *name, uint16_t port);

/**
 * record_set_add() - record an endpoint from an answer, and call
 *   nodes_mark_found()
 * @set: The set of the name that was looked up.
 * @endpoint: May be repeated within a round.
 */
void record_set_add(struct record_set *set, const struct rg_endpoint *endpoint);

/**
 * record_sets_end_round() - expire missing endpoints, and report the others as
 *   found
 */
void record_sets_end_round(void);

#endif
