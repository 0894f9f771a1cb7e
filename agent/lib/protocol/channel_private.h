/* SPDX-License-Identifier: Apache-2.0 */
/* The encrypted channel's state, shared by its writer and its reader. */
#ifndef RELGATE_PROTOCOL_CHANNEL_PRIVATE_H
#define RELGATE_PROTOCOL_CHANNEL_PRIVATE_H

#include "channel.h"
#include "lib/crypto/hpke.h"
#include "rel.h"

#define ACCEPT_VERSION 1
#define RESPONSE_NONCE_SIZE 32

/* A sealed frame's plaintext is the content, this byte, then zero padding. */
enum content_type {
	CONTENT_HEAD = 1,
	CONTENT_BODY,
	CONTENT_END,
	CONTENT_ABORT,
	CONTENT_ENTRIES,
	CONTENT_ENTRIES_FRAGMENT, /* continued by the next frame */
};

enum message_state {
	MESSAGE_BEFORE_HEAD,
	MESSAGE_IN_BODY,
	MESSAGE_ENDED,
};

struct candidate {
	const struct rg_node *node;
	struct rg_buf wrap;
	bool declined;
	uint8_t request[RG_DIGEST_SIZE];
	uint8_t response_secret[RG_SECRET_SIZE];
};

struct rg_channel {
	struct rg_aead sealer;
	struct rg_aead opener; /* a client has none before the accept frame */
	enum message_state state; /* of the message being read */
	int error; /* the first read error, which later reads repeat */
	char *error_message;

	/* The received @head points into @encoded_head and @headers. */
	struct rg_buf encoded_head;
	struct rg_header *headers;
	struct rg_head head;

	bool is_client;
	uint8_t frame_type; /* of its sealed frames */

	uint8_t bypass_key[RG_SECRET_SIZE]; /* the node's end only */

	/* A device's end of a bypass. */
	unsigned int requested_bypass; /* directions */
	unsigned int active_bypass; /* those that the proxy recorded */
	struct rg_channel *bypass_channel;

	/* The client's end only. */
	struct rg_rel_checker rel;
	struct rg_buf entries; /* decrypted, and not yet returned */
	bool has_unread_entries; /* @entries has its last fragment */
	const struct candidate *acceptor; /* NULL until the accept frame */
	size_t candidate_count;
	struct candidate candidates[];
};

/**
 * channel_init_response_key() - derive the key and nonce of a response
 * @aead: initialized with them
 * @secret: the wrap's response secret, or a bypass's response key
 * @nonce: chosen by the node that accepted
 *
 * Every candidate knows the data key, so a response's key must not derive from
 * it.
 */
void channel_init_response_key(struct rg_aead *aead, const uint8_t *secret,
			       const uint8_t nonce[RESPONSE_NONCE_SIZE]);

/**
 * channel_derive_bypass_key() - derive the key of a bypassed response
 * @key: receives the key
 * @response_secret: of the wrap that the proxy opened
 *
 * No other candidate knows @response_secret, and the worker that gets @key
 * cannot compute the proxy's own response keys from it.
 */
void channel_derive_bypass_key(uint8_t key[RG_SECRET_SIZE],
			       const uint8_t response_secret[RG_SECRET_SIZE]);

/**
 * channel_read_step() - process one frame, or one buffered REL entry
 * @channel: as for rg_channel_read()
 * @in: as for rg_channel_read()
 * @part: RG_MESSAGE_PART_NONE for a frame that completes no part, such as the
 *	accept frame
 *
 * Return: 1, 0 if more input is needed, or an error of rg_channel_read().
 */
int channel_read_step(struct rg_channel *channel, struct rg_buf *in,
		      struct rg_message_part *part);

#endif
