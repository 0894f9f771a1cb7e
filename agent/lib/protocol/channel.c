// SPDX-License-Identifier: Apache-2.0
/* Creates either end of the encrypted channel, and encrypts its frames. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "channel_private.h"

/*
 * Padding sizes. A streamed token with its JSON fits in one body block, so
 * frame sizes do not reveal token lengths.
 */
#define BODY_BLOCK 1024
#define OTHER_BLOCK 64

static void init_direction_key(struct rg_aead *aead, struct rg_span salt,
			       const uint8_t secret[RG_SECRET_SIZE],
			       const char *label)
{
	uint8_t keys[RG_SECRET_SIZE + RG_NONCE_SIZE];

	rg_hkdf_derive(keys, sizeof(keys), salt,
		       RG_SPAN(secret, RG_SECRET_SIZE),
		       rg_span_from_str(label));
	rg_aead_init(aead, RG_AEAD_AES_256_GCM, keys, keys + RG_SECRET_SIZE);
	explicit_bzero(keys, sizeof(keys));
}

static void init_request_key(struct rg_aead *aead, const uint8_t *data_key)
{
	init_direction_key(aead, RG_SPAN("", 0), data_key,
			   "relgate request key");
}

void channel_init_response_key(struct rg_aead *aead, const uint8_t *secret,
			       const uint8_t nonce[RESPONSE_NONCE_SIZE])
{
	init_direction_key(aead, RG_SPAN(nonce, RESPONSE_NONCE_SIZE), secret,
			   "relgate response key");
}

void channel_derive_bypass_key(uint8_t key[RG_SECRET_SIZE],
			       const uint8_t response_secret[RG_SECRET_SIZE])
{
	rg_hkdf_derive(key, RG_SECRET_SIZE, RG_SPAN("", 0),
		       RG_SPAN(response_secret, RG_SECRET_SIZE),
		       rg_span_from_str("relgate bypass key"));
}

static struct rg_channel *channel_new(bool is_client, uint8_t frame_type,
				      size_t candidate_count)
{
	struct rg_channel *channel = rg_zalloc(
		sizeof(*channel) + candidate_count * sizeof(struct candidate));

	channel->is_client = is_client;
	channel->frame_type = frame_type;
	channel->candidate_count = candidate_count;
	return channel;
}

struct rg_channel *
rg_channel_new_client(const struct rg_node *const *candidates, size_t count,
		      const struct rg_channel_options *options,
		      struct rg_buf *out)
{
	struct rg_request_secrets secrets = {
		.time = options->now -
			options->now % RG_TIME_GRANULARITY_SECONDS,
	};
	uint8_t random_commitment[RG_DIGEST_SIZE];
	struct rg_span wraps[RG_MAX_CANDIDATES];
	rg_autobuf struct rg_buf hello = {};
	struct rg_channel *channel;

	if (!count || count > RG_MAX_CANDIDATES ||
	    (options->session && (count > 1 || options->commitment)) ||
	    snprintf(secrets.service, sizeof(secrets.service), "%s",
		     options->service ?: "") > RG_SERVICE_MAX)
		rg_die("invalid channel options for %zu candidates", count);
	channel = channel_new(true, RG_FRAME_SEALED, count);
	if (options->bypass)
		secrets.bypass = *options->bypass;
	rg_get_random_bytes(random_commitment, sizeof(random_commitment));
	rg_get_random_bytes(secrets.data_key, sizeof(secrets.data_key));
	init_request_key(&channel->sealer, secrets.data_key);

	for (size_t i = 0; i < count; i++) {
		struct candidate *candidate = &channel->candidates[i];

		rg_wrap_seal(&candidate->wrap, candidates[i]->request_key,
			     options->session,
			     options->commitment ?: random_commitment,
			     &secrets);
		wraps[i] = rg_buf_to_span(&candidate->wrap);
		candidate->node = candidates[i];
		memcpy(candidate->request, secrets.request, RG_DIGEST_SIZE);
		memcpy(candidate->response_secret, secrets.response_secret,
		       RG_SECRET_SIZE);
	}
	explicit_bzero(&secrets, sizeof(secrets));
	rg_hello_encode(&hello, wraps, count);
	rg_frame_append(out, rg_buf_to_span(&hello));
	return channel;
}

void rg_channel_use_bypass(struct rg_channel *channel,
			   const struct rg_bypass *bypass)
{
	channel->requested_bypass = bypass->directions;
	channel->bypass_channel = channel_new(true, RG_FRAME_BYPASS, 0);
	init_request_key(&channel->bypass_channel->sealer, bypass->payload_key);
}

struct rg_channel *rg_channel_new_bypass_server(const struct rg_bypass *bypass)
{
	struct rg_channel *bypass_channel =
		channel_new(false, RG_FRAME_BYPASS, 0);

	init_request_key(&bypass_channel->opener, bypass->payload_key);
	channel_init_response_key(&bypass_channel->sealer, bypass->response_key,
				  bypass->nonce);
	return bypass_channel;
}

struct rg_channel *rg_channel_accept(const struct rg_request_secrets *secrets,
				     struct rg_buf *out)
{
	struct rg_channel *channel = channel_new(false, RG_FRAME_SEALED, 0);
	rg_autobuf struct rg_buf frame = {};
	uint8_t nonce[RESPONSE_NONCE_SIZE];

	rg_get_random_bytes(nonce, sizeof(nonce));
	init_request_key(&channel->opener, secrets->data_key);
	channel_init_response_key(&channel->sealer, secrets->response_secret,
				  nonce);
	if (secrets->bypass.directions & RG_BYPASS_RESPONSE)
		channel_derive_bypass_key(channel->bypass_key,
					  secrets->response_secret);

	rg_cbor_put_uint(&frame, RG_FRAME_ACCEPT);
	rg_cbor_put_array(&frame, 3);
	rg_cbor_put_uint(&frame, ACCEPT_VERSION);
	rg_cbor_put_bytes(&frame, RG_SPAN_OF(secrets->request));
	rg_cbor_put_bytes(&frame, RG_SPAN_OF(nonce));
	rg_frame_append(out, rg_buf_to_span(&frame));
	return channel;
}

void rg_channel_get_bypass_key(const struct rg_channel *channel,
			       uint8_t key[32])
{
	memcpy(key, channel->bypass_key, sizeof(channel->bypass_key));
}

void rg_channel_free(struct rg_channel *channel)
{
	if (!channel)
		return;
	rg_channel_free(channel->bypass_channel);
	rg_aead_free(&channel->sealer);
	rg_aead_free(&channel->opener);
	rg_buf_free(&channel->encoded_head);
	rg_buf_free(&channel->entries);
	for (size_t i = 0; i < channel->candidate_count; i++)
		rg_buf_free(&channel->candidates[i].wrap);
	explicit_bzero(channel->candidates,
		       channel->candidate_count * sizeof(struct candidate));
	explicit_bzero(channel->bypass_key, sizeof(channel->bypass_key));
	rg_rel_checker_free(&channel->rel);
	free(channel->headers);
	free(channel->error_message);
	free(channel);
}

/* Encrypts @content, the @type byte and zero padding as one frame. */
static void write_frame(struct rg_channel *channel, struct rg_buf *out,
			enum content_type type, struct rg_span content)
{
	const size_t block = type == CONTENT_BODY ? BODY_BLOCK : OTHER_BLOCK;
	uint8_t trailer[BODY_BLOCK];
	const struct rg_span parts[] = {
		content,
		RG_SPAN(trailer, block - content.len % block),
	};

	memset(trailer, 0, parts[1].len);
	trailer[0] = type;

	rg_frame_begin(out, 1 + content.len + parts[1].len + RG_TAG_SIZE);
	rg_buf_append(out, RG_SPAN(&channel->frame_type, 1));
	rg_aead_seal(&channel->sealer, out, RG_SPAN(NULL, 0), parts,
		     ARRAY_SIZE(parts));
}

static void write_fragments(struct rg_channel *channel, struct rg_buf *out,
			    enum content_type fragment_type,
			    enum content_type last_type, struct rg_span content)
{
	while (content.len > RG_FRAGMENT_MAX) {
		write_frame(channel, out, fragment_type,
			    RG_SPAN(content.data, RG_FRAGMENT_MAX));
		content.data += RG_FRAGMENT_MAX;
		content.len -= RG_FRAGMENT_MAX;
	}
	write_frame(channel, out, last_type, content);
}

static void write_part(struct rg_channel *channel, struct rg_buf *out,
		       const struct rg_message_part *part)
{
	struct rg_span bytes = part->bytes;
	struct rg_buf head = {};

	switch (part->kind) {
	case RG_MESSAGE_PART_HEAD:
		rg_cbor_put_head(&head, part->head);
		write_frame(channel, out, CONTENT_HEAD, rg_buf_to_span(&head));
		rg_buf_free(&head);
		break;
	case RG_MESSAGE_PART_BODY:
		write_fragments(channel, out, CONTENT_BODY, CONTENT_BODY,
				bytes);
		break;
	case RG_MESSAGE_PART_END:
		write_frame(channel, out, CONTENT_END, RG_SPAN(NULL, 0));
		break;
	case RG_MESSAGE_PART_ABORT:
		bytes.len = MIN(bytes.len, RG_FRAGMENT_MAX);
		write_frame(channel, out, CONTENT_ABORT, bytes);
		break;
	case RG_MESSAGE_PART_ENTRY:
		write_fragments(channel, out, CONTENT_ENTRIES_FRAGMENT,
				CONTENT_ENTRIES, bytes);
		break;
	case RG_MESSAGE_PART_NONE:
	case RG_MESSAGE_PART_NACK:
		break;
	}
}

/* With a request bypass, the proxy gets the head as a message with no body. */
void rg_channel_write(struct rg_channel *channel, struct rg_buf *out,
		      const struct rg_message_part *part)
{
	const bool is_bypassed = channel->requested_bypass & RG_BYPASS_REQUEST;

	if (is_bypassed && part->kind == RG_MESSAGE_PART_HEAD) {
		struct rg_head bodiless_head = *part->head;

		bodiless_head.length = RG_LENGTH_NO_BODY;
		write_part(
			channel, out,
			&(struct rg_message_part){ .kind = RG_MESSAGE_PART_HEAD,
						   .head = &bodiless_head });
		write_part(channel, out,
			   &(struct rg_message_part){
				   .kind = RG_MESSAGE_PART_END });
	}
	write_part(is_bypassed ? channel->bypass_channel : channel, out, part);
}
