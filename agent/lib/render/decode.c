// SPDX-License-Identifier: Apache-2.0
/*
 * Decodes a recorded call into rows: first its content codings, then its
 * format.
 */
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"

#include "decode.h"

#define MAX_CODINGS 4
/*
 * A call's own budget. Text and JSON seldom exceed this compression ratio, or
 * have fewer bytes for each part.
 */
#define OUTPUT_BYTES_PER_BYTE 32
#define BYTES_PER_PART 2
#define PARTS_PER_CALL 16
/* In addition, these totals are divided equally among a report's calls. */
#define FILE_OUTPUT_SIZE (8 * DECODE_MAX)
#define FILE_PART_COUNT ((size_t)5 * DECODE_MAX_PARTS)

static struct decode_budget compute_budget(const struct rg_report *report,
					   size_t input_size)
{
	const json_t *calls =
		json_object_get(rg_report_get_json(report), "outboundCalls");
	const size_t call_count = MAX(json_array_size(calls), 1);
	const size_t output_size = input_size * OUTPUT_BYTES_PER_BYTE +
				   FILE_OUTPUT_SIZE / call_count;
	const size_t part_count = input_size / BYTES_PER_PART + PARTS_PER_CALL +
				  FILE_PART_COUNT / call_count;

	return (struct decode_budget){
		.output_size = MIN(output_size, DECODE_MAX),
		.part_count = MIN(part_count, DECODE_MAX_PARTS),
	};
}

bool render_charge_parts(struct decode_budget *budget, size_t count)
{
	if (count > budget->part_count) {
		budget->exceeded = true;
		return false;
	}
	budget->part_count -= count;
	return true;
}

bool render_charge_separators(struct decode_budget *budget, struct rg_span text,
			      const char *separators)
{
	size_t count = 0;

	for (; *separators; separators++)
		for (struct rg_span rest = text, part;
		     count <= budget->part_count &&
		     rg_span_split(&rest, *separators, &part);)
			count++;
	return render_charge_parts(budget, count);
}

/* Unlike report_new_string(), keeps bytes that are not UTF-8 unescaped. */
static json_t *new_raw_string(struct rg_span bytes)
{
	return json_stringn_nocheck(bytes.len ? (const char *)bytes.data : "",
				    bytes.len);
}

void render_add_row(json_t *rows, struct rg_span name, struct rg_span value)
{
	json_array_append_new(rows,
			      json_pack("{soso}", "name", new_raw_string(name),
					"value", new_raw_string(value)));
}

struct remainder render_get_remainder(const json_t *row)
{
	return (struct remainder){ report_get_integer(row, "remainder"),
				   report_field_is_set(row, "lowerBound") };
}

static struct rg_span find_header(const json_t *call, const char *name)
{
	const json_t *headers = json_object_get(call, "headers"), *header;
	size_t i;

	json_array_foreach(headers, i, header)
		if (rg_span_equal_str(report_to_span(json_array_get(header, 0)),
				      name))
			return report_to_span(json_array_get(header, 1));
	return rg_span_from_str("");
}

static bool starts_with(struct rg_span text, const char *prefix)
{
	return text.len >= strlen(prefix) &&
	       !strncasecmp((const char *)text.data, prefix, strlen(prefix));
}

/* Reads at most DECODE_MAX bytes of the body into @out->sent. */
static void read_body(struct decoded_call *out, const struct rg_report *report,
		      const json_t *call)
{
	const json_t *text = json_object_get(call, "body");
	spool_autoclose struct spool_reader reader = report_open_string(
		report, text ?: json_object_get(call, "bodyBase64"));
	const json_int_t size = report_get_integer(call, "bodySize");
	struct rg_span piece;

	while (!out->partial && spool_read(&reader, &piece)) {
		if (text)
			rg_buf_append(&out->sent, piece);
		else if (rg_buf_decode_base64(&out->sent, piece))
			out->partial = true;
		out->partial |= out->sent.len > DECODE_MAX;
	}
	out->over_budget |= out->sent.len > DECODE_MAX;
	out->partial |= reader.error != 0;
	if (!out->partial)
		return;
	/* The loader may have truncated the body; "bodySize" is the total. */
	out->sent_remainder.is_lower_bound = size < (json_int_t)out->sent.len;
	out->sent_remainder.size = MAX(size, (json_int_t)out->sent.len);
	out->sent.len =
		report_truncate_utf8(rg_buf_to_span(&out->sent), DECODE_MAX)
			.len;
	out->sent_remainder.size -= out->sent.len;
}

/* Removes and returns the last item of the comma-separated @list. */
static struct rg_span pop_last_item(struct rg_span *list)
{
	const uint8_t *comma = memrchr(list->data, ',', list->len);
	const size_t start = comma ? comma + 1 - list->data : 0;
	struct rg_span item = RG_SPAN(list->data + start, list->len - start);

	list->len = comma ? start - 1 : 0;
	while (rg_span_skip_prefix(&item, " "))
		;
	return item;
}

/*
 * Removes content codings, last first, until one fails. Returns the resulting
 * body, which is in @plain if any was removed.
 */
static struct rg_span decode_content_codings(struct decoded_call *out,
					     struct rg_span codings,
					     struct rg_buf *plain,
					     struct decode_budget *budget,
					     struct remainder *remainder)
{
	struct rg_span body = rg_buf_to_span(&out->sent);

	for (int i = 0; codings.len && i < MAX_CODINGS; i++) {
		const struct rg_span coding = pop_last_item(&codings);
		struct rg_buf next = {};

		if (!render_decompress(&next, coding, body, budget)) {
			rg_buf_free(&next);
			break;
		}
		rg_buf_free(plain);
		*plain = next;
		body = report_truncate_utf8(rg_buf_to_span(plain),
					    budget->output_size);
		budget->exceeded |= body.len < plain->len;
		out->partial |= budget->exceeded;
		*remainder = (struct remainder){ plain->len - body.len,
						 out->partial };
		rg_buf_printf(&out->format, "%.*s, ", RG_SPAN_ARG(coding));
	}
	return body;
}

/*
 * curl sends any text with the form content type by default, and decoding one
 * that is no form would show "1+1" as "1 1".
 */
static bool looks_like_form(struct rg_span body)
{
	for (size_t i = 0; i < body.len; i++)
		if (body.data[i] <= ' ')
			return false;
	return rg_is_utf8(body) && memchr(body.data, '=', body.len);
}

/* Returns the name of the format that decoded @body, or NULL if none did. */
static const char *decode_complete_body(json_t *rows, const json_t *call,
					struct rg_span body,
					struct decode_budget *budget)
{
	const struct rg_span type = find_header(call, "content-type");

	if (report_field_equals(call, "framing", "websocket"))
		return render_decode_websocket(rows, body, budget) ?
			       "WebSocket" :
			       NULL;
	if (starts_with(type, "application/grpc") &&
	    render_decode_grpc(rows, find_header(call, "grpc-encoding"), body,
			       budget))
		return "gRPC";
	if (starts_with(type, "multipart/form-data") &&
	    render_decode_multipart(rows, type, body, budget))
		return "multipart form";
	/* Many clients send JSON under another type, or none. */
	if (render_decode_json(rows, body, budget))
		return "JSON";
	if (starts_with(type, "application/x-www-form-urlencoded") &&
	    looks_like_form(body) && render_decode_form(rows, body, budget))
		return "form";
	return NULL;
}

void render_decode_call(struct decoded_call *out,
			const struct rg_report *report, const json_t *call)
{
	struct rg_span url = report_get_string(call, "url"), path, body;
	rg_autobuf struct rg_buf plain = {};
	struct decode_budget budget = compute_budget(report, url.len);
	struct remainder remainder;
	const char *format;

	*out = (struct decoded_call){ .query = json_array(),
				      .rows = json_array() };
	if (rg_span_split(&url, '?', &path))
		render_decode_form(out->query, url, &budget);
	out->over_budget = budget.exceeded;
	read_body(out, report, call);
	if (!out->sent.len)
		return;
	budget = compute_budget(report, out->sent.len);
	remainder = out->sent_remainder;
	body = decode_content_codings(out,
				      find_header(call, "content-encoding"),
				      &plain, &budget, &remainder);
	format = out->partial ?
			 NULL :
			 decode_complete_body(out->rows, call, body, &budget);
	out->over_budget |= budget.exceeded;
	if (!format) {
		format = rg_is_utf8(body) ? "text" : "binary";
		render_add_row(out->rows, rg_span_from_str(""), body);
	}
	if (out->partial)
		json_object_update_new(json_array_get(out->rows, 0),
				       json_pack("{sIsb}", "remainder",
						 (json_int_t)remainder.size,
						 "lowerBound",
						 remainder.is_lower_bound));
	rg_buf_append_str(&out->format, format);
}

void render_free_decoded_call(struct decoded_call *decoded)
{
	json_decref(decoded->query);
	json_decref(decoded->rows);
	rg_buf_free(&decoded->sent);
	rg_buf_free(&decoded->format);
}
