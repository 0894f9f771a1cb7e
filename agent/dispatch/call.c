// SPDX-License-Identifier: Apache-2.0
/*
 * One call to a validated worker, over the channel that a device would use.
 *
 * A worker gets only the hello until it accepts. Each attempt has its own data
 * key, so a worker that refuses can decrypt none of the call, even if it opens
 * its wrap, and the call can fail over to another worker.
 */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

/*
 * A worker's REL holds denials and a final entry, and no calls. A leader's
 * member entries do not count toward this limit.
 */
#define MAX_WORKER_REL (256 * 1024)
#define GRANT_TIMEOUT_SECONDS 5
#define ACCEPT_TIMEOUT_SECONDS 60
#define FINAL_ENTRY_TIMEOUT_SECONDS 5
/* No attempt starts later. A busy worker may queue a hello for 5 s. */
#define FAILOVER_TIMEOUT_SECONDS 10

static_assert(
	(RG_MEMBERS_MAX - 1) * RG_MEMBER_ENTRY_MAX + MAX_WORKER_REL <
		RG_REL_ENTRY_MAX - 64 * 1024,
	"a leader's REL must fit in one entry of the proxy's, with an error");

struct call {
	struct egress_request *request;
	struct client *client; /* NULL once the app has disconnected */
	struct worker *worker; /* of the current attempt */
	char *service;
	const struct rg_head *head; /* the app's; valid until it is encrypted */
	struct endpoint_set tried;
	time_t failover_deadline; /* by rg_get_monotonic_seconds() */
	/* Only one worker may get a wrap with the device's bypass keys. */
	bool has_bypass;
	bool found_busy_worker;
	struct event *timer;
	time_t grant_deadline; /* monotonic seconds; 0 before the first try */
	bool timed_out;

	struct connection connection;
	unsigned int status; /* of the HTTP response that carries the frames */

	bool is_head_request;
	int64_t body_remaining; /* of the response; negative if unknown */
	size_t forwarded_size; /* response bytes sent or queued to the app */
	char *abort_reason; /* set if the worker aborted its response */
	struct rg_buf entries; /* the worker's REL so far */
	size_t member_entries_size; /* at the start of @entries */
};

static const struct rg_exchange_state *get_state(const struct call *call)
{
	return rg_exchange_get_state(call->connection.exchange);
}

/*
 * Omits the member entries if every follower was named, and the request's REL
 * already has the same entries from this leader.
 */
static struct rg_span get_entries_to_record(const struct call *call)
{
	const struct rg_span members =
		RG_SPAN(call->entries.data, call->member_entries_size);

	if (members.len && get_state(call)->is_request_started &&
	    !workers_update_members(call->request, call->worker, members))
		return RG_SPAN(members.data + members.len,
			       call->entries.len - members.len);
	return rg_buf_to_span(&call->entries);
}

static void end_attempt(struct call *call)
{
	connection_close(&call->connection);
	worker_put(call->worker);
}

/* Records the outcome with the worker's REL so far, and frees @call. */
static int finish_call(struct call *call, int result)
{
	struct rg_rel_event event = { .kind = RG_EVENT_WORKER };

	memcpy(event.worker.bundle_digest, call->worker->digest,
	       RG_DIGEST_SIZE);
	event.worker.entries = get_entries_to_record(call);
	if (result < 0) {
		rg_prefix_error(result, "worker %s", call->worker->node.name);
		event.worker.error = rg_span_from_str(rg_get_error());
		/* Once the socket is closed, the gate would drop its reset. */
		rg_stream_set_abortive_close(&call->connection.stream);
	}
	/* Without a grant nothing was sent, so there is no call to record. */
	if (rg_stream_is_open(&call->connection.stream))
		egress_record_event(call->request, &event);
	egress_flush_records(call->request);
	egress_remove_hold(call->request);

	if (call->client)
		call->client->call = NULL;
	end_attempt(call);
	event_free(call->timer);
	rg_buf_free(&call->entries);
	free(call->service);
	free(call->abort_reason);
	free(call);
	return result;
}

static void on_worker_event(void *user_data)
{
	struct call *call = user_data;

	if (call->client)
		egress_client_advance(&call->client->base);
	else
		call_advance(call);
}

/*
 * Before the connection is open, the timer triggers a grant attempt. Afterwards
 * it is the timeout for the accept, or for an abandoned call's final entry.
 */
static void on_timer(evutil_socket_t fd, short events, void *user_data)
{
	struct call *call = user_data;

	call->timed_out = rg_stream_is_open(&call->connection.stream);
	on_worker_event(call);
}

/* Takes over the reference to @worker. */
static void start_attempt(struct call *call, struct worker *worker,
			  const struct rg_bypass *bypass)
{
	const struct rg_node *node = &worker->node;
	const struct rg_exchange_options options = {
		.candidates = &node,
		.candidate_count = 1,
		.channel.service = call->service,
		.channel.now = workers_get_time(call->request),
		.channel.bypass = bypass,
		.channel.session = worker_get_session(worker),
		.head = call->head,
		.defer_request = true,
	};

	call->worker = worker;
	call->tried.endpoints[call->tried.count++] = worker->endpoint;
	call->grant_deadline = 0;
	call->timed_out = false;
	call->status = 0;
	call->connection.exchange = rg_exchange_new(&options);
}

void call_start(struct client *client, struct worker *worker,
		const char *service, const struct rg_head *head,
		const struct rg_bypass *bypass)
{
	struct call *call = rg_zalloc(sizeof(*call));

	call->request = client->base.request;
	call->client = client;
	call->service = rg_strdup(service);
	call->head = head;
	call->failover_deadline =
		rg_get_monotonic_seconds() + FAILOVER_TIMEOUT_SECONDS;
	call->has_bypass = bypass->directions;
	call->body_remaining = -1;
	call->is_head_request = rg_span_equal_str(head->method, "HEAD");
	call->timer = process_new_event(on_timer, call);
	start_attempt(call, worker, bypass);
	client->call = call;
	egress_add_hold(call->request);
}

static bool may_fail_over(const struct call *call)
{
	return call->client && !call->request->closing && !call->has_bypass &&
	       call->tried.count < ARRAY_SIZE(call->tried.endpoints) &&
	       rg_get_monotonic_seconds() < call->failover_deadline;
}

/*
 * For a worker that failed with @error before it accepted. Returns 0 if another
 * attempt has started, or else the call's error.
 */
static int fail_over(struct call *call, int error)
{
	static const struct rg_bypass no_bypass;
	rg_autofree char *error_message = rg_strdup(rg_get_error());
	rg_autofree char *reason = NULL;
	struct worker *next = NULL;

	call->found_busy_worker |= call->status == 503;
	if (may_fail_over(call))
		next = workers_choose(call->request, call->service, &no_bypass,
				      &call->tried);
	if (!next) {
		/* A request has one bypass, so the app cannot retry it. */
		if (call->client && !call->has_bypass)
			call->client->workers_busy = call->found_busy_worker;
		return rg_set_error(error, "%s", error_message);
	}
	reason = rg_asprintf(
		"failover: the worker did not accept a call, and got none of that call: %s",
		error_message);
	workers_record_refusal(call->request, call->worker, call->service,
			       reason);
	rg_stream_set_abortive_close(&call->connection.stream);
	end_attempt(call);
	start_attempt(call, next, &no_bypass);
	/* The event loop connects to the next worker. */
	rg_timer_set(call->timer, 0);
	return 0;
}

/* The attestation is in the REL before the kernel is asked for the grant. */
static int connect_to_worker(struct call *call)
{
	const struct rg_grant grant = {
		.request = call->request->id,
		.class = RELGATE_CLASS_WORKER,
		.lifetime_ms = RELGATE_MAX_LIFETIME_MS,
	};
	int ret;

	if (!egress_flush_records(call->request) ||
	    evtimer_pending(call->timer, NULL))
		return 0;
	if (!call->grant_deadline)
		call->grant_deadline =
			rg_get_monotonic_seconds() + GRANT_TIMEOUT_SECONDS;
	ret = connection_open(&call->connection, call->worker, grant,
			      on_worker_event, call);
	if (ret) {
		if (ret != -ENOBUFS ||
		    rg_get_monotonic_seconds() > call->grant_deadline)
			return ret;
		rg_timer_set(call->timer, GRANT_RETRY_MS);
		return 0;
	}
	rg_timer_set(call->timer, ACCEPT_TIMEOUT_SECONDS * 1000);
	return 0;
}

static int forward_request(struct call *call)
{
	struct connection *connection = &call->connection;
	struct rg_exchange *exchange = connection->exchange;
	struct rg_stream *app = &call->client->base.stream;
	struct rg_message_part part;
	int ret = 0;

	while (rg_exchange_is_writable(exchange) &&
	       rg_stream_has_capacity(&connection->stream)) {
		ret = rg_http_read(call->client->http, &app->in, app->eof,
				   &part);
		if (ret ||
		    (part.kind == RG_MESSAGE_PART_NONE && !rg_stream_fill(app)))
			break;
		if (part.kind == RG_MESSAGE_PART_NONE)
			continue;
		rg_exchange_write(exchange, &part);
		if (rg_exchange_get_output(exchange).len >=
		    RG_STREAM_HIGH_WATER)
			connection_queue_output(connection);
	}
	connection_queue_output(connection);
	rg_stream_flush(&connection->stream);
	return ret ? rg_prefix_error(ret, "the app's request") : 0;
}

static int write_to_app(struct call *call, const struct rg_message_part *part)
{
	const struct rg_buf *out = &call->client->base.stream.out;
	const size_t before = out->len;
	const int ret = rg_http_write(call->client->http, part);

	call->forwarded_size += out->len - before;
	return ret;
}

static int append_entry(struct call *call, struct rg_span entry)
{
	if (call->entries.len + entry.len >
	    call->member_entries_size + MAX_WORKER_REL)
		return rg_set_error(-EMSGSIZE,
				    "the REL is larger than %d bytes",
				    MAX_WORKER_REL);
	rg_buf_append(&call->entries, entry);
	return 0;
}

static int handle_response_part(struct call *call,
				const struct rg_message_part *part)
{
	if (part->kind == RG_MESSAGE_PART_HEAD) {
		call->body_remaining = part->head->length;
		if (call->body_remaining == RG_LENGTH_NO_BODY ||
		    !rg_response_has_body(call->is_head_request,
					  part->head->status))
			call->body_remaining = 0;
	} else if (part->kind == RG_MESSAGE_PART_END) {
		call->body_remaining = 0;
	} else if (call->body_remaining > 0) {
		call->body_remaining -= (int64_t)part->bytes.len;
	}
	return call->client ? write_to_app(call, part) : 0;
}

static int handle_event(struct call *call,
			const struct rg_exchange_event *event)
{
	switch (event->kind) {
	case RG_EXCHANGE_WRITABLE:
		/*
		 * From here on, only the grant's lease limits the call's time.
		 */
		evtimer_del(call->timer);
		rg_stream_wake(&call->connection.stream);
		return 0;
	case RG_EXCHANGE_MEMBER_ENTRY:
		call->member_entries_size += event->part.bytes.len;
		return append_entry(call, event->part.bytes);
	case RG_EXCHANGE_ENTRY:
		return append_entry(call, event->part.bytes);
	case RG_EXCHANGE_RESPONSE:
		return handle_response_part(call, &event->part);
	case RG_EXCHANGE_ABORTED:
		call->abort_reason = rg_span_dup(event->part.bytes);
		return 0;
	default:
		return 0;
	}
}

/* A response other than 200 is not encrypted, so its text is untrusted. */
static int handle_http_part(struct call *call,
			    const struct rg_message_part *part)
{
	if (part->kind == RG_MESSAGE_PART_HEAD) {
		call->status = part->head->status;
	} else if (call->status != 200) {
		return rg_set_error(-ECONNREFUSED, "HTTP status %u: %.*s",
				    call->status, RG_SPAN_ARG(part->bytes));
	} else if (part->kind == RG_MESSAGE_PART_BODY) {
		rg_exchange_feed(call->connection.exchange, part->bytes);
	} else {
		return rg_set_error(
			-EBADMSG, "the response ended before the final entry");
	}
	return 0;
}

/* Returns 1 after progress, 0 to wait for input, or an error. */
static int receive_next(struct call *call)
{
	struct rg_stream *stream = &call->connection.stream;
	struct rg_exchange_event event;
	struct rg_message_part part;
	int ret = rg_exchange_read(call->connection.exchange, &event);

	if (ret || event.kind != RG_EXCHANGE_NEED_INPUT)
		return ret ?: handle_event(call, &event) ?: 1;
	ret = rg_http_read(call->connection.http, &stream->in, stream->eof,
			   &part);
	if (!ret && part.kind != RG_MESSAGE_PART_NONE)
		return handle_http_part(call, &part) ?: 1;
	if (stream->eof && stream->error)
		return rg_set_error(stream->error, "%s",
				    strerror(-stream->error));
	if (stream->eof && !ret)
		return rg_set_error(-ECONNRESET,
				    "the peer closed the connection");
	return ret ?: rg_stream_fill(stream);
}

/*
 * An app that has the complete response may end its request at once, so the
 * last bytes stay in the output buffer until the worker's final entry arrives.
 */
static bool is_withholding_output(const struct call *call)
{
	return !call->client || !call->body_remaining;
}

/* Returns 1 after the final entry, 0 to wait for an event, or an error. */
static int forward_response(struct call *call)
{
	int ret = 1;

	while (ret > 0 &&
	       !rg_exchange_is_finalized(call->connection.exchange) &&
	       (is_withholding_output(call) ||
		rg_stream_has_capacity(&call->client->base.stream)))
		ret = receive_next(call);
	if (ret < 0)
		return ret;
	if (rg_exchange_is_finalized(call->connection.exchange))
		return call->abort_reason ? rg_set_error(-ECONNABORTED, "%s",
							 call->abort_reason) :
					    1;
	if (!is_withholding_output(call))
		rg_stream_flush(&call->client->base.stream);
	return 0;
}

/*
 * Removes a failed call's response from the output, so that an error response
 * can replace it. If the app has received any of it, marks it truncated
 * instead.
 */
static void withdraw_response(const struct call *call)
{
	struct client *client = call->client;
	struct rg_buf *out = &client->base.stream.out;

	client->is_truncated = out->len < call->forwarded_size;
	if (!client->is_truncated) {
		out->len -= call->forwarded_size;
		rg_http_free(client->http);
		client->http = rg_http_new_server(out);
	} else if (is_withholding_output(call)) {
		/* The withheld bytes would make the response look complete. */
		out->len = 0;
	}
}

static int set_timeout_error(const struct call *call)
{
	if (!call->client)
		return rg_set_error(
			-ETIMEDOUT,
			"the app disconnected before the response ended");
	return rg_set_error(-ETIMEDOUT,
			    "the call was not accepted within %d seconds",
			    ACCEPT_TIMEOUT_SECONDS);
}

int call_advance(struct call *call)
{
	int ret = rg_stream_is_open(&call->connection.stream) ?
			  0 :
			  connect_to_worker(call);

	if (!ret && rg_stream_is_open(&call->connection.stream)) {
		ret = call->client ? forward_request(call) : 0;
		ret = ret ?: forward_response(call);
	}
	if (!ret && call->timed_out)
		ret = set_timeout_error(call);
	if (ret < 0 && rg_stream_is_open(&call->connection.stream) &&
	    !get_state(call)->is_accepted)
		ret = fail_over(call, ret);
	if (ret < 0 && call->client && call->forwarded_size)
		withdraw_response(call);
	return ret ? finish_call(call, ret) : 0;
}

void call_abandon(struct call *call)
{
	call->client = NULL;
	if (!rg_stream_is_open(&call->connection.stream) ||
	    !get_state(call)->is_request_ended) {
		finish_call(
			call,
			rg_set_error(
				-ECANCELED,
				"the app disconnected before its request ended"));
		return;
	}
	rg_timer_set(call->timer, FINAL_ENTRY_TIMEOUT_SECONDS * 1000);
	rg_stream_wake(&call->connection.stream);
}
