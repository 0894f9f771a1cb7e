// SPDX-License-Identifier: Apache-2.0
/*
 * Fuzzes the trust file parser: the canonical form must accept exactly what the
 * original does.
 */
#include "fuzz.h"
#include "lib/policy/yaml_document.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	rg_autobuf struct rg_buf text = { 0 };
	struct rg_trust *trust, *reparsed;
	json_t *json;

	if (rg_trust_parse(RG_SPAN(data, size), &trust))
		return 0;
	json = rg_trust_to_json(trust);
	rg_canonical_dump(&text, json);
	if (rg_trust_parse(rg_buf_to_span(&text), &reparsed) ||
	    rg_trust_check_subset(trust, reparsed) ||
	    rg_trust_check_subset(reparsed, trust))
		rg_die("%s", rg_get_error());
	json_decref(json);
	rg_trust_free(reparsed);
	rg_trust_free(trust);
	return 0;
}
