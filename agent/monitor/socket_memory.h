/* SPDX-License-Identifier: Apache-2.0 */
/* Usage of the kernel's node-wide limits on TCP and UDP buffers. */
#ifndef AGENT_MONITOR_SOCKET_MEMORY_H
#define AGENT_MONITOR_SOCKET_MEMORY_H

#include "lib/base/base.h"

struct socket_pressure {
	uint64_t request_limit; /* bytes per request during the pressure */
	uint64_t uncharged_bytes; /* in buffers charged to no cgroup */
};

/**
 * socket_memory_get_pressure() - check the node's usage of tcp_mem and udp_mem
 * @pressure: set if the result is true
 *
 * Return: whether either is so high that the kernel may restrict all sockets.
 */
bool socket_memory_get_pressure(struct socket_pressure *pressure);

/**
 * socket_memory_get_charged() - get the socket buffers charged to a cgroup
 * @cgroup: a descriptor for its directory
 *
 * Return: bytes, or 0 if memory.stat cannot be read.
 */
uint64_t socket_memory_get_charged(int cgroup);

/**
 * socket_memory_count_unaccepted() - count the connections in accept queues
 *
 * Their buffers are charged to no cgroup until accept().
 *
 * Return: the count for the calling thread's network namespace.
 */
uint64_t socket_memory_count_unaccepted(void);

#endif
