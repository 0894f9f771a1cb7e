// SPDX-License-Identifier: Apache-2.0
/* NACKs: a candidate's signed statement that it will never open a wrap. */
#include "channel.h"
#include "rel.h"

#define NACK_VERSION 1

void rg_nack_encode(struct rg_buf *out, struct rg_span wrap,
		    struct rg_span signed_summary)
{
	const struct rg_rel_event final = {
		.kind = RG_EVENT_FINAL,
		.final = { .is_signed = true, .bytes = signed_summary },
	};
	rg_autobuf struct rg_buf event = {}, entry = {};
	struct rg_chain chain = {};

	rg_rel_event_encode(&event, &final);
	rg_chain_append(&chain, &entry, rg_buf_to_span(&event));
	rg_cbor_put_uint(out, RG_FRAME_NACK);
	rg_cbor_put_array(out, 3);
	rg_cbor_put_uint(out, NACK_VERSION);
	rg_cbor_put_bytes(out, wrap);
	rg_cbor_put_bytes(out, rg_buf_to_span(&entry));
}

int rg_nack_decode(struct rg_nack *nack, struct rg_span frame)
{
	struct rg_cbor_reader in = RG_CBOR_READER(frame);
	int err;

	rg_cbor_get_frame_type(&in, RG_FRAME_NACK);
	rg_cbor_get_versioned(&in, NACK_VERSION, 3);
	nack->wrap = rg_cbor_get_bytes(&in);
	nack->entry = rg_cbor_get_bytes(&in);
	err = rg_cbor_get_end(&in);
	return err ? rg_prefix_error(err, "a NACK") : 0;
}

int rg_nack_check(const struct rg_nack *nack, const struct rg_node *node)
{
	uint8_t request[RG_DIGEST_SIZE];
	RG_CLEANUP(rg_rel_checker_free)
	struct rg_rel_checker checker = {
		.node = node,
		.policy = node->policy,
		.request = request,
		.declined = true,
	};
	struct rg_rel_entry entry;
	int err;

	rg_sha256(request, nack->wrap);
	err = rg_rel_check(&checker, nack->entry, &entry);
	if (!err && !checker.finalized)
		err = rg_set_error(-EBADMSG, "the entry is not a final entry");
	return err ? rg_prefix_error(err, "the NACK of %s", node->name) : 0;
}
