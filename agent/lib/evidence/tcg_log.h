/* SPDX-License-Identifier: Apache-2.0 */
/* Replaying a TCG PC Client boot event log to compute PCR values. */
#ifndef RELGATE_EVIDENCE_TCG_LOG_H
#define RELGATE_EVIDENCE_TCG_LOG_H

#include "pcr.h"

#define RG_TCG_LOG_MAX (16 * 1024 * 1024)

/**
 * rg_tcg_log_replay() - replay a log in each bank whose algorithm is known
 * @log: may be untrusted
 * @pcrs: output
 *
 * A quote of the result authenticates only the digests and their order, never
 * an event's type or data.
 *
 * Return: 0, -EBADMSG if @log is malformed, or -ENOTSUP if this OpenSSL lacks
 * the algorithm of one of its banks.
 */
int rg_tcg_log_replay(struct rg_span log, struct rg_pcrs *pcrs);

/**
 * rg_tcg_log_replay_sha256() - replay only the SHA-256 bank of a log
 * @log: may be untrusted
 * @bank: output; unchanged on failure
 *
 * Return: 0, or -EBADMSG if @log is malformed or has no SHA-256 bank.
 */
int rg_tcg_log_replay_sha256(struct rg_span log, struct rg_bank *bank);

/* An event that extended the SHA-256 bank. The pointers are into the log. */
struct rg_boot_event {
	uint32_t pcr;
	uint32_t type;
	const uint8_t *digest;
	struct rg_span data;
};

/**
 * rg_tcg_log_list_sha256() - list the events that extend the SHA-256 bank
 * @log: a TCG boot log that has a SHA-256 bank
 * @events: each event is appended, in order, as a struct rg_boot_event
 * @locality: receives the last byte of PCR 0's initial value
 *
 * Return: 0, or the error of rg_tcg_log_replay_sha256().
 */
int rg_tcg_log_list_sha256(struct rg_span log, struct rg_buf *events,
			   uint8_t *locality);

#endif
