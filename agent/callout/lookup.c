// SPDX-License-Identifier: Apache-2.0
/*
 * Resolves a host name with c-ares. Each lookup has its own c-ares channel, so
 * each socket belongs to one request and nothing is cached between requests.
 * The queries are built here, so no search list or hosts file can change the
 * name that was recorded.
 */
#include <arpa/nameser.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <ares.h>

#include "callout.h"

#define QUERY_TIMEOUT_MS 2000
#define MAX_TRIES 3
/* How long to wait for one address family after the other has answered. */
#define OTHER_FAMILY_TIMEOUT_MS 500
#define TTL_MAX_SECONDS 300

struct query {
	struct lookup *lookup;
	int type;
	bool pending;
	int status;
	struct in6_addr addresses[MAX_ADDRESSES];
	int count;
};

struct socket_watch {
	LIST_ENTRY(socket_watch) link;
	struct event *event;
};

struct lookup {
	struct egress_request *request;
	const char *name;
	ares_channel channel;
	LIST_HEAD(, socket_watch) socket_watches;
	struct event *timer; /* for the first queries and for retries */
	struct event *other_family_timer; /* for OTHER_FAMILY_TIMEOUT_MS */
	struct query queries[2]; /* in order of preference */
	int ttl;
	bool was_stalled; /* dial_connect() returned -ENOBUFS */
	void (*on_complete)(void *user_data,
			    const struct lookup_result *result);
	void *user_data;
};

static ares_socket_t open_socket(int family, int type, int protocol, void *arg)
{
	return rg_socket_create(family, type);
}

static int close_socket(ares_socket_t fd, void *arg)
{
	return close(fd);
}

/* Gets a grant for each socket that c-ares connects to a resolver. */
static int connect_socket(ares_socket_t fd, const struct sockaddr *address,
			  ares_socklen_t len, void *arg)
{
	struct lookup *lookup = arg;
	struct rg_endpoint to;
	int err = rg_endpoint_from_sockaddr(&to, address);

	err = err   ?:
		      dial_connect(lookup->request, RELGATE_CLASS_LOOKUP, fd,
				   &to);
	lookup->was_stalled |= err == -ENOBUFS;
	errno = -err;
	return err ? -1 : 0;
}

static ares_ssize_t read_socket(ares_socket_t fd, void *buffer, size_t size,
				int flags, struct sockaddr *from,
				ares_socklen_t *from_len, void *arg)
{
	return recvfrom(fd, buffer, size, flags, from, from_len);
}

static ares_ssize_t write_socket(ares_socket_t fd, const struct iovec *parts,
				 int count, void *arg)
{
	const struct msghdr message = { .msg_iov = (struct iovec *)parts,
					.msg_iovlen = count };

	return sendmsg(fd, &message, MSG_NOSIGNAL);
}

static const struct ares_socket_functions socket_functions = {
	open_socket, close_socket, connect_socket, read_socket, write_socket,
};

static void limit_ttl(struct lookup *lookup, int ttl)
{
	if (ttl < lookup->ttl)
		lookup->ttl = ttl;
}

static int parse_a(struct query *query, const uint8_t *reply, int len)
{
	struct ares_addrttl found[MAX_ADDRESSES];
	int count = MAX_ADDRESSES;
	const int status = ares_parse_a_reply(reply, len, NULL, found, &count);

	for (int i = 0; status == ARES_SUCCESS && i < count; i++) {
		uint8_t *bytes = query->addresses[query->count++].s6_addr;

		bytes[10] = bytes[11] = 0xff;
		memcpy(bytes + 12, &found[i].ipaddr, sizeof(found[i].ipaddr));
		limit_ttl(query->lookup, found[i].ttl);
	}
	return status;
}

static int parse_aaaa(struct query *query, const uint8_t *reply, int len)
{
	struct ares_addr6ttl found[MAX_ADDRESSES];
	int count = MAX_ADDRESSES;
	const int status =
		ares_parse_aaaa_reply(reply, len, NULL, found, &count);

	for (int i = 0; status == ARES_SUCCESS && i < count; i++) {
		memcpy(&query->addresses[query->count++], &found[i].ip6addr,
		       sizeof(found[i].ip6addr));
		limit_ttl(query->lookup, found[i].ttl);
	}
	return status;
}

static void on_reply(void *arg, int status, int timeouts, uint8_t *reply,
		     int len)
{
	struct query *query = arg;

	query->pending = false;
	if (status == ARES_SUCCESS)
		status = query->type == ns_t_a ? parse_a(query, reply, len) :
						 parse_aaaa(query, reply, len);
	query->status = status;
}

/* The caller chooses @id, since c-ares may have no access to /dev/urandom. */
static void send_query(struct query *query, uint16_t id)
{
	uint8_t *message;
	int len;

	query->status = ares_create_query(query->lookup->name, ns_c_in,
					  query->type, id, 1, &message, &len,
					  0);
	if (query->status != ARES_SUCCESS)
		return;
	query->pending = true;
	ares_send(query->lookup->channel, message, len, on_reply, query);
	ares_free_string(message);
}

/*
 * Interleaves the address families, and calls on_complete, which frees @lookup.
 */
static void report_result(struct lookup *lookup)
{
	struct lookup_result result = { .ttl = lookup->ttl };
	struct address_list *addresses = &result.addresses;
	const int status = lookup->queries[0].status;

	for (int i = 0; i < MAX_ADDRESSES; i++)
		for (size_t j = 0; j < ARRAY_SIZE(lookup->queries); j++)
			if (i < lookup->queries[j].count)
				addresses->items[addresses->count++] =
					lookup->queries[j].addresses[i];
	if (!addresses->count &&
	    (status == ARES_SUCCESS || status == ARES_ENODATA ||
	     status == ARES_ENOTFOUND))
		result.error = rg_set_error(-ENOENT, "the name has no address");
	else if (!addresses->count)
		result.error = rg_set_error(
			status == ARES_ETIMEOUT ? -ETIMEDOUT : -ENOENT,
			"the lookup failed (see the policy's 'resolvers'): %s",
			ares_strerror(status));
	lookup->on_complete(lookup->user_data, &result);
}

/* Arms the timers, or reports the result if no query is pending or needed. */
static void advance_lookup(struct lookup *lookup)
{
	const struct query *queries = lookup->queries;
	const bool has_address = queries[0].count || queries[1].count;
	struct timeval timeout;

	if (queries[0].pending || queries[1].pending) {
		if (ares_timeout(lookup->channel, NULL, &timeout))
			evtimer_add(lookup->timer, &timeout);
		if (has_address &&
		    !evtimer_pending(lookup->other_family_timer, NULL))
			rg_timer_set(lookup->other_family_timer,
				     OTHER_FAMILY_TIMEOUT_MS);
	} else if (!has_address && lookup->was_stalled) {
		rg_timer_set(lookup->timer, GRANT_RETRY_MS);
	} else {
		report_result(lookup);
	}
}

static void on_other_family_timeout(evutil_socket_t fd, short events,
				    void *lookup)
{
	report_result(lookup);
}

static void on_socket(evutil_socket_t fd, short events, void *arg)
{
	struct lookup *lookup = arg;

	ares_process_fd(lookup->channel,
			events & EV_READ ? fd : ARES_SOCKET_BAD,
			events & EV_WRITE ? fd : ARES_SOCKET_BAD);
	advance_lookup(lookup);
}

/* Replaces the event for @fd when c-ares changes what it waits for. */
static void on_socket_state(void *arg, ares_socket_t fd, int wants_read,
			    int wants_write)
{
	const short events = (wants_read ? EV_READ : 0) |
			     (wants_write ? EV_WRITE : 0);
	struct lookup *lookup = arg;
	struct socket_watch *socket_watch;

	LIST_FOREACH(socket_watch, &lookup->socket_watches, link)
		if (event_get_fd(socket_watch->event) == fd)
			break;
	if (socket_watch) {
		LIST_REMOVE(socket_watch, link);
		event_free(socket_watch->event);
		free(socket_watch);
	}
	if (!events)
		return;
	socket_watch = rg_zalloc(sizeof(*socket_watch));
	socket_watch->event = event_new(current_process.base, fd,
					events | EV_PERSIST, on_socket, lookup);
	if (!socket_watch->event || event_add(socket_watch->event, NULL))
		rg_die("cannot add socket %d to the event loop", fd);
	LIST_INSERT_HEAD(&lookup->socket_watches, socket_watch, link);
}

static int set_resolvers(ares_channel channel)
{
	const size_t count = current_process.policy->resolver_count;
	rg_autofree struct ares_addr_port_node *nodes =
		rg_zalloc(count * sizeof(*nodes));

	for (size_t i = 0; i < count; i++) {
		const struct rg_endpoint *resolver =
			&current_process.policy->resolvers[i];
		const uint8_t *bytes = resolver->address.s6_addr;
		struct ares_addr_port_node *node = &nodes[i];

		node->next = i + 1 < count ? node + 1 : NULL;
		node->udp_port = node->tcp_port = resolver->port;
		if (IN6_IS_ADDR_V4MAPPED(&resolver->address)) {
			node->family = AF_INET;
			memcpy(&node->addr.addr4, bytes + 12, 4);
		} else {
			node->family = AF_INET6;
			memcpy(&node->addr.addr6, bytes, 16);
		}
	}
	return count ? ares_set_servers_ports(channel, nodes) : ARES_SUCCESS;
}

static int open_channel(struct lookup *lookup)
{
	struct ares_options options = {
		.flags = ARES_FLAG_NOSEARCH | ARES_FLAG_NOALIASES,
		.timeout = QUERY_TIMEOUT_MS,
		.tries = MAX_TRIES,
		.lookups = "b",
		.sock_state_cb = on_socket_state,
		.sock_state_cb_data = lookup,
	};
	const int status = ares_init_options(
		&lookup->channel, &options,
		ARES_OPT_FLAGS | ARES_OPT_TIMEOUTMS | ARES_OPT_TRIES |
			ARES_OPT_LOOKUPS | ARES_OPT_DOMAINS |
			ARES_OPT_SOCK_STATE_CB);

	if (status != ARES_SUCCESS)
		return status;
	ares_set_socket_functions(lookup->channel, &socket_functions, lookup);
	return set_resolvers(lookup->channel);
}

static void send_queries(struct lookup *lookup)
{
	const int status = lookup->channel ? ARES_SUCCESS :
					     open_channel(lookup);
	uint16_t ids[2];

	if (status != ARES_SUCCESS) {
		lookup->queries[0].status = status;
		return;
	}
	do
		rg_get_random_bytes(ids, sizeof(ids));
	while (ids[0] == ids[1]);
	lookup->was_stalled = false;
	send_query(&lookup->queries[0], ids[0]);
	send_query(&lookup->queries[1], ids[1]);
}

static void on_timer(evutil_socket_t fd, short events, void *arg)
{
	struct lookup *lookup = arg;

	if (lookup->queries[0].pending || lookup->queries[1].pending)
		ares_process_fd(lookup->channel, ARES_SOCKET_BAD,
				ARES_SOCKET_BAD);
	else
		send_queries(lookup);
	advance_lookup(lookup);
}

struct lookup *lookup_start(struct egress_request *request, const char *name,
			    void (*on_complete)(void *user_data,
						const struct lookup_result *),
			    void *user_data)
{
	struct lookup *lookup = rg_zalloc(sizeof(*lookup));

	*lookup = (struct lookup){
		.request = request,
		.name = name,
		.timer = process_new_event(on_timer, lookup),
		.other_family_timer =
			process_new_event(on_other_family_timeout, lookup),
		.queries = { { .lookup = lookup, .type = ns_t_a },
			     { .lookup = lookup, .type = ns_t_aaaa } },
		.ttl = TTL_MAX_SECONDS,
		.on_complete = on_complete,
		.user_data = user_data,
	};
	event_active(lookup->timer, 0, 0);
	return lookup;
}

void lookup_free(struct lookup *lookup)
{
	if (!lookup)
		return;
	/* This calls on_socket_state() for each socket, freeing its watch. */
	if (lookup->channel)
		ares_destroy(lookup->channel);
	event_free(lookup->timer);
	event_free(lookup->other_family_timer);
	free(lookup);
}
