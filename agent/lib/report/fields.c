// SPDX-License-Identifier: Apache-2.0
/* Creates and reads the values in a report's JSON tree. */
#include <sys/param.h>

#include "lib/base/text.h"

#include "fields.h"

#define SCAN_BLOCK_SIZE 128

void report_set_field(json_t *object, const char *name, json_t *value)
{
	if (json_object_set_new(object, name, value))
		rg_die("cannot add \"%s\" to the report", name);
}

json_t *report_new_string(struct rg_span bytes)
{
	rg_autobuf struct rg_buf escaped = {};

	if (!rg_is_utf8(bytes)) {
		rg_buf_append_escaped(&escaped, bytes);
		bytes = rg_buf_to_span(&escaped);
	}
	return json_stringn_nocheck(bytes.len ? (const char *)bytes.data : "",
				    bytes.len);
}

json_t *report_new_base64(struct rg_span bytes)
{
	rg_autobuf struct rg_buf text = {};

	rg_buf_append_base64(&text, bytes);
	return report_new_string(rg_buf_to_span(&text));
}

json_t *report_new_time(uint64_t seconds)
{
	return json_string(RG_TIME_TEXT(seconds));
}

struct rg_span report_to_span(const json_t *string)
{
	return RG_SPAN(json_string_value(string) ?: "",
		       json_string_length(string));
}

struct rg_span report_get_string(const json_t *object, const char *name)
{
	return report_to_span(json_object_get(object, name));
}

bool report_field_equals(const json_t *object, const char *name,
			 const char *text)
{
	return rg_span_equal_str(report_get_string(object, name), text);
}

bool report_field_is_set(const json_t *object, const char *name)
{
	const json_t *value = json_object_get(object, name);

	return json_is_true(value) || json_string_length(value) ||
	       json_integer_value(value) || json_array_size(value);
}

json_int_t report_get_integer(const json_t *object, const char *name)
{
	return json_integer_value(json_object_get(object, name));
}

json_t *report_new_set(const json_t *array)
{
	json_t *set = json_object();
	const json_t *item;
	size_t i;

	json_array_foreach(array, i, item)
		if (json_is_string(item))
			report_set_field(set, json_string_value(item),
					 json_true());
	return set;
}

struct rg_span report_truncate_utf8(struct rg_span text, size_t max)
{
	size_t len = MIN(text.len, max);

	for (int i = 0; i < 3 && len && len < text.len; i++)
		len -= (text.data[len] & 0xc0) == 0x80;
	return RG_SPAN(text.data, len);
}

void *report_grow_array(void *array, size_t count, size_t size)
{
	if (count & (count - 1))
		return array;
	return rg_realloc_array(array, 2 * count + 1, size);
}

/* Has no branch, so that the compiler can vectorize the loop. */
static bool any_needs_escape(const uint8_t *text, size_t len)
{
	uint8_t any = 0;

	for (size_t i = 0; i < len; i++)
		any |= (text[i] < ' ') | (text[i] > '~') | (text[i] == '"') |
		       (text[i] == '\\');
	return any;
}

bool report_needs_no_escape(struct rg_span text)
{
	for (; text.len >= SCAN_BLOCK_SIZE;
	     text.data += SCAN_BLOCK_SIZE, text.len -= SCAN_BLOCK_SIZE)
		if (any_needs_escape(text.data, SCAN_BLOCK_SIZE))
			return false;
	return !any_needs_escape(text.data, text.len);
}
