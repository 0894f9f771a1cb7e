// SPDX-License-Identifier: Apache-2.0
/*
 * Parses PE32+ (UEFI) files, to find sections and compute Authenticode digests.
 */
#include <stdlib.h>
#include <string.h>

#include "image.h"

#define SECTIONS_MAX 96

/* Offset in the file. */
#define SIGNATURE_POINTER_OFFSET 0x3c
/* Offsets from the PE signature. */
#define SECTION_COUNT_OFFSET 6
#define OPTIONAL_SIZE_OFFSET 20
#define OPTIONAL_HEADER_OFFSET 24
#define IMAGE_SIZE_OFFSET (OPTIONAL_HEADER_OFFSET + 56)
#define HEADERS_SIZE_OFFSET (OPTIONAL_HEADER_OFFSET + 60)
#define CHECKSUM_OFFSET (OPTIONAL_HEADER_OFFSET + 64)
#define DIRECTORY_COUNT_OFFSET (OPTIONAL_HEADER_OFFSET + 108)
#define CERTIFICATES_OFFSET (OPTIONAL_HEADER_OFFSET + 144)
/* Offsets in a section header. */
#define VIRTUAL_SIZE_OFFSET 8
#define RAW_SIZE_OFFSET 16
#define RAW_POINTER_OFFSET 20

#define SIGNATURE 0x4550
#define PE32_PLUS 0x20b
#define NAME_SIZE 8
#define DIRECTORY_SIZE 8
#define CERTIFICATE_DIRECTORY 4
#define SECTION_HEADER_SIZE 40

struct section {
	char name[NAME_SIZE + 1];
	size_t virtual_size;
	struct rg_span raw;
};

struct pe {
	size_t signature_offset;
	size_t headers_size;
	struct section sections[SECTIONS_MAX]; /* sorted by file offset */
	size_t section_count;
};

/* Read a little-endian integer. Returns 0 if it extends past @image. */
static size_t read_field(struct rg_span image, size_t offset, size_t size)
{
	size_t value = 0;

	while (size && offset + size <= image.len)
		value = value << 8 | image.data[offset + --size];
	return value;
}

static int compare_section_offsets(const void *left, const void *right)
{
	const struct section *a = left, *b = right;

	return (a->raw.data > b->raw.data) - (a->raw.data < b->raw.data);
}

static int parse_headers(struct rg_span image, struct pe *pe)
{
	const size_t start = read_field(image, SIGNATURE_POINTER_OFFSET, 4);
	size_t header_offset =
		start + OPTIONAL_HEADER_OFFSET +
		read_field(image, start + OPTIONAL_SIZE_OFFSET, 2);

	*pe = (struct pe){
		.signature_offset = start,
		.headers_size =
			read_field(image, start + HEADERS_SIZE_OFFSET, 4),
		.section_count =
			read_field(image, start + SECTION_COUNT_OFFSET, 2),
	};
	if (read_field(image, start, 4) != SIGNATURE ||
	    read_field(image, start + OPTIONAL_HEADER_OFFSET, 2) != PE32_PLUS ||
	    read_field(image, start + DIRECTORY_COUNT_OFFSET, 4) <=
		    CERTIFICATE_DIRECTORY ||
	    header_offset < start + CERTIFICATES_OFFSET + DIRECTORY_SIZE ||
	    pe->section_count > SECTIONS_MAX || pe->headers_size > image.len ||
	    header_offset + pe->section_count * SECTION_HEADER_SIZE >
		    pe->headers_size)
		return rg_set_error(-ENOEXEC,
				    "the file is not a 64-bit UEFI program");

	for (size_t i = 0; i < pe->section_count;
	     i++, header_offset += SECTION_HEADER_SIZE) {
		const size_t offset = read_field(
			image, header_offset + RAW_POINTER_OFFSET, 4);
		const size_t size =
			read_field(image, header_offset + RAW_SIZE_OFFSET, 4);

		if (offset + size > image.len)
			return rg_set_error(
				-ENOEXEC,
				"PE section %zu ends at byte %zu, but the file has %zu bytes",
				i, offset + size, image.len);
		memcpy(pe->sections[i].name, image.data + header_offset,
		       NAME_SIZE);
		pe->sections[i].virtual_size = read_field(
			image, header_offset + VIRTUAL_SIZE_OFFSET, 4);
		pe->sections[i].raw = RG_SPAN(image.data + offset, size);
	}
	qsort(pe->sections, pe->section_count, sizeof(*pe->sections),
	      compare_section_offsets);
	return 0;
}

int pe_find_section(struct rg_span image, const char *name,
		    struct rg_span *bytes)
{
	struct pe pe;
	const int ret = parse_headers(image, &pe);

	for (size_t i = 0; !ret && i < pe.section_count; i++) {
		const struct section *section = &pe.sections[i];

		if (strcmp(section->name, name) ||
		    section->virtual_size > section->raw.len)
			continue;
		*bytes = RG_SPAN(section->raw.data, section->virtual_size);
		return 0;
	}
	return ret   ?:
		       rg_set_error(-ENOENT,
				    "the UEFI program has no %s section", name);
}

int pe_get_image_size(struct rg_span image, uint64_t *image_size)
{
	struct pe pe;
	const int ret = parse_headers(image, &pe);

	*image_size =
		read_field(image, pe.signature_offset + IMAGE_SIZE_OFFSET, 4);
	return ret;
}

static struct rg_span get_range(struct rg_span image, size_t start, size_t end)
{
	return RG_SPAN(image.data + start, end - start);
}

/*
 * Authenticode omits the checksum, the certificate table and its directory
 * entry.
 */
int pe_compute_digest(struct rg_span image, uint8_t digest[RG_DIGEST_SIZE])
{
	struct rg_span parts[SECTIONS_MAX + 4];
	size_t checksum_offset, directory_offset, certificates_size,
		hashed_size, count = 0;
	struct pe pe;
	const int ret = parse_headers(image, &pe);

	if (ret)
		return ret;
	checksum_offset = pe.signature_offset + CHECKSUM_OFFSET;
	directory_offset = pe.signature_offset + CERTIFICATES_OFFSET;
	certificates_size = read_field(image, directory_offset + 4, 4);
	parts[count++] = get_range(image, 0, checksum_offset);
	parts[count++] =
		get_range(image, checksum_offset + 4, directory_offset);
	parts[count++] = get_range(image, directory_offset + DIRECTORY_SIZE,
				   pe.headers_size);
	hashed_size = pe.headers_size;
	for (size_t i = 0; i < pe.section_count; i++) {
		parts[count++] = pe.sections[i].raw;
		hashed_size += pe.sections[i].raw.len;
	}
	if (hashed_size + certificates_size < image.len)
		parts[count++] = get_range(image, hashed_size,
					   image.len - certificates_size);
	rg_sha256_parts(digest, parts, count);
	return 0;
}
