// SPDX-License-Identifier: Apache-2.0
/* Subscriptions to the gate's state changes and live verdicts. */
#include <linux/genetlink.h>
#include <stdlib.h>

#include "netlink.h"

/* Holds a full table of verdicts, should the reader pause. */
#define VERDICT_QUEUE_BYTES (4 << 20)
/* A flood must not keep a drain from returning. */
#define MESSAGES_PER_DRAIN 8192

struct rg_watch {
	struct rg_gate *gate;
	struct rg_watch_ops ops;
	void *user_data;
};

static int join_group(struct rg_gate *gate, uint32_t group)
{
	if (mnl_socket_setsockopt(gate->socket, NETLINK_ADD_MEMBERSHIP, &group,
				  sizeof(group)))
		return rg_set_system_error("cannot subscribe to the gate");
	return 0;
}

static int join_requested_groups(struct rg_watch *watch)
{
	struct rg_gate *gate = watch->gate;
	int size = VERDICT_QUEUE_BYTES, enable = 1, ret = 0;

	if (watch->ops.state)
		ret = join_group(gate, gate->state_group);
	if (ret || !watch->ops.verdict)
		return ret;
	/* NETLINK_BROADCAST_ERROR lets the module count what is dropped. */
	if (setsockopt(rg_watch_get_fd(watch), SOL_SOCKET, SO_RCVBUFFORCE,
		       &size, sizeof(size)) ||
	    mnl_socket_setsockopt(gate->socket, NETLINK_BROADCAST_ERROR,
				  &enable, sizeof(enable)))
		return rg_set_system_error("watching verdicts needs root");
	return join_group(gate, gate->verdict_group);
}

int rg_watch_open(struct rg_watch **out, const struct rg_watch_ops *ops,
		  void *user_data)
{
	struct rg_watch *watch = rg_zalloc(sizeof(*watch));
	int ret = rg_gate_open(&watch->gate);

	watch->ops = *ops;
	watch->user_data = user_data;
	if (!ret)
		ret = join_requested_groups(watch);
	if (ret)
		rg_watch_close(watch);
	else
		*out = watch;
	return ret;
}

int rg_watch_get_fd(const struct rg_watch *watch)
{
	return mnl_socket_get_fd(watch->gate->socket);
}

static void deliver_verdict(struct rg_watch *watch,
			    const struct nlattr *const *attributes)
{
	struct rg_verdict verdict = {
		.verdict = gate_get_number(attributes[RELGATE_A_VERDICT]),
		.count = gate_get_number(attributes[RELGATE_A_COUNT]),
		.pid = gate_get_number(attributes[RELGATE_A_PID]),
		.ethertype = gate_get_number(attributes[RELGATE_A_ETHERTYPE]),
		.protocol = gate_get_number(attributes[RELGATE_A_PROTOCOL]),
		.to.port = gate_get_number(attributes[RELGATE_A_PORT]),
		.local_port = gate_get_number(attributes[RELGATE_A_LOCAL_PORT]),
		.listen = attributes[RELGATE_A_LISTEN],
	};

	gate_get_text(attributes[RELGATE_A_COMM], verdict.comm,
		      sizeof(verdict.comm));
	gate_get_text(attributes[RELGATE_A_CGROUP], verdict.cgroup,
		      sizeof(verdict.cgroup));
	gate_get_bytes(attributes[RELGATE_A_ADDRESS], &verdict.to.address,
		       sizeof(verdict.to.address));
	watch->ops.verdict(watch->user_data, &verdict);
}

static int deliver_message(const struct nlmsghdr *message, void *data)
{
	const struct genlmsghdr *header = mnl_nlmsg_get_payload(message);
	struct rg_watch *watch = data;
	struct gate_attributes parsed;

	gate_parse_attributes(message, &parsed);
	if (header->cmd == RELGATE_CMD_STATE_NTF && watch->ops.state)
		watch->ops.state(
			watch->user_data,
			gate_get_number(parsed.by_type[RELGATE_A_STATE]));
	else if (header->cmd == RELGATE_CMD_VERDICT_NTF && watch->ops.verdict)
		deliver_verdict(watch, parsed.by_type);
	return MNL_CB_OK;
}

int rg_watch_drain(struct rg_watch *watch)
{
	char *buffer = watch->gate->buffer;

	for (int i = 0; i < MESSAGES_PER_DRAIN; i++) {
		ssize_t len = recv(rg_watch_get_fd(watch), buffer,
				   GATE_BUFFER_SIZE, MSG_DONTWAIT);

		if (len >= 0)
			mnl_cb_run(buffer, len, 0, 0, deliver_message, watch);
		else if (errno == EAGAIN)
			break;
		else if (errno != ENOBUFS)
			return rg_set_system_error("cannot read from the gate");
	}
	return 0;
}

void rg_watch_close(struct rg_watch *watch)
{
	if (watch)
		rg_gate_close(watch->gate);
	free(watch);
}
