// SPDX-License-Identifier: Apache-2.0
/* Fuzzes the policy parser: a canonical form must parse to itself. */
#include "lib/policy/policy.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct rg_policy *policy, *reparsed;

	if (rg_policy_parse(RG_SPAN(data, size), &policy))
		return 0;
	if (rg_policy_parse(rg_buf_to_span(&policy->canonical), &reparsed))
		rg_die("%s", rg_get_error());
	assert(rg_span_equal(rg_buf_to_span(&policy->canonical),
			     rg_buf_to_span(&reparsed->canonical)));
	assert(policy->rule_count == reparsed->rule_count &&
	       policy->debug == reparsed->debug);
	json_decref(rg_policy_describe(policy));
	rg_policy_free(reparsed);
	rg_policy_free(policy);
	return 0;
}
