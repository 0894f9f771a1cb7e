/* SPDX-License-Identifier: Apache-2.0 */
/* The listening TCP sockets of the calling thread's network namespace. */
#ifndef AGENT_MONITOR_LISTENERS_H
#define AGENT_MONITOR_LISTENERS_H

#include "lib/base/address.h"

struct listener {
	struct rg_endpoint endpoint; /* an IPv4 address is IPv4-mapped */
	uint64_t unaccepted_count;
};

/**
 * listeners_read() - list the listening sockets, without connecting to any
 * @listeners: gets a &struct listener appended for each
 */
void listeners_read(struct rg_buf *listeners);

/**
 * listeners_match_endpoint() - check for a listener on an IPv4 endpoint
 * @endpoint: the destination of a connection
 *
 * /proc does not show IPV6_V6ONLY, so a listener on [::] always matches.
 *
 * Return: whether a socket listens on its port, at its address or a wildcard.
 */
bool listeners_match_endpoint(const struct rg_endpoint *endpoint);

#endif
