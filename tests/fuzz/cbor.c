// SPDX-License-Identifier: Apache-2.0
/* An accepted item is a prefix of the input, and fails if truncated. */
#include "lib/base/cbor.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct rg_cbor_reader in = RG_CBOR_READER(RG_SPAN(data, size));
	const struct rg_span item = rg_cbor_get_item(&in);

	if (in.error)
		return 0;
	assert(item.data == data && item.len + in.rest.len == size);
	in = RG_CBOR_READER(RG_SPAN(data, item.len - 1));
	rg_cbor_get_item(&in);
	assert(in.error);
	return 0;
}
