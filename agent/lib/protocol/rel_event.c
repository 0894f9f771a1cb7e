// SPDX-License-Identifier: Apache-2.0
/*
 * Encodes and parses the REL's events. Strings are CBOR byte strings, because
 * an app chooses many of them and must not be able to make its own REL
 * unreadable with invalid UTF-8.
 */
#include <stddef.h>

#include "rel.h"

enum field_type {
	FIELD_END,
	FIELD_BOOL,
	FIELD_U8,
	FIELD_STATUS,
	FIELD_U64,
	FIELD_BYTES,
	FIELD_DIGEST,
	FIELD_OPTIONAL_DIGEST,
	FIELD_ENDPOINT,
	FIELD_HEAD,
	FIELD_HEADERS,
	FIELD_BYPASS,
};

struct field {
	enum field_type type;
	size_t offset;
};

#define MAX_FIELDS 9
#define MAX_STATUS 999
#define FIELD(type, member)                                         \
	{                                                           \
		FIELD_##type, offsetof(struct rg_rel_event, member) \
	}

/* An event is an array of its kind and these fields. */
static const struct field layouts[][MAX_FIELDS + 1] = {
	[RG_EVENT_ATTESTATION] = {
		FIELD(BYTES, attestation.node),
		FIELD(BYTES, attestation.service),
		FIELD(ENDPOINT, attestation.endpoint),
		FIELD(DIGEST, attestation.release),
		FIELD(DIGEST, attestation.bundle_digest),
		FIELD(BYTES, attestation.bundle),
		FIELD(BYTES, attestation.refusal),
		FIELD(BYTES, attestation.revision_proof),
		FIELD(BYPASS, attestation.bypass),
	},
	[RG_EVENT_LOOKUP] = {
		FIELD(BYTES, lookup.name),
	},
	[RG_EVENT_CONNECTION] = {
		FIELD(U8, connection.class),
		FIELD(U8, connection.protocol),
		FIELD(ENDPOINT, connection.to),
		FIELD(DIGEST, connection.bundle_digest),
	},
	[RG_EVENT_CALL] = {
		FIELD(U64, call.id),
		FIELD(BYTES, call.tool),
		FIELD(HEAD, call.head),
		FIELD(BYTES, call.protocol),
	},
	[RG_EVENT_BODY] = {
		FIELD(U64, body.call),
		FIELD(BYTES, body.bytes),
	},
	[RG_EVENT_OUTCOME] = {
		FIELD(U64, outcome.call),
		FIELD(STATUS, outcome.status),
		FIELD(BOOL, outcome.is_request_complete),
		FIELD(BYTES, outcome.error),
	},
	[RG_EVENT_WORKER] = {
		FIELD(DIGEST, worker.bundle_digest),
		FIELD(BYTES, worker.entries),
		FIELD(BYTES, worker.error),
	},
	[RG_EVENT_DENIED] = {
		FIELD(U8, denied.protocol),
		FIELD(ENDPOINT, denied.to),
		FIELD(U64, denied.count),
	},
	[RG_EVENT_REFUSED] = {
		FIELD(BYTES, refused.method),
		FIELD(BYTES, refused.url),
		FIELD(BYTES, refused.reason),
	},
	[RG_EVENT_FINAL] = {
		FIELD(BOOL, final.is_signed),
		FIELD(BYTES, final.bytes),
	},
	[RG_EVENT_TRAILERS] = {
		FIELD(U64, trailers.call),
		FIELD(HEADERS, trailers.head),
	},
	[RG_EVENT_QUERY] = {
		FIELD(U64, query.call),
		FIELD(BYTES, query.dataset),
		FIELD(U64, query.size),
	},
	[RG_EVENT_PEER] = {
		FIELD(U64, peer.call),
		FIELD(ENDPOINT, peer.endpoint),
		FIELD(OPTIONAL_DIGEST, peer.leaf),
		FIELD(OPTIONAL_DIGEST, peer.root),
		FIELD(OPTIONAL_DIGEST, peer.commitment),
	},
	[RG_EVENT_MEMBER] = {
		FIELD(U8, member.rank),
		FIELD(BYTES, member.bundle),
	},
	[RG_EVENT_BACKEND_DENIALS] = {
		FIELD(U64, backend_denials.count),
		FIELD(U64, backend_denials.total),
	},
};

static size_t count_fields(const struct field *layout)
{
	size_t count = 0;

	while (layout[count].type != FIELD_END)
		count++;
	return count;
}

void rg_cbor_put_endpoint(struct rg_buf *out,
			  const struct rg_endpoint *endpoint)
{
	rg_cbor_put_array(out, 2);
	rg_cbor_put_bytes(out, RG_SPAN_OF(endpoint->address.s6_addr));
	rg_cbor_put_uint(out, endpoint->port);
}

void rg_cbor_get_endpoint(struct rg_cbor_reader *in,
			  struct rg_endpoint *endpoint)
{
	rg_cbor_get_tuple(in, 2);
	rg_cbor_get_fixed(in, &endpoint->address, sizeof(endpoint->address));
	endpoint->port = (uint16_t)rg_cbor_get_uint(in, UINT16_MAX);
}

static void put_field(struct rg_buf *out, enum field_type type,
		      const void *value)
{
	switch (type) {
	case FIELD_BOOL:
		rg_cbor_put_bool(out, *(const bool *)value);
		break;
	case FIELD_U8:
		rg_cbor_put_uint(out, *(const uint8_t *)value);
		break;
	case FIELD_STATUS:
		rg_cbor_put_uint(out, *(const unsigned int *)value);
		break;
	case FIELD_U64:
		rg_cbor_put_uint(out, *(const uint64_t *)value);
		break;
	case FIELD_BYTES:
	case FIELD_OPTIONAL_DIGEST:
		rg_cbor_put_bytes(out, *(const struct rg_span *)value);
		break;
	case FIELD_DIGEST:
		rg_cbor_put_bytes(out, RG_SPAN(value, RG_DIGEST_SIZE));
		break;
	case FIELD_ENDPOINT:
		rg_cbor_put_endpoint(out, value);
		break;
	case FIELD_HEAD:
		rg_cbor_put_head(out, value);
		break;
	case FIELD_HEADERS:
		rg_cbor_put_headers(out, value);
		break;
	case FIELD_BYPASS:
		rg_cbor_put_bypass(out, value);
		break;
	case FIELD_END:
		break;
	}
}

static struct rg_span get_optional_digest(struct rg_cbor_reader *in)
{
	const struct rg_span digest = rg_cbor_get_bytes(in);

	if (!digest.len || digest.len == RG_DIGEST_SIZE)
		return digest;
	rg_cbor_set_error(in, "a digest has %zu bytes, expected 0 or %d",
			  digest.len, RG_DIGEST_SIZE);
	return RG_SPAN(NULL, 0);
}

static void get_field(struct rg_cbor_reader *in, enum field_type type,
		      void *value, struct rg_header *headers)
{
	switch (type) {
	case FIELD_BOOL:
		*(bool *)value = rg_cbor_get_bool(in);
		break;
	case FIELD_U8:
		*(uint8_t *)value = (uint8_t)rg_cbor_get_uint(in, UINT8_MAX);
		break;
	case FIELD_STATUS:
		*(unsigned int *)value =
			(unsigned int)rg_cbor_get_uint(in, MAX_STATUS);
		break;
	case FIELD_U64:
		*(uint64_t *)value = rg_cbor_get_uint(in, INT64_MAX);
		break;
	case FIELD_BYTES:
		*(struct rg_span *)value = rg_cbor_get_bytes(in);
		break;
	case FIELD_DIGEST:
		rg_cbor_get_fixed(in, value, RG_DIGEST_SIZE);
		break;
	case FIELD_OPTIONAL_DIGEST:
		*(struct rg_span *)value = get_optional_digest(in);
		break;
	case FIELD_ENDPOINT:
		rg_cbor_get_endpoint(in, value);
		break;
	case FIELD_HEAD:
		rg_cbor_get_head(in, value, headers);
		break;
	case FIELD_HEADERS:
		rg_cbor_get_headers(in, value, headers);
		break;
	case FIELD_BYPASS:
		rg_cbor_get_bypass(in, value);
		break;
	case FIELD_END:
		break;
	}
}

void rg_rel_event_encode(struct rg_buf *out, const struct rg_rel_event *event)
{
	const struct field *field = layouts[event->kind];

	rg_cbor_put_array(out, 1 + count_fields(field));
	rg_cbor_put_uint(out, event->kind);
	for (; field->type != FIELD_END; field++)
		put_field(out, field->type,
			  (const char *)event + field->offset);
}

static enum rg_rel_event_kind get_kind(struct rg_cbor_reader *in)
{
	size_t count = rg_cbor_get_array(in, 1 + MAX_FIELDS);
	enum rg_rel_event_kind kind =
		rg_cbor_get_uint(in, ARRAY_SIZE(layouts) - 1);

	if (count != 1 + count_fields(layouts[kind]))
		rg_cbor_set_error(in, "an event of kind %u has %zu items", kind,
				  count);
	return kind;
}

int rg_rel_event_get_kind(struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	enum rg_rel_event_kind kind = get_kind(&in);

	return in.error ? rg_cbor_get_end(&in) : (int)kind;
}

bool rg_rel_event_may_be_relayed(struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	const int kind = rg_rel_event_get_kind(encoded);

	rg_cbor_get_item(&in);
	return !rg_cbor_get_end(&in) && kind >= 0 &&
	       kind != RG_EVENT_CONNECTION && kind != RG_EVENT_DENIED &&
	       kind != RG_EVENT_FINAL && kind != RG_EVENT_MEMBER &&
	       kind != RG_EVENT_BACKEND_DENIALS;
}

void rg_cbor_get_event(struct rg_cbor_reader *in, struct rg_rel_event *event,
		       struct rg_header *headers)
{
	*event = (struct rg_rel_event){ .kind = get_kind(in) };
	for (const struct field *field = layouts[event->kind];
	     field->type != FIELD_END; field++)
		get_field(in, field->type, (char *)event + field->offset,
			  headers);
}
