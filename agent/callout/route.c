// SPDX-License-Identifier: Apache-2.0
/*
 * A route queues one request's calls to one origin, resolves the host, and
 * starts as many connections as the queued calls need.
 */
#include <stdlib.h>
#include <string.h>

#include <openssl/ssl.h>

#include "callout.h"

/* At this many routes, a request's least recently used idle one is freed. */
#define ROUTES_SOFT_LIMIT 256

bool origin_equal(const struct origin *a, const struct origin *b)
{
	return a->tool == b->tool && a->http_versions == b->http_versions &&
	       rg_url_is_same_origin(&a->url, &b->url);
}

void route_remove_waiter(struct waiter *waiter)
{
	struct route *route = waiter->route;

	if (!route)
		return;
	TAILQ_REMOVE(&route->waiters, waiter, link);
	route->waiter_count--;
	waiter->route = NULL;
}

static struct call *pop_waiting_call(struct route *route)
{
	struct waiter *waiter = TAILQ_FIRST(&route->waiters);

	route_remove_waiter(waiter);
	return waiter->call;
}

/* Fails the first @count queued calls, each with the current rg_get_error(). */
static void fail_waiters(struct route *route, int error, unsigned int count)
{
	rg_autofree char *reason = rg_strdup(rg_get_error());

	for (; count && route->waiter_count; count--)
		call_fail(pop_waiting_call(route),
			  rg_set_error(error, "%s", reason));
}

static void set_refused_address_error(const struct origin *origin,
				      const struct in6_addr *address)
{
	const struct rg_tool *rule = origin->tool->rule;
	const char *address_text = rg_address_format(RG_ADDRESS_TEXT, address);

	if (rg_tool_exposes_credential(rule, address))
		rg_set_error(
			-EACCES,
			"%s is at the public address %s, and plain HTTP would expose secret '%s': give tool '%s' an https URL",
			origin->url.host, address_text, rule->credential.secret,
			rule->name);
	else
		rg_set_error(
			-EACCES,
			"%s is at %s, which %s: add it to the 'addresses' of tool '%s'",
			origin->url.host, address_text,
			rule->address_count ? "is not listed" : "is not public",
			rule->name);
}

/*
 * Applies the policy to the resolved addresses, so that DNS cannot direct an
 * allowed name to a forbidden address. Refuses the queued calls if none is
 * left.
 */
static void set_allowed_addresses(struct route *route,
				  const struct address_list *resolved)
{
	const struct tool *tool = route->origin.tool;
	struct address_list *allowed = &route->addresses;

	allowed->count = 0;
	for (size_t i = 0; i < resolved->count; i++)
		if (tool_may_dial(tool, &resolved->items[i]) &&
		    !rg_tool_exposes_credential(tool->rule,
						&resolved->items[i]))
			allowed->items[allowed->count++] = resolved->items[i];
	if (allowed->count)
		return;
	set_refused_address_error(&route->origin, &resolved->items[0]);
	fail_waiters(route, -EACCES, route->waiter_count);
}

static void on_lookup_result(void *user_data,
			     const struct lookup_result *result)
{
	struct route *route = user_data;

	if (result->error)
		fail_waiters(route, result->error, route->waiter_count);
	else
		set_allowed_addresses(route, &result->addresses);
	route->addresses_expiry_time = rg_get_monotonic_seconds() + result->ttl;
	route->lookup_recorded = false;
	lookup_free(route->lookup);
	route->lookup = NULL;
	route_schedule(route);
}

/*
 * Starts the lookup only after its event has been flushed, because a DNS query
 * discloses the name. If the channel is full, routes_resume() leads here again,
 * and lookup_recorded prevents a duplicate event.
 */
static void resolve_host(struct route *route)
{
	const struct rg_url *url = &route->origin.url;
	struct address_list literal = { .count = 1 };

	if (url->host_is_address) {
		rg_address_parse(url->host, literal.items);
		set_allowed_addresses(route, &literal);
		return;
	}
	if (!route->lookup_recorded)
		egress_record_event(route->request,
				    &(struct rg_rel_event){
					    .kind = RG_EVENT_LOOKUP,
					    .lookup.name =
						    rg_span_from_str(url->host),
				    });
	route->lookup_recorded = true;
	if (!route->lookup && egress_flush_records(route->request))
		route->lookup = lookup_start(route->request, url->host,
					     on_lookup_result, route);
}

/* One connection is enough, unless the origin is known to use HTTP/1.1. */
static unsigned int get_required_dial_count(const struct route *route)
{
	return route->needs_connection_per_call ? route->waiter_count :
						  route->waiter_count > 0;
}

/* Attaches queued calls to available connections, then dials for the rest. */
static void advance_route(evutil_socket_t fd, short events, void *arg)
{
	struct route *route = arg;
	struct exchange *exchange;

	while (route->waiter_count &&
	       (exchange = upstreams_open_exchange(route)))
		call_attach(pop_waiting_call(route), exchange);
	if (route->dial_count >= get_required_dial_count(route))
		return;
	if (!route->addresses.count)
		resolve_host(route);
	while (route->addresses.count &&
	       route->dial_count < get_required_dial_count(route) &&
	       egress_flush_records(route->request)) {
		route->dial_count++;
		upstream_dial(route);
	}
}

void route_schedule(struct route *route)
{
	if (route->waiter_count)
		event_active(route->event, 0, 0);
}

/*
 * Each finished dial dequeues at least one waiting call, so a tool that keeps
 * closing connections cannot cause an endless loop of dials.
 */
void route_finish_dial(struct route *route, struct peer *peer, int error)
{
	struct exchange *exchange;

	route->dial_count--;
	if (!peer) {
		fail_waiters(route, error,
			     route->needs_connection_per_call ?
				     1 :
				     route->waiter_count);
	} else if (route->waiter_count) {
		route->needs_connection_per_call = peer->protocol == &http1;
		exchange = peer->protocol->open(peer);
		if (exchange)
			call_attach(pop_waiting_call(route), exchange);
		else
			fail_waiters(route, peer_get_error(peer), 1);
	}
	route_schedule(route);
}

static void route_free(struct route *route)
{
	struct callout_request_state *request_state =
		get_request_state(route->request);

	upstreams_release(route);
	lookup_free(route->lookup);
	SSL_SESSION_free(route->session.state);
	event_free(route->event);
	TAILQ_REMOVE(&request_state->routes, route, link);
	request_state->route_count--;
	explicit_bzero(route, sizeof(*route));
	free(route);
}

static void evict_idle_route(struct callout_request_state *request_state)
{
	struct route *route;

	TAILQ_FOREACH_REVERSE(route, &request_state->routes, route_list, link)
	{
		if (!route->waiter_count && upstreams_are_idle(route)) {
			route_free(route);
			return;
		}
	}
}

static struct route *route_new(struct egress_request *request,
			       const struct origin *origin)
{
	struct callout_request_state *request_state =
		get_request_state(request);
	struct route *route = rg_zalloc(sizeof(*route));

	if (request_state->route_count >= ROUTES_SOFT_LIMIT)
		evict_idle_route(request_state);
	request_state->route_count++;
	route->request = request;
	route->origin = *origin;
	route->needs_connection_per_call = origin->http_versions ==
					   VERSIONS_HTTP1;
	route->event = process_new_event(advance_route, route);
	TAILQ_INIT(&route->waiters);
	return route;
}

static struct route *get_or_create_route(struct egress_request *request,
					 const struct origin *origin)
{
	struct route_list *routes = &get_request_state(request)->routes;
	struct route *route;

	TAILQ_FOREACH(route, routes, link)
		if (origin_equal(&route->origin, origin))
			break;
	if (route)
		TAILQ_REMOVE(routes, route, link);
	else
		route = route_new(request, origin);
	TAILQ_INSERT_HEAD(routes, route, link);
	return route;
}

void route_assign_call(struct egress_request *request,
		       const struct origin *origin, struct waiter *waiter)
{
	struct route *route = get_or_create_route(request, origin);

	if (!route->waiter_count) {
		struct exchange *exchange = upstreams_open_exchange(route);

		if (exchange) {
			call_attach(waiter->call, exchange);
			return;
		}
		if (rg_get_monotonic_seconds() >= route->addresses_expiry_time)
			route->addresses.count = 0;
	}
	waiter->route = route;
	TAILQ_INSERT_TAIL(&route->waiters, waiter, link);
	route->waiter_count++;
	route_schedule(route);
}

void routes_resume(struct egress_request *request)
{
	struct route *route;

	TAILQ_FOREACH(route, &get_request_state(request)->routes, link) {
		upstreams_schedule(route);
		route_schedule(route);
	}
}

void routes_free(struct egress_request *request)
{
	struct route *route;

	while ((route = TAILQ_FIRST(&get_request_state(request)->routes)))
		route_free(route);
}
