// SPDX-License-Identifier: Apache-2.0
/* Brings the devices up and applies the leases that DHCP clients obtain. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if_arp.h>
#include <net/route.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "lib/fs/file.h"
#include "lib/node/ipc.h"

#include "init.h"

static int ioctl_fd;

static struct ifreq create_ifreq(const char *device)
{
	struct ifreq request = { 0 };

	snprintf(request.ifr_name, sizeof(request.ifr_name), "%.*s",
		 IF_NAMESIZE - 1, device);
	return request;
}

static struct sockaddr to_sockaddr(struct in_addr address)
{
	const struct sockaddr_in ipv4 = { .sin_family = AF_INET,
					  .sin_addr = address };
	struct sockaddr generic;

	memcpy(&generic, &ipv4, sizeof(generic));
	return generic;
}

static int bring_device_up(const char *device)
{
	struct ifreq request = create_ifreq(device);

	if (!ioctl(ioctl_fd, SIOCGIFFLAGS, &request)) {
		request.ifr_flags |= IFF_UP;
		if (!ioctl(ioctl_fd, SIOCSIFFLAGS, &request))
			return 0;
	}
	return rg_set_system_error("cannot bring %s up", device);
}

static int set_address(const char *device, unsigned long command,
		       struct in_addr address)
{
	struct ifreq request = create_ifreq(device);

	request.ifr_addr = to_sockaddr(address);
	if (ioctl(ioctl_fd, command, &request))
		return rg_set_system_error(
			"cannot set the address or netmask %s",
			inet_ntoa(address));
	return 0;
}

static int set_mtu(const struct lease *lease)
{
	struct ifreq request = create_ifreq(lease->device);

	request.ifr_mtu = lease->mtu;
	if (lease->mtu && ioctl(ioctl_fd, SIOCSIFMTU, &request))
		return rg_set_system_error("cannot set the MTU to %u",
					   lease->mtu);
	return 0;
}

static int add_routes(struct lease *lease)
{
	const struct sockaddr any = to_sockaddr((struct in_addr){ 0 });
	/* Cloud networks lease a /32, so the router needs a host route. */
	struct rtentry router = { .rt_dst = to_sockaddr(lease->router),
				  .rt_flags = RTF_UP | RTF_HOST,
				  .rt_dev = lease->device };
	struct rtentry default_route = { .rt_dst = any,
					 .rt_genmask = any,
					 .rt_gateway =
						 to_sockaddr(lease->router),
					 .rt_flags = RTF_UP | RTF_GATEWAY,
					 .rt_dev = lease->device };

	if (lease->router.s_addr &&
	    (ioctl(ioctl_fd, SIOCADDRT, &router) ||
	     ioctl(ioctl_fd, SIOCADDRT, &default_route)))
		return rg_set_system_error("cannot add the default route");
	return 0;
}

/* Keeps the inode, because the file is the source of a bind mount. */
static int write_resolvers(const struct lease *lease)
{
	rg_autobuf struct rg_buf text = { 0 };

	for (size_t i = 0; i < LEASE_RESOLVERS_MAX; i++)
		if (lease->resolvers[i].s_addr)
			rg_buf_printf(&text, "nameserver %s\n",
				      inet_ntoa(lease->resolvers[i]));
	if (!text.len)
		return 0;
	if (truncate(RESOLV_CONF, 0))
		return rg_set_system_error("cannot write " RESOLV_CONF);
	return rg_file_write_attribute(RESOLV_CONF, rg_buf_to_str(&text));
}

static int apply_lease(struct lease *lease)
{
	/* Removing the old address also removes its routes. */
	int ret =
		set_address(lease->device, SIOCSIFADDR, (struct in_addr){ 0 });

	if (ret || !lease->address.s_addr)
		return ret;
	ret = set_address(lease->device, SIOCSIFADDR, lease->address);
	ret = ret ?: set_address(lease->device, SIOCSIFNETMASK, lease->mask);
	ret = ret ?: add_routes(lease);
	ret = ret ?: write_resolvers(lease);
	return ret ?: set_mtu(lease);
}

static bool is_ethernet(const char *device)
{
	struct ifreq request = create_ifreq(device);

	return !ioctl(ioctl_fd, SIOCGIFHWADDR, &request) &&
	       request.ifr_hwaddr.sa_family == ARPHRD_ETHER;
}

static int start_client(const char *device, const char *cgroup, int lease_fd)
{
	rg_autofree char *procs_path = rg_asprintf("%s/cgroup.procs", cgroup);
	const int ret = bring_device_up(device);
	pid_t child;

	if (ret)
		return ret;
	child = fork();
	if (child)
		return child < 0 ? rg_set_system_error(
					   "cannot fork a DHCP client for %s",
					   device) :
				   0;
	if (rg_file_write_attribute(procs_path, "0"))
		rg_die("%s", rg_get_error());
	dhcp_run_client(device, lease_fd);
}

/* Returns the number of clients started, or a negative errno. */
static int start_clients(const char *cgroup, int lease_fd)
{
	struct if_nameindex *devices = if_nameindex();
	int count = 0, ret = 0;

	if (!devices)
		return rg_set_system_error("cannot list the network devices");
	for (struct if_nameindex *device = devices; !ret && device->if_name;
	     device++) {
		if (!is_ethernet(device->if_name))
			continue;
		ret = start_client(device->if_name, cgroup, lease_fd);
		count++;
	}
	if_freenameindex(devices);
	return ret ?: count;
}

static int wait_and_start_clients(const char *cgroup, int lease_fd)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + DEVICE_TIMEOUT_SECONDS;

	while (rg_get_monotonic_seconds() <= deadline) {
		const int count = start_clients(cgroup, lease_fd);

		if (count)
			return count < 0 ? count : 0;
		usleep(DEVICE_POLL_INTERVAL_US);
	}
	return rg_set_error(
		-ENODEV,
		"no Ethernet device was found; name its driver with relgate-image build --module");
}

int network_run(const char *cgroup)
{
	rg_autofree char *directory = rg_asprintf(RG_CGROUP_MOUNT "%s", cgroup);
	struct lease lease;
	int lease_pipe[2], ret;

	/* From here on the kernel reaps the orphans. */
	signal(SIGCHLD, SIG_IGN);
	ioctl_fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (ioctl_fd < 0 || pipe2(lease_pipe, O_CLOEXEC | O_DIRECT))
		return rg_set_system_error("cannot set up the network");
	ret = bring_device_up("lo");
	ret = ret ?: rg_create_directory(directory, 0755);
	ret = ret ?: wait_and_start_clients(directory, lease_pipe[1]);
	if (ret)
		return ret;
	close(lease_pipe[1]);

	/* A lease is untrusted input, so an invalid one is only logged. */
	while (read(lease_pipe[0], &lease, sizeof(lease)) == sizeof(lease)) {
		lease.device[IF_NAMESIZE - 1] = '\0';
		if (apply_lease(&lease))
			rg_warn("%s: %s", lease.device, rg_get_error());
		else if (!lease.address.s_addr)
			rg_warn("%s has lost its lease", lease.device);
		else
			rg_warn("%s has the address %s", lease.device,
				inet_ntoa(lease.address));
	}
	return rg_set_error(-EPIPE, "all DHCP clients have exited");
}
