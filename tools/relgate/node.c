// SPDX-License-Identifier: Apache-2.0
/* "relgate node": sends admin commands to sealed nodes, which have no shell. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <openssl/evp.h>

#include "lib/attest/claims.h"
#include "lib/fs/file.h"
#include "lib/protocol/admin_command.h"
#include "lib/protocol/exchange.h"

#include "commands.h"
#include "device.h"

#define TIMEOUT_MS (60 * 1000)
#define RESPONSE_MAX (64 * 1024)
/* Gateways and proxies have all dropped a node well within this time. */
#define IDLE_SECONDS 10
#define DRAIN_TIMEOUT_SECONDS 3600
/* For the TPM to certify the key of a bundle that has a new commitment. */
#define COMMITMENT_TIMEOUT_SECONDS 120
#define COMMITMENT_POLL_US (250 * 1000)

#define COMMON_HELP                                                            \
	"  --key FILE    the operator's key, from \"relgate node key\"\n"      \
	"  --trust FILE  the trust file, which each node must satisfy first\n" \
	"\n"                                                                   \
	"A NODE is an address, with a port unless that is 7443.\n"
#define SALT_HELP                                                                \
	"  --salt FILE   32 random bytes that all operators share, created if\n" \
	"                missing (default: derived from the operator's key)\n"

struct sender {
	struct rg_trust *trust;
	struct rg_verifier *verifier; /* for @trust */
	struct rg_note_key key;
	struct rg_admin_command command;
};

/* The body of a node's response. */
struct node_load {
	uint64_t open_requests;
	uint64_t idle_seconds;
};

static int parse_node_address(const char *text, struct rg_endpoint *endpoint)
{
	endpoint->port = RG_DEFAULT_LISTEN;
	return rg_address_parse(text, &endpoint->address) ?
		       rg_endpoint_parse(text, endpoint) :
		       0;
}

static char *format_node_url(const struct rg_endpoint *endpoint,
			     const char *path)
{
	return rg_asprintf("http://%s%s",
			   rg_endpoint_format(RG_ADDRESS_TEXT, endpoint), path);
}

static int fetch_bundle(const struct rg_endpoint *endpoint,
			struct rg_buf *bundle)
{
	const struct rg_fetch_options options = { .max = RG_BUNDLE_MAX,
						  .timeout_ms = TIMEOUT_MS,
						  .direct = true };
	rg_autofree char *url = format_node_url(endpoint, RG_PATH_EVIDENCE);

	return rg_fetch_get(url, &options, bundle);
}

/* A secret goes only to a node whose attested policy has a use for it. */
static int validate_node(const struct sender *sender,
			 const struct rg_endpoint *endpoint,
			 struct rg_node *node)
{
	const struct rg_node_requirements requirements = { .now = time(NULL) };
	rg_autobuf struct rg_buf bundle = { 0 }, key = { 0 };
	const int err =
		fetch_bundle(endpoint, &bundle) ?:
			rg_bundle_verify(rg_buf_to_span(&bundle), sender->verifier, node) ?:
			rg_node_check_requirements(node, sender->trust,
						   &requirements);

	if (err)
		return err;
	rg_note_key_format(&key, &sender->key);
	if (!rg_strings_contain(&node->policy->operators, rg_buf_to_str(&key)))
		return rg_set_error(
			-EACCES,
			"the node's policy does not list %s in 'operators'",
			rg_buf_to_str(&key));
	if (sender->command.kind == RG_ADMIN_COMMAND_SECRET &&
	    !rg_policy_has_credential(node->policy, sender->command.name))
		return rg_set_error(
			-ENOENT,
			"no tool of the node's policy uses the secret '%.*s'",
			RG_SPAN_ARG(sender->command.name));
	return 0;
}

/* Returns an exchange whose output is the entire request. */
static struct rg_exchange *create_exchange(struct sender *sender,
					   const struct rg_node *node)
{
	struct rg_head head = { .method = rg_span_from_str("POST"),
				.target = rg_span_from_str("/") };
	const struct rg_exchange_options options = {
		.candidates = &node,
		.candidate_count = 1,
		.channel.service = RG_SERVICE_OPERATOR,
		.channel.now = time(NULL),
		.head = &head,
	};
	rg_autobuf struct rg_buf note = { 0 };
	struct rg_exchange *exchange;
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	sender->command.time = now.tv_sec * 1000000ULL + now.tv_nsec / 1000;
	rg_compute_key_id(sender->command.key_id, node->request_key);
	rg_admin_command_sign(&note, &sender->command, &sender->key);
	head.length = (int64_t)note.len;
	exchange = rg_exchange_new(&options);
	rg_exchange_write(exchange, &(struct rg_message_part){
					    .kind = RG_MESSAGE_PART_BODY,
					    .bytes = rg_buf_to_span(&note) });
	rg_exchange_write(exchange, &(struct rg_message_part){
					    .kind = RG_MESSAGE_PART_END });
	return exchange;
}

static int parse_response(struct rg_exchange *exchange, struct rg_span frames,
			  struct node_load *load)
{
	rg_autobuf struct rg_buf body = { 0 };
	struct rg_exchange_event event;
	struct rg_cbor_reader in;
	int err;

	rg_exchange_feed(exchange, frames);
	while (!(err = rg_exchange_read(exchange, &event)) &&
	       event.kind != RG_EXCHANGE_NEED_INPUT) {
		if (event.kind == RG_EXCHANGE_ABORTED)
			return rg_set_error(-EPERM, "%.*s",
					    RG_SPAN_ARG(event.part.bytes));
		if (event.part.kind == RG_MESSAGE_PART_BODY)
			rg_buf_append(&body, event.part.bytes);
	}
	if (err)
		return err;
	if (!rg_exchange_is_finalized(exchange))
		return rg_set_error(-EBADMSG, "the response was truncated");
	in = RG_CBOR_READER(rg_buf_to_span(&body));
	rg_cbor_get_tuple(&in, 2);
	load->open_requests = rg_cbor_get_uint(&in, UINT64_MAX);
	load->idle_seconds = rg_cbor_get_uint(&in, UINT64_MAX);
	return rg_cbor_get_end(&in);
}

static int send_command(struct sender *sender,
			const struct rg_endpoint *endpoint,
			struct node_load *load)
{
	const struct rg_fetch_options options = { .max = RESPONSE_MAX,
						  .timeout_ms = TIMEOUT_MS,
						  .direct = true };
	RG_CLEANUP(rg_node_free) struct rg_node node = { 0 };
	rg_autobuf struct rg_buf response = { 0 };
	rg_autofree char *url =
		format_node_url(endpoint, RG_PATH_ADMIN_COMMAND);
	struct rg_exchange *exchange;
	int ret = validate_node(sender, endpoint, &node);

	if (ret)
		return rg_prefix_error(ret, "nothing was sent");
	exchange = create_exchange(sender, &node);
	ret = rg_fetch_post(url, &options, rg_exchange_get_output(exchange),
			    &response);
	if (ret == 200)
		ret = parse_response(exchange, rg_buf_to_span(&response), load);
	else if (ret > 0)
		ret = rg_set_error(-ECONNREFUSED, "HTTP status %d: %.*s", ret,
				   (int)strcspn(rg_buf_to_str(&response), "\n"),
				   rg_buf_to_str(&response));
	rg_exchange_free(exchange);
	return ret;
}

/*
 * Repeats a drain until the node is idle. That also renews the drain if the
 * node's agent restarts.
 */
static int send_and_wait(struct sender *sender,
			 const struct rg_endpoint *endpoint)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + DRAIN_TIMEOUT_SECONDS;
	struct node_load load = { 0 };

	while (rg_get_monotonic_seconds() <= deadline) {
		const int err = send_command(sender, endpoint, &load);

		if (err || sender->command.kind != RG_ADMIN_COMMAND_DRAIN ||
		    (!load.open_requests && load.idle_seconds >= IDLE_SECONDS))
			return err;
		sleep(1);
	}
	return rg_set_error(
		-ETIMEDOUT,
		"the node is draining, but still busy after %d seconds",
		DRAIN_TIMEOUT_SECONDS);
}

static bool has_commitment(struct rg_span secrets,
			   const struct rg_admin_command *command)
{
	uint8_t expected[RG_DIGEST_SIZE], commitment[RG_DIGEST_SIZE];
	struct rg_cbor_reader in = RG_CBOR_READER(secrets);

	rg_admin_command_compute_commitment(expected, command);
	while (in.rest.len && !in.error)
		if (rg_span_equal(rg_cbor_get_secret_commitment(&in,
								commitment),
				  command->name))
			return !memcmp(commitment, expected, sizeof(expected));
	return false;
}

/* The node has acknowledged the command, so its next bundle should have it. */
static int wait_for_commitment(const struct rg_admin_command *command,
			       const struct rg_endpoint *endpoint)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + COMMITMENT_TIMEOUT_SECONDS;

	while (rg_get_monotonic_seconds() < deadline) {
		rg_autobuf struct rg_buf bundle = { 0 };
		struct rg_tpm_evidence tpm;
		struct rg_claims claims;
		int err = fetch_bundle(endpoint, &bundle);

		err = err   ?:
			      rg_bundle_decode(rg_buf_to_span(&bundle), &claims,
					       &tpm);
		if (err || has_commitment(claims.secrets, command))
			return err;
		usleep(COMMITMENT_POLL_US);
	}
	return rg_set_error(
		-ETIMEDOUT,
		"the node accepted the secret, but its bundle has no commitment to that value after %d seconds; push it again",
		COMMITMENT_TIMEOUT_SECONDS);
}

static int print_result(const struct sender *sender, const char *node,
			int error)
{
	static const char *const success_texts[RG_ADMIN_COMMAND_KINDS] = {
		[RG_ADMIN_COMMAND_DRAIN] = "is drained",
		[RG_ADMIN_COMMAND_RESUME] = "is resumed",
		[RG_ADMIN_COMMAND_SECRET] = "has the secret",
	};

	if (error) {
		rg_prefix_error(error, "%s", node);
		return rg_cli_print_error(RG_EXIT_FAILURE);
	}
	printf("%s %s\n", node, success_texts[sender->command.kind]);
	return RG_EXIT_SUCCESS;
}

/*
 * Nodes' commitments differ until all have the secret, so it is sent to every
 * node before any commitment is awaited.
 */
static int send_to_nodes(struct sender *sender, char **nodes, size_t count)
{
	rg_autofree bool *is_pending = rg_zalloc(count * sizeof(*is_pending));
	int status = RG_EXIT_SUCCESS, err;
	struct rg_endpoint endpoint;

	for (size_t i = 0; i < count; i++) {
		err = parse_node_address(nodes[i], &endpoint) ?:
			      send_and_wait(sender, &endpoint);
		is_pending[i] = !err &&
				sender->command.kind == RG_ADMIN_COMMAND_SECRET;
		if (!is_pending[i])
			status = print_result(sender, nodes[i], err) ?: status;
	}
	for (size_t i = 0; i < count; i++) {
		if (!is_pending[i])
			continue;
		err = parse_node_address(nodes[i], &endpoint) ?:
			      wait_for_commitment(&sender->command, &endpoint);
		status = print_result(sender, nodes[i], err) ?: status;
	}
	return status;
}

/*
 * O_EXCL, so that a file which nodes' commitments depend on is never replaced.
 */
static int create_salt_file(const char *path, struct rg_buf *seed)
{
	rg_autoclose int fd =
		open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	int err;

	if (fd < 0)
		return rg_set_system_error("cannot create %s", path);
	rg_get_random_bytes(rg_buf_reserve(seed, RG_SALT_SIZE), RG_SALT_SIZE);
	seed->len = RG_SALT_SIZE;
	err = rg_file_replace(path, rg_buf_to_span(seed), 0600);
	if (err)
		unlink(path);
	return err;
}

static int read_salt_file(const char *path, struct rg_buf *seed)
{
	const int err = rg_file_read(path, RG_SALT_SIZE, seed);

	if (err == -ENOENT)
		return create_salt_file(path, seed);
	if (err == -EFBIG || (!err && seed->len != RG_SALT_SIZE))
		return rg_set_error(
			-EINVAL,
			"--salt: %s must hold exactly %d random bytes; name a new file to create one",
			path, RG_SALT_SIZE);
	return err;
}

static int copy_private_key(const struct rg_note_key *key, struct rg_buf *seed)
{
	size_t length = RG_SALT_SIZE;

	if (!EVP_PKEY_get_raw_private_key(
		    key->key, rg_buf_reserve(seed, length), &length))
		return rg_set_openssl_error(-EINVAL,
					    "cannot read the operator's key");
	seed->len = length;
	return 0;
}

/*
 * Reads the secret from standard input, and derives its salt from the file
 * @salt_path, or from the operator's private key if that is NULL.
 */
static int read_secret(struct sender *sender, const char *name,
		       const char *salt_path)
{
	struct rg_admin_command *command = &sender->command;
	rg_autobuf struct rg_buf seed = { 0 };
	int err;

	command->name = rg_span_from_str(name);
	if (rg_file_read("/dev/stdin", RG_SECRET_MAX, &command->value) ||
	    rg_secret_clean(&command->value))
		return rg_prefix_error(-EINVAL, "the secret on standard input");
	err = salt_path ? read_salt_file(salt_path, &seed) :
			  copy_private_key(&sender->key, &seed);
	if (!err)
		rg_admin_command_derive_salt(command, seed.data);
	return err;
}

static void sender_free(struct sender *sender)
{
	rg_verifier_free(sender->verifier);
	rg_trust_free(sender->trust);
	rg_note_key_free(&sender->key);
	rg_admin_command_wipe(&sender->command);
}

static int run_admin_command(enum rg_admin_command_kind kind, int argc,
			     char **argv)
{
	static const struct option options[] = {
		{ "key", required_argument, NULL, 'k' },
		{ "trust", required_argument, NULL, 't' },
		{ "salt", required_argument, NULL, 's' },
		{ 0 },
	};
	RG_CLEANUP(sender_free) struct sender sender = { .command.kind = kind };
	const char *key = NULL, *trust = NULL, *salt = NULL;
	struct rg_endpoint endpoint;
	int option, first_node;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == '?')
			return rg_cli_print_usage(NULL);
		if (option == 's')
			salt = optarg;
		else
			*(option == 'k' ? &key : &trust) = optarg;
	}
	if (salt && kind != RG_ADMIN_COMMAND_SECRET)
		return rg_cli_print_usage("only \"node secret\" takes --salt");
	first_node = optind + (kind == RG_ADMIN_COMMAND_SECRET);
	if (!key || first_node >= argc)
		return rg_cli_print_usage("give --key, and at least one node");
	for (int i = first_node; i < argc; i++)
		if (parse_node_address(argv[i], &endpoint))
			return rg_cli_print_error(RG_EXIT_USAGE);
	if (device_load_trust(trust, &sender.trust) ||
	    rg_note_key_load(&sender.key, key, RG_NOTE_ED25519) ||
	    (kind == RG_ADMIN_COMMAND_SECRET &&
	     read_secret(&sender, argv[optind], salt)))
		return rg_cli_print_error(RG_EXIT_USAGE);
	sender.verifier = rg_verifier_new(sender.trust);
	return send_to_nodes(&sender, argv + first_node, argc - first_node);
}

static int run_secret(int argc, char **argv)
{
	return run_admin_command(RG_ADMIN_COMMAND_SECRET, argc, argv);
}

static int run_drain(int argc, char **argv)
{
	return run_admin_command(RG_ADMIN_COMMAND_DRAIN, argc, argv);
}

static int run_resume(int argc, char **argv)
{
	return run_admin_command(RG_ADMIN_COMMAND_RESUME, argc, argv);
}

static int run_key(int argc, char **argv)
{
	rg_autokey struct rg_note_key key = { 0 };
	rg_autobuf struct rg_buf public_key = { 0 };

	if (argc != 3)
		return rg_cli_print_usage("give the key's name and its file");
	if (rg_note_key_load_or_create(&key, argv[2], RG_NOTE_ED25519, argv[1]))
		return rg_cli_print_error(RG_EXIT_USAGE);
	rg_note_key_format(&public_key, &key);
	puts(rg_buf_to_str(&public_key));
	return RG_EXIT_SUCCESS;
}

static int run_subcommand(int argc, char **argv)
{
	static const struct rg_command commands[] = {
		{ "key", run_key, "NAME FILE",
		  "Make an operator's key if FILE has none, and print it for the policy",
		  NULL },
		{ "secret", run_secret,
		  "--key FILE [--trust FILE] [--salt FILE] NAME NODE... <SECRET",
		  "Send a tool's secret to nodes", SALT_HELP COMMON_HELP },
		{ "drain", run_drain, "--key FILE [--trust FILE] NODE...",
		  "Stop advertising nodes, and wait until their requests have ended",
		  COMMON_HELP },
		{ "resume", run_resume, "--key FILE [--trust FILE] NODE...",
		  "Advertise drained nodes again", COMMON_HELP },
	};

	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}

const struct rg_command node_command = {
	.name = "node",
	.run = run_subcommand,
	.arguments = "COMMAND ...",
	.summary = "Operate sealed nodes: push secrets, drain and resume",
};
