// SPDX-License-Identifier: Apache-2.0
/* A formatted URL has no space or control byte, and parses to the same URL. */
#include <string.h>

#include "lib/base/url.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	RG_CLEANUP(rg_url_free) struct rg_url url = { 0 }, reparsed = { 0 };
	rg_autobuf struct rg_buf text = { 0 };
	int err;

	if (rg_url_parse(&url, RG_SPAN(data, size)))
		return 0;
	rg_url_format(&text, &url);
	for (size_t i = 0; i < text.len; i++)
		assert(text.data[i] > ' ');
	err = rg_url_parse(&reparsed, rg_buf_to_span(&text));
	assert(!err && rg_url_is_same_origin(&url, &reparsed));
	assert(!strcmp(url.target, reparsed.target));
	return 0;
}
