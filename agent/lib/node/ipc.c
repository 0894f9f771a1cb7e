// SPDX-License-Identifier: Apache-2.0
/* Typed messages and descriptors between the agent's processes. */
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ipc.h"

/* A queued message. @bytes is the type, in one byte, and then the fields. */
struct packet {
	STAILQ_ENTRY(packet) entry;
	struct rg_buf bytes;
	int fds[RG_IPC_MESSAGE_MAX_FDS];
	size_t fd_count;
};

struct rg_ipc {
	int fd;
	struct event *read_event;
	struct event *write_event;
	STAILQ_HEAD(, packet) queue;
	size_t queued_size;
	bool peek_once;
	void (*handler)(void *user_data, struct rg_ipc_message *message);
	void *user_data;
};

union control_buffer {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(RG_IPC_MESSAGE_MAX_FDS * sizeof(int))];
};

int rg_ipc_message_steal_fd(struct rg_ipc_message *message, size_t index)
{
	int fd = -1;

	if (index < message->fd_count) {
		fd = message->fds[index];
		message->fds[index] = -1;
	}
	return fd;
}

static void close_fds(int *fds, size_t count)
{
	for (size_t i = 0; i < count; i++)
		rg_closep(&fds[i]);
}

/*
 * Returns 0, -EAGAIN if no packet is queued, or another negative errno. The
 * caller closes the descriptors in @message even after an error.
 */
static int receive_message(int fd, int flags, struct rg_buf *bytes,
			   struct rg_ipc_message *message)
{
	union control_buffer control;
	struct iovec vector;
	struct msghdr header = {
		.msg_iov = &vector,
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};
	const struct cmsghdr *rights;
	ssize_t len = recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);

	if (len < 0)
		return -errno;
	if (!len || len > RG_IPC_MESSAGE_MAX + 1)
		return -EPIPE;
	vector = (struct iovec){ rg_buf_reserve(bytes, len), len };
	if (recvmsg(fd, &header, flags | MSG_CMSG_CLOEXEC | MSG_DONTWAIT) !=
	    len)
		return -EPIPE;

	rights = CMSG_FIRSTHDR(&header);
	if (rights && rights->cmsg_type == SCM_RIGHTS) {
		message->fd_count =
			(rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
		memcpy(message->fds, CMSG_DATA(rights),
		       message->fd_count * sizeof(int));
	}
	message->type = bytes->data[0];
	message->fields = RG_CBOR_READER(RG_SPAN(bytes->data + 1, len - 1));
	return header.msg_flags & MSG_CTRUNC ? -EMFILE : 0;
}

static void on_readable(evutil_socket_t fd, short events, void *user_data)
{
	rg_autobuf struct rg_buf bytes = { 0 };
	struct rg_ipc_message message = { 0 };
	struct rg_ipc *ipc = user_data;
	const int ret = receive_message(fd, ipc->peek_once ? MSG_PEEK : 0,
					&bytes, &message);

	if (!ret) {
		if (ipc->peek_once)
			event_del(ipc->read_event);
		ipc->handler(ipc->user_data, &message);
	} else if (ret != -EAGAIN) {
		event_del(ipc->read_event);
		ipc->handler(ipc->user_data, NULL);
	}
	close_fds(message.fds, message.fd_count);
}

static int send_packet(int fd, const struct packet *packet)
{
	const size_t fd_bytes = packet->fd_count * sizeof(int);
	struct iovec vector = { packet->bytes.data, packet->bytes.len };
	struct msghdr header = { .msg_iov = &vector, .msg_iovlen = 1 };
	union control_buffer control = { 0 };

	if (fd_bytes) {
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		control.header.cmsg_len = CMSG_LEN(fd_bytes);
		memcpy(control.bytes + CMSG_LEN(0), packet->fds, fd_bytes);
		header.msg_control = &control;
		header.msg_controllen = CMSG_SPACE(fd_bytes);
	}
	return sendmsg(fd, &header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? -errno :
								       0;
}

static void free_first_packet(struct rg_ipc *ipc)
{
	struct packet *packet = STAILQ_FIRST(&ipc->queue);

	STAILQ_REMOVE_HEAD(&ipc->queue, entry);
	ipc->queued_size -= packet->bytes.len;
	close_fds(packet->fds, packet->fd_count);
	rg_buf_free(&packet->bytes);
	free(packet);
}

static void on_writable(evutil_socket_t fd, short events, void *user_data)
{
	struct rg_ipc *ipc = user_data;

	while (!STAILQ_EMPTY(&ipc->queue)) {
		const int ret = send_packet(fd, STAILQ_FIRST(&ipc->queue));

		if (ret == -EAGAIN) {
			event_add(ipc->write_event, NULL);
			return;
		}
		/* No message may be skipped, so make both ends see EOF. */
		if (ret)
			shutdown(fd, SHUT_RDWR);
		free_first_packet(ipc);
	}
}

struct rg_ipc *rg_ipc_new(struct event_base *base, int fd,
			  void (*handler)(void *user_data,
					  struct rg_ipc_message *),
			  void *user_data)
{
	struct rg_ipc *ipc = rg_zalloc(sizeof(*ipc));

	/*
	 * An entire packet must fit into the send buffer. SO_SNDBUFFORCE needs
	 * root, which every caller still is.
	 */
	setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &(int){ RG_IPC_MESSAGE_MAX },
		   sizeof(int));
	ipc->fd = fd;
	ipc->handler = handler;
	ipc->user_data = user_data;
	STAILQ_INIT(&ipc->queue);
	ipc->read_event =
		event_new(base, fd, EV_READ | EV_PERSIST, on_readable, ipc);
	ipc->write_event = event_new(base, fd, EV_WRITE, on_writable, ipc);
	if (!ipc->read_event || !ipc->write_event ||
	    event_add(ipc->read_event, NULL))
		rg_die("cannot add IPC socket %d to the event loop", fd);
	return ipc;
}

void rg_ipc_peek_once(struct rg_ipc *ipc)
{
	ipc->peek_once = true;
}

void rg_ipc_send(struct rg_ipc *ipc, enum rg_ipc_message_type type,
		 struct rg_span fields, const int *fds, size_t fd_count)
{
	struct packet *packet = rg_zalloc(sizeof(*packet));
	const bool was_idle = STAILQ_EMPTY(&ipc->queue);

	rg_buf_append(&packet->bytes, RG_SPAN(&(uint8_t){ type }, 1));
	rg_buf_append(&packet->bytes, fields);
	while (packet->fd_count < fd_count &&
	       packet->fd_count < RG_IPC_MESSAGE_MAX_FDS)
		packet->fds[packet->fd_count++] = *fds++;
	STAILQ_INSERT_TAIL(&ipc->queue, packet, entry);
	ipc->queued_size += packet->bytes.len;
	if (was_idle)
		on_writable(ipc->fd, EV_WRITE, ipc);
}

void rg_ipc_send_uint(struct rg_ipc *ipc, enum rg_ipc_message_type type,
		      uint64_t value)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_uint(&fields, value);
	rg_ipc_send(ipc, type, rg_buf_to_span(&fields), NULL, 0);
}

size_t rg_ipc_get_queued_size(const struct rg_ipc *ipc)
{
	return ipc->queued_size;
}

void rg_ipc_free(struct rg_ipc *ipc)
{
	if (!ipc)
		return;
	while (!STAILQ_EMPTY(&ipc->queue))
		free_first_packet(ipc);
	event_free(ipc->read_event);
	event_free(ipc->write_event);
	close(ipc->fd);
	free(ipc);
}
