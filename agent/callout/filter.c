// SPDX-License-Identifier: Apache-2.0
/* Masks an injected credential in a tool's response to the app. */
#include <ctype.h>
#include <sys/param.h>

#include "filter.h"
#include "header_list.h"

/*
 * A few bytes can decompress to gigabytes, so a filter yields to other requests
 * after producing this much.
 */
#define EXPANDED_BYTES_PER_ITERATION ((size_t)1024 * 1024)
#define OUTPUT_STEP ((size_t)RG_STREAM_HIGH_WATER)
#define IDLE_OUTPUT_SIZE_MAX (4 * OUTPUT_STEP)
#define UNSEARCHABLE "the response cannot be searched for the credential"

struct filter *filter_new(const struct mask *mask,
			  unsigned int *large_decoder_count)
{
	struct filter *filter = rg_zalloc(sizeof(*filter));

	filter->mask = mask;
	filter->large_decoder_count = large_decoder_count;
	filter->frames.payload.mask = mask;
	filter->slice.length = UINT64_MAX;
	return filter;
}

/* Copies @head to filter->head, with capacity for one more header. */
static void copy_masked_head(struct filter *filter, const struct rg_head *head)
{
	struct rg_buf *text = &filter->header_text;
	uint8_t *cursor;

	filter->head = *head;
	filter->head.headers = filter->headers =
		rg_realloc_array(filter->headers, head->header_count + 1,
				 sizeof(*filter->headers));
	text->len = 0;
	for (size_t i = 0; i < head->header_count; i++) {
		const size_t start = text->len;

		mask_append(filter->mask, text, head->headers[i].name);
		for (size_t j = start; j < text->len; j++)
			text->data[j] = (uint8_t)tolower(text->data[j]);
		mask_append(filter->mask, text, head->headers[i].value);
	}
	cursor = text->data;
	for (size_t i = 0; i < head->header_count; i++) {
		struct rg_header *header = &filter->headers[i];

		header->name = RG_SPAN(cursor, head->headers[i].name.len);
		cursor += header->name.len;
		header->value = RG_SPAN(cursor, head->headers[i].value.len);
		cursor += header->value.len;
	}
}

static void remove_header(struct filter *filter, const char *name)
{
	size_t count = 0;

	for (size_t i = 0; i < filter->head.header_count; i++)
		if (!rg_span_equal_str(filter->headers[i].name, name))
			filter->headers[count++] = filter->headers[i];
	filter->head.header_count = count;
}

/* For a body that the filter transforms, which invalidates its digests. */
static void set_body_length(struct filter *filter, int64_t length)
{
	if (filter->head.length && filter->head.length != RG_LENGTH_NO_BODY)
		filter->head.length = length;
	remove_header(filter, "content-digest");
	remove_header(filter, "content-md5");
}

/* Servers send "none" and "utf-8" by mistake, and clients ignore them. */
static bool is_identity_coding(struct rg_span coding)
{
	return !coding.len || header_token_is(coding, "identity") ||
	       header_token_is(coding, "none") ||
	       header_token_is(coding, "utf-8");
}

static int create_decoder(struct filter *filter, struct rg_span coding)
{
	if (filter->decoder)
		return rg_set_error(-EBADMSG,
				    "more than one content coding is applied");
	filter->decoder = decoder_new(coding);
	if (!filter->decoder)
		return rg_set_error(
			-EBADMSG,
			"content-encoding \"%.*s\" is not gzip, deflate, br or zstd",
			RG_SPAN_ARG(coding));
	if (decoder_has_large_window(filter->decoder) &&
	    ++*filter->large_decoder_count > MAX_LARGE_DECODERS)
		return rg_set_error(
			-EBADMSG,
			"the request has %d br or zstd responses open, which is the limit",
			MAX_LARGE_DECODERS);
	return 0;
}

static int start_decoding(struct filter *filter)
{
	const struct rg_head *head = &filter->head;
	const bool has_body =
		rg_response_has_body(filter->is_head_request, head->status);

	for (size_t i = 0; i < head->header_count; i++) {
		struct rg_span list = head->headers[i].value;

		if (!rg_span_equal_str(head->headers[i].name,
				       "content-encoding"))
			continue;
		while (list.len) {
			const struct rg_span coding =
				header_pop_item(&list, ',');

			if (!is_identity_coding(coding) &&
			    create_decoder(filter, coding) && has_body)
				return -EBADMSG;
		}
	}
	/* Even for HEAD: the compressed length leaks repeats in the body. */
	if (filter->decoder) {
		remove_header(filter, "content-encoding");
		set_body_length(filter, RG_LENGTH_STREAMED);
	}
	return 0;
}

/* Narrows a 206 response to the range that the app requested. */
static int start_slicing(struct filter *filter)
{
	const struct rg_span range =
		rg_head_find_header(&filter->head, "content-range");
	int err;

	if (!filter->range.margin) {
		if (header_starts_with(range, "bytes") ||
		    header_starts_with(rg_head_find_header(&filter->head,
							   "content-type"),
				       "multipart/byteranges"))
			return rg_set_error(
				-EBADMSG,
				"no GET's Range header asked for this byte range");
		return 0;
	}
	if (filter->decoder)
		return rg_set_error(
			-EBADMSG,
			"a byte range of a compressed body cannot be decoded");
	err = range_narrow(&filter->range, range, &filter->slice,
			   &filter->content_range);
	if (err)
		return err;
	remove_header(filter, "content-range");
	filter->headers[filter->head.header_count++] = (struct rg_header){
		.name = rg_span_from_str("content-range"),
		.value = rg_buf_to_span(&filter->content_range),
	};
	set_body_length(filter, (int64_t)filter->slice.length);
	if (!filter->slice.length)
		filter->head.status = 416;
	return 0;
}

static bool has_length_prefixed_messages(const struct rg_head *head)
{
	const struct rg_span type = rg_head_find_header(head, "content-type");

	return head->status == 200 &&
	       !header_starts_with(type, GRPC_TYPE "-web-text") &&
	       (header_starts_with(type, GRPC_TYPE) ||
		header_starts_with(type, "application/connect+"));
}

static int filter_head(struct filter *filter, const struct rg_head *head)
{
	copy_masked_head(filter, head);
	if (head->length == RG_LENGTH_WEBSOCKET) {
		filter->mask_frames = mask_websocket_frames;
		if (rg_head_find_header(head, "sec-websocket-extensions").len)
			return rg_set_error(
				-EBADMSG,
				"the tool chose a WebSocket extension that was not offered");
		return 0;
	}
	if (has_length_prefixed_messages(head)) {
		filter->mask_frames = mask_grpc_messages;
		set_body_length(filter, RG_LENGTH_STREAMED);
	}
	return start_decoding(filter)	   ?:
		       head->status == 206 ? start_slicing(filter) :
					     0;
}

static void on_resume_timer(evutil_socket_t fd, short events, void *peer)
{
	peer_schedule(peer);
}

/*
 * True while the filter must pause. It resumes from a timer, because
 * peer_schedule() would run before the loop polls other connections.
 */
static bool must_yield(struct filter *filter, struct peer *peer)
{
	if (filter->expanded_length >= EXPANDED_BYTES_PER_ITERATION) {
		filter->expanded_length = 0;
		if (!filter->resume_timer)
			filter->resume_timer =
				process_new_event(on_resume_timer, peer);
		rg_timer_set(filter->resume_timer, 0);
	}
	return filter->resume_timer &&
	       evtimer_pending(filter->resume_timer, NULL);
}

/*
 * Returns at most OUTPUT_STEP bytes, so that the rest of an expanded message
 * stays in frames_output, which is charged to the request.
 */
static struct rg_span pop_frames_output(struct filter *filter)
{
	const struct rg_buf *out = &filter->frames_output;
	const struct rg_span bytes =
		RG_SPAN(out->data + filter->returned_length,
			MIN(out->len - filter->returned_length, OUTPUT_STEP));

	filter->returned_length += bytes.len;
	return bytes;
}

static void clear_frames_output(struct filter *filter)
{
	if (filter->frames_output.size > IDLE_OUTPUT_SIZE_MAX)
		rg_buf_free(&filter->frames_output);
	filter->frames_output.len = 0;
	filter->returned_length = 0;
}

/* Consumes some of filter->unmasked. */
static int mask_body(struct filter *filter, struct rg_span *bytes)
{
	struct rg_buf *out = &filter->frames_output;
	int err = 0;

	if (!filter->mask_frames) {
		*bytes = mask_stream_push(&filter->frames.payload,
					  filter->unmasked, false);
		filter->unmasked.len = 0;
		return 0;
	}
	while (!err && filter->unmasked.len && out->len < RG_STREAM_HIGH_WATER)
		err = filter->mask_frames(&filter->frames, &filter->unmasked,
					  out);
	filter->expanded_length += out->len;
	if (!err && out->len)
		*bytes = pop_frames_output(filter);
	else
		out->len = 0;
	return err;
}

static void queue_body(struct filter *filter, struct rg_span bytes)
{
	if (filter->decoder) {
		decoder_write(filter->decoder, bytes);
		return;
	}
	filter->unmasked = bytes;
	if (!filter->mask_frames)
		return;
	/*
	 * Copy, since frames may be parsed after the tool's buffer is reused.
	 */
	filter->frames_input.len = 0;
	rg_buf_append(&filter->frames_input, bytes);
	filter->unmasked = rg_buf_to_span(&filter->frames_input);
}

/*
 * Reads one part from the tool. If the caller should just continue, @part is
 * RG_MESSAGE_PART_BODY, possibly empty. The end is deferred until all output
 * has been returned.
 */
static int read_upstream(struct filter *filter, struct exchange *upstream,
			 struct rg_message_part *part)
{
	int err = exchange_read(upstream, part);

	if (err || part->kind == RG_MESSAGE_PART_NONE)
		return err;
	if (part->kind == RG_MESSAGE_PART_HEAD) {
		err = filter_head(filter, part->head);
		part->head = &filter->head;
		return err ? rg_prefix_error(err, UNSEARCHABLE) : 0;
	}
	if (part->kind == RG_MESSAGE_PART_BODY) {
		queue_body(filter, part->bytes);
		part->bytes.len = 0;
		return 0;
	}
	filter->trailers = part->head;
	part->kind = RG_MESSAGE_PART_BODY;
	/* The held-back bytes of a truncated message are discarded. */
	part->bytes = filter->mask_frames ?
			      RG_SPAN(NULL, 0) :
			      mask_stream_push(&filter->frames.payload,
					       RG_SPAN(NULL, 0), true);
	return filter->decoder ? decoder_check_end(filter->decoder) : 0;
}

/* Runs one step of the last pipeline stage that has input. */
static int advance_filter(struct filter *filter, struct exchange *upstream,
			  struct rg_message_part *part)
{
	int err = 0;

	*part = (struct rg_message_part){ .kind = RG_MESSAGE_PART_BODY,
					  .head = &filter->head };
	if (filter->returned_length < filter->frames_output.len) {
		part->bytes = pop_frames_output(filter);
		return 0;
	}
	clear_frames_output(filter);
	if (filter->trailers) {
		copy_masked_head(filter, filter->trailers);
		part->kind = RG_MESSAGE_PART_END;
		return 0;
	}
	if (!filter->unmasked.len && filter->decoder) {
		err = decoder_read(filter->decoder, &filter->unmasked);
		filter->expanded_length += filter->unmasked.len;
	}
	if (!err && !filter->unmasked.len)
		return read_upstream(filter, upstream, part);
	err = err ?: mask_body(filter, &part->bytes);
	return err ? rg_prefix_error(err, UNSEARCHABLE) : 0;
}

/* Masks rg_get_error(), since a parser's message may quote the response. */
static int mask_error(const struct filter *filter, int error)
{
	rg_autobuf struct rg_buf message = { 0 };

	mask_append(filter->mask, &message, rg_span_from_str(rg_get_error()));
	return rg_set_error(error, "%s", rg_buf_to_str(&message));
}

int filter_read(struct filter *filter, struct exchange *upstream,
		struct rg_message_part *part)
{
	while (!must_yield(filter, upstream->peer)) {
		const int err = advance_filter(filter, upstream, part);

		if (err)
			return mask_error(filter, err);
		if (part->kind != RG_MESSAGE_PART_BODY)
			return 0;
		part->bytes = body_slice_trim(&filter->slice, part->bytes);
		if (part->bytes.len)
			return 0;
	}
	*part = (struct rg_message_part){ .kind = RG_MESSAGE_PART_NONE };
	return 0;
}

size_t filter_get_memory_size(const struct filter *filter)
{
	/* A large buffer's pages are resident only as far as it was written. */
	return decoder_get_memory_size(filter->decoder) +
	       filter->frames.buffered.len + filter->frames_output.len;
}

void filter_set_sibling_memory(struct filter *filter, size_t bytes)
{
	filter->frames.sibling_bytes = bytes;
}

void filter_free(struct filter *filter)
{
	if (!filter)
		return;
	if (filter->resume_timer)
		event_free(filter->resume_timer);
	if (filter->decoder && decoder_has_large_window(filter->decoder))
		--*filter->large_decoder_count;
	decoder_free(filter->decoder);
	framed_stream_free(&filter->frames);
	rg_buf_free(&filter->request_values);
	rg_buf_free(&filter->header_text);
	rg_buf_free(&filter->content_range);
	rg_buf_free(&filter->frames_input);
	rg_buf_free(&filter->frames_output);
	free(filter->headers);
	free(filter);
}
