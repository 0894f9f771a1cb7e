/* SPDX-License-Identifier: Apache-2.0 */
/* The state that main.c sets up for the rest of the keys process. */
#ifndef AGENT_KEYS_KEYS_H
#define AGENT_KEYS_KEYS_H

#include "lib/tpm/tpm_device.h"

#include "common/process.h"

extern struct rg_tpm tpm;
extern struct rg_ipc *front_ipc;
/* Signs summaries and NACKs. Each run generates one, and each bundle has it. */
extern EVP_PKEY *signing_key;

#endif
