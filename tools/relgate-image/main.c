// SPDX-License-Identifier: Apache-2.0
/* relgate-image: builds node images, measures them and enrols TPMs. */
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/cli/spawn.h"

#include "image.h"

static const struct rg_command commands[] = {
	{ "build", run_build_command,
	  "--root SOURCE --kernel FILE --modules DIRECTORY --policy FILE [OPTION...] DISK",
	  "Make a bootable UEFI disk, and print its software release.",
	  "  --root SOURCE          a directory, a tar file, an archive from docker save,\n"
	  "                         or oci:PATH[:TAG]; repeat it to lay one over another\n"
	  "  --volume MOUNT=SOURCE  a separate verity volume, as for model weights\n"
	  "  --withhold MOUNT       leave that volume off the disk, to publish the rest;\n"
	  "                         it must hold only model data or PEM secrets\n"
	  "  --kernel FILE          the kernel\n"
	  "  --modules DIRECTORY    the kernel's modules, as in /lib/modules/RELEASE\n"
	  "  --policy FILE          the policy that the node seals\n"
	  "  --module NAME|FILE     load this before the seal, such as a network or\n"
	  "                         GPU driver, or ./relgate.ko; virtio_net is implied\n"
	  "  --boot-module NAME     a driver for the disk; virtio_blk is implied\n"
	  "  --module-key FILE      sign each unsigned module with this RSA key, in PEM\n"
	  "  --module-cert FILE     the key's certificate, which the kernel must trust\n"
	  "  --append WORDS         add to the kernel's command line\n"
	  "  --stub FILE            systemd's EFI stub, if not the installed one\n"
	  "  --json                 print JSON\n" },
	{ "measure", run_measure_command,
	  "[--json] [--boot-log FILE | --bundle FILE] [DISK]",
	  "Print the releases of a disk, and of the firmware in a boot log.",
	  "The disk is not booted. Each volume is checked against its hash, and each\n"
	  "model against its digest in the policy.\n\n"
	  "  --boot-log FILE  a copy of /sys/kernel/security/tpm0/binary_bios_measurements\n"
	  "  --bundle FILE    take the boot log from a node's bundle, which is not verified\n"
	  "  --json           print JSON\n" },
	{ "enrol", run_enrol_command,
	  "--trust FILE --authority FILE --authority-key FILE --log DIRECTORY --log-key FILE [OPTION...]",
	  "Prove that a TPM holds its attestation key, then certify and log it.",
	  "  --trust FILE          names the vendors and authorities to accept\n"
	  "  --authority FILE      the issuer's certificate, in PEM\n"
	  "  --authority-key FILE  its private key, in PEM\n"
	  "  --log DIRECTORY       the transparency log\n"
	  "  --log-key FILE        its signing key\n"
	  "  --tcti TCTI           how to reach the TPM, such as \"cmd:ssh HOST tpm2_send\";\n"
	  "                        device:/dev/tpmrm0 by default\n"
	  "  --chain FILE          the vendors' intermediate certificates, in PEM\n"
	  "  --days N              how long the certificate lasts; 365 by default\n"
	  "  --json                print JSON\n" },
};

int string_list_add(struct string_list *list, const char *value)
{
	if (list->count == ARRAY_SIZE(list->items))
		return rg_cli_print_usage(
			"an option can be given at most %zu times",
			ARRAY_SIZE(list->items));
	list->items[list->count++] = value;
	return RG_EXIT_SUCCESS;
}

void print_release(json_t *json, const char *kind,
		   const uint8_t release[RG_DIGEST_SIZE])
{
	char hex[2 * RG_DIGEST_SIZE + 1];

	rg_format_hex(hex, RG_SPAN(release, RG_DIGEST_SIZE));
	if (json)
		json_object_set_new(json, kind, json_string(hex));
	else
		printf("%s:%s\n", kind, hex);
}

int run_quietly(const char *const *argv)
{
	rg_autobuf struct rg_buf output = { 0 };

	return rg_spawn_run(argv, &output);
}

int run_with_output_file(const struct scratch *output, const char *const *argv)
{
	return scratch_check_free_space(output, run_quietly(argv));
}

int main(int argc, char **argv)
{
	rg_autofree char *path = rg_asprintf("%s:/usr/sbin:/sbin",
					     getenv("PATH") ?: "/usr/bin:/bin");

	/* A release must not depend on the builder's environment variables. */
	setenv("PATH", path, 1);
	setenv("LC_ALL", "C.UTF-8", 1);
	setenv("TZ", "UTC", 1);
	unsetenv("SOURCE_DATE_EPOCH");
	setlocale(LC_CTYPE, "");
	return rg_cli_dispatch(commands, ARRAY_SIZE(commands), argc, argv);
}
