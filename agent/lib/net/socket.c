// SPDX-License-Identifier: Apache-2.0
/* Creating, listening on and accepting non-blocking sockets. */
#include <limits.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "socket.h"

#define ACCEPTS_PER_EVENT 256
#define KEEPALIVE_SECONDS 15
#define PEER_TIMEOUT_MS (90 * 1000)

int rg_socket_fd_limit = INT_MAX;

static int enforce_fd_limit(int fd)
{
	if (fd < rg_socket_fd_limit)
		return fd;
	close(fd);
	errno = EMFILE;
	return -1;
}

int rg_socket_create(int family, int type)
{
	return enforce_fd_limit(
		socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof(value));
}

int rg_tcp_create_socket(const struct rg_endpoint *peer)
{
	const int family = IN6_IS_ADDR_V4MAPPED(&peer->address) ? AF_INET :
								  AF_INET6;
	const int fd = rg_socket_create(family, SOCK_STREAM);

	if (fd < 0)
		return rg_set_system_error("cannot create a TCP socket");
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	return fd;
}

void rg_tcp_enable_keepalive(int fd)
{
	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_SECONDS);
	set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_SECONDS);
	set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, PEER_TIMEOUT_MS);
}

int rg_tcp_listen(const struct rg_endpoint *local)
{
	struct rg_endpoint bound = *local;
	int fd = rg_tcp_create_socket(&bound);
	union rg_sockaddr address;
	socklen_t len;
	int ret;

	if (fd == -EAFNOSUPPORT && IN6_IS_ADDR_UNSPECIFIED(&local->address)) {
		rg_address_parse("0.0.0.0", &bound.address);
		fd = rg_tcp_create_socket(&bound);
	}
	if (fd < 0)
		return fd;
	len = rg_endpoint_to_sockaddr(&bound, &address);
	if (address.any.sa_family == AF_INET6)
		set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (!bind(fd, &address.any, len) && !listen(fd, SOMAXCONN))
		return fd;
	ret = rg_set_system_error("cannot listen on %s",
				  rg_endpoint_format(RG_ADDRESS_TEXT, local));
	close(fd);
	return ret;
}

struct rg_listener {
	struct event *event;
	struct event *retry_timer;
	void (*on_accept)(void *user_data, int fd);
	void *user_data;
};

void rg_listener_poll(struct rg_listener *listener)
{
	static const struct timeval retry_delay = { .tv_usec = 100 * 1000 };
	const int listen_fd = event_get_fd(listener->event);

	for (int i = 0; i < ACCEPTS_PER_EVENT; i++) {
		const int fd = enforce_fd_limit(accept4(
			listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));

		if (fd >= 0) {
			listener->on_accept(listener->user_data, fd);
		} else if (errno == EAGAIN) {
			return;
		} else if (errno != ECONNABORTED) {
			/* Probably out of descriptors: avoid a busy loop. */
			event_del(listener->event);
			evtimer_add(listener->retry_timer, &retry_delay);
			return;
		}
	}
}

static void on_connection(evutil_socket_t fd, short events, void *listener)
{
	rg_listener_poll(listener);
}

static void on_retry(evutil_socket_t fd, short events, void *arg)
{
	const struct rg_listener *listener = arg;

	event_add(listener->event, NULL);
}

struct rg_listener *rg_listener_new(struct event_base *base, int fd,
				    void (*on_accept)(void *user_data, int fd),
				    void *user_data)
{
	struct rg_listener *listener = rg_zalloc(sizeof(*listener));

	listener->on_accept = on_accept;
	listener->user_data = user_data;
	listener->event = event_new(base, fd, EV_READ | EV_PERSIST,
				    on_connection, listener);
	listener->retry_timer = evtimer_new(base, on_retry, listener);
	if (!listener->event || !listener->retry_timer ||
	    event_add(listener->event, NULL))
		rg_die("cannot add listener %d to the event loop", fd);
	return listener;
}

void rg_listener_free(struct rg_listener *listener)
{
	int fd;

	if (!listener)
		return;
	fd = event_get_fd(listener->event);
	event_free(listener->event);
	event_free(listener->retry_timer);
	close(fd);
	free(listener);
}
