// SPDX-License-Identifier: Apache-2.0
/* callout's entry point. callout.h describes the process. */
#include <stdlib.h>

#include <seccomp.h>

#include "callout.h"

/*
 * The last entries of syscalls[] let c-ares read resolv.conf, which DHCP may
 * rewrite. They are left out if the policy lists the resolvers.
 */
#define RESOLV_CONF_SYSCALLS 3

static const int syscalls[] = {
	SCMP_SYS(accept4),    SCMP_SYS(connect),    SCMP_SYS(getsockopt),
	SCMP_SYS(setsockopt), SCMP_SYS(socket),	    SCMP_SYS(uname),
	SCMP_SYS(fstat),      SCMP_SYS(newfstatat), SCMP_SYS(openat),
};

static void init_request_state(struct egress_request *request)
{
	struct callout_request_state *request_state =
		rg_zalloc(sizeof(*request_state));

	TAILQ_INIT(&request_state->routes);
	request->state = request_state;
}

static void free_request_state(struct egress_request *request)
{
	routes_free(request);
	free(request->state);
}

int main(void)
{
	const struct egress_ops ops = {
		.client_size = client_size,
		.init_request = init_request_state,
		.advance_client = client_advance,
		.resume_request = routes_resume,
		.release_client = client_release,
		.release_request = free_request_state,
	};
	struct rg_ipc *front;
	struct rg_buf ca_pem = { 0 };
	size_t syscall_count = ARRAY_SIZE(syscalls);

	process_start(PROCESS_CALLOUT, egress_handle_message);
	front = process_open_ipc(PROCESS_FRONT, tools_handle_secret);
	egress_init(&ops);
	peer_init();
	authority_init(&ca_pem);
	if (tools_init(front))
		rg_die("%s", rg_get_error());
	if (current_process.policy->resolver_count)
		syscall_count -= RESOLV_CONF_SYSCALLS;
	process_run(syscalls, syscall_count, rg_buf_to_span(&ca_pem));
}
