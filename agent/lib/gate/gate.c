// SPDX-License-Identifier: Apache-2.0
/* The gate's netlink commands, and the names of its enums. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "netlink.h"

/* An upper bound on the size of a rule's attributes, without its path. */
#define RULE_SIZE 96

const char *rg_state_get_name(enum relgate_state state)
{
	static const char *const names[] = {
		[RELGATE_STATE_OFF] = "off",
		[RELGATE_STATE_OBSERVE] = "observe",
		[RELGATE_STATE_ENFORCE] = "enforce",
		[RELGATE_STATE_SEALED] = "sealed",
	};

	return state < ARRAY_SIZE(names) ? names[state] : "unknown";
}

const char *rg_verdict_get_name(enum relgate_verdict verdict)
{
	static const char *const names[] = {
		[RELGATE_VERDICT_DENIED] = "denied",
		[RELGATE_VERDICT_OBSERVED] = "observed",
		[RELGATE_VERDICT_RULE] = "rule",
		[RELGATE_VERDICT_GRANTED] = "granted",
	};

	return verdict < ARRAY_SIZE(names) ? names[verdict] : "unknown";
}

const char *rg_counter_get_name(enum relgate_counter counter)
{
	static const char *const names[RELGATE_COUNTERS] = {
		[RELGATE_COUNTER_RULES] = "rules",
		[RELGATE_COUNTER_REQUESTS] = "requests",
		[RELGATE_COUNTER_SOCKETS] = "sockets",
		[RELGATE_COUNTER_DEVICES] = "devices",
		[RELGATE_COUNTER_RECORDERS] = "recorders",
		[RELGATE_COUNTER_GRANTS] = "grants",
		[RELGATE_COUNTER_UNRECORDED] = "grantsRefusedUnrecorded",
		[RELGATE_COUNTER_ABORTED] = "connectionsAborted",
		[RELGATE_COUNTER_DENIED] = "packetsDenied",
		[RELGATE_COUNTER_OBSERVED] = "packetsObserved",
		[RELGATE_COUNTER_VERDICTS_LOST] = "verdictsLost",
	};

	return counter < ARRAY_SIZE(names) ? names[counter] : "unknown";
}

static struct nlmsghdr *begin_request(struct rg_gate *gate,
				      enum relgate_command command)
{
	return gate_init_message(gate, gate->buffer, command);
}

static int read_status(const struct nlmsghdr *reply, void *data)
{
	struct rg_gate_status *status = data;
	struct gate_attributes parsed;
	const struct nlattr *counter;

	gate_parse_attributes(reply, &parsed);
	status->state = gate_get_number(parsed.by_type[RELGATE_A_STATE]);
	status->role = gate_get_number(parsed.by_type[RELGATE_A_ROLE]);
	status->monitor_pid =
		gate_get_number(parsed.by_type[RELGATE_A_MONITOR_PID]);
	status->callout_pid =
		gate_get_number(parsed.by_type[RELGATE_A_CALLOUT_PID]);
	status->dispatch_pid =
		gate_get_number(parsed.by_type[RELGATE_A_DISPATCH_PID]);
	gate_get_bytes(parsed.by_type[RELGATE_A_DIGEST], status->policy_digest,
		       sizeof(status->policy_digest));
	gate_get_text(parsed.by_type[RELGATE_A_BYPASS], status->bypass,
		      sizeof(status->bypass));
	if (!parsed.by_type[RELGATE_A_COUNTERS])
		return MNL_CB_OK;
	mnl_attr_for_each_nested(counter, parsed.by_type[RELGATE_A_COUNTERS]) {
		unsigned int index = mnl_attr_get_type(counter) - 1;

		if (index < RELGATE_COUNTERS)
			status->counters[index] = gate_get_number(counter);
	}
	return MNL_CB_OK;
}

int rg_gate_get_status(struct rg_gate *gate, struct rg_gate_status *status)
{
	*status = (struct rg_gate_status){ 0 };
	return gate_call(gate, begin_request(gate, RELGATE_CMD_GET_STATUS),
			 read_status, status);
}

struct rule_reader {
	void (*handle)(void *user_data, const struct rg_rule *rule);
	void *user_data;
};

static int read_rule(const struct nlmsghdr *reply, void *data)
{
	const struct rule_reader *reader = data;
	char cgroup[RELGATE_PATH_SIZE];
	struct rg_rule rule = { .cgroup = cgroup };
	struct gate_attributes parsed;

	gate_parse_attributes(reply, &parsed);
	gate_get_text(parsed.by_type[RELGATE_A_CGROUP], cgroup, sizeof(cgroup));
	rule.protocol = gate_get_number(parsed.by_type[RELGATE_A_PROTOCOL]);
	rule.listen = parsed.by_type[RELGATE_A_LISTEN];
	rule.port = gate_get_number(parsed.by_type[RELGATE_A_PORT]);
	rule.peer.length =
		gate_get_number(parsed.by_type[RELGATE_A_PREFIX_LEN]);
	gate_get_bytes(parsed.by_type[RELGATE_A_ADDRESS], &rule.peer.address,
		       sizeof(rule.peer.address));
	reader->handle(reader->user_data, &rule);
	return MNL_CB_OK;
}

int rg_gate_dump_rules(struct rg_gate *gate,
		       void (*handle)(void *user_data, const struct rg_rule *),
		       void *user_data)
{
	struct nlmsghdr *request = begin_request(gate, RELGATE_CMD_GET_RULES);
	struct rule_reader reader = { handle, user_data };

	request->nlmsg_flags |= NLM_F_DUMP;
	return gate_call(gate, request, read_rule, &reader);
}

static void put_rule(struct nlmsghdr *request, const struct rg_rule *rule)
{
	struct nlattr *nest = mnl_attr_nest_start(request, RELGATE_A_RULE);

	mnl_attr_put_strz(request, RELGATE_A_CGROUP, rule->cgroup);
	mnl_attr_put_u8(request, RELGATE_A_PROTOCOL, rule->protocol);
	mnl_attr_put_u16(request, RELGATE_A_PORT, rule->port);
	mnl_attr_put(request, RELGATE_A_ADDRESS, sizeof(rule->peer.address),
		     &rule->peer.address);
	mnl_attr_put_u8(request, RELGATE_A_PREFIX_LEN, rule->peer.length);
	if (rule->listen)
		mnl_attr_put(request, RELGATE_A_LISTEN, 0, "");
	mnl_attr_nest_end(request, nest);
}

int rg_gate_set_policy(struct rg_gate *gate, const struct rg_policy *policy,
		       bool observe)
{
	rg_autofree void *buffer = NULL;
	int size = GATE_BUFFER_SIZE;
	struct nlmsghdr *request;

	for (size_t i = 0; i < policy->rule_count; i++) {
		size_t len = strlen(policy->rules[i].cgroup);

		if (len >= RELGATE_PATH_SIZE)
			return rg_set_error(
				-ENAMETOOLONG,
				"a rule's cgroup path has over %d bytes",
				RELGATE_PATH_SIZE - 1);
		size += RULE_SIZE + len;
	}
	buffer = rg_zalloc(size);
	request = gate_init_message(gate, buffer, RELGATE_CMD_SET_POLICY);
	mnl_attr_put_u8(request, RELGATE_A_STATE,
			observe ? RELGATE_STATE_OBSERVE :
				  RELGATE_STATE_ENFORCE);
	mnl_attr_put_u8(request, RELGATE_A_ROLE,
			policy->role == RG_ROLE_PROXY ? RELGATE_ROLE_PROXY :
							RELGATE_ROLE_WORKER);
	mnl_attr_put(request, RELGATE_A_DIGEST, sizeof(policy->digest),
		     policy->digest);
	for (size_t i = 0; i < policy->rule_count; i++)
		put_rule(request, &policy->rules[i]);

	/*
	 * A large policy exceeds the default send buffer. This call fails only
	 * without CAP_NET_ADMIN, which gate_call() then reports.
	 */
	setsockopt(mnl_socket_get_fd(gate->socket), SOL_SOCKET, SO_SNDBUFFORCE,
		   &size, sizeof(size));
	return gate_call(gate, request, NULL, NULL);
}

int rg_gate_down(struct rg_gate *gate)
{
	return gate_call(gate, begin_request(gate, RELGATE_CMD_DOWN), NULL,
			 NULL);
}

int rg_gate_claim(struct rg_gate *gate)
{
	return gate_call(gate, begin_request(gate, RELGATE_CMD_CLAIM), NULL,
			 NULL);
}

static int get_pid_from_pidfd(int pidfd)
{
	rg_autofree char *path = rg_asprintf("/proc/self/fdinfo/%d", pidfd);
	FILE *file = fopen(path, "re");
	char line[256];
	long pid = 0;

	if (!file)
		return rg_set_system_error("cannot read %s", path);
	while (fgets(line, sizeof(line), file))
		if (!strncmp(line, "Pid:", 4))
			pid = strtol(line + 4, NULL, 10);
	fclose(file);
	return pid > 0 ? pid :
			 rg_set_error(-ESRCH,
				      "pidfd %d refers to no live process",
				      pidfd);
}

/*
 * A module cannot resolve a pidfd, so the command takes a pid. The kernel
 * accepts only the caller's own or a child's, which cannot be reused until the
 * caller reaps it.
 */
int rg_gate_register(struct rg_gate *gate, enum relgate_party process,
		     int pidfd)
{
	struct nlmsghdr *request = begin_request(gate, RELGATE_CMD_REGISTER);
	int pid = get_pid_from_pidfd(pidfd);

	if (pid < 0)
		return pid;
	mnl_attr_put_u8(request, RELGATE_A_PARTY, process);
	mnl_attr_put_u32(request, RELGATE_A_PID, pid);
	return gate_call(gate, request, NULL, NULL);
}

static int read_request_id(const struct nlmsghdr *reply, void *id)
{
	struct gate_attributes parsed;

	gate_parse_attributes(reply, &parsed);
	*(uint64_t *)id = gate_get_number(parsed.by_type[RELGATE_A_REQUEST]);
	return MNL_CB_OK;
}

int rg_gate_request_open(struct rg_gate *gate, int cgroup_fd, uint64_t *id)
{
	struct nlmsghdr *request = begin_request(gate, RELGATE_CMD_OPEN);

	if (cgroup_fd >= 0)
		mnl_attr_put_u32(request, RELGATE_A_CGROUP_FD, cgroup_fd);
	return gate_call(gate, request, read_request_id, id);
}

int rg_gate_request_close(struct rg_gate *gate, uint64_t id)
{
	struct nlmsghdr *request = begin_request(gate, RELGATE_CMD_CLOSE);

	mnl_attr_put_u64(request, RELGATE_A_REQUEST, id);
	return gate_call(gate, request, NULL, NULL);
}
