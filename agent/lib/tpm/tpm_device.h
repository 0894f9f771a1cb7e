/* SPDX-License-Identifier: Apache-2.0 */
/*
 * TPM 2.0 commands, on tpm2-tss: the attestation key, quotes and request keys.
 * Unless stated otherwise, a function returns -EIO if the TPM fails.
 */
#ifndef RELGATE_TPM_TPM_DEVICE_H
#define RELGATE_TPM_TPM_DEVICE_H

#include <tss2/tss2_esys.h>

#include "lib/evidence/quote.h"

struct rg_tpm_key;

/*
 * An open TPM. Only the attestation key and one request key are loaded at a
 * time, which is within the three transient objects that every TPM supports.
 */
struct rg_tpm {
	ESYS_CONTEXT *esys;
	struct rg_buf attestation_key; /* a marshalled TPMT_PUBLIC */
	ESYS_TR attestation_handle;
	ESYS_TR session; /* the policy session for ECDH */
	const struct rg_tpm_key *loaded_key; /* may be NULL */
	ESYS_TR loaded_handle; /* of @loaded_key */
};

/*
 * A request key. Only the TPM that created it can load the context in @saved,
 * and only until that TPM is reset.
 */
struct rg_tpm_key {
	uint8_t point[RG_POINT_SIZE];
	TPMS_CONTEXT *saved;
};

/* Owns the marshalled bytes that a struct rg_tpm_signed_attest points to. */
struct rg_tpm_statement {
	struct rg_buf attest;
	struct rg_buf signature;
};

/**
 * rg_tpm_check_result() - convert a tpm2-tss result to an errno
 * @rc: the result
 * @action: a verb phrase; the error message is "cannot ACTION: REASON"
 *
 * Return: 0 if @rc is 0, otherwise -EIO.
 */
int rg_tpm_check_result(TSS2_RC rc, const char *action);

/**
 * rg_tpm_open() - connect to a TPM and create the attestation key
 * @tpm: output; the caller calls rg_tpm_close() even after a failure
 * @tcti: the transport, which the caller still owns
 *
 * First flushes the objects and sessions that an earlier process left loaded.
 *
 * Return: 0, or an error of rg_tpm_create_primary().
 */
int rg_tpm_open(struct rg_tpm *tpm, TSS2_TCTI_CONTEXT *tcti);

/**
 * rg_tpm_close() - flush the loaded keys and the session, and disconnect
 * @tpm: zeroed, or passed to rg_tpm_open()
 */
void rg_tpm_close(struct rg_tpm *tpm);

/**
 * rg_tpm_flush() - flush an object or a session
 * @tpm: an open TPM
 * @handle: ignored if ESYS_TR_NONE; set to ESYS_TR_NONE
 */
void rg_tpm_flush(struct rg_tpm *tpm, ESYS_TR *handle);

/**
 * rg_tpm_create_primary() - create and load a primary key
 * @tpm: an open TPM
 * @hierarchy: must have an empty password
 * @template: the key's template
 * @handle: receives the handle, which the caller flushes
 * @public: receives the public area; may be NULL or equal to @template
 *
 * Return: 0, -EACCES if @hierarchy has a password, or -EIO.
 */
int rg_tpm_create_primary(struct rg_tpm *tpm, ESYS_TR hierarchy,
			  const TPMT_PUBLIC *template, ESYS_TR *handle,
			  TPMT_PUBLIC *public);

/**
 * rg_tpm_certify() - certify that an object is loaded in this TPM
 * @tpm: an open TPM
 * @object: the object to certify
 * @signer: the signing key
 * @nonce: the qualifying data
 * @out: initially zeroed; the caller frees it with rg_tpm_statement_free()
 *
 * Return: 0 or -EIO.
 */
int rg_tpm_certify(struct rg_tpm *tpm, ESYS_TR object, ESYS_TR signer,
		   const uint8_t nonce[RG_DIGEST_SIZE],
		   struct rg_tpm_statement *out);

/**
 * rg_tpm_quote() - sign RG_QUOTED_PCRS with the attestation key
 * @tpm: an open TPM
 * @nonce: the qualifying data
 * @out: initially zeroed; the caller frees it with rg_tpm_statement_free()
 *
 * Return: 0 or -EIO.
 */
int rg_tpm_quote(struct rg_tpm *tpm, const uint8_t nonce[RG_DIGEST_SIZE],
		 struct rg_tpm_statement *out);

/**
 * rg_tpm_attest_from_statement() - view a statement as spans
 * @statement: must outlive the result
 *
 * Return: spans that point into @statement.
 */
struct rg_tpm_signed_attest
rg_tpm_attest_from_statement(const struct rg_tpm_statement *statement);

/**
 * rg_tpm_statement_free() - free a statement's buffers
 * @statement: left zeroed
 */
void rg_tpm_statement_free(struct rg_tpm_statement *statement);

/**
 * rg_tpm_key_create() - create a request key
 * @tpm: an open TPM
 * @bank: the key is usable only while RG_QUOTED_PCRS have these values
 * @key: output; must not move, and the caller calls rg_tpm_key_free() even
 *   after a failure
 *
 * Return: 0, or an error of rg_tpm_create_primary().
 */
int rg_tpm_key_create(struct rg_tpm *tpm, const struct rg_bank *bank,
		      struct rg_tpm_key *key);

/**
 * rg_tpm_key_certify() - certify a request key with the attestation key
 * @tpm: an open TPM
 * @key: the request key
 * @nonce: the qualifying data
 * @out: initially zeroed; the caller frees it with rg_tpm_statement_free()
 *
 * Return: 0 or -EIO.
 */
int rg_tpm_key_certify(struct rg_tpm *tpm, const struct rg_tpm_key *key,
		       const uint8_t nonce[RG_DIGEST_SIZE],
		       struct rg_tpm_statement *out);

/**
 * rg_tpm_key_compute_ecdh() - perform ECDH with a request key
 * @tpm: an open TPM
 * @key: the request key
 * @peer: the peer's public point; may be untrusted
 * @dh: receives the shared point's x coordinate, which the caller wipes
 *
 * Return: 0, -EBADMSG if @peer is not on the curve, -EACCES if the PCRs have
 * changed, or -EIO.
 */
int rg_tpm_key_compute_ecdh(struct rg_tpm *tpm, const struct rg_tpm_key *key,
			    const uint8_t peer[RG_POINT_SIZE],
			    uint8_t dh[RG_DIGEST_SIZE]);

/**
 * rg_tpm_key_free() - unload a request key and wipe its saved context
 * @tpm: the TPM that created @key
 * @key: the request key
 */
void rg_tpm_key_free(struct rg_tpm *tpm, struct rg_tpm_key *key);

#endif
