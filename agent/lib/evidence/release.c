// SPDX-License-Identifier: Apache-2.0
/* Computes releases from PCR values. */
#include "lib/base/cbor.h"
#include "release.h"

int rg_release_seal(struct rg_bank *bank, const uint8_t policy[RG_DIGEST_SIZE])
{
	/* Otherwise a boot program could imitate the kernel's seal. */
	if (bank->listed & 1U << RG_POLICY_PCR)
		return rg_set_error(
			-EACCES,
			"the boot extended PCR %d, which only the seal may",
			RG_POLICY_PCR);
	return rg_bank_extend(bank, RG_POLICY_PCR, policy);
}

static void digest_pcrs(uint8_t release[RG_DIGEST_SIZE], const char *label,
			const struct rg_bank *bank, uint32_t selection)
{
	rg_autobuf struct rg_buf input = { 0 };

	rg_cbor_put_array(&input, 2);
	rg_cbor_put_str(&input, label);
	rg_cbor_put_map(&input, __builtin_popcount(selection));
	for (unsigned int i = 0; i < RG_PCR_COUNT; i++) {
		if (!(selection & 1U << i))
			continue;
		rg_cbor_put_uint(&input, i);
		rg_cbor_put_bytes(&input,
				  RG_SPAN(bank->values[i], bank->hash->size));
	}
	rg_sha256(release, rg_buf_to_span(&input));
}

void rg_compute_firmware_release(uint8_t release[RG_DIGEST_SIZE],
				 const struct rg_bank *bank)
{
	digest_pcrs(release, "relgate firmware release v1", bank,
		    RG_FIRMWARE_PCRS);
}

void rg_compute_software_release(uint8_t release[RG_DIGEST_SIZE],
				 const struct rg_bank *bank)
{
	digest_pcrs(release, "relgate software release v1", bank,
		    RG_SOFTWARE_PCRS);
}
