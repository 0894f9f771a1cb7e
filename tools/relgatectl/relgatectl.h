/* SPDX-License-Identifier: Apache-2.0 */
/*
 * relgatectl's commands and their shared helpers. Every function that returns a
 * negative errno also sets rg_get_error().
 */
#ifndef RELGATECTL_H
#define RELGATECTL_H

#include <getopt.h>

#include "lib/cli/cli.h"
#include "lib/gate/gate.h"
#include "lib/node/ipc.h"

#define ADDRESS_BITS 128

/**
 * command_up() - enforce or observe a policy, and start the agent
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_up(int argc, char **argv);

/**
 * command_down() - stop the agent and, by default, remove the gate
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_down(int argc, char **argv);

/**
 * command_status() - print the gate's state, counters and rules
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_status(int argc, char **argv);

/**
 * command_monitor() - print verdicts until the gate is off
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_monitor(int argc, char **argv);

/**
 * command_seal() - seal the node until it reboots
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_seal(int argc, char **argv);

/**
 * command_policy() - dispatch "policy check", "explain" or "learn"
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_policy(int argc, char **argv);

/**
 * command_learn() - print a policy drafted from observe mode
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: an RG_EXIT_* status.
 */
int command_learn(int argc, char **argv);

/**
 * command_run() - run one command as one request
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 *
 * Return: the sandbox's exit status, 125 if the report is incomplete or cannot
 * be saved, or an RG_EXIT_* status if the request did not start.
 */
int command_run(int argc, char **argv);

extern const char up_help[], down_help[], status_help[], monitor_help[],
	seal_help[], learn_help[], run_help[];

/* main.c */

#define FLAG(name, variable)                      \
	{                                         \
		name, no_argument, &(variable), 1 \
	}

/**
 * parse_flags() - parse a command line whose options take no arguments
 * @argc: the number of arguments
 * @argv: the command's name and arguments
 * @flags: FLAG() entries, then a zeroed entry
 * @operand_count: the required number of operands, which start at argv[optind]
 *
 * Return: true, or false after printing the usage.
 */
bool parse_flags(int argc, char **argv, const struct option *flags,
		 int operand_count);

/**
 * escape_text() - make untrusted text safe for a terminal and valid in JSON
 * @text: the text
 *
 * Return: a string that the caller frees.
 */
char *escape_text(const char *text);

/* node.c */

/* Exclusive access to the gate, among relgatectl processes. */
struct node {
	int lock_fd;
	struct rg_gate *gate; /* NULL if the module is not loaded */
	struct rg_gate_status status; /* when the gate was opened */
};

#define auto_node RG_CLEANUP(node_release)

/**
 * node_acquire() - wait for the node's lock, and open the gate
 * @node: initialised even on failure, and always needs node_release()
 *
 * Blocks SIGHUP, SIGINT, SIGPIPE and SIGTERM for the rest of the process.
 *
 * Return: 0, also if the module is not loaded; -EPERM if the caller is not root
 * or the node is sealed; or the negative errno of locking or of querying the
 * gate.
 */
int node_acquire(struct node *node);

/**
 * node_release() - close the gate and release the lock
 * @node: from node_acquire()
 */
void node_release(struct node *node);

/**
 * node_load_module() - load relgate.ko and open the gate, unless it is open
 * @node: an acquired node
 *
 * Return: 0, -ENOENT if modprobe fails, or the negative errno of querying the
 * gate.
 */
int node_load_module(struct node *node);

/**
 * node_unload_module() - unload relgate.ko, if it is loaded
 * @node: an acquired node whose gate is off
 *
 * Return: 0, -EBUSY if the module stays in use, or the negative errno of
 * delete_module().
 */
int node_unload_module(struct node *node);

/**
 * node_remove_files() - remove RG_RUNTIME_DIRECTORY recursively
 *
 * This removes the lock file, so another relgatectl can proceed. Call it last.
 *
 * Return: 0, or the negative errno of a removal.
 */
int node_remove_files(void);

/* kernel.c */

/**
 * kernel_check() - check the kernel's version, mounts and features
 *
 * Return: 0, or -ENOSYS with an error that names the first missing requirement
 * and its fix.
 */
int kernel_check(void);

/* agent.c */

/**
 * daemon_start() - fork a detached process and wait until it is ready
 * @cgroup: the name of its cgroup below RG_CGROUP, created if necessary
 * @run: the child's body, which writes the line "ready" to @ready_fd and
 *   returns only on failure
 *
 * Return: 0, -ETIMEDOUT, -ECHILD with the child's error message, or the
 * negative errno of pipe() or fork().
 */
int daemon_start(const char *cgroup, int (*run)(int ready_fd));

/**
 * agent_start() - start relgated and wait until it is ready
 *
 * Return: as daemon_start().
 */
int agent_start(void);

/**
 * agent_stop() - kill the agent, its sandboxes and the observer
 *
 * The gate keeps its state and rules.
 *
 * Return: 0, or the negative errno of rg_cgroup_destroy().
 */
int agent_stop(void);

/* login.c */

/**
 * logins_check() - check that a policy would block no current remote login
 * @node: an acquired node
 * @policy: the policy to be enforced
 *
 * Return: 0, -ECONNABORTED with an error that names the rule to add, or the
 * negative errno of listing the connections.
 */
int logins_check(const struct node *node, const struct rg_policy *policy);

/* connections.c */

struct connection {
	ino_t inode; /* of the socket */
	struct rg_rule rule; /* the narrowest rule that covers it */
};

/**
 * connections_visit() - visit the established TCP connections to other hosts
 * @visit: called for each until it returns nonzero; the connection is valid
 *   only during the call
 * @user_data: passed to @visit
 *
 * Return: 0, the nonzero result of @visit, or the negative errno of sock_diag.
 */
int connections_visit(int (*visit)(void *user_data, const struct connection *),
		      void *user_data);

/* observer.c */

#define OBSERVED_RULES_PATH RG_RUNTIME_DIRECTORY "/observed-rules"
#define OBSERVED_VERSION 1
/* A flow with more peers than this gets a rule for any address. */
#define OBSERVED_PEERS_MAX 8

/**
 * observer_reset() - delete the observations, and optionally start an observer
 * @is_observing: whether to start one
 *
 * Call agent_stop() first, which kills the previous observer.
 *
 * Return: as daemon_start().
 */
int observer_reset(bool is_observing);

/* learn_rules.c and learn_tools.c */

/**
 * learn_rules() - append the "infrastructure" key of a draft policy
 * @out: the YAML text
 * @policy: the current policy, whose declared rules come first
 * @flows: the "uses" object of OBSERVED_RULES_PATH
 */
void learn_rules(struct rg_buf *out, const struct rg_policy *policy,
		 json_t *flows);

/**
 * learn_tools() - add a tool to a draft policy for each observed origin
 * @out: gets a YAML comment appended for each new tool
 * @policy: the policy in canonical JSON form, which is modified
 * @calls: the contents of RG_OBSERVED_TOOLS_PATH
 */
void learn_tools(struct rg_buf *out, json_t *policy, struct rg_span calls);

/* policy.c */

/**
 * policy_freep() - rg_policy_free() as a cleanup function
 * @policy: points to a policy or to NULL
 */
void policy_freep(struct rg_policy **policy);
#define auto_policy RG_CLEANUP(policy_freep)

/* status.c */

/**
 * counters_to_json() - convert the gate's counters to a JSON object
 * @status: the gate's status
 *
 * Return: a new reference.
 */
json_t *counters_to_json(const struct rg_gate_status *status);

/* verdict.c */

/**
 * verdict_to_rule() - derive the narrowest rule that allows a verdict's packets
 * @verdict: the verdict
 * @rule: filled in even on failure; borrows @verdict->cgroup
 *
 * Return: 0, or a negative errno if no valid rule can allow the packets.
 */
int verdict_to_rule(const struct rg_verdict *verdict, struct rg_rule *rule);

/**
 * verdict_format_protocol() - name a verdict's protocol
 * @verdict: the verdict
 *
 * Return: a string such as "tcp", "ip-47" or "ethertype-0x88cc", which the
 * caller frees.
 */
char *verdict_format_protocol(const struct rg_verdict *verdict);

#endif
