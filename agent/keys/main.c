// SPDX-License-Identifier: Apache-2.0
/*
 * keys is the only process that opens the TPM. It issues request keys and
 * bundles, opens wraps for front, and signs summaries. It never sees a payload.
 */
#include <seccomp.h>
#include <stdlib.h>
#include <tss2/tss2_tcti_device.h>

#include "keys.h"
#include "request_key.h"
#include "unwrap.h"

/* Not tpmrm0, which would swap every key in and out around each command. */
#define TPM_DEVICE "/dev/tpm0"

struct rg_tpm tpm;
struct rg_ipc *front_ipc;
EVP_PKEY *signing_key;

static int open_tpm(void)
{
	TSS2_TCTI_CONTEXT *tcti;
	size_t size = 0;

	/* A request can cause TPM errors, which must not reach the console. */
	setenv("TSS2_LOG", "all+none", 1);
	Tss2_Tcti_Device_Init(NULL, &size, NULL);
	tcti = rg_zalloc(size);
	if (!Tss2_Tcti_Device_Init(tcti, &size, TPM_DEVICE))
		return rg_tpm_open(&tpm, tcti);
	rg_set_system_error("cannot open " TPM_DEVICE);
	free(tcti);
	return -ENODEV;
}

int main(void)
{
	static const int syscalls[] = { SCMP_SYS(poll),
					SCMP_SYS(timerfd_settime) };
	struct rg_ipc *scout_ipc;

	process_start(PROCESS_KEYS, NULL);
	front_ipc = process_open_ipc(PROCESS_FRONT, unwrap_handle_message);
	scout_ipc = process_open_ipc(PROCESS_SCOUT, request_key_set_proofs);
	if (!front_ipc || !scout_ipc)
		rg_die("front and scout must be running");
	signing_key = rg_p256_generate();
	if (open_tpm() || request_key_init(scout_ipc))
		rg_die("%s", rg_get_error());
	process_run(syscalls, ARRAY_SIZE(syscalls), RG_SPAN("", 0));
}
