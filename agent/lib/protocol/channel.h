/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The encrypted channel between a client (a device or a proxy) and a node: its
 * frames, wraps and NACKs. Nothing here does I/O. Clients use the channel
 * through exchange.h.
 */
#ifndef RELGATE_PROTOCOL_CHANNEL_H
#define RELGATE_PROTOCOL_CHANNEL_H

#include "lib/attest/bundle.h"
#include "bypass.h"
#include "lib/http/http.h"

#define RG_PATH_BUNDLE "/v1/bundle"
/* As RG_PATH_BUNDLE, but also served by a node that is not advertised. */
#define RG_PATH_EVIDENCE "/v1/evidence"
#define RG_PATH_BUNDLES "/v1/bundles"
#define RG_PATH_REQUEST "/v1/request"
#define RG_PATH_NACK "/v1/nack"
/* As RG_PATH_REQUEST, for admin commands only, without admission control. */
#define RG_PATH_ADMIN_COMMAND "/v1/order"
/* For the gateway: the endpoint of each wrap's node, in the hello's order. */
#define RG_HEADER_NODES "relgate-nodes"
#define RG_CHANNEL_TYPE "application/x-relgate"

#define RG_FRAME_MAX (1024 * 1024)
/* Writers split larger parts, which bounds a reader's undecrypted input. */
#define RG_FRAGMENT_MAX (256 * 1024 - 1)
/* A REL entry may span frames. */
#define RG_REL_ENTRY_MAX (8 * 1024 * 1024)
#define RG_SERVICE_MAX 63
/* The service that accepts a link from another member of the ensemble. */
#define RG_SERVICE_MEMBER ".member"
/* A wrap's time is rounded down to a multiple of this many seconds. */
#define RG_TIME_GRANULARITY_SECONDS 60

/* The first byte of a frame on the channel. */
enum rg_frame_type {
	RG_FRAME_HELLO = 1,
	RG_FRAME_ACCEPT,
	RG_FRAME_SEALED,
	RG_FRAME_NACK,
	RG_FRAME_BYPASS, /* sealed, between device and worker */
	RG_FRAME_ROUTE,
};

/**
 * rg_cbor_get_frame_type() - read a frame's first byte
 * @in: gets an error unless the byte is @type
 * @type: the expected type
 */
void rg_cbor_get_frame_type(struct rg_cbor_reader *in, enum rg_frame_type type);

/**
 * rg_frame_append() - append a frame: a 32-bit big-endian length, then the
 *   payload
 * @out: the destination
 * @payload: the frame's bytes
 */
void rg_frame_append(struct rg_buf *out, struct rg_span payload);

/**
 * rg_frame_begin() - append only a frame's length prefix
 * @out: the destination, to which the caller then appends @len bytes
 * @len: the payload's size
 */
void rg_frame_begin(struct rg_buf *out, size_t len);

/**
 * rg_frame_peek() - find the first frame, without consuming it
 * @in: received bytes
 * @max: the largest payload to accept
 * @payload: points into @in on success
 *
 * Return: 1, 0 if the frame is incomplete, or -EMSGSIZE.
 */
int rg_frame_peek(struct rg_span in, size_t max, struct rg_span *payload);

/**
 * rg_frame_pop() - consume the first frame, of at most RG_FRAME_MAX bytes
 * @in: received bytes
 * @payload: valid until the next append to @in
 *
 * Return: as rg_frame_peek().
 */
int rg_frame_pop(struct rg_buf *in, struct rg_span *payload);

/**
 * rg_compute_key_id() - compute a request key's ID
 * @id: receives the SHA-256 of @point
 * @point: the public key
 */
void rg_compute_key_id(uint8_t id[RG_DIGEST_SIZE],
		       const uint8_t point[RG_POINT_SIZE]);

/* The data key and metadata, encrypted to one candidate's request key. */
struct rg_wrap {
	uint8_t key_id[RG_DIGEST_SIZE];
	uint8_t enc[RG_POINT_SIZE];
	/*
	 * Opaque to the node. A device puts the digest of its client metadata
	 * here, so the node's signature covers that metadata. A request key
	 * accepts or declines each commitment only once.
	 */
	uint8_t commitment[RG_DIGEST_SIZE];
	struct rg_span sealed; /* HPKE ciphertext of the request secrets */
	struct rg_span
		encoded; /* the entire wrap; its digest is the request ID */
};

#define RG_MAX_CANDIDATES 8
#define RG_HELLO_MAX (16 * 1024)

/* A request's first frame. */
struct rg_hello {
	struct rg_wrap wraps[RG_MAX_CANDIDATES];
	size_t count;
};

/**
 * rg_hello_encode() - append a hello, without the frame's length prefix
 * @out: the destination
 * @wraps: one encoded wrap for each candidate
 * @count: the number of @wraps
 */
void rg_hello_encode(struct rg_buf *out, const struct rg_span *wraps,
		     size_t count);

/**
 * rg_hello_decode() - parse a hello and its wraps
 * @hello: receives spans that point into @frame
 * @frame: the frame's payload
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_hello_decode(struct rg_hello *hello, struct rg_span frame);

/**
 * rg_wrap_decode() - parse a wrap, without decrypting it
 * @wrap: receives spans that point into @encoded
 * @encoded: the wrap
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_wrap_decode(struct rg_wrap *wrap, struct rg_span encoded);

/* A wrap's plaintext, and the values derived from it. Wipe after use. */
struct rg_request_secrets {
	uint8_t request[RG_DIGEST_SIZE]; /* the wrap's digest */
	uint8_t key_id[RG_DIGEST_SIZE];
	uint8_t data_key[32]; /* the same for every candidate */
	uint8_t response_secret[32]; /* differs for each candidate */
	uint64_t time; /* the sender's, rounded down */
	char service[RG_SERVICE_MAX + 1]; /* empty: the node's only app */
	struct rg_bypass bypass;
};

/*
 * The result of HPKE's key encapsulation, for one request key. A proxy reuses
 * it for RG_SESSION_SECONDS. The wraps of such a session still have distinct
 * keys, because their commitments differ.
 */
struct rg_encapsulation {
	uint8_t enc[RG_POINT_SIZE];
	uint8_t dh[32];
};

#define RG_SESSION_SECONDS 60

/**
 * rg_encapsulate() - run HPKE's key encapsulation with a new ephemeral key
 * @out: receives the result; wipe it after use
 * @request_key: from a verified bundle; an invalid point is fatal
 */
void rg_encapsulate(struct rg_encapsulation *out,
		    const uint8_t request_key[RG_POINT_SIZE]);

/**
 * rg_wrap_seal() - append a wrap for one candidate
 * @out: the destination
 * @request_key: the candidate's public key
 * @session: an encapsulation to @request_key, or NULL to make a new one
 * @commitment: see struct rg_wrap
 * @secrets: supplies data_key, time, service and bypass; receives the other
 *	fields
 */
void rg_wrap_seal(struct rg_buf *out, const uint8_t request_key[RG_POINT_SIZE],
		  const struct rg_encapsulation *session,
		  const uint8_t commitment[RG_DIGEST_SIZE],
		  struct rg_request_secrets *secrets);

/**
 * rg_wrap_open() - decrypt a wrap
 * @wrap: from rg_wrap_decode()
 * @request_key: this node's public key
 * @dh: the x coordinate of the private request key times @wrap->enc
 * @out: receives the secrets; holds none after an error
 *
 * Return: 0 or -EBADMSG.
 */
int rg_wrap_open(const struct rg_wrap *wrap,
		 const uint8_t request_key[RG_POINT_SIZE], const uint8_t dh[32],
		 struct rg_request_secrets *out);

/* A wrap, and the REL of one entry in which its node declines it. */
struct rg_nack {
	struct rg_span wrap;
	struct rg_span entry;
};

/**
 * rg_nack_encode() - append a NACK, without the frame's length prefix
 * @out: the destination
 * @wrap: the encoded wrap that is declined
 * @signed_summary: from rg_summary_sign(), with declined set
 */
void rg_nack_encode(struct rg_buf *out, struct rg_span wrap,
		    struct rg_span signed_summary);

/**
 * rg_nack_decode() - parse a NACK, without verifying it
 * @nack: receives spans that point into @frame
 * @frame: the frame's payload
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_nack_decode(struct rg_nack *nack, struct rg_span frame);

/**
 * rg_nack_check() - verify that a node signed a NACK for its wrap
 * @nack: from rg_nack_decode()
 * @node: the candidate that the wrap was for
 *
 * Return: 0, or an error of rg_rel_check().
 */
int rg_nack_check(const struct rg_nack *nack, const struct rg_node *node);

struct rg_channel;

struct rg_channel_options {
	const char *service; /* NULL: the node's only app */
	uint64_t now; /* Unix time */
	const uint8_t *commitment; /* NULL: random bytes */
	const struct rg_bypass *bypass; /* to put in the wraps, or NULL */
	/* Optional. Requires a single candidate and no @commitment. */
	const struct rg_encapsulation *session;
};

/**
 * rg_channel_new_client() - create the client's end of a channel
 * @candidates: validated nodes, which must outlive the channel
 * @count: 1 to RG_MAX_CANDIDATES
 * @options: not retained; invalid options are fatal
 * @out: receives the hello frame
 *
 * Return: the channel, for rg_channel_free().
 */
struct rg_channel *
rg_channel_new_client(const struct rg_node *const *candidates, size_t count,
		      const struct rg_channel_options *options,
		      struct rg_buf *out);

/**
 * rg_channel_use_bypass() - make a client's channel the device's end of a
 * bypass
 * @channel: from rg_channel_new_client(), before any part is written
 * @bypass: the requested directions, and the payload key
 *
 * Parts that bypass the proxy are then written and read like any others.
 */
void rg_channel_use_bypass(struct rg_channel *channel,
			   const struct rg_bypass *bypass);

/**
 * rg_channel_new_bypass_server() - create a worker's end of a bypass, which
 *   carries no REL
 * @bypass: the keys and nonce from the proxy's wrap
 *
 * Return: the channel, for rg_channel_free().
 */
struct rg_channel *rg_channel_new_bypass_server(const struct rg_bypass *bypass);

/**
 * rg_channel_accept() - create the node's end of a channel
 * @secrets: from rg_wrap_open()
 * @out: receives the accept frame, which starts the response
 *
 * Return: the channel, for rg_channel_free().
 */
struct rg_channel *rg_channel_accept(const struct rg_request_secrets *secrets,
				     struct rg_buf *out);
/**
 * rg_channel_get_bypass_key() - get the key of a response that bypasses a proxy
 * @channel: the proxy's end, from rg_channel_accept()
 * @key: receives the key, or zeros if the device asked for no response bypass
 *
 * The device derives the same key, so the key is in no REL and no saved report.
 */
void rg_channel_get_bypass_key(const struct rg_channel *channel,
			       uint8_t key[32]);

/**
 * rg_channel_free() - wipe and free a channel
 * @channel: either end, or NULL
 */
void rg_channel_free(struct rg_channel *channel);

/**
 * rg_channel_write() - pad and encrypt a message part
 * @channel: either end
 * @out: receives one frame, or several for a large part
 * @part: the next part; an abort's text is truncated to RG_FRAGMENT_MAX bytes
 */
void rg_channel_write(struct rg_channel *channel, struct rg_buf *out,
		      const struct rg_message_part *part);

/**
 * rg_channel_read() - decrypt the next message part
 * @channel: either end; a client's also verifies NACKs and the REL
 * @in: received bytes, which are consumed and decrypted in place
 * @part: receives the part, or RG_MESSAGE_PART_NONE if more input is needed
 *
 * After an error, every later call returns the same error.
 *
 * Return: 0; -EBADMSG if parsing, decryption or verification fails; -EPROTO for
 * a frame or part out of order; -EMSGSIZE; -EPROTONOSUPPORT; or -ECONNREFUSED
 * for a valid NACK from the only candidate.
 */
int rg_channel_read(struct rg_channel *channel, struct rg_buf *in,
		    struct rg_message_part *part);

/**
 * rg_channel_is_finalized() - test whether the response is complete
 * @channel: a client's end
 *
 * Return: true if the response and a valid REL have both ended, with no error.
 */
bool rg_channel_is_finalized(const struct rg_channel *channel);

/**
 * rg_channel_get_accepted_wrap() - find out which candidate accepted
 * @channel: a client's end
 *
 * Return: that candidate's wrap, owned by @channel; empty before the accept
 * frame.
 */
struct rg_span rg_channel_get_accepted_wrap(const struct rg_channel *channel);

#endif
