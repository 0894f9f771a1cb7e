// SPDX-License-Identifier: GPL-2.0-only
/*
 * The seal, which freezes the gate until reboot and measures its policy.
 *
 * The PCR is extended last. Before that, the module takes references to the BPF
 * links, pins ftrace, enables the sealed-node guards and stops accepting policy
 * changes. A quote that shows the policy's digest therefore proves that all of
 * these already hold.
 */
#include <linux/file.h>
#include <linux/ftrace.h>
#include <linux/security.h>
#include <linux/tpm.h>

#include "relgate.h"

/* These references keep the BPF programs attached even if their pins go. */
static struct file *links[RELGATE_MAX_LINKS];
static unsigned int link_count;

static void notrace noop_ftrace_callback(unsigned long ip,
					 unsigned long parent_ip,
					 struct ftrace_ops *ops,
					 struct ftrace_regs *regs)
{
}

/*
 * BPF LSM programs are called through ftrace. While a permanent ftrace_ops is
 * registered, kernel.ftrace_enabled cannot be set to 0.
 */
static struct ftrace_ops ftrace_pin = {
	.func = noop_ftrace_callback,
	.flags = FTRACE_OPS_FL_PERMANENT,
};

/*
 * Without a filter the callback would run for every kernel function, so it is
 * limited to one that a sealed node never calls.
 */
static int pin_ftrace(struct genl_info *info)
{
	unsigned char name[] = "relgate_policy_down";

	if (ftrace_set_filter(&ftrace_pin, name, sizeof(name) - 1, 1) ||
	    register_ftrace_function(&ftrace_pin)) {
		ftrace_free_filter(&ftrace_pin);
		return relgate_reject(info, -EOPNOTSUPP,
				      "set kernel.ftrace_enabled to 1");
	}
	return 0;
}

static void unpin_ftrace(void)
{
	unregister_ftrace_function(&ftrace_pin);
	ftrace_free_filter(&ftrace_pin);
}

static void release_links(void)
{
	while (link_count)
		fput(links[--link_count]);
}

static int hold_links(struct genl_info *info)
{
	const struct nlattr *attr;
	struct file *link;
	int remaining;

	nlmsg_for_each_attr(attr, info->nlhdr, GENL_HDRLEN, remaining) {
		if (nla_type(attr) != RELGATE_A_LINK_FD)
			continue;
		if (link_count == ARRAY_SIZE(links))
			return relgate_reject(info, -E2BIG, "too many links");
		link = fget(nla_get_u32(attr));
		if (!link)
			return relgate_reject(info, -EBADF,
					      "a link is not open");
		links[link_count++] = link;
	}
	if (!link_count)
		return relgate_reject(info, -EINVAL,
				      "the programs' links are missing");
	return 0;
}

/* The event repeats the current state, to test that the recorder responds. */
static int check_gate(struct genl_info *info)
{
	struct relgate_event event = {
		.kind = RELGATE_EVENT_STATE,
		.state = RELGATE_STATE_ENFORCE,
	};
	char bypass[RELGATE_BYPASS_SIZE];

	if (relgate_get_state() != RELGATE_STATE_ENFORCE)
		return relgate_reject(info, -EINVAL,
				      "observe mode cannot be sealed");
	if (relgate_devices_find_bypass(bypass))
		return relgate_reject(info, -EBUSY,
				      "a device has a way around the gate");
	return relgate_emit_event_checked(&event, info->extack);
}

static int extend_pcr(struct tpm_chip *tpm, const u8 *digest)
{
	struct tpm_digest *banks;
	int i, err;

	banks = kcalloc(tpm->nr_allocated_banks, sizeof(*banks), GFP_KERNEL);
	if (!banks)
		return -ENOMEM;
	for (i = 0; i < tpm->nr_allocated_banks; i++) {
		banks[i].alg_id = tpm->allocated_banks[i].alg_id;
		memcpy(banks[i].digest, digest, RELGATE_DIGEST_SIZE);
	}
	err = tpm_pcr_extend(tpm, RELGATE_SEAL_PCR, banks);
	kfree(banks);
	return err;
}

/* The last step that can be undone. On failure, nothing has changed. */
static int enable_guards(struct genl_info *info)
{
	int err;

	if (!security_locked_down(LOCKDOWN_KCORE))
		return relgate_reject(info, -EACCES,
				      "the kernel is not locked down");
	err = pin_ftrace(info);
	if (err)
		return err;
	if (relgate_emit_state(RELGATE_STATE_SEALED) != RELGATE_MARK_DONE) {
		unpin_ftrace();
		return relgate_reject(info, -ENXIO,
				      "the recorder ignored the seal event");
	}
	return 0;
}

int relgate_seal(struct genl_info *info)
{
	struct relgate_policy *policy = relgate_policy_get();
	struct tpm_chip *tpm;
	int err;

	err = check_gate(info);
	if (err)
		return err;
	tpm = tpm_default_chip();
	if (!tpm)
		return relgate_reject(info, -ENODEV,
				      "no TPM found; attach or enable one");
	if (!(tpm->flags & TPM_CHIP_FLAG_TPM2))
		err = relgate_reject(info, -ENODEV, "the TPM is not a TPM 2.0");
	err = err ?: hold_links(info);
	if (err || info->attrs[RELGATE_A_DRY_RUN])
		goto out_links;
	err = enable_guards(info);
	if (err)
		goto out_links;

	/* If the extend fails, the node stays frozen but cannot attest. */
	WRITE_ONCE(policy->state, RELGATE_STATE_SEALED);
	if (extend_pcr(tpm, policy->digest))
		err = relgate_reject(info, -EIO,
				     "frozen, but the TPM failed; reboot");
	relgate_notify_state();
	goto out_tpm;

out_links:
	release_links();
out_tpm:
	put_device(&tpm->dev);
	return err;
}

/* Has work only at a forced removal, if module unloading was not disabled. */
void relgate_seal_exit(void)
{
	if (link_count)
		unpin_ftrace();
	release_links();
}
