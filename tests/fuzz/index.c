// SPDX-License-Identifier: Apache-2.0
/*
 * Fuzzes index lookups against a malicious log server. The input is a sequence
 * of files, each after a 16-bit length, which are served in order. A successful
 * lookup must return the requested entry.
 */
#include "lib/tlog/index.h"

#include "fuzz.h"

static struct rg_span files;

static int read_next_file(const struct rg_tiles *tiles, const char *path,
			  size_t max, struct rg_buf *out)
{
	struct rg_span file;

	if (!rg_tlog_entries_pop(&files, &file) || !file.len)
		return rg_set_error(-ENOENT, "%s does not exist", path);
	if (file.len > max)
		return rg_set_error(-EFBIG, "%s is too large", path);
	rg_buf_append(out, file);
	/* A full tile is larger than an input, so pad it with zeros. */
	if (max == RG_TILE_SIZE && !strstr(path, ".p/")) {
		memset(rg_buf_reserve(out, max - file.len), 0, max - file.len);
		out->len += max - file.len;
	}
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint8_t digest[RG_DIGEST_SIZE] = { 0x5d, 0x41 };
	rg_autobuf struct rg_buf note = { 0 }, entries = { 0 };
	rg_autoproof struct rg_proof proof = { 0 };
	rg_autotiles struct rg_tiles tiles;
	struct rg_checkpoint checkpoint;
	struct rg_tlog_entry entry;
	bool has_events;

	files = RG_SPAN(data, size);
	rg_tiles_init_reader(&tiles, "log", read_next_file);
	if (rg_tiles_read_checkpoint(&tiles, &note, &checkpoint) ||
	    rg_index_find(&tiles, RG_TLOG_ENTRY_SOFTWARE, digest, &proof))
		return 0;
	if (rg_tlog_entry_decode_unchecked(&entry, rg_buf_to_span(&proof.extra),
					   &has_events))
		rg_die("%s", rg_get_error());
	assert(proof.index < checkpoint.revision.size);
	assert(entry.kind == RG_TLOG_ENTRY_SOFTWARE &&
	       !memcmp(entry.digest, digest, sizeof(digest)));

	/* If the proof and the edge verify, the entry tile has that entry. */
	if (!rg_tiles_prove(&tiles, &checkpoint, &proof) &&
	    !rg_tiles_check_edge(&tiles, &checkpoint.revision) &&
	    !rg_tiles_read_entries(&tiles, proof.index / RG_TILE_WIDTH,
				   &entries))
		assert(memmem(entries.data, entries.len, proof.extra.data,
			      proof.extra.len));
	return 0;
}
