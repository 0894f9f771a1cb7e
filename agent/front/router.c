// SPDX-License-Identifier: Apache-2.0
/* Routing: by HTTP path before the unwrap, and by service name after it. */
#include <string.h>

#include "lib/protocol/admin_command.h"

#include "activity.h"
#include "availability.h"
#include "common/process.h"
#include "connection.h"
#include "metrics.h"
#include "request.h"
#include "router.h"

/* Above this, the request port responds with 503. See also listener.c. */
#define SOFT_CONNECTION_LIMIT 8192
#define METRICS_PATH "/metrics"
#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4"

static bool matches_head(const struct rg_head *head, const char *method,
			 const char *target)
{
	return rg_span_equal_str(head->method, method) &&
	       rg_span_equal_str(head->target, target);
}

/* Operators and members also need the bundle of a node that is unavailable. */
static void send_bundle(struct connection *connection, bool only_if_available)
{
	const enum refusal refusal = availability_get_refusal();

	if (refusal == REFUSAL_NO_BUNDLE || (refusal && only_if_available))
		connection_refuse(connection, refusal);
	else
		connection_respond(connection, "application/cbor",
				   keyring_get_bundle());
}

static void handle_metrics_head(struct connection *connection,
				const struct rg_head *head)
{
	rg_autobuf struct rg_buf text = { 0 };

	if (!matches_head(head, "GET", METRICS_PATH)) {
		rg_set_error(-ENOENT,
			     "the metrics port answers only GET " METRICS_PATH);
		connection_refuse(connection, REFUSAL_NOT_FOUND);
		return;
	}
	metrics_write(&text);
	connection_respond(connection, METRICS_CONTENT_TYPE,
			   rg_buf_to_span(&text));
}

static enum connection_type get_post_type(const struct rg_head *head)
{
	if (matches_head(head, "POST", RG_PATH_REQUEST))
		return CONNECTION_TYPE_REQUEST;
	if (matches_head(head, "POST", RG_PATH_NACK))
		return CONNECTION_TYPE_NACK;
	if (matches_head(head, "POST", RG_PATH_ADMIN_COMMAND))
		return CONNECTION_TYPE_ADMIN_COMMAND;
	if (matches_head(head, "POST", RG_PATH_BYPASS) &&
	    current_process.policy->role == RG_ROLE_WORKER)
		return CONNECTION_TYPE_BYPASS;
	return CONNECTION_TYPE_UNKNOWN;
}

bool router_handle_head(struct connection *connection,
			const struct rg_head *head)
{
	if (connection->type == CONNECTION_TYPE_METRICS) {
		handle_metrics_head(connection, head);
	} else if (activity.connection_count > SOFT_CONNECTION_LIMIT) {
		rg_set_error(-EBUSY,
			     "the node has %d connections, which is the limit",
			     SOFT_CONNECTION_LIMIT);
		connection_refuse(connection, REFUSAL_CONNECTIONS);
	} else if (matches_head(head, "GET", RG_PATH_BUNDLE)) {
		send_bundle(connection, true);
	} else if (matches_head(head, "GET", RG_PATH_EVIDENCE)) {
		send_bundle(connection, false);
	} else {
		connection->type = get_post_type(head);
		if (connection->type != CONNECTION_TYPE_UNKNOWN)
			return true;
		rg_set_error(-ENOENT,
			     "a node answers GET %s, and POST %s and %s",
			     RG_PATH_BUNDLE, RG_PATH_REQUEST, RG_PATH_NACK);
		connection_refuse(connection, REFUSAL_NOT_FOUND);
	}
	return false;
}

void router_select_service(struct request *request, const char *name)
{
	const struct rg_policy *policy = current_process.policy;
	const bool is_admin_command = !strcmp(name, RG_SERVICE_OPERATOR);
	const bool is_member_link = !strcmp(name, RG_SERVICE_MEMBER);

	if (request->bypass.directions && (is_admin_command || is_member_link))
		request_abort(request, REFUSAL_UNKNOWN_SERVICE,
			      "only an app's requests can bypass");
	else if (is_admin_command && policy->operators.count)
		request_start_service(request, &admin_command_ops, name);
	else if (is_member_link && policy->ensemble.size)
		request_start_service(request, &member_link_ops, name);
	else
		request_start_service(request, &app_ops, name);
}
