/* SPDX-License-Identifier: Apache-2.0 */
/* Generates packets and connections under one egress control, or none. */
#ifndef BENCH_TRAFFIC_H
#define BENCH_TRAFFIC_H

#include "lib/gate/gate.h"

#include "tests/must.h"

/* The number of connections between reads of the records. */
#define BATCH_SIZE 64

/* An egress control's userspace operations. Any of them may be NULL. */
struct control {
	void (*permit)(int socket, enum relgate_class class,
		       const struct rg_endpoint *destination);
	/* Revokes everything that @permit allowed. */
	void (*revoke)(void);
	/* Reads pending records; returns the number for connections. */
	unsigned int (*read_records)(void);
};

const struct control *open_relgate_control(const char *policy_path);
const struct control *open_nflog_control(void);

/* Attaches the server to a tun device, so its ACKs bypass every control. */
void tun_peer_open(const char *device);
/* Acknowledges pending segments. Returns the number with a SYN or data. */
unsigned int tun_peer_acknowledge(void);

#endif
