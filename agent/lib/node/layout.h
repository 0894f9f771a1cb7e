/* SPDX-License-Identifier: Apache-2.0 */
/* The layout of a node image: what relgate-image writes and init reads. */
#ifndef RELGATE_NODE_LAYOUT_H
#define RELGATE_NODE_LAYOUT_H

#include "lib/base/base.h"

/* In the initramfs. Modules, called NUMBER-NAME.ko, load in that order. */
#define RG_LAYOUT_BOOT_MODULES "/modules"
#define RG_LAYOUT_POLICY "/policy.json"
/* Contains the path of the cgroup that the policy allows to send DHCP. */
#define RG_LAYOUT_DHCP_CGROUP "/dhcp-cgroup"
#define RG_LAYOUT_NEW_ROOT "/root"

/* In the root. The agent brings its own loader and libraries. */
#define RG_LAYOUT_AGENT "/opt/relgate"
#define RG_LAYOUT_MODULES RG_LAYOUT_AGENT "/modules"
#define RG_LAYOUT_SECRETS "/etc/relgate/secrets"
/* A sandbox's PATH, unless its app's env sets one. */
#define RG_LAYOUT_COMMAND_PATH \
	"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

/*
 * The command line has a word "relgate.volume=MOUNT,HASH,BLOCKS" for each
 * volume, the root first. Its partition holds BLOCKS blocks of squashfs, then
 * their dm-verity tree, unsalted and with no superblock.
 *
 * A data volume's word ends with ",data". That is a field, not a separate word,
 * so that an init which cannot check a data volume refuses to boot with one.
 */
#define RG_LAYOUT_VOLUME_WORD "relgate.volume="
#define RG_LAYOUT_DATA_FIELD "data"
#define RG_LAYOUT_BLOCK_SIZE 4096
#define RG_LAYOUT_VOLUMES_MAX 8
#define RG_LAYOUT_MOUNT_MAX 100
/* The partition's GPT name, from HASH. */
#define RG_LAYOUT_PARTITION_NAME "relgate-%.24s"

struct rg_volume {
	char mount[RG_LAYOUT_MOUNT_MAX + 1];
	char hash[65]; /* the dm-verity root hash, in hex */
	uint64_t blocks; /* of squashfs, excluding the hash tree */
	bool is_data; /* see lib/volume/volume.h */
};

/**
 * rg_layout_check_mount() - check the mount point of an additional volume
 * @volumes: the preceding volumes, the root first
 * @count: the number of @volumes
 * @mount: the new mount point
 *
 * @mount must be canonical, and overlap no volume but the root. A file's path
 * then determines which volume contains it.
 *
 * Return: 0 or -EINVAL.
 */
int rg_layout_check_mount(const struct rg_volume *volumes, size_t count,
			  const char *mount);

/**
 * rg_layout_parse_volumes() - parse the volumes on a kernel command line
 * @command_line: the command line
 * @volumes: receives the volumes, the root first
 *
 * Return: the number of volumes, -E2BIG above RG_LAYOUT_VOLUMES_MAX, or -EINVAL
 * if one is invalid or the first is not the root.
 */
int rg_layout_parse_volumes(const char *command_line,
			    struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX]);

#endif
