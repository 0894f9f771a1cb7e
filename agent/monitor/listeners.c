// SPDX-License-Identifier: Apache-2.0
/* Reads the listening sockets from /proc/net/tcp and /proc/net/tcp6. */
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "listeners.h"

#define WORD_DIGITS 8

static const struct in6_addr ipv4_wildcard = {
	.s6_addr = { [10] = 0xff, [11] = 0xff },
};

/* The kernel prints each 32-bit word of an address as a host-order integer. */
static void parse_address(struct in6_addr *address, const char *digits,
			  size_t word_count)
{
	uint32_t *word = address->s6_addr32 + ARRAY_SIZE(address->s6_addr32) -
			 word_count;

	*address = ipv4_wildcard;
	for (size_t i = 0; i < word_count; i++) {
		char text[WORD_DIGITS + 1] = "";

		memcpy(text, digits + i * WORD_DIGITS, WORD_DIGITS);
		word[i] = strtoul(text, NULL, 16);
	}
}

/* A line starts with "sl: address:port address:port st tx_queue:rx_queue". */
static bool parse_listener(struct listener *listener, const char *line,
			   size_t word_count)
{
	char address[33] = "", port[5], state[3], queue_length[9];

	if (sscanf(line, "%*s %32[0-9A-F]:%4s %*s %2s %*[^:]:%8s", address,
		   port, state, queue_length) != 4 ||
	    strtoul(state, NULL, 16) != TCP_LISTEN)
		return false;
	parse_address(&listener->endpoint.address, address, word_count);
	listener->endpoint.port = strtoul(port, NULL, 16);
	listener->unaccepted_count = strtoull(queue_length, NULL, 16);
	return true;
}

/* Listeners come first in the table, with their queue's length as rx_queue. */
static void read_table(struct rg_buf *listeners, const char *path,
		       size_t word_count)
{
	FILE *table = fopen(path, "re");
	rg_autofree char *line = NULL;
	struct listener listener = { 0 };
	size_t capacity = 0;

	if (!table)
		return;
	for (bool is_heading = true; getline(&line, &capacity, table) > 0;
	     is_heading = false) {
		if (is_heading)
			continue;
		if (!parse_listener(&listener, line, word_count))
			break;
		rg_buf_append(listeners, RG_SPAN(&listener, sizeof(listener)));
	}
	fclose(table);
}

void listeners_read(struct rg_buf *listeners)
{
	read_table(listeners, "/proc/thread-self/net/tcp", 1);
	read_table(listeners, "/proc/thread-self/net/tcp6", 4);
}

bool listeners_match_endpoint(const struct rg_endpoint *endpoint)
{
	rg_autobuf struct rg_buf listeners = { 0 };
	struct listener listener;

	listeners_read(&listeners);
	for (size_t i = 0; i < listeners.len; i += sizeof(listener)) {
		const struct in6_addr *address = &listener.endpoint.address;

		memcpy(&listener, listeners.data + i, sizeof(listener));
		if (listener.endpoint.port == endpoint->port &&
		    (IN6_ARE_ADDR_EQUAL(address, &endpoint->address) ||
		     IN6_ARE_ADDR_EQUAL(address, &ipv4_wildcard) ||
		     IN6_IS_ADDR_UNSPECIFIED(address)))
			return true;
	}
	return false;
}
