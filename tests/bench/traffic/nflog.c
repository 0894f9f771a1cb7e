// SPDX-License-Identifier: Apache-2.0
/*
 * A baseline: reads NFLOG group 1 in batches and, like relgate.c, only counts.
 */
#include <libmnl/libmnl.h>
#include <linux/netfilter/nfnetlink_log.h>

#include "traffic.h"

#define GROUP 1
#define HEADER_BYTES 60
#define BATCH_BYTES 32768

static struct mnl_socket *log_socket;
static _Alignas(struct nlmsghdr) char buffer[BATCH_BYTES];

static int count_packet(const struct nlmsghdr *message, void *count)
{
	++*(unsigned int *)count;
	return MNL_CB_OK;
}

static unsigned int read_records(void)
{
	unsigned int count = 0;
	ssize_t size;

	while ((size = recv(mnl_socket_get_fd(log_socket), buffer,
			    sizeof(buffer), MSG_DONTWAIT)) > 0)
		mnl_cb_run(buffer, size, 0, 0, count_packet, &count);
	return count;
}

const struct control *open_nflog_control(void)
{
	static const struct control control = { .read_records = read_records };
	const struct nfulnl_msg_config_cmd bind = { NFULNL_CFG_CMD_BIND };
	const struct nfulnl_msg_config_mode mode = {
		.copy_range = htonl(HEADER_BYTES),
		.copy_mode = NFULNL_COPY_PACKET,
	};
	struct nlmsghdr *request = mnl_nlmsg_put_header(buffer);
	struct nfgenmsg *header;

	request->nlmsg_type = NFNL_SUBSYS_ULOG << 8 | NFULNL_MSG_CONFIG;
	request->nlmsg_flags = NLM_F_REQUEST;
	header = mnl_nlmsg_put_extra_header(request, sizeof(*header));
	header->res_id = htons(GROUP);
	mnl_attr_put(request, NFULA_CFG_CMD, sizeof(bind), &bind);
	mnl_attr_put(request, NFULA_CFG_MODE, sizeof(mode), &mode);
	mnl_attr_put_u32(request, NFULA_CFG_NLBUFSIZ, htonl(BATCH_BYTES / 2));
	mnl_attr_put_u32(request, NFULA_CFG_QTHRESH, htonl(BATCH_SIZE));

	log_socket = mnl_socket_open(NETLINK_NETFILTER);
	if (!log_socket || mnl_socket_bind(log_socket, 0, MNL_SOCKET_AUTOPID) ||
	    mnl_socket_sendto(log_socket, request, request->nlmsg_len) < 0)
		rg_die("cannot listen to NFLOG: %m");
	return &control;
}
