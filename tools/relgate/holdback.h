/* SPDX-License-Identifier: Apache-2.0 */
/* Withholds the end of a response until its report has been checked. */
#ifndef RELGATE_HOLDBACK_H
#define RELGATE_HOLDBACK_H

#include "lib/http/http.h"

/* The most bytes of a body, or of one event, that are kept in memory. */
#define HOLDBACK_MAX ((size_t)16 * 1024 * 1024)

/* holdback.c */

struct holdback;

struct holdback_options {
	bool is_head_request;
	/* Withhold all of a non-streaming response, not only its tail. */
	bool buffer_documents;
	/* Receives the parts that are released, in order. */
	int (*consume)(void *user_data, const struct rg_message_part *part);
	void *user_data;
};

/**
 * holdback_new() - create the filter for one response
 * @options: copied
 *
 * Return: the filter, for holdback_free().
 */
struct holdback *holdback_new(const struct holdback_options *options);

/**
 * holdback_add() - add a part, and release whatever cannot be the end
 * @holdback: the filter
 * @part: RG_MESSAGE_PART_HEAD, RG_MESSAGE_PART_BODY or RG_MESSAGE_PART_END.
 *
 * The head is released with the first byte of the body.
 *
 * Return: 0, or the consumer's error.
 */
int holdback_add(struct holdback *holdback, const struct rg_message_part *part);

/**
 * holdback_flush() - release the rest, once the report has been checked
 * @holdback: the filter
 *
 * Return: 0, or the consumer's error.
 */
int holdback_flush(struct holdback *holdback);

/**
 * holdback_is_between_events() - test whether an SSE event may follow
 * @holdback: the filter
 *
 * Return: true if the output is uncompressed SSE and ends with a whole event.
 */
bool holdback_is_between_events(const struct holdback *holdback);

/**
 * holdback_is_body_complete() - test whether the whole body has arrived
 * @holdback: the filter
 *
 * Return: true if the body has its declared length, or as scanner_is_at_end().
 */
bool holdback_is_body_complete(const struct holdback *holdback);

/**
 * holdback_free() - discard whatever was not released
 * @holdback: the filter, or NULL
 */
void holdback_free(struct holdback *holdback);

/* holdback_scanner.c */

enum body_format {
	FORMAT_SSE,
	FORMAT_JSON_LINES,
	FORMAT_TEXT, /* only the HTTP framing marks its end */
	FORMAT_OPAQUE,
};

struct scanner;

/**
 * scanner_new() - create a scanner for a decompressed body
 * @format: what the response's head declares
 * @detect_format: switch to SSE or JSON lines if the body starts like one
 *
 * Return: the scanner, for scanner_free().
 */
struct scanner *scanner_new(enum body_format format, bool detect_format);

/**
 * scanner_add() - scan the next bytes of the body
 * @scanner: the scanner
 * @bytes: may end in the middle of an event
 */
void scanner_add(struct scanner *scanner, struct rg_span bytes);

/**
 * scanner_get_safe_length() - count the bytes that a client may read
 * @scanner: the scanner
 *
 * Return: the length of the longest prefix that cannot contain the end.
 */
uint64_t scanner_get_safe_length(const struct scanner *scanner);

/**
 * scanner_is_at_end() - test whether the stream has ended
 * @scanner: the scanner
 *
 * Return: true if there was a final event and no partial event after it.
 */
bool scanner_is_at_end(const struct scanner *scanner);

/**
 * scanner_get_format() - get the declared or detected format
 * @scanner: the scanner
 *
 * Return: the format, which may change until detection ends.
 */
enum body_format scanner_get_format(const struct scanner *scanner);

/**
 * scanner_free() - free a scanner
 * @scanner: the scanner, or NULL
 */
void scanner_free(struct scanner *scanner);

/* holdback_events.c */

/* What an event proves about the end of the response. */
enum event_class {
	EVENT_NEUTRAL, /* not the end, but it may also follow the end */
	EVENT_PARTIAL, /* more output, so nothing before it was the end */
	EVENT_PART_END, /* ends a choice or a turn, which may be the last */
	EVENT_PARTIAL_AND_PART_END,
	EVENT_FINAL, /* a client may stop reading here and report success */
	EVENT_UNKNOWN,
};

/**
 * classify_event() - classify an SSE event or a line of JSON
 * @name: the SSE event's type, which may be empty
 * @data: its data, or the line
 * @schema_hash: set to a value that is equal for events of equal structure
 *
 * Return: the event's class.
 */
enum event_class classify_event(const char *name, struct rg_span data,
				uint64_t *schema_hash);

/* holdback_decoder.c */

struct decoder;

/**
 * decoder_new() - create a streaming decompressor
 * @coding: the value of Content-Encoding
 *
 * Return: the decompressor, for decoder_free(), or NULL unless @coding is gzip,
 * deflate, br or zstd.
 */
struct decoder *decoder_new(const char *coding);

/**
 * decoder_add() - decompress the next bytes of a body into a scanner
 * @decoder: the decompressor
 * @input: compressed bytes
 * @scanner: receives all the output that @input makes available
 * @length: incremented by the length of that output
 *
 * Return: false if @input is invalid. Do not call it again then.
 */
bool decoder_add(struct decoder *decoder, struct rg_span input,
		 struct scanner *scanner, uint64_t *length);

/**
 * decoder_free() - free a decompressor
 * @decoder: the decompressor, or NULL
 */
void decoder_free(struct decoder *decoder);

#endif
