// SPDX-License-Identifier: Apache-2.0
/*
 * The tags that this build's BPF programs have when loaded on this kernel.
 *
 * A tag is a hash of a program's instructions after libbpf relocates them for
 * the running kernel, so it cannot be known at build time, and a sealed node
 * loads no copy to compare with. Instead libbpf runs in a child where bpf()
 * does nothing but succeed, and the instructions it leaves are hashed here.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bpf/btf.h>
#include <bpf/libbpf.h>
#include <openssl/evp.h>
#include <seccomp.h>

#include "lib/base/text.h"
#include "lib/cli/spawn.h"

#include "audit.h"

/* Like the kernel, zeroes map references, which differ at each load. */
static void hash_program(const struct bpf_program *program, const EVP_MD *md,
			 char tag[TAG_TEXT_SIZE])
{
	const size_t count = bpf_program__insn_cnt(program);
	rg_autofree struct bpf_insn *code =
		rg_realloc_array(NULL, count, sizeof(*code));
	uint8_t digest[EVP_MAX_MD_SIZE];

	memcpy(code, bpf_program__insns(program), count * sizeof(*code));
	for (size_t i = 0; i + 1 < count; i++)
		if (code[i].code == (BPF_LD | BPF_IMM | BPF_DW) &&
		    (code[i].src_reg == BPF_PSEUDO_MAP_FD ||
		     code[i].src_reg == BPF_PSEUDO_MAP_VALUE))
			code[i].imm = code[i + 1].imm = 0;
	if (!EVP_Digest(code, count * sizeof(*code), digest, NULL, md, NULL))
		rg_die("cannot hash a program");
	rg_format_hex(tag, RG_SPAN(digest, BPF_TAG_SIZE));
}

/*
 * Makes every bpf() return 0. libbpf treats that as a descriptor, so descriptor
 * 0 becomes /dev/zero, which can be mapped like a map, and cannot be closed.
 */
static int stub_bpf_syscall(void)
{
	const uint32_t return_zero_action = SCMP_ACT_ERRNO(0);
	scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
	rg_autoclose int zero_fd = open("/dev/zero", O_RDWR | O_CLOEXEC);
	const bool failed = !filter || dup2(zero_fd, 0) < 0 ||
			    seccomp_rule_add(filter, return_zero_action,
					     SCMP_SYS(bpf), 0) ||
			    seccomp_rule_add(filter, return_zero_action,
					     SCMP_SYS(close), 1,
					     SCMP_A0_32(SCMP_CMP_EQ, 0)) ||
			    seccomp_load(filter);

	seccomp_release(filter);
	return failed ? rg_set_error(-EIO, "cannot load a seccomp filter") : 0;
}

static void describe_program(const struct bpf_program *program,
			     const struct btf *kernel_btf,
			     struct shipped_program *out)
{
	rg_autofree char *hook = NULL;

	snprintf(out->name, sizeof(out->name), "%s",
		 bpf_program__name(program));
	out->type = bpf_program__type(program);
	out->attach_type = bpf_program__expected_attach_type(program);
	hash_program(program, EVP_sha1(), out->tags[0]);
	hash_program(program, EVP_sha256(), out->tags[1]);
	if (!is_guard(out))
		return;
	hook = rg_asprintf("%s%s",
			   out->type == BPF_PROG_TYPE_LSM ? "bpf_lsm_" : "",
			   strchr(bpf_program__section_name(program), '/') + 1);
	out->hook = btf__find_by_name_kind(kernel_btf, hook, BTF_KIND_FUNC);
}

/* The process ends next, so nothing is freed. */
static int simulate_load(struct shipped *shipped)
{
	const struct rg_span elf = rg_recorder_get_object();
	const struct btf *kernel_btf = btf__load_vmlinux_btf();
	struct bpf_program *program;
	struct bpf_object *object;
	const int ret = stub_bpf_syscall();

	if (ret)
		return ret;
	object = bpf_object__open_mem(elf.data, elf.len, NULL);
	if (!kernel_btf || !object || bpf_object__load(object))
		return rg_set_system_error(
			"the shipped programs do not fit this kernel");
	bpf_object__for_each_program(program, object) {
		if (shipped->count == ARRAY_SIZE(shipped->programs))
			return rg_set_error(-E2BIG,
					    "too many programs are shipped");
		describe_program(program, kernel_btf,
				 &shipped->programs[shipped->count++]);
	}
	return 0;
}

int shipped_read(struct shipped *out)
{
	struct shipped *shared = mmap(NULL, sizeof(*shared),
				      PROT_READ | PROT_WRITE,
				      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	const pid_t child = shared == MAP_FAILED ? -1 : fork();
	int ret;

	if (child < 0)
		return rg_set_system_error("cannot start a process");
	if (!child && simulate_load(shared))
		rg_die("%s", rg_get_error());
	if (!child)
		_exit(0);
	ret = rg_spawn_wait(child, "reading the shipped programs");
	*out = *shared;
	munmap(shared, sizeof(*shared));
	return ret;
}
