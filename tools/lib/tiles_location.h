/* SPDX-License-Identifier: Apache-2.0 */
/* Reads a log from a directory or a URL. */
#ifndef RELGATE_TOOLS_TILES_LOCATION_H
#define RELGATE_TOOLS_TILES_LOCATION_H

#include "lib/tlog/tiles.h"

/**
 * rg_tiles_init() - initialize an empty cache that reads a directory or a URL
 * @tiles: the object to initialize, for rg_tiles_free()
 * @location: borrowed; a URL if it contains "://"
 */
void rg_tiles_init(struct rg_tiles *tiles, const char *location);

#endif
