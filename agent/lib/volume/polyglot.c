// SPDX-License-Identifier: Apache-2.0
/*
 * Finds files that are valid in a second format. A model's index or
 * configuration can direct torch.load() to any file, and it accepts pickle, ZIP
 * and tar.
 */
#include <ctype.h>
#include <limits.h>

#include "private.h"

#define ZIP_END_RECORD_SIZE 22
#define ZIP_COMMENT_MAX 65535
#define ZIP_DIRECTORY_SIZE_OFFSET 12
#define ZIP_DIRECTORY_START_OFFSET 16
#define ZIP64_LOCATOR_SIZE 20
#define ZIP_SIGNATURE_SIZE 4

#define TAR_BLOCK_SIZE 512
#define TAR_CHECKSUM_OFFSET 148
#define TAR_CHECKSUM_SIZE 8

#define PICKLE_OPCODES_MAX 4096
#define PICKLE_STACK_GLOBAL 0x93
#define PICKLE_FRAME 0x95
#define PICKLE_FRAME_LENGTH_SIZE 8

/*
 * From Python's pickletools, up to protocol 5, by the form of their argument.
 */
static const struct {
	const char *opcodes;
	uint8_t argument_size;
	bool is_length; /* the argument counts further bytes */
} pickle_opcodes[] = {
	/* STOP is here since torch.load() reads several pickles in sequence. */
	{ "(.012NQRabd}el]ost)u\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x94\x97\x98",
	  0, false },
	{ "Khq\x80\x82", 1, false },
	{ "M\x83", 2, false },
	{ "Jjr\x84", 4, false },
	{ "G", 8, false },
	{ "CU\x8a\x8c", 1, true },
	{ "BTX\x8b", 4, true },
	{ "\x8d\x8e\x96", 8, true },
};

static bool has_signature(struct rg_span content, uint64_t offset,
			  const char *signature)
{
	return offset < content.len &&
	       content.len - offset >= ZIP_SIGNATURE_SIZE &&
	       !memcmp(content.data + offset, signature, ZIP_SIGNATURE_SIZE);
}

/* Readers search backwards for the end record, which locates the directory. */
static bool is_zip(struct rg_span content)
{
	const size_t window =
		MIN(content.len, ZIP_END_RECORD_SIZE + ZIP_COMMENT_MAX + 1);

	for (size_t offset = content.len - window;
	     offset + ZIP_END_RECORD_SIZE <= content.len; offset++) {
		const uint8_t *record = content.data + offset;

		if (*record != 'P' || !has_signature(content, offset, "PK\5\6"))
			continue;
		if (has_signature(
			    content,
			    offset - data_load_le(
					     record + ZIP_DIRECTORY_SIZE_OFFSET,
					     4),
			    "PK\1\2") ||
		    has_signature(
			    content,
			    data_load_le(record + ZIP_DIRECTORY_START_OFFSET,
					 4),
			    "PK\1\2") ||
		    has_signature(content, offset - ZIP64_LOCATOR_SIZE,
				  "PK\6\7"))
			return true;
	}
	return false;
}

/*
 * Python's tarfile needs no magic number, only a checksum in either signedness.
 */
static bool is_tar(struct rg_span content)
{
	const uint8_t *field = content.data + TAR_CHECKSUM_OFFSET;
	long unsigned_sum = 0, signed_sum = 0, checksum = 0;

	for (size_t i = 0; i < TAR_BLOCK_SIZE; i++) {
		/* The checksum field itself is summed as spaces. */
		const uint8_t byte = i - TAR_CHECKSUM_OFFSET <
						     TAR_CHECKSUM_SIZE ?
					     ' ' :
					     content.data[i];

		unsigned_sum += byte;
		signed_sum += (int8_t)byte;
	}
	if (*field == 0x80 || *field == 0xff) {
		/* Base 256. Any sum fits in the last four bytes. */
		for (size_t i = TAR_CHECKSUM_SIZE - 4; i < TAR_CHECKSUM_SIZE;
		     i++)
			checksum = checksum << 8 | field[i];
		checksum = (int32_t)checksum;
	} else {
		/* int() also takes spaces, a sign, "0o" and underscores. */
		for (size_t i = 0; i < TAR_CHECKSUM_SIZE && field[i]; i++)
			if (field[i] >= '0' && field[i] <= '7')
				checksum = checksum * 8 + field[i] - '0';
	}
	return checksum == unsigned_sum || labs(checksum) == labs(signed_sum);
}

/* Whether a line can be the argument of @opcode, going by its first byte. */
static bool may_start_line_argument(uint8_t opcode, uint8_t first_byte)
{
	if (opcode == 'V' || opcode == 'P')
		return true;
	if (opcode == 'S')
		return first_byte == '\'' || first_byte == '"';
	/* The C unpickler's strtol() reads an INT that starts with NUL as 0. */
	if (opcode == 'I' && !first_byte)
		return true;
	/* Numbers, including "inf" and "nan". */
	return opcode && strchr("FILgp", opcode) && first_byte &&
	       (isspace(first_byte) || strchr("+-.0123456789iInN", first_byte));
}

/*
 * GLOBAL and INST read a module's name up to a newline, but the lookup of a
 * frozen module stops at a NUL. A module is named as its file is, not as an
 * identifier.
 */
static bool is_module_line(struct rg_span rest)
{
	for (size_t i = 0; i < MIN(rest.len, NAME_MAX); i++) {
		const uint8_t byte = rest.data[i];

		if (byte == '\n' || !byte)
			return i > 0;
		/* A quote ends a string of the JSON header. */
		if (byte < ' ' || byte == '"')
			return false;
	}
	return false;
}

/*
 * Whether @opcode, the one at @opcode_index, can lead to the import of a
 * callable.
 */
static bool may_import(uint8_t opcode, size_t opcode_index, struct rg_span rest)
{
	switch (opcode) {
	case 'c':
	case 'i':
		return is_module_line(rest);
	case PICKLE_STACK_GLOBAL:
		/* Earlier opcodes must push its two operands. */
		return opcode_index >= 2;
	case PICKLE_FRAME:
		/* Unpicklers differ on where to resume after a frame's end. */
		return rest.len >= PICKLE_FRAME_LENGTH_SIZE &&
		       data_load_le(rest.data, PICKLE_FRAME_LENGTH_SIZE) <=
			       rest.len - PICKLE_FRAME_LENGTH_SIZE;
	default:
		return false;
	}
}

/*
 * Sets @size to that of the argument that starts @rest, or to SIZE_MAX if
 * invalid.
 */
static int get_argument_size(struct rg_data_checker *checker, uint8_t opcode,
			     struct rg_span rest, size_t *size)
{
	const size_t budget = RG_DATA_PARSED_BYTES_MAX - checker->parsed_bytes;
	const uint8_t *newline;

	*size = SIZE_MAX;
	/* The pure-Python unpickler continues to read in a truncated frame. */
	if (opcode == PICKLE_FRAME && rest.len >= PICKLE_FRAME_LENGTH_SIZE)
		*size = PICKLE_FRAME_LENGTH_SIZE;
	for (size_t i = 0; opcode && i < ARRAY_SIZE(pickle_opcodes); i++) {
		const size_t fixed_size = pickle_opcodes[i].argument_size;
		uint64_t len = 0;

		if (!strchr(pickle_opcodes[i].opcodes, opcode) ||
		    fixed_size > rest.len)
			continue;
		if (pickle_opcodes[i].is_length)
			len = data_load_le(rest.data, fixed_size);
		if (len <= rest.len - fixed_size)
			*size = fixed_size + len;
		return 0;
	}
	if (!rest.len || !may_start_line_argument(opcode, rest.data[0]))
		return 0;
	newline = memchr(rest.data, '\n', MIN(rest.len, budget));
	if (newline)
		*size = newline - rest.data + 1;
	return rg_data_charge_bytes(checker, MIN(*size, rest.len));
}

/* Follows the opcodes until one is invalid, or imports a callable. */
static int check_pickle(struct rg_data_checker *checker, struct rg_span rest)
{
	for (size_t opcode_count = 0; rest.len; opcode_count++) {
		const uint8_t opcode = rest.data[0];
		size_t size;
		int ret;

		rest = RG_SPAN(rest.data + 1, rest.len - 1);
		if (opcode_count == PICKLE_OPCODES_MAX ||
		    may_import(opcode, opcode_count, rest))
			return rg_set_error(
				-EACCES,
				"the file can also be loaded as a pickle; write it again with different metadata");
		/* No unpickler accepts a persistent ID as its first opcode. */
		if (opcode == 'P' && !opcode_count)
			return 0;
		ret = get_argument_size(checker, opcode, rest, &size);
		if (ret || size == SIZE_MAX)
			return ret;
		rest = RG_SPAN(rest.data + size, rest.len - size);
	}
	return 0;
}

int rg_data_check_polyglot(struct rg_data_checker *checker,
			   struct rg_span content)
{
	if (is_zip(content))
		return rg_set_error(
			-EACCES,
			"the file can also be opened as a ZIP archive; remove the archive from it");
	if (content.len >= TAR_BLOCK_SIZE && is_tar(content))
		return rg_set_error(
			-EACCES,
			"the file can also be opened as a tar archive; write it again with different metadata");
	return check_pickle(checker, content);
}
