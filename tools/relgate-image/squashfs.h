/* SPDX-License-Identifier: Apache-2.0 */
/* Writes and hashes a volume's squashfs file system, with libsquashfs. */
#ifndef IMAGE_SQUASHFS_H
#define IMAGE_SQUASHFS_H

#include "lib/crypto/crypto.h"

#include "tree.h"

/**
 * squashfs_write() - write a tree as a reproducible squashfs
 * @tree: the files
 * @image: receives the file system, padded to RG_LAYOUT_BLOCK_SIZE
 * @mount: the volume's name in the progress display
 *
 * Return: 0 or a negative errno.
 */
int squashfs_write(const struct tree *tree, const struct scratch *image,
		   const char *mount);

/**
 * squashfs_compute_digest() - hash a file or directory in a squashfs
 * @image: the file system, which is untrusted
 * @path: relative to its root; symbolic links are not followed
 * @digest: receives the SHA-256
 *
 * A directory's digest is the SHA-256 of sha256sum's output for the files below
 * it, sorted by path.
 *
 * Return: 0; -EBADMSG if @image is malformed; -ENOENT if @path is missing or
 * has no file; -EACCES if a file is not world-readable; -EINVAL for a link or a
 * name that sha256sum would escape; or -ENAMETOOLONG.
 */
int squashfs_compute_digest(struct rg_span image, const char *path,
			    uint8_t digest[RG_DIGEST_SIZE]);

#endif
