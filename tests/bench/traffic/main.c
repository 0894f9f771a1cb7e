// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: traffic DEVICE ADDRESS:PORT [nflog | relgate POLICY]
 *
 * Executes each "VERB COUNT" line of standard input, then prints the number of
 * records read during that command. Exits if a packet is lost.
 */
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"

#include "traffic.h"

#define PACKET_BYTES 64

static const struct control *control = &(const struct control){ 0 };
static struct rg_endpoint server;
static unsigned int record_count;

static void read_records(void)
{
	if (control->read_records)
		record_count += control->read_records();
}

static int create_permitted_socket(int type, enum relgate_class class)
{
	const int fd = socket(AF_INET, type | SOCK_NONBLOCK, 0);

	if (fd < 0)
		rg_die("cannot create a socket: %m");
	if (control->permit)
		control->permit(fd, class, &server);
	return fd;
}

/* Closing the socket sends a reset, which avoids TIME_WAIT. */
static int connect_to_server(void)
{
	const struct linger reset = { .l_onoff = 1 };
	const int fd = create_permitted_socket(SOCK_STREAM, RELGATE_CLASS_TOOL);
	union rg_sockaddr address;
	const socklen_t size = rg_endpoint_to_sockaddr(&server, &address);

	setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
	if (connect(fd, &address.any, size) && errno != EINPROGRESS)
		rg_die("cannot connect: %m");
	if (tun_peer_acknowledge() != 1)
		rg_die("a SYN was lost");
	return fd;
}

static void send_packets(unsigned int count)
{
	static const char payload[PACKET_BYTES];
	rg_autoclose int fd = connect_to_server();

	while (count--)
		if (send(fd, payload, sizeof(payload), MSG_NOSIGNAL) < 0 ||
		    tun_peer_acknowledge() != 1)
			rg_die("a packet was lost");
}

static void make_connections(unsigned int count)
{
	while (count--) {
		close(connect_to_server());
		if (count % BATCH_SIZE)
			continue;
		if (control->revoke)
			control->revoke();
		read_records();
	}
}

/* The sockets stay open until the process ends. */
static void hold_grants(unsigned int count)
{
	while (count--) {
		create_permitted_socket(SOCK_DGRAM, RELGATE_CLASS_LOOKUP);
		if (!(count % BATCH_SIZE))
			read_records();
	}
}

static void execute_command(char *line)
{
	const char *verb = strsep(&line, " ");
	uint64_t count;

	must(rg_parse_uint(rg_span_from_str(strsep(&line, "\n") ?: ""),
			   UINT32_MAX, &count));
	record_count = 0;
	if (!strcmp(verb, "packets"))
		send_packets(count);
	else if (!strcmp(verb, "connections"))
		make_connections(count);
	else if (!strcmp(verb, "hold"))
		hold_grants(count);
	else
		rg_die("expected packets, connections or hold");
	read_records();
	printf("%u\n", record_count);
	fflush(stdout);
}

int main(int argc, char **argv)
{
	char line[64];

	if (argc < 3)
		rg_die("expected DEVICE ADDRESS:PORT [nflog | relgate POLICY]");
	tun_peer_open(argv[1]);
	must(rg_endpoint_parse(argv[2], &server));
	if (argc == 4)
		control = open_nflog_control();
	else if (argc == 5)
		control = open_relgate_control(argv[4]);
	while (fgets(line, sizeof(line), stdin))
		execute_command(line);
	return 0;
}
