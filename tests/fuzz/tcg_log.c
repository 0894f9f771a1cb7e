// SPDX-License-Identifier: Apache-2.0
/*
 * Replaying only the SHA-256 bank of a TCG log must agree with replaying all
 * banks, both on whether the log is valid and on the PCR values.
 */
#include <string.h>
#include <tss2/tss2_tpm2_types.h>

#include "lib/evidence/tcg_log.h"

#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct rg_span log = RG_SPAN(data, size);
	struct rg_pcrs pcrs = { 0 };
	const struct rg_bank *expected;
	struct rg_bank bank;
	const int sha256_error = rg_tcg_log_replay_sha256(log, &bank);
	const int all_banks_error = rg_tcg_log_replay(log, &pcrs);

	/* OpenSSL lacks the algorithm of a bank other than SHA-256. */
	if (all_banks_error == -ENOTSUP)
		return 0;
	/* A valid log without a SHA-256 bank fails only the SHA-256 replay. */
	expected = all_banks_error ? NULL :
				     rg_pcrs_find(&pcrs, TPM2_ALG_SHA256);
	assert(!sha256_error == !!expected);
	if (!expected)
		return 0;
	assert(expected->listed == bank.listed);
	for (size_t i = 0; i < RG_PCR_COUNT; i++)
		assert(!memcmp(expected->values[i], bank.values[i],
			       RG_DIGEST_SIZE));
	return 0;
}
