// SPDX-License-Identifier: Apache-2.0
/* Templates of a node's TPM keys, and conversion of TPM public keys. */
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/param_build.h>
#include <openssl/x509.h>
#include <string.h>

#include "release.h"
#include "tpm_key.h"

#include "marshal.h"

#define TPM_BOUND_ATTRIBUTES                              \
	(TPMA_OBJECT_FIXEDTPM | TPMA_OBJECT_FIXEDPARENT | \
	 TPMA_OBJECT_SENSITIVEDATAORIGIN)
/* Only a restricted key refuses to sign a forged TPMS_ATTEST. */
#define ATTESTATION_ATTRIBUTES                           \
	(TPM_BOUND_ATTRIBUTES | TPMA_OBJECT_RESTRICTED | \
	 TPMA_OBJECT_SIGN_ENCRYPT)

#define MIN_SECURITY_BITS 112
#define RSA_DEFAULT_EXPONENT 65537

/* Marshals a structure that this program built, so failure is a bug. */
#define MARSHAL(type, value, out)                                     \
	do {                                                          \
		size_t used = 0;                                      \
                                                                      \
		if (Tss2_MU_##type##_Marshal(                         \
			    value, rg_buf_reserve(out, sizeof(type)), \
			    sizeof(type), &used))                     \
			rg_die("cannot marshal a " #type);            \
		(out)->len += used;                                   \
	} while (0)

static const struct curve {
	TPM2_ECC_CURVE id;
	size_t size;
	const char *name;
} curves[] = {
	{ TPM2_ECC_NIST_P256, 32, SN_X9_62_prime256v1 },
	{ TPM2_ECC_NIST_P384, 48, SN_secp384r1 },
	{ TPM2_ECC_NIST_P521, 66, SN_secp521r1 },
};

void rg_tpm_marshal_public(struct rg_buf *out, const TPMT_PUBLIC *public)
{
	MARSHAL(TPMT_PUBLIC, public, out);
}

void rg_tpm_marshal_signature(struct rg_buf *out,
			      const TPMT_SIGNATURE *signature)
{
	MARSHAL(TPMT_SIGNATURE, signature, out);
}

void rg_get_quoted_pcr_selection(TPML_PCR_SELECTION *selection)
{
	*selection = (TPML_PCR_SELECTION){
		.count = 1,
		.pcrSelections[0] = {
			.hash = TPM2_ALG_SHA256,
			.sizeofSelect = 3,
			.pcrSelect = { RG_QUOTED_PCRS & 0xff,
				       RG_QUOTED_PCRS >> 8 & 0xff,
				       RG_QUOTED_PCRS >> 16 },
		},
	};
}

static void init_p256_template(TPMT_PUBLIC *template, TPMA_OBJECT attributes)
{
	*template = (TPMT_PUBLIC){
		.type = TPM2_ALG_ECC,
		.nameAlg = TPM2_ALG_SHA256,
		.objectAttributes = attributes,
		.parameters.eccDetail = {
			.symmetric.algorithm = TPM2_ALG_NULL,
			.scheme.scheme = TPM2_ALG_NULL,
			.curveID = TPM2_ECC_NIST_P256,
			.kdf.scheme = TPM2_ALG_NULL,
		},
	};
}

void rg_get_attestation_key_template(TPMT_PUBLIC *template)
{
	/* noDA: there is no password to guess, and a lockout stops the node. */
	init_p256_template(template, ATTESTATION_ATTRIBUTES |
					     TPMA_OBJECT_USERWITHAUTH |
					     TPMA_OBJECT_NODA);
	template->parameters.eccDetail.scheme = (TPMT_ECC_SCHEME){
		.scheme = TPM2_ALG_ECDSA,
		.details.ecdsa.hashAlg = TPM2_ALG_SHA256,
	};
}

/* Computes the digest of a policy whose only command is TPM2_PolicyPCR. */
static void compute_pcr_policy(TPM2B_DIGEST *policy, const struct rg_bank *bank)
{
	rg_autobuf struct rg_buf values = { 0 };
	rg_autobuf struct rg_buf policy_input = { 0 };
	uint8_t digest[RG_DIGEST_SIZE] = { 0 };
	TPML_PCR_SELECTION selection;

	/* A policy's digest starts as all zeros. */
	rg_buf_append(&policy_input, RG_SPAN_OF(digest));
	MARSHAL(TPM2_CC, TPM2_CC_PolicyPCR, &policy_input);
	rg_get_quoted_pcr_selection(&selection);
	MARSHAL(TPML_PCR_SELECTION, &selection, &policy_input);
	for (unsigned int i = 0; i < RG_PCR_COUNT; i++)
		if (RG_QUOTED_PCRS & 1U << i)
			rg_buf_append(&values, RG_SPAN(bank->values[i],
						       bank->hash->size));
	rg_sha256(digest, rg_buf_to_span(&values));
	rg_buf_append(&policy_input, RG_SPAN_OF(digest));
	rg_sha256(policy->buffer, rg_buf_to_span(&policy_input));
	policy->size = RG_DIGEST_SIZE;
}

void rg_get_request_key_template(TPMT_PUBLIC *template,
				 const struct rg_bank *bank)
{
	/* No userWithAuth, which would allow use without the PCR policy. */
	init_p256_template(template, TPM_BOUND_ATTRIBUTES | TPMA_OBJECT_NODA |
					     TPMA_OBJECT_DECRYPT);
	compute_pcr_policy(&template->authPolicy, bank);
}

/* Frees @builder. @ok is false if the caller failed to fill it. */
static EVP_PKEY *build_key(const char *type, OSSL_PARAM_BLD *builder, bool ok)
{
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(NULL, type, NULL);
	OSSL_PARAM *parameters = ok ? OSSL_PARAM_BLD_to_param(builder) : NULL;
	EVP_PKEY *key = NULL;

	if (!parameters || !context || EVP_PKEY_fromdata_init(context) <= 0 ||
	    EVP_PKEY_fromdata(context, &key, EVP_PKEY_PUBLIC_KEY, parameters) <=
		    0)
		rg_set_openssl_error(-EBADMSG, "the public key is not valid");
	OSSL_PARAM_free(parameters);
	OSSL_PARAM_BLD_free(builder);
	EVP_PKEY_CTX_free(context);
	return key;
}

static EVP_PKEY *import_rsa_key(const TPMT_PUBLIC *public)
{
	const TPM2B_PUBLIC_KEY_RSA *bytes = &public->unique.rsa;
	uint32_t exponent = public->parameters.rsaDetail.exponent;
	BIGNUM *modulus = BN_bin2bn(bytes->buffer, bytes->size, NULL);
	OSSL_PARAM_BLD *builder = OSSL_PARAM_BLD_new();
	bool ok = modulus && builder &&
		  OSSL_PARAM_BLD_push_BN(builder, OSSL_PKEY_PARAM_RSA_N,
					 modulus) &&
		  OSSL_PARAM_BLD_push_uint32(builder, OSSL_PKEY_PARAM_RSA_E,
					     exponent ?: RSA_DEFAULT_EXPONENT);
	EVP_PKEY *key = build_key("RSA", builder, ok);

	BN_free(modulus);
	return key;
}

/* An uncompressed point on a NIST curve. */
struct point {
	const struct curve *curve;
	uint8_t bytes[1 + 2 * TPM2_MAX_ECC_KEY_BYTES];
	size_t len;
};

/* Returns false unless @public is an ECC key on one of curves[]. */
static bool encode_point(struct point *point, const TPMT_PUBLIC *public)
{
	const TPMS_ECC_POINT *coordinates = &public->unique.ecc;
	size_t size;

	*point = (struct point){ .bytes = { 0x04 } };
	for (size_t i = 0; i < ARRAY_SIZE(curves); i++)
		if (public->type == TPM2_ALG_ECC &&
		    public->parameters.eccDetail.curveID == curves[i].id)
			point->curve = &curves[i];
	size = point->curve ? point->curve->size : 0;
	if (!size || coordinates->x.size > size || coordinates->y.size > size)
		return false;
	point->len = 1 + 2 * size;
	memcpy(point->bytes + 1 + size - coordinates->x.size,
	       coordinates->x.buffer, coordinates->x.size);
	memcpy(point->bytes + point->len - coordinates->y.size,
	       coordinates->y.buffer, coordinates->y.size);
	return true;
}

static EVP_PKEY *import_ecc_key(const struct point *point)
{
	OSSL_PARAM_BLD *builder;
	bool ok;

	if (point->curve->id == TPM2_ECC_NIST_P256)
		return rg_p256_from_point(point->bytes);
	builder = OSSL_PARAM_BLD_new();
	ok = builder &&
	     OSSL_PARAM_BLD_push_utf8_string(builder,
					     OSSL_PKEY_PARAM_GROUP_NAME,
					     point->curve->name, 0) &&
	     OSSL_PARAM_BLD_push_octet_string(builder, OSSL_PKEY_PARAM_PUB_KEY,
					      point->bytes, point->len);
	return build_key("EC", builder, ok);
}

EVP_PKEY *rg_tpm_import_public_key(const TPMT_PUBLIC *public)
{
	struct point point;

	if (public->type == TPM2_ALG_RSA)
		return import_rsa_key(public);
	if (encode_point(&point, public))
		return import_ecc_key(&point);
	rg_set_error(-EBADMSG, "the key is neither RSA nor on a NIST curve");
	return NULL;
}

/* A fast path: EVP_PKEY_eq() rebuilds the curve, at ten times the cost. */
static bool certificate_has_point(const X509 *certificate,
				  const struct point *point)
{
	const ASN1_BIT_STRING *bits = X509_get0_pubkey_bitstr(certificate);
	char curve[32];

	return EVP_PKEY_get_group_name(X509_get0_pubkey(certificate), curve,
				       sizeof(curve), NULL) &&
	       !strcmp(curve, point->curve->name) &&
	       rg_span_equal(RG_SPAN(ASN1_STRING_get0_data(bits),
				     ASN1_STRING_length(bits)),
			     RG_SPAN(point->bytes, point->len));
}

bool rg_tpm_key_matches_certificate(struct rg_span bytes,
				    const X509 *certificate)
{
	const EVP_PKEY *subject = X509_get0_pubkey(certificate);
	TPMT_PUBLIC public = { 0 };
	struct point point;
	EVP_PKEY *key;
	bool is_equal;

	if (!subject || TPM_UNMARSHAL(TPMT_PUBLIC, bytes, &public, "the key"))
		return false;
	if (encode_point(&point, &public) &&
	    certificate_has_point(certificate, &point))
		return true;
	key = rg_tpm_import_public_key(&public);
	is_equal = key && EVP_PKEY_eq(key, subject) == 1;
	EVP_PKEY_free(key);
	return is_equal;
}

int rg_attestation_key_load(struct rg_span bytes, EVP_PKEY **key)
{
	const struct rg_hash *hash;
	TPMT_PUBLIC public = { 0 };
	int err;

	*key = NULL;
	err = TPM_UNMARSHAL(TPMT_PUBLIC, bytes, &public, "the key");
	if (err)
		return err;
	if ((public.objectAttributes &
	     (ATTESTATION_ATTRIBUTES | TPMA_OBJECT_DECRYPT)) !=
	    ATTESTATION_ATTRIBUTES)
		return rg_set_error(
			-EACCES,
			"attributes %#010x are not those of a restricted signing key that stays in its TPM",
			public.objectAttributes);
	*key = rg_tpm_import_public_key(&public);
	if (!*key)
		return -EBADMSG;
	hash = rg_hash_find_by_id(
		public.parameters.asymDetail.scheme.details.anySig.hashAlg);
	if (hash && hash->size >= RG_DIGEST_SIZE &&
	    EVP_PKEY_get_security_bits(*key) >= MIN_SECURITY_BITS)
		return 0;
	EVP_PKEY_free(*key);
	*key = NULL;
	return rg_set_error(-EACCES,
			    "the key is weaker than RSA-2048 with SHA-256");
}
