// SPDX-License-Identifier: Apache-2.0
/* Verifies a saved report by rebuilding it from its evidence and comparing. */
#include "lib/base/text.h"

#include "private.h"

/* Besides the bundles, client metadata has only a few short refusals. */
#define METADATA_MAX ((size_t)2 * RG_MAX_CANDIDATES * RG_BUNDLE_MAX)
/*
 * The most bytes of entries, excluding bodies, that are replayed before the
 * signature is checked. Each byte can need 100 bytes in the report's tree.
 */
#define UNCHECKED_SIZE_MAX ((size_t)128 * 1024)
#define BODY_ENTRY_SIZE 8

/* Splits a saved report's base64 evidence into entries. */
struct entry_reader {
	struct spool_reader text;
	struct rg_buf bytes;
};

static void close_entry_reader(struct entry_reader *reader)
{
	spool_close(&reader->text);
	rg_buf_free(&reader->bytes);
}

/* Returns 1 with an @entry that lasts until the next call, or 0 at the end. */
static int read_entry(struct entry_reader *reader, struct rg_span *entry)
{
	struct rg_span piece;

	for (;;) {
		struct rg_cbor_reader in =
			RG_CBOR_READER(rg_buf_to_span(&reader->bytes));
		int err;

		*entry = rg_cbor_get_item(&in);
		if (!in.error) {
			rg_buf_consume(&reader->bytes, entry->len);
			return 1;
		}
		if (reader->bytes.len > RG_REL_ENTRY_MAX)
			return rg_cbor_get_end(&in);
		if (!spool_read(&reader->text, &piece))
			break;
		err = rg_buf_decode_base64(&reader->bytes, piece);
		if (err)
			return err;
	}
	if (!reader->text.error && reader->bytes.len)
		return rg_set_error(-EBADMSG,
				    "an entry is malformed or cut short");
	return reader->text.error;
}

/* Checks the node's signature over all entries, in constant memory. */
static int check_signature(const struct rg_rel_checker *initial,
			   const struct rg_report *saved, const json_t *entries)
{
	RG_CLEANUP(close_entry_reader)
	struct entry_reader reader = { .text = spool_open(saved->spool,
							  entries) };
	/* @initial has seen no entry, so its chain owns no memory yet. */
	RG_CLEANUP(rg_rel_checker_free)
	struct rg_rel_checker checker = *initial;
	struct rg_rel_entry decoded;
	struct rg_span entry;
	int ret;

	while ((ret = read_entry(&reader, &entry)) > 0) {
		ret = rg_rel_check(&checker, entry, &decoded);
		if (ret)
			return ret;
	}
	if (!ret && !checker.finalized)
		return rg_set_error(-EBADMSG, "the record has no final entry");
	return ret;
}

/*
 * Returns what @entry counts towards UNCHECKED_SIZE_MAX. A body stays in the
 * spool, and adds at most one integer to "chunks".
 */
static size_t get_unchecked_size(struct rg_span entry)
{
	struct rg_cbor_reader in = RG_CBOR_READER(entry);

	rg_cbor_get_tuple(&in, 2);
	rg_cbor_get_uint(&in, UINT64_MAX);
	return rg_rel_event_get_kind(in.rest) == RG_EVENT_BODY ?
		       BODY_ENTRY_SIZE :
		       entry.len;
}

/* Entries are untrusted, so a large tree is built only from signed ones. */
static int replay_entries(struct rg_report *report,
			  const struct rg_report *saved, const json_t *entries)
{
	RG_CLEANUP(close_entry_reader)
	struct entry_reader reader = { .text = spool_open(saved->spool,
							  entries) };
	const struct rg_rel_checker initial = report->rel;
	size_t unchecked_size = 0;
	bool checked = !initial.policy;
	struct rg_span entry;
	int ret;

	while ((ret = read_entry(&reader, &entry)) > 0) {
		unchecked_size += get_unchecked_size(entry);
		ret = 0;
		if (!checked && unchecked_size > UNCHECKED_SIZE_MAX) {
			ret = check_signature(&initial, saved, entries);
			checked = true;
		}
		ret = ret ?: rg_report_add_entry(report, entry);
		if (ret)
			return ret;
	}
	return ret;
}

/* Returns an empty span for invalid base64, which every later check rejects. */
static struct rg_span decode_base64_field(struct rg_buf *scratch,
					  const struct rg_report *saved,
					  const json_t *string)
{
	spool_autoclose struct spool_reader reader =
		spool_open(saved->spool, string);
	struct rg_span piece;
	int err = 0;

	scratch->len = 0;
	while (!err && scratch->len <= METADATA_MAX &&
	       spool_read(&reader, &piece))
		err = rg_buf_decode_base64(scratch, piece);
	if (err || reader.error)
		scratch->len = 0;
	return rg_buf_to_span(scratch);
}

static struct rg_report *rebuild_report(const struct rg_report *saved,
					struct rg_verifier *verifier)
{
	const json_t *evidence = json_object_get(saved->json, "evidence");
	rg_autobuf struct rg_buf scratch = {};
	struct rg_report *report;
	const json_t *nack;
	size_t i;

	report = report_new_from_metadata(
		verifier,
		decode_base64_field(&scratch, saved,
				    json_object_get(evidence, "notes")),
		(unsigned int)report_get_integer(saved->json, "version"));
	report->saved_roots = json_object_get(evidence, "trustedRoots");
	json_array_foreach(json_object_get(evidence, "nacks"), i, nack)
		if (rg_report_add_nack(
			    report, decode_base64_field(&scratch, saved, nack)))
			break;
	rg_report_set_accepted_wrap(
		report, decode_base64_field(&scratch, saved,
					    json_object_get(evidence, "wrap")));
	if (replay_entries(report, saved, json_object_get(evidence, "entries")))
		rg_report_interrupt(report, rg_get_error());
	rg_report_finish(report);
	return report;
}

/* "Proven" is the rebuilt report, and "claimed" the saved one. */
struct comparison {
	const struct spool *proven;
	const struct spool *claimed;
	struct rg_buf path; /* of the first difference */
	int error;
};

static bool strings_equal(struct comparison *comparison, const json_t *proven,
			  const json_t *claimed)
{
	spool_autoclose struct spool_reader a =
		spool_open(comparison->proven, proven);
	spool_autoclose struct spool_reader b =
		spool_open(comparison->claimed, claimed);
	struct rg_span left, right;

	do {
		spool_read(&a, &left);
		spool_read(&b, &right);
		comparison->error = a.error ?: b.error;
		if (comparison->error || !rg_span_equal(left, right))
			return false;
	} while (left.len);
	return true;
}

static bool values_equal(struct comparison *comparison, const json_t *proven,
			 const json_t *claimed);

static bool arrays_equal(struct comparison *comparison, const json_t *proven,
			 const json_t *claimed)
{
	cursor_autoclose struct report_cursor cursor = { .array = claimed };
	const size_t len = comparison->path.len;
	const json_t *item;
	size_t i;

	if (json_array_size(proven) != json_array_size(claimed))
		return false;
	json_array_foreach(proven, i, item) {
		rg_buf_printf(&comparison->path, "[%zu]", i);
		if (!values_equal(comparison, item,
				  report_cursor_get(&cursor, i)))
			return false;
		comparison->path.len = len;
	}
	return true;
}

static bool objects_equal(struct comparison *comparison, const json_t *proven,
			  const json_t *claimed)
{
	const size_t len = comparison->path.len;
	const json_t *value;
	const char *name;

	json_object_foreach((json_t *)proven, name, value) {
		rg_buf_printf(&comparison->path, ".%s", name);
		if (!values_equal(comparison, value,
				  json_object_get(claimed, name)))
			return false;
		comparison->path.len = len;
	}
	json_object_foreach((json_t *)claimed, name, value) {
		if (json_object_get(proven, name))
			continue;
		rg_buf_printf(&comparison->path, ".%s", name);
		return false;
	}
	return true;
}

static bool values_equal(struct comparison *comparison, const json_t *proven,
			 const json_t *claimed)
{
	if (!claimed || json_typeof(proven) != json_typeof(claimed))
		return false;
	if (json_is_object(proven))
		return objects_equal(comparison, proven, claimed);
	if (json_is_array(proven))
		return arrays_equal(comparison, proven, claimed);
	if (json_is_string(proven))
		return strings_equal(comparison, proven, claimed);
	return json_equal(proven, claimed);
}

/* Version 1 had no firmware pins, so an unpinned release is only a warning. */
static bool has_unpinned_firmware(const struct rg_node *nodes, size_t count,
				  const struct rg_trust *trust)
{
	for (size_t i = 0; i < count; i++)
		if (!rg_trust_allows_firmware(trust, nodes[i].firmware_release))
			return true;
	return false;
}

/*
 * The saved warnings follow from the device's trust file and TLS roots. The
 * reader's trust file may be weaker and its roots fewer, so the result covers
 * the limits of both.
 */
static json_t *compute_reader_warnings(const struct rg_report *rebuilt)
{
	const struct rg_trust *trust = rebuilt->trust;
	json_auto_t *json = json_copy(rebuilt->json);

	report_set_field(json, "version", json_integer(rebuilt->version));
	report_set_field(json, "evidence",
			 json_pack("{so}", "trustedRoots",
				   report_filter_system_roots(
					   json_object_get(rebuilt->evidence,
							   "trustedRoots"))));
	if (!trust->log.quorum)
		report_set_field(json, "trust",
				 json_pack("{si}", "witnesses", 0));
	if (has_unpinned_firmware(rebuilt->candidates, rebuilt->candidate_count,
				  trust) ||
	    has_unpinned_firmware(rebuilt->workers, rebuilt->worker_count,
				  trust))
		report_set_field(json, "unpinnedFirmware", json_true());
	return report_compute_warnings(json);
}

/*
 * Copies the fields for rg_report.rebuilt_fields. None of them refers to the
 * spool, so the copy can outlive the rebuilt report.
 */
static json_t *copy_node_fields(const json_t *json)
{
	static const char *const names[] = { "candidates", "attestations",
					     "infrastructure", "policy",
					     "trust" };
	json_t *fields = json_object();

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		report_set_field(
			fields, names[i],
			json_deep_copy(json_object_get(json, names[i])));
	return fields;
}

int rg_report_verify(struct rg_report *saved, const struct rg_trust *trust)
{
	rg_auto_verifier struct rg_verifier *verifier = rg_verifier_new(trust);
	json_auto_t *warnings = NULL, *fields = NULL;
	rg_autoreport struct rg_report *rebuilt = NULL;
	struct comparison comparison = { .claimed = saved->spool };
	const json_t *problems;

	if (!json_is_true(json_object_get(saved->json, "attested")))
		return rg_set_error(
			-EPERM,
			"the report is not attested, so no signature covers it");
	rebuilt = rebuild_report(saved, verifier);
	problems = json_object_get(rebuilt->json, "problems");
	if (!rg_report_is_complete(rebuilt))
		return rg_set_error(
			-EBADMSG, "%s",
			json_string_value(json_array_get(problems, 0)));
	warnings = compute_reader_warnings(rebuilt);
	if (rebuilt->version == 1) {
		fields = copy_node_fields(rebuilt->json);
		report_reduce_to_v1(rebuilt);
	}
	comparison.proven = rebuilt->spool;
	if (!values_equal(&comparison, rebuilt->json, saved->json) &&
	    !comparison.error)
		comparison.error = rg_set_error(
			-EBADMSG, "%s is not what the signed evidence gives",
			rg_buf_to_str(&comparison.path));
	rg_buf_free(&comparison.path);
	if (!comparison.error) {
		json_decref(saved->warnings);
		saved->warnings = json_incref(warnings);
		json_decref(saved->rebuilt_fields);
		saved->rebuilt_fields = json_incref(fields);
	}
	return comparison.error;
}
