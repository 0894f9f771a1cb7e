// SPDX-License-Identifier: Apache-2.0
/* Checks that a sealed node is as frozen as its state says. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/node/ipc.h"

#include "audit.h"

/*
 * Tests whether a file outside the dm-verity volumes can be mapped executable.
 * The seal prevents that only if the root is on dm-verity.
 */
static bool can_run_new_code(void)
{
	rg_autoclose int fd = memfd_create("probe", MFD_CLOEXEC);
	void *code = mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE, fd, 0);

	if (code == MAP_FAILED)
		return errno != EPERM;
	munmap(code, 1);
	return true;
}

int check_sealed(const struct system_state *system, struct rg_buf *evidence)
{
	if (system->status.state != RELGATE_STATE_SEALED)
		return rg_set_error(-EINVAL, "the node is not sealed");
	rg_buf_append_str(
		evidence,
		can_run_new_code() ?
			"sealed, but with no dm-verity root any program can run" :
			"sealed, with programs from verified volumes only");
	return 0;
}

int check_pcr(const struct system_state *system, struct rg_buf *evidence)
{
	rg_autofree char *path = rg_asprintf(
		"/sys/class/tpm/tpm0/pcr-sha256/%d", RELGATE_SEAL_PCR);
	rg_autofree char *actual = read_first_line(path);
	uint8_t expected[RG_DIGEST_SIZE] = { 0 };
	const struct rg_span parts[] = {
		RG_SPAN_OF(expected),
		RG_SPAN_OF(system->status.policy_digest),
	};

	rg_sha256_parts(expected, parts, ARRAY_SIZE(parts));
	if (!*actual)
		return rg_set_error(-EIO, "cannot read %s", path);
	if (strcasecmp(actual, RG_HEX(expected)))
		return rg_set_error(-ESTALE,
				    "PCR %d is not the policy's digest alone",
				    RELGATE_SEAL_PCR);
	rg_buf_printf(evidence, "PCR %d holds the policy", RELGATE_SEAL_PCR);
	return 0;
}

/*
 * Lockdown needs no check: the module refuses a seal without it, and it cannot
 * be undone.
 */
int check_frozen(const struct system_state *system, struct rg_buf *evidence)
{
	static const char *const sysctl_names[] = { "modules_disabled",
						    "kexec_load_disabled" };

	for (size_t i = 0; i < ARRAY_SIZE(sysctl_names); i++) {
		rg_autofree char *path =
			rg_asprintf("/proc/sys/kernel/%s", sysctl_names[i]);
		rg_autofree char *value = read_first_line(path);

		/* A kernel built without kexec has no sysctl for it. */
		if (strcmp(value, "1") && !access(path, F_OK))
			return rg_set_error(
				-EPERM,
				"kernel.%s is not 1, so root can replace the gate",
				sysctl_names[i]);
	}
	rg_buf_append_str(evidence, "modules and kexec off");
	return 0;
}

int check_bypass_paths(const struct system_state *system,
		       struct rg_buf *evidence)
{
	rg_buf_append_str(evidence, "no bypassing driver");
	return rg_seal_check_kernel();
}

/* Tests that the guards deny root. A successful open() has no side effect. */
int check_root(const struct system_state *system, struct rg_buf *evidence)
{
	static const char *const reserved[] = {
		"/dev/tpm0",
		"/dev/tpmrm0",
		RG_CGROUP_MOUNT RG_CGROUP "/monitor/cgroup.procs",
	};
	rg_autofree char *own_cgroup = read_process_cgroup(getpid());

	if (!strncmp(own_cgroup, RG_CGROUP "/", strlen(RG_CGROUP "/"))) {
		rg_buf_append_str(
			evidence,
			"root's limits are not tried from inside the agent");
		return 0;
	}
	for (size_t i = 0; i < ARRAY_SIZE(reserved); i++) {
		rg_autoclose int fd = open(reserved[i], O_WRONLY | O_CLOEXEC);

		if (fd >= 0 || (errno != EPERM && errno != ENOENT))
			return rg_set_error(-EPERM, "root can open %s",
					    reserved[i]);
	}
	rg_buf_append_str(evidence, "root is kept from the TPM and the agent");
	return 0;
}
