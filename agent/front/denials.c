// SPDX-License-Identifier: Apache-2.0
/* Counts what the kernel denies each backend, for the RELs of its requests. */
#include "lib/gate/recorder.h"

#include "common/process.h"
#include "denials.h"
#include "members.h"
#include "records.h"
#include "request.h"
#include "sandbox.h"

struct backend {
	bool has_slot;
	unsigned int slot; /* the sandbox slot, which indexes the counters */
	uint64_t denial_count; /* over all of the backend's restarts */
};

static struct backend *backends; /* in the order of the policy's apps */
/* The part of each slot's counter that is in some backend's denial_count. */
static uint64_t collected_counts[RELGATE_MAX_SANDBOXES];

static struct backend *get_backend(const struct rg_app *app)
{
	return &backends[app - current_process.policy->apps];
}

int denials_init(void)
{
	if (current_process.policy->role != RG_ROLE_WORKER)
		return 0;
	backends = rg_zalloc(current_process.policy->app_count *
			     sizeof(*backends));
	return rg_backend_denials_open();
}

uint64_t denials_count_local(const struct rg_app *app)
{
	struct backend *backend = get_backend(app);

	if (backend->has_slot) {
		const uint64_t count = rg_backend_denials_read(backend->slot);

		backend->denial_count +=
			count - collected_counts[backend->slot];
		collected_counts[backend->slot] = count;
	}
	return backend->denial_count;
}

int denials_set_backend_slot(struct rg_cbor_reader *in)
{
	const struct rg_app *app = rg_policy_find_app(current_process.policy,
						      rg_cbor_get_text(in));
	const unsigned int slot =
		rg_cbor_get_uint(in, RELGATE_MAX_SANDBOXES - 1);

	if (rg_cbor_get_end(in) || !app || !app->backend)
		return -EPROTO;
	/* An exited backend may have used the slot: collect its count first. */
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		denials_count_local(&current_process.policy->apps[i]);
		if (backends[i].slot == slot)
			backends[i].has_slot = false;
	}
	get_backend(app)->has_slot = true;
	get_backend(app)->slot = slot;
	return 0;
}

static uint64_t count_ensemble_denials(const struct rg_app *app)
{
	return denials_count_local(app) + members_get_denial_count();
}

void denials_start_counting(struct sandbox *sandbox)
{
	if (!sandbox->app || !sandbox->app->backend)
		return;
	sandbox->denials.state = DENIALS_COUNTING;
	sandbox->denials.initial_count = count_ensemble_denials(sandbox->app);
}

bool denials_append_entry(struct request *request)
{
	struct sandbox *sandbox = request->sandbox;
	struct rg_rel_event event = { .kind = RG_EVENT_BACKEND_DENIALS };
	rg_autobuf struct rg_buf encoded = { 0 };

	if (sandbox->denials.state == DENIALS_COUNTING) {
		sandbox->denials.state = DENIALS_COMPLETE;
		if (current_process.policy->ensemble.size) {
			sandbox->denials.state = DENIALS_POLLING;
			members_poll_denials(sandbox);
		}
	}
	if (sandbox->denials.state != DENIALS_COMPLETE)
		return sandbox->denials.state == DENIALS_NONE;
	event.backend_denials.total = count_ensemble_denials(sandbox->app);
	event.backend_denials.count =
		event.backend_denials.total - sandbox->denials.initial_count;
	rg_rel_event_encode(&encoded, &event);
	records_append(request, rg_buf_to_span(&encoded));
	sandbox->denials.state = DENIALS_NONE;
	return true;
}
