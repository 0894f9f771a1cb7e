// SPDX-License-Identifier: Apache-2.0
/* Forms an ensemble of verified members, and ends the agent if one fails. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include <openssl/crypto.h>

#include "lib/base/text.h"
#include "lib/fs/file.h"
#include "lib/gate/recorder.h"

#include "ensemble.h"

#define MESSAGE_TIMEOUT_SECONDS 15

#define for_each_peer(member)                                       \
	for ((member) = find_next_peer(ensemble.members); (member); \
	     (member) = find_next_peer((member) + 1))

struct ensemble ensemble;

static struct rg_node local_node;
/* At the last update_roster(). A member's later bundles do not change it. */
static uint64_t validated_log_size;
/* The roster that this node first joined since it booted; empty if none. */
static struct rg_buf fixed_roster;

/* Returns the first member from @member on that is not this node, or NULL. */
static struct member *find_next_peer(struct member *member)
{
	member += member == ensemble.local_member;
	return member < ensemble.members +
				       current_process.policy->ensemble.size ?
		       member :
		       NULL;
}

/* Logs rg_get_error() unless it repeats the previous message. */
static void warn_once(void)
{
	static char *last_message;

	if (last_message && !strcmp(last_message, rg_get_error()))
		return;
	free(last_message);
	last_message = rg_strdup(rg_get_error());
	rg_warn("the ensemble is not formed: %s", last_message);
}

static int prefix_error_with_member(int error, unsigned int rank)
{
	return rg_prefix_error(
		error, "member %u at %s", rank,
		rg_endpoint_format(
			RG_ADDRESS_TEXT,
			&current_process.policy->ensemble.members[rank]));
}

void ensemble_handle_link_failure(const struct member *member)
{
	prefix_error_with_member(-ECONNRESET, member->rank);
	if (ensemble.is_committed)
		rg_die("the ensemble is out of service: %s", rg_get_error());
	warn_once();
}

static int validate_member(struct worker *worker)
{
	const struct rg_node_requirements requirements = {
		.now = time(NULL),
		.trusted_revision = &local_node.revision,
	};

	if (!worker)
		return rg_set_error(-ENOENT, "no bundle has been received");
	if (worker_check_requirements(worker, requirements))
		return -EKEYREJECTED;
	if (memcmp(worker->node.software_release, local_node.software_release,
		   RG_DIGEST_SIZE) != 0)
		return rg_set_error(
			-EKEYREJECTED,
			"software release mismatch: expected %s, got %s",
			RG_HEX(local_node.software_release),
			RG_HEX(worker->node.software_release));
	return 0;
}

static void set_member_bundle(struct member *member, struct worker *worker)
{
	member->is_bundle_announced &= worker == member->worker;
	worker->refcount++;
	if (member->worker)
		worker_put(member->worker);
	member->worker = worker;
}

static void reset_links(void)
{
	inbound_links_close_all();
	for (size_t rank = 0; rank < current_process.policy->ensemble.size;
	     rank++) {
		outbound_link_close(&ensemble.members[rank]);
		rg_get_random_bytes(ensemble.members[rank].nonce, NONCE_SIZE);
	}
}

/*
 * Validates every member's bundle, and computes the roster: the digest of their
 * names in rank order. A name derives from a TPM's key, so a replaced machine
 * changes the roster.
 */
static int update_roster(void)
{
	const struct rg_ensemble *config = &current_process.policy->ensemble;
	struct worker *workers[RG_MEMBERS_MAX];
	struct rg_span names[RG_MEMBERS_MAX];
	uint8_t roster[RG_DIGEST_SIZE];
	struct member *local_member = NULL;

	for (unsigned int rank = 0; rank < config->size; rank++) {
		workers[rank] =
			workers_find_by_endpoint(&config->members[rank]);
		if (validate_member(workers[rank]))
			return prefix_error_with_member(-EKEYREJECTED, rank);
		names[rank] = rg_span_from_str(workers[rank]->node.name);
		for (unsigned int earlier = 0; earlier < rank; earlier++)
			if (rg_span_equal(names[earlier], names[rank]))
				return prefix_error_with_member(
					rg_set_error(
						-EEXIST,
						"the same node is already member %u",
						earlier),
					rank);
		if (rg_span_equal_str(names[rank], local_node.name))
			local_member = &ensemble.members[rank];
	}
	if (!local_member)
		return rg_set_error(
			-ENOENT,
			"the local node is at none of the members' addresses");
	rg_sha256_parts(roster, names, config->size);
	if (fixed_roster.len &&
	    !rg_span_equal(rg_buf_to_span(&fixed_roster), RG_SPAN_OF(roster)))
		return rg_set_error(
			-EKEYREJECTED,
			"a member has been replaced; reboot them all to form a new one");
	if (memcmp(roster, ensemble.roster, sizeof(roster)) != 0)
		reset_links();
	memcpy(ensemble.roster, roster, sizeof(roster));
	ensemble.local_member = local_member;
	validated_log_size = local_node.revision.size;
	for (unsigned int rank = 0; rank < config->size; rank++)
		set_member_bundle(&ensemble.members[rank], workers[rank]);
	return 0;
}

static void connect_to_member(struct member *member)
{
	uint8_t hello[RG_DIGEST_SIZE + NONCE_SIZE];

	if (outbound_link_open(member)) {
		ensemble_handle_link_failure(member);
		return;
	}
	memcpy(mempcpy(hello, ensemble.roster, RG_DIGEST_SIZE), member->nonce,
	       NONCE_SIZE);
	outbound_link_send(member, &(struct member_message){
					   .type = MEMBER_MESSAGE_HELLO,
					   .id = ensemble.local_member->rank,
					   .bytes = RG_SPAN_OF(hello) });
	inbound_links_echo_nonces(member);
}

static void try_form_ensemble(void)
{
	struct member *member;

	if (!local_node.verified)
		return;
	if (update_roster()) {
		warn_once();
		return;
	}
	for_each_peer(member)
		if (!rg_stream_is_open(&member->outbound_link.stream))
			connect_to_member(member);
}

static void send_status(struct member *member, enum member_message_type type)
{
	outbound_link_send(member,
			   &(struct member_message){
				   .type = type, .id = denials_count_local() });
}

/*
 * A member stays trusted only while it has an unexpired bundle and keeps
 * sending. Pings the member if so.
 */
static void check_member_liveness(struct member *member)
{
	struct worker *newest =
		workers_find_by_endpoint(&member->worker->endpoint);

	if (newest && newest != member->worker && !validate_member(newest) &&
	    !strcmp(newest->node.name, member->worker->node.name))
		set_member_bundle(member, newest);
	if (member->worker->node.expires <= (uint64_t)time(NULL))
		rg_set_error(-EKEYEXPIRED, "the %s has expired",
			     member->worker->node.expiring);
	else if (rg_get_monotonic_seconds() - member->last_message_time >
		 MESSAGE_TIMEOUT_SECONDS)
		rg_set_error(-ETIMEDOUT, "no message for %d seconds",
			     MESSAGE_TIMEOUT_SECONDS);
	else
		return send_status(member, MEMBER_MESSAGE_PING);
	ensemble_handle_link_failure(member);
}

/* The leader's front puts each follower's bundle in every request's REL. */
static void announce_bundle(struct member *member)
{
	rg_autobuf struct rg_buf fields = { 0 };

	if (member->is_bundle_announced || ensemble.local_member->rank)
		return;
	rg_cbor_put_uint(&fields, member->rank);
	rg_cbor_put_bytes(&fields, rg_buf_to_span(&member->worker->bundle));
	rg_ipc_send(ensemble.front, RG_MSG_MEMBER_BUNDLE,
		    rg_buf_to_span(&fields), NULL, 0);
	member->is_bundle_announced = true;
}

/*
 * Sends the earliest expiry of the members' bundles. The operator controls this
 * node's clock, so front also compares it with each request's time.
 */
static void send_validity_to_front(void)
{
	rg_autobuf struct rg_buf fields = { 0 };
	uint64_t expires = UINT64_MAX;
	struct member *member;

	for_each_peer(member) {
		announce_bundle(member);
		expires = MIN(expires, member->worker->node.expires);
	}
	rg_cbor_put_uint(&fields, validated_log_size);
	rg_cbor_put_uint(&fields, expires);
	rg_ipc_send(ensemble.front, RG_MSG_MEMBERS_VALID,
		    rg_buf_to_span(&fields), NULL, 0);
}

static void on_timer(evutil_socket_t fd, short events, void *unused)
{
	struct member *member;

	if (!ensemble.is_committed) {
		try_form_ensemble();
		return;
	}
	for_each_peer(member)
		check_member_liveness(member);
	send_validity_to_front();
}

/*
 * Commits once every link is open and authenticated. Joins once every other
 * member has committed too.
 */
static void advance_join(void)
{
	rg_autobuf struct rg_buf fields = { 0 };
	struct member *member;

	for_each_peer(member)
		if (!member->inbound_link ||
		    !rg_stream_is_open(&member->outbound_link.stream))
			return;
	if (!ensemble.is_committed) {
		for_each_peer(member) {
			/* Members send no pings while the ensemble forms. */
			member->last_message_time = rg_get_monotonic_seconds();
			send_status(member, MEMBER_MESSAGE_READY);
		}
	}
	ensemble.is_committed = true;
	for_each_peer(member)
		if (!member->is_ready)
			return;
	ensemble.is_joined = true;
	send_validity_to_front();
	rg_cbor_put_uint(&fields, ensemble.local_member->rank);
	rg_cbor_put_bytes(&fields, RG_SPAN_OF(ensemble.roster));
	rg_ipc_send(current_process.monitor, RG_MSG_JOINED,
		    rg_buf_to_span(&fields), NULL, 0);
}

static int handle_hello(struct inbound_link *link,
			const struct member_message *hello)
{
	if (!ensemble.local_member || ensemble.is_committed ||
	    hello->type != MEMBER_MESSAGE_HELLO ||
	    hello->id >= current_process.policy->ensemble.size ||
	    hello->id == ensemble.local_member->rank ||
	    hello->bytes.len != RG_DIGEST_SIZE + NONCE_SIZE ||
	    memcmp(hello->bytes.data, ensemble.roster, RG_DIGEST_SIZE) != 0)
		return -EPROTO;
	link->claimed_sender = &ensemble.members[hello->id];
	memcpy(link->nonce, hello->bytes.data + RG_DIGEST_SIZE, NONCE_SIZE);
	inbound_links_echo_nonces(link->claimed_sender);
	return 0;
}

/*
 * A wrong nonce is no error: a member also echoes the nonces of anyone who
 * claimed this node's rank.
 */
static void handle_echo(struct inbound_link *link, struct rg_span nonce)
{
	struct member *member = link->claimed_sender;

	if (member->inbound_link || nonce.len != NONCE_SIZE ||
	    CRYPTO_memcmp(nonce.data, member->nonce, NONCE_SIZE))
		return;
	member->inbound_link = link;
	member->is_ready = false;
}

int ensemble_handle_message(struct inbound_link *link,
			    const struct member_message *message)
{
	struct member *member = link->claimed_sender;

	if (!member)
		return handle_hello(link, message);
	if (message->type == MEMBER_MESSAGE_ECHO)
		handle_echo(link, message->bytes);
	if (member->inbound_link != link)
		return message->type == MEMBER_MESSAGE_ECHO ? 0 : -EPROTO;
	member->last_message_time = rg_get_monotonic_seconds();
	if (message->type >= MEMBER_MESSAGE_OPEN)
		return ensemble.is_committed ?
			       tunnels_handle_message(member, message) :
			       rg_set_error(
				       -EPROTO,
				       "tunnel message before the ensemble was formed");
	if (message->type >= MEMBER_MESSAGE_READY)
		denials_handle_message(member, message);
	member->is_ready |= message->type == MEMBER_MESSAGE_READY;
	if (!ensemble.is_joined)
		advance_join();
	return 0;
}

static int handle_own_bundle(struct rg_cbor_reader *in)
{
	const struct rg_span bundle = rg_cbor_get_bytes(in);

	rg_node_free(&local_node);
	if (rg_bundle_verify(bundle, get_node_verifier(), &local_node)) {
		rg_prefix_error(-EKEYREJECTED, "the local node");
		warn_once();
	}
	return rg_cbor_get_end(in);
}

static int handle_front_message(struct rg_ipc_message *message)
{
	if (message->type == RG_MSG_OWN_BUNDLE)
		return handle_own_bundle(&message->fields);
	if (message->type == RG_MSG_MEMBER_DENIALS && ensemble.is_joined) {
		denials_poll_followers();
		return 0;
	}
	if (message->type != RG_MSG_INBOUND_LINK || message->fd_count != 1)
		return -EPROTO;
	inbound_link_open(rg_ipc_message_steal_fd(message, 0));
	return 0;
}

void ensemble_init(void)
{
	const struct timeval second = { .tv_sec = 1 };
	const int ret =
		rg_file_read(RG_ROSTER_PATH, RG_DIGEST_SIZE, &fixed_roster);

	ensemble.front = process_open_ipc(PROCESS_FRONT, handle_front_message);
	if ((ret && ret != -ENOENT) || rg_backend_denials_open())
		rg_die("%s", rg_get_error());
	for (unsigned int rank = 0; rank < RG_MEMBERS_MAX; rank++)
		ensemble.members[rank].rank = rank;
	if (event_add(event_new(current_process.base, -1, EV_PERSIST, on_timer,
				NULL),
		      &second))
		rg_die("cannot start the ensemble's timer");
}
