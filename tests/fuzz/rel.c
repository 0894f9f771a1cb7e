// SPDX-License-Identifier: Apache-2.0
/* Any sequence of events must give a report that is safe for a terminal. */
#include "lib/render/render.h"

#include "fuzz.h"

static const char policy_text[] =
	"{role: proxy, tools: {search: {url: 'https://search.test/'}}}";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct rg_policy *policy;
	struct rg_cbor_reader in = RG_CBOR_READER(RG_SPAN(data, size));
	rg_autobuf struct rg_buf entry = { 0 }, text = { 0 };
	rg_autoreport struct rg_report *report = NULL;
	struct rg_chain chain = { 0 };

	if (!policy && rg_policy_parse(rg_span_from_str(policy_text), &policy))
		rg_die("%s", rg_get_error());
	report = rg_report_new_local(policy);
	do {
		const struct rg_span event = rg_cbor_get_item(&in);

		if (in.error)
			break;
		entry.len = 0;
		rg_chain_append(&chain, &entry, event);
	} while (!rg_report_add_entry(report, rg_buf_to_span(&entry)));
	rg_report_finish(report);
	rg_report_append_text(&text, report);
	for (size_t i = 0; i < text.len; i++)
		assert(text.data[i] >= ' ' || text.data[i] == '\n');
	return 0;
}
