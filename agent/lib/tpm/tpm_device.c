// SPDX-License-Identifier: Apache-2.0
/* TPM 2.0 commands, on tpm2-tss: the attestation key, quotes, request keys. */
#include <string.h>
#include <tss2/tss2_rc.h>

#include "tpm_device.h"

/*
 * Extending any PCR, as IMA does, between TPM2_PolicyPCR and the command that
 * it authorizes fails that command with TPM2_RC_PCR_CHANGED.
 */
#define POLICY_ATTEMPTS_MAX 8

static const TPMT_SIG_SCHEME key_default_scheme = { .scheme = TPM2_ALG_NULL };

int rg_tpm_check_result(TSS2_RC rc, const char *action)
{
	return rc ? rg_set_error(-EIO, "cannot %s: %s", action,
				 Tss2_RC_Decode(rc)) :
		    0;
}

/* Strips the index of the offending handle, session or parameter from @rc. */
static TSS2_RC get_base_error(TSS2_RC rc)
{
	return rc & TPM2_RC_FMT1 ? rc & ~(TPM2_RC_N_MASK | TPM2_RC_P) : rc;
}

void rg_tpm_flush(struct rg_tpm *tpm, ESYS_TR *handle)
{
	if (*handle != ESYS_TR_NONE)
		Esys_FlushContext(tpm->esys, *handle);
	*handle = ESYS_TR_NONE;
}

static int flush_stale_handles(struct rg_tpm *tpm, TPM2_HT type)
{
	rg_autofree TPMS_CAPABILITY_DATA *capability = NULL;
	TSS2_RC rc = Esys_GetCapability(tpm->esys, ESYS_TR_NONE, ESYS_TR_NONE,
					ESYS_TR_NONE, TPM2_CAP_HANDLES,
					(TPM2_HANDLE)type << TPM2_HR_SHIFT,
					TPM2_MAX_CAP_HANDLES, NULL,
					&capability);
	TSS2_SYS_CONTEXT *sys_context;

	rc = rc ?: Esys_GetSysContext(tpm->esys, &sys_context);
	for (size_t i = 0; !rc && i < capability->data.handles.count; i++)
		rc = Tss2_Sys_FlushContext(sys_context,
					   capability->data.handles.handle[i]);
	return rg_tpm_check_result(rc, "use the TPM");
}

int rg_tpm_create_primary(struct rg_tpm *tpm, ESYS_TR hierarchy,
			  const TPMT_PUBLIC *template, ESYS_TR *handle,
			  TPMT_PUBLIC *public)
{
	rg_autofree TPM2B_PUBLIC *created = NULL;
	const TSS2_RC rc = Esys_CreatePrimary(
		tpm->esys, hierarchy, ESYS_TR_PASSWORD, ESYS_TR_NONE,
		ESYS_TR_NONE, &(TPM2B_SENSITIVE_CREATE){ 0 },
		&(TPM2B_PUBLIC){ .publicArea = *template }, &(TPM2B_DATA){ 0 },
		&(TPML_PCR_SELECTION){ 0 }, handle, &created, NULL, NULL, NULL);

	if (get_base_error(rc) == TPM2_RC_BAD_AUTH)
		return rg_set_error(
			-EACCES,
			"the TPM's endorsement hierarchy has a password; remove it with tpm2_changeauth");
	if (!rc && public)
		*public = created->publicArea;
	return rg_tpm_check_result(rc, "create a key in the TPM");
}

int rg_tpm_open(struct rg_tpm *tpm, TSS2_TCTI_CONTEXT *tcti)
{
	TPMT_PUBLIC key;
	int ret;

	*tpm = (struct rg_tpm){ .attestation_handle = ESYS_TR_NONE,
				.session = ESYS_TR_NONE,
				.loaded_handle = ESYS_TR_NONE };
	rg_get_attestation_key_template(&key);
	ret = rg_tpm_check_result(Esys_Initialize(&tpm->esys, tcti, NULL),
				  "use the TPM");
	ret = ret ?: flush_stale_handles(tpm, TPM2_HT_TRANSIENT);
	ret = ret ?: flush_stale_handles(tpm, TPM2_HT_LOADED_SESSION);
	if (!ret)
		ret = rg_tpm_create_primary(tpm, ESYS_TR_RH_ENDORSEMENT, &key,
					    &tpm->attestation_handle, &key);
	if (!ret)
		rg_tpm_marshal_public(&tpm->attestation_key, &key);
	return ret;
}

void rg_tpm_close(struct rg_tpm *tpm)
{
	if (!tpm->esys)
		return;
	rg_tpm_flush(tpm, &tpm->loaded_handle);
	rg_tpm_flush(tpm, &tpm->session);
	rg_tpm_flush(tpm, &tpm->attestation_handle);
	Esys_Finalize(&tpm->esys);
	rg_buf_free(&tpm->attestation_key);
}

static TPM2B_DATA make_qualifying_data(const uint8_t nonce[RG_DIGEST_SIZE])
{
	TPM2B_DATA data = { .size = RG_DIGEST_SIZE };

	memcpy(data.buffer, nonce, RG_DIGEST_SIZE);
	return data;
}

static void store_statement(struct rg_tpm_statement *out,
			    const TPM2B_ATTEST *attest,
			    const TPMT_SIGNATURE *signature)
{
	rg_buf_append(&out->attest,
		      RG_SPAN(attest->attestationData, attest->size));
	rg_tpm_marshal_signature(&out->signature, signature);
}

int rg_tpm_certify(struct rg_tpm *tpm, ESYS_TR object, ESYS_TR signer,
		   const uint8_t nonce[RG_DIGEST_SIZE],
		   struct rg_tpm_statement *out)
{
	rg_autofree TPMT_SIGNATURE *signature = NULL;
	rg_autofree TPM2B_ATTEST *attest = NULL;
	const TPM2B_DATA data = make_qualifying_data(nonce);
	const TSS2_RC rc = Esys_Certify(
		tpm->esys, object, signer, ESYS_TR_PASSWORD, ESYS_TR_PASSWORD,
		ESYS_TR_NONE, &data, &key_default_scheme, &attest, &signature);

	if (!rc)
		store_statement(out, attest, signature);
	return rg_tpm_check_result(rc, "certify a key with the TPM");
}

int rg_tpm_quote(struct rg_tpm *tpm, const uint8_t nonce[RG_DIGEST_SIZE],
		 struct rg_tpm_statement *out)
{
	rg_autofree TPMT_SIGNATURE *signature = NULL;
	rg_autofree TPM2B_ATTEST *attest = NULL;
	const TPM2B_DATA data = make_qualifying_data(nonce);
	TPML_PCR_SELECTION selection;
	TSS2_RC rc;

	rg_get_quoted_pcr_selection(&selection);
	rc = Esys_Quote(tpm->esys, tpm->attestation_handle, ESYS_TR_PASSWORD,
			ESYS_TR_NONE, ESYS_TR_NONE, &data, &key_default_scheme,
			&selection, &attest, &signature);
	if (!rc)
		store_statement(out, attest, signature);
	return rg_tpm_check_result(rc, "quote the TPM's PCRs");
}

struct rg_tpm_signed_attest
rg_tpm_attest_from_statement(const struct rg_tpm_statement *statement)
{
	return (struct rg_tpm_signed_attest){
		rg_buf_to_span(&statement->attest),
		rg_buf_to_span(&statement->signature)
	};
}

void rg_tpm_statement_free(struct rg_tpm_statement *statement)
{
	rg_buf_free(&statement->attest);
	rg_buf_free(&statement->signature);
}

static void unload_request_key(struct rg_tpm *tpm)
{
	rg_tpm_flush(tpm, &tpm->loaded_handle);
	tpm->loaded_key = NULL;
}

static int load_request_key(struct rg_tpm *tpm, const struct rg_tpm_key *key)
{
	TSS2_RC rc;

	if (tpm->loaded_key == key)
		return 0;
	unload_request_key(tpm);
	rc = Esys_ContextLoad(tpm->esys, key->saved, &tpm->loaded_handle);
	if (!rc)
		tpm->loaded_key = key;
	return rg_tpm_check_result(rc, "load a request key");
}

/* A TPM may omit a coordinate's leading zeros. */
static int pad_coordinate(uint8_t out[RG_COORDINATE_SIZE],
			  const TPM2B_ECC_PARAMETER *in)
{
	if (in->size > RG_COORDINATE_SIZE)
		return rg_set_error(-EIO, "the TPM's point is not on P-256");
	memset(out, 0, RG_COORDINATE_SIZE);
	memcpy(out + RG_COORDINATE_SIZE - in->size, in->buffer, in->size);
	return 0;
}

/*
 * The session is salted with the loaded request key and encrypts responses, so
 * that a probe on the TPM's bus cannot read the shared secrets.
 */
static int start_session(struct rg_tpm *tpm)
{
	static const TPMT_SYM_DEF cipher = { .algorithm = TPM2_ALG_AES,
					     .keyBits.aes = 128,
					     .mode.aes = TPM2_ALG_CFB };
	TSS2_RC rc;

	if (tpm->session != ESYS_TR_NONE)
		return 0;
	rc = Esys_StartAuthSession(tpm->esys, tpm->loaded_handle, ESYS_TR_NONE,
				   ESYS_TR_NONE, ESYS_TR_NONE, ESYS_TR_NONE,
				   NULL, TPM2_SE_POLICY, &cipher,
				   TPM2_ALG_SHA256, &tpm->session);
	if (!rc)
		rc = Esys_TRSess_SetAttributes(tpm->esys, tpm->session,
					       TPMA_SESSION_CONTINUESESSION |
						       TPMA_SESSION_ENCRYPT,
					       UINT8_MAX);
	return rg_tpm_check_result(rc, "start a TPM session");
}

int rg_tpm_key_create(struct rg_tpm *tpm, const struct rg_bank *bank,
		      struct rg_tpm_key *key)
{
	TPMT_PUBLIC public;
	TPMS_ECC_POINT *unique = &public.unique.ecc;
	int ret;

	*key = (struct rg_tpm_key){ .point = { 0x04 } };
	rg_get_request_key_template(&public, bank);
	unique->x.size = RG_COORDINATE_SIZE;
	rg_get_random_bytes(unique->x.buffer, RG_COORDINATE_SIZE);
	unload_request_key(tpm);
	ret = rg_tpm_create_primary(tpm, ESYS_TR_RH_NULL, &public,
				    &tpm->loaded_handle, &public);
	if (ret)
		return ret;
	tpm->loaded_key = key;
	ret = pad_coordinate(key->point + 1, &unique->x);
	if (!ret)
		ret = pad_coordinate(key->point + 1 + RG_COORDINATE_SIZE,
				     &unique->y);
	ret = ret ?: start_session(tpm);
	if (ret)
		return ret;
	return rg_tpm_check_result(
		Esys_ContextSave(tpm->esys, tpm->loaded_handle, &key->saved),
		"save a request key");
}

int rg_tpm_key_certify(struct rg_tpm *tpm, const struct rg_tpm_key *key,
		       const uint8_t nonce[RG_DIGEST_SIZE],
		       struct rg_tpm_statement *out)
{
	const int ret = load_request_key(tpm, key);

	if (ret)
		return ret;
	return rg_tpm_certify(tpm, tpm->loaded_handle, tpm->attestation_handle,
			      nonce, out);
}

/*
 * Runs TPM2_PolicyPCR, then TPM2_ECDH_ZGen. The TPM resets the session's policy
 * only after a successful command, so a failure needs TPM2_PolicyRestart.
 */
static TSS2_RC run_ecdh(struct rg_tpm *tpm, const TPM2B_ECC_POINT *peer,
			TPM2B_ECC_POINT **shared_point)
{
	TPML_PCR_SELECTION selection;
	TSS2_RC rc;

	rg_get_quoted_pcr_selection(&selection);
	rc = Esys_PolicyPCR(tpm->esys, tpm->session, ESYS_TR_NONE, ESYS_TR_NONE,
			    ESYS_TR_NONE, &(TPM2B_DIGEST){ 0 }, &selection);
	if (!rc)
		rc = Esys_ECDH_ZGen(tpm->esys, tpm->loaded_handle, tpm->session,
				    ESYS_TR_NONE, ESYS_TR_NONE, peer,
				    shared_point);
	if (rc)
		Esys_PolicyRestart(tpm->esys, tpm->session, ESYS_TR_NONE,
				   ESYS_TR_NONE, ESYS_TR_NONE);
	return rc;
}

int rg_tpm_key_compute_ecdh(struct rg_tpm *tpm, const struct rg_tpm_key *key,
			    const uint8_t peer[RG_POINT_SIZE],
			    uint8_t dh[RG_DIGEST_SIZE])
{
	TPM2B_ECC_POINT in = { .point = { .x.size = RG_COORDINATE_SIZE,
					  .y.size = RG_COORDINATE_SIZE } };
	rg_autofree TPM2B_ECC_POINT *shared_point = NULL;
	TSS2_RC rc = TPM2_RC_PCR_CHANGED;
	int ret;

	/* Some TPMs omit this check, which lets invalid points leak the key. */
	if (rg_p256_check_point(peer))
		return -EBADMSG;
	memcpy(in.point.x.buffer, peer + 1, RG_COORDINATE_SIZE);
	memcpy(in.point.y.buffer, peer + 1 + RG_COORDINATE_SIZE,
	       RG_COORDINATE_SIZE);
	ret = load_request_key(tpm, key);
	if (ret)
		return ret;
	for (int i = 0; rc == TPM2_RC_PCR_CHANGED && i < POLICY_ATTEMPTS_MAX;
	     i++)
		rc = run_ecdh(tpm, &in, &shared_point);
	if (get_base_error(rc) == TPM2_RC_POLICY_FAIL ||
	    rc == TPM2_RC_PCR_CHANGED)
		return rg_set_error(
			-EACCES,
			"the node's PCRs have changed, so its TPM refuses to use the request key");
	if (rc)
		return rg_tpm_check_result(rc, "use a request key");
	ret = pad_coordinate(dh, &shared_point->point.x);
	explicit_bzero(shared_point, sizeof(*shared_point));
	return ret;
}

void rg_tpm_key_free(struct rg_tpm *tpm, struct rg_tpm_key *key)
{
	if (tpm->loaded_key == key)
		unload_request_key(tpm);
	if (key->saved)
		explicit_bzero(key->saved, sizeof(*key->saved));
	Esys_Free(key->saved);
	key->saved = NULL;
}
