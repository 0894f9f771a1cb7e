// SPDX-License-Identifier: Apache-2.0
/* Deterministic CBOR, on libcbor's integer encoder and streaming decoder. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cbor.h>

#include "lib/base/cbor.h"
#include "text.h"

#define HEAD_MAX 9
#define INFO_MASK 0x1f
#define INFO_ONE_BYTE 24
#define INFO_SINGLE 26
#define INFO_DOUBLE 27
#define INFO_INDEFINITE 31
#define ENCODED_FALSE 0xf4
#define ENCODED_TRUE 0xf5
#define ENCODED_NULL 0xf6
#define TYPE_SHIFT 5

/* Every head is encoded like an unsigned integer; most fit in one byte. */
static inline size_t encode_head(uint8_t *head, enum rg_cbor_type type,
				 uint64_t value)
{
	size_t len = 1;

	if (value < INFO_ONE_BYTE)
		head[0] = value;
	else
		len = cbor_encode_uint(value, head, HEAD_MAX);
	head[0] |= type << TYPE_SHIFT;
	return len;
}

static inline void put_head(struct rg_buf *out, enum rg_cbor_type type,
			    uint64_t value)
{
	uint8_t *head = rg_buf_reserve(out, HEAD_MAX);

	out->len += encode_head(head, type, value);
}

void rg_cbor_put_uint(struct rg_buf *out, uint64_t value)
{
	put_head(out, RG_CBOR_UINT, value);
}

void rg_cbor_put_int(struct rg_buf *out, int64_t value)
{
	if (value < 0)
		put_head(out, RG_CBOR_NEGATIVE, ~(uint64_t)value);
	else
		rg_cbor_put_uint(out, value);
}

void rg_cbor_put_bool(struct rg_buf *out, bool value)
{
	put_head(out, RG_CBOR_SIMPLE, value ? CBOR_CTRL_TRUE : CBOR_CTRL_FALSE);
}

void rg_cbor_put_null(struct rg_buf *out)
{
	put_head(out, RG_CBOR_SIMPLE, CBOR_CTRL_NULL);
}

static inline void put_string(struct rg_buf *out, enum rg_cbor_type type,
			      struct rg_span bytes)
{
	uint8_t *head = rg_buf_reserve(out, HEAD_MAX + bytes.len);
	const size_t head_len = encode_head(head, type, bytes.len);

	out->len += head_len + bytes.len;
	if (bytes.len)
		memcpy(head + head_len, bytes.data, bytes.len);
}

void rg_cbor_put_bytes(struct rg_buf *out, struct rg_span bytes)
{
	put_string(out, RG_CBOR_BYTES, bytes);
}

void rg_cbor_put_text(struct rg_buf *out, struct rg_span utf8)
{
	put_string(out, RG_CBOR_TEXT, utf8);
}

void rg_cbor_put_str(struct rg_buf *out, const char *utf8)
{
	rg_cbor_put_text(out, rg_span_from_str(utf8));
}

void rg_cbor_put_array(struct rg_buf *out, size_t count)
{
	put_head(out, RG_CBOR_ARRAY, count);
}

void rg_cbor_put_map(struct rg_buf *out, size_t pairs)
{
	put_head(out, RG_CBOR_MAP, pairs);
}

void rg_cbor_set_error(struct rg_cbor_reader *in, const char *format, ...)
{
	char text[512];
	va_list args;

	if (in->error)
		return;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	in->error = rg_set_error(-EBADMSG, "%s", text);
	in->rest.len = 0;
}

static void on_uint8(void *value, uint8_t decoded)
{
	*(uint64_t *)value = decoded;
}

static void on_uint16(void *value, uint16_t decoded)
{
	*(uint64_t *)value = decoded;
}

static void on_uint32(void *value, uint32_t decoded)
{
	*(uint64_t *)value = decoded;
}

static void on_uint64(void *value, uint64_t decoded)
{
	*(uint64_t *)value = decoded;
}

static struct rg_span consume_bytes(struct rg_cbor_reader *in, uint64_t len)
{
	struct rg_span bytes = RG_SPAN(in->rest.data, len);

	if (len > in->rest.len)
		rg_cbor_set_error(in, "CBOR is cut short");
	if (in->error)
		return RG_SPAN("", 0);
	in->rest.data += len;
	in->rest.len -= len;
	return bytes;
}

/*
 * Returns true if the double in @bits converts exactly to a single or, if
 * @is_double is false, the single in @bits converts exactly to a half.
 */
static bool fits_narrower_float(uint64_t bits, bool is_double)
{
	const int fraction_bits = is_double ? 52 : 23;
	const int bias = is_double ? 1023 : 127;
	const int narrow_fraction_bits = is_double ? 23 : 10;
	const int narrow_bias = is_double ? 127 : 15;
	const uint64_t implicit_bit = 1ULL << fraction_bits;
	const uint64_t fraction = bits & (implicit_bit - 1);
	const int exponent =
		(int)(bits >> fraction_bits & (2 * bias + 1)) - bias;
	int dropped_bits = fraction_bits - narrow_fraction_bits;

	/* Zero fits; a subnormal is too small for the narrower format. */
	if (exponent == -bias)
		return !fraction;
	/* Too large. The exponent of infinity and NaN is bias + 1. */
	if (exponent > narrow_bias && exponent <= bias)
		return false;
	/* A subnormal of the narrower format has fewer significant bits. */
	if (exponent <= -narrow_bias)
		dropped_bits += 1 - narrow_bias - exponent;
	return __builtin_ctzll(implicit_bit | fraction) >= dropped_bits;
}

/*
 * Returns true if no shorter head encodes @value. @info, from 24 to 27, selects
 * an argument of 1, 2, 4 or 8 bytes. An integer of several bytes must have a
 * bit set in its upper half. A one-byte simple value below 32 is invalid.
 */
static bool is_shortest(enum rg_cbor_type type, uint8_t info, uint64_t value)
{
	if (info == INFO_ONE_BYTE)
		return value >= (type == RG_CBOR_SIMPLE ? 32 : INFO_ONE_BYTE);
	if (type != RG_CBOR_SIMPLE)
		return value >> (4 << (info - INFO_ONE_BYTE));
	return info < INFO_SINGLE ||
	       !fits_narrower_float(value, info == INFO_DOUBLE);
}

/*
 * Decodes a head of several bytes, or reports a type mismatch. The major type
 * is masked off, so libcbor sees only an unsigned integer: it never trusts a
 * length, and never rejects a COSE tag.
 */
static uint64_t get_long_head(struct rg_cbor_reader *in, enum rg_cbor_type type)
{
	static const char *const names[] = {
		"an unsigned integer",
		"a negative integer",
		"bytes",
		"text",
		"an array",
		"a map",
		"a tag",
		"a simple value",
		"the end",
	};
	static const struct cbor_callbacks callbacks = {
		.uint8 = on_uint8,
		.uint16 = on_uint16,
		.uint32 = on_uint32,
		.uint64 = on_uint64,
	};
	struct cbor_decoder_result result;
	uint8_t head[HEAD_MAX] = { 0 };
	uint64_t value = 0;

	if (rg_cbor_peek(in) != type) {
		rg_cbor_set_error(in, "CBOR has %s where %s belongs",
				  names[rg_cbor_peek(in)], names[type]);
		return 0;
	}
	memcpy(head, in->rest.data,
	       in->rest.len < HEAD_MAX ? in->rest.len : HEAD_MAX);
	head[0] &= INFO_MASK;
	result = cbor_stream_decode(head, HEAD_MAX, &callbacks, &value);
	if (result.status != CBOR_DECODER_FINISHED)
		rg_cbor_set_error(in, "CBOR has %s length",
				  head[0] == INFO_INDEFINITE ? "an indefinite" :
							       "a reserved");
	consume_bytes(in, result.read);
	if (!in->error && !is_shortest(type, head[0], value))
		rg_cbor_set_error(in, "CBOR is not in its shortest form");
	return in->error ? 0 : value;
}

/* The fast path for one-byte heads. A failed reader has no unread bytes. */
static inline uint64_t get_head(struct rg_cbor_reader *in,
				enum rg_cbor_type type)
{
	const uint8_t *first = in->rest.data;

	if (rg_cbor_peek(in) != type || (*first & INFO_MASK) >= INFO_ONE_BYTE)
		return get_long_head(in, type);
	in->rest = RG_SPAN(first + 1, in->rest.len - 1);
	return *first & INFO_MASK;
}

static uint64_t get_bounded_head(struct rg_cbor_reader *in,
				 enum rg_cbor_type type, uint64_t max)
{
	const uint64_t value = get_head(in, type);

	if (value <= max)
		return value;
	rg_cbor_set_error(in,
			  "CBOR has %" PRIu64 " where the limit is %" PRIu64,
			  value, max);
	return 0;
}

/*
 * Decodes the head of an array or a map. Each item takes at least one byte, so
 * the count is also limited by the unread input.
 */
static size_t get_count(struct rg_cbor_reader *in, enum rg_cbor_type type,
			size_t max)
{
	const uint64_t count = get_bounded_head(in, type, max);

	if (count <= in->rest.len)
		return count;
	rg_cbor_set_error(in, "CBOR is cut short");
	return 0;
}

static bool consume_if_equal(struct rg_cbor_reader *in, uint8_t encoded)
{
	return in->rest.len && in->rest.data[0] == encoded &&
	       consume_bytes(in, 1).len;
}

enum rg_cbor_type rg_cbor_peek(const struct rg_cbor_reader *in)
{
	return in->rest.len ? in->rest.data[0] >> TYPE_SHIFT :
			      RG_CBOR_END_OF_INPUT;
}

uint64_t rg_cbor_get_uint(struct rg_cbor_reader *in, uint64_t max)
{
	return get_bounded_head(in, RG_CBOR_UINT, max);
}

int64_t rg_cbor_get_int(struct rg_cbor_reader *in)
{
	if (rg_cbor_peek(in) == RG_CBOR_NEGATIVE)
		return -1 - (int64_t)get_bounded_head(in, RG_CBOR_NEGATIVE,
						      INT64_MAX);
	return (int64_t)rg_cbor_get_uint(in, INT64_MAX);
}

bool rg_cbor_get_bool(struct rg_cbor_reader *in)
{
	if (consume_if_equal(in, ENCODED_TRUE))
		return true;
	if (!consume_if_equal(in, ENCODED_FALSE))
		rg_cbor_set_error(in, "CBOR has no boolean where one belongs");
	return false;
}

bool rg_cbor_get_null(struct rg_cbor_reader *in)
{
	return consume_if_equal(in, ENCODED_NULL);
}

struct rg_span rg_cbor_get_bytes(struct rg_cbor_reader *in)
{
	return consume_bytes(in, get_head(in, RG_CBOR_BYTES));
}

void rg_cbor_get_fixed(struct rg_cbor_reader *in, void *out, size_t len)
{
	const struct rg_span bytes = rg_cbor_get_bytes(in);

	if (bytes.len == len) {
		memcpy(out, bytes.data, len);
		return;
	}
	memset(out, 0, len);
	rg_cbor_set_error(in, "CBOR has %zu bytes where %zu belong", bytes.len,
			  len);
}

struct rg_span rg_cbor_get_text(struct rg_cbor_reader *in)
{
	const struct rg_span text =
		consume_bytes(in, get_head(in, RG_CBOR_TEXT));

	if (rg_is_utf8(text) && !memchr(text.data, '\0', text.len))
		return text;
	rg_cbor_set_error(in, "CBOR text is not UTF-8, or contains a NUL");
	return RG_SPAN("", 0);
}

size_t rg_cbor_get_array(struct rg_cbor_reader *in, size_t max)
{
	return get_count(in, RG_CBOR_ARRAY, max);
}

static void check_item_count(struct rg_cbor_reader *in, size_t actual_count,
			     size_t count)
{
	if (actual_count != count)
		rg_cbor_set_error(in, "CBOR has %zu items where %zu belong",
				  actual_count, count);
}

void rg_cbor_get_tuple(struct rg_cbor_reader *in, size_t count)
{
	check_item_count(in, rg_cbor_get_array(in, SIZE_MAX), count);
}

void rg_cbor_get_versioned(struct rg_cbor_reader *in, uint64_t expected_version,
			   size_t count)
{
	const size_t actual_count = rg_cbor_get_array(in, SIZE_MAX);
	const uint64_t version = actual_count ?
					 rg_cbor_get_uint(in, UINT64_MAX) :
					 expected_version;

	if (!in->error && version != expected_version) {
		rg_cbor_set_error(in,
				  "the encoding has version %" PRIu64
				  ", and this relgate reads version %" PRIu64,
				  version, expected_version);
		in->error = -EPROTONOSUPPORT;
	}
	check_item_count(in, actual_count, count);
}

size_t rg_cbor_get_map(struct rg_cbor_reader *in, size_t max)
{
	return get_count(in, RG_CBOR_MAP, max);
}

uint64_t rg_cbor_get_tag(struct rg_cbor_reader *in)
{
	return get_head(in, RG_CBOR_TAG);
}

static struct rg_span get_item(struct rg_cbor_reader *in, unsigned int depth);

static void validate_map(struct rg_cbor_reader *in, unsigned int depth)
{
	struct rg_span previous_key = { 0 };

	for (size_t n = rg_cbor_get_map(in, SIZE_MAX); n && !in->error; n--) {
		const struct rg_span key = get_item(in, depth);

		/*
		 * No encoding is a prefix of another, so compare the overlap.
		 */
		if (previous_key.len &&
		    memcmp(previous_key.data, key.data,
			   previous_key.len < key.len ? previous_key.len :
							key.len) >= 0)
			rg_cbor_set_error(
				in, "CBOR map keys repeat or are out of order");
		previous_key = key;
		get_item(in, depth);
	}
}

static struct rg_span get_item(struct rg_cbor_reader *in, unsigned int depth)
{
	const struct rg_span start = in->rest;

	if (depth++ > RG_CBOR_MAX_DEPTH)
		rg_cbor_set_error(in, "CBOR nests deeper than %d levels",
				  RG_CBOR_MAX_DEPTH);
	switch (rg_cbor_peek(in)) {
	case RG_CBOR_BYTES:
		rg_cbor_get_bytes(in);
		break;
	case RG_CBOR_TEXT:
		rg_cbor_get_text(in);
		break;
	case RG_CBOR_ARRAY:
		for (size_t n = rg_cbor_get_array(in, SIZE_MAX);
		     n && !in->error; n--)
			get_item(in, depth);
		break;
	case RG_CBOR_MAP:
		validate_map(in, depth);
		break;
	case RG_CBOR_TAG:
		rg_cbor_get_tag(in);
		get_item(in, depth);
		break;
	case RG_CBOR_END_OF_INPUT:
		rg_cbor_set_error(in, "CBOR is cut short");
		break;
	default:
		get_head(in, rg_cbor_peek(in));
	}
	return in->error ? RG_SPAN("", 0) :
			   RG_SPAN(start.data, start.len - in->rest.len);
}

struct rg_span rg_cbor_get_item(struct rg_cbor_reader *in)
{
	return get_item(in, 0);
}

int rg_cbor_get_end(struct rg_cbor_reader *in)
{
	if (in->rest.len)
		rg_cbor_set_error(in, "%zu bytes follow the end of the CBOR",
				  in->rest.len);
	return in->error;
}
