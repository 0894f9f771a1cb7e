/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Data volumes: the only volumes that a published disk may lack. A node's init
 * enforces these checks; relgate-image runs the same ones to predict its
 * verdict.
 */
#ifndef RELGATE_VOLUME_H
#define RELGATE_VOLUME_H

#include "lib/base/base.h"

/* Limits for one volume, which bound the time and memory that a boot takes. */
#define RG_DATA_NODES_MAX 4096
#define RG_DATA_PARSED_BYTES_MAX ((size_t)256 << 20)

struct rg_data_checker {
	const char *mount;
	/* Bytes of JSON, PEM and headers so far. Tensors are not read. */
	size_t parsed_bytes;
	unsigned int embedding_depth; /* of JSON within strings */
};

/* Access to a volume's regular files, by their paths from its root. */
struct rg_data_reader {
	int (*map_file)(void *user_data, const char *path,
			struct rg_span *content);
	void (*unmap_file)(struct rg_span *content);
	void *user_data;
};

/**
 * rg_data_check_mount() - Check that a data volume may be mounted at a path.
 * @mount: An absolute, normalised path.
 *
 * Return: 0, or -EACCES for a directory that programs search by default.
 */
int rg_data_check_mount(const char *mount);

/**
 * rg_data_check_file() - Check that a file is data, by its name and its
 *   content.
 * @checker: The state for the file's volume.
 * @name: The last component of the file's path.
 * @content: The whole file.
 *
 * Return: 0; -EACCES for code or a disallowed format; -EBADMSG if the content
 * is not of the format that @name implies; -E2BIG if a limit is exceeded.
 */
int rg_data_check_file(struct rg_data_checker *checker, const char *name,
		       struct rg_span content);

/**
 * rg_data_check_volume() - Check that a volume holds nothing but data.
 * @mount: Where the volume is mounted.
 * @image: Its squashfs.
 * @reader: Supplies the content of each file in @image.
 *
 * Return: 0, or an error of rg_data_check_mount(), rg_squashfs_open(), @reader
 * or rg_data_check_file(). The message names the file.
 */
int rg_data_check_volume(const char *mount, struct rg_span image,
			 const struct rg_data_reader *reader);

#endif
