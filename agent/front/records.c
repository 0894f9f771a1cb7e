// SPDX-License-Identifier: Apache-2.0
/*
 * Merges the kernel's, callout's and dispatch's records into a request's REL.
 * records.h explains the orderings.
 */
#include <string.h>
#include <sys/socket.h>

#include "lib/gate/recorder.h"

#include "common/egress.h"
#include "connection.h"
#include "records.h"
#include "request.h"
#include "sandbox.h"

/* See throttle_channel(). */
#define COALESCE_DELAY_MS 10
#define LARGE_READ_SIZE (60 * 1024)
#define UNPAUSED_READS_AFTER_LARGE_READ 64

#define MAX_BATCH_SIZE (32 * 1024)

/* Shared by all requests: each public function flushes it before returning. */
static struct rg_buf batch;

static struct rg_endpoint get_destination(const struct relgate_record *record)
{
	struct rg_endpoint destination = { .port = record->port };

	memcpy(&destination.address, record->address,
	       sizeof(destination.address));
	return destination;
}

/* Only queues the event, because one request must not stall the shared ring. */
static void on_kernel_record(void *user_data,
			     const struct relgate_record *record)
{
	struct sandbox *sandbox = sandbox_lookup(record->request);
	struct rg_rel_event event = { 0 };

	if (!sandbox)
		return;
	switch (record->kind) {
	case RELGATE_RECORD_GRANT:
		event.kind = RG_EVENT_CONNECTION;
		event.connection.class = record->class;
		event.connection.protocol = record->protocol;
		event.connection.to = get_destination(record);
		memcpy(event.connection.bundle_digest, record->bundle_digest,
		       RG_DIGEST_SIZE);
		egress_append_event_frame(&sandbox->kernel_events, &event);
		break;
	case RELGATE_RECORD_DENIED:
		event.kind = RG_EVENT_DENIED;
		event.denied.protocol = record->protocol;
		event.denied.to = get_destination(record);
		event.denied.count = record->count;
		egress_append_event_frame(&sandbox->kernel_events, &event);
		break;
	case RELGATE_RECORD_CLOSED:
		sandbox->is_closed = true;
		sandbox->grant_count = record->count;
		sandbox->unlisted_denial_count = record->unrecorded;
		break;
	default:
		sandbox->gap_reason =
			"the kernel made a record of an unknown kind";
	}
	if (sandbox->request)
		connection_wake(sandbox->request->connection);
}

static void on_ring_readable(evutil_socket_t fd, short events, void *ring)
{
	if (rg_ring_drain(ring) < 0)
		rg_die("%s", rg_get_error());
}

int records_init(void)
{
	struct rg_ring *ring;
	const int ret = rg_ring_open(&ring, on_kernel_record, NULL);

	if (ret)
		return ret;
	if (event_add(event_new(current_process.base, rg_ring_get_fd(ring),
				EV_READ | EV_PERSIST, on_ring_readable, ring),
		      NULL))
		return rg_set_error(
			-ENOMEM, "cannot add the BPF ring to the event loop");
	return 0;
}

static void encode_bypass(struct rg_buf *out, const struct request *request)
{
	struct rg_bypass bypass = request->bypass;

	if (bypass.directions)
		rg_channel_get_bypass_key(request->channel,
					  bypass.response_key);
	rg_cbor_put_bypass(out, &bypass);
	explicit_bzero(&bypass, sizeof(bypass));
}

void records_start(struct request *request)
{
	rg_autobuf struct rg_buf frame = { 0 };
	size_t common_size;

	denials_start_counting(request->sandbox);
	rg_cbor_put_uint(&frame, request->time);
	rg_cbor_put_bool(&frame, request->channel != NULL);
	rg_cbor_put_uint(&frame, request->key.revision.size);
	rg_cbor_put_bytes(&frame, RG_SPAN_OF(request->key.revision.root));
	common_size = frame.len;
	for (size_t i = 0; i < MAX_RECORD_CHANNELS; i++) {
		struct rg_stream *stream =
			&request->sandbox->channels[i].stream;

		if (!rg_stream_is_open(stream))
			continue;
		frame.len = common_size;
		/* callout does not get the bypass keys. */
		if (i == DISPATCH_CHANNEL_INDEX)
			encode_bypass(&frame, request);
		else
			rg_cbor_put_null(&frame);
		rg_frame_append(&stream->out, rg_buf_to_span(&frame));
		rg_stream_flush(stream);
	}
}

/* The entries of a batch share one hash update and one frame. */
static void send_batch(struct request *request)
{
	const struct rg_message_part part = { .kind = RG_MESSAGE_PART_ENTRY,
					      .bytes = rg_buf_to_span(&batch) };

	if (!batch.len)
		return;
	rg_chain_extend(&request->chain, part.bytes);
	request_send_part(request, &part);
	explicit_bzero(batch.data, batch.len);
	batch.len = 0;
}

static void add_to_batch(struct request *request, struct rg_span event)
{
	/* relgatectl, which has no channel, expects one entry in each frame. */
	if (batch.len + event.len > MAX_BATCH_SIZE || !request->channel)
		send_batch(request);
	rg_chain_append(&request->chain, &batch, event);
}

void records_append(struct request *request, struct rg_span event)
{
	add_to_batch(request, event);
	send_batch(request);
}

/*
 * A request whose events cannot all be recorded must stop. @gap_reason becomes
 * part of the signed summary.
 */
static void abort_record_channel(struct sandbox *sandbox,
				 struct record_channel *channel,
				 const char *gap_reason)
{
	sandbox->gap_reason = gap_reason;
	rg_stream_close(&channel->stream);
	sandbox_destroy(sandbox);
}

static bool is_dispatch_channel(const struct sandbox *sandbox,
				const struct record_channel *channel)
{
	return channel == &sandbox->channels[DISPATCH_CHANNEL_INDEX];
}

/*
 * Handles RG_MSG_BYPASS_ROUTE on a proxy, by sending the gateway a route frame.
 * The batch is sent first: it has the entry with the bypass's nonce, which the
 * device needs before any frame that the gateway then fetches from the worker.
 */
static int forward_bypass_route(struct request *request,
				struct rg_cbor_reader *in)
{
	struct rg_route route;

	rg_cbor_get_endpoint(in, &route.worker);
	rg_cbor_get_fixed(in, route.ticket, sizeof(route.ticket));
	if (rg_cbor_get_end(in) || !request->bypass.directions)
		return -EPROTO;
	send_batch(request);
	rg_route_append(&request->connection->output_frames, &route);
	return 0;
}

static void handle_records_end(struct sandbox *sandbox,
			       struct record_channel *channel,
			       struct rg_cbor_reader *in)
{
	const uint64_t event_count = rg_cbor_get_uint(in, UINT64_MAX);

	if (!rg_cbor_get_end(in) && event_count == channel->event_count)
		rg_stream_close(&channel->stream);
	else
		abort_record_channel(
			sandbox, channel,
			"a record channel ended with the wrong count");
}

static int handle_control_message(struct request *request,
				  struct record_channel *channel,
				  struct rg_cbor_reader *in)
{
	switch (rg_cbor_get_uint(in, UINT8_MAX)) {
	case RG_MSG_RECORDS_END:
		handle_records_end(request->sandbox, channel, in);
		return 0;
	case RG_MSG_BYPASS_ROUTE:
		if (!is_dispatch_channel(request->sandbox, channel))
			return -EPROTO;
		return forward_bypass_route(request, in);
	default:
		return -EPROTO;
	}
}

/* An event is a CBOR array; a control message starts with an integer. */
static int handle_frame(struct request *request, struct record_channel *channel,
			struct rg_span frame)
{
	struct rg_cbor_reader in = RG_CBOR_READER(frame);

	if (rg_cbor_peek(&in) == RG_CBOR_UINT)
		return handle_control_message(request, channel, &in);
	if (!rg_rel_event_may_be_relayed(frame))
		return -EPROTO;
	add_to_batch(request, frame);
	channel->event_count++;
	return 0;
}

/*
 * After a small read, pauses the channel so that the next events share one
 * wake-up and one write to the user. After a large read the channel could fill
 * during a pause, so it is not paused for a while; nor once the request is
 * closed.
 */
static void throttle_channel(const struct sandbox *sandbox,
			     struct record_channel *channel, size_t read_size)
{
	if (sandbox->is_closed && channel->stream.paused)
		rg_stream_wake(&channel->stream);
	else if (read_size >= LARGE_READ_SIZE)
		channel->unpaused_read_count = UNPAUSED_READS_AFTER_LARGE_READ;
	else if (read_size && channel->unpaused_read_count)
		channel->unpaused_read_count--;
	else if (read_size && !sandbox->is_closed && !channel->stream.out.len)
		rg_stream_pause(&channel->stream, COALESCE_DELAY_MS);
}

/* Returns 1 with @frame set, 0 if more input is needed, or a negative errno. */
static int pop_frame(const struct sandbox *sandbox,
		     struct record_channel *channel, struct rg_span *frame)
{
	struct rg_buf *in = &channel->stream.in;
	/* dispatch's worker event can hold all bundles of an ensemble. */
	const size_t size_limit = is_dispatch_channel(sandbox, channel) ?
					  RG_REL_ENTRY_MAX :
					  RG_FRAME_MAX;
	const int ret = rg_frame_peek(rg_buf_to_span(in), size_limit, frame);

	if (ret > 0)
		rg_buf_consume(in, sizeof(uint32_t) + frame->len);
	return ret;
}

/* Returns true if everything written to @channel so far has been handled. */
static bool drain_channel(struct request *request,
			  struct record_channel *channel)
{
	struct sandbox *sandbox = request->sandbox;
	struct rg_stream *stream = &channel->stream;
	struct rg_span frame;
	size_t read_size = 0;

	while (rg_stream_is_open(stream)) {
		int ret;

		if (!request_has_capacity(request))
			return false;
		ret = pop_frame(sandbox, channel, &frame);
		if (ret > 0) {
			read_size += frame.len;
			if (handle_frame(request, channel, frame))
				abort_record_channel(
					sandbox, channel,
					"a record channel carried a malformed or forbidden event");
		} else if (ret < 0 || stream->eof) {
			abort_record_channel(
				sandbox, channel,
				"a record channel broke before its end");
		} else if (!rg_stream_fill(stream)) {
			/* The stream yielded with data still unread. */
			if (stream->readable)
				return false;
			throttle_channel(sandbox, channel, read_size);
			break;
		}
	}
	return true;
}

bool records_advance(struct request *request)
{
	struct sandbox *sandbox = request->sandbox;
	bool all_drained = true, all_ended = true;
	struct rg_span frame;

	/*
	 * The event that explains a queued grant is already in its channel's
	 * socket, even if the event loop has not reported that yet.
	 */
	for (size_t i = 0; i < MAX_RECORD_CHANNELS; i++) {
		struct record_channel *channel = &sandbox->channels[i];

		if (sandbox->kernel_events.len)
			rg_stream_recheck(&channel->stream);
		all_drained &= drain_channel(request, channel);
		all_ended &= !rg_stream_is_open(&channel->stream);
	}
	while (all_drained && rg_frame_pop(&sandbox->kernel_events, &frame) > 0)
		add_to_batch(request, frame);
	send_batch(request);
	return all_ended && sandbox->is_closed && denials_append_entry(request);
}

void records_flush_before_exit(struct request *request)
{
	for (size_t i = 0; i < MAX_RECORD_CHANNELS; i++) {
		struct rg_stream *stream =
			&request->sandbox->channels[i].stream;

		if (!rg_stream_is_open(stream))
			continue;
		/*
		 * Shut down before the last read. A later write then fails, so
		 * the sender does not make a call that front would never read.
		 */
		shutdown(stream->fd, SHUT_RD);
		rg_stream_recheck(stream);
	}
	records_advance(request);
	connection_flush(request->connection);
}

void records_encode_summary(const struct request *request, struct rg_buf *out)
{
	const struct sandbox *sandbox = request->sandbox;
	struct rg_summary summary = {
		.entries = request->chain.entries,
		.time = request->time,
	};

	memcpy(summary.request, request->wrap_digest, RG_DIGEST_SIZE);
	memcpy(summary.bundle_digest, request->key.bundle_digest,
	       RG_DIGEST_SIZE);
	memcpy(summary.policy_digest, current_process.policy->digest,
	       RG_DIGEST_SIZE);
	rg_chain_get_digest(summary.chain, &request->chain);
	if (sandbox) {
		summary.grants = sandbox->grant_count;
		summary.unlisted_denials = sandbox->unlisted_denial_count;
		summary.gap = rg_span_from_str(sandbox->gap_reason);
	}
	if (current_process.state == RELGATE_STATE_OBSERVE)
		summary.gap = rg_span_from_str(
			"the node is in observe mode, which blocks nothing");
	rg_summary_encode(out, &summary);
}
