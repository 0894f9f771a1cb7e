/* SPDX-License-Identifier: Apache-2.0 */
/* A gateway's list of nodes. Nothing in it is trusted until it is verified. */
#ifndef RELGATE_PROTOCOL_NODE_LIST_H
#define RELGATE_PROTOCOL_NODE_LIST_H

#include "lib/base/address.h"

#define RG_NODE_LIST_TYPE "application/cbor"
#define RG_NODE_LIST_MAX (128 * 1024 * 1024)
#define RG_NODE_LIST_MAX_NODES 4096

struct rg_node_list_entry {
	struct rg_endpoint endpoint;
	struct rg_span bundle; /* at most RG_BUNDLE_MAX bytes */
};

struct rg_node_list {
	struct rg_node_list_entry *nodes;
	size_t count;
};

/**
 * rg_node_list_encode() - append a node list as CBOR
 * @out: the destination
 * @list: the nodes
 */
void rg_node_list_encode(struct rg_buf *out, const struct rg_node_list *list);

/**
 * rg_node_list_decode() - parse a node list, without verifying its bundles
 * @list: receives bundles that point into @encoded; empty after an error
 * @encoded: the body of a response to RG_PATH_BUNDLES
 *
 * Return: 0, -EBADMSG or -EPROTONOSUPPORT.
 */
int rg_node_list_decode(struct rg_node_list *list, struct rg_span encoded);

/**
 * rg_node_list_free() - free a decoded list, and leave it empty
 * @list: from rg_node_list_decode()
 */
void rg_node_list_free(struct rg_node_list *list);

#endif
