// SPDX-License-Identifier: Apache-2.0
/*
 * Converts a verdict, the gate's decision on one flow, to the infrastructure
 * rule that would allow the flow's packets.
 */
#include "relgatectl.h"

char *verdict_format_protocol(const struct rg_verdict *verdict)
{
	const char *name = rg_protocol_get_name(verdict->protocol);

	if (verdict->ethertype)
		return rg_asprintf("ethertype-0x%04x", verdict->ethertype);
	return name ? rg_strdup(name) : rg_asprintf("ip-%u", verdict->protocol);
}

int verdict_to_rule(const struct rg_verdict *verdict, struct rg_rule *rule)
{
	*rule = (struct rg_rule){
		.cgroup = (char *)verdict->cgroup,
		.protocol = verdict->protocol,
		.listen = verdict->listen,
		.port = verdict->listen ? verdict->local_port :
					  verdict->to.port,
		.peer = { verdict->to.address, ADDRESS_BITS },
	};
	if (verdict->ethertype)
		return rg_set_error(-EINVAL, "no rule covers a raw frame");
	if (!*verdict->cgroup)
		return rg_set_error(
			-EINVAL,
			"no rule covers a packet that is forwarded or the kernel's own");
	return rg_rule_check(rule);
}
