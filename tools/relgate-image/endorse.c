// SPDX-License-Identifier: Apache-2.0
/* Binds a TPM's attestation key to a certificate from its vendor or cloud. */
#include <openssl/x509v3.h>
#include <string.h>
#include <sys/param.h>
#include <tss2/tss2_mu.h>

#include "endorse.h"

#define NV_CHUNK_SIZE 512
#define ENDORSEMENT_KEY_ATTRIBUTES 0x000300b2
#define RSA_BITS 2048

struct certificate_source {
	TPM2_HANDLE certificate_index;
	/*
	 * A cloud's key: the index of its template, or its persistent handle.
	 */
	TPM2_HANDLE cloud_key;
	TPM2_ALG_ID endorsement_type;
};

/* The TCG's endorsement keys, then Google's and Azure's attestation keys. */
static const struct certificate_source sources[] = {
	{ 0x01c0000a, .endorsement_type = TPM2_ALG_ECC },
	{ 0x01c00002, .endorsement_type = TPM2_ALG_RSA },
	{ 0x01c10002, .cloud_key = 0x01c10003 },
	{ 0x01c10000, .cloud_key = 0x01c10001 },
	{ 0x01c101d0, .cloud_key = 0x81000003 },
};

/* PolicySecret on the endorsement hierarchy. */
static const TPM2B_DIGEST endorsement_policy = {
	RG_DIGEST_SIZE,
	{ 0x83, 0x71, 0x97, 0x67, 0x44, 0x84, 0xb3, 0xf8, 0x1a, 0x90, 0xcc,
	  0x8d, 0x46, 0xa5, 0xd7, 0x24, 0xfd, 0x52, 0xd7, 0x6e, 0x06, 0x52,
	  0x0b, 0x64, 0xf2, 0xa1, 0xda, 0x1b, 0x33, 0x14, 0x69, 0xaa },
};

static TSS2_RC open_handle(struct rg_tpm *tpm, TPM2_HANDLE handle,
			   ESYS_TR *object)
{
	return Esys_TR_FromTPMPublic(tpm->esys, handle, ESYS_TR_NONE,
				     ESYS_TR_NONE, ESYS_TR_NONE, object);
}

/* Append the NV index @handle to @out. A missing index is not an error. */
static int read_nv_index(struct rg_tpm *tpm, TPM2_HANDLE handle,
			 struct rg_buf *out)
{
	rg_autofree TPM2B_NV_PUBLIC *nv_info = NULL;
	ESYS_TR index;
	TSS2_RC rc = open_handle(tpm, handle, &index);

	if (rc == (TPM2_RC_HANDLE | TPM2_RC_1))
		return 0;
	rc = rc	   ?:
		     Esys_NV_ReadPublic(tpm->esys, index, ESYS_TR_NONE,
					ESYS_TR_NONE, ESYS_TR_NONE, &nv_info,
					NULL);
	for (size_t offset = 0; !rc && offset < nv_info->nvPublic.dataSize;
	     offset += NV_CHUNK_SIZE) {
		const bool uses_index_auth = nv_info->nvPublic.attributes &
					     TPMA_NV_AUTHREAD;
		rg_autofree TPM2B_MAX_NV_BUFFER *chunk = NULL;

		rc = Esys_NV_Read(
			tpm->esys, uses_index_auth ? index : ESYS_TR_RH_OWNER,
			index, ESYS_TR_PASSWORD, ESYS_TR_NONE, ESYS_TR_NONE,
			MIN(NV_CHUNK_SIZE, nv_info->nvPublic.dataSize - offset),
			offset, &chunk);
		if (!rc)
			rg_buf_append(out, RG_SPAN(chunk->buffer, chunk->size));
	}
	return rg_tpm_check_result(rc, "read the TPM's storage");
}

/*
 * Extends the chain with the issuer of its last certificate, and restarts the
 * search after each match, because @intermediates is unordered.
 */
static void add_issuers(struct endorsement *out,
			const STACK_OF(X509) * intermediates)
{
	for (int i = 0; i < sk_X509_num(intermediates) &&
			out->count < RG_ENDORSEMENT_CHAIN_MAX;
	     i++) {
		X509 *candidate = sk_X509_value(intermediates, i);
		X509 *last = out->chain[out->count - 1];

		if (X509_cmp(candidate, last) != 0 &&
		    X509_check_issued(candidate, last) == X509_V_OK) {
			out->chain[out->count++] = candidate;
			i = -1;
		}
	}
}

/* Templates L-1 and L-2 of the TCG's EK credential profile. */
static void init_endorsement_template(TPMT_PUBLIC *template, TPM2_ALG_ID type)
{
	*template = (TPMT_PUBLIC){
		.type = type,
		.nameAlg = TPM2_ALG_SHA256,
		.objectAttributes = ENDORSEMENT_KEY_ATTRIBUTES,
		.authPolicy = endorsement_policy,
		.parameters.asymDetail = {
			.symmetric = { .algorithm = TPM2_ALG_AES,
				       .keyBits.aes = 128,
				       .mode.aes = TPM2_ALG_CFB },
			.scheme.scheme = TPM2_ALG_NULL,
		},
	};
	if (type == TPM2_ALG_RSA) {
		template->parameters.rsaDetail.keyBits = RSA_BITS;
		template->unique.rsa.size = RSA_BITS / 8;
		return;
	}
	template->parameters.eccDetail.curveID = TPM2_ECC_NIST_P256;
	template->parameters.eccDetail.kdf.scheme = TPM2_ALG_NULL;
	template->unique.ecc.x.size = RG_COORDINATE_SIZE;
	template->unique.ecc.y.size = RG_COORDINATE_SIZE;
}

static int activate_credential(struct rg_tpm *tpm, ESYS_TR endorsement_key,
			       const struct credential *credential,
			       TPM2B_DIGEST *decrypted_secret)
{
	rg_autofree TPM2B_DIGEST *response = NULL;
	ESYS_TR session = ESYS_TR_NONE;
	TSS2_RC rc = Esys_StartAuthSession(
		tpm->esys, ESYS_TR_NONE, ESYS_TR_NONE, ESYS_TR_NONE,
		ESYS_TR_NONE, ESYS_TR_NONE, NULL, TPM2_SE_POLICY,
		&(TPMT_SYM_DEF){ .algorithm = TPM2_ALG_NULL }, TPM2_ALG_SHA256,
		&session);

	rc = rc	   ?:
		     Esys_PolicySecret(tpm->esys, ESYS_TR_RH_ENDORSEMENT,
				       session, ESYS_TR_PASSWORD, ESYS_TR_NONE,
				       ESYS_TR_NONE, NULL, NULL, NULL, 0, NULL,
				       NULL);
	rc = rc	   ?:
		     Esys_ActivateCredential(tpm->esys, tpm->attestation_handle,
					     endorsement_key, ESYS_TR_PASSWORD,
					     session, ESYS_TR_NONE,
					     &credential->blob,
					     &credential->seed, &response);
	if (response)
		*decrypted_secret = *response;
	rg_tpm_flush(tpm, &session);
	return rg_tpm_check_result(rc, "activate the credential");
}

/*
 * Only a TPM with both the certified and attestation keys can decrypt the
 * secret.
 */
static int prove_by_activation(struct rg_tpm *tpm, TPM2_ALG_ID type,
			       EVP_PKEY *certified_key)
{
	TPM2B_DIGEST decrypted_secret = { 0 };
	uint8_t secret[RG_DIGEST_SIZE];
	struct credential credential;
	ESYS_TR handle = ESYS_TR_NONE;
	TPMT_PUBLIC template;
	int ret;

	init_endorsement_template(&template, type);
	rg_get_random_bytes(secret, sizeof(secret));
	ret = credential_make(&credential, certified_key,
			      rg_buf_to_span(&tpm->attestation_key), secret);
	if (!ret)
		ret = rg_tpm_create_primary(tpm, ESYS_TR_RH_ENDORSEMENT,
					    &template, &handle, NULL);
	if (!ret &&
	    activate_credential(tpm, handle, &credential, &decrypted_secret))
		ret = rg_prefix_error(
			-EACCES,
			"the endorsement certificate is another TPM's");
	if (!ret && !rg_span_equal(RG_SPAN(decrypted_secret.buffer,
					   decrypted_secret.size),
				   RG_SPAN_OF(secret)))
		ret = rg_set_error(
			-EACCES,
			"TPM2_ActivateCredential returned the wrong secret");
	rg_tpm_flush(tpm, &handle);
	return ret;
}

static int create_key_from_nv_template(struct rg_tpm *tpm, TPM2_HANDLE index,
				       ESYS_TR *handle)
{
	rg_autobuf struct rg_buf bytes = { 0 };
	const int ret = read_nv_index(tpm, index, &bytes);
	TPMT_PUBLIC template = { 0 };

	if (ret)
		return ret;
	if (Tss2_MU_TPMT_PUBLIC_Unmarshal(bytes.data, bytes.len, NULL,
					  &template))
		return rg_set_error(-EACCES,
				    "NV index %#010x holds no key template",
				    index);
	return rg_tpm_create_primary(tpm, ESYS_TR_RH_ENDORSEMENT, &template,
				     handle, NULL);
}

/*
 * The cloud's certificate asserts that @cloud_key is restricted: it signs only
 * structures that the TPM generated. So its TPM2_Certify signature proves that
 * the attestation key is in the same TPM.
 */
static int prove_by_certification(struct rg_tpm *tpm, TPM2_HANDLE cloud_key,
				  EVP_PKEY *certified_key)
{
	const bool is_persistent = cloud_key >> TPM2_HR_SHIFT ==
				   TPM2_HT_PERSISTENT;
	struct rg_tpm_statement statement = { 0 };
	uint8_t nonce[RG_DIGEST_SIZE];
	ESYS_TR handle = ESYS_TR_NONE;
	struct rg_tpm_signed_attest attest;
	int ret = is_persistent ?
			  rg_tpm_check_result(open_handle(tpm, cloud_key,
							  &handle),
					      "find the cloud's key") :
			  create_key_from_nv_template(tpm, cloud_key, &handle);

	rg_get_random_bytes(nonce, sizeof(nonce));
	if (!ret)
		ret = rg_tpm_certify(tpm, tpm->attestation_handle, handle,
				     nonce, &statement);
	attest = rg_tpm_attest_from_statement(&statement);
	if (!ret &&
	    rg_certification_verify(&attest, certified_key, RG_SPAN_OF(nonce),
				    rg_buf_to_span(&tpm->attestation_key)))
		ret = rg_prefix_error(
			-EACCES, "the cloud's certificate is another TPM's");
	rg_tpm_statement_free(&statement);
	if (!is_persistent)
		rg_tpm_flush(tpm, &handle);
	return ret;
}

static int prove_key_residency(struct rg_tpm *tpm,
			       const struct certificate_source *source,
			       const X509 *certificate, enum rg_root_kind kind)
{
	EVP_PKEY *certified_key = X509_get0_pubkey(certificate);

	if (!certified_key)
		return rg_set_error(-EACCES,
				    "the certificate's key is not readable");
	if (!source->cloud_key)
		return prove_by_activation(tpm, source->endorsement_type,
					   certified_key);
	/* A hardware vendor also certifies unrestricted signing keys. */
	if (kind == RG_ROOT_HARDWARE)
		return rg_set_error(
			-EACCES,
			"a hardware vendor vouches only for endorsement keys");
	return prove_by_certification(tpm, source->cloud_key, certified_key);
}

int endorsement_verify_tpm(struct rg_tpm *tpm, const struct rg_trust *trust,
			   const STACK_OF(X509) * intermediates,
			   struct endorsement *out)
{
	char issuer[256] = "";

	for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
		rg_autobuf struct rg_buf der = { 0 };
		const int ret =
			read_nv_index(tpm, sources[i].certificate_index, &der);
		const uint8_t *start = der.data;
		enum rg_root_kind kind;

		if (ret)
			return ret;
		/* An index may be padded past its certificate. */
		X509_free(out->chain[0]);
		out->chain[0] =
			der.len ? d2i_X509(NULL, &start, (long)der.len) : NULL;
		if (!out->chain[0])
			continue;
		out->count = 1;
		add_issuers(out, intermediates);
		if (!rg_endorsement_verify(out->chain, out->count, trust,
					   &kind))
			return prove_key_residency(tpm, &sources[i],
						   out->chain[0], kind);
		X509_NAME_oneline(
			X509_get_issuer_name(out->chain[out->count - 1]),
			issuer, sizeof(issuer));
	}
	if (!*issuer)
		return rg_set_error(
			-EACCES,
			"the TPM holds no certificate from its vendor or cloud");
	return rg_set_error(
		-EACCES,
		"the TPM's endorsement stops at %s; give that certificate with --chain, or as a vendor in the trust file",
		issuer);
}
