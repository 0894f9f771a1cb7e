/* SPDX-License-Identifier: Apache-2.0 */
/* The checks that init makes on a volume that is marked as data. */
#ifndef INIT_DATA_H
#define INIT_DATA_H

#include "lib/node/layout.h"

/**
 * data_check_mount_point() - check that a volume would hide no published file
 * @volume: the volume, not yet mounted
 * @directory: its mount point
 *
 * Return: 0, -ENOTEMPTY, or the negative errno of opendir().
 */
int data_check_mount_point(const struct rg_volume *volume,
			   const char *directory);

/**
 * data_check_files() - check that a mounted volume contains only data
 * @volume: the volume
 * @device: its dm-verity device, so later reads return the bytes checked here
 * @directory: its mount point
 *
 * Return: 0, -EIO if a block fails dm-verity, or the negative errno of mapping
 * @device or of rg_data_check_volume().
 */
int data_check_files(const struct rg_volume *volume, const char *device,
		     const char *directory);

#endif
