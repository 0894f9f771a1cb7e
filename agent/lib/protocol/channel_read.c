// SPDX-License-Identifier: Apache-2.0
/*
 * Decrypts and checks the frames of the encrypted channel. A sealed frame's
 * nonce is its sequence number, so a frame that is dropped, repeated, reordered
 * or from another channel fails authentication.
 */
#include <inttypes.h>
#include <string.h>

#include "channel_private.h"
#include "lib/base/text.h"

/*
 * Finds the candidate whose wrap has the digest @request. Returns NULL and sets
 * the error if there is none, or if that candidate has sent a NACK.
 */
static struct candidate *
find_pending_candidate(struct rg_channel *channel,
		       const uint8_t request[RG_DIGEST_SIZE])
{
	char hex[2 * RG_DIGEST_SIZE + 1];

	for (size_t i = 0; i < channel->candidate_count; i++) {
		struct candidate *candidate = &channel->candidates[i];

		if (memcmp(candidate->request, request, RG_DIGEST_SIZE) != 0)
			continue;
		if (!candidate->declined)
			return candidate;
		rg_set_error(-EBADMSG, "%s has already declined the request",
			     candidate->node->name);
		return NULL;
	}
	rg_set_error(-EBADMSG, "no wrap of this request has the digest %s",
		     rg_format_hex(hex, RG_SPAN(request, RG_DIGEST_SIZE)));
	return NULL;
}

static int read_nack(struct rg_channel *channel, struct rg_span frame,
		     struct rg_message_part *part)
{
	uint8_t request[RG_DIGEST_SIZE];
	struct candidate *candidate;
	struct rg_nack nack;
	int err = rg_nack_decode(&nack, frame);

	if (err)
		return err;
	rg_sha256(request, nack.wrap);
	candidate = find_pending_candidate(channel, request);
	if (!candidate)
		return rg_prefix_error(-EBADMSG, "a NACK");
	err = rg_nack_check(&nack, candidate->node);
	if (err)
		return err;
	if (channel->candidate_count == 1)
		return rg_set_error(-ECONNREFUSED,
				    "the only candidate declined the request");
	candidate->declined = true;
	*part = (struct rg_message_part){ .kind = RG_MESSAGE_PART_NACK,
					  .bytes = frame };
	return 0;
}

static int read_accept(struct rg_channel *channel, struct rg_span frame)
{
	uint8_t request[RG_DIGEST_SIZE], nonce[RESPONSE_NONCE_SIZE];
	struct rg_cbor_reader in = RG_CBOR_READER(frame);
	const struct candidate *candidate;
	int err;

	rg_cbor_get_frame_type(&in, RG_FRAME_ACCEPT);
	rg_cbor_get_versioned(&in, ACCEPT_VERSION, 3);
	rg_cbor_get_fixed(&in, request, sizeof(request));
	rg_cbor_get_fixed(&in, nonce, sizeof(nonce));
	err = rg_cbor_get_end(&in);
	candidate = err ? NULL : find_pending_candidate(channel, request);
	if (!candidate)
		return rg_prefix_error(-EBADMSG, "the accept frame");
	if (candidate == channel->acceptor)
		return rg_set_error(-EPROTO, "the accept frame is repeated");
	if (channel->acceptor)
		return rg_set_error(
			-EPROTO,
			"two candidates processed the request: %s and %s",
			channel->acceptor->node->name, candidate->node->name);

	channel_init_response_key(&channel->opener, candidate->response_secret,
				  nonce);
	channel->acceptor = candidate;
	channel->rel.node = candidate->node;
	channel->rel.policy = candidate->node->policy;
	channel->rel.request = candidate->request;
	return 0;
}

/* The head outlives its frame, so it is the one part that is copied. */
static int read_head(struct rg_channel *channel, struct rg_span content)
{
	struct rg_header headers[RG_HTTP_MAX_HEADERS];
	struct rg_head *head = &channel->head;
	struct rg_cbor_reader in;
	int err;

	rg_buf_append(&channel->encoded_head, content);
	in = RG_CBOR_READER(rg_buf_to_span(&channel->encoded_head));
	rg_cbor_get_head(&in, head, headers);
	if ((head->status != 0) != channel->is_client)
		rg_cbor_set_error(&in, "expected the head of a %s",
				  channel->is_client ? "response" : "request");
	err = rg_cbor_get_end(&in);
	if (err)
		return rg_prefix_error(err, "the head");
	channel->headers = rg_realloc_array(NULL, head->header_count + 1,
					    sizeof(*headers));
	head->headers = memcpy(channel->headers, headers,
			       head->header_count * sizeof(*headers));
	return 0;
}

/*
 * Checks that @type may follow the message's previous part, and sets the kind
 * of @part, whose bytes are the frame's content.
 */
static int read_message_part(struct rg_channel *channel, enum content_type type,
			     struct rg_message_part *part)
{
	enum message_state state = channel->state;

	if (channel->entries.len)
		return rg_set_error(-EPROTO,
				    "a part of type %u interrupts a REL entry",
				    type);
	if (type == CONTENT_HEAD && state == MESSAGE_BEFORE_HEAD) {
		part->kind = RG_MESSAGE_PART_HEAD;
		part->head = &channel->head;
		channel->state = MESSAGE_IN_BODY;
		return read_head(channel, part->bytes);
	}
	if (type == CONTENT_BODY && state == MESSAGE_IN_BODY) {
		part->kind = part->bytes.len ? RG_MESSAGE_PART_BODY :
					       RG_MESSAGE_PART_NONE;
		return 0;
	}
	if (type == CONTENT_END && state == MESSAGE_IN_BODY && !part->bytes.len)
		part->kind = RG_MESSAGE_PART_END;
	else if (type == CONTENT_ABORT && state != MESSAGE_ENDED)
		part->kind = RG_MESSAGE_PART_ABORT;
	else
		return rg_set_error(-EPROTO, "unexpected part of type %u",
				    type);
	channel->state = MESSAGE_ENDED;
	return 0;
}

static bool is_response_bypassed(const struct rg_channel *channel)
{
	return channel->active_bypass & RG_BYPASS_RESPONSE;
}

static bool contains_key(const struct rg_bypass *bypass)
{
	static const uint8_t zeros[RG_SECRET_SIZE];

	return memcmp(bypass->payload_key, zeros, sizeof(zeros)) != 0 ||
	       memcmp(bypass->response_key, zeros, sizeof(zeros)) != 0;
}

/*
 * Activates the bypass that @event records, if any. For a response bypass,
 * derives the key that decrypts the worker's frames.
 */
static int handle_bypass_event(struct rg_channel *channel,
			       const struct rg_rel_event *event)
{
	const struct rg_bypass *bypass = &event->attestation.bypass;
	uint8_t key[RG_SECRET_SIZE];

	if (event->kind != RG_EVENT_ATTESTATION || !bypass->directions)
		return 0;
	if (channel->active_bypass ||
	    bypass->directions & ~channel->requested_bypass)
		return rg_set_error(
			-EPROTO,
			"the proxy's bypass (%s) was not requested, or is not the first",
			rg_bypass_get_name(bypass->directions));
	/* The caller saves every entry in a report, which may be shared. */
	if (contains_key(bypass))
		return rg_set_error(
			-EPROTO,
			"the proxy's attestation entry contains a bypass key; upgrade the proxy");
	channel->active_bypass = bypass->directions;
	if (!is_response_bypassed(channel))
		return 0;
	if (channel->state != MESSAGE_BEFORE_HEAD)
		return rg_set_error(
			-EPROTO,
			"the app's response started before the response bypass");
	channel_derive_bypass_key(key, channel->acceptor->response_secret);
	channel_init_response_key(&channel->bypass_channel->opener, key,
				  bypass->nonce);
	explicit_bzero(key, sizeof(key));
	return 0;
}

static int read_buffered_entry(struct rg_channel *channel,
			       struct rg_message_part *part)
{
	struct rg_cbor_reader in =
		RG_CBOR_READER(rg_buf_to_span(&channel->entries));
	struct rg_rel_entry entry;
	int err;

	part->kind = RG_MESSAGE_PART_ENTRY;
	part->bytes = rg_cbor_get_item(&in);
	if (in.error)
		return rg_prefix_error(in.error, "entry %" PRIu64,
				       channel->rel.chain.entries);
	rg_buf_consume(&channel->entries, part->bytes.len);
	channel->has_unread_entries = channel->entries.len;
	err = rg_rel_check(&channel->rel, part->bytes, &entry);
	if (err || !channel->rel.finalized)
		return err ?: handle_bypass_event(channel, &entry.event);
	if (channel->entries.len)
		return rg_set_error(-EPROTO, "an entry follows the final one");
	if (channel->state != MESSAGE_ENDED)
		return rg_set_error(-EPROTO,
				    "the REL ends before the response does");
	return 0;
}

static int read_entries_frame(struct rg_channel *channel,
			      enum content_type type,
			      struct rg_message_part *part)
{
	if (channel->entries.len + part->bytes.len > RG_REL_ENTRY_MAX)
		return rg_set_error(-EMSGSIZE,
				    "an entry is over the limit of %d bytes",
				    RG_REL_ENTRY_MAX);
	rg_buf_append(&channel->entries, part->bytes);
	return type == CONTENT_ENTRIES ? read_buffered_entry(channel, part) : 0;
}

static int read_sealed(struct rg_channel *channel, struct rg_span frame,
		       struct rg_message_part *part)
{
	uint64_t sequence = channel->opener.sequence;
	enum content_type type;
	uint8_t *plaintext;
	size_t len;

	if (!frame.len || frame.data[0] != channel->frame_type)
		return rg_set_error(-EPROTO,
				    "frame %" PRIu64
				    " is not a sealed frame of type %u",
				    sequence, channel->frame_type);
	plaintext = (uint8_t *)frame.data + 1;
	if (rg_aead_open(&channel->opener, plaintext, RG_SPAN(NULL, 0),
			 RG_SPAN(plaintext, frame.len - 1)))
		return rg_set_error(
			-EBADMSG,
			"frame %" PRIu64
			" does not decrypt: frames were modified, dropped or reordered in transit",
			sequence);
	/* Strip the padding. A frame with nothing else is ignored. */
	for (len = frame.len - 1 - RG_TAG_SIZE; len && !plaintext[len - 1];
	     len--)
		;
	if (!len)
		return 0;
	type = plaintext[len - 1];
	part->bytes = RG_SPAN(plaintext, len - 1);
	/* Only a client has candidates, and its bypass channel has none. */
	if (channel->candidate_count &&
	    (type == CONTENT_ENTRIES || type == CONTENT_ENTRIES_FRAGMENT))
		return read_entries_frame(channel, type, part);
	return read_message_part(channel, type, part);
}

static int read_bypass_frame(struct rg_channel *channel, struct rg_span frame,
			     struct rg_message_part *part)
{
	const int err = read_sealed(channel->bypass_channel, frame, part);

	return err ? rg_prefix_error(err, "the bypass") : 0;
}

static int read_frame(struct rg_channel *channel, struct rg_span frame,
		      struct rg_message_part *part)
{
	const uint8_t type = frame.len ? frame.data[0] : 0;
	int err;

	if (!channel->is_client)
		return read_sealed(channel, frame, part);
	if (!channel->acceptor && type == RG_FRAME_NACK)
		return read_nack(channel, frame, part);
	if (!channel->acceptor || type == RG_FRAME_ACCEPT)
		return read_accept(channel, frame);
	if (type == RG_FRAME_BYPASS && is_response_bypassed(channel))
		return read_bypass_frame(channel, frame, part);
	if (channel->rel.finalized)
		return rg_set_error(-EPROTO, "a frame follows the final entry");
	err = read_sealed(channel, frame, part);
	/* The worker's response replaces the app's. */
	if (is_response_bypassed(channel) &&
	    part->kind != RG_MESSAGE_PART_ENTRY &&
	    part->kind != RG_MESSAGE_PART_ABORT)
		*part = (struct rg_message_part){
			.kind = RG_MESSAGE_PART_NONE
		};
	return err;
}

static int read_next(struct rg_channel *channel, struct rg_buf *in,
		     struct rg_message_part *part)
{
	struct rg_span frame;
	int ret;

	if (channel->has_unread_entries)
		return read_buffered_entry(channel, part) ?: 1;
	ret = rg_frame_pop(in, &frame);
	if (ret <= 0)
		return ret;
	return read_frame(channel, frame, part) ?: 1;
}

int channel_read_step(struct rg_channel *channel, struct rg_buf *in,
		      struct rg_message_part *part)
{
	int ret;

	*part = (struct rg_message_part){ .kind = RG_MESSAGE_PART_NONE };
	if (channel->error)
		return rg_set_error(channel->error, "%s",
				    channel->error_message);
	ret = read_next(channel, in, part);
	if (ret < 0) {
		channel->error = ret;
		channel->error_message = rg_strdup(rg_get_error());
		*part = (struct rg_message_part){
			.kind = RG_MESSAGE_PART_NONE
		};
	}
	return ret;
}

int rg_channel_read(struct rg_channel *channel, struct rg_buf *in,
		    struct rg_message_part *part)
{
	int ret;

	do
		ret = channel_read_step(channel, in, part);
	while (ret > 0 && part->kind == RG_MESSAGE_PART_NONE);
	return ret < 0 ? ret : 0;
}

bool rg_channel_is_finalized(const struct rg_channel *channel)
{
	return channel->rel.finalized && !channel->error &&
	       (!is_response_bypassed(channel) ||
		channel->bypass_channel->state == MESSAGE_ENDED);
}

struct rg_span rg_channel_get_accepted_wrap(const struct rg_channel *channel)
{
	return channel->acceptor ? rg_buf_to_span(&channel->acceptor->wrap) :
				   RG_SPAN(NULL, 0);
}
