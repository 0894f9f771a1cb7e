/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Releases: two digests of a node's SHA-256 PCRs that identify the firmware and
 * the software that it booted. A PCR value is a hash chain, so a release covers
 * each PCR's entire sequence of digests. To predict a release, reset a bank,
 * extend it as the boot would, and call rg_release_seal().
 */
#ifndef RELGATE_EVIDENCE_RELEASE_H
#define RELGATE_EVIDENCE_RELEASE_H

#include "pcr.h"

/* Extended once, at the seal, by the policy digest; not in the boot log. */
#define RG_POLICY_PCR 13

/* Firmware, option ROMs and their settings, and the Secure Boot state. */
#define RG_FIRMWARE_PCRS (1U << 0 | 1U << 2 | 1U << 3 | 1U << 7)
/* Boot programs, kernel, command line, initramfs, their add-ons, and policy. */
#define RG_SOFTWARE_PCRS                                     \
	(1U << 4 | 1U << 8 | 1U << 9 | 1U << 11 | 1U << 12 | \
	 1U << RG_POLICY_PCR)
/* The other PCRs differ between nodes of one release, so they are ignored. */
#define RG_QUOTED_PCRS (RG_FIRMWARE_PCRS | RG_SOFTWARE_PCRS)

/**
 * rg_release_seal() - extend RG_POLICY_PCR as sealing a node does
 * @bank: the SHA-256 bank after replaying a boot
 * @policy: the policy's digest
 *
 * Return: 0, or -EACCES if the boot already extended RG_POLICY_PCR.
 */
int rg_release_seal(struct rg_bank *bank, const uint8_t policy[RG_DIGEST_SIZE]);

/**
 * rg_compute_firmware_release() - compute a firmware release from
 *   RG_FIRMWARE_PCRS
 * @release: output
 * @bank: the SHA-256 bank
 */
void rg_compute_firmware_release(uint8_t release[RG_DIGEST_SIZE],
				 const struct rg_bank *bank);

/**
 * rg_compute_software_release() - compute a software release from
 *   RG_SOFTWARE_PCRS
 * @release: output
 * @bank: the SHA-256 bank, after rg_release_seal()
 */
void rg_compute_software_release(uint8_t release[RG_DIGEST_SIZE],
				 const struct rg_bank *bank);

#endif
