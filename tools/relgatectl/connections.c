// SPDX-License-Identifier: Apache-2.0
/* Lists this host's TCP connections to other hosts, using sock_diag. */
#include <fcntl.h>
#include <libmnl/libmnl.h>
#include <linux/inet_diag.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "relgatectl.h"

#define FILEID_KERNFS 0xfe
#define DUMP_SIZE 32768

struct dump_context {
	int (*visit)(void *user_data, const struct connection *connection);
	void *user_data;
	int ret;
	bool is_listening_port[UINT16_MAX + 1];
};

/* A cgroup's id is also the file handle of its directory. */
static char *get_cgroup_path(uint64_t id)
{
	rg_autofree struct file_handle *handle =
		rg_zalloc(sizeof(*handle) + sizeof(id));
	rg_autoclose int mount_fd = open(RG_CGROUP_MOUNT, O_RDONLY | O_CLOEXEC);
	rg_autoclose int directory_fd = -1;
	rg_autofree char *fd_path = NULL, *path = NULL;

	handle->handle_type = FILEID_KERNFS;
	handle->handle_bytes = sizeof(id);
	memcpy(handle->f_handle, &id, sizeof(id));
	directory_fd = open_by_handle_at(mount_fd, handle, O_PATH | O_CLOEXEC);
	fd_path = rg_asprintf("/proc/self/fd/%d", directory_fd);
	path = realpath(fd_path, NULL);
	return rg_strdup(path && strlen(path) > strlen(RG_CGROUP_MOUNT) ?
				 path + strlen(RG_CGROUP_MOUNT) :
				 "/");
}

static uint64_t get_cgroup_id(const struct nlmsghdr *message)
{
	const struct nlattr *attribute;

	mnl_attr_for_each(attribute, message, sizeof(struct inet_diag_msg)) {
		if (mnl_attr_get_type(attribute) == INET_DIAG_CGROUP_ID)
			return mnl_attr_get_u64(attribute);
	}
	return 0;
}

static struct in6_addr to_in6_address(uint8_t family,
				      const __be32 raw_address[4])
{
	struct in6_addr address = {
		.s6_addr32 = { 0, 0, htonl(UINT16_MAX), raw_address[0] },
	};

	if (family == AF_INET6)
		memcpy(&address, raw_address, sizeof(address));
	return address;
}

static bool is_local_connection(const struct in6_addr *source,
				const struct in6_addr *destination)
{
	return IN6_ARE_ADDR_EQUAL(source, destination) ||
	       IN6_IS_ADDR_LOOPBACK(destination) ||
	       (IN6_IS_ADDR_V4MAPPED(destination) &&
		destination->s6_addr[12] == IN_LOOPBACKNET);
}

static int on_socket(const struct nlmsghdr *message, void *data)
{
	const struct inet_diag_msg *socket_info =
		mnl_nlmsg_get_payload(message);
	const struct inet_diag_sockid *id = &socket_info->id;
	const struct in6_addr source =
		to_in6_address(socket_info->idiag_family, id->idiag_src);
	struct dump_context *context = data;
	struct connection connection = {
		.inode = socket_info->idiag_inode,
		.rule.protocol = IPPROTO_TCP,
		.rule.listen =
			context->is_listening_port[ntohs(id->idiag_sport)],
		.rule.peer = { to_in6_address(socket_info->idiag_family,
					      id->idiag_dst),
			       ADDRESS_BITS },
	};
	rg_autofree char *cgroup = NULL;

	if (socket_info->idiag_state == TCP_LISTEN) {
		context->is_listening_port[ntohs(id->idiag_sport)] = true;
	} else if (!context->ret &&
		   !is_local_connection(&source,
					&connection.rule.peer.address)) {
		cgroup = get_cgroup_path(get_cgroup_id(message));
		connection.rule.cgroup = cgroup;
		connection.rule.port = ntohs(connection.rule.listen ?
						     id->idiag_sport :
						     id->idiag_dport);
		context->ret = context->visit(context->user_data, &connection);
	}
	return MNL_CB_OK;
}

static int dump_sockets(struct mnl_socket *diag, uint8_t family,
			unsigned int state, struct dump_context *context)
{
	rg_autofree void *buffer = rg_zalloc(DUMP_SIZE);
	struct nlmsghdr *message = mnl_nlmsg_put_header(buffer);
	struct inet_diag_req_v2 *request =
		mnl_nlmsg_put_extra_header(message, sizeof(*request));
	ssize_t ret;

	message->nlmsg_type = SOCK_DIAG_BY_FAMILY;
	message->nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP;
	request->sdiag_family = family;
	request->sdiag_protocol = IPPROTO_TCP;
	request->idiag_states = 1U << state;
	ret = mnl_socket_sendto(diag, message, message->nlmsg_len);
	while (ret > 0 &&
	       (ret = mnl_socket_recvfrom(diag, buffer, DUMP_SIZE)) > 0)
		ret = mnl_cb_run(buffer, ret, 0, 0, on_socket, context);
	return ret < 0 ?
		       rg_set_system_error("cannot list the TCP connections") :
		       context->ret;
}

int connections_visit(int (*visit)(void *user_data, const struct connection *),
		      void *user_data)
{
	struct mnl_socket *diag =
		mnl_socket_open2(NETLINK_SOCK_DIAG, SOCK_CLOEXEC);
	rg_autofree struct dump_context *context = rg_zalloc(sizeof(*context));
	int ret;

	if (!diag)
		return rg_set_system_error("cannot list the TCP connections");
	context->visit = visit;
	context->user_data = user_data;
	/* Listeners first: their ports identify the inbound connections. */
	ret = dump_sockets(diag, AF_INET, TCP_LISTEN, context);
	ret = ret ?: dump_sockets(diag, AF_INET6, TCP_LISTEN, context);
	ret = ret ?: dump_sockets(diag, AF_INET, TCP_ESTABLISHED, context);
	ret = ret ?: dump_sockets(diag, AF_INET6, TCP_ESTABLISHED, context);
	mnl_socket_close(diag);
	return ret;
}
