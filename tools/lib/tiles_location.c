// SPDX-License-Identifier: Apache-2.0
/*
 * Reads a log from a directory or a URL. Separate from lib/tlog, so that the
 * agent does not link libcurl.
 */
#include <string.h>

#include "lib/fs/file.h"

#include "fetch.h"
#include "tiles_location.h"

static int read_log_file(const struct rg_tiles *tiles, const char *path,
			 size_t max, struct rg_buf *out)
{
	rg_autofree char *full_path = rg_url_join(tiles->location, path);
	struct rg_fetch_options options = { 0 };

	if (!strstr(tiles->location, "://"))
		return rg_file_read(full_path, max, out);
	if (tiles->fetch_options)
		options = *tiles->fetch_options;
	options.max = max;
	options.timeout_ms = RG_TILE_TIMEOUT_MS;
	return rg_fetch_get(full_path, &options, out);
}

void rg_tiles_init(struct rg_tiles *tiles, const char *location)
{
	rg_tiles_init_reader(tiles, location, read_log_file);
}
