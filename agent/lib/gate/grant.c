// SPDX-License-Identifier: Apache-2.0
/* The gate's socket options, and what each of their errors means. */
#include <string.h>
#include <sys/socket.h>

#include "gate.h"

static const char *describe_errno(int error)
{
	switch (error) {
	case ENOPROTOOPT:
		return "the relgate module is not loaded, or the socket is in another network namespace";
	case ENETDOWN:
		return "the gate is off";
	case EPERM:
		return "the caller is not the process registered for the grant class";
	case EACCES:
		return "the node's role allows no grant of this class";
	case ESRCH:
		return "the request is not open";
	case ENXIO:
		return "no recorder is attached, or a second program is on its tracepoint";
	case ENOBUFS:
		return "the recorder's ring is full; retry";
	case ENOSPC:
		return "too many granted sockets";
	case EPROTOTYPE:
		return "the grant class does not allow the socket's type";
	case EISCONN:
		return "a socket is granted before it connects, and keeps its class and peer";
	case ETOOMANYREFS:
		return "the socket has a second descriptor";
	case EBUSY:
		return "another request holds the lease";
	case ECONNABORTED:
		return "the socket's last lease ended with unacknowledged data, or its process was unregistered";
	case ENOTCONN:
		return "the socket has had no grant";
	default:
		return strerror(error);
	}
}

int rg_gate_grant(const struct rg_grant *grant)
{
	struct relgate_lease lease = { .class = grant->class,
				       .port = grant->to.port };

	memcpy(lease.address, &grant->to.address, sizeof(lease.address));
	if (grant->class != RELGATE_CLASS_MEMBER) {
		lease.request = grant->request;
		lease.lifetime_ms = grant->lifetime_ms;
	}
	if (grant->bundle_digest)
		memcpy(lease.bundle_digest, grant->bundle_digest,
		       sizeof(lease.bundle_digest));
	if (setsockopt(grant->socket, IPPROTO_IP, RELGATE_SO_GRANT, &lease,
		       sizeof(lease)))
		return rg_set_error(-errno, "%s", describe_errno(errno));
	return 0;
}

int rg_gate_release(int socket)
{
	if (!setsockopt(socket, IPPROTO_IP, RELGATE_SO_RELEASE, NULL, 0))
		return 0;
	if (errno == EBUSY)
		return rg_set_error(
			-EBUSY,
			"RELGATE_SO_RELEASE: socket %d had unsent data and was aborted",
			socket);
	return rg_set_error(-errno, "%s", describe_errno(errno));
}
