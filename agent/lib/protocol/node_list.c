// SPDX-License-Identifier: Apache-2.0
/* The gateway's list of nodes in CBOR. */
#include <stdlib.h>

#include "node_list.h"
#include "rel.h"

#define NODE_LIST_VERSION 1

void rg_node_list_encode(struct rg_buf *out, const struct rg_node_list *list)
{
	rg_cbor_put_array(out, 2);
	rg_cbor_put_uint(out, NODE_LIST_VERSION);
	rg_cbor_put_array(out, list->count);
	for (size_t i = 0; i < list->count; i++) {
		rg_cbor_put_array(out, 2);
		rg_cbor_put_endpoint(out, &list->nodes[i].endpoint);
		rg_cbor_put_bytes(out, list->nodes[i].bundle);
	}
}

int rg_node_list_decode(struct rg_node_list *list, struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	int err;

	rg_cbor_get_versioned(&in, NODE_LIST_VERSION, 2);
	list->count = rg_cbor_get_array(&in, RG_NODE_LIST_MAX_NODES);
	list->nodes =
		rg_realloc_array(NULL, list->count + 1, sizeof(*list->nodes));
	for (size_t i = 0; i < list->count; i++) {
		struct rg_node_list_entry *node = &list->nodes[i];

		rg_cbor_get_tuple(&in, 2);
		rg_cbor_get_endpoint(&in, &node->endpoint);
		node->bundle = rg_cbor_get_bytes(&in);
		if (node->bundle.len > RG_BUNDLE_MAX)
			rg_cbor_set_error(
				&in, "a bundle is over the limit of %d bytes",
				RG_BUNDLE_MAX);
	}
	err = rg_cbor_get_end(&in);
	if (!err)
		return 0;
	rg_node_list_free(list);
	return rg_prefix_error(err, "the gateway's list of nodes");
}

void rg_node_list_free(struct rg_node_list *list)
{
	free(list->nodes);
	*list = (struct rg_node_list){};
}
