/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The in-memory file tree from which a volume or initramfs is written. Nothing
 * is extracted to the host's file system, so a build needs no privilege, and no
 * path or link in an archive can reach the builder's files.
 */
#ifndef IMAGE_TREE_H
#define IMAGE_TREE_H

#include "lib/crypto/crypto.h"

#include "scratch.h"

struct file_attributes {
	mode_t mode; /* tree_merge() drops devices, FIFOs and sockets */
	uid_t uid;
	gid_t gid;
	time_t mtime;
	struct extent content; /* of a regular file */
	const char *target; /* of a symbolic link */
	bool is_implicit; /* a directory that only its children's paths imply */
};

struct node {
	char *name;
	struct file_attributes attributes;
	unsigned int layer; /* last OCI layer to write it or a descendant */
	struct node *parent;
	struct node **children; /* sorted by name */
	size_t child_count;
};

struct tree {
	struct node root;
	unsigned int layer; /* number of the OCI layer being applied */
	struct scratch store; /* contents from archives or memory */
	struct tree_string *strings; /* from tree_copy_string() */
	/* A list of trees whose stores and strings this one refers to. */
	struct tree *merged;
};

#define autotree RG_CLEANUP(tree_freep)

/**
 * tree_new() - Create a tree with an empty root directory.
 *
 * Return: The tree, to be freed with tree_freep().
 */
struct tree *tree_new(void);

/**
 * tree_freep() - Free a tree and the trees that were merged into it.
 * @tree: Points to the tree, or to NULL.
 */
void tree_freep(struct tree **tree);

/**
 * tree_copy_string() - Copy a string into storage that a tree owns.
 * @tree: The tree.
 * @text: The string.
 *
 * Return: The copy, which is freed with @tree.
 */
const char *tree_copy_string(struct tree *tree, const char *text);

/**
 * tree_start_extent() - Seek to the next page boundary in a tree's store.
 * @tree: The tree.
 *
 * Return: An empty extent at the offset of the next write to @tree->store.
 */
struct extent tree_start_extent(struct tree *tree);

/**
 * tree_find() - Look a path up, following symbolic links within the tree.
 * @tree: The tree.
 * @path: Relative to its root.
 *
 * Return: The node, or NULL.
 */
struct node *tree_find(struct tree *tree, const char *path);

/**
 * tree_find_nofollow() - Look a path up as lstat() does.
 * @tree: The tree.
 * @path: A symbolic link in the last component is not followed.
 *
 * Return: The node, or NULL.
 */
struct node *tree_find_nofollow(struct tree *tree, const char *path);

/**
 * tree_find_unprivileged() - Look a path up as a user who owns no file.
 * @tree: The tree.
 * @path: Every symbolic link in it is followed.
 * @node: Set on success.
 *
 * Return: 0; -EACCES if a directory cannot be searched; or -ENOENT.
 */
int tree_find_unprivileged(struct tree *tree, const char *path,
			   const struct node **node);

/**
 * tree_resolve_path() - Remove ".", ".." and symbolic links from a path.
 * @tree: Supplies the links. If NULL, the path is resolved lexically.
 * @path: Need not exist: a missing component counts as a directory.
 *
 * Return: An absolute path, "" for the root, which the caller frees; or NULL if
 * the links form a loop.
 */
char *tree_resolve_path(struct tree *tree, const char *path);

/**
 * tree_merge() - Overlay one tree on another.
 * @tree: The lower tree, which receives the result.
 * @upper: Consumed, and set to NULL, whatever the result.
 *
 * A directory over a symbolic link to one, as /lib often is, follows the link.
 *
 * Return: 0 or a negative errno.
 */
int tree_merge(struct tree *tree, struct tree **upper);

/**
 * tree_mount() - Replace a directory's contents, as a mount would.
 * @tree: The tree.
 * @path: Nothing happens unless this is a directory.
 * @volume: The new contents, consumed and set to NULL.
 */
void tree_mount(struct tree *tree, const char *path, struct tree **volume);

/**
 * tree_put() - Create or replace a node, and create missing parents.
 * @tree: The tree.
 * @path: A symbolic link in the last component is replaced, not followed.
 * @attributes: Copied, but the strings in it must outlive @tree.
 *
 * A directory that replaces a directory keeps the children.
 *
 * Return: 0, or -EINVAL if @path cannot be resolved or created.
 */
int tree_put(struct tree *tree, const char *path,
	     const struct file_attributes *attributes);

/**
 * tree_put_directory() - Create a directory, unless one exists.
 * @tree: The tree.
 * @path: A symbolic link to a directory counts as one.
 *
 * Return: As tree_put().
 */
int tree_put_directory(struct tree *tree, const char *path);

/**
 * tree_put_bytes() - Create a regular file from a buffer.
 * @tree: The tree.
 * @path: As for tree_put().
 * @mode: The permission bits.
 * @bytes: Copied to the tree's store.
 *
 * Return: 0, or an error of scratch_write() or tree_put().
 */
int tree_put_bytes(struct tree *tree, const char *path, mode_t mode,
		   struct rg_span bytes);

/**
 * tree_put_copy() - Create a regular file from an extent.
 * @tree: The tree.
 * @path: As for tree_put().
 * @mode: The permission bits.
 * @extent: Copied to the tree's store.
 *
 * Return: 0, or an error of extent_map() or tree_put_bytes().
 */
int tree_put_copy(struct tree *tree, const char *path, mode_t mode,
		  struct extent extent);

/**
 * tree_apply_whiteout() - Remove what earlier layers put in a subtree.
 * @tree: The tree.
 * @node: Freed, unless it is the root or the current layer wrote in it.
 */
void tree_apply_whiteout(struct tree *tree, struct node *node);

#define OCI_PREFIX "oci:"

/**
 * tree_add_source() - Overlay a directory, an archive or a container image.
 * @tree: The tree.
 * @source: As for source_get_path().
 *
 * Return: 0, or a negative errno whose message starts with @source.
 */
int tree_add_source(struct tree *tree, const char *source);

/**
 * source_get_path() - Strip a source's prefix and tag.
 * @source: PATH, or OCI_PREFIX PATH[:TAG].
 * @tag: Set to the tag within @source, or to NULL.
 *
 * Return: The path, which the caller frees.
 */
char *source_get_path(const char *source, const char **tag);

/**
 * tree_add_cpio() - Add the entries of an initramfs.
 * @tree: The tree.
 * @bytes: A cpio archive, which may be compressed.
 *
 * Return: 0 or a negative errno.
 */
int tree_add_cpio(struct tree *tree, struct rg_span bytes);

/**
 * tree_add_layer() - Apply an OCI layer, with its whiteouts.
 * @tree: The lower layers.
 * @bytes: A tar file, which may be compressed.
 * @digest: Set to the SHA-256 of the uncompressed layer.
 *
 * Return: 0 or a negative errno.
 */
int tree_add_layer(struct tree *tree, struct rg_span bytes,
		   uint8_t digest[RG_DIGEST_SIZE]);

/**
 * tree_put_decompressed() - Create a regular file with mode 0644.
 * @tree: The tree.
 * @path: As for tree_put().
 * @source: A host file, which is decompressed if it is compressed.
 *
 * Return: 0 or a negative errno.
 */
int tree_put_decompressed(struct tree *tree, const char *path,
			  const char *source);

/**
 * tree_add_oci() - Overlay a container image.
 * @tree: The tree.
 * @layout: The files of an OCI layout or a Docker archive.
 * @tag: Selects the image, unless NULL.
 *
 * Return: 0; -EBADMSG for a digest mismatch; or another negative errno.
 */
int tree_add_oci(struct tree *tree, struct tree *layout, const char *tag);

/**
 * tree_write_cpio() - Write a tree as an initramfs.
 * @tree: The tree.
 * @fd: A scratch file, which receives a cpio archive in the newc format.
 *
 * Return: 0 or a negative errno.
 */
int tree_write_cpio(const struct tree *tree, int fd);

#endif
