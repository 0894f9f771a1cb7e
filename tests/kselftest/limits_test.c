// SPDX-License-Identifier: GPL-2.0-only
/*
 * Tests the limits on kernel memory: each has its own errno, and an operation
 * succeeds again once usage is within the limit.
 */
#include <sys/resource.h>

#include "fixture.h"

#include <kselftest_harness.h>

GATE_TEST_MAIN

static void count_rule(void *count, const struct rg_rule *rule)
{
	++*(size_t *)count;
}

GATE_TEST(rules_over_limit_fail_with_e2big)
{
	const size_t free_count =
		RELGATE_MAX_RULES - get_counter(RELGATE_COUNTER_RULES);
	static struct rg_rule rules[RELGATE_MAX_RULES];
	size_t listed_count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(rules); i++)
		rules[i] = make_rule("/unit", IPPROTO_UDP, PEER_ADDRESS, 1 + i);
	EXPECT_EQ(-E2BIG,
		  set_policy(RG_ROLE_PROXY, false, rules, free_count + 1));
	EXPECT_EQ(0, set_policy(RG_ROLE_PROXY, false, rules, free_count));
	EXPECT_EQ(0, rg_gate_dump_rules(gate, count_rule, &listed_count));
	EXPECT_EQ(RELGATE_MAX_RULES, listed_count);
	enter_cgroup("/unit");
	EXPECT_EQ(0, send_to(open_socket(PEER_ADDRESS, SOCK_DGRAM),
			     PEER_ADDRESS, free_count, "last"));
	EXPECT_EQ(-ECONNREFUSED, send_to(open_socket(PEER_ADDRESS, SOCK_DGRAM),
					 PEER_ADDRESS, free_count + 1, "next"));
}

GATE_TEST(requests_at_limit_fail_until_one_closes)
{
	uint64_t id;

	for (int i = 1; i < RELGATE_MAX_REQUESTS; i++)
		ASSERT_EQ(0, rg_gate_request_open(gate, -1, &id));
	EXPECT_EQ(-EMFILE, rg_gate_request_open(gate, -1, &id));
	close_request();
	EXPECT_EQ(0, rg_gate_request_open(gate, -1, &id));
}

GATE_TEST(grants_at_limit_fail_until_socket_closes)
{
	const rlim_t file_limit = RELGATE_MAX_GRANTS + 100;
	struct rg_grant grant = make_grant(-1, PEER_ADDRESS, 53);
	int last_fd = -1;

	must(setrlimit(RLIMIT_NOFILE,
		       &(struct rlimit){ file_limit, file_limit }));
	grant.class = RELGATE_CLASS_LOOKUP;
	for (int i = 0; i < RELGATE_MAX_GRANTS; i++) {
		last_fd = grant.socket = must(socket(AF_INET, SOCK_DGRAM, 0));
		ASSERT_EQ(0, rg_gate_grant(&grant));
		if (!(i % 1024))
			drain_records();
	}
	EXPECT_EQ(0, send_to(last_fd, PEER_ADDRESS, 53, "last"));
	EXPECT_EQ(1, count_captured_packets("last"));
	grant.socket = must(socket(AF_INET, SOCK_DGRAM, 0));
	EXPECT_EQ(-ENOSPC, rg_gate_grant(&grant));
	close(last_fd);
	EXPECT_EQ(0, rg_gate_grant(&grant));
}
