/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a cgroup's interface files, and destroying a tree of cgroups. */
#ifndef RELGATE_GATE_CGROUP_H
#define RELGATE_GATE_CGROUP_H

#include "lib/base/base.h"

/**
 * rg_cgroup_read() - read one of a cgroup's interface files
 * @cgroup: a descriptor for its directory
 * @file: the file's name
 * @out: gets the text
 *
 * Return: 0, or a negative errno.
 */
int rg_cgroup_read(int cgroup, const char *file, struct rg_buf *out);

/**
 * rg_cgroup_reread() - like rg_cgroup_read(), for a file that stays open
 * @fd: the file
 * @out: gets its current text
 *
 * Return: 0, or a negative errno.
 */
int rg_cgroup_reread(int fd, struct rg_buf *out);

/**
 * rg_cgroup_parse_key() - find a value in lines of the form "KEY NUMBER"
 * @text: the lines, as in memory.stat
 * @key: the key
 *
 * Return: the number, or 0 if no line has @key.
 */
uint64_t rg_cgroup_parse_key(struct rg_buf *text, const char *key);

/**
 * rg_cgroup_destroy() - kill the processes in a cgroup tree, and remove it
 * @path: the absolute path of the tree's root; it need not exist
 *
 * Return: 0, -EBUSY if a process remains after 30 seconds, or another negative
 * errno.
 */
int rg_cgroup_destroy(const char *path);

#endif
