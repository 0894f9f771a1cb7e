/* SPDX-License-Identifier: Apache-2.0 */
/* Steps of the seal that have a file of their own. */
#ifndef RELGATE_GATE_SEAL_H
#define RELGATE_GATE_SEAL_H

#include "recorder_pins.h"

/**
 * seal_fill_device_map() - fill the guards' map "devices"
 *
 * Lists the devices that only the agent may open, and the dm-verity volumes
 * that code may run from.
 *
 * Return: 0 or a negative errno.
 */
int seal_fill_device_map(void);

/**
 * seal_silence_kernel_log() - keep kernel messages off consoles and out of
 *   pstore
 *
 * What a process writes to /dev/console still appears, such as the reason for
 * a failed seal.
 *
 * Return: 0, or a negative errno.
 */
int seal_silence_kernel_log(void);

#endif
