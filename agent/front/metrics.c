// SPDX-License-Identifier: Apache-2.0
/*
 * The node's Prometheus metrics. Operators read them, so every label is a
 * constant or comes from the policy, never from a request.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"

#include "activity.h"
#include "admission.h"
#include "audit.h"
#include "availability.h"
#include "common/process.h"
#include "denials.h"
#include "keyring.h"
#include "log_status.h"
#include "members.h"
#include "metrics.h"
#include "secrets.h"

static uint64_t process_restarts[PROCESS_KIND_COUNT];
static uint64_t *backend_restarts; /* in the order of the policy's apps */
static int seal_failures_fd;

void metrics_init(void)
{
	backend_restarts = rg_zalloc(current_process.policy->app_count *
				     sizeof(*backend_restarts));
	if (!current_process.policy->metrics)
		return;
	/* Jansson would otherwise open /dev/urandom later, under seccomp. */
	json_object_seed(0);
	seal_failures_fd = open(RG_SEAL_FAILURES_PATH,
				O_RDONLY | O_CREAT | O_CLOEXEC, 0644);
	if (seal_failures_fd < 0)
		rg_die("cannot open " RG_SEAL_FAILURES_PATH ": %m");
}

int metrics_set_restarts(struct rg_cbor_reader *in)
{
	for (int kind = 0; kind < PROCESS_KIND_COUNT; kind++)
		process_restarts[kind] = rg_cbor_get_uint(in, UINT64_MAX);
	for (size_t i = 0; i < current_process.policy->app_count; i++)
		backend_restarts[i] = rg_cbor_get_uint(in, UINT64_MAX);
	return rg_cbor_get_end(in);
}

static void write_header(struct rg_buf *out, const char *name, const char *help)
{
	rg_buf_printf(out, "# HELP relgate_%s %s\n# TYPE relgate_%s %s\n", name,
		      help, name, strstr(name, "_total") ? "counter" : "gauge");
}

static void write_metric(struct rg_buf *out, const char *name, const char *help,
			 uint64_t value)
{
	write_header(out, name, help);
	rg_buf_printf(out, "relgate_%s %" PRIu64 "\n", name, value);
}

static void write_request_metrics(struct rg_buf *out)
{
	write_metric(out, "on_offer",
		     "Whether gateways get this node's bundle.",
		     !availability_get_refusal());
	write_metric(out, "draining", "Whether an operator ordered a drain.",
		     activity.is_draining);
	if (current_process.policy->ensemble.size)
		write_metric(out, "ensemble_formed",
			     "Whether every member is verified and linked.",
			     members_is_formed());
	write_metric(out, "requests_open", "Requests being served.",
		     activity.open_request_count);
	write_metric(out, "requests_max",
		     "Requests that the node can hold open.",
		     admission_limits.max_requests);
	write_metric(out, "requests_queued", "Requests waiting for admission.",
		     admission_get_queue_length());
	write_metric(out, "requests_total", "Requests taken.",
		     activity.total_request_count);
	write_header(out, "refusals_total", "Refusals and failed requests.");
	for (int i = REFUSAL_NONE + 1; i < REFUSAL_COUNT; i++)
		rg_buf_printf(out,
			      "relgate_refusals_total{code=\"%s\"} %" PRIu64
			      "\n",
			      refusal_get_code(i), refusal_get_count(i));
}

static void write_restarts(struct rg_buf *out)
{
	const struct rg_policy *policy = current_process.policy;

	write_header(
		out, "restarts_total",
		"Restarts after a failure; the monitor's are of the whole agent.");
	for (int kind = 0; kind < PROCESS_KIND_COUNT; kind++)
		rg_buf_printf(out,
			      "relgate_restarts_total{process=\"%s\"} %" PRIu64
			      "\n",
			      process_names[kind], process_restarts[kind]);
	if (policy->role != RG_ROLE_WORKER)
		return;
	write_header(out, "backend_restarts_total",
		     "Restarts of this app's backend.");
	for (size_t i = 0; i < policy->app_count; i++)
		if (policy->apps[i].backend)
			rg_buf_printf(
				out,
				"relgate_backend_restarts_total{app=\"%s\"} %" PRIu64
				"\n",
				policy->apps[i].name, backend_restarts[i]);
}

/* One bit: the count would let a backend signal users' data to the operator. */
static void write_backend_denials(struct rg_buf *out)
{
	if (current_process.policy->role != RG_ROLE_WORKER)
		return;
	write_header(out, "backend_denied",
		     "Whether the kernel has denied this backend any attempt.");
	for (size_t i = 0; i < current_process.policy->app_count; i++) {
		const struct rg_app *app = &current_process.policy->apps[i];

		if (app->backend)
			rg_buf_printf(out,
				      "relgate_backend_denied{app=\"%s\"} %d\n",
				      app->name, denials_count_local(app) > 0);
	}
}

static void write_audit(struct rg_buf *out)
{
	time_t timestamp;
	const json_t *checks = audit_get_checks(&timestamp);
	const json_t *check;
	size_t i;

	write_metric(out, "audit_timestamp_seconds",
		     "When an audit last gave a result.", timestamp);
	write_header(out, "audit_passed",
		     "Whether this check of the last audit passed.");
	json_array_foreach(checks, i, check)
		rg_buf_printf(out, "relgate_audit_passed{check=\"%s\"} %d\n",
			      json_string_value(json_object_get(check, "name")),
			      json_is_true(json_object_get(check, "passed")));
}

static void write_expiries(struct rg_buf *out)
{
	if (!keyring_get_bundle().len)
		return;
	write_header(
		out, "entry_expiry_timestamp_seconds",
		"When this node's log entry lapses; 0 if the log has none.");
	for (int kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++)
		rg_buf_printf(
			out,
			"relgate_entry_expiry_timestamp_seconds{kind=\"%s\"} %" PRIu64
			"\n",
			rg_tlog_entry_get_kind_name(kind),
			log_status_get_expiry(kind));
}

static void write_secrets(struct rg_buf *out)
{
	const struct rg_policy *policy = current_process.policy;

	if (!policy->operators.count)
		return;
	write_header(out, "secret_pushed",
		     "Whether an operator gave this tool's secret.");
	for (size_t i = 0; i < policy->tool_count; i++) {
		const struct secret_state *secret = secrets_find(
			rg_span_from_str(policy->tools[i].credential.secret));

		if (secret)
			rg_buf_printf(out,
				      "relgate_secret_pushed{tool=\"%s\"} %d\n",
				      policy->tools[i].name,
				      secret->push_time != 0);
	}
}

void metrics_write(struct rg_buf *out)
{
	const struct rg_policy *policy = current_process.policy;

	write_header(out, "info", "What this node runs.");
	rg_buf_printf(
		out,
		"relgate_info{version=\"%s\",role=\"%s\",policy=\"%s\"} 1\n",
		RG_VERSION, rg_role_get_name(policy->role),
		RG_HEX(policy->digest));
	write_metric(out, "sealed", "Whether the node is sealed.",
		     current_process.state == RELGATE_STATE_SEALED);
	write_metric(out, "seal_failures_total", "Seals refused since boot.",
		     lseek(seal_failures_fd, 0, SEEK_END));
	write_request_metrics(out);
	write_restarts(out);
	write_backend_denials(out);
	write_audit(out);
	write_expiries(out);
	write_secrets(out);
}
