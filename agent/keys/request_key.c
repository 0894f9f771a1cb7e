// SPDX-License-Identifier: Apache-2.0
/* Issues request keys and their bundles, and expires them. */
#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "lib/attest/claims.h"
#include "lib/evidence/release.h"
#include "lib/evidence/tcg_log.h"
#include "lib/fs/file.h"
#include "lib/protocol/channel.h"

#include "request_key.h"
#include "unwrap.h"

#define EVENT_LOG_PATH "/sys/kernel/security/tpm0/binary_bios_measurements"
#define KEY_LIFETIME_SECONDS 3600
#define RENEWAL_INTERVAL_SECONDS 900
/*
 * After this, the first bundle is issued without proofs, so that a node that
 * cannot reach the log still serves its boot evidence.
 */
#define FIRST_PROOFS_TIMEOUT_SECONDS 10
/* Bounds the TPM's work and the number of keys, however fast the log grows. */
#define RENEWAL_DELAY_SECONDS 1
/* The bytes reserved for a bundle's keys, quote and certification. */
#define MAX_EVIDENCE_SIZE 4096

#define autostatement RG_CLEANUP(rg_tpm_statement_free)

/* Newest first. */
static LIST_HEAD(, request_key) keys = LIST_HEAD_INITIALIZER(keys);
static struct rg_buf event_log;
static struct rg_bank expected_pcrs;
static struct rg_buf proofs[RG_PROOFS_MAX];
static struct rg_buf commitments; /* as in &rg_claims.secrets */
static struct event *renewal_timer;
static bool is_renewal_scheduled;
/*
 * A second renewal timer, on CLOCK_REALTIME. Verifiers check a bundle's expiry
 * against that clock, which can jump ahead of the monotonic renewal_timer.
 */
static int realtime_timer_fd;

struct request_key *request_key_find(const uint8_t id[RG_DIGEST_SIZE])
{
	struct request_key *key;

	LIST_FOREACH(key, &keys, entry)
		if (!memcmp(key->id, id, RG_DIGEST_SIZE))
			break;
	return key;
}

/*
 * Frees a key. Its timer uses the monotonic clock, so setting the date cannot
 * extend the key's lifetime.
 */
static void expire_key(evutil_socket_t fd, short events, void *user_data)
{
	struct request_key *key = user_data;

	LIST_REMOVE(key, entry);
	rg_tpm_key_free(&tpm, &key->tpm_key);
	unwrap_free_replay_cache(key);
	event_free(key->expiry_timer);
	free(key);
}

void request_key_free_oldest(void)
{
	struct request_key *oldest = LIST_FIRST(&keys);

	while (LIST_NEXT(oldest, entry))
		oldest = LIST_NEXT(oldest, entry);
	expire_key(-1, 0, oldest);
}

void request_key_schedule_renewal(void)
{
	if (!is_renewal_scheduled)
		rg_timer_set(renewal_timer,
			     LIST_EMPTY(&keys) ? 0 :
						 RENEWAL_DELAY_SECONDS * 1000);
	is_renewal_scheduled = true;
}

static int create_bundle(const struct request_key *key,
			 const struct rg_claims *claims, struct rg_buf *bundle)
{
	autostatement struct rg_tpm_statement certification = { 0 };
	autostatement struct rg_tpm_statement quote = { 0 };
	uint8_t nonce[RG_DIGEST_SIZE];
	int ret;

	rg_claims_compute_nonce(nonce, claims);
	ret = rg_tpm_key_certify(&tpm, &key->tpm_key, nonce, &certification);
	ret = ret ?: rg_tpm_quote(&tpm, nonce, &quote);
	if (ret)
		return ret;
	rg_bundle_encode(
		bundle, claims,
		&(struct rg_tpm_evidence){
			.attestation_key = rg_buf_to_span(&tpm.attestation_key),
			.event_log = rg_buf_to_span(&event_log),
			.quote = rg_tpm_attest_from_statement(&quote),
			.request_key =
				rg_tpm_attest_from_statement(&certification),
		});
	if (bundle->len > RG_BUNDLE_MAX)
		return rg_set_error(
			-EFBIG,
			"the bundle has %zu bytes with its policy, boot log and proofs; the limit is %d",
			bundle->len, RG_BUNDLE_MAX);
	return 0;
}

static void send_bundle(const struct request_key *key,
			const struct rg_claims *claims, struct rg_span bundle)
{
	rg_autobuf struct rg_buf fields = { 0 };
	struct rg_revision revision;

	rg_claims_get_revision(&revision, claims);
	rg_cbor_put_bytes(&fields, RG_SPAN_OF(key->id));
	rg_cbor_put_uint(&fields, claims->expires);
	rg_cbor_put_uint(&fields, revision.size);
	rg_cbor_put_bytes(&fields, RG_SPAN_OF(revision.root));
	rg_cbor_put_bytes(&fields, bundle);
	rg_ipc_send(front_ipc, RG_MSG_BUNDLE, rg_buf_to_span(&fields), NULL, 0);
}

static void on_realtime_timer(evutil_socket_t fd, short events, void *user_data)
{
	uint64_t expiration_count;

	if (read(fd, &expiration_count, sizeof(expiration_count)) > 0)
		request_key_schedule_renewal();
}

static void issue_key(evutil_socket_t fd, short events, void *user_data)
{
	const time_t now = time(NULL);
	const struct itimerspec deadline = {
		.it_value.tv_sec = now + RENEWAL_INTERVAL_SECONDS
	};
	struct rg_claims claims = {
		.expires = now + KEY_LIFETIME_SECONDS,
		.policy = rg_buf_to_span(&current_process.policy->canonical),
		.release_count = current_process.policy->releases.count,
		.secrets = rg_buf_to_span(&commitments),
	};
	struct request_key *key = rg_zalloc(sizeof(*key));
	rg_autobuf struct rg_buf bundle = { 0 };

	LIST_INSERT_HEAD(&keys, key, entry);
	if (rg_tpm_key_create(&tpm, &expected_pcrs, &key->tpm_key))
		rg_die("%s", rg_get_error());
	memcpy(claims.request_key, key->tpm_key.point, RG_POINT_SIZE);
	rg_p256_get_point(signing_key, claims.signing_key);
	for (size_t i = 0; i < RG_PROOFS_MAX; i++)
		claims.proofs[i] = rg_buf_to_span(&proofs[i]);
	if (create_bundle(key, &claims, &bundle))
		rg_die("%s", rg_get_error());

	rg_compute_key_id(key->id, key->tpm_key.point);
	rg_sha256(key->bundle_digest, rg_buf_to_span(&bundle));
	send_bundle(key, &claims, rg_buf_to_span(&bundle));
	key->expiry_timer = process_new_event(expire_key, key);
	rg_timer_set(key->expiry_timer, KEY_LIFETIME_SECONDS * 1000);
	rg_timer_set(renewal_timer, RENEWAL_INTERVAL_SECONDS * 1000);
	if (timerfd_settime(realtime_timer_fd, TFD_TIMER_ABSTIME, &deadline,
			    NULL))
		rg_die("cannot set the key renewal timer: %m");
	is_renewal_scheduled = false;
}

/* keys does not verify the proofs: every reader of the bundle does. */
int request_key_set_proofs(struct rg_ipc_message *message)
{
	if (message->type != RG_MSG_PROOFS)
		return -EPROTO;
	for (size_t i = 0;
	     i < RG_TLOG_ENTRY_KINDS + current_process.policy->releases.count;
	     i++) {
		proofs[i].len = 0;
		rg_buf_append(&proofs[i], rg_cbor_get_bytes(&message->fields));
	}
	request_key_schedule_renewal();
	return rg_cbor_get_end(&message->fields);
}

int request_key_set_commitments(struct rg_cbor_reader *in)
{
	commitments.len = 0;
	rg_buf_append(&commitments, rg_cbor_get_bytes(in));
	request_key_schedule_renewal();
	return rg_cbor_get_end(in);
}

/* An upper bound: a secret that several tools share is counted for each. */
static size_t compute_commitments_size(void)
{
	static const uint8_t commitment[RG_DIGEST_SIZE];
	rg_autobuf struct rg_buf list = { 0 };

	for (size_t i = 0; i < current_process.policy->tool_count; i++) {
		const char *name =
			current_process.policy->tools[i].credential.secret;

		if (name && current_process.policy->operators.count)
			rg_cbor_put_secret_commitment(
				&list, rg_span_from_str(name), commitment);
	}
	return list.len;
}

/*
 * Sends scout the digests of this node's log entries, and the number of bytes
 * that a bundle has left for their proofs.
 */
static void request_proofs(struct rg_ipc *scout_ipc)
{
	const size_t reserved_size = current_process.policy->canonical.len +
				     event_log.len + MAX_EVIDENCE_SIZE +
				     compute_commitments_size();
	uint8_t digests[RG_TLOG_ENTRY_KINDS][RG_DIGEST_SIZE];
	rg_autobuf struct rg_buf fields = { 0 };

	rg_sha256(digests[RG_TLOG_ENTRY_IDENTITY],
		  rg_buf_to_span(&tpm.attestation_key));
	rg_compute_firmware_release(digests[RG_TLOG_ENTRY_FIRMWARE],
				    &expected_pcrs);
	rg_compute_software_release(digests[RG_TLOG_ENTRY_SOFTWARE],
				    &expected_pcrs);
	for (int kind = 0; kind < RG_TLOG_ENTRY_KINDS; kind++)
		rg_cbor_put_bytes(&fields, RG_SPAN_OF(digests[kind]));
	rg_cbor_put_uint(&fields, reserved_size < RG_BUNDLE_MAX ?
					  RG_BUNDLE_MAX - reserved_size :
					  0);
	rg_ipc_send(scout_ipc, RG_MSG_REQUEST_PROOFS, rg_buf_to_span(&fields),
		    NULL, 0);
}

/*
 * Keys are bound to the PCR values that the boot log and the seal imply, not to
 * the current values. After any further extension, even a new key is unusable.
 */
int request_key_init(struct rg_ipc *scout_ipc)
{
	int ret = rg_file_read(EVENT_LOG_PATH, RG_BUNDLE_MAX, &event_log);

	if (!ret)
		ret = rg_tcg_log_replay_sha256(rg_buf_to_span(&event_log),
					       &expected_pcrs);
	if (!ret)
		ret = rg_release_seal(&expected_pcrs,
				      current_process.policy->digest);
	if (ret)
		return rg_prefix_error(ret, "the firmware's boot log");
	realtime_timer_fd =
		timerfd_create(CLOCK_REALTIME, TFD_NONBLOCK | TFD_CLOEXEC);
	if (realtime_timer_fd < 0 ||
	    event_add(event_new(current_process.base, realtime_timer_fd,
				EV_READ | EV_PERSIST, on_realtime_timer, NULL),
		      NULL))
		return rg_set_system_error(
			"cannot create the key renewal timer");
	request_proofs(scout_ipc);
	renewal_timer = process_new_event(issue_key, NULL);
	rg_timer_set(renewal_timer, FIRST_PROOFS_TIMEOUT_SECONDS * 1000);
	return 0;
}
