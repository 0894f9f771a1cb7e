// SPDX-License-Identifier: Apache-2.0
/* A DHCP client (RFC 2131) on a plain UDP socket, without privileges. */
#include <grp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "dhcp_message.h"

#define SERVER_PORT 67
#define CLIENT_PORT 68
#define INITIAL_TIMEOUT_MS 1000
#define MAX_TIMEOUT_MS 32000
#define NOBODY_ID 65534

struct client {
	const char *device;
	int socket;
	int lease_fd;
	struct dhcp_exchange exchange;
	struct lease current_lease;
};

static const struct in_addr broadcast_address = { INADDR_BROADCAST };

static int64_t get_boottime_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void send_message(const struct client *client, uint8_t type,
			 const struct dhcp_reply *selected_reply,
			 struct in_addr destination)
{
	const struct sockaddr_in server = { .sin_family = AF_INET,
					    .sin_port = htons(SERVER_PORT),
					    .sin_addr = destination };
	uint8_t packet[DHCP_REQUEST_SIZE];

	dhcp_encode_request(packet, &client->exchange, type,
			    client->current_lease.address, selected_reply);
	/* An error, such as no carrier yet, is handled as packet loss. */
	sendto(client->socket, packet, sizeof(packet), 0,
	       (const struct sockaddr *)&server, sizeof(server));
}

static bool receive_reply(const struct client *client, struct dhcp_reply *reply)
{
	uint8_t packet[DHCP_REPLY_MAX];
	const ssize_t len =
		recv(client->socket, packet, sizeof(packet), MSG_DONTWAIT);

	return len > 0 &&
	       dhcp_parse_reply(RG_SPAN(packet, len), &client->exchange, reply);
}

/*
 * Waits for a reply of @type. A NAK also ends a wait for DHCP_ACK. Returns
 * false at @deadline_ms.
 */
static bool wait_for_reply(const struct client *client, uint8_t type,
			   int64_t deadline_ms, struct dhcp_reply *reply)
{
	struct pollfd readable = { .fd = client->socket, .events = POLLIN };
	int64_t remaining_ms;

	while ((remaining_ms = deadline_ms - get_boottime_ms()) > 0)
		if (poll(&readable, 1, MIN(remaining_ms, INT32_MAX)) > 0 &&
		    receive_reply(client, reply) &&
		    (reply->type == type ||
		     (type == DHCP_ACK && reply->type == DHCP_NAK)))
			return true;
	return false;
}

static void start_exchange(struct client *client)
{
	uint32_t *xid = &client->exchange.xid;

	if (getrandom(xid, sizeof(*xid), 0) < 0)
		rg_die("cannot get random bytes: %m");
}

/*
 * Sends @lease to init if it has changed. The comparison skips the padding
 * after the last member, mtu.
 */
static void report_lease(struct client *client, struct lease lease)
{
	snprintf(lease.device, sizeof(lease.device), "%s", client->device);
	if (!memcmp(&lease, &client->current_lease,
		    offsetof(struct lease, mtu)) &&
	    lease.mtu == client->current_lease.mtu)
		return;
	client->current_lease = lease;
	if (rg_write_all(client->lease_fd, RG_SPAN(&lease, sizeof(lease))))
		rg_die("%s", rg_get_error());
}

static void acquire_lease(struct client *client, struct dhcp_reply *ack)
{
	for (int timeout_ms = INITIAL_TIMEOUT_MS;;
	     timeout_ms = MIN(2 * timeout_ms, MAX_TIMEOUT_MS)) {
		struct dhcp_reply selected_reply;

		/*
		 * Retries keep the xid, so a late DHCPOFFER is still accepted.
		 */
		send_message(client, DHCP_DISCOVER, NULL, broadcast_address);
		if (!wait_for_reply(client, DHCP_OFFER,
				    get_boottime_ms() + timeout_ms,
				    &selected_reply))
			continue;
		send_message(client, DHCP_REQUEST, &selected_reply,
			     broadcast_address);
		if (!wait_for_reply(client, DHCP_ACK,
				    get_boottime_ms() + timeout_ms, ack))
			continue;
		if (ack->type == DHCP_ACK)
			return;
		/* After a NAK, wait before the next DHCPDISCOVER. */
		poll(NULL, 0, timeout_ms);
	}
}

/*
 * Unicast renewal from T1 (50% of the lease); broadcast from T2 (87.5%).
 * Returns true with @ack updated, or false after a NAK or expiry.
 */
static bool renew_lease(struct client *client, struct dhcp_reply *ack)
{
	const struct in_addr server = ack->server;
	const int64_t duration_ms = (int64_t)ack->lease_seconds * 1000;
	const int64_t expiry_ms = get_boottime_ms() + duration_ms;
	int64_t remaining_ms;

	sleep(ack->lease_seconds / 2);
	start_exchange(client);
	while ((remaining_ms = expiry_ms - get_boottime_ms()) > 0) {
		send_message(client, DHCP_REQUEST, NULL,
			     remaining_ms > duration_ms / 8 ?
				     server :
				     broadcast_address);
		if (wait_for_reply(client, DHCP_ACK,
				   get_boottime_ms() + MAX(remaining_ms / 2,
							   INITIAL_TIMEOUT_MS),
				   ack))
			return ack->type == DHCP_ACK;
	}
	return false;
}

static void open_socket(struct client *client)
{
	const struct sockaddr_in local = { .sin_family = AF_INET,
					   .sin_port = htons(CLIENT_PORT) };
	const int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	struct ifreq device = { 0 };
	const int enable = 1;

	snprintf(device.ifr_name, sizeof(device.ifr_name), "%s",
		 client->device);
	if (fd < 0 || ioctl(fd, SIOCGIFHWADDR, &device) ||
	    setsockopt(fd, SOL_SOCKET, SO_BROADCAST, &enable, sizeof(enable)) ||
	    setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, device.ifr_name,
		       sizeof(device.ifr_name)) ||
	    bind(fd, (const struct sockaddr *)&local, sizeof(local)))
		rg_die("cannot open a DHCP socket on %s: %m", client->device);
	memcpy(client->exchange.mac, device.ifr_hwaddr.sa_data, ETH_ALEN);
	client->socket = fd;
}

void dhcp_run_client(const char *device, int lease_fd)
{
	struct client client = { .device = device, .lease_fd = lease_fd };
	struct dhcp_reply ack;

	open_socket(&client);
	if (setgroups(0, NULL) || setgid(NOBODY_ID) || setuid(NOBODY_ID))
		rg_die("cannot change the DHCP client to uid %d: %m",
		       NOBODY_ID);
	for (;;) {
		start_exchange(&client);
		acquire_lease(&client, &ack);
		do
			report_lease(&client, ack.lease);
		while (renew_lease(&client, &ack));
		report_lease(&client, (struct lease){ 0 });
	}
}
