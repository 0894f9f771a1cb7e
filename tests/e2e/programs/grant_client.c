// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: grant_client ADDRESS:PORT PORTS COUNT CGROUP
 *
 * Replaces the whole agent. It loads the recorder with a one-page ring, which
 * it drains only after a grant fails with ENOBUFS. It cycles through PORTS
 * ports from PORT up, and calls connect() whether or not it got the grant,
 * until COUNT connections have succeeded. CGROUP is the request's sandbox.
 * It prints each grant record, denial record and refused grant with its port.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/pidfd.h>
#include <unistd.h>

#include "lib/gate/gate.h"
#include "lib/gate/recorder.h"

#include "tests/must.h"

#define LIFETIME_MS 600000
#define POLL_INTERVAL_US 10000
#define MAX_POLLS 6000

static bool request_closed;

static void print_record(void *context, const struct relgate_record *record)
{
	if (record->kind == RELGATE_RECORD_CLOSED)
		request_closed = true;
	else
		printf("%s %u\n",
		       record->kind == RELGATE_RECORD_GRANT ? "grant" :
							      "denial",
		       record->port);
}

static bool try_connect(struct rg_ring *ring, struct rg_grant *grant)
{
	const struct linger reset = { .l_onoff = 1 };
	rg_autoclose int fd = socket(AF_INET, SOCK_STREAM, 0);
	union rg_sockaddr address;
	const socklen_t size = rg_endpoint_to_sockaddr(&grant->to, &address);
	bool connected;
	int ret;

	grant->socket = fd;
	setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
	ret = rg_gate_grant(grant);
	connected = !connect(fd, &address.any, size);
	if (ret == -ENOBUFS) {
		printf("refusal %u\n", grant->to.port);
		ret = rg_ring_drain(ring);
	} else if (!ret && !connected) {
		rg_die("cannot connect under a grant: %m");
	}
	must(ret);
	return connected;
}

int main(int argc, char **argv)
{
	struct rg_grant grant = { .class = RELGATE_CLASS_TOOL,
				  .lifetime_ms = LIFETIME_MS };
	unsigned long first_port, port_count, count;
	struct rg_gate *gate;
	struct rg_ring *ring;

	if (argc != 5)
		rg_die("expected ADDRESS:PORT PORTS COUNT CGROUP");
	must(rg_endpoint_parse(argv[1], &grant.to));
	first_port = grant.to.port;
	port_count = strtoul(argv[2], NULL, 10) ?: 1;
	count = strtoul(argv[3], NULL, 10);

	must(rg_gate_open(&gate));
	must(rg_recorder_unload());
	must(rg_recorder_load_sized(getpagesize()));
	must(rg_ring_open(&ring, print_record, NULL));
	must(rg_gate_claim(gate));
	must(rg_gate_register(gate, RELGATE_PARTY_CALLOUT,
			      pidfd_open(getpid(), 0)));
	must(rg_gate_request_open(gate, open(argv[4], O_RDONLY),
				  &grant.request));
	while (count) {
		grant.to.port = first_port + count % port_count;
		count -= try_connect(ring, &grant);
	}
	must(rg_gate_request_close(gate, grant.request));
	for (int i = 0; !request_closed && i < MAX_POLLS; i++) {
		must(rg_ring_drain(ring));
		usleep(POLL_INTERVAL_US);
	}
	return !request_closed;
}
