// SPDX-License-Identifier: Apache-2.0
/* One request, from its hello to the final entry of its REL. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lib/protocol/admin_command.h"

#include "activity.h"
#include "bypass.h"
#include "common/process.h"
#include "connection.h"
#include "pool.h"
#include "records.h"
#include "request.h"
#include "router.h"

struct request *request_new(struct connection *connection)
{
	struct request *request = rg_zalloc(sizeof(*request));

	request->connection = connection;
	connection->request = request;
	return request;
}

int request_accept(struct connection *connection, struct rg_span hello_frame)
{
	struct rg_hello hello;
	const int ret = rg_hello_decode(&hello, hello_frame);

	if (!ret)
		admission_submit(request_new(connection), hello_frame);
	return ret;
}

void request_start_local(int fd, struct sandbox *sandbox)
{
	struct request *request = request_new(connection_new_local(fd));

	request->time = time(NULL);
	request_begin_serving(request, sandbox, 0);
}

static bool is_local(const struct request *request)
{
	return request->connection->type == CONNECTION_TYPE_LOCAL;
}

static bool is_service_running(const struct request *request)
{
	return request->ops && !request->response_ended;
}

void request_free_channel(struct request *request)
{
	rg_channel_free(request->channel);
	request->channel = NULL;
}

void request_free(struct request *request)
{
	if (!request)
		return;
	if (is_service_running(request))
		request->ops->stop_service(request);
	/* The REL cannot be delivered any more, so the app must stop. */
	if (request->sandbox) {
		sandbox_destroy(request->sandbox);
		pool_release_sandbox(request->sandbox);
	}
	admission_release(request);
	keys_client_cancel(request);
	bypass_call_free(request->bypass_call);
	request_free_channel(request);
	rg_chain_free(&request->chain);
	free(request->service_data);
	if (request->app)
		activity.open_request_count--;
	explicit_bzero(request, sizeof(*request));
	free(request);
}

void request_refuse(struct request *request, enum refusal refusal)
{
	request->state = REQUEST_FINISHED;
	admission_release(request);
	connection_refuse(request->connection, refusal);
}

void request_handle_declined(struct request *request, struct rg_span nack)
{
	rg_autobuf struct rg_buf frame = { 0 };

	request->state = REQUEST_FINISHED;
	rg_frame_append(&frame, nack);
	connection_respond(request->connection, RG_CHANNEL_TYPE,
			   rg_buf_to_span(&frame));
}

void request_handle_unwrapped(struct request *request,
			      const struct rg_request_secrets *secrets)
{
	struct connection *connection = request->connection;

	memcpy(request->wrap_digest, secrets->request, RG_DIGEST_SIZE);
	request->time = secrets->time;
	request->bypass = secrets->bypass;
	connection_set_timeout(connection, 0);
	connection_begin_frames(connection);
	request->channel =
		rg_channel_accept(secrets, &connection->output_frames);
	connection_wake(connection);

	/*
	 * RG_PATH_ADMIN_COMMAND skips admission control, so no other service
	 * may use it.
	 */
	if (connection->type == CONNECTION_TYPE_ADMIN_COMMAND &&
	    strcmp(secrets->service, RG_SERVICE_OPERATOR) != 0)
		request_abort(request, REFUSAL_UNKNOWN_SERVICE,
			      "%s takes only operators' orders; use %s",
			      RG_PATH_ADMIN_COMMAND, RG_PATH_REQUEST);
	else if (request->bypass.directions &&
		 current_process.policy->role == RG_ROLE_WORKER)
		bypass_call_start(request, secrets->service);
	else
		router_select_service(request, secrets->service);
}

void request_start_service(struct request *request,
			   const struct request_ops *ops, const char *name)
{
	request->ops = ops;
	request->service_data = rg_zalloc(ops->data_size);
	ops->start_service(request, name);
}

void request_begin_serving(struct request *request, struct sandbox *sandbox,
			   unsigned int timeout_seconds)
{
	request->state = REQUEST_SERVING;
	request->sandbox = sandbox;
	connection_set_timeout(request->connection, timeout_seconds);
	if (sandbox) {
		sandbox->request = request;
		records_start(request);
	} else {
		admission_release(request);
	}
	connection_wake(request->connection);
}

int request_read_part(struct request *request, struct rg_message_part *part)
{
	int ret;

	if (bypass_get_connection(request) &&
	    request->bypass.directions & RG_BYPASS_REQUEST)
		ret = bypass_read_part(request, part);
	else
		ret = connection_read_part(request->connection,
					   request->channel,
					   request->ops->max_frame_size, part);
	if (!ret && part->kind == RG_MESSAGE_PART_ABORT)
		return rg_set_error(-ECANCELED,
				    "the sender aborted the request");
	return ret;
}

bool request_has_capacity(struct request *request)
{
	struct connection *bypass_connection = bypass_get_connection(request);

	return connection_has_capacity(request->connection) &&
	       (!bypass_connection ||
		connection_has_capacity(bypass_connection));
}

void request_send_part(struct request *request,
		       const struct rg_message_part *part)
{
	struct connection *connection = request->connection;

	if (request->bypass_call && bypass_divert_part(request, part))
		return;
	if (is_local(request))
		rg_frame_append(&connection->stream.out, part->bytes);
	else
		rg_channel_write(request->channel, &connection->output_frames,
				 part);
}

void request_end_response(struct request *request)
{
	if (is_service_running(request))
		request->ops->stop_service(request);
	request->response_ended = true;
	/* A request aborted in an earlier state must also be signed. */
	request->state = REQUEST_SERVING;
	bypass_call_end_stream(request->bypass_call);
	if (request->sandbox)
		sandbox_destroy(request->sandbox);
	connection_set_timeout(request->connection, PEER_TIMEOUT_SECONDS);
	connection_wake(request->connection);
}

void request_abort(struct request *request, enum refusal refusal,
		   const char *format, ...)
{
	struct rg_message_part part = { .kind = RG_MESSAGE_PART_ABORT };
	char reason[1024];
	va_list args;

	va_start(args, format);
	vsnprintf(reason, sizeof(reason), format, args);
	va_end(args);
	rg_set_error(-ECANCELED, "%s", reason);
	refusal_record(refusal);
	part.bytes = rg_span_from_str(rg_get_error());
	request_send_part(request, &part);
	request_end_response(request);
}

void request_handle_signed(struct request *request, struct rg_span summary)
{
	const struct rg_rel_event event = {
		.kind = RG_EVENT_FINAL,
		.final = { .is_signed = !is_local(request), .bytes = summary },
	};
	rg_autobuf struct rg_buf encoded = { 0 };

	rg_rel_event_encode(&encoded, &event);
	records_append(request, rg_buf_to_span(&encoded));
	request->state = REQUEST_FINISHED;
	connection_end_response(request->connection);
}

static void start_signing(struct request *request)
{
	rg_autobuf struct rg_buf summary = { 0 };

	records_encode_summary(request, &summary);
	if (request->sandbox)
		pool_release_sandbox(request->sandbox);
	request->sandbox = NULL;
	admission_mark_started(request);
	request->state = REQUEST_SIGNING;
	connection_set_timeout(request->connection, 0);
	if (is_local(request))
		request_handle_signed(request, rg_buf_to_span(&summary));
	else
		keys_client_sign(request, rg_buf_to_span(&summary));
}

void request_advance(struct request *request)
{
	if (request->state != REQUEST_SERVING)
		return;
	if (is_service_running(request))
		request->ops->advance_service(request);
	/*
	 * An app may respond without reading the whole body. Discard the rest,
	 * so that the sender does not block on writing it.
	 */
	if (request->response_ended)
		connection_discard_body(request->connection);
	if (request->sandbox && !records_advance(request))
		return;
	if (request->response_ended || is_local(request))
		start_signing(request);
}

bool request_handle_timeout(struct request *request)
{
	switch (request->state) {
	case REQUEST_ADMITTING:
	case REQUEST_UNWRAPPING:
		admission_handle_timeout(request);
		return true;
	case REQUEST_JOINING:
		bypass_call_handle_timeout(request->bypass_call);
		return true;
	default:
		if (!is_service_running(request) ||
		    !request->ops->handle_timeout)
			return false;
		request->ops->handle_timeout(request);
		return true;
	}
}

bool request_is_waiting_for_app(const struct request *request)
{
	return (request->admission.state == ADMISSION_QUEUED ||
		request->admission.state == ADMISSION_STARTING) &&
	       !request->response_ended;
}
