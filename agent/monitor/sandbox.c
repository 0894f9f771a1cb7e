// SPDX-License-Identifier: Apache-2.0
/*
 * The monitor's side of a sandbox: its namespaces and the sockets inside them.
 * first_process.c continues after the fork.
 */
#include <fcntl.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "lib/net/stream.h"

#include "accelerator.h"
#include "listeners.h"
#include "monitor.h"
#include "socket_memory.h"
#include "statistics.h"

#define NAMESPACES                                                  \
	(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS | \
	 CLONE_NEWCGROUP)

#define MAX_UNUSED_NETWORKS 16
#define NETWORK_CLOSE_DELAY_MS 2000

static int node_network_fd = -1;
static int unused_network_fds[MAX_UNUSED_NETWORKS];
static unsigned int unused_network_count;
static struct event *close_timer;

static void close_unused_networks(evutil_socket_t fd, short events,
				  void *unused)
{
	evtimer_del(close_timer);
	while (unused_network_count)
		close(unused_network_fds[--unused_network_count]);
}

/*
 * The kernel walks all of the node's TCP tables once for each batch of network
 * namespaces that it frees, so unused namespaces are closed in batches. None is
 * ever reused.
 */
static void defer_network_close(int network_fd)
{
	if (!unused_network_count)
		rg_timer_set(close_timer, NETWORK_CLOSE_DELAY_MS);
	unused_network_fds[unused_network_count++] = network_fd;
	if (unused_network_count == MAX_UNUSED_NETWORKS)
		close_unused_networks(-1, EV_TIMEOUT, NULL);
}

int sandbox_init(void)
{
	close_timer = process_new_event(close_unused_networks, NULL);
	node_network_fd = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
	if (node_network_fd < 0)
		return rg_set_system_error(
			"cannot open the node's network namespace");
	return statistics_init() ?: sandbox_filter_compile();
}

void sandbox_close(struct sandbox *sandbox)
{
	if (sandbox->network_fd >= 0)
		defer_network_close(sandbox->network_fd);
	rg_closep(&sandbox->pidfd);
	rg_closep(&sandbox->app_socket);
	rg_closep(&sandbox->callout_listener);
	rg_closep(&sandbox->dispatch_listener);
}

static int listen_on_endpoint(const char *text, int *fd)
{
	struct rg_endpoint endpoint;

	*fd = rg_endpoint_parse(text, &endpoint) ?: rg_tcp_listen(&endpoint);
	return *fd < 0 ? *fd : 0;
}

static int open_sockets(struct sandbox *sandbox, const struct rg_app *app)
{
	struct ifreq loopback = { .ifr_name = "lo", .ifr_flags = IFF_UP };
	const struct rg_endpoint endpoint = process_get_app_endpoint();

	sandbox->app_socket = rg_tcp_create_socket(&endpoint);
	if (sandbox->app_socket < 0)
		return sandbox->app_socket;
	sandbox->network_fd = ioctl(sandbox->app_socket, SIOCGSKNS);
	if (sandbox->network_fd < 0 ||
	    ioctl(sandbox->app_socket, SIOCSIFFLAGS, &loopback))
		return rg_set_system_error(
			"cannot bring up a sandbox's loopback");
	if (current_process.policy->role != RG_ROLE_PROXY)
		return 0;
	if (listen_on_endpoint(SANDBOX_CALLOUT, &sandbox->callout_listener))
		return sandbox->callout_listener;
	if (!app || !app->workers.count)
		return 0;
	return listen_on_endpoint(SANDBOX_DISPATCH_ADDRESS ":80",
				  &sandbox->dispatch_listener);
}

static void restore_node_network(void)
{
	if (setns(node_network_fd, CLONE_NEWNET))
		rg_die("cannot return to the node's network namespace: %m");
}

/*
 * Runs before the fork, because on a sealed node the first process has no
 * standard error on which to report a refused device.
 */
static int check_devices(const struct rg_app *app)
{
	dev_t device_number;
	int ret = 0;

	for (size_t i = 0; !ret && i < app->devices.count; i++)
		ret = device_get_number(app->devices.items[i], &device_number);
	return ret;
}

/*
 * A socket stays in the network namespace in which it was created. So the
 * monitor enters a new one, creates the sockets that callout, dispatch and
 * front will use, forks, and returns to the node's namespace. The listeners
 * exist before the app does, and the sandbox never has a device but loopback.
 * clone3() creates the other namespaces and applies the cgroup atomically.
 */
int sandbox_start(struct sandbox *sandbox, const struct sandbox_config *config,
		  int cgroup_fd)
{
	const int ret = check_devices(config->limits);
	pid_t pid;

	if (ret)
		return ret;
	if (unshare(CLONE_NEWNET))
		return rg_set_system_error("cannot make a network namespace");
	pid = open_sockets(sandbox, config->app);
	if (!pid && config->prepare)
		pid = config->prepare();
	pid = pid ?: cgroup_fork(cgroup_fd, NAMESPACES, &sandbox->pidfd);
	if (!pid)
		sandbox_run_first_process(config);
	restore_node_network();
	return pid < 0 ? pid : 0;
}

uint64_t sandbox_count_unaccepted(const struct sandbox *sandbox)
{
	uint64_t count;

	if (setns(sandbox->network_fd, CLONE_NEWNET))
		return 0;
	count = socket_memory_count_unaccepted();
	restore_node_network();
	return count;
}

bool sandbox_is_listening(const struct sandbox *sandbox)
{
	const struct rg_endpoint app = process_get_app_endpoint();
	bool is_listening;

	if (setns(sandbox->network_fd, CLONE_NEWNET))
		return false;
	is_listening = listeners_match_endpoint(&app);
	restore_node_network();
	return is_listening;
}

int sandbox_create_app_socket(const struct sandbox *sandbox)
{
	const struct rg_endpoint app = process_get_app_endpoint();
	int fd;

	if (setns(sandbox->network_fd, CLONE_NEWNET))
		return rg_set_system_error(
			"cannot enter the backend's network namespace");
	fd = rg_tcp_create_socket(&app);
	restore_node_network();
	return fd;
}
