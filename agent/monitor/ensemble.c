// SPDX-License-Identifier: Apache-2.0
/* Starts a member's backend once dispatch has joined the ensemble. */
#include "lib/fs/file.h"
#include "lib/net/stream.h"

#include "monitor.h"
#include "sandbox.h"

static struct request *member_backend;
static unsigned int own_rank;

const struct request *ensemble_get_backend(void)
{
	if (!member_backend)
		rg_set_error(-EAGAIN, "the ensemble has not formed yet");
	return member_backend;
}

static struct rg_endpoint get_member_endpoint(unsigned int rank)
{
	struct rg_endpoint endpoint = process_get_app_endpoint();

	endpoint.port = current_process.policy->ensemble.port + rank;
	return endpoint;
}

/*
 * Runs inside the backend's network namespace. Sends dispatch a listener for
 * each other rank, on the port at which the backend expects that member.
 */
static int listen_for_members(void)
{
	for (unsigned int rank = 0;
	     rank < current_process.policy->ensemble.size; rank++) {
		const struct rg_endpoint endpoint = get_member_endpoint(rank);
		rg_autobuf struct rg_buf fields = { 0 };
		int fd;

		if (rank == own_rank)
			continue;
		fd = rg_tcp_listen(&endpoint);
		if (fd < 0)
			return fd;
		rg_cbor_put_uint(&fields, rank);
		rg_ipc_send(child_get_ipc(PROCESS_DISPATCH), RG_MSG_MEMBER_PORT,
			    rg_buf_to_span(&fields), &fd, 1);
	}
	return 0;
}

/* The other members' backends hold state for this one, so all restart. */
static void on_backend_exited(void *user_data, uint64_t id, int status)
{
	rg_set_error(
		-ECHILD,
		"the ensemble is out of service: this member's backend ended with status %d",
		status);
	monitor_exit();
}

static int start_backend(void)
{
	rg_autofree char *rank = rg_asprintf("RELGATE_RANK=%u", own_rank);
	rg_autobuf struct rg_buf members = { 0 };
	char *variables[] = { rank, NULL, NULL };
	struct sandbox_config config = {
		.app = current_process.policy->apps,
		.inherited_variables = variables,
		.prepare = listen_for_members,
	};
	int ret;

	for (unsigned int i = 0; i < current_process.policy->ensemble.size;
	     i++) {
		const struct rg_endpoint endpoint = get_member_endpoint(i);

		rg_buf_printf(&members, "%s%s", i ? "," : "RELGATE_MEMBERS=",
			      rg_endpoint_format(RG_ADDRESS_TEXT, &endpoint));
	}
	variables[1] = (char *)rg_buf_to_str(&members);
	ret = request_start_backend(&config, on_backend_exited, NULL,
				    &member_backend);
	if (ret)
		return ret;
	backend_announce(config.app, config.uid);
	/* Only the leader's backend listens on $PORT. */
	if (!own_rank)
		readiness_watch(config.app, member_backend);
	return 0;
}

static int handle_joined(struct rg_cbor_reader *reader)
{
	uint8_t roster[RG_DIGEST_SIZE];
	int ret;

	own_rank = rg_cbor_get_uint(reader,
				    current_process.policy->ensemble.size - 1);
	rg_cbor_get_fixed(reader, roster, sizeof(roster));
	ret = rg_cbor_get_end(reader) ?:
		      rg_file_replace(RG_ROSTER_PATH, RG_SPAN_OF(roster), 0644) ?:
		      start_backend();
	if (!ret)
		rg_ipc_send_uint(child_get_ipc(PROCESS_FRONT), RG_MSG_JOINED,
				 own_rank);
	return ret;
}

int ensemble_handle_message(struct rg_ipc_message *message)
{
	int fd;

	if (message->type == RG_MSG_JOINED && !member_backend)
		return handle_joined(&message->fields);
	if (message->type != RG_MSG_BACKEND_SOCKET || !member_backend)
		return rg_set_error(-EPROTO, "unexpected IPC message type %d",
				    message->type);
	fd = request_create_backend_socket(member_backend);
	if (fd < 0)
		return fd;
	rg_ipc_send(child_get_ipc(PROCESS_DISPATCH), RG_MSG_BACKEND_SOCKET,
		    RG_SPAN("", 0), &fd, 1);
	return 0;
}
