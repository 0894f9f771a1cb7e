// SPDX-License-Identifier: Apache-2.0
/* The client's state machine for one request on the encrypted channel. */
#include <stdlib.h>

#include "channel_private.h"
#include "exchange.h"

struct rg_exchange {
	struct rg_channel *channel;
	struct rg_exchange_state state;
	struct rg_buf output;
	struct rg_buf input;

	const struct rg_head *deferred_head; /* NULL once it is in @output */
	/* Followers that must be named before @deferred_head is sent. */
	size_t unnamed_follower_count;
	/* Member entries count only at the start of the REL. */
	bool has_other_entry;
};

static void write_head(struct rg_exchange *exchange, const struct rg_head *head)
{
	const struct rg_message_part part = { .kind = RG_MESSAGE_PART_HEAD,
					      .head = head };

	rg_channel_write(exchange->channel, &exchange->output, &part);
	exchange->state.is_request_started = true;
}

struct rg_exchange *rg_exchange_new(const struct rg_exchange_options *options)
{
	struct rg_exchange *exchange = rg_zalloc(sizeof(*exchange));
	const struct rg_bypass *bypass = options->channel.bypass;

	exchange->channel = rg_channel_new_client(options->candidates,
						  options->candidate_count,
						  &options->channel,
						  &exchange->output);
	if (options->is_bypass_endpoint && bypass && bypass->directions)
		rg_channel_use_bypass(exchange->channel, bypass);
	if (options->defer_request)
		exchange->deferred_head = options->head;
	else
		write_head(exchange, options->head);
	return exchange;
}

void rg_exchange_free(struct rg_exchange *exchange)
{
	if (!exchange)
		return;
	rg_channel_free(exchange->channel);
	rg_buf_free(&exchange->output);
	rg_buf_free(&exchange->input);
	free(exchange);
}

const struct rg_exchange_state *
rg_exchange_get_state(const struct rg_exchange *exchange)
{
	return &exchange->state;
}

bool rg_exchange_is_writable(const struct rg_exchange *exchange)
{
	return exchange->state.is_request_started &&
	       !exchange->state.is_request_ended;
}

void rg_exchange_write(struct rg_exchange *exchange,
		       const struct rg_message_part *part)
{
	rg_channel_write(exchange->channel, &exchange->output, part);
	if (part->kind != RG_MESSAGE_PART_BODY)
		exchange->state.is_request_ended = true;
	if (part->kind == RG_MESSAGE_PART_ABORT)
		exchange->state.is_request_aborted = true;
}

struct rg_span rg_exchange_get_output(const struct rg_exchange *exchange)
{
	return rg_buf_to_span(&exchange->output);
}

void rg_exchange_consume_output(struct rg_exchange *exchange, size_t len)
{
	rg_buf_consume(&exchange->output, len);
}

void rg_exchange_feed(struct rg_exchange *exchange, struct rg_span bytes)
{
	rg_buf_append(&exchange->input, bytes);
}

static void handle_accept(struct rg_exchange *exchange,
			  struct rg_exchange_event *event)
{
	const struct rg_node *node = exchange->channel->acceptor->node;

	exchange->state.is_accepted = true;
	if (exchange->deferred_head && node->policy->ensemble.size)
		exchange->unnamed_follower_count =
			node->policy->ensemble.size - 1;
	event->kind = RG_EXCHANGE_ACCEPTED;
	event->part.bytes = rg_channel_get_accepted_wrap(exchange->channel);
}

/* The channel has already checked that @entry is well formed. */
static bool is_member_entry(struct rg_span entry)
{
	struct rg_cbor_reader in = RG_CBOR_READER(entry);

	rg_cbor_get_tuple(&in, 2);
	rg_cbor_get_uint(&in, UINT64_MAX);
	return rg_rel_event_get_kind(in.rest) == RG_EVENT_MEMBER;
}

static enum rg_exchange_event_kind handle_entry(struct rg_exchange *exchange,
						struct rg_span entry)
{
	if (exchange->unnamed_follower_count && !exchange->has_other_entry &&
	    entry.len <= RG_MEMBER_ENTRY_MAX && is_member_entry(entry)) {
		exchange->unnamed_follower_count--;
		return RG_EXCHANGE_MEMBER_ENTRY;
	}
	exchange->has_other_entry = true;
	return RG_EXCHANGE_ENTRY;
}

static enum rg_exchange_event_kind
handle_part(struct rg_exchange *exchange, const struct rg_message_part *part)
{
	switch (part->kind) {
	case RG_MESSAGE_PART_NACK:
		return RG_EXCHANGE_NACK;
	case RG_MESSAGE_PART_ENTRY:
		return handle_entry(exchange, part->bytes);
	case RG_MESSAGE_PART_HEAD:
	case RG_MESSAGE_PART_BODY:
		return RG_EXCHANGE_RESPONSE;
	case RG_MESSAGE_PART_END:
		exchange->state.is_response_ended = true;
		return RG_EXCHANGE_RESPONSE;
	case RG_MESSAGE_PART_ABORT:
		exchange->state.is_response_ended = true;
		return RG_EXCHANGE_ABORTED;
	case RG_MESSAGE_PART_NONE:
		break;
	}
	return RG_EXCHANGE_NEED_INPUT;
}

int rg_exchange_read(struct rg_exchange *exchange,
		     struct rg_exchange_event *event)
{
	*event = (struct rg_exchange_event){ .kind = RG_EXCHANGE_NEED_INPUT };
	if (exchange->deferred_head && exchange->state.is_accepted &&
	    !exchange->unnamed_follower_count) {
		write_head(exchange, exchange->deferred_head);
		exchange->deferred_head = NULL;
		event->kind = RG_EXCHANGE_WRITABLE;
		return 0;
	}
	while (event->kind == RG_EXCHANGE_NEED_INPUT) {
		const int ret = channel_read_step(
			exchange->channel, &exchange->input, &event->part);

		if (ret <= 0)
			return ret;
		if (exchange->channel->acceptor && !exchange->state.is_accepted)
			handle_accept(exchange, event);
		else
			event->kind = handle_part(exchange, &event->part);
	}
	return 0;
}

int rg_exchange_verify_nack(struct rg_exchange *exchange, struct rg_span frame)
{
	rg_autobuf struct rg_buf input = {};
	struct rg_message_part part;
	int err;

	if (!frame.len || frame.data[0] != RG_FRAME_NACK)
		return rg_set_error(-EBADMSG, "the frame is not a NACK");
	rg_frame_append(&input, frame);
	err = rg_channel_read(exchange->channel, &input, &part);
	/* A valid NACK from the only candidate ends the channel with this. */
	return err == -ECONNREFUSED ? 0 : err;
}

bool rg_exchange_is_finalized(const struct rg_exchange *exchange)
{
	return rg_channel_is_finalized(exchange->channel);
}

int rg_exchange_check_end(const struct rg_exchange *exchange)
{
	if (!rg_exchange_is_finalized(exchange))
		return rg_set_error(-EBADMSG,
				    "the response was truncated in transit");
	if (exchange->input.len)
		return rg_set_error(-EPROTO, "%zu bytes follow the final entry",
				    exchange->input.len);
	return 0;
}
