// SPDX-License-Identifier: Apache-2.0
/* When a member of an ensemble refuses users' requests. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* For handle_dispatch_message(). */
#include "front/members.c" /* NOLINT(bugprone-suspicious-include) */

static void join_ensemble(unsigned int rank)
{
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_uint(&fields, rank);
	assert_int_equal(
		members_handle_joined(&RG_CBOR_READER(rg_buf_to_span(&fields))),
		0);
}

static void set_expiry(uint64_t expiry)
{
	struct rg_ipc_message message = { .type = RG_MSG_MEMBERS_VALID };
	rg_autobuf struct rg_buf fields = { 0 };

	rg_cbor_put_uint(&fields, 1);
	rg_cbor_put_uint(&fields, expiry);
	message.fields = RG_CBOR_READER(rg_buf_to_span(&fields));
	assert_int_equal(handle_dispatch_message(&message), 0);
}

static void assert_refused(const char *expected)
{
	assert_int_equal(members_get_refusal(), REFUSAL_ENSEMBLE);
	assert_string_equal(rg_get_error(), expected);
}

static void test_members_leader_with_expired_member_refuses(void **state)
{
	assert_refused("the node's ensemble is not formed");
	join_ensemble(0);
	assert_refused("the node's ensemble is not formed");
	set_expiry(86400);
	assert_refused("a member's bundle expired at 1970-01-02T00:00:00Z");
	set_expiry(time(NULL) + 3600);
	assert_int_equal(members_get_refusal(), REFUSAL_NONE);
}

static void test_members_follower_with_valid_members_refuses(void **state)
{
	join_ensemble(1);
	set_expiry(time(NULL) + 3600);
	assert_refused("the node is a follower, not its ensemble's leader");
}

int main(void)
{
	static struct rg_policy policy = { .ensemble.size = 2 };
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			test_members_leader_with_expired_member_refuses),
		cmocka_unit_test(
			test_members_follower_with_valid_members_refuses),
	};

	current_process.policy = &policy;
	return cmocka_run_group_tests(tests, NULL, NULL);
}
