/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The kernel's node-wide statistics change with every request's activity, so a
 * request's sandbox gets constants instead.
 */
#ifndef AGENT_MONITOR_STATISTICS_H
#define AGENT_MONITOR_STATISTICS_H

#include <sys/sysinfo.h>

#include "sandbox.h"

/**
 * statistics_init() - list the entries of /proc that sandboxes must not read
 *
 * Return: 0, or a negative errno.
 */
int statistics_init(void);

/**
 * statistics_mask() - mount over the statistics in a sandbox's /proc and /sys
 *
 * Runs as root in the sandbox's namespaces, in the directory
 * RG_RUNTIME_DIRECTORY.
 *
 * Return: 0, or a negative errno.
 */
int statistics_mask(void);

/**
 * statistics_get_sysinfo() - get what sysinfo() returns inside a sandbox
 *
 * Makes no sysinfo() call, so the sandbox's first process can use it.
 *
 * Return: the node's memory size and uptime, with constants for the rest.
 */
struct sysinfo statistics_get_sysinfo(void);

#endif
