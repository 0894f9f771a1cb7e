// SPDX-License-Identifier: Apache-2.0
/* A PE section is within the file, and the Authenticode digest covers it. */
#include "lib/fs/file.h"

#include "tools/relgate-image/image.h"
#include "fuzz.h"

static void check_byte_is_hashed(struct rg_span image, size_t offset)
{
	rg_autofree uint8_t *changed =
		memcpy(rg_zalloc(image.len), image.data, image.len);
	uint8_t before[RG_DIGEST_SIZE], after[RG_DIGEST_SIZE];

	changed[offset] ^= 1;
	if (pe_compute_digest(image, before))
		rg_die("%s", rg_get_error());
	assert(pe_compute_digest(RG_SPAN(changed, image.len), after) ||
	       memcmp(before, after, sizeof(after)));
}

/* No volume in the command line is mounted over another. */
static void check_volumes(struct rg_span section)
{
	rg_autofree char *command_line = rg_span_dup(section);
	struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX];
	const int count = rg_layout_parse_volumes(command_line, volumes);

	for (int i = 1; i < count; i++)
		for (int j = 0; j < count; j++)
			assert(i == j || !rg_path_is_within(volumes[j].mount,
							    volumes[i].mount));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct rg_span image = RG_SPAN(data, size);
	uint8_t digest[RG_DIGEST_SIZE];
	struct rg_span section;
	uint64_t image_size;
	const int err = pe_compute_digest(image, digest);
	size_t start;

	assert(pe_get_image_size(image, &image_size) == err);
	if (pe_find_section(image, ".cmdline", &section) || !section.len)
		return 0;
	start = section.data - data;
	assert(start < size && section.len <= size - start);
	check_byte_is_hashed(image, start);
	check_byte_is_hashed(image, start + section.len - 1);
	check_volumes(section);
	return 0;
}
