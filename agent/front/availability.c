// SPDX-License-Identifier: Apache-2.0
/* Decides whether the node advertises its bundle to gateways. */
#include <time.h>

#include "activity.h"
#include "availability.h"
#include "common/process.h"
#include "keyring.h"
#include "log_status.h"
#include "members.h"
#include "readiness.h"
#include "secrets.h"

static const char *get_missing_bundle_reason(void)
{
	if (current_process.state != RELGATE_STATE_SEALED)
		return "the node is not sealed";
	if (!current_process.policy->log)
		return "the policy names no log";
	return "the first request key has not been created yet";
}

static enum refusal get_log_refusal(void)
{
	const int err = log_status_check(time(NULL));

	if (!err)
		return REFUSAL_NONE;
	return err == -EKEYEXPIRED ? REFUSAL_EXPIRED : REFUSAL_NOT_LOGGED;
}

enum refusal availability_get_refusal(void)
{
	enum refusal refusal;

	if (!keyring_get_bundle().len) {
		rg_set_error(-EAGAIN, "the node has no bundle: %s",
			     get_missing_bundle_reason());
		return REFUSAL_NO_BUNDLE;
	}
	if (activity.is_draining) {
		rg_set_error(-EAGAIN,
			     "an operator is taking this node out of service");
		return REFUSAL_DRAINING;
	}
	refusal = members_get_refusal();
	refusal = refusal ?: readiness_get_refusal();
	refusal = refusal ?: get_log_refusal();
	if (refusal)
		return refusal;
	return secrets_check_ready() ? REFUSAL_NO_SECRET : REFUSAL_NONE;
}
