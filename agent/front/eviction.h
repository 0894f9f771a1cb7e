/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Limits on the connections that admission control does not count.
 *
 * Their buffers come out of the agent's memory reserve. When a class is full,
 * its oldest connection is closed: refusing the newest would let idle
 * connections keep an operator out. Each class has a limit of its own, so a
 * flood in one class evicts nothing from another.
 */
#ifndef AGENT_FRONT_EVICTION_H
#define AGENT_FRONT_EVICTION_H

struct connection;

enum eviction_class {
	/* Before the first frame, after the response, or an unjoined bypass. */
	EVICTION_UNADMITTED,
	/*
	 * NACKs and admin commands that wait for keys. keys declines a wrap
	 * only once, so a lost NACK cannot be replaced.
	 */
	EVICTION_AWAITING_KEYS,
	/* Admin commands whose wrap has been opened. */
	EVICTION_ADMIN_COMMAND,
	EVICTION_CLASS_COUNT,
};

/**
 * eviction_free_slot() - free a class's oldest connections until one more fits
 * @class: a class that contains no connection in use by a caller on the stack
 */
void eviction_free_slot(enum eviction_class class);

/**
 * eviction_track() - make a connection the newest of a class
 * @connection: the connection, which leaves its previous class
 * @class: the class, whose limit is enforced by the next eviction_free_slot()
 */
void eviction_track(struct connection *connection, enum eviction_class class);

/**
 * eviction_untrack() - exempt a connection from eviction
 * @connection: one that is being freed, or that admission control bounds
 */
void eviction_untrack(struct connection *connection);

/**
 * eviction_handle_first_frame() - move a connection to the class for its type
 * @connection: one whose first frame has just arrived
 *
 * May evict other connections.
 */
void eviction_handle_first_frame(struct connection *connection);

#endif
