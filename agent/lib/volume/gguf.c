// SPDX-License-Identifier: Apache-2.0
/* Checks that a GGUF header is well formed and accounts for every byte. */
#include <inttypes.h>

#include "private.h"

#define MAGIC "GGUF"
#define DEFAULT_ALIGNMENT 32
#define ALIGNMENT_MAX 65536
#define DIMENSIONS_MAX 4

enum value_type {
	TYPE_UINT32 = 4,
	TYPE_STRING = 8,
	TYPE_ARRAY = 9
};

/* By value type; 0 for strings and arrays. */
static const uint8_t value_sizes[] = { 1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8 };

/* By ggml_type. The gaps are types that ggml has removed, or never stores. */
static const struct block_layout {
	uint16_t element_count, byte_count;
} block_layouts[] = {
	[0] = { 1, 4 },	     [1] = { 1, 2 },	  [2] = { 32, 18 },
	[3] = { 32, 20 },    [6] = { 32, 22 },	  [7] = { 32, 24 },
	[8] = { 32, 34 },    [10] = { 256, 84 },  [11] = { 256, 110 },
	[12] = { 256, 144 }, [13] = { 256, 176 }, [14] = { 256, 210 },
	[15] = { 256, 292 }, [16] = { 256, 66 },  [17] = { 256, 74 },
	[18] = { 256, 98 },  [19] = { 256, 50 },  [20] = { 32, 18 },
	[21] = { 256, 110 }, [22] = { 256, 82 },  [23] = { 256, 136 },
	[24] = { 1, 1 },     [25] = { 1, 2 },	  [26] = { 1, 4 },
	[27] = { 1, 8 },     [28] = { 1, 8 },	  [29] = { 256, 56 },
	[30] = { 1, 2 },     [34] = { 256, 54 },  [35] = { 256, 66 },
	[39] = { 32, 17 },   [40] = { 64, 36 },	  [41] = { 128, 18 },
};

struct parser {
	struct rg_data_checker *checker;
	struct rg_span content;
	size_t offset;
	uint64_t alignment;
	uint64_t data_size; /* up to the end of the last tensor */
};

static int set_field_error(const struct parser *parser, const char *field,
			   uint64_t value)
{
	return rg_set_error(-EBADMSG,
			    "invalid GGUF header: unsupported %s %" PRIu64
			    " before byte %zu",
			    field, value, parser->offset);
}

static int read_bytes(struct parser *parser, uint64_t len,
		      struct rg_span *bytes)
{
	if (len > parser->content.len - parser->offset)
		return rg_set_error(-EBADMSG,
				    "invalid GGUF header: %" PRIu64
				    " bytes at byte %zu exceed the file",
				    len, parser->offset);
	*bytes = RG_SPAN(parser->content.data + parser->offset, len);
	parser->offset += len;
	return rg_data_charge_bytes(parser->checker, len);
}

static int read_integer(struct parser *parser, size_t byte_count,
			uint64_t *value)
{
	struct rg_span bytes = { 0 };
	const int ret = read_bytes(parser, byte_count, &bytes);

	*value = data_load_le(bytes.data, bytes.len);
	return ret;
}

static int read_string(struct parser *parser, struct rg_span *text)
{
	uint64_t len;

	return read_integer(parser, sizeof(uint64_t), &len) ?:
		       read_bytes(parser, len, text);
}

/* As in llama.cpp, an array cannot hold arrays. */
static int check_values(struct parser *parser, uint64_t type, uint64_t count)
{
	struct rg_span bytes = { 0 };
	int ret = 0;

	if (type >= ARRAY_SIZE(value_sizes) || type == TYPE_ARRAY)
		return set_field_error(parser, "value type", type);
	if (count > parser->content.len)
		return set_field_error(parser, "array length", count);
	if (type != TYPE_STRING)
		return read_bytes(parser, count * value_sizes[type], &bytes);
	for (uint64_t i = 0; !ret && i < count; i++)
		ret = read_string(parser, &bytes) ?:
			      rg_data_check_string(parser->checker, bytes);
	return ret;
}

static int read_alignment(struct parser *parser, uint64_t type)
{
	uint64_t alignment;
	int ret;

	if (type != TYPE_UINT32)
		return set_field_error(parser, "general.alignment type", type);
	ret = read_integer(parser, sizeof(uint32_t), &alignment);
	if (ret)
		return ret;
	if (!alignment || !powerof2(alignment) || alignment > ALIGNMENT_MAX)
		return set_field_error(parser, "general.alignment", alignment);
	parser->alignment = alignment;
	return 0;
}

static int check_metadata_entry(struct parser *parser)
{
	struct rg_span key = { 0 };
	uint64_t type = 0, count = 1;
	int ret = read_string(parser, &key);

	ret = ret ?: rg_data_check_key(key);
	ret = ret ?: read_integer(parser, sizeof(uint32_t), &type);
	if (ret)
		return ret;
	if (rg_span_equal_str(key, "general.alignment"))
		return read_alignment(parser, type);
	if (type == TYPE_ARRAY)
		ret = read_integer(parser, sizeof(uint32_t), &type) ?:
			      read_integer(parser, sizeof(uint64_t), &count);
	return ret ?: check_values(parser, type, count);
}

static int read_element_count(struct parser *parser, uint64_t *element_count)
{
	uint64_t dimension_count, dimension;
	int ret = read_integer(parser, sizeof(uint32_t), &dimension_count);

	if (!ret && dimension_count > DIMENSIONS_MAX)
		return set_field_error(parser, "dimension count",
				       dimension_count);
	*element_count = 1;
	for (uint64_t i = 0; !ret && i < dimension_count; i++) {
		ret = read_integer(parser, sizeof(uint64_t), &dimension);
		if (!ret && __builtin_mul_overflow(*element_count, dimension,
						   element_count))
			return set_field_error(parser, "dimension", dimension);
	}
	return ret;
}

/* As llama.cpp requires, each tensor directly follows the previous one. */
static int check_tensor(struct parser *parser)
{
	uint64_t element_count = 0, type = 0, offset = 0, block_count;
	struct block_layout layout;
	struct rg_span name;
	int ret = read_string(parser, &name);

	ret = ret ?: read_element_count(parser, &element_count);
	ret = ret ?: read_integer(parser, sizeof(uint32_t), &type);
	ret = ret ?: read_integer(parser, sizeof(uint64_t), &offset);
	if (ret)
		return ret;
	if (type >= ARRAY_SIZE(block_layouts) ||
	    !block_layouts[type].element_count)
		return set_field_error(parser, "tensor type", type);
	layout = block_layouts[type];
	block_count = element_count / layout.element_count;
	if (element_count % layout.element_count ||
	    block_count > parser->content.len / layout.byte_count)
		return set_field_error(parser, "element count", element_count);
	if (offset != roundup(parser->data_size, parser->alignment) ||
	    offset > parser->content.len)
		return set_field_error(parser, "tensor offset", offset);
	parser->data_size = offset + block_count * layout.byte_count;
	return 0;
}

/* Writers differ in whether they pad the end. */
static int check_file_size(const struct parser *parser)
{
	const uint64_t end =
		parser->data_size ? roundup(parser->offset, parser->alignment) +
					    parser->data_size :
				    parser->offset;

	if (parser->content.len < end ||
	    parser->content.len > roundup(end, parser->alignment))
		return rg_set_error(
			-EBADMSG,
			"invalid GGUF file: the header and tensors take %" PRIu64
			" bytes, but the file has %zu",
			end, parser->content.len);
	return 0;
}

int rg_data_check_gguf(struct rg_data_checker *checker, struct rg_span content)
{
	struct parser parser = { .checker = checker,
				 .content = content,
				 .offset = strlen(MAGIC),
				 .alignment = DEFAULT_ALIGNMENT };
	uint64_t version, tensor_count = 0, entry_count = 0;
	int ret;

	if (content.len < strlen(MAGIC) ||
	    memcmp(content.data, MAGIC, strlen(MAGIC)))
		return rg_set_error(
			-EBADMSG,
			"invalid GGUF file: the magic number is missing");
	ret = read_integer(&parser, sizeof(uint32_t), &version);
	if (!ret && version != 2 && version != 3)
		return set_field_error(&parser, "version", version);
	ret = ret ?: read_integer(&parser, sizeof(uint64_t), &tensor_count);
	ret = ret ?: read_integer(&parser, sizeof(uint64_t), &entry_count);
	for (uint64_t i = 0; !ret && i < entry_count; i++)
		ret = check_metadata_entry(&parser);
	for (uint64_t i = 0; !ret && i < tensor_count; i++)
		ret = check_tensor(&parser);
	return ret ?: check_file_size(&parser);
}
