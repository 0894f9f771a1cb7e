/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Access to a report's JSON tree, for the builder and the renderers. A loaded
 * tree is untrusted, so each getter accepts NULL and values of any type, and
 * returns an empty or zero result for them.
 */
#ifndef RELGATE_REPORT_FIELDS_H
#define RELGATE_REPORT_FIELDS_H

#include "report.h"
#include "segment.h"
#include "spool.h"

/**
 * report_to_span() - get the bytes of a JSON string
 * @string: any value, or NULL
 *
 * Return: NUL-terminated bytes that @string owns.
 */
struct rg_span report_to_span(const json_t *string);

/**
 * report_get_string() - get the bytes of a string field
 * @object: any value, or NULL
 * @name: the field's key
 *
 * Return: as report_to_span().
 */
struct rg_span report_get_string(const json_t *object, const char *name);

/**
 * report_field_equals() - compare a string field with a C string
 * @object: any value, or NULL
 * @name: the field's key
 * @text: the expected value
 *
 * Return: true if they are equal.
 */
bool report_field_equals(const json_t *object, const char *name,
			 const char *text);

/**
 * report_field_is_set() - test whether a field has a truthy value
 * @object: any value, or NULL
 * @name: the field's key
 *
 * Return: true for true, a nonzero integer, or a nonempty string or array.
 */
bool report_field_is_set(const json_t *object, const char *name);

/**
 * report_get_integer() - get an integer field
 * @object: any value, or NULL
 * @name: the field's key
 *
 * Return: the value, or 0.
 */
json_int_t report_get_integer(const json_t *object, const char *name);

/**
 * report_open_string() - start reading a string that may be in the spool
 * @report: the report that contains @value
 * @value: any value, or NULL
 *
 * Return: a reader, for spool_read() and spool_close().
 */
struct spool_reader report_open_string(const struct rg_report *report,
				       const json_t *value);

/**
 * report_copy_display_json() - get the tree that a renderer displays
 * @report: a finished or loaded report
 *
 * A verified report of an earlier version gains the fields that its evidence
 * proves but its format lacks.
 *
 * Return: a new reference to a shallow copy, which must not outlive @report.
 */
json_t *report_copy_display_json(const struct rg_report *report);

/**
 * report_set_field() - set a field, or terminate the process on failure
 * @object: a JSON object
 * @name: the field's key
 * @value: the reference is stolen
 */
void report_set_field(json_t *object, const char *name, json_t *value);

/**
 * report_new_string() - create a JSON string from arbitrary bytes
 * @bytes: escaped by rg_buf_append_escaped() unless they are valid UTF-8
 *
 * Return: a new reference.
 */
json_t *report_new_string(struct rg_span bytes);

/**
 * report_new_base64() - create a JSON string with the base64 of some bytes
 * @bytes: the bytes
 *
 * Return: a new reference.
 */
json_t *report_new_base64(struct rg_span bytes);

/**
 * report_new_time() - create a JSON string with an RFC 3339 UTC time
 * @seconds: POSIX seconds
 *
 * Return: a new reference.
 */
json_t *report_new_time(uint64_t seconds);

/**
 * report_new_set() - create a set from the strings in an array
 * @array: any value, or NULL
 *
 * Return: a new object whose keys are those strings.
 */
json_t *report_new_set(const json_t *array);

/**
 * report_needs_no_escape() - test whether JSON represents a text verbatim
 * @text: the text
 *
 * Return: true if @text is printable ASCII with no quote or backslash.
 */
bool report_needs_no_escape(struct rg_span text);

/**
 * report_truncate_utf8() - shorten a text without splitting a character
 * @text: the text, which need not be valid UTF-8
 * @max: the maximum length in bytes
 *
 * Return: a prefix of @text.
 */
struct rg_span report_truncate_utf8(struct rg_span text, size_t max);

/**
 * report_grow_array() - make an array large enough for one more element
 * @array: NULL, or the result of the previous call
 * @count: the number of elements, which implies the capacity: the array is
 *   reallocated whenever @count is zero or a power of two
 * @size: of one element
 *
 * Return: the array, which may have moved. The caller frees it.
 */
void *report_grow_array(void *array, size_t count, size_t size);

#endif
