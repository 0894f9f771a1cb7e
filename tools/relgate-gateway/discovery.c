// SPDX-License-Identifier: Apache-2.0
/* Finds nodes in options, files and DNS, a round at a time. */
#include <arpa/nameser.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* The calls that replace these are newer than Debian 12's c-ares. */
#define CARES_NO_DEPRECATED
#include <ares.h>

#include "lib/base/lines.h"
#include "lib/fs/file.h"

#include "gateway.h"
#include "record_set.h"

#define NODES_FILE_MAX ((size_t)1024 * 1024)
#define QUERY_TIMEOUT_MS 1000
#define QUERY_TRIES 3
#define TCP_TIMEOUT_MS 2000
/* The largest that avoids IP fragmentation on common paths. */
#define EDNS_PAYLOAD_SIZE 1232
/* A burst of thousands would overflow the socket buffers at either end. */
#define MAX_RUNNING_QUERIES 32
#define DNS_TIMER_MS 250

enum transport {
	TRANSPORT_UDP, /* c-ares itself retries over TCP if the TC bit is set */
	TRANSPORT_TCP,
	TRANSPORT_COUNT,
};

struct source {
	enum source_kind kind;
	const char *value;
};

struct query {
	char *name;
	uint16_t port; /* 0 for SRV */
	enum transport transport;
	struct record_set *set; /* gets the results */
	STAILQ_ENTRY(query) link;
};

struct dns_socket {
	struct event *event;
	LIST_ENTRY(dns_socket) link;
};

static struct source *sources;
static size_t source_count;
static ares_channel resolvers[TRANSPORT_COUNT];
static LIST_HEAD(, dns_socket) sockets;
static struct event *dns_timer;

/* The state of the current round. */
static unsigned int pending_count, running_count;
static void *query_tree; /* owns the round's queries, and removes duplicates */
static STAILQ_HEAD(, query) queue = STAILQ_HEAD_INITIALIZER(queue);
static bool is_complete;
static char *warning, *last_warning;

/*
 * Keeps the round's first error. It is logged unless it repeats the last one.
 */
static void save_warning(void)
{
	if (!warning)
		warning = rg_strdup(rg_get_error());
}

static void free_query(void *user_data)
{
	struct query *query = user_data;

	free(query->name);
	free(query);
}

/*
 * Ends the round when its last query, and discovery_run() itself, have
 * finished.
 */
static void decrement_pending_count(void)
{
	if (--pending_count)
		return;
	evtimer_del(dns_timer);
	if (warning && strcmp(warning, last_warning ?: "") != 0)
		rg_warn("%s", warning);
	free(last_warning);
	last_warning = warning;
	warning = NULL;
	tdestroy(query_tree, free_query);
	query_tree = NULL;
	record_sets_end_round();
	nodes_end_round(is_complete);
}

static int compare_queries(const void *left, const void *right)
{
	const struct query *a = left, *b = right;

	if (a->set != b->set)
		return (uintptr_t)a->set < (uintptr_t)b->set ? -1 : 1;
	return strcmp(a->name, b->name) ?: a->port - b->port;
}

static void enqueue_query(struct query *query, enum transport transport)
{
	query->transport = transport;
	STAILQ_INSERT_TAIL(&queue, query, link);
	pending_count++;
}

static void add_query(struct record_set *set, const char *name, uint16_t port)
{
	struct query *query = rg_zalloc(sizeof(*query)), **stored;

	*query = (struct query){ rg_strdup(name), port, .set = set };
	stored = tsearch(query, &query_tree, compare_queries);
	if (!stored)
		rg_die("out of memory");
	if (*stored == query)
		enqueue_query(query, TRANSPORT_UDP);
	else
		free_query(query);
}

static void resolve_name(const char *name, uint16_t port)
{
	add_query(record_set_get(name, port), name, port);
}

/* NXDOMAIN and NODATA are answers. After another failure, records are kept. */
static void record_query_status(const struct query *query, int status)
{
	if (status == ARES_SUCCESS)
		return;
	/* Some networks block DNS over TCP, and UDP has already answered. */
	if (query->transport == TRANSPORT_TCP) {
		query->set->tcp_failed = true;
		return;
	}
	if (status != ARES_ENOTFOUND && status != ARES_ENODATA)
		query->set->failed = true;
	rg_set_error(-ENOENT, "cannot look up %s: %s", query->name,
		     ares_strerror(status));
	save_warning();
}

/*
 * Consul drops the records that do not fit in a UDP answer, and by default sets
 * no TC bit. So any answer with several records of a type is repeated over TCP.
 */
static void finish_query(struct query *query, int status, size_t record_count)
{
	record_query_status(query, status);
	if (query->transport == TRANSPORT_UDP && record_count > 1)
		enqueue_query(query, TRANSPORT_TCP);
	running_count--;
	decrement_pending_count();
}

static void on_addresses(void *user_data, int status, int timeouts,
			 struct ares_addrinfo *result)
{
	struct query *query = user_data;
	size_t ipv4_count = 0, ipv6_count = 0;
	struct rg_endpoint endpoint;

	for (const struct ares_addrinfo_node *next = result ? result->nodes :
							      NULL;
	     next; next = next->ai_next) {
		if (rg_endpoint_from_sockaddr(&endpoint, next->ai_addr))
			continue;
		endpoint.port = query->port;
		record_set_add(query->set, &endpoint);
		ipv4_count += next->ai_family == AF_INET;
		ipv6_count += next->ai_family == AF_INET6;
	}
	if (result)
		ares_freeaddrinfo(result);
	finish_query(query, status, MAX(ipv4_count, ipv6_count));
}

static void on_services(void *user_data, int status, int timeouts,
			unsigned char *answer, int len)
{
	struct ares_srv_reply *records = NULL;
	struct query *query = user_data;
	size_t record_count = 0;

	if (status == ARES_SUCCESS)
		status = ares_parse_srv_reply(answer, len, &records);
	for (const struct ares_srv_reply *next = records; next;
	     next = next->next) {
		/*
		 * A target is absolute, and the root means "no such service".
		 */
		rg_autofree char *host = rg_asprintf("%s.", next->host);

		if (*next->host && next->port)
			add_query(query->set, host, next->port);
		record_count++;
	}
	ares_free_data(records);
	finish_query(query, status, record_count);
}

/*
 * Never called from a c-ares callback. c-ares closes a TCP connection only when
 * no query is left, and a single-threaded server answers no UDP query until
 * then.
 */
static void start_queries(void)
{
	static const struct ares_addrinfo_hints hints = {
		.ai_flags = ARES_AI_NOSORT,
		.ai_family = AF_UNSPEC,
	};

	while (running_count < MAX_RUNNING_QUERIES && !STAILQ_EMPTY(&queue)) {
		struct query *query = STAILQ_FIRST(&queue);
		ares_channel resolver = resolvers[query->transport];

		STAILQ_REMOVE_HEAD(&queue, link);
		running_count++;
		if (query->port)
			ares_getaddrinfo(resolver, query->name, NULL, &hints,
					 on_addresses, query);
		else
			ares_search(resolver, query->name, ns_c_in, ns_t_srv,
				    on_services, query);
	}
}

/* With @discover false, only checks the syntax of @text. */
static int parse_node(const char *text, bool discover)
{
	const char *colon = strrchr(text, ':');
	struct rg_endpoint endpoint;
	struct rg_url url;

	if (rg_url_parse_authority(&url, false, rg_span_from_str(text)))
		return rg_prefix_error(-EINVAL, "\"%s\" is not HOST[:PORT]",
				       text);
	endpoint.port = colon && !strchr(colon, ']') ? url.port :
						       RG_DEFAULT_LISTEN;
	if (discover && !url.host_is_address)
		resolve_name(url.host, endpoint.port);
	else if (discover && !rg_address_parse(url.host, &endpoint.address))
		nodes_mark_found(&endpoint);
	rg_url_free(&url);
	return 0;
}

static int read_nodes_file(const char *path, bool discover)
{
	rg_autobuf struct rg_buf file = {}, text = {};
	int err = rg_file_read(path, NODES_FILE_MAX, &file);
	char *rest, *line, *token, *token_state;

	rg_buf_normalize_lines(&text, rg_buf_to_span(&file));
	rest = (char *)rg_buf_to_str(&text);
	if (!err && strlen(rest) != text.len)
		return rg_set_error(-EINVAL, "%s is not UTF-8 text", path);
	for (size_t line_number = 1; !err && (line = strsep(&rest, "\n"));
	     line_number++) {
		line[strcspn(line, "#")] = '\0';
		for (; (token = strtok_r(line, " \t", &token_state));
		     line = NULL)
			if (parse_node(token, discover))
				return rg_prefix_error(-EINVAL, "%s:%zu", path,
						       line_number);
	}
	return err;
}

static int read_source(const struct source *source, bool discover)
{
	if (source->kind == SOURCE_NODE)
		return parse_node(source->value, discover);
	if (source->kind == SOURCE_FILE)
		return read_nodes_file(source->value, discover);
	if (discover)
		resolve_name(source->value, 0);
	return 0;
}

int discovery_add(enum source_kind kind, const char *value)
{
	sources = rg_realloc_array(sources, source_count + 1, sizeof(*sources));
	sources[source_count] = (struct source){ kind, value };
	return read_source(&sources[source_count++], false);
}

void discovery_run(void)
{
	if (pending_count)
		return;
	pending_count = 1;
	is_complete = true;
	rg_timer_set(dns_timer, DNS_TIMER_MS);
	for (size_t i = 0; i < source_count; i++) {
		if (read_source(&sources[i], true)) {
			is_complete = false;
			save_warning();
		}
	}
	start_queries();
	decrement_pending_count();
}

static void on_dns(evutil_socket_t fd, short events, void *user_data)
{
	const ares_channel *resolver = user_data;

	ares_process_fd(*resolver, events & EV_READ ? fd : ARES_SOCKET_BAD,
			events & EV_WRITE ? fd : ARES_SOCKET_BAD);
	start_queries();
}

static void on_dns_timer(evutil_socket_t fd, short events, void *unused)
{
	for (size_t i = 0; i < ARRAY_SIZE(resolvers); i++)
		on_dns(fd, 0, &resolvers[i]);
}

static void on_socket_state(void *user_data, ares_socket_t fd, int read,
			    int write)
{
	const short events = (read ? EV_READ : 0) | (write ? EV_WRITE : 0);
	struct dns_socket *socket;

	LIST_FOREACH(socket, &sockets, link)
		if (event_get_fd(socket->event) == fd)
			break;
	if (socket) {
		LIST_REMOVE(socket, link);
		event_free(socket->event);
		free(socket);
	}
	if (!events)
		return;
	socket = rg_zalloc(sizeof(*socket));
	socket->event = event_new(event_loop, fd, events | EV_PERSIST, on_dns,
				  user_data);
	event_add(socket->event, NULL);
	LIST_INSERT_HEAD(&sockets, socket, link);
}

static int init_resolver(enum transport transport, const char *servers)
{
	const bool tcp = transport == TRANSPORT_TCP;
	struct ares_options options = {
		.flags = tcp ? ARES_FLAG_USEVC : ARES_FLAG_EDNS,
		.ednspsz = EDNS_PAYLOAD_SIZE,
		.timeout = tcp ? TCP_TIMEOUT_MS : QUERY_TIMEOUT_MS,
		.tries = tcp ? 1 : QUERY_TRIES,
		.sock_state_cb = on_socket_state,
		.sock_state_cb_data = &resolvers[transport],
	};
	const int status = ares_init_options(
		&resolvers[transport], &options,
		ARES_OPT_FLAGS | ARES_OPT_EDNSPSZ | ARES_OPT_TIMEOUTMS |
			ARES_OPT_TRIES | ARES_OPT_SOCK_STATE_CB);

	if (status != ARES_SUCCESS)
		return rg_set_error(-EIO, "c-ares: %s", ares_strerror(status));
	if (servers &&
	    ares_set_servers_ports_csv(resolvers[transport], servers))
		return rg_set_error(-EINVAL, "--resolver takes ADDRESS[:PORT]");
	return 0;
}

int discovery_init(const char *servers)
{
	if (!source_count)
		return rg_set_error(
			-EINVAL,
			"name the nodes with --node, --nodes or --srv");
	dns_timer = event_new(event_loop, -1, EV_PERSIST, on_dns_timer, NULL);
	return init_resolver(TRANSPORT_UDP, servers) ?:
		       init_resolver(TRANSPORT_TCP, servers);
}
