/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Builds, saves, loads and verifies a report: the JSON document that states
 * what one request's REL proves. lib/render displays one.
 *
 * A report is built in this order: rg_report_new_attested(), any
 * rg_report_add_nack(), rg_report_set_accepted_wrap(), rg_report_add_entry()
 * for each entry, rg_report_finish(). A local report skips the NACKs and the
 * wrap.
 */
#ifndef RELGATE_REPORT_H
#define RELGATE_REPORT_H

#include <jansson.h>

#include "lib/protocol/channel.h"
#include "lib/protocol/rel.h"

/* Also the version of a report's client metadata and of its bundles. */
#define RG_REPORT_VERSION 2

/* A candidate that the device refused to use. */
struct rg_refusal {
	struct rg_span node; /* as its bundle claims; may be empty */
	struct rg_endpoint endpoint;
	struct rg_span reason;
};

/*
 * What only the device knows about a request, stored as "evidence.notes". Each
 * wrap commits to the digest of the encoding, so the node's signature covers
 * the metadata although the node never sees it.
 */
struct rg_client_metadata {
	uint64_t time; /* of the request, in POSIX seconds */
	const char *service; /* NULL: the node's only app */
	struct rg_span bundles[RG_MAX_CANDIDATES];
	size_t candidate_count;
	const struct rg_refusal *refusals;
	size_t refusal_count;
	bool single_node; /* the gateway offered no other usable node */
	const struct rg_trust *trust; /* that validated the candidates */
};

/**
 * rg_client_metadata_encode() - encode client metadata with a random salt
 * @out: the CBOR is appended here
 * @metadata: the metadata
 */
void rg_client_metadata_encode(struct rg_buf *out,
			       const struct rg_client_metadata *metadata);

struct rg_report;

/**
 * rg_report_new_local() - start a report for an unattested request on this node
 * @policy: the node's policy, which must outlive the report
 *
 * Return: the report, for rg_report_free().
 */
struct rg_report *rg_report_new_local(const struct rg_policy *policy);

/**
 * rg_report_new_attested() - start a report for a device's request
 * @verifier: validates the nodes; must outlive the report
 * @metadata: from rg_client_metadata_encode()
 *
 * Malformed metadata or an invalid candidate makes the report incomplete.
 *
 * Return: the report, for rg_report_free().
 */
struct rg_report *rg_report_new_attested(struct rg_verifier *verifier,
					 struct rg_span metadata);

/**
 * rg_report_add_nack() - verify a candidate's NACK and add it to the evidence
 * @report: an attested report, before rg_report_set_accepted_wrap()
 * @frame: the payload of the NACK frame
 *
 * Return: 0, or -EBADMSG after interrupting the report.
 */
int rg_report_add_nack(struct rg_report *report, struct rg_span frame);

/**
 * rg_report_set_accepted_wrap() - identify the candidate that accepted
 * @report: an attested report with no entries yet
 * @wrap: the encoded wrap. The report is interrupted unless it commits to the
 *   report's metadata and is for a candidate that has sent no NACK.
 */
void rg_report_set_accepted_wrap(struct rg_report *report, struct rg_span wrap);

/**
 * rg_report_add_entry() - verify the next REL entry and add it
 * @report: an unfinished report
 * @encoded: the entry
 *
 * An authentic entry that violates a guarantee is not an error: it is listed,
 * and makes the report incomplete.
 *
 * Return: 0, -EBADMSG, or an error of rg_rel_check() or spool_append(). An
 * error interrupts the report.
 */
int rg_report_add_entry(struct rg_report *report, struct rg_span encoded);

/**
 * rg_report_interrupt() - make a report incomplete and reject further entries
 * @report: an unfinished report
 * @reason: added to "problems", unless the report was already interrupted
 */
void rg_report_interrupt(struct rg_report *report, const char *reason);

/**
 * rg_report_finish() - compute a report's result, evidence and warnings
 * @report: an unfinished report; without a valid final entry it is incomplete
 */
void rg_report_finish(struct rg_report *report);

/**
 * rg_report_free() - free a report
 * @report: the report, or NULL
 */
void rg_report_free(struct rg_report *report);

/**
 * rg_report_freep() - cleanup handler for rg_autoreport
 * @report: points to a report or to NULL
 */
void rg_report_freep(struct rg_report **report);
#define rg_autoreport RG_CLEANUP(rg_report_freep)

/**
 * rg_report_is_complete() - read the "complete" field
 * @report: a finished or loaded report
 *
 * Return: the field's value, which a loaded report only claims until verified.
 */
bool rg_report_is_complete(const struct rg_report *report);

/**
 * rg_report_get_json() - get a report's JSON tree
 * @report: the report
 *
 * Do not print the tree: bodies and evidence are references to the spool, and
 * in a large loaded report the event lists have their true sizes but may hold
 * placeholders. fields.h reads both.
 *
 * Return: the tree, which @report owns.
 */
const json_t *rg_report_get_json(const struct rg_report *report);

/**
 * rg_report_write() - write a report as ASCII JSON
 * @report: finished, or loaded with RG_REPORT_TO_VERIFY
 * @fd: the destination
 *
 * Return: 0, -EINVAL if a value cannot be encoded, or the negative errno of an
 * I/O error.
 */
int rg_report_write(const struct rg_report *report, int fd);

/**
 * rg_report_save() - replace a file with a report, with mode 0600
 * @report: as for rg_report_write()
 * @path: the file
 *
 * Return: 0 or a negative errno.
 */
int rg_report_save(const struct rg_report *report, const char *path);

/* The most bytes of one body that RG_REPORT_TO_PRINT guarantees to load. */
#define RG_REPORT_PRINT_BODY_MAX ((size_t)4 * 1024 * 1024)

/*
 * Selects how much of the bodies and evidence, which are most of a file,
 * rg_report_load() reads.
 */
enum rg_report_use {
	RG_REPORT_TO_LIST, /* no long string */
	RG_REPORT_TO_PRINT, /* the start of each long string */
	RG_REPORT_TO_VERIFY, /* everything; also needed to write it again */
};

/**
 * rg_report_load() - read a saved report without verifying it
 * @path: the file, which may be untrusted
 * @use: how much to read
 * @report: on success, receives the report, for rg_report_free()
 *
 * Return: 0, -EINVAL if the file is not a report of a supported version, -EFBIG
 * if a part exceeds the memory limits, or the negative errno of an I/O error.
 */
int rg_report_load(const char *path, enum rg_report_use use,
		   struct rg_report **report);

/**
 * rg_report_verify() - rebuild a report from its evidence and compare the two
 * @report: loaded with RG_REPORT_TO_VERIFY
 * @trust: the reader's trust anchors; may be NULL if @report is not attested
 *
 * The evidence is checked as of the request's time. On success the warnings
 * also cover the limits of @trust and of this machine's TLS roots, and anything
 * in an earlier version's report that the current version would refuse.
 *
 * Return: 0 if the rebuilt report is complete and equal in every field, -EPERM
 * if @report is not attested, -EBADMSG, or the spool's read error.
 */
int rg_report_verify(struct rg_report *report, const struct rg_trust *trust);

/**
 * rg_report_get_warnings() - list the limits on what a report proves
 * @report: a report that is finished or loaded
 *
 * Return: a borrowed array of objects, each with a fixed "code" that occurs at
 * most once, and a "message": one line that is safe for a terminal.
 */
const json_t *rg_report_get_warnings(const struct rg_report *report);

/**
 * rg_report_preview_warnings() - list the warnings that are known so far
 * @report: an unfinished report, after rg_report_set_accepted_wrap()
 *
 * Return: a new array, in the form that rg_report_get_warnings() returns.
 */
json_t *rg_report_preview_warnings(const struct rg_report *report);

#endif
