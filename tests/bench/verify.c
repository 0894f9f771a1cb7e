// SPDX-License-Identifier: Apache-2.0
/*
 * Usage: verify BUNDLE OTHER-BUNDLE TRUST SERVICE LOG-COPY KEY-TYPE...
 *
 * Prints four CPU times in microseconds: verifying a worker's bundle with an
 * empty cache; verifying it after another worker's; checking the verified
 * worker against a request's requirements; and a baseline in which OpenSSL only
 * hashes the bundle and verifies one signature for each KEY-TYPE (P-256,
 * ED25519, or an RSA key size in bits). Writes BUNDLE's event log to LOG-COPY.
 */
#include <openssl/ec.h>
#include <openssl/evp.h>
#include <openssl/rsa.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "lib/attest/bundle.h"
#include "lib/attest/claims.h"
#include "lib/fs/file.h"

#include "tests/must.h"

#define ROUNDS 30
#define RUNS_PER_ROUND 10
#define WARM_CHECK_COUNT 1000
#define MAX_SIGNATURES 16

static const uint8_t message[256];

static struct signature {
	EVP_PKEY *key;
	const char *digest;
	uint8_t bytes[512];
	size_t len;
} signatures[MAX_SIGNATURES];

static struct rg_buf bundle, other_bundle;
static const char *trust_path;
static struct rg_trust *trust;
static struct rg_verifier *verifier;
static struct rg_node worker;
static struct rg_node_requirements requirements;

static void create_signature(struct signature *out, const char *type)
{
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	const bool is_eddsa = !strcmp(type, "ED25519");

	out->key = is_eddsa	  ? EVP_PKEY_Q_keygen(NULL, NULL, type) :
		   type[0] == 'P' ? EVP_EC_gen(type) :
				    EVP_RSA_gen(strtoul(type, NULL, 10));
	out->digest = is_eddsa ? NULL : "SHA256";
	out->len = sizeof(out->bytes);
	if (!EVP_DigestSignInit_ex(context, NULL, out->digest, NULL, NULL,
				   out->key, NULL) ||
	    !EVP_DigestSign(context, out->bytes, &out->len, message,
			    sizeof(message)))
		rg_die("cannot sign with a key of type %s", type);
	EVP_MD_CTX_free(context);
}

/* Hashes twice: for the bundle's digest, and for the digests of its parts. */
static void run_openssl_baseline(void)
{
	uint8_t digest[RG_DIGEST_SIZE];

	for (int i = 0; i < 2; i++)
		EVP_Digest(bundle.data, bundle.len, digest, NULL, EVP_sha256(),
			   NULL);
	for (const struct signature *signature = signatures; signature->key;
	     signature++) {
		EVP_MD_CTX *context = EVP_MD_CTX_new();

		if (!EVP_DigestVerifyInit_ex(context, NULL, signature->digest,
					     NULL, NULL, signature->key,
					     NULL) ||
		    EVP_DigestVerify(context, signature->bytes, signature->len,
				     message, sizeof(message)) != 1)
			rg_die("a signature does not verify");
		EVP_MD_CTX_free(context);
	}
}

static double get_cpu_time_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static void verify_bundle(const struct rg_buf *bytes)
{
	struct rg_node node;

	must(rg_bundle_verify(rg_buf_to_span(bytes), verifier, &node));
	rg_node_free(&node);
}

/* Reloads the trust file and the verifier, so that no cache entry remains. */
static double time_bundle_after(const struct rg_buf *earlier)
{
	double start;

	rg_verifier_free(verifier);
	rg_trust_free(trust);
	must(rg_trust_load(trust_path, &trust));
	verifier = rg_verifier_new(trust);
	if (earlier)
		verify_bundle(earlier);
	start = get_cpu_time_us();
	verify_bundle(&bundle);
	return get_cpu_time_us() - start;
}

static double time_cold(void)
{
	return time_bundle_after(NULL);
}

static double time_next(void)
{
	return time_bundle_after(&other_bundle);
}

static double time_warm(void)
{
	const double start = get_cpu_time_us();

	for (int i = 0; i < WARM_CHECK_COUNT; i++)
		must(rg_node_check_requirements(&worker, trust, &requirements));
	return (get_cpu_time_us() - start) / WARM_CHECK_COUNT;
}

static double time_openssl(void)
{
	const double start = get_cpu_time_us();

	run_openssl_baseline();
	return get_cpu_time_us() - start;
}

/* Interleaves the measurements, so that a load spike biases none of them. */
static void print_best_rounds(void)
{
	double (*const timers[])(void) = { time_cold, time_next, time_warm,
					   time_openssl };
	double best[ARRAY_SIZE(timers)];

	for (int round = 0; round < ROUNDS; round++)
		for (size_t i = 0; i < ARRAY_SIZE(timers); i++) {
			double mean = 0;

			for (int run = 0; run < RUNS_PER_ROUND; run++)
				mean += timers[i]() / RUNS_PER_ROUND;
			best[i] = round ? MIN(best[i], mean) : mean;
		}
	for (size_t i = 0; i < ARRAY_SIZE(timers); i++)
		printf("%f\n", best[i]);
}

int main(int argc, char **argv)
{
	struct rg_tpm_evidence tpm;
	struct rg_claims claims;

	if (argc < 6 || argc - 6 >= MAX_SIGNATURES)
		rg_die("expected BUNDLE OTHER-BUNDLE TRUST SERVICE LOG-COPY KEY-TYPE...");
	trust_path = argv[3];
	must(rg_file_read(argv[1], RG_BUNDLE_MAX, &bundle));
	must(rg_file_read(argv[2], RG_BUNDLE_MAX, &other_bundle));
	must(rg_trust_load(trust_path, &trust));
	verifier = rg_verifier_new(trust);
	must(rg_bundle_verify(rg_buf_to_span(&bundle), verifier, &worker));
	requirements =
		(struct rg_node_requirements){ .now = worker.expires - 1,
					       .service = argv[4],
					       .trusted_revision =
						       &worker.revision };
	must(rg_bundle_decode(rg_buf_to_span(&bundle), &claims, &tpm));
	must(rg_file_replace(argv[5], tpm.event_log, 0644));
	for (int i = 6; i < argc; i++)
		create_signature(&signatures[i - 6], argv[i]);
	print_best_rounds();
	return 0;
}
