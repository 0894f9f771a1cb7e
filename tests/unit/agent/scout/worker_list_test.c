// SPDX-License-Identifier: Apache-2.0
/* scout's updates to dispatch's worker list, across restarts of scout. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <cmocka.h>

#include "dispatch/dispatch.h"
/* For its static state, which a restart loses. */
#include "scout/worker_list.c" /* NOLINT(bugprone-suspicious-include) */

#define GATEWAY_COUNT 2

static char branches_path[] = "/tmp/relgate-branches-XXXXXX";
static char *gateway_urls[GATEWAY_COUNT] = { "0/", "1/" };
static struct rg_policy policy;
static struct rg_ipc *to_dispatch, *from_scout;
/* The port of each gateway's only worker, or 0 if the gateway is down. */
static uint16_t listed_ports[GATEWAY_COUNT];
static bool got_first_tile;
static bool drops_end;

int http_get(const char *url, size_t max_size, unsigned int timeout_ms,
	     struct rg_buf *out)
{
	struct rg_node_list_entry worker = {
		{ .port = listed_ports[url[0] - '0'] },
		rg_span_from_str("bundle")
	};

	if (!worker.endpoint.port)
		return rg_set_error(-ECONNREFUSED, "%s is unreachable", url);
	rg_node_list_encode(out, &(struct rg_node_list){ &worker, 1 });
	return 0;
}

/* Serves a log of one full tile and part of the next; leaf hashes are zero. */
static int read_tile(const struct rg_tiles *tiles, const char *path,
		     size_t max_size, struct rg_buf *out)
{
	static const uint8_t zeros[RG_TILE_SIZE];
	uint8_t root[RG_DIGEST_SIZE];

	rg_tile_compute_root(root, RG_SPAN_OF(zeros));
	rg_buf_append(out, strcmp(path, "tile/0/000") ? RG_SPAN_OF(root) :
							RG_SPAN_OF(zeros));
	return 0;
}

static void on_message(void *user_data, struct rg_ipc_message *message)
{
	struct rg_cbor_reader in = message->fields;

	if (message->type == RG_MSG_TILE) {
		const uint64_t level = rg_cbor_get_uint(&in, UINT64_MAX);
		const uint64_t index = rg_cbor_get_uint(&in, UINT64_MAX);

		got_first_tile |= !level && !index;
	}
	if (!drops_end || message->type != RG_MSG_WORKERS_END)
		assert_int_equal(workers_handle_message(message), 0);
}

static void stop_scout(void)
{
	for (size_t i = 0; worker_list.source_lists && i < GATEWAY_COUNT; i++)
		rg_buf_free(&worker_list.source_lists[i]);
	free(worker_list.source_lists);
	memset(&worker_list, 0, sizeof(worker_list));
	if (branches)
		munmap(branches, sizeof(*branches));
}

/* Restarts scout, and delivers the listing of its first poll. */
static void poll_with_new_scout(uint64_t log_size, uint16_t first_port,
				uint16_t second_port)
{
	struct follower log = { 0 };

	stop_scout();
	assert_int_equal(worker_list_init(branches_path), 0);
	listed_ports[0] = first_port;
	listed_ports[1] = second_port;
	got_first_tile = false;
	rg_tiles_init_reader(&log.tiles, "log/", read_tile);
	log.tiles.size = log_size;
	worker_list_refresh(&log, &policy, to_dispatch);
	rg_tiles_free(&log.tiles);
	/* Returns once no message is left. */
	event_base_loop(current_process.base, EVLOOP_NONBLOCK);
}

static bool is_listed(uint16_t port)
{
	return workers_find_by_endpoint(&(struct rg_endpoint){ .port = port });
}

static void test_workers_before_whole_listing_are_pending(void **state)
{
	/* The rest of this listing went to an earlier dispatch. */
	rg_ipc_send(to_dispatch, RG_MSG_WORKERS_END, RG_SPAN("", 0), NULL, 0);
	event_base_loop(current_process.base, EVLOOP_NONBLOCK);
	assert_true(workers_are_pending());
	poll_with_new_scout(0, 0, 0);
	assert_false(workers_are_pending());
}

static void test_scout_restart_keeps_tiles_of_older_revisions(void **state)
{
	poll_with_new_scout(RG_TILE_WIDTH - 1, 1, 2);
	poll_with_new_scout(RG_TILE_WIDTH + 1, 1, 2);
	assert_true(got_first_tile);
}

static void test_scout_restart_keeps_unreachable_gateways_workers(void **state)
{
	poll_with_new_scout(1, 1, 2);
	poll_with_new_scout(1, 0, 0);
	assert_true(is_listed(1) && is_listed(2));
	poll_with_new_scout(1, 3, 0);
	assert_true(!is_listed(1) && is_listed(2) && is_listed(3));
}

static void test_workers_unfinished_listing_is_discarded(void **state)
{
	drops_end = true;
	poll_with_new_scout(1, 4, 5);
	drops_end = false;
	poll_with_new_scout(1, 6, 7);
	assert_true(!is_listed(4) && !is_listed(5) && is_listed(6));
}

static int start_dispatch(void **state)
{
	int pair[2];

	assert_int_equal(close(mkstemp(branches_path)), 0);
	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair), 0);
	policy.gateways.items = gateway_urls;
	policy.gateways.count = GATEWAY_COUNT;
	current_process.policy = &policy;
	current_process.state = RELGATE_STATE_SEALED;
	current_process.base = event_base_new();
	to_dispatch = rg_ipc_new(current_process.base, pair[0], NULL, NULL);
	from_scout =
		rg_ipc_new(current_process.base, pair[1], on_message, NULL);
	workers_init();
	return 0;
}

static int stop_dispatch(void **state)
{
	stop_scout();
	rg_ipc_free(to_dispatch);
	rg_ipc_free(from_scout);
	return unlink(branches_path);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_workers_before_whole_listing_are_pending),
		cmocka_unit_test(
			test_scout_restart_keeps_tiles_of_older_revisions),
		cmocka_unit_test(
			test_scout_restart_keeps_unreachable_gateways_workers),
		cmocka_unit_test(test_workers_unfinished_listing_is_discarded),
	};

	return cmocka_run_group_tests(tests, start_dispatch, stop_dispatch);
}
