// SPDX-License-Identifier: Apache-2.0
/* Finding the gate's netlink family, and exchanging messages with it. */
#include <linux/genetlink.h>
#include <stdlib.h>
#include <string.h>

#include "netlink.h"

void gate_get_bytes(const struct nlattr *attribute, void *out, size_t size)
{
	size_t len = attribute ? mnl_attr_get_payload_len(attribute) : 0;

	memset(out, 0, size);
	if (len)
		memcpy(out, mnl_attr_get_payload(attribute),
		       len < size ? len : size);
}

void gate_get_text(const struct nlattr *attribute, char *out, size_t size)
{
	gate_get_bytes(attribute, out, size - 1);
	out[size - 1] = '\0';
}

uint64_t gate_get_number(const struct nlattr *attribute)
{
	switch (attribute ? mnl_attr_get_payload_len(attribute) : 0) {
	case sizeof(uint8_t):
		return mnl_attr_get_u8(attribute);
	case sizeof(uint16_t):
		return mnl_attr_get_u16(attribute);
	case sizeof(uint32_t):
		return mnl_attr_get_u32(attribute);
	case sizeof(uint64_t):
		return mnl_attr_get_u64(attribute);
	default:
		return 0;
	}
}

static int store_attribute(const struct nlattr *attribute, void *data)
{
	struct gate_attributes *out = data;

	if (mnl_attr_get_type(attribute) <= RELGATE_A_MAX)
		out->by_type[mnl_attr_get_type(attribute)] = attribute;
	return MNL_CB_OK;
}

void gate_parse_attributes(const struct nlmsghdr *message,
			   struct gate_attributes *out)
{
	*out = (struct gate_attributes){ 0 };
	mnl_attr_parse(message, GENL_HDRLEN, store_attribute, out);
}

struct nlmsghdr *gate_init_message(struct rg_gate *gate, void *buffer,
				   enum relgate_command command)
{
	struct nlmsghdr *message = mnl_nlmsg_put_header(buffer);
	struct genlmsghdr *header;

	message->nlmsg_type = gate->family;
	message->nlmsg_flags = NLM_F_REQUEST;
	message->nlmsg_seq = ++gate->sequence;
	header = mnl_nlmsg_put_extra_header(message, sizeof(*header));
	header->cmd = command;
	header->version = RELGATE_FAMILY_VERSION;
	return message;
}

static int parse_error_message(const struct nlmsghdr *message)
{
	const struct nlmsgerr *error = mnl_nlmsg_get_payload(message);
	int code = -error->error;
	const struct nlattr *attribute;

	/* NETLINK_CAP_ACK keeps the request from being echoed in between. */
	mnl_attr_for_each(attribute, message, sizeof(*error)) {
		if (mnl_attr_get_type(attribute) == NLMSGERR_ATTR_MSG)
			return rg_set_error(-code, "%s",
					    mnl_attr_get_str(attribute));
	}
	if (code == EPERM)
		return rg_set_error(
			-code,
			"the command needs CAP_NET_ADMIN; run it as root");
	if (code == ENOENT)
		return rg_set_error(-code, "the relgate module is not loaded");
	return rg_set_error(-code, "the gate refused: %s", strerror(code));
}

static int handle_replies(const struct nlmsghdr *reply, int len,
			  mnl_cb_t handle, void *data)
{
	for (; mnl_nlmsg_ok(reply, len); reply = mnl_nlmsg_next(reply, &len)) {
		if (reply->nlmsg_type == NLMSG_ERROR)
			return parse_error_message(reply);
		if (reply->nlmsg_flags & NLM_F_DUMP_INTR)
			return rg_set_error(
				-EAGAIN,
				"the policy changed while its rules were being read");
		if (reply->nlmsg_type != NLMSG_DONE && handle)
			handle(reply, data);
	}
	return 0;
}

/*
 * The kernel runs a command and queues its reply inside sendto(). An empty
 * queue therefore means success, and NLM_F_ACK is not needed.
 */
int gate_call(struct rg_gate *gate, struct nlmsghdr *request, mnl_cb_t handle,
	      void *data)
{
	int fd = mnl_socket_get_fd(gate->socket);
	int ret = 0;

	if (mnl_socket_sendto(gate->socket, request, request->nlmsg_len) < 0)
		return rg_set_system_error("cannot send to the gate");
	for (;;) {
		ssize_t len = recv(fd, gate->buffer, sizeof(gate->buffer),
				   MSG_DONTWAIT);

		if (len < 0 && errno == EAGAIN)
			return ret;
		if (len < 0)
			return rg_set_system_error("cannot read from the gate");
		if (!ret)
			ret = handle_replies((struct nlmsghdr *)gate->buffer,
					     len, handle, data);
	}
}

static void read_group(struct rg_gate *gate, const struct nlattr *group)
{
	struct gate_attributes parsed = { 0 };
	char name[GENL_NAMSIZ];
	uint32_t id;

	mnl_attr_parse_nested(group, store_attribute, &parsed);
	gate_get_text(parsed.by_type[CTRL_ATTR_MCAST_GRP_NAME], name,
		      sizeof(name));
	id = gate_get_number(parsed.by_type[CTRL_ATTR_MCAST_GRP_ID]);
	if (!strcmp(name, RELGATE_GROUP_STATE))
		gate->state_group = id;
	else if (!strcmp(name, RELGATE_GROUP_VERDICTS))
		gate->verdict_group = id;
}

/* Leaves gate->family unchanged if the module has another family version. */
static int read_family(const struct nlmsghdr *reply, void *data)
{
	struct rg_gate *gate = data;
	struct gate_attributes parsed;
	const struct nlattr *group;

	gate_parse_attributes(reply, &parsed);
	if (gate_get_number(parsed.by_type[CTRL_ATTR_VERSION]) !=
		    RELGATE_FAMILY_VERSION ||
	    !parsed.by_type[CTRL_ATTR_MCAST_GROUPS])
		return MNL_CB_OK;
	gate->family = gate_get_number(parsed.by_type[CTRL_ATTR_FAMILY_ID]);
	mnl_attr_for_each_nested(group, parsed.by_type[CTRL_ATTR_MCAST_GROUPS])
		read_group(gate, group);
	return MNL_CB_OK;
}

static int connect_gate(struct rg_gate *gate)
{
	struct nlmsghdr *request;
	int enable = 1, ret;

	gate->socket = mnl_socket_open2(NETLINK_GENERIC, SOCK_CLOEXEC);
	if (!gate->socket ||
	    mnl_socket_bind(gate->socket, 0, MNL_SOCKET_AUTOPID) ||
	    mnl_socket_setsockopt(gate->socket, NETLINK_CAP_ACK, &enable,
				  sizeof(enable)) ||
	    mnl_socket_setsockopt(gate->socket, NETLINK_EXT_ACK, &enable,
				  sizeof(enable)))
		return rg_set_system_error("cannot open a netlink socket");
	/* Once connected to the kernel, the socket rejects other senders. */
	if (connect(mnl_socket_get_fd(gate->socket),
		    (struct sockaddr *)&(struct sockaddr_nl){
			    .nl_family = AF_NETLINK },
		    sizeof(struct sockaddr_nl)))
		return rg_set_system_error("cannot connect a netlink socket");

	gate->family = GENL_ID_CTRL;
	request =
		gate_init_message(gate, gate->buffer, (int)CTRL_CMD_GETFAMILY);
	mnl_attr_put_strz(request, CTRL_ATTR_FAMILY_NAME, RELGATE_FAMILY_NAME);
	ret = gate_call(gate, request, read_family, gate);
	if (!ret && gate->family == GENL_ID_CTRL)
		return rg_set_error(
			-EPROTO,
			"the loaded relgate module is of another version; load the one built with this program");
	return ret;
}

int rg_gate_open(struct rg_gate **out)
{
	struct rg_gate *gate = rg_zalloc(sizeof(*gate));
	int ret = connect_gate(gate);

	if (ret)
		rg_gate_close(gate);
	else
		*out = gate;
	return ret;
}

void rg_gate_close(struct rg_gate *gate)
{
	if (gate && gate->socket)
		mnl_socket_close(gate->socket);
	free(gate);
}
