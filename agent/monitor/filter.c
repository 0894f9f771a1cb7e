// SPDX-License-Identifier: Apache-2.0
/*
 * The sandboxes' seccomp filter. It denies the system calls that apps do not
 * need and whose effects extend beyond a sandbox.
 */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <seccomp.h>

#include "sandbox.h"

#define MAX_INSTRUCTIONS 512

/* Linux 6.5 and 6.4 added these, after the oldest supported headers. */
#define NR_CACHESTAT 451
#define PRCTL_SET_MEMORY_MERGE 67

/* Keyrings are refused because they belong to a uid, which is reused. */
static const int eperm_syscalls[] = {
	SCMP_SYS(add_key),	   SCMP_SYS(bpf),	  SCMP_SYS(keyctl),
	SCMP_SYS(perf_event_open), SCMP_SYS(request_key), SCMP_SYS(setns),
	SCMP_SYS(syslog),	   SCMP_SYS(unshare),	  SCMP_SYS(userfaultfd),
};

/*
 * ENOSYS makes programs fall back on older calls. cachestat() reads the state
 * of the shared page cache, and ustat() the free space of any sandbox's tmpfs,
 * by its device number. A filter cannot read the arguments of the others.
 */
static const int enosys_syscalls[] = { NR_CACHESTAT, SCMP_SYS(clone3),
				       SCMP_SYS(io_setup),
				       SCMP_SYS(io_uring_setup),
				       SCMP_SYS(ustat) };

/* Each probes or changes pages that sandboxes share. */
static const struct {
	int syscall;
	unsigned int argument_index;
	uint32_t mask;
	uint32_t value;
	int error;
} shared_page_rules[] = {
	/* Fails at once unless the page is cached. */
	{ SCMP_SYS(preadv2), 5, RWF_NOWAIT, RWF_NOWAIT, EOPNOTSUPP },
	/* Evicts a file for every sandbox. Advice may be ignored. */
	{ SCMP_SYS(fadvise64), 3, UINT32_MAX, POSIX_FADV_DONTNEED, 0 },
	/* KSM would merge equal pages of two requests. */
	{ SCMP_SYS(madvise), 2, UINT32_MAX, MADV_MERGEABLE, EINVAL },
	{ SCMP_SYS(prctl), 0, UINT32_MAX, PRCTL_SET_MEMORY_MERGE, EINVAL },
};

static struct sock_filter instructions[MAX_INSTRUCTIONS];
static struct sock_fprog program = { .filter = instructions };

static bool is_allowed_family(int family)
{
	return family == AF_UNIX || family == AF_INET || family == AF_INET6 ||
	       family == AF_NETLINK;
}

/*
 * An app inherits an RLIMIT_CORE of 1; a limit of 0 would allow a dump to be
 * piped to a program. Some programs abort if they cannot set the limit, so the
 * call returns 0 and has no effect.
 */
static int add_core_limit_rules(scmp_filter_ctx filter)
{
	const int ret = seccomp_rule_add(
		filter, SCMP_ACT_ERRNO(0), SCMP_SYS(setrlimit), 1,
		SCMP_A0(SCMP_CMP_MASKED_EQ, UINT32_MAX, RLIMIT_CORE));

	if (ret)
		return ret;
	return seccomp_rule_add(
		filter, SCMP_ACT_ERRNO(0), SCMP_SYS(prlimit64), 2,
		SCMP_A1(SCMP_CMP_MASKED_EQ, UINT32_MAX, RLIMIT_CORE),
		SCMP_A2(SCMP_CMP_NE, 0));
}

static int add_shared_page_rules(scmp_filter_ctx filter)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < ARRAY_SIZE(shared_page_rules); i++)
		ret = seccomp_rule_add(
			filter, SCMP_ACT_ERRNO(shared_page_rules[i].error),
			shared_page_rules[i].syscall, 1,
			SCMP_CMP(shared_page_rules[i].argument_index,
				 SCMP_CMP_MASKED_EQ, shared_page_rules[i].mask,
				 shared_page_rules[i].value));
	return ret;
}

static int add_emulation_rules(scmp_filter_ctx filter)
{
	static const uint32_t lock_queries[] = { F_GETLK, F_OFD_GETLK };
	int ret =
		seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SCMP_SYS(sysinfo), 0);

	for (size_t i = 0; !ret && i < ARRAY_SIZE(lock_queries); i++)
		ret = seccomp_rule_add(filter, SCMP_ACT_NOTIFY, SCMP_SYS(fcntl),
				       1,
				       SCMP_A1(SCMP_CMP_MASKED_EQ, UINT32_MAX,
					       lock_queries[i]));
	return ret;
}

static int add_rules(scmp_filter_ctx filter)
{
	const uint32_t deny_family = SCMP_ACT_ERRNO(EAFNOSUPPORT);
	int ret = seccomp_rule_add(
		filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(clone), 1,
		SCMP_A0(SCMP_CMP_MASKED_EQ, CLONE_NEWUSER, CLONE_NEWUSER));

	ret = ret ?: add_core_limit_rules(filter);
	ret = ret ?: add_shared_page_rules(filter);
	ret = ret ?: add_emulation_rules(filter);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(eperm_syscalls); i++)
		ret = seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM),
				       eperm_syscalls[i], 0);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(enosys_syscalls); i++)
		ret = seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS),
				       enosys_syscalls[i], 0);
	/* Other families, such as vsock, are not confined to the namespace. */
	for (int family = 0; !ret && family < AF_NETLINK; family++)
		if (!is_allowed_family(family))
			ret = seccomp_rule_add(filter, deny_family,
					       SCMP_SYS(socket), 1,
					       SCMP_A0(SCMP_CMP_EQ, family));
	return ret   ?:
		       seccomp_rule_add(filter, deny_family, SCMP_SYS(socket),
					1, SCMP_A0(SCMP_CMP_GT, AF_NETLINK));
}

int sandbox_filter_compile(void)
{
	rg_autoclose int memory_fd = memfd_create("filter", MFD_CLOEXEC);
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
	/*
	 * Use a binary tree: at load time the kernel evaluates the filter for
	 * every system call number.
	 */
	int ret = seccomp_attr_set(filter, SCMP_FLTATR_CTL_OPTIMIZE, 2);
	ssize_t len;

	ret = ret ?: add_rules(filter);
	ret = ret ?: seccomp_export_bpf(filter, memory_fd);
	len = pread(memory_fd, instructions, sizeof(instructions), 0);
	seccomp_release(filter);
	if (ret || len <= 0 || len == sizeof(instructions))
		return rg_set_error(
			-EINVAL,
			"cannot compile the sandboxes' seccomp filter");
	program.len = len / sizeof(instructions[0]);
	return 0;
}

int sandbox_filter_load(void)
{
	/* A signal handler must not interrupt a call during its emulation. */
	const unsigned int flags = SECCOMP_FILTER_FLAG_NEW_LISTENER |
				   SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
	const int listener = (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
					  flags, &program);

	if (listener < 0)
		return rg_set_system_error("cannot load the seccomp filter");
	return listener;
}
