// SPDX-License-Identifier: Apache-2.0
/* Computes the warnings of a report whose entries are still arriving. */
#include "private.h"

json_t *rg_report_preview_warnings(const struct rg_report *report)
{
	json_auto_t *preview = json_copy(report->json);
	json_t *candidates = json_array();

	/*
	 * No NACK is valid once the response starts, so the states are final.
	 */
	for (size_t i = 0; i < report->candidate_count; i++) {
		json_t *candidate = json_copy(json_array_get(
			json_object_get(report->json, "candidates"), i));

		if (!report->declined[i] &&
		    report->rel.node != &report->candidates[i])
			report_set_field(candidate, "state",
					 json_string("missing"));
		json_array_append_new(candidates, candidate);
	}
	report_set_field(preview, "candidates", candidates);
	/* A call in progress is not an incomplete one. */
	json_object_del(preview, "workerCalls");
	report_set_field(preview, "evidence",
			 json_pack("{so}", "trustedRoots",
				   report_list_trusted_roots(report)));
	return report_compute_warnings(preview);
}
