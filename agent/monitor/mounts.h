/* SPDX-License-Identifier: Apache-2.0 */
/* Mount operations for a sandbox's first process, while it is still root. */
#ifndef AGENT_MONITOR_MOUNTS_H
#define AGENT_MONITOR_MOUNTS_H

#include "lib/base/base.h"

/**
 * sandbox_create_file() - create a world-readable file that must not exist yet
 * @path: absolute, or relative to RG_RUNTIME_DIRECTORY in the sandbox's tmpfs
 * @contents: the whole file
 *
 * Return: 0, or a negative errno.
 */
int sandbox_create_file(const char *path, struct rg_span contents);

/**
 * sandbox_bind_mount() - bind-mount a file or directory, following symbolic
 *   links
 * @source: the path to bind
 * @target: the mount point
 *
 * Return: 0, also if either path does not exist; or a negative errno.
 */
int sandbox_bind_mount(const char *source, const char *target);

#endif
