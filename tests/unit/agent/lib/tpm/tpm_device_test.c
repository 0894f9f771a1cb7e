// SPDX-License-Identifier: Apache-2.0
/* Request keys, quotes and certifications, against swtpm. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>
#include <openssl/evp.h>
#include <tss2/tss2_tctildr.h>

#include "lib/cli/spawn.h"
#include "lib/crypto/hpke.h"
#include "lib/evidence/release.h"
#include "lib/tpm/tpm_device.h"

#define START_ATTEMPTS 3000
#define START_RETRY_US 10000
#define KEY_COUNT 8

static char directory[] = "/tmp/relgate-tpm.XXXXXX";
static TSS2_TCTI_CONTEXT *tcti;
static struct rg_tpm tpm;
static struct rg_bank bank;
static pid_t swtpm;

static int start_swtpm(void **state)
{
	rg_autofree char *store = rg_asprintf("dir=%s", directory);
	rg_autofree char *data =
		rg_asprintf("type=unixio,path=%s/tpm", directory);
	rg_autofree char *control = rg_asprintf("%s.ctrl", data);
	rg_autofree char *name = rg_asprintf("swtpm:path=%s/tpm", directory);
	rg_autofree char *log = rg_asprintf("file=%s/log", directory);

	swtpm = rg_spawn(RG_ARGV("swtpm", "socket", "--tpm2", "--tpmstate",
				 store, "--server", data, "--ctrl", control,
				 "--log", log, "--flags",
				 "not-need-init,startup-clear"),
			 -1, -1);
	for (int i = 0; swtpm > 0 && i < START_ATTEMPTS; i++) {
		if (!Tss2_TctiLdr_Initialize(name, &tcti))
			return rg_tpm_open(&tpm, tcti);
		usleep(START_RETRY_US);
	}
	return -1;
}

static int stop_swtpm(void **state)
{
	rg_tpm_close(&tpm);
	Tss2_TctiLdr_Finalize(&tcti);
	kill(swtpm, SIGTERM);
	return waitpid(swtpm, NULL, 0) < 0;
}

/* Performs ECDH in the TPM, and compares the secret with OpenSSL's. */
static int check_ecdh(const struct rg_tpm_key *key)
{
	uint8_t point[RG_POINT_SIZE], actual[RG_DIGEST_SIZE];
	uint8_t expected[RG_DIGEST_SIZE];
	EVP_PKEY *peer = rg_p256_generate();
	int ret;

	rg_p256_get_point(peer, point);
	assert_int_equal(rg_hpke_compute_dh(RG_KEM_P256, peer,
					    RG_SPAN_OF(key->point), expected),
			 0);
	EVP_PKEY_free(peer);
	ret = rg_tpm_key_compute_ecdh(&tpm, key, point, actual);
	if (!ret)
		assert_memory_equal(actual, expected, sizeof(actual));
	return ret;
}

static void extend_pcr(ESYS_TR pcr)
{
	const TPML_DIGEST_VALUES digest = {
		1, { { .hashAlg = TPM2_ALG_SHA256 } }
	};

	assert_int_equal(Esys_PCR_Extend(tpm.esys, pcr, ESYS_TR_PASSWORD,
					 ESYS_TR_NONE, ESYS_TR_NONE, &digest),
			 0);
}

static void test_tpm_more_keys_than_slots_all_work(void **state)
{
	struct rg_tpm_key keys[KEY_COUNT];

	for (size_t i = 0; i < KEY_COUNT; i++) {
		assert_int_equal(rg_tpm_key_create(&tpm, &bank, &keys[i]), 0);
		if (i)
			assert_memory_not_equal(keys[i].point,
						keys[i - 1].point,
						RG_POINT_SIZE);
	}
	for (size_t i = 0; i < KEY_COUNT; i++) {
		assert_int_equal(check_ecdh(&keys[i]), 0);
		assert_int_equal(check_ecdh(&keys[i]), 0);
		rg_tpm_key_free(&tpm, &keys[i]);
	}
}

static void test_tpm_quote_and_certification_verify(void **state)
{
	struct rg_tpm_statement certification = { 0 }, quote = { 0 };
	struct rg_pcrs pcrs = { .banks = { bank }, .count = 1 };
	const uint8_t nonce[RG_DIGEST_SIZE] = { 7 };
	struct rg_tpm_signed_attest attested;
	struct rg_tpm_key key;
	EVP_PKEY *signer;

	pcrs.banks[0].listed = RG_QUOTED_PCRS;
	assert_int_equal(rg_attestation_key_load(
				 rg_buf_to_span(&tpm.attestation_key), &signer),
			 0);
	assert_int_equal(rg_tpm_key_create(&tpm, &bank, &key), 0);
	assert_int_equal(rg_tpm_key_certify(&tpm, &key, nonce, &certification),
			 0);
	attested = rg_tpm_attest_from_statement(&certification);
	assert_int_equal(rg_request_key_verify(&attested, signer,
					       RG_SPAN_OF(nonce), &bank,
					       key.point),
			 0);
	assert_int_equal(rg_tpm_quote(&tpm, nonce, &quote), 0);
	attested = rg_tpm_attest_from_statement(&quote);
	assert_int_equal(rg_quote_verify(&attested, signer, RG_SPAN_OF(nonce),
					 &pcrs),
			 0);

	EVP_PKEY_free(signer);
	rg_tpm_statement_free(&certification);
	rg_tpm_statement_free(&quote);
	rg_tpm_key_free(&tpm, &key);
}

static void test_tpm_ecdh_point_off_curve_is_refused(void **state)
{
	uint8_t point[RG_POINT_SIZE] = { 0x04, 1 }, dh[RG_DIGEST_SIZE];
	struct rg_tpm_key key;

	assert_int_equal(rg_tpm_key_create(&tpm, &bank, &key), 0);
	assert_int_equal(rg_tpm_key_compute_ecdh(&tpm, &key, point, dh),
			 -EBADMSG);
	assert_int_equal(check_ecdh(&key), 0);
	rg_tpm_key_free(&tpm, &key);
}

static void test_tpm_policy_pcr_extension_disables_keys(void **state)
{
	struct rg_tpm_key before, after;

	assert_int_equal(rg_tpm_key_create(&tpm, &bank, &before), 0);
	extend_pcr(ESYS_TR_PCR10);
	assert_int_equal(check_ecdh(&before), 0);
	extend_pcr(RG_POLICY_PCR);
	assert_int_equal(check_ecdh(&before), -EACCES);
	assert_int_equal(check_ecdh(&before), -EACCES);
	assert_int_equal(rg_tpm_key_create(&tpm, &bank, &after), 0);
	assert_int_equal(check_ecdh(&after), -EACCES);
	rg_tpm_key_free(&tpm, &before);
	rg_tpm_key_free(&tpm, &after);
}

static void test_tpm_reboot_invalidates_only_request_keys(void **state)
{
	rg_autobuf struct rg_buf identity = { 0 };
	struct rg_tpm_key key;

	assert_int_equal(rg_tpm_key_create(&tpm, &bank, &key), 0);
	rg_buf_append(&identity, rg_buf_to_span(&tpm.attestation_key));
	assert_int_equal(stop_swtpm(state), 0);
	assert_int_equal(start_swtpm(state), 0);
	assert_int_equal(check_ecdh(&key), -EIO);
	assert_non_null(strstr(rg_get_error(), "cannot load"));
	assert_true(rg_span_equal(rg_buf_to_span(&identity),
				  rg_buf_to_span(&tpm.attestation_key)));
	rg_tpm_key_free(&tpm, &key);
}

static void test_tpm_open_after_crash_flushes_handles(void **state)
{
	struct rg_tpm_key key;

	for (int crash = 0; crash < KEY_COUNT; crash++) {
		assert_int_equal(rg_tpm_key_create(&tpm, &bank, &key), 0);
		assert_int_equal(check_ecdh(&key), 0);
		Esys_Free(key.saved);
		Esys_Finalize(&tpm.esys);
		rg_buf_free(&tpm.attestation_key);
		assert_int_equal(rg_tpm_open(&tpm, tcti), 0);
	}
}

#define TPM_TEST(test) \
	cmocka_unit_test_setup_teardown(test, start_swtpm, stop_swtpm)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TPM_TEST(test_tpm_more_keys_than_slots_all_work),
		TPM_TEST(test_tpm_quote_and_certification_verify),
		TPM_TEST(test_tpm_ecdh_point_off_curve_is_refused),
		TPM_TEST(test_tpm_policy_pcr_extension_disables_keys),
		TPM_TEST(test_tpm_reboot_invalidates_only_request_keys),
		TPM_TEST(test_tpm_open_after_crash_flushes_handles),
	};
	int failed;

	setenv("TSS2_LOG", "all+none", 0);
	rg_bank_reset(&bank, TPM2_ALG_SHA256);
	if (!mkdtemp(directory))
		return EXIT_FAILURE;
	failed = cmocka_run_group_tests(tests, NULL, NULL);
	return rg_spawn_run(RG_ARGV("rm", "-r", directory), NULL) ?
		       EXIT_FAILURE :
		       failed;
}
