// SPDX-License-Identifier: Apache-2.0
/* HPKE, COSE and CBOR against the files below $RELGATE_VECTORS. */
#include <glob.h>
#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>
#include <jansson.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>

#include "lib/base/cbor.h"
#include "lib/base/text.h"
#include "lib/crypto/cose.h"
#include "lib/crypto/hpke.h"

#define MAX_FIELD 4096
/* A field in hex, valid until the end of the enclosing block. */
#define HEX(object, name) \
	decode_hex_field((uint8_t[MAX_FIELD]){ 0 }, object, name)

static const char *get_string(const json_t *object, const char *name)
{
	return json_string_value(json_object_get(object, name));
}

static json_int_t get_integer(const json_t *object, const char *name)
{
	return json_integer_value(json_object_get(object, name));
}

static struct rg_span decode_hex_field(uint8_t *out, const json_t *object,
				       const char *name)
{
	size_t len = 0;

	if (*(get_string(object, name) ?: ""))
		assert_true(OPENSSL_hexstr2buf_ex(
			out, MAX_FIELD, &len, get_string(object, name), '\0'));
	return RG_SPAN(out, len);
}

/* Not every source lists every value. */
static void expect_field(const json_t *vector, const char *name,
			 struct rg_span actual)
{
	if (get_string(vector, name) &&
	    !rg_span_equal(HEX(vector, name), actual))
		fail_msg("%s is not %s", name, get_string(vector, name));
}

/* Runs @check on each file's object, or each in its list, and counts. */
static void check_vector_files(const char *pattern,
			       bool (*check)(const json_t *vector))
{
	const char *directory = getenv("RELGATE_VECTORS");
	size_t checked_count = 0, total_count = 0;
	glob_t files;
	char *path;

	if (!directory)
		skip();
	path = rg_asprintf("%s/%s", directory, pattern);
	assert_int_equal(glob(path, 0, NULL, &files), 0);
	for (size_t i = 0; i < files.gl_pathc; i++) {
		json_t *file = json_load_file(files.gl_pathv[i], 0, NULL);
		json_t *list = json_is_array(file) ? file :
						     json_pack("[o]", file);

		assert_non_null(list);
		for (size_t v = 0; v < json_array_size(list);
		     v++, total_count++)
			checked_count += check(json_array_get(list, v));
		json_decref(list);
	}
	print_message("%s: %zu of %zu checked\n", pattern, checked_count,
		      total_count);
	assert_true(checked_count > 0);
	globfree(&files);
	free(path);
}

static void check_messages(const json_t *vector, struct rg_hpke *sender,
			   struct rg_hpke *recipient)
{
	const json_t *item;
	size_t i;

	json_array_foreach(json_object_get(vector, "encryptions"), i, item) {
		const struct rg_span plain = HEX(item, "pt");
		const struct rg_span aad = HEX(item, "aad");
		rg_autobuf struct rg_buf sealed = {};

		if (json_object_get(item, "seq"))
			sender->aead.sequence = get_integer(item, "seq");
		recipient->aead.sequence = sender->aead.sequence;
		rg_aead_seal(&sender->aead, &sealed, aad, &plain, 1);
		assert_non_null(get_string(item, "ct"));
		expect_field(item, "ct", rg_buf_to_span(&sealed));
		assert_int_equal(rg_aead_open(&recipient->aead, sealed.data,
					      aad, rg_buf_to_span(&sealed)),
				 0);
		expect_field(item, "pt", RG_SPAN(sealed.data, plain.len));
	}
	json_array_foreach(json_object_get(vector, "exports"), i, item) {
		const size_t len = get_integer(item, "L");
		uint8_t exported[MAX_FIELD];

		assert_in_range(len, 0, sizeof(exported));
		rg_hpke_export(recipient, HEX(item, "exporter_context"),
			       exported, len);
		expect_field(item, "exported_value", RG_SPAN(exported, len));
	}
}

static bool check_hpke(const json_t *vector)
{
	const struct rg_hpke_suite suite = { get_integer(vector, "kem_id"),
					     get_integer(vector, "aead_id") };
	static const char *const seeds[] = { "ikmE", "ikmR" };
	struct rg_buf points[2] = {};
	struct rg_hpke ends[2];
	EVP_PKEY *keys[2];

	if (get_integer(vector, "mode") || get_integer(vector, "kdf_id") != 1 ||
	    (suite.kem != RG_KEM_P256 && suite.kem != RG_KEM_X25519) ||
	    suite.aead > RG_AEAD_CHACHA20_POLY1305)
		return false;
	for (size_t i = 0; i < 2; i++)
		keys[i] = rg_hpke_derive_key(suite.kem, HEX(vector, seeds[i]),
					     &points[i]);
	expect_field(vector, "enc", rg_buf_to_span(&points[0]));
	expect_field(vector, "pkRm", rg_buf_to_span(&points[1]));
	for (size_t i = 0; i < 2; i++) {
		uint8_t dh[RG_SECRET_SIZE];

		assert_int_equal(rg_hpke_compute_dh(suite.kem, keys[i],
						    rg_buf_to_span(&points[!i]),
						    dh),
				 0);
		rg_hpke_init(&ends[i], suite, dh, rg_buf_to_span(&points[0]),
			     rg_buf_to_span(&points[1]), HEX(vector, "info"));
		expect_field(vector, "base_nonce",
			     RG_SPAN_OF(ends[i].aead.base_nonce));
		expect_field(vector, "exporter_secret",
			     RG_SPAN_OF(ends[i].exporter_secret));
	}
	check_messages(vector, &ends[0], &ends[1]);
	for (size_t i = 0; i < 2; i++) {
		rg_hpke_free(&ends[i]);
		EVP_PKEY_free(keys[i]);
		rg_buf_free(&points[i]);
	}
	return true;
}

static void test_hpke_vectors_are_reproduced(void **state)
{
	check_vector_files("hpke/*.json", check_hpke);
}

/* A key's field is in base64url, or in hex under another name. */
static void append_coordinate(struct rg_buf *out, const json_t *key,
			      const char *name)
{
	rg_autofree char *hex_name = rg_asprintf("%s_hex", name);
	rg_autobuf struct rg_buf base64 = {};

	rg_buf_append(out, HEX(key, hex_name));
	for (const char *cursor = get_string(key, name) ?: ""; *cursor;
	     cursor++)
		rg_buf_printf(&base64, "%c",
			      *cursor == '-' ? '+' :
			      *cursor == '_' ? '/' :
					       *cursor);
	while (base64.len % 4)
		rg_buf_append_str(&base64, "=");
	if (base64.len)
		assert_int_equal(
			rg_buf_decode_base64(out, rg_buf_to_span(&base64)), 0);
}

static EVP_PKEY *load_key(const json_t *key)
{
	const bool is_ec = strcmp(get_string(key, "kty"), "OKP") != 0;
	EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(
		NULL, is_ec ? "EC" : get_string(key, "crv"), NULL);
	rg_autobuf struct rg_buf point = {};
	OSSL_PARAM params[3] = {};
	EVP_PKEY *loaded = NULL;

	rg_buf_append_str(&point, is_ec ? "\x04" : "");
	append_coordinate(&point, key, "x");
	append_coordinate(&point, key, "y");
	params[0] = OSSL_PARAM_construct_octet_string(OSSL_PKEY_PARAM_PUB_KEY,
						      point.data, point.len);
	params[1] = OSSL_PARAM_construct_utf8_string(
		OSSL_PKEY_PARAM_GROUP_NAME, (char *)get_string(key, "crv"), 0);
	assert_int_equal(EVP_PKEY_fromdata_init(context), 1);
	assert_int_equal(EVP_PKEY_fromdata(context, &loaded,
					   EVP_PKEY_PUBLIC_KEY, params),
			 1);
	EVP_PKEY_CTX_free(context);
	return loaded;
}

static bool check_cose(const json_t *vector)
{
	const json_t *input = json_object_get(vector, "input");
	const json_t *signer = json_object_get(input, "sign0");
	const struct rg_span message =
		HEX(json_object_get(vector, "output"), "cbor");
	const bool expects_failure =
		json_is_true(json_object_get(vector, "fail"));
	struct rg_span payload;
	EVP_PKEY *key;
	int err;

	if (!signer)
		return false;
	key = load_key(json_object_get(signer, "key"));
	err = rg_cose_verify(message, key, HEX(signer, "external"), &payload);
	EVP_PKEY_free(key);
	if (!err == expects_failure)
		fail_msg("%s: %s", get_string(vector, "title"),
			 err ? rg_get_error() : "it was accepted");
	if (!err && get_string(input, "plaintext"))
		assert_true(rg_span_equal_str(payload,
					      get_string(input, "plaintext")));
	return true;
}

static void test_cose_vectors_match_expected_results(void **state)
{
	check_vector_files("cose/*.json", check_cose);
}

static int read_item(struct rg_span encoded)
{
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);

	rg_cbor_get_item(&in);
	return rg_cbor_get_end(&in);
}

/* RFC 8949's diagnostic notation, for the items that relgate's messages use. */
static bool append_diagnostic(struct rg_buf *out, struct rg_cbor_reader *in)
{
	char hex[2 * MAX_FIELD + 1];
	size_t count;

	switch (rg_cbor_peek(in)) {
	case RG_CBOR_UINT:
		rg_buf_printf(out, "%" PRIu64,
			      rg_cbor_get_uint(in, UINT64_MAX));
		return true;
	case RG_CBOR_NEGATIVE:
		rg_buf_printf(out, "%" PRId64, rg_cbor_get_int(in));
		return !in->error;
	case RG_CBOR_BYTES:
		rg_buf_printf(out, "h'%s'",
			      rg_format_hex(hex, rg_cbor_get_bytes(in)));
		return true;
	case RG_CBOR_ARRAY:
		count = rg_cbor_get_array(in, SIZE_MAX);
		rg_buf_append_str(out, "[");
		for (size_t i = 0; i < count; i++) {
			rg_buf_append_str(out, i ? ", " : "");
			if (!append_diagnostic(out, in))
				return false;
		}
		rg_buf_append_str(out, "]");
		return true;
	default:
		return false;
	}
}

/* Only a form that is not deterministic may be refused, and for that reason. */
static bool check_well_formed(const json_t *vector)
{
	const struct rg_span encoded = HEX(vector, "hex");
	const char *diagnostic = get_string(vector, "diagnostic") ?: "";
	const bool is_wide_float =
		encoded.len > 3 &&
		(strstr(diagnostic, "Infinity") || strstr(diagnostic, "NaN"));
	struct rg_cbor_reader in = RG_CBOR_READER(encoded);
	rg_autobuf struct rg_buf described = {};
	const int err = read_item(encoded);

	if (is_wide_float || strchr(diagnostic, '_')) {
		assert_int_equal(err, -EBADMSG);
		assert_non_null(strstr(rg_get_error(), is_wide_float ?
							       "shortest" :
							       "indefinite"));
	} else if (err) {
		fail_msg("%s: %s", get_string(vector, "hex"), rg_get_error());
	} else if (*diagnostic && append_diagnostic(&described, &in)) {
		assert_string_equal(rg_buf_to_str(&described), diagnostic);
	}
	return true;
}

static void test_cbor_well_formed_is_parsed(void **state)
{
	check_vector_files("cbor/well-formed*.json", check_well_formed);
}

static bool check_not_well_formed(const json_t *vector)
{
	if (read_item(HEX(vector, "hex")) != -EBADMSG)
		fail_msg("%s was accepted", get_string(vector, "hex"));
	return true;
}

static void test_cbor_malformed_fails(void **state)
{
	check_vector_files("cbor/not-well-formed*.json", check_not_well_formed);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_hpke_vectors_are_reproduced),
		cmocka_unit_test(test_cose_vectors_match_expected_results),
		cmocka_unit_test(test_cbor_well_formed_is_parsed),
		cmocka_unit_test(test_cbor_malformed_fails),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
