// SPDX-License-Identifier: Apache-2.0
/*
 * Withholds the end of a response until its report has been checked. No
 * decision depends on time, because the gateway controls when each frame
 * arrives.
 */
#include <fnmatch.h>
#include <strings.h>

#include "holdback.h"

/* Compressed bytes can be released only at the end of a part. */
struct part_boundary {
	uint64_t encoded_offset;
	uint64_t decoded_offset;
};

struct holdback {
	struct holdback_options options;
	struct rg_buf head; /* in CBOR; empty once released */
	struct rg_buf body; /* not yet released */
	uint64_t released_length;
	int64_t declared_length; /* negative if unknown */
	bool has_ended;
	bool has_overflowed;
	struct scanner *scanner; /* NULL: withhold everything */
	struct decoder *decoder; /* NULL: the body is not compressed */
	uint64_t decoded_length;
	struct rg_buf boundaries; /* a queue of struct part_boundary */
};

struct holdback *holdback_new(const struct holdback_options *options)
{
	struct holdback *holdback = rg_zalloc(sizeof(*holdback));

	holdback->options = *options;
	holdback->declared_length = RG_LENGTH_STREAMED;
	return holdback;
}

static bool matches_type(const char *type, const char *pattern)
{
	return !fnmatch(pattern, type, FNM_CASEFOLD);
}

/* Returns NULL if the whole response must be withheld. */
static struct scanner *create_scanner(const struct holdback_options *options,
				      const struct rg_head *head)
{
	rg_autofree char *type =
		rg_span_dup(rg_head_find_header(head, "content-type"));
	bool is_json, is_document;

	type[strcspn(type, "; \t")] = '\0';
	is_json = matches_type(type, "application/json");
	/* A client acts on a redirect or an error from the status alone. */
	is_document = is_json || head->length != RG_LENGTH_STREAMED ||
		      head->status >= 300;
	if (!rg_response_has_body(options->is_head_request, head->status) ||
	    (is_document && options->buffer_documents))
		return NULL;
	if (matches_type(type, "text/event-stream"))
		return scanner_new(FORMAT_SSE, false);
	if (is_document)
		return scanner_new(FORMAT_OPAQUE, false);
	if (matches_type(type, "*json*"))
		return scanner_new(FORMAT_JSON_LINES, true);
	/* The SDKs parse a stream as SSE or JSON whatever its declared type. */
	return scanner_new(!*type || matches_type(type, "text/plain") ?
				   FORMAT_TEXT :
				   FORMAT_OPAQUE,
			   true);
}

static void stop_scanning(struct holdback *holdback)
{
	scanner_free(holdback->scanner);
	holdback->scanner = NULL;
}

static void add_head(struct holdback *holdback, const struct rg_head *head)
{
	const bool has_body = rg_response_has_body(
		holdback->options.is_head_request, head->status);

	rg_cbor_put_head(&holdback->head, head);
	holdback->declared_length = has_body ? head->length : 0;
	holdback->scanner = create_scanner(&holdback->options, head);
	for (size_t i = 0; i < head->header_count; i++) {
		rg_autofree char *coding = NULL;

		if (!rg_span_equal_str(head->headers[i].name,
				       "content-encoding"))
			continue;
		coding = rg_span_dup(head->headers[i].value);
		if (!*coding || !strcasecmp(coding, "identity"))
			continue;
		/* With a second or an unknown coding, withhold everything. */
		if (holdback->decoder)
			stop_scanning(holdback);
		else
			holdback->decoder = decoder_new(coding);
		if (!holdback->decoder)
			stop_scanning(holdback);
	}
}

static int consume_part(const struct holdback *holdback,
			const struct rg_message_part *part)
{
	return holdback->options.consume(holdback->options.user_data, part);
}

static int release_head(struct holdback *holdback)
{
	struct rg_cbor_reader reader =
		RG_CBOR_READER(rg_buf_to_span(&holdback->head));
	struct rg_header headers[RG_HTTP_MAX_HEADERS];
	struct rg_head head;
	const struct rg_message_part part = { .kind = RG_MESSAGE_PART_HEAD,
					      .head = &head };
	int err;

	if (!holdback->head.len)
		return 0;
	rg_cbor_get_head(&reader, &head, headers);
	err = rg_cbor_get_end(&reader) ?: consume_part(holdback, &part);
	rg_buf_free(&holdback->head);
	return err;
}

/* Releases the body up to @offset, counted from its start. */
static int release_body(struct holdback *holdback, uint64_t offset)
{
	struct rg_message_part part = { .kind = RG_MESSAGE_PART_BODY };

	if (offset <= holdback->released_length)
		return 0;
	part.bytes = RG_SPAN(holdback->body.data,
			     offset - holdback->released_length);
	rg_buf_consume(&holdback->body, part.bytes.len);
	holdback->released_length = offset;
	return release_head(holdback) ?: consume_part(holdback, &part);
}

static uint64_t get_received_length(const struct holdback *holdback)
{
	return holdback->released_length + holdback->body.len;
}

/* Returns the offset of the last boundary with only safe output, or 0. */
static uint64_t scan_compressed(struct holdback *holdback, struct rg_span bytes)
{
	struct part_boundary boundary;
	uint64_t safe_offset = 0;

	if (!decoder_add(holdback->decoder, bytes, holdback->scanner,
			 &holdback->decoded_length)) {
		stop_scanning(holdback);
		return 0;
	}
	boundary = (struct part_boundary){
		.encoded_offset = get_received_length(holdback),
		.decoded_offset = holdback->decoded_length,
	};
	/* An omitted boundary only delays its bytes until a later one. */
	if (holdback->boundaries.len < HOLDBACK_MAX)
		rg_buf_append(&holdback->boundaries,
			      RG_SPAN(&boundary, sizeof(boundary)));
	while (holdback->boundaries.len) {
		memcpy(&boundary, holdback->boundaries.data, sizeof(boundary));
		if (boundary.decoded_offset >
		    scanner_get_safe_length(holdback->scanner))
			break;
		/* Alone, a gzip header must not release the response's head. */
		if (boundary.decoded_offset)
			safe_offset = boundary.encoded_offset;
		rg_buf_consume(&holdback->boundaries, sizeof(boundary));
	}
	return safe_offset;
}

/* Returns the offset up to which the body may be released, or 0. */
static uint64_t scan_body(struct holdback *holdback, struct rg_span bytes)
{
	if (!holdback->scanner)
		return 0;
	if (holdback->decoder)
		return scan_compressed(holdback, bytes);
	scanner_add(holdback->scanner, bytes);
	return scanner_get_safe_length(holdback->scanner);
}

static int add_body(struct holdback *holdback, struct rg_span bytes)
{
	int err;

	rg_buf_append(&holdback->body, bytes);
	err = release_body(holdback, scan_body(holdback, bytes));
	if (err || holdback->body.len <= HOLDBACK_MAX)
		return err;
	/* The newest bytes contain the end, so those are the ones to keep. */
	holdback->has_overflowed = true;
	return release_body(holdback,
			    get_received_length(holdback) - HOLDBACK_MAX / 2);
}

int holdback_add(struct holdback *holdback, const struct rg_message_part *part)
{
	if (part->kind == RG_MESSAGE_PART_BODY)
		return add_body(holdback, part->bytes);
	if (part->kind == RG_MESSAGE_PART_HEAD)
		add_head(holdback, part->head);
	else
		holdback->has_ended = true;
	return 0;
}

int holdback_flush(struct holdback *holdback)
{
	const int err =
		release_head(holdback) ?:
			release_body(holdback, get_received_length(holdback));

	if (err || !holdback->has_ended)
		return err;
	return consume_part(holdback, &(struct rg_message_part){
					      .kind = RG_MESSAGE_PART_END });
}

bool holdback_is_between_events(const struct holdback *holdback)
{
	return holdback->scanner && !holdback->decoder &&
	       !holdback->has_overflowed &&
	       scanner_get_format(holdback->scanner) == FORMAT_SSE;
}

bool holdback_is_body_complete(const struct holdback *holdback)
{
	if (holdback->declared_length >= 0)
		return get_received_length(holdback) >=
		       (uint64_t)holdback->declared_length;
	return holdback->scanner && scanner_is_at_end(holdback->scanner);
}

void holdback_free(struct holdback *holdback)
{
	if (!holdback)
		return;
	rg_buf_free(&holdback->head);
	rg_buf_free(&holdback->body);
	rg_buf_free(&holdback->boundaries);
	scanner_free(holdback->scanner);
	decoder_free(holdback->decoder);
	free(holdback);
}
