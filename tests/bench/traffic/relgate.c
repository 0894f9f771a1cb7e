// SPDX-License-Identifier: Apache-2.0
/* The gate as an egress control. This process is monitor, callout and front. */
#include <sys/pidfd.h>
#include <unistd.h>

#include "lib/gate/recorder.h"

#include "traffic.h"

static struct rg_gate *gate;
static struct rg_ring *ring;
static uint64_t request;
static unsigned int grant_count;

static void grant_socket(int socket, enum relgate_class class,
			 const struct rg_endpoint *destination)
{
	must(rg_gate_grant(&(struct rg_grant){
		.request = request,
		.class = class,
		.socket = socket,
		.to = *destination,
		.lifetime_ms = RELGATE_MAX_LIFETIME_MS,
	}));
}

static void reopen_request(void)
{
	must(rg_gate_request_close(gate, request));
	must(rg_gate_request_open(gate, -1, &request));
}

static void on_record(void *user_data, const struct relgate_record *record)
{
	grant_count += record->kind == RELGATE_RECORD_GRANT;
}

static unsigned int read_records(void)
{
	grant_count = 0;
	must(rg_ring_drain(ring));
	return grant_count;
}

const struct control *open_relgate_control(const char *policy_path)
{
	static const struct control control = { grant_socket, reopen_request,
						read_records };
	rg_autoclose int pidfd = pidfd_open(getpid(), 0);
	struct rg_policy *policy;

	must(rg_policy_load(policy_path, &policy));
	must(rg_gate_open(&gate));
	must(rg_gate_set_policy(gate, policy, false));
	rg_policy_free(policy);
	must(rg_recorder_load());
	must(rg_ring_open(&ring, on_record, NULL));
	must(rg_gate_claim(gate));
	must(rg_gate_register(gate, RELGATE_PARTY_CALLOUT, pidfd));
	must(rg_gate_request_open(gate, -1, &request));
	return &control;
}
