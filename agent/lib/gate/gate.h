/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The client side of the module's netlink family and socket options. A failed
 * call leaves the kernel's extended ack, if any, in rg_get_error().
 * Documentation/netlink.rst lists who may send each command, and every errno.
 */
#ifndef RELGATE_GATE_H
#define RELGATE_GATE_H

#include <uapi/relgate.h>

#include "lib/policy/policy.h"

struct rg_gate;

/**
 * rg_gate_open() - connect to the module
 * @gate: receives the connection, to be freed with rg_gate_close()
 *
 * Return: 0, -ENOENT if the module is not loaded, -EPROTO if it has another
 * family version, or a socket's errno.
 */
int rg_gate_open(struct rg_gate **gate);

/**
 * rg_gate_close() - close a connection to the module
 * @gate: the connection, or NULL
 */
void rg_gate_close(struct rg_gate *gate);

struct rg_gate_status {
	enum relgate_state state;
	enum relgate_role role;
	uint8_t policy_digest[RG_DIGEST_SIZE];
	uint64_t counters[RELGATE_COUNTERS];
	uint32_t monitor_pid; /* each is 0 if there is none */
	uint32_t callout_pid;
	uint32_t dispatch_pid;
	/* A device and what on it could bypass the gate, or "". */
	char bypass[128];
};

/**
 * rg_state_get_name() - get the name of a state
 * @state: the state
 *
 * Return: a static string; "unknown" for an invalid value.
 */
const char *rg_state_get_name(enum relgate_state state);

/**
 * rg_verdict_get_name() - get the name of a verdict
 * @verdict: the verdict
 *
 * Return: a static string; "unknown" for an invalid value.
 */
const char *rg_verdict_get_name(enum relgate_verdict verdict);

/**
 * rg_counter_get_name() - get the JSON key of a counter
 * @counter: the counter
 *
 * Return: a static string; "unknown" for an invalid value.
 */
const char *rg_counter_get_name(enum relgate_counter counter);

/**
 * rg_gate_get_status() - read the state, digest, counters and pids
 * @gate: the connection
 * @status: output; its bypass is filled only with CAP_NET_ADMIN
 *
 * Return: 0 or a negative errno.
 */
int rg_gate_get_status(struct rg_gate *gate, struct rg_gate_status *status);

/**
 * rg_gate_dump_rules() - visit the rules in force, in the order they were set
 * @gate: the connection
 * @handle: called for each rule, which is valid only during the call
 * @user_data: the first argument of @handle
 *
 * Return: 0, -EAGAIN if the policy changed during the dump, or another negative
 * errno.
 */
int rg_gate_dump_rules(struct rg_gate *gate,
		       void (*handle)(void *user_data, const struct rg_rule *),
		       void *user_data);

/**
 * rg_gate_set_policy() - replace state, role, digest and rules atomically
 * @gate: the connection
 * @policy: the policy
 * @observe: report what the policy would deny, instead of denying it
 *
 * Return: 0, -ENAMETOOLONG for a rule's cgroup path, -EROFS once sealed, or
 * another errno of SET_POLICY.
 */
int rg_gate_set_policy(struct rg_gate *gate, const struct rg_policy *policy,
		       bool observe);

/**
 * rg_gate_down() - turn the gate off
 * @gate: the connection
 *
 * Return: 0, -EPERM without CAP_NET_ADMIN, or -EROFS once sealed.
 */
int rg_gate_down(struct rg_gate *gate);

/**
 * rg_gate_seal() - check the node, lock the kernel down, and seal the gate
 * @gate: the connection
 *
 * Return: 0, -EROFS if already sealed, -EBUSY if something could bypass the
 * gate or leak memory, or another negative errno. The message names the
 * obstacle.
 */
int rg_gate_seal(struct rg_gate *gate);

/**
 * rg_seal_check_kernel() - check the settings and modules that block a seal
 *
 * relgate-audit repeats this check on a sealed node.
 *
 * Return: 0, -EBUSY, or -EOPNOTSUPP without the lockdown LSM.
 */
int rg_seal_check_kernel(void);

/**
 * rg_seal_tolerates() - check whether a foreign BPF program allows a seal
 * @type: its enum bpf_prog_type
 *
 * Return: true for the types that systemd loads. The others could redirect
 * packets or read memory.
 */
bool rg_seal_tolerates(unsigned int type);

/**
 * rg_gate_claim() - become the monitor, whose requests close when it exits
 * @gate: the connection
 *
 * Return: 0, -EBUSY if another monitor is alive, or another errno of CLAIM.
 */
int rg_gate_claim(struct rg_gate *gate);

/**
 * rg_gate_register() - name the only process that may get certain grants
 * @gate: the monitor's connection
 * @process: callout or dispatch
 * @pidfd: the caller or its child; not consumed
 *
 * After its first grant, that process can neither fork nor exec.
 *
 * Return: 0, -ESRCH if it has exited, or an errno of REGISTER.
 */
int rg_gate_register(struct rg_gate *gate, enum relgate_party process,
		     int pidfd);

/**
 * rg_gate_request_open() - open a request in the kernel
 * @gate: the monitor's connection
 * @cgroup_fd: the sandbox whose denials belong to the request, or -1
 * @id: receives the request's id
 *
 * Return: 0, or an errno of OPEN.
 */
int rg_gate_request_open(struct rg_gate *gate, int cgroup_fd, uint64_t *id);

/**
 * rg_gate_request_close() - close a request, and end its leases at once
 * @gate: the monitor's connection
 * @id: the request
 *
 * This does not wait for the CLOSED record, which reaches the ring later.
 *
 * Return: 0, or -ESRCH if the request is not open.
 */
int rg_gate_request_close(struct rg_gate *gate, uint64_t id);

struct rg_grant {
	uint64_t request;
	enum relgate_class class;
	int socket;
	struct rg_endpoint to;
	uint32_t lifetime_ms; /* at most RELGATE_MAX_LIFETIME_MS */
	const uint8_t
		*bundle_digest; /* for a worker or member; otherwise NULL */
};

/**
 * rg_gate_grant() - lease a socket to a request, for one destination
 * @grant: the socket, request and destination
 *
 * Call it before connect(), or on an idle connection to lease it again. During
 * a lease it renews that lease, without a new record. A socket keeps its first
 * destination for life, and must have no second descriptor.
 *
 * Return: 0, -ESRCH if the request is closed, -ENOBUFS if the ring is full and
 * the caller should retry, or another errno of GRANT.
 */
int rg_gate_grant(const struct rg_grant *grant);

/**
 * rg_gate_release() - end a lease, so that the socket can be pooled
 * @socket: a granted socket; one that is about to be closed needs no release
 *
 * Return: 0, -EBUSY if the socket had unacknowledged data and was aborted, or
 * another errno of RELEASE.
 */
int rg_gate_release(int socket);

/* The verdict on the packets of one flow, merged over a tenth of a second. */
struct rg_verdict {
	enum relgate_verdict verdict;
	uint32_t count;
	uint32_t pid; /* 0, with @comm "", if no task was sending */
	char comm[RELGATE_COMM_SIZE];
	char cgroup[RELGATE_PATH_SIZE]; /* "" without a local socket */
	uint16_t ethertype; /* 0 for IP; if not, the rest is zero */
	uint8_t protocol;
	struct rg_endpoint to;
	uint16_t local_port;
	bool listen; /* probably a reply, from @local_port */
};

/* Only the groups whose callback is set are subscribed to. */
struct rg_watch_ops {
	void (*state)(void *user_data, enum relgate_state state);
	/* Needs CAP_NET_ADMIN. Never called for a sandbox, or once sealed. */
	void (*verdict)(void *user_data, const struct rg_verdict *verdict);
};

struct rg_watch;

/**
 * rg_watch_open() - subscribe to the module's notifications
 * @watch: receives the subscription, to be freed with rg_watch_close()
 * @ops: the callbacks, which are copied
 * @user_data: their first argument
 *
 * To miss no state change, subscribe before reading the status.
 *
 * Return: 0, -EPERM for verdicts without privilege, or an error from
 * rg_gate_open().
 */
int rg_watch_open(struct rg_watch **watch, const struct rg_watch_ops *ops,
		  void *user_data);

/**
 * rg_watch_get_fd() - get the descriptor to poll
 * @watch: the subscription
 *
 * Return: a borrowed descriptor, readable while notifications are queued.
 */
int rg_watch_get_fd(const struct rg_watch *watch);

/**
 * rg_watch_drain() - run the callbacks for queued notifications
 * @watch: the subscription
 *
 * Does not block. Verdicts that a slow reader misses are counted in
 * RELGATE_COUNTER_VERDICTS_LOST.
 *
 * Return: 0, or the errno of recv().
 */
int rg_watch_drain(struct rg_watch *watch);

/**
 * rg_watch_close() - end a subscription
 * @watch: the subscription, or NULL
 */
void rg_watch_close(struct rg_watch *watch);

#endif
