/* SPDX-License-Identifier: Apache-2.0 */
/* The state of a report, and the functions that build each part of its JSON. */
#ifndef RELGATE_REPORT_PRIVATE_H
#define RELGATE_REPORT_PRIVATE_H

#include "lib/tlog/entry.h"

#include "fields.h"

/* One tool call. */
struct report_call {
	json_t *json; /* in "outboundCalls" */
	struct spool_string body; /* extents within the spooled entries */
	int64_t length; /* from the head; may be an RG_LENGTH_* value */
	const char *dataset; /* of its tool, or NULL */
	uint64_t withheld_size; /* bytes of queries to @dataset */
	bool open; /* no outcome yet */
	bool tls;
	bool sent; /* a connection was chosen for it */
};

/* A node whose REL may have member entries. */
struct report_leader {
	json_t *json; /* in "candidates" or "attestations" */
	size_t follower_count; /* member entries read from the current REL */
	/*
	 * A worker's REL chain after its last complete set of member entries.
	 */
	struct rg_chain after_members;
};

struct rg_report {
	json_t *json;
	struct spool *spool;
	struct segment_store *segments; /* only if it was loaded */
	json_t *warnings;
	/* Of a verified earlier version: rebuilt fields, for display only. */
	json_t *rebuilt_fields;

	/* The remaining fields are used only while building. */
	/* Selects the checks. Only a rebuild has an earlier version. */
	unsigned int version;
	json_t *evidence; /* becomes the last field */
	/* In a rebuild, the TLS roots that the original device trusted. */
	const json_t *saved_roots;
	struct spool_string entries;
	/* The end of the current entry, whose copy is last in the spool. */
	const uint8_t *entry_end;
	bool closed; /* interrupted or finished */
	struct rg_rel_checker rel;

	/* For an attested request only. */
	struct rg_verifier *verifier;
	const struct rg_trust *trust; /* that of @verifier */
	uint64_t time;
	uint8_t commitment[RG_DIGEST_SIZE]; /* digest of the metadata */
	uint8_t request[RG_DIGEST_SIZE]; /* digest of the accepted wrap */
	struct rg_node candidates[RG_MAX_CANDIDATES];
	bool declined[RG_MAX_CANDIDATES];
	size_t candidate_count;

	/* JSON objects serve as hash tables. */
	json_t *merged; /* list name and item fields -> item */
	json_t *call_index; /* call ID -> index in @calls */
	/* Also has a "DIGEST SERVICE" key for each item of "attestations". */
	json_t *worker_index; /* bundle digest -> index in @workers */
	struct report_call *calls;
	size_t call_count;
	struct rg_node *workers;
	struct report_leader *worker_leaders; /* one for each of @workers */
	size_t worker_count;
	struct report_leader leader; /* the node that accepted the request */
	json_t *member_index; /* follower's bundle digest -> node object */
};

/**
 * report_new() - allocate a report with its initial fields
 *
 * Return: the report, for rg_report_free().
 */
struct rg_report *report_new(void);

/**
 * report_add_problem() - add to "problems", which makes the report incomplete
 * @report: the report being built
 * @format: a printf format
 * @...: its arguments
 *
 * rg_report_verify() rejects a report with any problem, so the wording of a
 * problem is not part of the stored format.
 */
void report_add_problem(struct rg_report *report, const char *format, ...)
	RG_PRINTF(2, 3);

/**
 * report_append_item() - append to a top-level list
 * @report: the report being built
 * @list: the list's key
 * @item: an object, whose "entry" is set to the index of the current entry. The
 *   reference is stolen.
 *
 * Return: @item, which the report owns.
 */
json_t *report_append_item(struct rg_report *report, const char *list,
			   json_t *item);

/**
 * report_merge_item() - append to a list, or add to an equal item's "count"
 * @report: the report being built
 * @list: the list's key
 * @item: an object; the reference is stolen
 * @count: the number of occurrences. The sum saturates at INT64_MAX.
 */
void report_merge_item(struct rg_report *report, const char *list, json_t *item,
		       uint64_t count);

/**
 * report_set_policy() - set "policy" and "infrastructure"
 * @report: the report being built
 * @object: the report's top level, or an item of "attestations"
 * @policy: the node's policy. Only the rules that are in force are listed.
 */
void report_set_policy(const struct rg_report *report, json_t *object,
		       const struct rg_policy *policy);

/**
 * report_describe_endpoint() - convert an endpoint to JSON
 * @endpoint: the endpoint
 *
 * Return: a new object with "address" and "port".
 */
json_t *report_describe_endpoint(const struct rg_endpoint *endpoint);

/**
 * report_describe_node() - convert a validated node to JSON
 * @node: the node
 * @bundle: its encoded bundle
 * @service: the requested app, or empty for all of the node's apps
 *
 * Return: a new object.
 */
json_t *report_describe_node(const struct rg_node *node, struct rg_span bundle,
			     struct rg_span service);

/**
 * report_describe_denial() - convert a denied destination to JSON
 * @event: an RG_EVENT_DENIED
 *
 * Return: a new object with "address", "port" and "protocol".
 */
json_t *report_describe_denial(const struct rg_rel_event *event);

/**
 * report_handle_call() - open a tool call
 * @report: the report being built
 * @event: an RG_EVENT_CALL
 */
void report_handle_call(struct rg_report *report,
			const struct rg_rel_event *event);

/**
 * report_handle_peer() - record the server that received a call
 * @report: the report being built
 * @event: an RG_EVENT_PEER
 */
void report_handle_peer(struct rg_report *report,
			const struct rg_rel_event *event);

/**
 * report_handle_body() - append bytes to a call's body
 * @report: the report being built
 * @event: an RG_EVENT_BODY
 */
void report_handle_body(struct rg_report *report,
			const struct rg_rel_event *event);

/**
 * report_handle_query() - count the withheld bytes of a data set query
 * @report: the report being built
 * @event: an RG_EVENT_QUERY
 */
void report_handle_query(struct rg_report *report,
			 const struct rg_rel_event *event);

/**
 * report_handle_trailers() - record a call's trailers
 * @report: the report being built
 * @event: an RG_EVENT_TRAILERS
 */
void report_handle_trailers(struct rg_report *report,
			    const struct rg_rel_event *event);

/**
 * report_handle_outcome() - record a call's result and close the call
 * @report: the report being built
 * @event: an RG_EVENT_OUTCOME
 */
void report_handle_outcome(struct rg_report *report,
			   const struct rg_rel_event *event);

/**
 * report_close_open_calls() - close each call that has no outcome, as an error
 * @report: the report being finished
 */
void report_close_open_calls(struct rg_report *report);

/**
 * report_handle_attestation() - list a worker as validated or refused
 * @report: the report being built
 * @event: an RG_EVENT_ATTESTATION
 */
void report_handle_attestation(struct rg_report *report,
			       const struct rg_rel_event *event);

/**
 * report_handle_worker() - verify a worker's REL and list the call
 * @report: the report being built
 * @event: an RG_EVENT_WORKER
 */
void report_handle_worker(struct rg_report *report,
			  const struct rg_rel_event *event);
/**
 * report_handle_member() - validate and list a follower, or report a problem
 * @report: the report being built
 * @state: of @leader's REL
 * @leader: the node whose REL has @event; NULL if it is not attested
 * @event: an RG_EVENT_MEMBER
 */
void report_handle_member(struct rg_report *report, struct report_leader *state,
			  const struct rg_node *leader,
			  const struct rg_rel_event *event);
/**
 * report_has_all_members() - check that a REL has an entry for each follower
 * @state: of @leader's REL
 * @leader: any validated node
 *
 * Return: true if so, or if @leader is in no ensemble.
 */
bool report_has_all_members(const struct report_leader *state,
			    const struct rg_node *leader);
/**
 * report_check_member_count() - report a problem if a REL omits a follower
 * @report: the report being built
 * @state: of @leader's REL, at its final entry
 * @leader: the node that signed it; NULL if it is not attested
 */
void report_check_member_count(struct rg_report *report,
			       const struct report_leader *state,
			       const struct rg_node *leader);
/**
 * report_set_backend_denials() - set backendDenials and backendDenialsTotal
 * @object: the report's top level, or an item of workerCalls
 * @count: denials while the request was open
 * @total: denials since the node booted
 */
void report_set_backend_denials(json_t *object, uint64_t count, uint64_t total);

/**
 * report_find_worker() - look up a worker by its bundle's digest
 * @report: the report being built
 * @digest: the SHA-256 digest of the bundle
 *
 * Return: the worker, valid until another is added, or NULL unless this report
 * has validated that bundle.
 */
const struct rg_node *report_find_worker(const struct rg_report *report,
					 const uint8_t digest[RG_DIGEST_SIZE]);

/**
 * report_new_from_metadata() - rg_report_new_attested() for any version
 * @verifier: validates the nodes; must outlive the report
 * @metadata: encoded client metadata, which must have @version
 * @version: selects the checks that apply
 *
 * Return: the report, for rg_report_free().
 */
struct rg_report *report_new_from_metadata(struct rg_verifier *verifier,
					   struct rg_span metadata,
					   unsigned int version);

/**
 * report_reduce_to_v1() - keep exactly the fields that version 1 wrote
 * @report: a finished, complete rebuild
 */
void report_reduce_to_v1(struct rg_report *report);

/**
 * report_list_trusted_roots() - list the calls' TLS roots that are trusted
 * @report: the report being built. A rebuild uses its saved roots in place of
 *   this machine's.
 *
 * Return: a new array of SHA-256 digests in hex.
 */
json_t *report_list_trusted_roots(const struct rg_report *report);

/**
 * report_filter_system_roots() - select the roots that this machine trusts
 * @digests: an array of certificates' SHA-256 digests in hex
 *
 * Return: a new array with a subset of @digests.
 */
json_t *report_filter_system_roots(const json_t *digests);

/**
 * report_compute_warnings() - derive the warnings from a report's other fields
 * @json: the report's tree, which may be untrusted
 *
 * Return: a new array, in the form that rg_report_get_warnings() returns.
 */
json_t *report_compute_warnings(const json_t *json);

#endif
