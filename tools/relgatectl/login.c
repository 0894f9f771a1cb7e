// SPDX-License-Identifier: Apache-2.0
/* Finds the remote logins that a new policy would disconnect. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "relgatectl.h"

#define STAT_MAX 4096
#define ANCESTORS_MAX 256

struct process {
	char name[RELGATE_COMM_SIZE];
	pid_t parent;
	pid_t session;
};

/* A TCP socket that may carry a login. */
struct login_socket {
	ino_t inode;
	/*
	 * False for a socket of any ssh server. Its outbound connections are
	 * port forwards, so only the inbound ones count as logins.
	 */
	bool is_own_login;
};

struct login_search {
	const struct node *node;
	const struct rg_policy *policy;
	struct login_socket *sockets;
	size_t socket_count;
};

static bool read_process(pid_t pid, struct process *process)
{
	rg_autofree char *path = rg_asprintf("/proc/%d/stat", pid);
	rg_autobuf struct rg_buf text = { 0 };
	char *start, *end;

	if (rg_file_read(path, STAT_MAX, &text))
		return false;
	/* "PID (NAME) S PARENT GROUP SESSION", where NAME can hold anything. */
	start = strchr(rg_buf_to_str(&text), '(');
	end = strrchr(rg_buf_to_str(&text), ')');
	if (!start || !end || strlen(end) < strlen(") S "))
		return false;
	snprintf(process->name, sizeof(process->name), "%.*s",
		 (int)(end - start - 1), start + 1);
	process->parent = (pid_t)strtol(end + strlen(") S "), &end, 10);
	strtol(end, &end, 10);
	process->session = (pid_t)strtol(end, NULL, 10);
	return true;
}

static void add_login_sockets(struct login_search *search, pid_t pid,
			      const char *fd_pattern, bool is_own_login)
{
	rg_autofree char *pattern =
		rg_asprintf("/proc/%d/fd/%s", pid, fd_pattern);
	RG_CLEANUP(globfree) glob_t matches = { 0 };

	glob(pattern, GLOB_NOSORT, NULL, &matches);
	for (size_t i = 0; i < matches.gl_pathc; i++) {
		char protocol[32] = "";
		struct stat file;

		if (stat(matches.gl_pathv[i], &file) ||
		    !S_ISSOCK(file.st_mode) ||
		    getxattr(matches.gl_pathv[i], "system.sockprotoname",
			     protocol, sizeof(protocol) - 1) < 0 ||
		    strncmp(protocol, "TCP", strlen("TCP")))
			continue;
		search->sockets = rg_realloc_array(search->sockets,
						   search->socket_count + 1,
						   sizeof(struct login_socket));
		search->sockets[search->socket_count++] =
			(struct login_socket){ file.st_ino, is_own_login };
	}
}

/* A login server is an ancestor outside the session that it created. */
static void search_ancestors(struct login_search *search)
{
	struct process process;
	pid_t pid = getppid();

	add_login_sockets(search, getpid(), "[012]", true);
	for (int i = 0;
	     i < ANCESTORS_MAX && pid > 1 && read_process(pid, &process); i++) {
		if (process.session != getsid(0))
			add_login_sockets(search, pid, "*", true);
		pid = process.parent;
	}
}

/* Under tmux or systemctl, the login server is not an ancestor. */
static void search_ssh_servers(struct login_search *search)
{
	RG_CLEANUP(globfree) glob_t matches = { 0 };
	struct process process;

	glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &matches);
	for (size_t i = 0; i < matches.gl_pathc; i++) {
		const pid_t pid = (pid_t)strtol(
			matches.gl_pathv[i] + strlen("/proc/"), NULL, 10);

		if (read_process(pid, &process) &&
		    (!strncmp(process.name, "sshd", strlen("sshd")) ||
		     !strcmp(process.name, "dropbear")))
			add_login_sockets(search, pid, "*", false);
	}
}

static bool is_login(const struct login_search *search,
		     const struct connection *connection)
{
	for (size_t i = 0; i < search->socket_count; i++)
		if (search->sockets[i].inode == connection->inode &&
		    (search->sockets[i].is_own_login ||
		     connection->rule.listen))
			return true;
	return false;
}

struct coverage {
	const struct rg_rule *rule_needed;
	bool is_covered;
};

static void update_coverage(void *user_data, const struct rg_rule *rule)
{
	struct coverage *coverage = user_data;

	coverage->is_covered |= rg_rule_covers(rule, coverage->rule_needed);
}

/*
 * A connection that the gate already blocks stays established, but is unusable,
 * so the new policy cannot harm it.
 */
static bool is_allowed_now(const struct node *node,
			   const struct rg_rule *rule_needed)
{
	struct coverage current_coverage = { .rule_needed = rule_needed };

	return node->status.state != RELGATE_STATE_ENFORCE ||
	       rg_gate_dump_rules(node->gate, update_coverage,
				  &current_coverage) ||
	       current_coverage.is_covered;
}

static int check_connection(void *user_data,
			    const struct connection *connection)
{
	const struct login_search *search = user_data;
	const struct rg_rule *rule_needed = &connection->rule;
	rg_autobuf struct rg_buf advice = { 0 };
	struct coverage new_coverage = { .rule_needed = rule_needed };

	if (!is_login(search, connection))
		return 0;
	for (size_t i = 0; i < search->policy->rule_count; i++)
		update_coverage(&new_coverage, &search->policy->rules[i]);
	if (new_coverage.is_covered ||
	    !is_allowed_now(search->node, rule_needed))
		return 0;
	if (rg_rule_check(rule_needed)) {
		rg_buf_append_str(&advice, rg_get_error());
	} else {
		rg_buf_append_str(&advice, "add to 'infrastructure' the rule ");
		rg_rule_append_yaml(&advice, rule_needed);
	}
	return rg_set_error(
		-ECONNABORTED, "the policy would cut the login from %s: %s",
		rg_address_format(RG_ADDRESS_TEXT, &rule_needed->peer.address),
		rg_buf_to_str(&advice));
}

int logins_check(const struct node *node, const struct rg_policy *policy)
{
	struct login_search search = { .node = node, .policy = policy };
	int ret = 0;

	search_ancestors(&search);
	search_ssh_servers(&search);
	if (search.socket_count)
		ret = connections_visit(check_connection, &search);
	free(search.sockets);
	return ret ? rg_set_error(ret, "%s; or pass --cut-logins",
				  rg_get_error()) :
		     0;
}
