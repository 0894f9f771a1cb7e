// SPDX-License-Identifier: Apache-2.0
/* Parses and replays a TCG PC Client boot event log. */
#include <string.h>
#include <tss2/tss2_tpm2_types.h>

#include "tcg_log.h"

#define EV_NO_ACTION 3
#define MAX_ALGORITHMS TPM2_NUM_PCR_BANKS

/* Signatures of EV_NO_ACTION events. Each includes its terminating NUL. */
static const char spec_id[] = "Spec ID Event03";
static const char startup_locality[] = "StartupLocality";

/* Reading past the end sets @truncated; every later read is empty. */
struct cursor {
	struct rg_span rest;
	bool truncated;
};

struct algorithm {
	uint16_t id;
	uint16_t size;
	struct rg_bank *bank; /* NULL if it is not replayed */
};

struct replay {
	struct cursor in;
	bool crypto_agile; /* if false, events have the SHA-1 layout */
	struct algorithm algorithms[MAX_ALGORITHMS];
	size_t algorithm_count;
	/* The only bank to replay, or TPM2_ALG_NULL for all. */
	uint16_t requested_hash;
	struct rg_pcrs *pcrs;
	uint8_t locality;
	struct rg_buf *events; /* NULL, or an array of struct rg_boot_event */
};

struct event {
	uint32_t pcr;
	uint32_t type;
	const uint8_t *digests[MAX_ALGORITHMS]; /* in the header's order */
	struct rg_span data;
};

static struct rg_span read_bytes(struct cursor *in, size_t len)
{
	struct rg_span bytes = RG_SPAN(in->rest.data, len);

	if (in->truncated || len > in->rest.len) {
		in->truncated = true;
		return RG_SPAN(NULL, 0);
	}
	in->rest = RG_SPAN(in->rest.data + len, in->rest.len - len);
	return bytes;
}

static uint32_t read_little_endian(struct cursor *in, size_t len)
{
	struct rg_span bytes = read_bytes(in, len);
	uint32_t value = 0;

	while (bytes.len)
		value = value << 8 | bytes.data[--bytes.len];
	return value;
}

static int find_algorithm(const struct replay *replay, uint16_t id)
{
	for (size_t i = 0; i < replay->algorithm_count; i++)
		if (replay->algorithms[i].id == id)
			return (int)i;
	return -1;
}

static int add_algorithm(struct replay *replay, uint16_t id, uint16_t size)
{
	const struct rg_hash *hash = rg_hash_find_by_id(id);
	bool requested = replay->requested_hash == TPM2_ALG_NULL ||
			 replay->requested_hash == id;

	if (find_algorithm(replay, id) >= 0)
		return rg_set_error(
			-EBADMSG, "the header lists algorithm %#06x twice", id);
	if (!size || (hash && size != hash->size))
		return rg_set_error(
			-EBADMSG, "algorithm %#06x cannot have digest size %u",
			id, size);
	replay->algorithms[replay->algorithm_count++] = (struct algorithm){
		.id = id,
		.size = size,
		.bank = hash && requested ? rg_pcrs_add(replay->pcrs, id) :
					    NULL,
	};
	return 0;
}

/*
 * Reads a crypto-agile log's list of algorithms from its first event's @data.
 * That list replaces the default, SHA-1.
 */
static int read_spec_id_header(struct replay *replay, struct rg_span data)
{
	struct cursor in = { .rest = data };
	uint32_t count;

	/*
	 * Skip the signature, platform class, version (3) and UINTN size (1).
	 */
	read_bytes(&in, sizeof(spec_id) + 8);
	count = read_little_endian(&in, 4);
	if (!in.truncated && (!count || count > MAX_ALGORITHMS))
		return rg_set_error(
			-EBADMSG, "the header lists %u algorithms, not 1 to %d",
			count, MAX_ALGORITHMS);
	replay->crypto_agile = true;
	replay->algorithm_count = 0;
	replay->pcrs->count = 0;
	while (count--) {
		uint16_t id = read_little_endian(&in, 2);
		uint16_t size = read_little_endian(&in, 2);
		int err = in.truncated ? 0 : add_algorithm(replay, id, size);

		if (err)
			return err;
	}
	/* Skip the vendor information. */
	read_bytes(&in, read_little_endian(&in, 1));
	return in.truncated ?
		       rg_set_error(-EBADMSG, "the header is cut short") :
		       0;
}

static int read_digests(struct replay *replay, struct event *event)
{
	struct cursor *in = &replay->in;
	uint32_t count = read_little_endian(in, 4);

	if (count > replay->algorithm_count)
		return rg_set_error(-EBADMSG,
				    "the event has %u digests for %zu banks",
				    count, replay->algorithm_count);
	if (!count && !in->truncated && event->type != EV_NO_ACTION)
		return rg_set_error(-EBADMSG, "the event has no digest");
	while (count--) {
		uint16_t id = read_little_endian(in, 2);
		int index = find_algorithm(replay, id);

		if (in->truncated)
			break;
		if (index < 0)
			return rg_set_error(
				-EBADMSG,
				"algorithm %#06x is not in the header", id);
		if (event->digests[index])
			return rg_set_error(
				-EBADMSG,
				"the event has two digests of algorithm %#06x",
				id);
		event->digests[index] =
			read_bytes(in, replay->algorithms[index].size).data;
	}
	return 0;
}

static int read_event(struct replay *replay, struct event *event)
{
	struct cursor *in = &replay->in;
	int err = 0;

	event->pcr = read_little_endian(in, 4);
	event->type = read_little_endian(in, 4);
	if (replay->crypto_agile)
		err = read_digests(replay, event);
	else
		event->digests[0] = read_bytes(in, TPM2_SHA1_DIGEST_SIZE).data;
	if (err)
		return err;
	event->data = read_bytes(in, read_little_endian(in, 4));
	return in->truncated ?
		       rg_set_error(
			       -EBADMSG,
			       "the event extends past the end of the log") :
		       0;
}

/* Returns true for an EV_NO_ACTION event whose data starts with @signature. */
static bool is_no_action_event(const struct event *event,
			       struct rg_span signature)
{
	return event->type == EV_NO_ACTION &&
	       event->data.len >= signature.len &&
	       !memcmp(event->data.data, signature.data, signature.len);
}

/* The locality sets PCR 0's initial value, so it is ignored after an extend. */
static void set_locality(struct replay *replay, const struct event *event)
{
	struct rg_pcrs *pcrs = replay->pcrs;

	if (event->pcr || event->data.len != sizeof(startup_locality) + 1)
		return;
	for (size_t i = 0; i < pcrs->count; i++) {
		struct rg_bank *bank = &pcrs->banks[i];

		if (bank->listed & 1)
			continue;
		replay->locality = event->data.data[sizeof(startup_locality)];
		bank->values[0][bank->hash->size - 1] = replay->locality;
	}
}

static int extend_bank(struct replay *replay, struct rg_bank *bank,
		       const struct event *event, const uint8_t *digest)
{
	const struct rg_boot_event boot_event = { event->pcr, event->type,
						  digest, event->data };

	if (replay->events)
		rg_buf_append(replay->events,
			      RG_SPAN(&boot_event, sizeof(boot_event)));
	return rg_bank_extend(bank, event->pcr, digest);
}

static int replay_event(struct replay *replay, bool is_first_event)
{
	struct event event = { 0 };
	int err = read_event(replay, &event);

	if (err)
		return err;
	if (is_first_event && is_no_action_event(&event, RG_SPAN_OF(spec_id)))
		return read_spec_id_header(replay, event.data);
	if (is_no_action_event(&event, RG_SPAN_OF(startup_locality)))
		set_locality(replay, &event);
	if (event.type == EV_NO_ACTION)
		return 0;
	/* Checked here so that it also covers banks that are not replayed. */
	if (event.pcr >= RG_PCR_COUNT)
		return rg_set_error(-EBADMSG,
				    "no PCR %u exists; the last is %d",
				    event.pcr, RG_PCR_COUNT - 1);
	for (size_t i = 0; i < replay->algorithm_count && !err; i++)
		if (replay->algorithms[i].bank && event.digests[i])
			err = extend_bank(replay, replay->algorithms[i].bank,
					  &event, event.digests[i]);
	return err;
}

/* Returns the offset of the 0x00 or 0xff padding that ends a firmware log. */
static size_t find_padding_offset(struct rg_span log)
{
	uint8_t last = log.data[log.len - 1];

	if (last == 0x00 || last == 0xff)
		while (log.len && log.data[log.len - 1] == last)
			log.len--;
	return log.len;
}

static int replay_banks(struct replay *replay, struct rg_span log)
{
	size_t end = log.len ? find_padding_offset(log) : 0;
	size_t offset = 0;
	int err;

	replay->in.rest = log;
	replay->pcrs->count = 0;
	if (!end)
		return rg_set_error(-EBADMSG, "the log has no events");
	err = add_algorithm(replay, TPM2_ALG_SHA1, TPM2_SHA1_DIGEST_SIZE);
	for (size_t number = 0; !err && offset < end; number++) {
		err = replay_event(replay, !number);
		if (err)
			return rg_prefix_error(err, "event %zu, at byte %zu",
					       number, offset);
		offset = log.len - replay->in.rest.len;
	}
	return err;
}

int rg_tcg_log_replay(struct rg_span log, struct rg_pcrs *pcrs)
{
	struct replay replay = { .requested_hash = TPM2_ALG_NULL,
				 .pcrs = pcrs };

	return replay_banks(&replay, log);
}

static int replay_sha256(struct replay *replay, struct rg_span log)
{
	int err;

	replay->requested_hash = TPM2_ALG_SHA256;
	err = replay_banks(replay, log);
	if (!err && !replay->pcrs->count)
		return rg_set_error(
			-EBADMSG,
			"the log has no sha256 bank; turn it on in the firmware's TPM settings");
	return err;
}

int rg_tcg_log_replay_sha256(struct rg_span log, struct rg_bank *bank)
{
	struct rg_pcrs pcrs;
	struct replay replay = { .pcrs = &pcrs };
	const int err = replay_sha256(&replay, log);

	if (!err)
		*bank = pcrs.banks[0];
	return err;
}

int rg_tcg_log_list_sha256(struct rg_span log, struct rg_buf *events,
			   uint8_t *locality)
{
	struct rg_pcrs pcrs;
	struct replay replay = { .pcrs = &pcrs, .events = events };
	const int err = replay_sha256(&replay, log);

	*locality = replay.locality;
	return err;
}
