/* SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause */
/* The netlink family and the socket options. See Documentation/netlink.rst. */
#ifndef _UAPI_RELGATE_H
#define _UAPI_RELGATE_H

#include <linux/types.h>

#define RELGATE_FAMILY_NAME "relgate"
#define RELGATE_FAMILY_VERSION 1

#define RELGATE_GROUP_STATE "state"
#define RELGATE_GROUP_VERDICTS "verdicts"

/*
 * The seal extends this PCR once. The SHA-256 bank gets the policy's digest;
 * any other bank gets the same bytes, truncated or zero-padded to its size.
 */
#define RELGATE_SEAL_PCR 13

#define RELGATE_DIGEST_SIZE 32
#define RELGATE_COMM_SIZE 16
#define RELGATE_PATH_SIZE 256 /* of a cgroup's path, with its NUL */

#define RELGATE_MAX_REQUESTS 16384 /* past it: EMFILE */
#define RELGATE_MAX_GRANTS 131072 /* idle sockets too; past it: ENOSPC */
#define RELGATE_MAX_RULES 4096 /* past it: E2BIG */
#define RELGATE_MAX_LIFETIME_MS (24 * 60 * 60 * 1000) /* past it: ERANGE */
#define RELGATE_MAX_LINKS 64

/* The agent lives in /relgate/PROCESS, each app in /relgate/sandboxes/ANY. */
#define RELGATE_CGROUP_AGENT "relgate"
#define RELGATE_CGROUP_SANDBOXES "sandboxes"
#define RELGATE_SANDBOX_LEVEL 3

enum relgate_state {
	RELGATE_STATE_OFF,
	RELGATE_STATE_OBSERVE,
	RELGATE_STATE_ENFORCE,
	RELGATE_STATE_SEALED,
};

enum relgate_role {
	RELGATE_ROLE_WORKER,
	RELGATE_ROLE_PROXY,
};

/* The purpose of a grant, which determines the process that may request it. */
enum relgate_class {
	RELGATE_CLASS_LOOKUP, /* callout: UDP or TCP */
	RELGATE_CLASS_TOOL, /* callout: TCP */
	RELGATE_CLASS_WORKER, /* dispatch: TCP, with a bundle's digest */
	RELGATE_CLASS_MEMBER, /* the same, on a worker, for no request */
};

/* The processes that the monitor registers, and that may then get grants. */
enum relgate_party {
	RELGATE_PARTY_CALLOUT,
	RELGATE_PARTY_DISPATCH,
};

enum relgate_verdict {
	RELGATE_VERDICT_DENIED,
	RELGATE_VERDICT_OBSERVED, /* accepted, but "enforce" would deny it */
	RELGATE_VERDICT_RULE,
	RELGATE_VERDICT_GRANTED,
};

/* Each is a u64 in RELGATE_A_COUNTERS, whose attribute type is this plus 1. */
enum relgate_counter {
	/* Gauges. */
	RELGATE_COUNTER_RULES,
	RELGATE_COUNTER_REQUESTS, /* open, or waiting for their last record */
	RELGATE_COUNTER_SOCKETS, /* leased or idle */
	RELGATE_COUNTER_DEVICES, /* hooked */
	RELGATE_COUNTER_RECORDERS, /* programs on the tracepoint: must be 1 */
	/* Since the module was loaded. */
	RELGATE_COUNTER_GRANTS,
	RELGATE_COUNTER_UNRECORDED, /* grants refused because no record was stored */
	RELGATE_COUNTER_ABORTED, /* connections reset with unacknowledged data */
	RELGATE_COUNTER_DENIED, /* packets */
	RELGATE_COUNTER_OBSERVED, /* packets */
	RELGATE_COUNTER_VERDICTS_LOST,
	RELGATE_COUNTERS
};

enum relgate_command {
	RELGATE_CMD_UNSPEC,
	RELGATE_CMD_GET_STATUS,
	RELGATE_CMD_GET_RULES,
	RELGATE_CMD_SET_POLICY,
	RELGATE_CMD_DOWN,
	RELGATE_CMD_SEAL,
	RELGATE_CMD_CLAIM,
	RELGATE_CMD_REGISTER,
	RELGATE_CMD_OPEN,
	RELGATE_CMD_CLOSE,
	RELGATE_CMD_STATE_NTF,
	RELGATE_CMD_VERDICT_NTF,
};

enum relgate_attribute {
	RELGATE_A_UNSPEC,
	/* A rule's attributes come first, to keep its parse table short. */
	RELGATE_A_ADDRESS, /* 16 bytes, IPv4 v4-mapped */
	RELGATE_A_PORT, /* u16, host order */
	RELGATE_A_PROTOCOL, /* u8: IPPROTO_* */
	RELGATE_A_PREFIX_LEN, /* u8: of the 128 bits */
	RELGATE_A_LISTEN, /* flag */
	RELGATE_A_CGROUP, /* string: a path below the cgroup2 root */

	RELGATE_A_REQUEST, /* u64 */
	RELGATE_A_DIGEST, /* RELGATE_DIGEST_SIZE bytes */
	RELGATE_A_STATE, /* u8: enum relgate_state */
	RELGATE_A_ROLE, /* u8: enum relgate_role */
	RELGATE_A_RULE, /* nest, repeated */
	RELGATE_A_PARTY, /* u8: enum relgate_party */
	RELGATE_A_PID, /* u32 */
	RELGATE_A_CGROUP_FD, /* u32 */
	RELGATE_A_LINK_FD, /* u32, repeated */
	RELGATE_A_DRY_RUN, /* flag */
	RELGATE_A_COUNTERS, /* nest */
	RELGATE_A_MONITOR_PID, /* u32 */
	RELGATE_A_CALLOUT_PID, /* u32 */
	RELGATE_A_DISPATCH_PID, /* u32 */
	RELGATE_A_BYPASS, /* string: what could carry a packet past the gate */
	RELGATE_A_VERDICT, /* u8: enum relgate_verdict */
	RELGATE_A_LOCAL_PORT, /* u16, host order */
	RELGATE_A_ETHERTYPE, /* u16, host order: of a frame that is not IP */
	RELGATE_A_COMM, /* string */
	RELGATE_A_COUNT, /* u32 */
	RELGATE_A_PAD,

	__RELGATE_A_MAX,
	RELGATE_A_MAX = __RELGATE_A_MAX - 1
};

/* For setsockopt() at the level IPPROTO_IP, on an IPv6 socket too. */
enum relgate_socket_option {
	RELGATE_SO_GRANT = 0x5247, /* struct relgate_lease */
	RELGATE_SO_RELEASE, /* no value */
};

/*
 * The value of RELGATE_SO_GRANT. Members that a class does not use must be 0.
 */
struct relgate_lease {
	__u64 request; /* not for a member */
	__u32 lifetime_ms; /* not for a member */
	__u16 port; /* host order */
	__u8 class; /* enum relgate_class */
	__u8 reserved;
	__u8 address[16]; /* IPv4 v4-mapped */
	__u8 bundle_digest[RELGATE_DIGEST_SIZE]; /* for a worker or member */
};

#endif
