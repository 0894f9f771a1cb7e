// SPDX-License-Identifier: Apache-2.0
/*
 * Builds and verifies a volume's dm-verity hash tree, in the layout of the
 * kernel's admin guide. Each level holds the digests of the blocks of the level
 * below it, and the top level is stored first.
 */
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/cli/progress.h"

#include "image.h"

#define VERITY_BLOCK_SIZE ((size_t)RG_LAYOUT_BLOCK_SIZE)
#define DIGESTS_PER_BLOCK (VERITY_BLOCK_SIZE / RG_DIGEST_SIZE)

struct hash_pass {
	struct rg_span partition;
	int fd; /* the partition's, to write the tree; -1 to compare it */
	struct rg_progress progress;
};

/* Returns @block_count plus the number of hash blocks above those blocks. */
static uint64_t count_total_blocks(uint64_t block_count)
{
	return block_count > 1 ?
		       block_count + count_total_blocks(howmany(
					     block_count, DIGESTS_PER_BLOCK)) :
		       block_count;
}

/*
 * Write or verify @hash_block: the digests of @count blocks from @source_block.
 */
static int hash_group(struct hash_pass *pass, uint64_t source_block,
		      size_t count, uint64_t hash_block)
{
	const uint8_t *data = pass->partition.data;
	uint8_t digests[VERITY_BLOCK_SIZE] = { 0 };

	for (size_t i = 0; i < count; i++)
		rg_sha256(digests + i * RG_DIGEST_SIZE,
			  RG_SPAN(data + (source_block + i) * VERITY_BLOCK_SIZE,
				  VERITY_BLOCK_SIZE));
	rg_progress_add(&pass->progress, count * VERITY_BLOCK_SIZE);
	if (pass->fd < 0)
		return memcmp(digests, data + hash_block * VERITY_BLOCK_SIZE,
			      VERITY_BLOCK_SIZE) ?
			       -EACCES :
			       0;
	if (pwrite(pass->fd, digests, VERITY_BLOCK_SIZE,
		   (off_t)(hash_block * VERITY_BLOCK_SIZE)) !=
	    VERITY_BLOCK_SIZE)
		return scratch_set_write_error();
	return 0;
}

/*
 * Writes or verifies each level, from the bottom, and sets @hash to the root
 * hash in hex. A level is read through the mapping, which shows the blocks that
 * pwrite() has just written.
 */
static int hash_levels(struct hash_pass *pass, const struct rg_volume *volume,
		       char hash[sizeof(volume->hash)])
{
	uint64_t source_block = 0, count = volume->blocks,
		 hash_block = count_total_blocks(count);
	uint8_t root[RG_DIGEST_SIZE];
	int ret = 0;

	pass->progress = rg_progress_start(
		(hash_block - 1) * VERITY_BLOCK_SIZE, "%s %s",
		pass->fd < 0 ? "Checking" : "Hashing", volume->mount);
	for (; !ret && count > 1; count = howmany(count, DIGESTS_PER_BLOCK),
				  source_block = hash_block) {
		hash_block -= howmany(count, DIGESTS_PER_BLOCK);
		for (uint64_t i = 0; !ret && i < count; i += DIGESTS_PER_BLOCK)
			ret = hash_group(pass, source_block + i,
					 MIN(count - i, DIGESTS_PER_BLOCK),
					 hash_block + i / DIGESTS_PER_BLOCK);
	}
	rg_progress_end(&pass->progress);
	rg_sha256(root, RG_SPAN(pass->partition.data +
					source_block * VERITY_BLOCK_SIZE,
				VERITY_BLOCK_SIZE));
	rg_format_hex(hash, RG_SPAN_OF(root));
	return ret;
}

int verity_append(const struct scratch *image, struct rg_volume *volume)
{
	automap struct rg_span bytes = { 0 };
	int ret;

	volume->blocks = scratch_get_size(image) / VERITY_BLOCK_SIZE;
	ret = scratch_reserve(image,
			      (off_t)(count_total_blocks(volume->blocks) *
				      VERITY_BLOCK_SIZE));
	ret = ret ?: extent_map(scratch_get_extent(image), &bytes);
	if (ret)
		return ret;
	return hash_levels(&(struct hash_pass){ bytes, .fd = image->fd },
			   volume, volume->hash);
}

int verity_check(struct rg_span partition, const struct rg_volume *volume)
{
	char hash[sizeof(volume->hash)];

	if (!volume->blocks ||
	    count_total_blocks(volume->blocks) >
		    partition.len / VERITY_BLOCK_SIZE ||
	    hash_levels(&(struct hash_pass){ partition, .fd = -1 }, volume,
			hash) ||
	    strcmp(hash, volume->hash))
		return rg_set_error(-EACCES,
				    "the volume %s does not match its hash",
				    volume->mount);
	return 0;
}
