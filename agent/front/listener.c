// SPDX-License-Identifier: Apache-2.0
/* front's two TCP listeners: the request port and the metrics port. */
#include <unistd.h>

#include "activity.h"
#include "common/process.h"
#include "connection.h"
#include "listener.h"

/*
 * Hard limit at accept(). It includes idle connections, which never get the
 * 503 that router.c sends at its lower limit.
 */
#define HARD_CONNECTION_LIMIT 16384

/* -1 if the policy names no such port. */
static int request_listen_fd, metrics_listen_fd;

static int open_listen_socket(uint16_t port)
{
	int fd;

	if (!port)
		return -1;
	fd = rg_tcp_listen(&(struct rg_endpoint){ .port = port });
	if (fd < 0)
		rg_die("%s", rg_get_error());
	rg_tcp_enable_keepalive(fd);
	return fd;
}

/*
 * Without a free descriptor, front could not receive a sandbox from the
 * monitor, and that failure would stop the agent.
 */
static void accept_or_close(int fd, enum connection_type type)
{
	if (activity.connection_count < HARD_CONNECTION_LIMIT) {
		connection_new_http(fd, type);
		return;
	}
	refusal_record(REFUSAL_CONNECTIONS);
	close(fd);
}

static void on_request_port_accept(void *user_data, int fd)
{
	accept_or_close(fd, CONNECTION_TYPE_UNKNOWN);
}

static void on_metrics_port_accept(void *user_data, int fd)
{
	accept_or_close(fd, CONNECTION_TYPE_METRICS);
}

void listener_init(void)
{
	request_listen_fd = open_listen_socket(current_process.policy->listen);
	metrics_listen_fd = open_listen_socket(current_process.policy->metrics);
}

void listener_start(void)
{
	if (request_listen_fd >= 0)
		rg_listener_new(current_process.base, request_listen_fd,
				on_request_port_accept, NULL);
	if (metrics_listen_fd >= 0)
		rg_listener_new(current_process.base, metrics_listen_fd,
				on_metrics_port_accept, NULL);
}
