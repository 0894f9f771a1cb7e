/* SPDX-License-Identifier: Apache-2.0 */
/* Checks that a device with an accelerator's name is one. */
#ifndef AGENT_MONITOR_ACCELERATOR_H
#define AGENT_MONITOR_ACCELERATOR_H

#include <sys/types.h>

/**
 * accelerator_check_driver() - check which driver serves a device number
 * @root: the directory that holds proc/ and sys/; "" for the node's own
 * @path: a path that rg_device_path_is_accelerator() accepts
 * @number: the character device at @path
 *
 * Return: 0 if the driver is one that @path implies, or a negative errno.
 */
int accelerator_check_driver(const char *root, const char *path, dev_t number);

/**
 * device_get_number() - look up one of a backend's devices
 * @path: an item of the app's "devices"
 * @number: receives the character device's number
 *
 * Verifiers classify a device by @path alone, so a path with an accelerator's
 * name must be a device node of that accelerator's driver.
 *
 * Return: 0, or a negative errno.
 */
int device_get_number(const char *path, dev_t *number);

#endif
