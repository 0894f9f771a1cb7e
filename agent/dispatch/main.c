// SPDX-License-Identifier: Apache-2.0
/* dispatch: serves the app's calls to http://SERVICE.worker/. */
#include <string.h>
#include <sys/socket.h>

#include <seccomp.h>

#include "lib/base/text.h"

#include "ensemble.h"

#define DOMAIN ".worker"

static const int syscalls[] = { SCMP_SYS(accept4), SCMP_SYS(connect),
				SCMP_SYS(setsockopt), SCMP_SYS(socket) };

/* Checks that @request may call @url, and cuts url->host to the service. */
static int parse_service(const struct egress_request *request,
			 struct rg_url *url)
{
	const size_t len = strlen(url->host), suffix = strlen(DOMAIN);

	if (len <= suffix || strcmp(url->host + len - suffix, DOMAIN) != 0)
		return rg_set_error(
			-EINVAL, "a worker's URL is http://SERVICE" DOMAIN "/");
	url->host[len - suffix] = '\0';
	if (!request->attested)
		return rg_set_error(
			-EPERM,
			"only a request from a device, to a sealed node, can call a worker");
	if (!rg_strings_contain(&request->app->workers, url->host))
		return rg_set_error(
			-EPERM,
			"the policy does not allow the call; add %s to the workers of app %s",
			url->host, request->app->name);
	if (request->closing)
		return rg_set_error(-ECANCELED, "the request ended first");
	return 0;
}

/* An app requests a bypass by forwarding the header that front gave it. */
static int prepare_bypass(const struct egress_request *request,
			  const struct rg_head *head, struct rg_bypass *bypass)
{
	const struct rg_span header =
		rg_head_find_header(head, RG_HEADER_BYPASS);

	if (!header.data)
		return 0;
	if (rg_bypass_parse(header, &bypass->directions))
		return -EINVAL;
	if (bypass->directions & ~request->bypass.directions)
		return rg_set_error(
			-EPERM,
			"the device did not request that bypass, or another call has used it");
	if (bypass->directions & RG_BYPASS_REQUEST) {
		if (head->length > 0)
			return rg_set_error(
				-EINVAL,
				"a call whose body is the device's cannot have its own");
		memcpy(bypass->payload_key, request->bypass.payload_key,
		       sizeof(bypass->payload_key));
	}
	if (bypass->directions & RG_BYPASS_RESPONSE)
		memcpy(bypass->response_key, request->bypass.response_key,
		       sizeof(bypass->response_key));
	rg_get_random_bytes(bypass->nonce, sizeof(bypass->nonce));
	return 0;
}

static void send_error_response(struct client *client, unsigned int status)
{
	rg_http_refuse(client->http, status, "relgate: %s", rg_get_error());
	client->is_closing = true;
}

static void send_busy_response(struct client *client)
{
	rg_prefix_error(-EBUSY, "relgate: busy: no worker accepted the call");
	rg_http_refuse_busy(client->http, rg_get_error());
	client->is_closing = true;
}

static void record_refusal(struct egress_request *request,
			   const struct rg_head *head)
{
	rg_autobuf struct rg_buf url = { 0 };

	rg_buf_append_str(&url, "http://");
	rg_buf_append_escaped(&url, rg_head_find_header(head, "host"));
	rg_buf_append_escaped(&url, head->target);
	egress_record_event(
		request,
		&(struct rg_rel_event){
			.kind = RG_EVENT_REFUSED,
			.refused = { head->method, rg_buf_to_span(&url),
				     rg_span_from_str(rg_get_error()) },
		});
	egress_flush_records(request);
}

static void handle_call(struct client *client, const struct rg_head *head)
{
	struct egress_request *request = client->base.request;
	struct rg_bypass bypass = { 0 };
	struct worker *worker = NULL;
	struct rg_url url = { 0 };
	const int ret =
		rg_url_parse_authority(&url, false, rg_head_find_header(head, "host")) ?:
			parse_service(request, &url) ?:
			prepare_bypass(request, head, &bypass);

	if (!ret)
		worker = workers_choose(request, url.host, &bypass,
					&(struct endpoint_set){ 0 });
	if (worker) {
		call_start(client, worker, url.host, head, &bypass);
		/* Only one call may use the bypass. */
		if (bypass.directions)
			explicit_bzero(&request->bypass, sizeof(bypass));
	} else {
		record_refusal(request, head);
		send_error_response(client, ret ? 403 : 503);
	}
	explicit_bzero(&bypass, sizeof(bypass));
	rg_url_free(&url);
}

/* Returns true after progress, and false to wait for an event. */
static bool read_next_call(struct client *client)
{
	struct rg_stream *stream = &client->base.stream;
	struct egress_request *request = client->base.request;
	struct rg_message_part part;
	int ret;

	if (!egress_flush_records(request) || !rg_stream_flush(stream))
		return false;
	/*
	 * Wait for the first list of workers, unless parse_service() would
	 * refuse the call anyway.
	 */
	if (request->attested && !request->closing && workers_are_pending())
		return false;
	ret = rg_http_read(client->http, &stream->in, stream->eof, &part);
	if (ret)
		send_error_response(client, ret == -EMSGSIZE ? 431 : 400);
	else if (part.kind == RG_MESSAGE_PART_HEAD)
		handle_call(client, part.head);
	else
		return rg_stream_fill(stream);
	return true;
}

/* Returns true once the call has ended, and false to wait for an event. */
static bool advance_call(struct client *client)
{
	const int ret = call_advance(client->call);

	if (ret < 0 && client->workers_busy)
		send_busy_response(client);
	else if (ret < 0 && !client->is_truncated)
		send_error_response(client, 502);
	else if (client->is_truncated ||
		 (ret && !rg_http_is_reusable(client->http)))
		client->is_closing = true;
	return ret;
}

static void advance_client(struct egress_client *base)
{
	struct client *client = (struct client *)base;
	struct rg_stream *stream = &base->stream;
	bool has_progress = true;

	if (!client->http)
		client->http = rg_http_new_server(&stream->out);
	while (has_progress && !client->is_closing)
		has_progress = client->call ? advance_call(client) :
					      read_next_call(client);
	if (client->is_closing && rg_stream_flush(stream)) {
		if (client->is_truncated) {
			rg_stream_set_abortive_close(stream);
			egress_client_close(base);
			return;
		}
		shutdown(stream->fd, SHUT_WR);
		rg_stream_discard(stream);
	}
	if (client->call ? stream->hangup :
			   stream->error || (stream->eof && !stream->out.len))
		egress_client_close(base);
}

static void release_client(struct egress_client *base)
{
	struct client *client = (struct client *)base;

	if (client->call)
		call_abandon(client->call);
	rg_http_free(client->http);
}

static int handle_monitor_message(struct rg_ipc_message *message)
{
	return current_process.policy->ensemble.size ?
		       tunnels_handle_monitor_message(message) :
		       egress_handle_message(message);
}

int main(void)
{
	static const struct egress_ops ops = {
		.client_size = sizeof(struct client),
		.advance_client = advance_client,
		.release_client = release_client,
		.release_request = workers_release_request,
	};

	process_start(PROCESS_DISPATCH, handle_monitor_message);
	if (current_process.policy->ensemble.size)
		ensemble_init();
	workers_init();
	process_open_ipc(PROCESS_SCOUT, workers_handle_message);
	egress_init(&ops);
	process_run(syscalls, ARRAY_SIZE(syscalls), RG_SPAN("", 0));
}
