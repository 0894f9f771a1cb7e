// SPDX-License-Identifier: Apache-2.0
/*
 * Checks that a safetensors header is well formed and accounts for every byte.
 */
#include <inttypes.h>

#include "lib/base/text.h"

#include "private.h"

#define LENGTH_FIELD_SIZE 8
/* The reference implementation's limit. */
#define HEADER_SIZE_MAX 100000000

enum field {
	FIELD_DTYPE,
	FIELD_SHAPE,
	FIELD_OFFSETS,
	FIELD_COUNT
};

static const char *const field_names[FIELD_COUNT] = { "dtype", "shape",
						      "data_offsets" };

static const struct {
	const char *name;
	uint8_t bit_count;
} element_types[] = {
	{ "BOOL", 8 },	      { "F4", 4 },	    { "F6_E2M3", 6 },
	{ "F6_E3M2", 6 },     { "U8", 8 },	    { "I8", 8 },
	{ "F8_E5M2", 8 },     { "F8_E4M3", 8 },	    { "F8_E8M0", 8 },
	{ "F8_E4M3FNUZ", 8 }, { "F8_E5M2FNUZ", 8 }, { "I16", 16 },
	{ "U16", 16 },	      { "F16", 16 },	    { "BF16", 16 },
	{ "I32", 32 },	      { "U32", 32 },	    { "F32", 32 },
	{ "C64", 64 },	      { "F64", 64 },	    { "I64", 64 },
	{ "U64", 64 },
};

struct byte_range {
	uint64_t start, end;
};

struct tensor {
	unsigned int seen_fields; /* a bit for each enum field */
	enum field field;
	uint64_t bit_count; /* product of the shape and the element size */
	uint64_t offsets[2];
	size_t offset_count;
};

struct header {
	struct rg_data_checker *checker;
	bool in_metadata;
	struct tensor tensor;
	struct byte_range *ranges;
	size_t tensor_count, capacity;
};

static int set_tensor_error(const struct header *header, const char *reason)
{
	return rg_set_error(-EBADMSG,
			    "invalid safetensors header: tensor %zu %s",
			    header->tensor_count, reason);
}

static int multiply_size(struct header *header, uint64_t factor)
{
	uint64_t *bit_count = &header->tensor.bit_count;

	if (__builtin_mul_overflow(*bit_count, factor, bit_count))
		return set_tensor_error(header,
					"has a size that overflows 64 bits");
	return 0;
}

static int parse_dtype(struct header *header, struct rg_span name)
{
	for (size_t i = 0; i < ARRAY_SIZE(element_types); i++)
		if (rg_span_equal_str(name, element_types[i].name))
			return multiply_size(header,
					     element_types[i].bit_count);
	return rg_set_error(
		-EBADMSG, "invalid safetensors header: unknown dtype \"%.*s\"",
		DATA_NAME_ARG(name));
}

static int parse_field(struct header *header, const struct rg_json_value *value)
{
	struct tensor *tensor = &header->tensor;
	enum field field = FIELD_DTYPE;

	while (field < FIELD_COUNT &&
	       !rg_span_equal_str(value->key, field_names[field]))
		field++;
	if (field == FIELD_COUNT || tensor->seen_fields & 1U << field ||
	    value->type !=
		    (field == FIELD_DTYPE ? RG_JSON_STRING : RG_JSON_ARRAY))
		return set_tensor_error(
			header, "has an unknown, repeated or mistyped field");
	tensor->seen_fields |= 1U << field;
	tensor->field = field;
	return field == FIELD_DTYPE ? parse_dtype(header, value->text) : 0;
}

static int parse_element(struct header *header,
			 const struct rg_json_value *value)
{
	struct tensor *tensor = &header->tensor;
	uint64_t number;

	if (value->type != RG_JSON_NUMBER ||
	    rg_parse_uint(value->text, INT64_MAX, &number))
		return set_tensor_error(
			header,
			"has a dimension or offset that is not an unsigned integer");
	if (tensor->field == FIELD_SHAPE)
		return multiply_size(header, number);
	if (tensor->offset_count == ARRAY_SIZE(tensor->offsets))
		return set_tensor_error(header, "has over two data_offsets");
	tensor->offsets[tensor->offset_count++] = number;
	return 0;
}

static int finish_tensor(struct header *header)
{
	const struct tensor *tensor = &header->tensor;
	const struct byte_range range = { tensor->offsets[0],
					  tensor->offsets[1] };

	if (tensor->seen_fields != (1U << FIELD_COUNT) - 1 ||
	    tensor->offset_count != ARRAY_SIZE(tensor->offsets))
		return set_tensor_error(header,
					"lacks dtype, shape or data_offsets");
	if (range.end < range.start || tensor->bit_count % 8 ||
	    range.end - range.start != tensor->bit_count / 8)
		return set_tensor_error(
			header,
			"has data_offsets that do not match its dtype and shape");
	if (header->tensor_count == header->capacity) {
		header->capacity = 2 * header->capacity + 1;
		header->ranges = rg_realloc_array(
			header->ranges, header->capacity, sizeof(range));
	}
	header->ranges[header->tensor_count++] = range;
	return 0;
}

static int start_entry(struct header *header, const struct rg_json_value *value)
{
	header->in_metadata = rg_span_equal_str(value->key, "__metadata__");
	header->tensor = (struct tensor){ .bit_count = 1 };
	if (value->type == RG_JSON_OBJECT ||
	    (header->in_metadata && value->type == RG_JSON_NULL))
		return 0;
	return set_tensor_error(header, "is not an object");
}

/*
 * Depth 1 is a tensor or "__metadata__", depth 2 one of its fields, and depth 3
 * an element of "shape" or "data_offsets".
 */
static int visit_value(void *user_data, const struct rg_json_value *value)
{
	struct header *header = user_data;

	if (value->type == RG_JSON_END)
		return value->depth == 1 && !header->in_metadata ?
			       finish_tensor(header) :
			       0;
	if (value->depth <= 1)
		return value->depth ? start_entry(header, value) : 0;
	if (!header->in_metadata)
		return value->depth == 2 ? parse_field(header, value) :
					   parse_element(header, value);
	if (value->type != RG_JSON_STRING)
		return rg_set_error(
			-EBADMSG,
			"invalid safetensors header: the metadata value of \"%.*s\" is not a string",
			DATA_NAME_ARG(value->key));
	return rg_data_check_json_value(header->checker, value);
}

static int compare_ranges(const void *left_range, const void *right_range)
{
	const struct byte_range *left = left_range, *right = right_range;

	if (left->start != right->start)
		return left->start < right->start ? -1 : 1;
	return (left->end > right->end) - (left->end < right->end);
}

/* The tensors must cover the @data_size bytes with no gap or overlap. */
static int check_coverage(struct header *header, uint64_t data_size)
{
	uint64_t end = 0;

	if (header->tensor_count)
		qsort(header->ranges, header->tensor_count,
		      sizeof(*header->ranges), compare_ranges);
	for (size_t i = 0; i < header->tensor_count; i++) {
		if (header->ranges[i].start != end)
			return rg_set_error(
				-EBADMSG,
				"invalid safetensors file: a gap or overlap at data offset %" PRIu64,
				end);
		end = header->ranges[i].end;
	}
	if (end != data_size)
		return rg_set_error(
			-EBADMSG,
			"invalid safetensors file: the tensors take %" PRIu64
			" bytes, but %" PRIu64 " follow the header",
			end, data_size);
	return 0;
}

int rg_data_check_safetensors(struct rg_data_checker *checker,
			      struct rg_span content)
{
	struct header header = { .checker = checker };
	uint64_t header_size;
	int ret;

	if (content.len <= LENGTH_FIELD_SIZE ||
	    content.data[LENGTH_FIELD_SIZE] != '{')
		return rg_set_error(
			-EBADMSG,
			"invalid safetensors file: no JSON header at byte %d",
			LENGTH_FIELD_SIZE);
	header_size = data_load_le(content.data, LENGTH_FIELD_SIZE);
	if (header_size > MIN(content.len - LENGTH_FIELD_SIZE, HEADER_SIZE_MAX))
		return rg_set_error(
			-EBADMSG,
			"invalid safetensors file: a header of %" PRIu64
			" bytes exceeds the file, or the limit of %d",
			header_size, HEADER_SIZE_MAX);
	ret = rg_data_charge_bytes(checker, header_size);
	ret = ret   ?:
		      rg_json_scan(RG_SPAN(content.data + LENGTH_FIELD_SIZE,
					   header_size),
				   visit_value, &header);
	ret = ret   ?:
		      check_coverage(&header, content.len - LENGTH_FIELD_SIZE -
						      header_size);
	free(header.ranges);
	return ret;
}
