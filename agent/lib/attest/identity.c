// SPDX-License-Identifier: Apache-2.0
/* Issues and verifies identity certificates. */
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <string.h>
#include <time.h>

#include "lib/base/cbor.h"
#include "lib/base/text.h"
#include "lib/crypto/certificate.h"
#include "lib/evidence/quote.h"

#include "identity.h"
#include "private.h"

/*
 * Derived from a UUID, under the arc that Microsoft provides for that purpose.
 * As a single component under 2.25, the UUID would be too large for common
 * X.509 libraries.
 */
#define ENROLMENT_OID \
	"1.2.840.113556.1.8000.2554.48423.26129.48331.16787.33902.194338.2208572"
#define ENROLMENT_VERSION 1
#define SERIAL_BITS 127

/* A certificate, and what its enrolment extension holds. */
struct parsed_certificate {
	const struct rg_verify_cache *cache;
	X509 *certificate;
	ASN1_OCTET_STRING *enrolment;
	struct rg_span encoded[RG_ENDORSEMENT_CHAIN_MAX]; /* in @enrolment */
	X509 *chain[RG_ENDORSEMENT_CHAIN_MAX];
	size_t chain_count;
};

static void parsed_certificate_free(struct parsed_certificate *parsed)
{
	X509_free(parsed->certificate);
	ASN1_OCTET_STRING_free(parsed->enrolment);
	for (size_t i = 0; i < parsed->chain_count; i++)
		X509_free(parsed->chain[i]);
}

void rg_identity_format_name(char name[RG_NODE_NAME_SIZE],
			     const uint8_t identity[RG_DIGEST_SIZE])
{
	rg_format_hex(name, RG_SPAN(identity, (RG_NODE_NAME_SIZE - 1) / 2));
}

static void append_der(struct rg_buf *out, const X509 *certificate)
{
	uint8_t *der = NULL;
	int len = i2d_X509(certificate, &der);

	if (len <= 0)
		rg_die("cannot encode a certificate");
	rg_buf_append(out, RG_SPAN(der, len));
	OPENSSL_free(der);
}

static void encode_enrolment(struct rg_buf *out, const uint8_t *identity,
			     const struct rg_enrolment *enrolment)
{
	rg_cbor_put_array(out, 3);
	rg_cbor_put_uint(out, ENROLMENT_VERSION);
	rg_cbor_put_bytes(out, RG_SPAN(identity, RG_DIGEST_SIZE));
	rg_cbor_put_array(out, enrolment->chain_count);
	for (size_t i = 0; i < enrolment->chain_count; i++) {
		rg_autobuf struct rg_buf der = { 0 };

		append_der(&der, enrolment->chain[i]);
		rg_cbor_put_bytes(out, rg_buf_to_span(&der));
	}
}

/* An extension's value must itself be DER, so the CBOR is an OCTET STRING. */
static bool add_enrolment_extension(X509 *certificate, const uint8_t *identity,
				    const struct rg_enrolment *enrolment)
{
	ASN1_OCTET_STRING *inner = ASN1_OCTET_STRING_new();
	ASN1_OBJECT *oid = OBJ_txt2obj(ENROLMENT_OID, 1);
	rg_autobuf struct rg_buf cbor = { 0 };
	X509_EXTENSION *extension = NULL;
	ASN1_OCTET_STRING *value = NULL;
	bool ok;

	encode_enrolment(&cbor, identity, enrolment);
	if (inner && ASN1_OCTET_STRING_set(inner, cbor.data, (int)cbor.len))
		value = ASN1_item_pack(inner, ASN1_ITEM_rptr(ASN1_OCTET_STRING),
				       NULL);
	if (oid && value)
		extension = X509_EXTENSION_create_by_OBJ(NULL, oid, 0, value);
	ok = extension && X509_add_ext(certificate, extension, -1);
	X509_EXTENSION_free(extension);
	ASN1_OCTET_STRING_free(value);
	ASN1_OCTET_STRING_free(inner);
	ASN1_OBJECT_free(oid);
	return ok;
}

static bool add_extension(X509 *certificate, X509 *authority, int nid,
			  const char *value)
{
	X509_EXTENSION *extension;
	X509V3_CTX context;
	bool ok;

	X509V3_set_ctx(&context, authority, certificate, NULL, NULL, 0);
	extension = X509V3_EXT_nconf_nid(NULL, &context, nid, value);
	ok = extension && X509_add_ext(certificate, extension, -1);
	X509_EXTENSION_free(extension);
	return ok;
}

static bool set_serial(X509 *certificate)
{
	BIGNUM *serial = BN_new();
	bool ok =
		serial &&
		BN_rand(serial, SERIAL_BITS, BN_RAND_TOP_ONE,
			BN_RAND_BOTTOM_ANY) &&
		BN_to_ASN1_INTEGER(serial, X509_get_serialNumber(certificate));

	BN_free(serial);
	return ok;
}

static bool fill_certificate(X509 *certificate,
			     const struct rg_enrolment *enrolment,
			     X509 *authority, EVP_PKEY *key)
{
	uint8_t identity[RG_DIGEST_SIZE];
	char name[RG_NODE_NAME_SIZE];

	rg_sha256(identity, enrolment->attestation_key);
	rg_identity_format_name(name, identity);
	return X509_set_version(certificate, X509_VERSION_3) &&
	       set_serial(certificate) &&
	       X509_set_issuer_name(certificate,
				    X509_get_subject_name(authority)) &&
	       X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate),
					  NID_commonName, MBSTRING_UTF8,
					  (const uint8_t *)name, -1, -1, 0) &&
	       ASN1_TIME_set(X509_getm_notBefore(certificate),
			     (time_t)enrolment->now) &&
	       ASN1_TIME_set(X509_getm_notAfter(certificate),
			     (time_t)enrolment->expires) &&
	       X509_set_pubkey(certificate, key) &&
	       add_extension(certificate, authority, NID_basic_constraints,
			     "critical,CA:FALSE") &&
	       add_extension(certificate, authority, NID_key_usage,
			     "critical,digitalSignature") &&
	       add_extension(certificate, authority,
			     NID_authority_key_identifier, "keyid,issuer") &&
	       add_enrolment_extension(certificate, identity, enrolment);
}

int rg_identity_issue(const struct rg_enrolment *enrolment, X509 *authority,
		      EVP_PKEY *authority_key, struct rg_buf *der)
{
	X509 *certificate;
	EVP_PKEY *key;
	int err;

	if (!enrolment->chain_count ||
	    enrolment->chain_count > RG_ENDORSEMENT_CHAIN_MAX)
		return rg_set_error(
			-EINVAL,
			"an endorsement chain has 1 to %d certificates",
			RG_ENDORSEMENT_CHAIN_MAX);
	if (!X509_check_private_key(authority, authority_key))
		return rg_set_openssl_error(
			-EINVAL,
			"the authority's key is not its certificate's");
	err = rg_attestation_key_load(enrolment->attestation_key, &key);
	if (err)
		return rg_prefix_error(err, "the attestation key");

	certificate = X509_new();
	/* With a NULL digest, OpenSSL uses the key type's default. */
	if (certificate &&
	    fill_certificate(certificate, enrolment, authority, key) &&
	    X509_sign(certificate, authority_key, NULL) > 0)
		append_der(der, certificate);
	else
		err = rg_set_openssl_error(-EINVAL,
					   "cannot make the certificate");
	X509_free(certificate);
	EVP_PKEY_free(key);
	return err;
}

static int decode_enrolment(struct parsed_certificate *parsed,
			    struct rg_span cbor,
			    uint8_t identity[RG_DIGEST_SIZE])
{
	struct rg_cbor_reader in = RG_CBOR_READER(cbor);
	size_t count;

	rg_cbor_get_versioned(&in, ENROLMENT_VERSION, 3);
	rg_cbor_get_fixed(&in, identity, RG_DIGEST_SIZE);
	count = rg_cbor_get_array(&in, RG_ENDORSEMENT_CHAIN_MAX);
	for (size_t i = 0; i < count; i++) {
		const struct rg_span der = rg_cbor_get_bytes(&in);

		parsed->encoded[parsed->chain_count++] = der;
		parsed->chain[i] =
			rg_verify_cache_get_certificate(parsed->cache, der) ?:
				rg_certificate_parse(der);
		if (!parsed->chain[i])
			rg_cbor_set_error(
				&in, "an endorsement is not a certificate");
	}
	return rg_cbor_get_end(&in);
}

static int read_enrolment_extension(struct parsed_certificate *parsed,
				    uint8_t identity[RG_DIGEST_SIZE])
{
	ASN1_OBJECT *oid = OBJ_txt2obj(ENROLMENT_OID, 1);
	int index = oid ? X509_get_ext_by_OBJ(parsed->certificate, oid, -1) :
			  -1;
	ASN1_OCTET_STRING *cbor = NULL;
	int err;

	ASN1_OBJECT_free(oid);
	if (index >= 0)
		cbor = ASN1_item_unpack(X509_EXTENSION_get_data(X509_get_ext(
						parsed->certificate, index)),
					ASN1_ITEM_rptr(ASN1_OCTET_STRING));
	if (!cbor)
		return rg_set_openssl_error(
			-EBADMSG, "the certificate has no enrolment extension");
	parsed->enrolment = cbor;
	err = decode_enrolment(parsed,
			       RG_SPAN(ASN1_STRING_get0_data(cbor),
				       ASN1_STRING_length(cbor)),
			       identity);
	return err ? rg_prefix_error(err,
				     "the certificate's enrolment extension") :
		     0;
}

static int parse_certificate(struct parsed_certificate *parsed,
			     struct rg_span der, struct rg_identity *identity)
{
	struct tm end;

	*identity = (struct rg_identity){ 0 };
	parsed->certificate = rg_certificate_parse(der);
	if (!parsed->certificate ||
	    !ASN1_TIME_to_tm(X509_get0_notAfter(parsed->certificate), &end) ||
	    timegm(&end) < 0)
		return rg_set_error(-EBADMSG,
				    "the certificate is not valid X.509");
	identity->expires = timegm(&end);
	return read_enrolment_extension(parsed, identity->digest);
}

int rg_identity_read(struct rg_span der, struct rg_identity *identity)
{
	RG_CLEANUP(parsed_certificate_free)
	struct parsed_certificate parsed = { 0 };

	return parse_certificate(&parsed, der, identity);
}

/*
 * Returns an X509_V_ code. Validity dates are ignored: a vendor cannot renew a
 * certificate that is stored in a TPM, and the identity's own expiry is checked
 * at each use.
 */
static int verify_chain(X509 *const *chain, size_t count, X509 *anchor)
{
	STACK_OF(X509) *intermediates = sk_X509_new_null();
	STACK_OF(X509) *anchors = sk_X509_new_null();
	X509_STORE_CTX *context = X509_STORE_CTX_new();
	bool ok = intermediates && anchors && context &&
		  sk_X509_push(anchors, anchor) > 0;
	int result = X509_V_ERR_UNSPECIFIED;

	for (size_t i = 1; ok && i < count; i++)
		ok = sk_X509_push(intermediates, chain[i]) > 0;
	if (ok && X509_STORE_CTX_init(context, NULL, chain[0], intermediates)) {
		X509_STORE_CTX_set0_trusted_stack(context, anchors);
		X509_STORE_CTX_set_flags(context,
					 X509_V_FLAG_NO_CHECK_TIME |
						 X509_V_FLAG_PARTIAL_CHAIN);
		if (X509_verify_cert(context) == 1)
			result = X509_V_OK;
		else
			result = X509_STORE_CTX_get_error(context) ?: result;
	}
	X509_STORE_CTX_free(context);
	sk_X509_free(anchors);
	sk_X509_free(intermediates);
	ERR_clear_error();
	return result;
}

int rg_endorsement_verify(X509 *const *chain, size_t count,
			  const struct rg_trust *trust, enum rg_root_kind *kind)
{
	bool found = false;

	for (size_t i = 0; count && i < trust->vendor_count; i++) {
		const struct rg_vendor *vendor = &trust->vendors[i];

		if ((found && vendor->kind >= *kind) ||
		    verify_chain(chain, count, vendor->root) != X509_V_OK)
			continue;
		*kind = vendor->kind;
		found = true;
	}
	return found ? 0 :
		       rg_set_error(
			       -EACCES,
			       "the TPM's endorsement leads to none of the trust file's vendors");
}

static int check_issuer(X509 *certificate, const struct rg_trust *trust)
{
	int result = X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT;

	for (size_t i = 0; i < trust->authority_count; i++) {
		result = verify_chain(&certificate, 1, trust->authorities[i]);
		if (result == X509_V_OK)
			return 0;
	}
	return rg_set_error(
		-EACCES,
		"none of the trust file's authorities issued the certificate (%s)",
		X509_verify_cert_error_string(result));
}

static int check_subject(const X509 *certificate,
			 const uint8_t *certified_identity,
			 struct rg_span attestation_key)
{
	char name[RG_NODE_NAME_SIZE], subject[2 * RG_NODE_NAME_SIZE];
	uint8_t identity[RG_DIGEST_SIZE];

	rg_sha256(identity, attestation_key);
	if (!rg_tpm_key_matches_certificate(attestation_key, certificate) ||
	    memcmp(identity, certified_identity, sizeof(identity)) != 0)
		return rg_set_error(-EACCES,
				    "the certificate is for another key");
	rg_identity_format_name(name, identity);
	if (X509_NAME_get_text_by_NID(
		    X509_get_subject_name(certificate), NID_commonName, subject,
		    sizeof(subject)) != RG_NODE_NAME_SIZE - 1 ||
	    strcmp(subject, name) != 0)
		return rg_set_error(
			-EACCES,
			"the certificate does not bear its key's name, %s",
			name);
	return 0;
}

/* Truncates a long name. Bytes outside printable ASCII become escapes. */
static void format_issuer(char name[RG_AUTHORITY_NAME_SIZE],
			  const X509 *certificate)
{
	BIO *text = BIO_new(BIO_s_mem());
	int len;

	if (!text)
		rg_die("out of memory");
	X509_NAME_print_ex(text, X509_get_issuer_name(certificate), 0,
			   XN_FLAG_RFC2253);
	len = BIO_read(text, name, RG_AUTHORITY_NAME_SIZE - 1);
	name[len > 0 ? len : 0] = '\0';
	BIO_free(text);
}

int rg_identity_verify(struct rg_span der, struct rg_span attestation_key,
		       struct rg_verifier *verifier,
		       struct rg_identity *identity)
{
	const struct rg_trust *trust = verifier->trust;
	RG_CLEANUP(parsed_certificate_free)
	struct parsed_certificate parsed = { .cache = verifier->cache };
	int err = parse_certificate(&parsed, der, identity);

	if (!err)
		err = check_issuer(parsed.certificate, trust);
	if (!err)
		err = check_subject(parsed.certificate, identity->digest,
				    attestation_key);
	if (!err)
		err = rg_endorsement_verify(parsed.chain, parsed.chain_count,
					    trust, &identity->root_kind);
	if (!err)
		format_issuer(identity->authority, parsed.certificate);
	/* chain[0] is unique to this TPM, so caching it would gain nothing. */
	for (size_t i = 1; !err && i < parsed.chain_count; i++)
		rg_verify_cache_put_certificate(
			verifier->cache, parsed.encoded[i], parsed.chain[i]);
	return err;
}
