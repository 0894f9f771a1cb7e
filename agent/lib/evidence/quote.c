// SPDX-License-Identifier: Apache-2.0
/* Verifies TPM 2.0 quotes and key certifications. */
#include <endian.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/rsa.h>
#include <string.h>

#include "quote.h"

#include "marshal.h"

static bool verify_rsa(EVP_PKEY *key, const EVP_MD *md, struct rg_span message,
		       const TPMT_SIGNATURE *signature)
{
	struct rg_span bytes = TPM2B_SPAN(signature->signature.rsassa.sig);
	EVP_PKEY_CTX *options;
	EVP_MD_CTX *context;
	bool valid;

	if (signature->sigAlg == TPM2_ALG_RSASSA)
		return rg_signature_is_valid(key, md, message, bytes);

	/* TPMs use a salt of either the digest's length or the maximum. */
	context = EVP_MD_CTX_new();
	valid = context &&
		EVP_DigestVerifyInit(context, &options, md, NULL, key) > 0 &&
		EVP_PKEY_CTX_set_rsa_padding(options, RSA_PKCS1_PSS_PADDING) >
			0 &&
		EVP_PKEY_CTX_set_rsa_pss_saltlen(options,
						 RSA_PSS_SALTLEN_AUTO) > 0 &&
		EVP_DigestVerify(context, bytes.data, bytes.len, message.data,
				 message.len) == 1;
	EVP_MD_CTX_free(context);
	ERR_clear_error();
	return valid;
}

static bool verify_ecdsa(EVP_PKEY *key, const EVP_MD *md,
			 struct rg_span message,
			 const TPMS_SIGNATURE_ECDSA *signature)
{
	rg_autobuf struct rg_buf der = { 0 };

	rg_ecdsa_to_der(&der, TPM2B_SPAN(signature->signatureR),
			TPM2B_SPAN(signature->signatureS));
	return rg_signature_is_valid(key, md, message, rg_buf_to_span(&der));
}

/* Sets @hash to the signature's algorithm, which a quote's pcrDigest uses. */
static int check_signature(const struct rg_tpm_signed_attest *signed_attest,
			   EVP_PKEY *key, const struct rg_hash **hash)
{
	TPMT_SIGNATURE signature = { 0 };
	const EVP_MD *md;
	bool valid;
	int err;

	err = TPM_UNMARSHAL(TPMT_SIGNATURE, signed_attest->signature,
			    &signature, "the signature");
	if (err)
		return err;
	*hash = rg_hash_find_by_id(signature.signature.any.hashAlg);
	if (!*hash)
		return rg_set_error(-EBADMSG,
				    "the signature's hash %#06x is unknown",
				    signature.signature.any.hashAlg);
	md = rg_hash_get_md(*hash);
	if (!md)
		return -EBADMSG;

	switch (signature.sigAlg) {
	case TPM2_ALG_RSASSA:
	case TPM2_ALG_RSAPSS:
		valid = EVP_PKEY_is_a(key, "RSA") &&
			verify_rsa(key, md, signed_attest->attest, &signature);
		break;
	case TPM2_ALG_ECDSA:
		valid = EVP_PKEY_is_a(key, "EC") &&
			verify_ecdsa(key, md, signed_attest->attest,
				     &signature.signature.ecdsa);
		break;
	default:
		return rg_set_error(
			-EBADMSG,
			"signature scheme %#06x is not RSASSA, RSAPSS or ECDSA",
			signature.sigAlg);
	}
	return valid ? 0 :
		       rg_set_error(
			       -EACCES,
			       "the signature is not the attestation key's");
}

static int verify_attest(const struct rg_tpm_signed_attest *signed_attest,
			 EVP_PKEY *key, TPM2_ST type, struct rg_span nonce,
			 TPMS_ATTEST *attest, const struct rg_hash **hash)
{
	int err = TPM_UNMARSHAL(TPMS_ATTEST, signed_attest->attest, attest,
				"the signed structure");

	if (!err)
		err = check_signature(signed_attest, key, hash);
	if (err)
		return err;
	/* A restricted key signs external data unless it has this prefix. */
	if (attest->magic != TPM2_GENERATED_VALUE)
		return rg_set_error(
			-EACCES,
			"the magic is %#010x, so no TPM made the signed structure",
			attest->magic);
	if (attest->type != type)
		return rg_set_error(
			-EACCES,
			"the signed structure has type %#06x, not %#06x",
			attest->type, type);
	if (!rg_span_equal(TPM2B_SPAN(attest->extraData), nonce))
		return rg_set_error(-EACCES, "the TPM signed another nonce");
	return 0;
}

static uint32_t get_selected_pcrs(const TPMS_PCR_SELECTION *selection)
{
	uint32_t bits = 0;

	for (unsigned int i = 0; i < selection->sizeofSelect; i++)
		bits |= (uint32_t)selection->pcrSelect[i] << 8 * i;
	return bits;
}

/* Appends the selected PCRs' values. Fails if @pcrs does not list one. */
static int append_selected_values(struct rg_buf *values,
				  const TPMS_PCR_SELECTION *selection,
				  const struct rg_pcrs *pcrs)
{
	const struct rg_bank *bank = rg_pcrs_find(pcrs, selection->hash);
	const struct rg_hash *hash = rg_hash_find_by_id(selection->hash);

	for (unsigned int i = 0; i < RG_PCR_COUNT; i++) {
		if (!(get_selected_pcrs(selection) & 1U << i))
			continue;
		if (!bank || !(bank->listed & 1U << i))
			return rg_set_error(
				-EACCES,
				"the quote selects %s PCR %u, which is not among those expected",
				hash ? hash->name : "an unknown bank's", i);
		rg_buf_append(values,
			      RG_SPAN(bank->values[i], bank->hash->size));
	}
	return 0;
}

static int check_bank_selected(const TPML_PCR_SELECTION *list,
			       const struct rg_bank *bank)
{
	uint32_t missing = bank->listed;

	for (size_t i = 0; i < list->count; i++)
		if (list->pcrSelections[i].hash == bank->hash->id)
			missing &= ~get_selected_pcrs(&list->pcrSelections[i]);
	if (missing)
		return rg_set_error(-EACCES,
				    "the quote does not select %s PCR %d",
				    bank->hash->name, __builtin_ctz(missing));
	return 0;
}

int rg_quote_verify(const struct rg_tpm_signed_attest *quote, EVP_PKEY *key,
		    struct rg_span nonce, const struct rg_pcrs *pcrs)
{
	TPMS_ATTEST attest = { 0 };
	const TPMS_QUOTE_INFO *info = &attest.attested.quote;
	rg_autobuf struct rg_buf values = { 0 };
	const struct rg_hash *hash = NULL;
	uint8_t digest[RG_PCR_SIZE_MAX];
	int err;

	err = verify_attest(quote, key, TPM2_ST_ATTEST_QUOTE, nonce, &attest,
			    &hash);
	for (size_t i = 0; !err && i < info->pcrSelect.count; i++)
		err = append_selected_values(
			&values, &info->pcrSelect.pcrSelections[i], pcrs);
	for (size_t i = 0; !err && i < pcrs->count; i++)
		err = check_bank_selected(&info->pcrSelect, &pcrs->banks[i]);
	if (err)
		return err;
	if (!values.len)
		return rg_set_error(-EACCES, "the quote selects no PCR");
	if (rg_hash_compute_digest(hash, digest, rg_buf_to_span(&values)))
		return -EBADMSG;
	if (!rg_span_equal(RG_SPAN(digest, hash->size),
			   TPM2B_SPAN(info->pcrDigest)))
		return rg_set_error(
			-EACCES,
			"the quoted PCRs do not have the expected values");
	return 0;
}

static void compute_name(uint8_t name[RG_TPM_NAME_SIZE], struct rg_span prefix,
			 struct rg_span bytes)
{
	name[0] = TPM2_ALG_SHA256 >> 8;
	name[1] = TPM2_ALG_SHA256 & 0xff;
	rg_sha256_parts(name + 2, (struct rg_span[]){ prefix, bytes }, 2);
}

void rg_tpm_compute_name(uint8_t name[RG_TPM_NAME_SIZE], struct rg_span public)
{
	compute_name(name, RG_SPAN("", 0), public);
}

static bool name_equals(const TPM2B_NAME *actual,
			const uint8_t name[RG_TPM_NAME_SIZE])
{
	return rg_span_equal(RG_SPAN(actual->name, actual->size),
			     RG_SPAN(name, RG_TPM_NAME_SIZE));
}

static int
verify_certification(const struct rg_tpm_signed_attest *certification,
		     EVP_PKEY *key, struct rg_span nonce, struct rg_span public,
		     TPMS_ATTEST *attest)
{
	uint8_t name[RG_TPM_NAME_SIZE];
	const struct rg_hash *hash;
	int err = verify_attest(certification, key, TPM2_ST_ATTEST_CERTIFY,
				nonce, attest, &hash);

	rg_tpm_compute_name(name, public);
	if (!err && !name_equals(&attest->attested.certify.name, name))
		return rg_set_error(
			-EACCES,
			"the TPM certified another key, or one with other attributes or another PCR policy");
	return err;
}

int rg_certification_verify(const struct rg_tpm_signed_attest *certification,
			    EVP_PKEY *key, struct rg_span nonce,
			    struct rg_span public)
{
	TPMS_ATTEST attest = { 0 };

	return verify_certification(certification, key, nonce, public, &attest);
}

/*
 * A name is the digest of the whole public area, so rebuilding it from the
 * template leaves the node no attribute or parameter to choose.
 */
static void marshal_request_key(struct rg_buf *out, const struct rg_bank *bank,
				const uint8_t point[RG_POINT_SIZE])
{
	TPMT_PUBLIC public;
	TPMS_ECC_POINT *unique = &public.unique.ecc;

	rg_get_request_key_template(&public, bank);
	unique->x.size = RG_COORDINATE_SIZE;
	unique->y.size = RG_COORDINATE_SIZE;
	memcpy(unique->x.buffer, point + 1, RG_COORDINATE_SIZE);
	memcpy(unique->y.buffer, point + 1 + RG_COORDINATE_SIZE,
	       RG_COORDINATE_SIZE);
	rg_tpm_marshal_public(out, &public);
}

int rg_request_key_verify(const struct rg_tpm_signed_attest *certification,
			  EVP_PKEY *key, struct rg_span nonce,
			  const struct rg_bank *bank,
			  const uint8_t point[RG_POINT_SIZE])
{
	const uint32_t hierarchy = htobe32(TPM2_RH_NULL);
	rg_autobuf struct rg_buf public = { 0 };
	uint8_t qualified_name[RG_TPM_NAME_SIZE];
	TPMS_ATTEST attest = { 0 };
	const TPMS_CERTIFY_INFO *info = &attest.attested.certify;
	int err;

	marshal_request_key(&public, bank, point);
	err = verify_certification(certification, key, nonce,
				   rg_buf_to_span(&public), &attest);
	if (err)
		return err;
	/* A primary key's qualified name hashes its hierarchy and its name. */
	compute_name(qualified_name, RG_SPAN(&hierarchy, sizeof(hierarchy)),
		     RG_SPAN(info->name.name, info->name.size));
	if (!name_equals(&info->qualifiedName, qualified_name))
		return rg_set_error(
			-EACCES,
			"the key is not a primary key of the null hierarchy, so it could survive a reboot");
	return 0;
}
