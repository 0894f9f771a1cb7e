// SPDX-License-Identifier: Apache-2.0
/*
 * relgate-log witness: a C2SP tlog-witness server. It cosigns a checkpoint only
 * if that is consistent with the last one that it cosigned for the same log.
 */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "lib/fs/file.h"

#include "log.h"
#include "server.h"

#define LOGS_MAX 256
#define ORIGIN_HASH_SIZE (2 * RG_DIGEST_SIZE + 1)

struct witness {
	struct rg_note_key key;
	const char *state_directory;
	struct rg_note_key log_keys[LOGS_MAX];
	size_t log_count;
};

struct submission {
	uint64_t old_size;
	struct rg_merkle_path path;
	struct rg_checkpoint checkpoint;
	/* The checkpoint with only the signatures that were checked. */
	struct rg_buf verified_note;
};

static void witness_free(struct witness *witness)
{
	rg_note_key_free(&witness->key);
	while (witness->log_count)
		rg_note_key_free(&witness->log_keys[--witness->log_count]);
}

/* A log's name in the state directory and in the monitoring URL. */
static char *format_origin_hash(char name[ORIGIN_HASH_SIZE],
				struct rg_span origin)
{
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256(digest, origin);
	return rg_format_hex(name, RG_SPAN_OF(digest));
}

static char *get_state_path(const struct witness *witness,
			    struct rg_span origin)
{
	char name[ORIGIN_HASH_SIZE];

	return rg_asprintf("%s/%s", witness->state_directory,
			   format_origin_hash(name, origin));
}

/*
 * The functions from here to get_checkpoint() return an HTTP status. With any
 * but 200, rg_get_error() has the response body.
 */

static int parse_submission(struct submission *submission, struct rg_span body)
{
	struct rg_span line;

	if (!rg_span_skip_prefix(&body, "old ") ||
	    !rg_span_split(&body, '\n', &line) ||
	    rg_parse_uint(line, UINT64_MAX, &submission->old_size))
		return rg_set_error(400, "the first line is not \"old SIZE\"");
	if (rg_merkle_path_parse(&submission->path, &body) ||
	    rg_checkpoint_parse(&submission->checkpoint, body))
		return 400;
	return 200;
}

/*
 * An origin may have several keys during a key rotation. One valid signature
 * suffices, but an invalid one by any of those keys gives 403.
 */
static int verify_log_signature(const struct witness *witness,
				struct submission *submission)
{
	const struct rg_note *note = &submission->checkpoint.note;
	int status = rg_set_error(
		404, "the witness does not follow the checkpoint's log");

	rg_buf_append(&submission->verified_note, note->text);
	rg_buf_append_str(&submission->verified_note, "\n");
	for (size_t i = 0; i < witness->log_count; i++) {
		const struct rg_note_key *key = &witness->log_keys[i];
		uint64_t time;
		int err;

		if (!rg_span_equal_str(submission->checkpoint.origin,
				       key->name))
			continue;
		err = rg_note_verify(note, key, &time);
		if (err == -EACCES)
			return 403;
		if (!err)
			rg_buf_append(&submission->verified_note,
				      rg_note_find_valid_signature(note, key));
		status = !err || status == 200 ? 200 : 403;
	}
	return status;
}

static int read_last_revision(const char *path, struct rg_revision *last)
{
	rg_autobuf struct rg_buf file = { 0 };
	struct rg_checkpoint checkpoint = { 0 };
	int err = rg_file_read(path, RG_NOTE_MAX, &file);

	if (!err)
		err = rg_checkpoint_parse(&checkpoint, rg_buf_to_span(&file));
	*last = checkpoint.revision;
	return !err || err == -ENOENT ? 200 : rg_prefix_error(500, "%s", path);
}

static int check_consistency(const struct submission *submission,
			     const struct rg_revision *last)
{
	const struct rg_revision *next = &submission->checkpoint.revision;
	struct rg_revision empty = { 0 };

	if (submission->old_size > next->size)
		return rg_set_error(400,
				    "the old size is above the checkpoint's");
	if (submission->old_size != last->size)
		return rg_set_error(409, "%" PRIu64, last->size);
	if (last->size)
		return rg_consistency_verify(last, next, &submission->path) ?
			       422 :
			       200;
	if (submission->path.count)
		return rg_set_error(422, "a proof from size 0 must be empty");
	rg_sha256(empty.root, RG_SPAN("", 0));
	if (!next->size && !rg_revision_equal(next, &empty))
		return rg_set_error(
			422,
			"the checkpoint has size 0, but not the root of an empty log");
	return 200;
}

/*
 * Checks and saves the checkpoint under the state directory's lock, and before
 * the cosignature is sent. Neither a race nor a crash can then make the witness
 * cosign two histories.
 */
static int cosign_checkpoint(const struct witness *witness,
			     struct submission *submission, struct rg_buf *line)
{
	rg_autofree char *path =
		get_state_path(witness, submission->checkpoint.origin);
	rg_autoclose int lock = rg_lock_directory(witness->state_directory);
	struct rg_revision last = { 0 };
	int status = lock < 0 ? 500 : read_last_revision(path, &last);

	if (status == 200)
		status = check_consistency(submission, &last);
	if (status != 200)
		return status;
	rg_note_sign(line, submission->checkpoint.note.text, &witness->key,
		     time(NULL));
	rg_buf_append(&submission->verified_note, rg_buf_to_span(line));
	return rg_file_replace(path, rg_buf_to_span(&submission->verified_note),
			       0644) ?
		       500 :
		       200;
}

static int add_checkpoint(const struct witness *witness, struct rg_span body,
			  struct rg_buf *response)
{
	struct submission submission = { 0 };
	int status = parse_submission(&submission, body);

	if (status == 200)
		status = verify_log_signature(witness, &submission);
	if (status == 200)
		status = cosign_checkpoint(witness, &submission, response);
	if (status == 422)
		rg_warn("refused a checkpoint of %.*s: %s",
			RG_SPAN_ARG(submission.checkpoint.origin),
			rg_get_error());
	rg_buf_free(&submission.verified_note);
	return status;
}

static int get_checkpoint(const struct witness *witness, struct rg_span target,
			  struct rg_buf *response)
{
	for (size_t i = 0; i < witness->log_count; i++) {
		const struct rg_span origin =
			rg_span_from_str(witness->log_keys[i].name);
		rg_autofree char *path = get_state_path(witness, origin);
		char name[ORIGIN_HASH_SIZE];
		rg_autofree char *url =
			rg_asprintf("/%s/" RG_CHECKPOINT_NAME,
				    format_origin_hash(name, origin));

		if (rg_span_equal_str(target, url) &&
		    !rg_file_read(path, RG_NOTE_MAX, response))
			return 200;
	}
	return rg_set_error(404, "the witness has no such checkpoint");
}

static void handle_request(void *user_data, const struct rg_head *head,
			   struct rg_span body, struct rg_http *http)
{
	rg_autobuf struct rg_buf response = { 0 };
	int status = rg_set_error(404, "a witness takes POST /add-checkpoint");

	if (rg_span_equal_str(head->method, "GET"))
		status = get_checkpoint(user_data, head->target, &response);
	else if (rg_span_equal_str(head->method, "POST") &&
		 rg_span_equal_str(head->target, "/add-checkpoint"))
		status = add_checkpoint(user_data, body, &response);
	if (status == 500) {
		rg_warn("%s", rg_get_error());
		rg_set_error(status, "the witness cannot use its state");
	}
	if (status != 200) {
		rg_buf_free(&response);
		rg_buf_printf(&response, "%s\n", rg_get_error());
	}
	rg_http_respond(http, status,
			status == 409 ? "text/x.tlog.size" :
					"text/plain; charset=utf-8",
			rg_buf_to_span(&response));
}

static int add_log(struct witness *witness, const char *vkey)
{
	struct rg_note_key *key;
	int err;

	if (witness->log_count == LOGS_MAX)
		return rg_set_error(-EINVAL,
				    "a witness follows at most %d log keys",
				    LOGS_MAX);
	key = &witness->log_keys[witness->log_count++];
	err = rg_note_key_parse(key, rg_span_from_str(vkey));
	if (!err && key->type == RG_NOTE_COSIGNATURE)
		return rg_set_error(-EINVAL,
				    "%s is a witness's key, not a log's",
				    key->name);
	return err;
}

static int open_listener(const struct witness *witness, const char *address)
{
	struct rg_endpoint endpoint;
	int err = rg_endpoint_parse(address, &endpoint);

	if (!err)
		err = rg_create_directory(witness->state_directory, 0755);
	return err ?: rg_tcp_listen(&endpoint);
}

static int run_witness(int argc, char **argv)
{
	static const struct option options[] = {
		{ "key", required_argument, NULL, 'k' },
		{ "name", required_argument, NULL, 'n' },
		{ "state", required_argument, NULL, 's' },
		{ "log", required_argument, NULL, 'g' },
		{ "listen", required_argument, NULL, 'l' },
		{ 0 },
	};
	RG_CLEANUP(witness_free) struct witness witness = { 0 };
	const char *key = NULL, *name = NULL, *address = NULL;
	rg_autobuf struct rg_buf vkey = { 0 };
	int option, ret;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'k')
			key = optarg;
		else if (option == 'n')
			name = optarg;
		else if (option == 's')
			witness.state_directory = optarg;
		else if (option == 'l')
			address = optarg;
		else if (option != 'g')
			return rg_cli_print_usage(NULL);
		else if (add_log(&witness, optarg))
			return rg_cli_print_usage("--log: %s", rg_get_error());
	}
	if (!key || !name || optind != argc)
		return rg_cli_print_usage("give --key and --name");
	if (!address != !witness.state_directory ||
	    !address != !witness.log_count)
		return rg_cli_print_usage(
			"--listen, --state and --log go together");

	ret = rg_note_key_load_or_create(&witness.key, key, RG_NOTE_COSIGNATURE,
					 name);
	if (!ret && address)
		ret = open_listener(&witness, address);
	if (ret < 0)
		return report_failure(ret);
	rg_note_key_format(&vkey, &witness.key);
	puts(rg_buf_to_str(&vkey));
	fflush(stdout);
	return address ? report_failure(
				 server_run(ret, handle_request, &witness)) :
			 RG_EXIT_SUCCESS;
}

const struct rg_command witness_command = {
	"witness",
	run_witness,
	"--key FILE --name NAME [--listen ADDRESS:PORT --state DIRECTORY --log VKEY...]",
	"Print a witness's verifier key, and serve the C2SP witness protocol.",
	"  --key FILE             its signing key; made if missing\n"
	"  --name NAME            its name, such as witness.example.org\n"
	"  --listen ADDRESS:PORT  serve HTTP here\n"
	"  --state DIRECTORY      holds the last checkpoint of each log\n"
	"  --log VKEY             a log to follow; repeat it for more\n",
};
