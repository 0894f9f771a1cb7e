/* SPDX-License-Identifier: Apache-2.0 */
/* The boot steps of a node image that have their own source files. */
#ifndef INIT_INIT_H
#define INIT_INIT_H

#include <net/if.h>
#include <netinet/in.h>

#include "lib/node/layout.h"

/* Drivers probe asynchronously, so init polls for disks and network devices. */
#define DEVICE_POLL_INTERVAL_US 20000
#define DEVICE_TIMEOUT_SECONDS 30

/**
 * volume_mount() - mount a volume through dm-verity below RG_LAYOUT_NEW_ROOT
 * @volume: the volume, from the kernel command line
 * @index: its index there; 0 is the root, which must be mounted first
 *
 * Waits up to DEVICE_TIMEOUT_SECONDS for the partition. A failure is not
 * undone, because it ends the boot.
 *
 * Return: 0, -ENOTDIR for an invalid mount point, -ENODEV if no partition is
 * found, or the negative errno of mapping, mounting or checking the volume.
 */
int volume_mount(const struct rg_volume *volume, unsigned int index);

/* Mounted over /etc/resolv.conf. */
#define RESOLV_CONF "/run/resolv.conf"
#define LEASE_RESOLVERS_MAX 3

/* The message from a DHCP client to init. A zero address ends the lease. */
struct lease {
	char device[IF_NAMESIZE];
	struct in_addr address;
	struct in_addr mask;
	struct in_addr router;
	struct in_addr resolvers[LEASE_RESOLVERS_MAX];
	uint16_t mtu; /* 0 leaves the MTU unchanged */
};

/**
 * dhcp_run_client() - drop root, then acquire and renew leases forever
 * @device: the Ethernet device's name
 * @lease_fd: a pipe that receives a &struct lease at each change
 */
_Noreturn void dhcp_run_client(const char *device, int lease_fd);

/**
 * network_run() - run a DHCP client for each Ethernet device and apply leases
 * @cgroup: the clients' cgroup, which the policy allows to send DHCP; a path
 *   below RG_CGROUP_MOUNT that starts with "/"
 *
 * Return: only on failure: -ENODEV if no device appears, -EPIPE once all
 * clients have exited, or the negative errno of a setup step.
 */
int network_run(const char *cgroup);

#endif
