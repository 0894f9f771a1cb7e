// SPDX-License-Identifier: Apache-2.0
/* Writes a tree as a reproducible cpio archive, for the initramfs. */
#include <archive.h>
#include <archive_entry.h>
#include <sys/stat.h>

#include "tree.h"

static int set_write_error(struct archive *writer)
{
	errno = archive_errno(writer);
	if (errno == ENOSPC || errno == EDQUOT)
		return scratch_set_write_error();
	return rg_set_error(-EIO, "cannot write the initramfs: %s",
			    archive_error_string(writer) ?: "write error");
}

static int write_header(struct archive *writer, const char *path,
			const struct file_attributes *attributes)
{
	struct archive_entry *entry = archive_entry_new();
	int status;

	archive_entry_set_pathname(entry, path);
	archive_entry_set_mode(entry, attributes->mode);
	archive_entry_set_nlink(entry, 1);
	archive_entry_set_uid(entry, attributes->uid);
	archive_entry_set_gid(entry, attributes->gid);
	archive_entry_set_mtime(entry, attributes->mtime, 0);
	archive_entry_set_size(entry, attributes->content.size);
	archive_entry_set_symlink(entry, attributes->target);
	status = archive_write_header(writer, entry);
	archive_entry_free(entry);
	return status < ARCHIVE_WARN ? set_write_error(writer) : 0;
}

static int write_content(struct archive *writer, struct extent content)
{
	automap struct rg_span bytes = { 0 };
	const int ret = extent_map(content, &bytes);

	for (size_t offset = 0; !ret && offset < bytes.len;) {
		const la_ssize_t len = archive_write_data(
			writer, bytes.data + offset, bytes.len - offset);

		if (len <= 0)
			return set_write_error(writer);
		offset += len;
	}
	return ret;
}

static int write_directory(struct archive *writer, const struct node *directory,
			   const char *prefix)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < directory->child_count; i++) {
		const struct node *node = directory->children[i];
		rg_autofree char *path = rg_asprintf(
			"%s%s%s", prefix, *prefix ? "/" : "", node->name);

		ret = write_header(writer, path, &node->attributes);
		if (!ret && S_ISREG(node->attributes.mode))
			ret = write_content(writer, node->attributes.content);
		ret = ret ?: write_directory(writer, node, path);
	}
	return ret;
}

int tree_write_cpio(const struct tree *tree, int fd)
{
	struct archive *writer = archive_write_new();
	int ret;

	if (archive_write_set_format_cpio_newc(writer) ||
	    archive_write_open_fd(writer, fd))
		ret = set_write_error(writer);
	else
		ret = write_directory(writer, &tree->root, "");
	if (!ret && archive_write_close(writer))
		ret = set_write_error(writer);
	archive_write_free(writer);
	return ret;
}
