/* SPDX-License-Identifier: Apache-2.0 */
/* front's two TCP listeners: the request port and the metrics port. */
#ifndef AGENT_FRONT_LISTENER_H
#define AGENT_FRONT_LISTENER_H

/**
 * listener_init() - bind the ports that the policy names
 *
 * Call as root. Exits the process on failure.
 */
void listener_init(void);

/**
 * listener_start() - start accepting connections
 *
 * Call once every process of the agent is ready.
 */
void listener_start(void);

#endif
