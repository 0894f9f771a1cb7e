// SPDX-License-Identifier: Apache-2.0
/* Checks a call against the policy, and builds the head for its tool. */
#include <string.h>
#include <strings.h>

#include "call.h"

#define METHOD_MAX 128

/* The target is a path in a tunnel, and otherwise an absolute URL. */
static int parse_call_url(struct rg_url *url, const struct rg_head *head,
			  const struct rg_url *tunnel)
{
	int err;

	if (rg_span_equal_str(head->method, "CONNECT"))
		return rg_set_error(-EPERM, "nested CONNECT is not supported");
	if (tunnel && head->target.data[0] == '/') {
		*url = *tunnel;
		url->target = NULL;
		return rg_url_set_target(url, head->target);
	}
	err = rg_url_parse(url, head->target);
	if (!err && tunnel && !rg_url_is_same_origin(url, tunnel))
		return rg_set_error(
			-EPERM,
			"CONNECT names %s port %u, but the URL has another origin",
			tunnel->host, tunnel->port);
	return err;
}

/*
 * Refuses a Host header that differs from the URL. A server that shares its
 * address with others selects the site by that header.
 */
static int check_host(const struct call *call, const struct rg_head *head)
{
	const struct rg_span host = rg_head_find_header(head, "host");
	const struct rg_url *url = &call->origin.url;
	struct rg_url host_url;
	int err;

	if (!host.data || rg_span_equal(host, call->headers[0].value))
		return 0;
	err = rg_url_parse_authority(&host_url, url->tls, host);
	rg_url_free(&host_url);
	if (err || !rg_url_is_same_origin(&host_url, url))
		return rg_set_error(
			-EPERM, "the URL names %.*s, but the Host header %.*s",
			RG_SPAN_ARG(call->headers[0].value), RG_SPAN_ARG(host));
	return 0;
}

/*
 * Builds call->head from @url, which is what the policy was checked against,
 * instead of from the app's own target and Host header.
 */
static int build_upstream_head(struct call *call, const struct rg_head *head,
			       const struct rg_url *url)
{
	const size_t scheme_length = strlen(url->tls ? "https://" : "http://");
	const size_t target_length = strlen(url->target);
	struct rg_head *upstream_head = &call->head;

	rg_url_format(&call->url, url);
	call->headers[0] = (struct rg_header){
		.name = rg_span_from_str("host"),
		.value = RG_SPAN(call->url.data + scheme_length,
				 call->url.len - scheme_length - target_length),
	};
	*upstream_head = *head;
	upstream_head->headers = call->headers;
	upstream_head->header_count = 1;
	for (size_t i = 0; i < head->header_count; i++) {
		const struct rg_span name = head->headers[i].name;

		if (!rg_span_equal(name, call->headers[0].name) &&
		    !credential_is_header(call->origin.tool, name))
			call->headers[upstream_head->header_count++] =
				head->headers[i];
	}
	if (call->secret && call->secret->mask.pattern_count) {
		call->filter = filter_new(
			&call->secret->mask,
			&get_request_state(call->request)->large_decoder_count);
		filter_rewrite_request(call->filter, upstream_head,
				       call->headers);
	}
	/*
	 * The recorded head has the absolute URL, so it is larger than the one
	 * sent. It too must fit the limits, or the device could not parse it.
	 */
	upstream_head->target = rg_buf_to_span(&call->url);
	if (rg_head_check_size(upstream_head))
		return -EMSGSIZE;
	upstream_head->target = RG_SPAN(
		call->url.data + call->url.len - target_length, target_length);
	return check_host(call, head);
}

static int check_limits(const struct callout_request_state *request_state)
{
	if (request_state->attempt_count >= MAX_CALLS)
		return rg_set_error(-EDQUOT, CALL_LIMIT_FORMAT, MAX_CALLS);
	if (request_state->open_call_count >= MAX_OPEN_CALLS)
		return rg_set_error(
			-EDQUOT,
			"the request has %d calls open, which is the limit",
			MAX_OPEN_CALLS);
	return 0;
}

/* Sets call->origin.tool, and acquires a reference to its secret. */
static int find_tool(struct call *call, const struct rg_head *head,
		     const struct rg_url *url)
{
	char method[METHOD_MAX + 1];

	if (head->method.len > METHOD_MAX)
		return rg_set_error(-EINVAL,
				    "the method is longer than %d bytes",
				    METHOD_MAX);
	*(char *)mempcpy(method, head->method.data, head->method.len) = '\0';
	call->origin.tool = tools_match(call->request, method, url);
	if (!call->origin.tool)
		return -EACCES;
	call->secret = secret_get(call->origin.tool->secret);
	if (call->origin.tool->rule->credential.secret && !call->secret)
		return rg_set_error(
			-ENOKEY,
			"the node has no secret '%s' yet; push it with \"relgate node secret\"",
			call->origin.tool->rule->credential.secret);
	if (call->secret && !strcasecmp(method, "TRACE"))
		return rg_set_error(
			-EPERM,
			"TRACE would show the app the tool's credential");
	return 0;
}

/* Without TLS there is no ALPN, so the tool gets the app's HTTP version. */
static enum http_versions select_http_versions(const struct call *call)
{
	if (is_websocket(call))
		return VERSIONS_HTTP1;
	if (call->origin.url.tls)
		return VERSIONS_ANY;
	return call->app->peer->protocol == &http2 ? VERSIONS_HTTP2 :
						     VERSIONS_HTTP1;
}

int call_admit(struct call *call, const struct rg_head *head,
	       const struct rg_url *tunnel)
{
	struct rg_url *url = &call->origin.url;
	int err = check_limits(get_request_state(call->request));

	err = err ?: parse_call_url(url, head, tunnel);
	err = err ?: find_tool(call, head, url);
	if (!err) {
		credential_remove_from_query(call->origin.tool, url->target);
		err = build_upstream_head(call, head, url);
		call->origin.http_versions = select_http_versions(call);
	}
	rg_url_free(url);
	return err;
}
