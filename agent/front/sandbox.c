// SPDX-License-Identifier: Apache-2.0
/* front's state for each sandbox, indexed by the kernel's request ID. */
#include <search.h>
#include <stdlib.h>

#include "common/process.h"
#include "sandbox.h"

static void *sandboxes_by_id; /* a tsearch() tree */
/* Sandboxes that only the kernel's records have mentioned so far. */
static struct sandbox_list unannounced = TAILQ_HEAD_INITIALIZER(unannounced);
static uint64_t last_announced_id;
/* twalk() has no argument for its callback. */
static void (*request_visitor)(struct request *request);

static int compare_ids(const void *a, const void *b)
{
	const struct sandbox *left = a, *right = b;

	return (left->id > right->id) - (left->id < right->id);
}

struct sandbox *sandbox_lookup(uint64_t id)
{
	struct sandbox **node = tfind(&(struct sandbox){ .id = id },
				      &sandboxes_by_id, compare_ids);
	struct sandbox *sandbox;

	if (node || id <= last_announced_id)
		return node ? *node : NULL;
	sandbox = rg_zalloc(sizeof(*sandbox));
	sandbox->id = id;
	sandbox->app_fd = -1;
	if (!tsearch(sandbox, &sandboxes_by_id, compare_ids))
		rg_die("out of memory");
	TAILQ_INSERT_TAIL(&unannounced, sandbox, entry);
	return sandbox;
}

/*
 * The monitor announces IDs in increasing order, so a lower ID that is still
 * unannounced belongs to an earlier run of the agent.
 */
struct sandbox *sandbox_mark_announced(uint64_t id)
{
	struct sandbox *announced = sandbox_lookup(id);
	struct sandbox *sandbox, *next;

	last_announced_id = id;
	for (sandbox = TAILQ_FIRST(&unannounced); sandbox; sandbox = next) {
		next = TAILQ_NEXT(sandbox, entry);
		if (sandbox->id <= id)
			TAILQ_REMOVE(&unannounced, sandbox, entry);
		if (sandbox->id < id)
			sandbox_free(sandbox);
	}
	return announced;
}

uint64_t sandbox_get_last_announced_id(void)
{
	return last_announced_id;
}

static void visit_tree_node(const void *node, VISIT position, int depth)
{
	const struct sandbox *sandbox = *(struct sandbox *const *)node;

	if ((position == postorder || position == leaf) && sandbox->request)
		request_visitor(sandbox->request);
}

void sandbox_for_each_request(void (*visit)(struct request *request))
{
	request_visitor = visit;
	twalk(sandboxes_by_id, visit_tree_node);
}

void sandbox_destroy(const struct sandbox *sandbox)
{
	if (!sandbox->has_exited)
		rg_ipc_send_uint(current_process.monitor, RG_MSG_DESTROY,
				 sandbox->id);
}

void sandbox_free(struct sandbox *sandbox)
{
	tdelete(sandbox, &sandboxes_by_id, compare_ids);
	for (size_t i = 0; i < MAX_RECORD_CHANNELS; i++)
		rg_stream_close(&sandbox->channels[i].stream);
	rg_closep(&sandbox->app_fd);
	rg_buf_free(&sandbox->kernel_events);
	free(sandbox->memory_error);
	free(sandbox);
}
