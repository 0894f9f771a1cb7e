/* SPDX-License-Identifier: Apache-2.0 */
/* TPM hash algorithms, and banks of PCR values. */
#ifndef RELGATE_EVIDENCE_PCR_H
#define RELGATE_EVIDENCE_PCR_H

#include "lib/crypto/crypto.h"

#define RG_PCR_COUNT 32
#define RG_PCR_SIZE_MAX 64
#define RG_BANKS_MAX 8

/* A hash algorithm, with its TPM_ALG_ID and its name in tpm2-tools. */
struct rg_hash {
	uint16_t id;
	uint16_t size; /* of a digest */
	const char *name;
	const char *openssl_name;
};

/**
 * rg_hash_find_by_id() - look up a hash algorithm
 * @id: a TPM_ALG_ID
 *
 * Return: the algorithm, or NULL if it is unknown.
 */
const struct rg_hash *rg_hash_find_by_id(uint16_t id);

/**
 * rg_hash_get_md() - get OpenSSL's implementation of a hash algorithm
 * @hash: from rg_hash_find_by_id()
 *
 * Return: a cached object that the caller must not free, or NULL with the error
 * message set if this OpenSSL lacks the algorithm.
 */
const EVP_MD *rg_hash_get_md(const struct rg_hash *hash);

/**
 * rg_hash_compute_digest() - compute a digest
 * @hash: from rg_hash_find_by_id()
 * @digest: receives @hash->size bytes
 * @bytes: the input
 *
 * Return: 0, or -ENOTSUP if this OpenSSL lacks the algorithm.
 */
int rg_hash_compute_digest(const struct rg_hash *hash, uint8_t *digest,
			   struct rg_span bytes);

/* The PCR values for one hash algorithm. Each has @hash->size bytes. */
struct rg_bank {
	const struct rg_hash *hash;
	uint32_t listed; /* bitmap of the PCRs that were extended or set */
	uint8_t values[RG_PCR_COUNT][RG_PCR_SIZE_MAX];
};

/* At most one bank for each algorithm. Empty when zeroed. */
struct rg_pcrs {
	struct rg_bank banks[RG_BANKS_MAX];
	size_t count;
};

/**
 * rg_bank_reset() - set every PCR to its power-on value
 * @bank: output
 * @hash_id: an algorithm that rg_hash_find_by_id() knows
 */
void rg_bank_reset(struct rg_bank *bank, uint16_t hash_id);

/**
 * rg_bank_extend() - extend a PCR, as TPM2_PCR_Extend does
 * @bank: the bank
 * @index: the PCR's index
 * @digest: @bank->hash->size bytes
 *
 * Return: 0, -EBADMSG if @index is not below RG_PCR_COUNT, or -ENOTSUP.
 */
int rg_bank_extend(struct rg_bank *bank, unsigned int index,
		   const uint8_t *digest);

/**
 * rg_pcrs_find() - look up a bank
 * @pcrs: the banks
 * @hash_id: a TPM_ALG_ID
 *
 * Return: the bank, or NULL if @pcrs has none for that algorithm.
 */
const struct rg_bank *rg_pcrs_find(const struct rg_pcrs *pcrs,
				   uint16_t hash_id);

/**
 * rg_pcrs_add() - look up a bank, adding it with power-on values if it is
 *   missing
 * @pcrs: the banks
 * @hash_id: an algorithm that rg_hash_find_by_id() knows
 *
 * Return: the bank.
 */
struct rg_bank *rg_pcrs_add(struct rg_pcrs *pcrs, uint16_t hash_id);

/**
 * rg_pcrs_parse() - parse PCR values from text
 * @pcrs: output
 * @text: lines of "BANK INDEX HEX"; blank lines and '#' comments are skipped
 *
 * Return: 0 or -EINVAL.
 */
int rg_pcrs_parse(struct rg_pcrs *pcrs, struct rg_span text);

#endif
