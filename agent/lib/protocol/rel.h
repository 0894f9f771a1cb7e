/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The request execution log (REL): its events, the hash chain of numbered
 * entries that hold them, and the signed summary in the final entry.
 */
#ifndef RELGATE_PROTOCOL_REL_H
#define RELGATE_PROTOCOL_REL_H

#include "lib/attest/bundle.h"
#include "lib/base/address.h"
#include "bypass.h"
#include "lib/http/http.h"

enum rg_rel_event_kind {
	RG_EVENT_ATTESTATION,
	RG_EVENT_LOOKUP,
	RG_EVENT_CONNECTION,
	RG_EVENT_CALL,
	RG_EVENT_BODY,
	RG_EVENT_OUTCOME,
	RG_EVENT_WORKER,
	RG_EVENT_DENIED,
	RG_EVENT_REFUSED,
	RG_EVENT_FINAL,
	RG_EVENT_TRAILERS,
	RG_EVENT_QUERY,
	RG_EVENT_PEER,
	RG_EVENT_MEMBER,
	RG_EVENT_BACKEND_DENIALS,
};

/* Spans are borrowed. An empty optional span means "none". */
struct rg_rel_event {
	enum rg_rel_event_kind kind;
	union {
		/* A worker that dispatch validated, or refused. */
		struct {
			struct rg_span node;
			struct rg_span service;
			struct rg_endpoint endpoint;
			uint8_t release[RG_DIGEST_SIZE];
			uint8_t bundle_digest[RG_DIGEST_SIZE];
			struct rg_span bundle; /* unless refused */
			struct rg_span refusal; /* the reason, if refused */
			/* From the bundle's proofs to the proxy's revision. */
			struct rg_span revision_proof;
			struct rg_bypass bypass; /* with zeros for both keys */
		} attestation;
		struct {
			struct rg_span name;
		} lookup;
		/* A grant, from the kernel's record. */
		struct {
			uint8_t class; /* enum relgate_class */
			uint8_t protocol;
			struct rg_endpoint to;
			uint8_t bundle_digest[RG_DIGEST_SIZE]; /* of a worker */
		} connection;
		/* A head about to be sent to a tool. Its target is the URL. */
		struct {
			uint64_t id;
			struct rg_span tool;
			struct rg_head head;
			struct rg_span protocol; /* ALPN; empty if unsent */
		} call;
		/* The recipient of a call. Each span is a digest, or empty. */
		struct {
			uint64_t call;
			struct rg_endpoint endpoint;
			struct rg_span leaf; /* server certificate */
			struct rg_span root; /* its trust anchor */
			struct rg_span commitment; /* to the secret used */
		} peer;
		/* The next bytes of a call's body; one chunk, if streamed. */
		struct {
			uint64_t call;
			struct rg_span bytes;
		} body;
		/* Replaces a body event for a "dataset" tool. */
		struct {
			uint64_t call;
			struct rg_span dataset;
			uint64_t size;
		} query;
		/* The headers that follow a streamed body. */
		struct {
			uint64_t call;
			struct rg_head head;
		} trailers;
		struct {
			uint64_t call;
			unsigned int status; /* 0 if no response came */
			bool is_request_complete; /* the request's end was sent */
			struct rg_span error;
		} outcome;
		/* The end of a worker call, with the REL that was received. */
		struct {
			uint8_t bundle_digest[RG_DIGEST_SIZE];
			struct rg_span entries; /* concatenated */
			struct rg_span error;
		} worker;
		/* Connection attempts that the kernel denied. */
		struct {
			uint8_t protocol;
			struct rg_endpoint to;
			uint64_t count;
		} denied;
		/* A follower of the leader whose REL this is. */
		struct {
			uint8_t rank;
			struct rg_span bundle;
		} member;
		/* Denied attempts of this backend and the followers'. */
		struct {
			uint64_t count; /* while the request was open */
			uint64_t total; /* since boot */
		} backend_denials;
		/* A call that callout or dispatch refused. */
		struct {
			struct rg_span method;
			struct rg_span url;
			struct rg_span reason;
		} refused;
		/* An encoded summary, in a COSE_Sign1 on an attested node. */
		struct {
			bool is_signed;
			struct rg_span bytes;
		} final;
	};
};

/**
 * rg_cbor_put_endpoint() - append an address and port
 * @out: the destination
 * @endpoint: the endpoint
 */
void rg_cbor_put_endpoint(struct rg_buf *out,
			  const struct rg_endpoint *endpoint);

/**
 * rg_cbor_get_endpoint() - read what rg_cbor_put_endpoint() wrote
 * @in: records any error
 * @endpoint: receives the result
 */
void rg_cbor_get_endpoint(struct rg_cbor_reader *in,
			  struct rg_endpoint *endpoint);

/**
 * rg_rel_event_encode() - append an event as CBOR
 * @out: the destination
 * @event: the event
 */
void rg_rel_event_encode(struct rg_buf *out, const struct rg_rel_event *event);

/**
 * rg_rel_event_get_kind() - get an event's kind, without parsing its fields
 * @encoded: from rg_rel_event_encode()
 *
 * Return: an enum rg_rel_event_kind, or -EBADMSG.
 */
int rg_rel_event_get_kind(struct rg_span encoded);

/**
 * rg_rel_event_may_be_relayed() - check an event from callout or dispatch
 * @encoded: bytes from a record channel
 *
 * Only the kernel and front may originate connection, denial, member and final
 * events. @encoded must also be exactly one CBOR item: a reader finds each
 * entry's end with rg_cbor_get_item(), so trailing bytes would be read as
 * another entry, and a truncated item would absorb the next one.
 *
 * Return: true if front may add @encoded to the REL.
 */
bool rg_rel_event_may_be_relayed(struct rg_span encoded);

/**
 * rg_cbor_get_event() - read what rg_rel_event_encode() wrote
 * @in: records any error
 * @event: receives spans that point into @in's bytes
 * @headers: storage for the RG_HTTP_MAX_HEADERS headers that @event may have
 */
void rg_cbor_get_event(struct rg_cbor_reader *in, struct rg_rel_event *event,
		       struct rg_header *headers);

/* The content of the final entry. */
struct rg_summary {
	bool declined; /* a NACK: the wrap was not opened, and never will be */
	uint8_t request[RG_DIGEST_SIZE]; /* the wrap's digest */
	uint8_t bundle_digest[RG_DIGEST_SIZE]; /* zeros if not attested */
	uint8_t policy_digest[RG_DIGEST_SIZE];
	uint8_t chain[RG_DIGEST_SIZE]; /* digest of the earlier entries */
	uint64_t entries; /* before the final one */
	uint64_t grants; /* the kernel's count */
	uint64_t unlisted_denials; /* denials over the limit for records */
	uint64_t time;
	struct rg_span gap; /* why the REL is incomplete; otherwise empty */
};

/**
 * rg_summary_encode() - append a summary as CBOR
 * @out: the destination
 * @summary: the summary
 */
void rg_summary_encode(struct rg_buf *out, const struct rg_summary *summary);

/**
 * rg_summary_decode() - parse a summary
 * @summary: receives the result, whose gap points into @encoded
 * @encoded: from rg_summary_encode()
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_summary_decode(struct rg_summary *summary, struct rg_span encoded);

/**
 * rg_summary_sign() - append a COSE_Sign1 that contains a summary
 * @out: the destination
 * @key: the node's private signing key
 * @encoded: from rg_summary_encode()
 */
void rg_summary_sign(struct rg_buf *out, EVP_PKEY *key, struct rg_span encoded);

/*
 * The running digest of a REL's entries, for a writer or a reader. It starts
 * zeroed and owns heap memory: duplicate it with rg_chain_copy(), never by
 * assignment, and release it with rg_chain_free().
 */
struct rg_chain {
	uint64_t entries; /* the count, and so the next index */
	struct rg_sha256 hash;
};

/**
 * rg_chain_append() - make an entry from an event and the next index
 * @chain: its count advances; its digest changes only in rg_chain_extend()
 * @out: receives the entry
 * @event: from rg_rel_event_encode()
 */
void rg_chain_append(struct rg_chain *chain, struct rg_buf *out,
		     struct rg_span event);

/**
 * rg_chain_extend() - add entries to the running digest
 * @chain: must get every entry before the final one, in order
 * @entries: one or more, concatenated; larger batches are faster
 */
void rg_chain_extend(struct rg_chain *chain, struct rg_span entries);

/**
 * rg_chain_get_digest() - get the digest of the entries so far
 * @digest: receives the SHA-256
 * @chain: unchanged, so more entries may follow
 */
void rg_chain_get_digest(uint8_t digest[RG_DIGEST_SIZE],
			 const struct rg_chain *chain);

/**
 * rg_chain_copy() - duplicate a chain
 * @destination: zeroed or in use; its previous state is freed
 * @source: a different chain
 */
void rg_chain_copy(struct rg_chain *destination, const struct rg_chain *source);

/**
 * rg_chain_free() - wipe and free a chain's state
 * @chain: left zeroed
 */
void rg_chain_free(struct rg_chain *chain);

/* A decoded entry, which points into the encoded one. */
struct rg_rel_entry {
	struct rg_rel_event event;
	struct rg_header headers[RG_HTTP_MAX_HEADERS];
	struct rg_summary summary; /* of the final entry */
};

/* Verifies a REL entry by entry. Set the first four fields; zero the rest. */
struct rg_rel_checker {
	const struct rg_node *node; /* the signer; NULL if it is not attested */
	const struct rg_policy *policy;
	const uint8_t *request; /* NULL: any */
	bool declined; /* the expected value in the summary */

	struct rg_chain chain;
	uint64_t connections; /* count of RG_EVENT_CONNECTION entries */
	bool finalized; /* a valid final entry has been checked */
};

/**
 * rg_rel_checker_free() - wipe and free a checker's state
 * @checker: left zeroed
 */
void rg_rel_checker_free(struct rg_rel_checker *checker);

/**
 * rg_rel_check() - parse and check the next entry of a REL
 * @checker: the expected values and the running state
 * @encoded: one entry
 * @entry: receives spans that point into @encoded
 *
 * No signature covers any entry until @checker->finalized is set.
 *
 * Return: 0, or a negative errno: -EBADMSG for an invalid entry or signature,
 * and -EPROTONOSUPPORT for a summary of another version.
 */
int rg_rel_check(struct rg_rel_checker *checker, struct rg_span encoded,
		 struct rg_rel_entry *entry);

#endif
