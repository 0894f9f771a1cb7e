/* SPDX-License-Identifier: Apache-2.0 */
/* Decides whether the node advertises its bundle to gateways. */
#ifndef AGENT_FRONT_AVAILABILITY_H
#define AGENT_FRONT_AVAILABILITY_H

#include "refusal.h"

/**
 * availability_get_refusal() - check that the node can serve users' requests
 *
 * Return: REFUSAL_NONE if gateways get the bundle. Otherwise the first reason
 * that applies, with the details in rg_get_error().
 */
enum refusal availability_get_refusal(void);

#endif
