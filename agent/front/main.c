// SPDX-License-Identifier: Apache-2.0
/*
 * front is the only process that accepts connections from the network. It
 * terminates the encrypted channel, passes each request to a service, and
 * writes the request's REL.
 *
 * A request passes through these modules:
 *
 *   listener     accepts the socket
 *   connection   parses HTTP, and buffers the channel's frames
 *   router       selects a handler by HTTP path, later a service by name
 *   admission    admits, queues or refuses the request
 *   keys_client  has the keys process open the wrap, later sign the summary
 *   request      owns the channel, the sandbox and the REL
 *   service      app.c, admin_command.c or member_link.c writes the response
 *   records      merges the kernel's, callout's and dispatch's events
 *
 * This file initializes them and dispatches the monitor's messages.
 */
#include <seccomp.h>

#include "admin_command.h"
#include "admission.h"
#include "audit.h"
#include "common/process.h"
#include "denials.h"
#include "keys_client.h"
#include "listener.h"
#include "members.h"
#include "metrics.h"
#include "pool.h"
#include "readiness.h"
#include "records.h"
#include "secrets.h"

/* connect() is for the sockets that the monitor created inside sandboxes. */
static const int syscalls[] = { SCMP_SYS(accept4), SCMP_SYS(connect),
				SCMP_SYS(lseek), SCMP_SYS(socketpair) };

static int handle_monitor_message(struct rg_ipc_message *message)
{
	struct rg_cbor_reader *in = &message->fields;

	switch (message->type) {
	case RG_MSG_READY:
		listener_start();
		if (!members_get_refusal())
			pool_prewarm();
		return 0;
	case RG_MSG_CAPACITY:
		return admission_set_capacity(in);
	case RG_MSG_RESTARTS:
		return metrics_set_restarts(in);
	case RG_MSG_AUDIT:
		return audit_read_output(message);
	case RG_MSG_JOINED:
		return members_handle_joined(in);
	case RG_MSG_BACKEND:
		return denials_set_backend_slot(in);
	case RG_MSG_BACKEND_READINESS:
		return readiness_update(in);
	case RG_MSG_SANDBOX:
	case RG_MSG_LOCAL_SANDBOX:
		return pool_add_sandbox(message);
	case RG_MSG_SPAWN_FAILED:
		return pool_handle_spawn_failure(in);
	case RG_MSG_EXITED:
		return pool_handle_exit(in);
	default:
		return -EPROTO;
	}
}

/*
 * front is about to exit. The RELs of the open requests stay incomplete, but
 * they must still show each call that was made.
 */
static void flush_all_records(void)
{
	sandbox_for_each_request(records_flush_before_exit);
}

int main(void)
{
	process_start(PROCESS_FRONT, handle_monitor_message);
	current_process.on_peer_exit = flush_all_records;
	pool_init();
	keys_client_init();
	metrics_init();
	admin_command_init();
	secrets_init();
	members_init();
	if (denials_init() || records_init())
		rg_die("%s", rg_get_error());
	listener_init();
	process_run(syscalls, ARRAY_SIZE(syscalls), RG_SPAN("", 0));
}
