// SPDX-License-Identifier: Apache-2.0
/* Builds unified kernel images, and predicts the PCR values of their boot. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "lib/cli/spawn.h"

#include "image.h"

#define SECTION_ALIGNMENT 4096
#define OS_RELEASE "ID=relgate\nVERSION_ID=" RG_VERSION "\n"
#define BOOT_ACTION "Calling EFI Application from Boot Option"
/* Other versions measure other sections. */
#define SUPPORTED_STUB "systemd-stub 252"

/* The x86 boot protocol: a 16-bit offset leads to the version's text. */
#define SETUP_START 0x200
#define SETUP_MAGIC_OFFSET 0x202
#define VERSION_POINTER_OFFSET 0x20e
#define KERNEL_SIZE_MIN (SETUP_START + UINT16_MAX + KERNEL_RELEASE_SIZE)

#define PCR_BOOT_PROGRAMS 4
#define PCR_KERNEL_INPUTS 9
#define PCR_SECTIONS 11

/* In the order in which the stub measures them. */
enum {
	SECTION_LINUX,
	SECTION_OSREL,
	SECTION_CMDLINE,
	SECTION_INITRD,
	SECTION_COUNT
};
static const char *const section_names[] = { ".linux", ".osrel", ".cmdline",
					     ".initrd" };

static int check_stub(struct rg_span image)
{
	struct rg_span magic;

	if (pe_find_section(image, ".sdmagic", &magic) ||
	    !memmem(magic.data, magic.len, SUPPORTED_STUB,
		    strlen(SUPPORTED_STUB)))
		return rg_set_error(-ENOEXEC, "only what " SUPPORTED_STUB
					      " measures can be predicted");
	return 0;
}

static int read_stub(const char *path, uint64_t *image_size)
{
	automap struct rg_span bytes = { 0 };
	struct extent file;
	const int ret = extent_from_file(path, &file);

	if (ret)
		return rg_set_error(ret, "%s; install systemd-boot-efi",
				    rg_get_error());
	if (extent_map(file, &bytes) || pe_get_image_size(bytes, image_size))
		return rg_prefix_error(-ENOEXEC, "%s", path);
	if (check_stub(bytes))
		return rg_set_error(-ENOEXEC,
				    "%s: %s; pass that version as --stub", path,
				    rg_get_error());
	return 0;
}

int kernel_read_release(const char *path, char release[KERNEL_RELEASE_SIZE])
{
	automap struct rg_span bytes = { 0 };
	struct extent file;
	uint64_t image_size;
	size_t version_offset;
	const int ret = extent_from_file(path, &file) ?:
							extent_map(file, &bytes);

	if (ret)
		return ret;
	if (pe_get_image_size(bytes, &image_size))
		return rg_prefix_error(-ENOEXEC, "the kernel %s", path);
	if (bytes.len < KERNEL_SIZE_MIN ||
	    memcmp(bytes.data + SETUP_MAGIC_OFFSET, "HdrS", 4) != 0)
		return rg_set_error(-ENOEXEC,
				    "%s is not a Linux kernel for x86", path);
	version_offset =
		SETUP_START + (bytes.data[VERSION_POINTER_OFFSET] |
			       bytes.data[VERSION_POINTER_OFFSET + 1] << 8);
	snprintf(release, KERNEL_RELEASE_SIZE, "%.*s", KERNEL_RELEASE_SIZE - 1,
		 bytes.data + version_offset);
	release[strcspn(release, " ")] = '\0';
	return 0;
}

static int add_sections(const char *stub, const struct scratch *sections,
			const struct scratch *uki)
{
	char add_options[SECTION_COUNT][80], vma_options[SECTION_COUNT][80];
	uint64_t address = 0;
	const int ret = read_stub(stub, &address);

	if (ret)
		return ret;
	for (int i = 0; i < SECTION_COUNT; i++) {
		address = roundup(address, SECTION_ALIGNMENT);
		snprintf(add_options[i], sizeof(add_options[i]),
			 "--add-section=%s=%s", section_names[i],
			 sections[i].path);
		snprintf(vma_options[i], sizeof(vma_options[i]),
			 "--change-section-vma=%s=%" PRIu64, section_names[i],
			 address);
		address += scratch_get_size(&sections[i]);
	}
	/* The header keeps the stub's date, not today's. */
	return run_with_output_file(
		uki,
		RG_ARGV("objcopy", "--preserve-dates",
			add_options[SECTION_LINUX], vma_options[SECTION_LINUX],
			add_options[SECTION_OSREL], vma_options[SECTION_OSREL],
			add_options[SECTION_CMDLINE],
			vma_options[SECTION_CMDLINE],
			add_options[SECTION_INITRD],
			vma_options[SECTION_INITRD], "--", stub, uki->path));
}

int uki_build(const struct uki_inputs *inputs, const struct scratch *uki)
{
	struct scratch sections[SECTION_COUNT];
	automap struct rg_span bytes = { 0 };
	struct extent kernel;
	int ret;

	for (int i = 0; i < SECTION_COUNT; i++)
		sections[i] = scratch_open();
	ret = extent_from_file(inputs->kernel, &kernel);
	ret = ret ?: extent_map(kernel, &bytes);
	ret = ret ?: scratch_write(&sections[SECTION_LINUX], bytes);
	ret = ret   ?:
		      scratch_write(&sections[SECTION_OSREL],
				    rg_span_from_str(OS_RELEASE));
	if (!ret)
		ret = scratch_write(&sections[SECTION_CMDLINE],
				    rg_span_from_str(inputs->command_line));
	if (!ret)
		ret = tree_write_cpio(inputs->initramfs,
				      sections[SECTION_INITRD].fd);
	ret = ret ?: add_sections(inputs->stub, sections, uki);
	for (int i = 0; i < SECTION_COUNT; i++)
		scratch_close(&sections[i]);
	return ret;
}

static int extend_data(struct rg_bank *bank, unsigned int pcr,
		       struct rg_span data)
{
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256(digest, data);
	return rg_bank_extend(bank, pcr, digest);
}

static int extend_program(struct rg_bank *bank, struct rg_span program)
{
	uint8_t digest[RG_DIGEST_SIZE];

	return pe_compute_digest(program, digest) ?:
		       rg_bank_extend(bank, PCR_BOOT_PROGRAMS, digest);
}

/* The command line is measured as UEFI load options: NUL-terminated UTF-16. */
static int extend_command_line(struct rg_bank *bank, struct rg_span ascii)
{
	rg_autofree uint8_t *utf16 = rg_zalloc(2 * (ascii.len + 1));

	for (size_t i = 0; i < ascii.len; i++)
		utf16[2 * i] = ascii.data[i];
	return extend_data(bank, PCR_KERNEL_INPUTS,
			   RG_SPAN(utf16, 2 * (ascii.len + 1)));
}

int uki_predict_pcrs(struct rg_span uki, struct rg_bank *bank)
{
	static const uint8_t separator[4];
	struct rg_span sections[SECTION_COUNT];
	int ret = pe_find_section(uki, section_names[SECTION_INITRD],
				  &sections[SECTION_INITRD]);

	/*
	 * .initrd is the last section. Check it first, so that a truncated file
	 * is not reported as an unsupported stub.
	 */
	if (ret)
		return rg_prefix_error(
			ret, "the EFI program is damaged or truncated");
	ret = check_stub(uki);
	for (int i = 0; !ret && i < SECTION_COUNT; i++) {
		const char *name = section_names[i];

		ret = pe_find_section(uki, name, &sections[i]);
		if (!ret)
			ret = extend_data(bank, PCR_SECTIONS,
					  RG_SPAN(name, strlen(name) + 1));
		ret = ret ?: extend_data(bank, PCR_SECTIONS, sections[i]);
	}
	if (!ret)
		ret = extend_data(bank, PCR_BOOT_PROGRAMS,
				  rg_span_from_str(BOOT_ACTION));
	if (!ret)
		ret = extend_data(bank, PCR_BOOT_PROGRAMS,
				  RG_SPAN_OF(separator));
	ret = ret ?: extend_program(bank, uki);
	ret = ret ?: extend_program(bank, sections[SECTION_LINUX]);
	ret = ret ?: extend_command_line(bank, sections[SECTION_CMDLINE]);
	return ret   ?:
		       extend_data(bank, PCR_KERNEL_INPUTS,
				   sections[SECTION_INITRD]);
}
