// SPDX-License-Identifier: Apache-2.0
/* Limits on the connections that admission control does not count. */
#include "eviction.h"
#include "admission.h"
#include "connection.h"

/* An admin command can buffer more than a connection that has sent a head. */
#define ADMIN_COMMAND_LIMIT_DIVISOR 8
#define AWAITING_KEYS_LIMIT_DIVISOR 2

struct eviction_list {
	TAILQ_HEAD(, connection) connections; /* oldest first */
	unsigned int count;
	unsigned int limit_divisor; /* of admission_limits.max_unadmitted */
};

#define EVICTION_LIST(class, divisor)                                     \
	[class] = {                                                       \
		.connections =                                            \
			TAILQ_HEAD_INITIALIZER(lists[class].connections), \
		.limit_divisor = (divisor),                               \
	}

static struct eviction_list lists[EVICTION_CLASS_COUNT] = {
	EVICTION_LIST(EVICTION_UNADMITTED, 1),
	EVICTION_LIST(EVICTION_AWAITING_KEYS, AWAITING_KEYS_LIMIT_DIVISOR),
	EVICTION_LIST(EVICTION_ADMIN_COMMAND, ADMIN_COMMAND_LIMIT_DIVISOR),
};

void eviction_untrack(struct connection *connection)
{
	struct eviction_list *list = connection->eviction_list;

	if (!list)
		return;
	TAILQ_REMOVE(&list->connections, connection, eviction_entry);
	list->count--;
	connection->eviction_list = NULL;
}

void eviction_track(struct connection *connection, enum eviction_class class)
{
	struct eviction_list *list = &lists[class];

	eviction_untrack(connection);
	TAILQ_INSERT_TAIL(&list->connections, connection, eviction_entry);
	list->count++;
	connection->eviction_list = list;
}

void eviction_free_slot(enum eviction_class class)
{
	const struct eviction_list *list = &lists[class];
	const unsigned int limit =
		admission_limits.max_unadmitted / list->limit_divisor;

	while (list->count && list->count >= limit) {
		refusal_record(REFUSAL_CONNECTIONS);
		connection_free(TAILQ_FIRST(&list->connections));
	}
}

void eviction_handle_first_frame(struct connection *connection)
{
	switch (connection->type) {
	case CONNECTION_TYPE_BYPASS:
		eviction_track(connection, EVICTION_UNADMITTED);
		break;
	case CONNECTION_TYPE_NACK:
	case CONNECTION_TYPE_ADMIN_COMMAND:
		eviction_free_slot(EVICTION_AWAITING_KEYS);
		eviction_track(connection, EVICTION_AWAITING_KEYS);
		break;
	default:
		eviction_untrack(connection);
	}
}
