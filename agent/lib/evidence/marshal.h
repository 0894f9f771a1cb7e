/* SPDX-License-Identifier: Apache-2.0 */
/* Strict unmarshalling of TPM structures; private to this directory. */
#ifndef RELGATE_EVIDENCE_MARSHAL_H
#define RELGATE_EVIDENCE_MARSHAL_H

#include <stdlib.h>
#include <tss2/tss2_mu.h>

#include "lib/base/base.h"

/*
 * Unmarshals all of @bytes into @out, which is a @type. @subject is a string
 * literal for the error message. Evaluates to 0 or -EBADMSG.
 */
#define TPM_UNMARSHAL(type, bytes, out, subject)                           \
	({                                                                 \
		size_t used = 0;                                           \
		TSS2_RC rc;                                                \
                                                                           \
		/* The error is returned, so tpm2-tss need not log it. */  \
		setenv("TSS2_LOG", "marshal+none", 0);                     \
		rc = Tss2_MU_##type##_Unmarshal((bytes).data, (bytes).len, \
						&used, out);               \
		tpm_check_unmarshal(rc, (bytes).len - used,                \
				    subject " (" #type ")");               \
	})

/**
 * tpm_check_unmarshal() - convert the result of unmarshalling to an errno
 * @rc: tpm2-tss's result
 * @trailing_len: the number of input bytes that were not consumed
 * @subject: names the structure in the error message
 *
 * Return: 0, or -EBADMSG if @rc or @trailing_len is not 0.
 */
static inline int tpm_check_unmarshal(TSS2_RC rc, size_t trailing_len,
				      const char *subject)
{
	if (rc)
		return rg_set_error(-EBADMSG, "%s is cut short or malformed",
				    subject);
	if (trailing_len)
		return rg_set_error(-EBADMSG, "%s has %zu trailing bytes",
				    subject, trailing_len);
	return 0;
}

#define TPM2B_SPAN(sized) RG_SPAN((sized).buffer, (sized).size)

#endif
