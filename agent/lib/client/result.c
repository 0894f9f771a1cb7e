// SPDX-License-Identifier: Apache-2.0
/* Derives a request's result from its finished report. */
#include <string.h>

#include "result.h"

static const json_t *get_field(const struct rg_report *report, const char *key)
{
	return json_object_get(rg_report_get_json(report), key);
}

static bool has_state(const json_t *candidate, const char *expected)
{
	const char *state =
		json_string_value(json_object_get(candidate, "state"));

	return state && !strcmp(state, expected);
}

bool rg_result_is_declined(const struct rg_report *report)
{
	const json_t *candidates = get_field(report, "candidates");
	const json_t *candidate;
	size_t i;

	json_array_foreach(candidates, i, candidate)
		if (!has_state(candidate, "nack"))
			return false;
	return json_array_size(candidates);
}

int rg_result_check_complete(const struct rg_report *report)
{
	const char *problem = json_string_value(
		json_array_get(get_field(report, "problems"), 0));

	if (rg_result_is_declined(report))
		return rg_set_error(
			-ECONNREFUSED,
			"every candidate signed a NACK, so the request did not run and is safe to send again: %s",
			problem);
	if (!rg_report_is_complete(report))
		return rg_set_error(-EBADMSG, "the report is incomplete: %s",
				    problem);
	return 0;
}

unsigned int rg_result_get_bypass(const struct rg_report *report)
{
	const json_t *bypass = get_field(report, "bypass");
	unsigned int directions = 0;

	for (unsigned int flag = RG_BYPASS_REQUEST; flag <= RG_BYPASS_RESPONSE;
	     flag <<= 1)
		if (json_is_true(
			    json_object_get(bypass, rg_bypass_get_name(flag))))
			directions |= flag;
	return directions;
}

void rg_result_get_outcomes(const struct rg_report *report, bool is_finalized,
			    struct rg_candidate_outcomes *outcomes)
{
	const json_t *candidates = get_field(report, "candidates");

	*outcomes = (struct rg_candidate_outcomes){
		.is_declined = rg_result_is_declined(report),
	};
	for (size_t i = 0;
	     i < json_array_size(candidates) && i < RG_MAX_CANDIDATES; i++) {
		const json_t *candidate = json_array_get(candidates, i);
		const char *node =
			json_string_value(json_object_get(candidate, "node"));

		if (has_state(candidate, "missing")) {
			outcomes->missing_count++;
			outcomes->missing_node = node;
		} else if (has_state(candidate, "nack") || is_finalized) {
			outcomes->accounted_nodes[outcomes->accounted_count++] =
				node;
		} else {
			outcomes->unfinished_node = node;
		}
	}
}
