// SPDX-License-Identifier: Apache-2.0
/*
 * A log's witness list file, and the client of the C2SP tlog-witness protocol.
 */
#include <inttypes.h>
#include <string.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/base/url.h"
#include "lib/fs/file.h"

#include "fetch.h"
#include "logfile.h"
#include "publish.h"

#define LIST_FORMAT "relgate-witnesses@v"
#define LIST_HEADER LIST_FORMAT "1\nquorum "
#define LIST_MAX ((size_t)256 * 1024)
#define RESPONSE_MAX ((size_t)64 * 1024)
#define TIMEOUT_MS 30000

/* Parses "VKEY URL". The caller frees @key on failure too. */
static int parse_witness(struct rg_span line, struct rg_note_key *key,
			 struct rg_span *url)
{
	RG_CLEANUP(rg_url_free) struct rg_url parsed = { 0 };
	struct rg_span vkey;
	int err;

	if (!rg_span_split(&line, ' ', &vkey))
		return rg_set_error(
			-EINVAL,
			"expected the witness's key, a space and its URL");
	*url = line;
	err = rg_note_key_parse(key, vkey);
	if (!err && key->type != RG_NOTE_COSIGNATURE)
		return rg_set_error(-EINVAL, "%s is not a witness's key",
				    key->name);
	return err ?: rg_url_parse(&parsed, line);
}

/* Returns the HTTP status, with the body in @response; or a negative errno. */
static int post_checkpoint(struct rg_tiles *tiles, const char *url,
			   uint64_t old_size, struct rg_span checkpoint,
			   struct rg_buf *response)
{
	const struct rg_fetch_options options = { .max = RESPONSE_MAX,
						  .timeout_ms = TIMEOUT_MS };
	rg_autobuf struct rg_buf body = { 0 };
	struct rg_merkle_path path = { 0 };
	int err = old_size ? rg_consistency_build(&tiles->tree, old_size,
						  tiles->size, &path) :
			     0;

	if (err)
		return err;
	rg_buf_printf(&body, "old %" PRIu64 "\n", old_size);
	rg_merkle_path_format(&body, &path);
	rg_buf_append(&body, checkpoint);
	rg_buf_free(response);
	return rg_fetch_post(url, &options, rg_buf_to_span(&body), response);
}

/*
 * Appends only a signature line that verifies: an invalid one could make every
 * reader reject the checkpoint.
 */
static int extract_cosignature(struct rg_span response,
			       struct rg_span checkpoint,
			       const struct rg_note_key *key,
			       struct rg_buf *out)
{
	struct rg_note note;
	struct rg_span line;
	int err = rg_note_parse(&note, checkpoint);

	if (err)
		return err;
	note.signatures = response;
	line = rg_note_find_valid_signature(&note, key);
	rg_buf_append(out, line);
	return line.len ?
		       0 :
		       rg_set_error(-EACCES,
				    "the response holds no valid cosignature");
}

static int request_cosignature(struct rg_tiles *tiles, struct rg_span witness,
			       uint64_t old_size, struct rg_span checkpoint,
			       struct rg_buf *cosignatures)
{
	rg_autokey struct rg_note_key key = { 0 };
	rg_autobuf struct rg_buf response = { 0 };
	struct rg_span text = { 0 }, line = { 0 };
	rg_autofree char *prefix = NULL;
	rg_autofree char *url = NULL;
	int ret = parse_witness(witness, &key, &text);

	if (ret)
		return rg_prefix_error(
			ret, "the log's file \"" WITNESS_LIST_NAME "\"");
	prefix = rg_span_dup(text);
	url = rg_url_join(prefix, "add-checkpoint");
	ret = post_checkpoint(tiles, url, old_size, checkpoint, &response);
	text = rg_buf_to_span(&response);
	/* The body of a 409 is the size that the witness cosigned last. */
	if (ret == 409 && rg_span_split(&text, '\n', &line) &&
	    !rg_parse_uint(line, UINT64_MAX, &old_size))
		ret = post_checkpoint(tiles, url, old_size, checkpoint,
				      &response);

	text = rg_buf_to_span(&response);
	if (ret == 200)
		ret = extract_cosignature(text, checkpoint, &key, cosignatures);
	else if (ret >= 0)
		ret = rg_set_error(-EACCES, "HTTP status %d: %.*s", ret,
				   (int)strcspn(rg_buf_to_str(&response), "\n"),
				   rg_buf_to_str(&response));
	return ret ? rg_prefix_error(ret, "witness %s", key.name) : 0;
}

static int set_list_error(struct rg_span text)
{
	struct rg_span version;

	if (rg_span_skip_prefix(&text, LIST_FORMAT) &&
	    rg_span_split(&text, '\n', &version) &&
	    !rg_span_equal_str(version, "1"))
		return rg_set_error(
			-EPROTONOSUPPORT,
			"the log's file \"" WITNESS_LIST_NAME
			"\" has version %.*s, and this relgate reads version 1",
			RG_SPAN_ARG(version));
	return rg_set_error(
		-EBADMSG,
		"the log's file \"" WITNESS_LIST_NAME
		"\" is malformed; \"relgate-log init --witness\" rewrites it");
}

/* Appends a line for each witness to @lines. A log with no list has none. */
static int read_witness_list(const struct rg_tiles *tiles, struct rg_buf *lines,
			     uint64_t *quorum)
{
	rg_autobuf struct rg_buf list = { 0 };
	int err = rg_tiles_read(tiles, WITNESS_LIST_NAME, LIST_MAX, &list);
	struct rg_span text = rg_buf_to_span(&list), line;

	*quorum = 0;
	if (err)
		return err == -ENOENT ? 0 : err;
	if (!rg_span_skip_prefix(&text, LIST_HEADER) ||
	    !rg_span_split(&text, '\n', &line) ||
	    rg_parse_uint(line, RG_LOG_WITNESSES_MAX, quorum))
		return set_list_error(rg_buf_to_span(&list));
	rg_buf_append(lines, text);
	return 0;
}

static int add_witness(struct rg_buf *lines, const char *witness)
{
	rg_autokey struct rg_note_key key = { 0 };
	struct rg_span url;
	int err = parse_witness(rg_span_from_str(witness), &key, &url);

	if (err)
		return err;
	if (memmem(rg_buf_to_str(lines), lines->len, witness,
		   strcspn(witness, " ")))
		return rg_set_error(-EINVAL, "%s is listed twice", key.name);
	rg_buf_printf(lines, "%s\n", witness);
	return 0;
}

int rg_format_witness_list(struct rg_buf *list, const struct rg_tiles *tiles,
			   const struct rg_log_witnesses *witnesses)
{
	rg_autobuf struct rg_buf lines = { 0 };
	uint64_t old_quorum, count = 0;
	int err = witnesses->count ?
			  0 :
			  read_witness_list(tiles, &lines, &old_quorum);
	struct rg_span text, line;

	if (err)
		return err;
	for (size_t i = 0; i < witnesses->count; i++) {
		err = add_witness(&lines, witnesses->items[i]);
		if (err)
			return rg_prefix_error(err, "witness %zu", i + 1);
	}
	for (text = rg_buf_to_span(&lines); rg_span_split(&text, '\n', &line);)
		count++;
	if (witnesses->quorum > count)
		return rg_set_error(
			-EINVAL,
			"a quorum of %" PRIu64
			" needs as many witnesses, and the log has %" PRIu64,
			witnesses->quorum, count);
	rg_buf_printf(list, LIST_HEADER "%" PRIu64 "\n", witnesses->quorum);
	rg_buf_append(list, rg_buf_to_span(&lines));
	return 0;
}

int rg_collect_cosignatures(struct rg_tiles *tiles, uint64_t old_size,
			    struct rg_buf *checkpoint)
{
	rg_autobuf struct rg_buf cosignatures = { 0 };
	rg_autobuf struct rg_buf lines = { 0 };
	uint64_t quorum, cosignature_count = 0;
	int err = read_witness_list(tiles, &lines, &quorum);
	struct rg_span text = rg_buf_to_span(&lines), line;

	if (err)
		return err;
	while (rg_span_split(&text, '\n', &line)) {
		if (request_cosignature(tiles, line, old_size,
					rg_buf_to_span(checkpoint),
					&cosignatures))
			rg_warn("%s", rg_get_error());
		else
			cosignature_count++;
	}
	if (cosignature_count < quorum)
		return rg_set_error(-EAGAIN,
				    "%" PRIu64 " of the %" PRIu64
				    " witnesses required cosigned",
				    cosignature_count, quorum);
	rg_buf_append(checkpoint, rg_buf_to_span(&cosignatures));
	return 0;
}
