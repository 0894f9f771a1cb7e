/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Declarations that the files of the module share.
 *
 * relgate_lock serializes every netlink command, socket option and work item
 * that changes state. It nests outside the RTNL and socket locks. The packet
 * path never takes it: the hooks read the policy and the grants under RCU.
 * Functions that take a struct genl_info are command handlers. They run in the
 * sender's context with relgate_lock held, and set the extended ack when they
 * fail.
 */
#ifndef _RELGATE_H
#define _RELGATE_H

#include <linux/cgroup.h>
#include <linux/in6.h>
#include <linux/mutex.h>
#include <linux/netfilter.h>
#include <linux/percpu.h>
#include <net/genetlink.h>
#include <net/sock.h>

#include <uapi/relgate.h>
#include <uapi/relgate_record.h>

/* Sets the extended ack of the command @info to @message; evaluates to @err. */
#define relgate_reject(info, err, message)       \
	({                                       \
		GENL_SET_ERR_MSG(info, message); \
		(err);                           \
	})

/* main.c */

struct relgate_counters {
	long values[RELGATE_COUNTERS];
};

extern struct mutex relgate_lock;
extern struct workqueue_struct *relgate_wq;
DECLARE_PER_CPU(struct relgate_counters, relgate_counters);

/**
 * relgate_counter_add() - adjust a counter on this CPU
 * @counter: the counter
 * @delta: the signed amount to add
 */
static inline void relgate_counter_add(enum relgate_counter counter, long delta)
{
	this_cpu_add(relgate_counters.values[counter], delta);
}

/**
 * relgate_counter_read() - sum a counter over all CPUs
 * @index: the counter
 *
 * Return: the sum, which may miss concurrent updates.
 */
u64 relgate_counter_read(enum relgate_counter index);

/* flow.c */

/**
 * struct relgate_flow - the header fields that decide a packet's verdict
 * @address: destination; IPv4 is v4-mapped
 * @local_address: source; IPv4 is v4-mapped
 * @port: destination port, in host order
 * @local_port: source port, in host order
 * @ethertype: in host order
 * @protocol: IPPROTO_*, after any IPv6 extension headers
 * @tcp_flags: TCPHDR_* bits
 * @icmp_type: ICMPv6 only
 * @has_valid_destination: well-formed IP whose @address is the final
 *   destination: no IPv4 option or IPv6 routing header can redirect it
 * @is_empty_segment: TCP with no payload and no IPv6 extension header
 * @is_fragment: any IP fragment
 * @is_later_fragment: a fragment after the first, which has no ports
 */
struct relgate_flow {
	struct in6_addr address;
	struct in6_addr local_address;
	u16 port;
	u16 local_port;
	u16 ethertype;
	u8 protocol;
	u8 tcp_flags;
	u8 icmp_type;
	bool has_valid_destination;
	bool is_empty_segment;
	bool is_fragment;
	bool is_later_fragment;
};

/**
 * relgate_flow_parse() - read a packet's headers
 * @flow: output; a field that the packet lacks is zero
 * @skb: the packet, which is untrusted
 * @has_link_header: whether @skb->data is at the link-layer header
 */
void relgate_flow_parse(struct relgate_flow *flow, const struct sk_buff *skb,
			bool has_link_header);

/**
 * relgate_flow_lookup_socket() - find the local TCP socket of a flow
 * @flow: an outbound flow
 * @dev: the output device
 *
 * Return: the socket that a reply would reach, to be released with
 * sock_gen_put(), or NULL.
 */
struct sock *relgate_flow_lookup_socket(const struct relgate_flow *flow,
					const struct net_device *dev);

/* policy.c */

/* Lets sockets in @cgroup reach @peer:@port, or with @listen serve on @port. */
struct relgate_rule {
	struct relgate_rule *next; /* in the same hash bucket */
	struct in6_addr peer;
	char *cgroup;
	u16 port;
	u8 prefix_len;
	u8 protocol;
	bool listen;
};

#define RELGATE_RULE_HASH_BITS 10

/* Immutable once published, except that the seal writes @state. */
struct relgate_policy {
	enum relgate_state state;
	enum relgate_role role;
	u8 digest[RELGATE_DIGEST_SIZE];
	unsigned int generation;
	unsigned int rule_count;
	struct relgate_rule *buckets[1 << RELGATE_RULE_HASH_BITS];
	struct relgate_rule rules[];
};

/* Never NULL: an empty policy in RELGATE_STATE_OFF while the gate is off. */
extern struct relgate_policy __rcu *relgate_policy;

/**
 * relgate_policy_get() - get the current policy
 *
 * Context: under RCU or relgate_lock.
 * Return: the policy, valid until that lock is dropped.
 */
static inline struct relgate_policy *relgate_policy_get(void)
{
	return rcu_dereference_check(relgate_policy,
				     lockdep_is_held(&relgate_lock));
}

/**
 * relgate_get_state() - get the state of the gate
 *
 * Context: under RCU or relgate_lock.
 * Return: the current policy's state.
 */
static inline enum relgate_state relgate_get_state(void)
{
	return READ_ONCE(relgate_policy_get()->state);
}

extern const struct nla_policy relgate_rule_attrs[RELGATE_A_CGROUP + 1];

/**
 * relgate_policy_set() - handle RELGATE_CMD_SET_POLICY
 * @info: the command
 *
 * The first policy hooks every device and pins the module. After an error the
 * previous policy stays in force.
 *
 * Return: 0, -EINVAL or -ERANGE for a bad attribute or rule, -E2BIG above
 * RELGATE_MAX_RULES, -ENOMEM, or the error from relgate_devices_hook().
 */
int relgate_policy_set(struct genl_info *info);

/**
 * relgate_policy_down() - handle RELGATE_CMD_DOWN
 * @info: the command
 *
 * Return: 0, also if the gate is already off.
 */
int relgate_policy_down(struct genl_info *info);

/**
 * relgate_policy_clear() - turn the gate off
 *
 * Closes all requests, drops all registrations and grants, and removes the
 * hooks. The caller holds relgate_lock.
 */
void relgate_policy_clear(void);

/**
 * relgate_rules_allow() - match a flow against the infrastructure rules
 * @flow: the outbound flow
 * @cgrp: the sending socket's cgroup, or NULL to match any cgroup
 *
 * Context: under RCU.
 * Return: true if a rule allows @flow.
 */
bool relgate_rules_allow(const struct relgate_flow *flow, struct cgroup *cgrp);

/**
 * relgate_cgroup_is_within() - test a cgroup against a path
 * @cgrp: a cgroup2 cgroup
 * @path: an absolute path below the cgroup2 root
 *
 * Comparing names lets a rule apply to a unit that starts later or restarts.
 * The names are stable: a cgroup2 directory cannot be renamed, and keeps its
 * name while a socket references it.
 *
 * Return: true if @cgrp is @path or a descendant of it.
 */
bool relgate_cgroup_is_within(struct cgroup *cgrp, const char *path);

/**
 * relgate_sock_get_cgroup() - get the cgroup of a socket
 * @sk: a full socket
 *
 * Return: the cgroup of the task that created @sk, borrowed from @sk.
 */
static inline struct cgroup *relgate_sock_get_cgroup(struct sock *sk)
{
	return sock_cgroup_ptr(&sk->sk_cgrp_data);
}

#define RELGATE_AGENT_PATH "/" RELGATE_CGROUP_AGENT
#define RELGATE_SANDBOXES_PATH RELGATE_AGENT_PATH "/" RELGATE_CGROUP_SANDBOXES

/* registration.c */

/* A process index is an enum relgate_party, or this value for the monitor. */
#define RELGATE_PROCESS_MONITOR (RELGATE_PARTY_DISPATCH + 1)

/**
 * relgate_process_claim_monitor() - handle RELGATE_CMD_CLAIM
 * @info: the command, whose sender becomes the monitor
 *
 * Return: 0, -EBUSY if another monitor is alive, or -EPERM if the node is
 * sealed and the sender is outside the agent's cgroup.
 */
int relgate_process_claim_monitor(struct genl_info *info);

/**
 * relgate_process_register() - handle RELGATE_CMD_REGISTER
 * @info: the command, which names callout or dispatch and its pid
 *
 * Return: 0, -EINVAL for a missing attribute, -EBUSY if a live process is
 * already registered, or -ECHILD if the pid is neither the sender nor its
 * child.
 */
int relgate_process_register(struct genl_info *info);

/**
 * relgate_process_is_current() - authorize the current task
 * @process: a process index
 *
 * Return: true if current belongs to the process registered as @process and, on
 * a sealed node, is in the agent's cgroup.
 */
bool relgate_process_is_current(unsigned int process);

/**
 * relgate_process_get_pid() - get the pid of a registered process
 * @process: a process index
 *
 * Return: the pid in the caller's namespace, or 0.
 */
pid_t relgate_process_get_pid(unsigned int process);

/**
 * relgate_processes_reap() - unregister the processes that have exited
 *
 * Revokes their grants. If the monitor has exited, this does what
 * relgate_processes_clear() does. The caller holds relgate_lock.
 */
void relgate_processes_reap(void);

/**
 * relgate_processes_clear() - unregister every process
 *
 * Revokes all grants and closes all requests. The caller holds relgate_lock.
 */
void relgate_processes_clear(void);

/* request.c */

/**
 * struct relgate_request - the unit under which grants are recorded
 * @by_id: in the table of open requests
 * @closing_node: in a list of closed requests, until the CLOSED record is
 *   written
 * @leases: the grants that are leased to the request
 * @id: unique while the module is loaded
 * @cgroup: the cgroup id of the request's sandbox, or 0
 * @grant_count: GRANT records written for the request
 */
struct relgate_request {
	struct hlist_node by_id;
	struct list_head closing_node;
	struct list_head leases;
	u64 id;
	u64 cgroup;
	u64 grant_count;
};

/**
 * relgate_request_open() - handle RELGATE_CMD_OPEN
 * @info: the command; the reply carries the new request's id
 *
 * Return: 0, -EMFILE at RELGATE_MAX_REQUESTS, -EBADF or -EINVAL if the cgroup
 * is not a sandbox, -ENOMEM, or an error from relgate_emit_event_checked() or
 * from sending the reply.
 */
int relgate_request_open(struct genl_info *info);

/**
 * relgate_request_close() - handle RELGATE_CMD_CLOSE
 * @info: the command
 *
 * The leases end before this returns. A work item writes the CLOSED record.
 *
 * Return: 0, -EINVAL without an id, or -ESRCH if the request is not open.
 */
int relgate_request_close(struct genl_info *info);

/**
 * relgate_request_find() - look up an open request
 * @id: the request's id
 *
 * Return: the request, valid while the caller holds relgate_lock, or NULL.
 */
struct relgate_request *relgate_request_find(u64 id);

/**
 * relgate_requests_close_all() - close every open request
 *
 * The caller holds relgate_lock.
 */
void relgate_requests_close_all(void);

/**
 * relgate_requests_exit() - free the closed requests at module exit
 *
 * The gate must be off, and relgate_lock not held.
 */
void relgate_requests_exit(void);

/* record.c */

/**
 * relgate_emit_event() - pass an event to the BPF recorder
 * @event: the event; its mark and record version are overwritten
 *
 * The recorder runs synchronously. The caller holds relgate_lock.
 *
 * Return: the recorder's mark, or RELGATE_MARK_NONE unless exactly one program
 * is attached.
 */
enum relgate_mark relgate_emit_event(struct relgate_event *event);

/**
 * relgate_emit_event_checked() - emit an event, and map its mark to an errno
 * @event: the event
 * @extack: receives the reason for a failure; may be NULL
 *
 * Return: 0 if the recorder handled @event, -ENOBUFS if its ring or a map is
 * full, -EEXIST if another request has the cgroup, or -ENXIO unless exactly one
 * program is attached.
 */
int relgate_emit_event_checked(struct relgate_event *event,
			       struct netlink_ext_ack *extack);

/**
 * relgate_emit_state() - publish the gate's state to the BPF programs
 * @state: the state that the LSM guards enforce from now on
 *
 * Return: as for relgate_emit_event().
 */
enum relgate_mark relgate_emit_state(enum relgate_state state);

/**
 * relgate_count_recorders() - count the programs on the tracepoint
 *
 * Return: the count. Grants are possible only while it is 1.
 */
unsigned int relgate_count_recorders(void);

/* gate.c */

/**
 * relgate_ip_hook() - refuse a packet early, at POST_ROUTING
 * @priv: unused
 * @skb: the packet
 * @state: netfilter's hook state
 *
 * Return: NF_ACCEPT, or NF_DROP_ERR(-ECONNREFUSED).
 */
unsigned int relgate_ip_hook(void *priv, struct sk_buff *skb,
			     const struct nf_hook_state *state);

/**
 * relgate_device_hook() - enforce the gate, at device egress
 * @priv: unused
 * @skb: the frame
 * @state: netfilter's hook state
 *
 * Return: NF_ACCEPT or NF_DROP.
 */
unsigned int relgate_device_hook(void *priv, struct sk_buff *skb,
				 const struct nf_hook_state *state);

/* device.c */

#define RELGATE_BYPASS_SIZE 64

/**
 * relgate_devices_hook() - hook all present and future devices but loopback
 *
 * Return: 0, or a negative errno with no device left hooked.
 */
int relgate_devices_hook(void);

/**
 * relgate_devices_unhook() - undo relgate_devices_hook()
 */
void relgate_devices_unhook(void);

/**
 * relgate_devices_find_bypass() - search for a path around the device hook
 * @text: receives the device's name and the cause, if one is found
 *
 * Context: takes the RTNL.
 * Return: true if a device in any namespace has such a path.
 */
bool relgate_devices_find_bypass(char text[RELGATE_BYPASS_SIZE]);

/* verdict.c */

/**
 * relgate_verdict_queue() - queue a verdict for the multicast group
 * @verdict: the verdict
 * @flow: the flow that it applies to
 * @sk: the sender; NULL if the packet is forwarded or the kernel's own
 * @dev: the output device; NULL for a grant
 * @packets: the amount to add to the flow's count
 *
 * Does nothing on a sealed node or for a sandbox's socket, since destinations
 * would reveal users' activity to the operator.
 *
 * Context: under RCU; does not sleep.
 */
void relgate_verdict_queue(enum relgate_verdict verdict,
			   const struct relgate_flow *flow, struct sock *sk,
			   const struct net_device *dev, unsigned int packets);

/**
 * relgate_verdicts_exit() - discard the queued verdicts at module exit
 */
void relgate_verdicts_exit(void);

/* seal.c */

/**
 * relgate_seal() - handle RELGATE_CMD_SEAL
 * @info: the command
 *
 * Return: 0, or an error that Documentation/netlink.rst lists. After -EIO the
 * node is frozen but not measured; after any other error it is unchanged.
 */
int relgate_seal(struct genl_info *info);

/**
 * relgate_seal_exit() - release what the seal holds, at a forced module exit
 */
void relgate_seal_exit(void);

/* sockopt.c */

extern struct nf_sockopt_ops relgate_sockopts;

/* netlink.c */

enum relgate_group {
	RELGATE_MCGRP_STATE,
	RELGATE_MCGRP_VERDICTS,
};

extern struct genl_family relgate_family;

/**
 * relgate_message_new() - allocate a message of the family
 * @info: the command to reply to, or NULL for a notification
 * @command: an enum relgate_command
 * @size: the bytes to reserve for attributes
 *
 * Return: the message, which the caller sends or frees, or NULL.
 */
struct sk_buff *relgate_message_new(const struct genl_info *info, u8 command,
				    size_t size);

/**
 * relgate_message_reply() - finish a message and send it as a reply
 * @msg: from relgate_message_new(); always consumed
 * @info: the command to reply to
 *
 * Return: 0, or the error from genlmsg_reply().
 */
int relgate_message_reply(struct sk_buff *msg, struct genl_info *info);

/**
 * relgate_message_multicast() - finish a message and send it to a group
 * @msg: from relgate_message_new(); always consumed
 * @group: the multicast group
 *
 * Return: 0, -ESRCH without listeners, or another negative errno.
 */
int relgate_message_multicast(struct sk_buff *msg, enum relgate_group group);

/**
 * relgate_notify_state() - multicast the current state
 *
 * If no message can be allocated, listeners get ENOBUFS and must query it.
 */
void relgate_notify_state(void);

#endif
