// SPDX-License-Identifier: Apache-2.0
/* TPM hash algorithms, banks of PCR values, and their text form. */
#include <openssl/evp.h>
#include <string.h>
#include <strings.h>
#include <tss2/tss2_tpm2_types.h>

#include "lib/base/lines.h"
#include "lib/base/text.h"
#include "pcr.h"

/* Until a dynamic launch resets them, these PCRs hold all ones. */
#define FIRST_DYNAMIC_PCR 17
#define LAST_DYNAMIC_PCR 22

static const struct rg_hash hashes[] = {
	{ TPM2_ALG_SHA1, 20, "sha1", "SHA1" },
	{ TPM2_ALG_SHA256, 32, "sha256", "SHA256" },
	{ TPM2_ALG_SHA384, 48, "sha384", "SHA384" },
	{ TPM2_ALG_SHA512, 64, "sha512", "SHA512" },
	{ TPM2_ALG_SM3_256, 32, "sm3_256", "SM3" },
	{ 0x0027, 32, "sha3_256", "SHA3-256" },
	{ 0x0028, 48, "sha3_384", "SHA3-384" },
	{ 0x0029, 64, "sha3_512", "SHA3-512" },
};

_Static_assert(ARRAY_SIZE(hashes) == RG_BANKS_MAX, "a bank for each hash");

const struct rg_hash *rg_hash_find_by_id(uint16_t id)
{
	for (size_t i = 0; i < ARRAY_SIZE(hashes); i++)
		if (hashes[i].id == id)
			return &hashes[i];
	return NULL;
}

static const struct rg_hash *find_hash_by_name(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(hashes); i++)
		if (!strcasecmp(name, hashes[i].name) ||
		    !strcasecmp(name, hashes[i].openssl_name))
			return &hashes[i];
	return NULL;
}

const EVP_MD *rg_hash_get_md(const struct rg_hash *hash)
{
	/* Cached, because a fetch costs more than hashing an event. */
	static EVP_MD *fetched[ARRAY_SIZE(hashes)];
	EVP_MD **md = &fetched[hash - hashes];

	if (!*md)
		*md = EVP_MD_fetch(NULL, hash->openssl_name, NULL);
	if (!*md)
		rg_set_openssl_error(-ENOTSUP, hash->name);
	return *md;
}

void rg_bank_reset(struct rg_bank *bank, uint16_t hash_id)
{
	*bank = (struct rg_bank){ .hash = rg_hash_find_by_id(hash_id) };
	for (unsigned int i = FIRST_DYNAMIC_PCR; i <= LAST_DYNAMIC_PCR; i++)
		memset(bank->values[i], 0xff, bank->hash->size);
}

int rg_hash_compute_digest(const struct rg_hash *hash, uint8_t *digest,
			   struct rg_span bytes)
{
	const EVP_MD *md;

	if (hash->id == TPM2_ALG_SHA256) {
		rg_sha256(digest, bytes);
		return 0;
	}
	md = rg_hash_get_md(hash);
	if (!md)
		return -ENOTSUP;
	if (!EVP_Digest(bytes.data, bytes.len, digest, NULL, md, NULL))
		return rg_set_openssl_error(-ENOTSUP, hash->name);
	return 0;
}

int rg_bank_extend(struct rg_bank *bank, unsigned int index,
		   const uint8_t *digest)
{
	uint8_t input[2 * RG_PCR_SIZE_MAX];
	size_t size = bank->hash->size;

	if (index >= RG_PCR_COUNT)
		return rg_set_error(-EBADMSG,
				    "no PCR %u exists; the last is %d", index,
				    RG_PCR_COUNT - 1);
	memcpy(input, bank->values[index], size);
	memcpy(input + size, digest, size);
	bank->listed |= 1U << index;
	return rg_hash_compute_digest(bank->hash, bank->values[index],
				      RG_SPAN(input, 2 * size));
}

const struct rg_bank *rg_pcrs_find(const struct rg_pcrs *pcrs, uint16_t hash_id)
{
	for (size_t i = 0; i < pcrs->count; i++)
		if (pcrs->banks[i].hash->id == hash_id)
			return &pcrs->banks[i];
	return NULL;
}

struct rg_bank *rg_pcrs_add(struct rg_pcrs *pcrs, uint16_t hash_id)
{
	const struct rg_bank *found = rg_pcrs_find(pcrs, hash_id);

	if (found)
		return &pcrs->banks[found - pcrs->banks];
	rg_bank_reset(&pcrs->banks[pcrs->count], hash_id);
	return &pcrs->banks[pcrs->count++];
}

static int set_pcr_from_hex(struct rg_bank *bank, unsigned int index,
			    const char *hex)
{
	struct rg_span digits = rg_span_from_str(hex);
	rg_autobuf struct rg_buf value = { 0 };
	size_t size = bank->hash->size;

	if (!rg_span_skip_prefix(&digits, "0x"))
		rg_span_skip_prefix(&digits, "0X");
	if (rg_buf_decode_hex(&value, digits) || value.len != size)
		return rg_set_error(-EINVAL, "a %s value is %zu hex digits",
				    bank->hash->name, 2 * size);
	if (bank->listed & 1U << index &&
	    memcmp(bank->values[index], value.data, size) != 0)
		return rg_set_error(-EINVAL,
				    "%s PCR %u already has another value",
				    bank->hash->name, index);
	memcpy(bank->values[index], value.data, size);
	bank->listed |= 1U << index;
	return 0;
}

static int parse_line(struct rg_pcrs *pcrs, struct rg_span line)
{
	rg_autofree char *copy = rg_span_dup(line);
	const struct rg_hash *hash;
	char *fields[4], *state;
	uint64_t index;

	if (strlen(copy) != line.len)
		return rg_set_error(
			-EINVAL,
			"the line is not text: it contains a NUL byte");
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		fields[i] = strtok_r(i ? NULL : copy, " \t", &state);
	if (!fields[0] || fields[0][0] == '#')
		return 0;
	if (!fields[2] || fields[3])
		return rg_set_error(-EINVAL, "expected BANK INDEX HEX");
	hash = find_hash_by_name(fields[0]);
	if (!hash)
		return rg_set_error(-EINVAL,
				    "\"%.32s\" is not a bank such as sha256",
				    fields[0]);
	if (rg_parse_uint(rg_span_from_str(fields[1]), RG_PCR_COUNT - 1,
			  &index))
		return rg_set_error(-EINVAL,
				    "the index is not a number below %d",
				    RG_PCR_COUNT);
	return set_pcr_from_hex(rg_pcrs_add(pcrs, hash->id), index, fields[2]);
}

int rg_pcrs_parse(struct rg_pcrs *pcrs, struct rg_span text)
{
	rg_autobuf struct rg_buf clean = { 0 };
	struct rg_span line;

	pcrs->count = 0;
	rg_buf_normalize_lines(&clean, text);
	text = rg_buf_to_span(&clean);
	for (size_t number = 1; rg_span_split(&text, '\n', &line); number++) {
		int err = parse_line(pcrs, line);

		if (err)
			return rg_prefix_error(err, "line %zu", number);
	}
	return 0;
}
