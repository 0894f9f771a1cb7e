/* SPDX-License-Identifier: Apache-2.0 */
/* The service for operators' signed commands; request.h declares its table. */
#ifndef AGENT_FRONT_ADMIN_COMMAND_H
#define AGENT_FRONT_ADMIN_COMMAND_H

/**
 * admin_command_init() - restore the drain flag that an earlier front saved
 *
 * Call as root. Exits the process on failure.
 */
void admin_command_init(void);

#endif
