// SPDX-License-Identifier: Apache-2.0
/* relgate-image measure: computes releases from a disk or a TCG event log. */
#include <getopt.h>
#include <sys/stat.h>

#include <tss2/tss2_tpm2_types.h>

#include "lib/attest/claims.h"
#include "lib/evidence/release.h"
#include "lib/evidence/tcg_log.h"
#include "lib/fs/file.h"

#include "image.h"

/* Parse the policy in the initramfs, which init loads and the kernel seals. */
static int read_policy(struct rg_span uki, struct rg_policy **policy)
{
	autotree struct tree *initramfs = tree_new();
	automap struct rg_span text = { 0 };
	const struct node *file;
	struct rg_span archive;
	int ret = pe_find_section(uki, ".initrd", &archive) ?:
			  tree_add_cpio(initramfs, archive);

	if (ret)
		return ret;
	file = tree_find(initramfs, RG_LAYOUT_POLICY);
	if (!file || !S_ISREG(file->attributes.mode))
		return rg_set_error(-ENOENT, "the initramfs has no policy");
	ret = extent_map(file->attributes.content, &text) ?:
		      rg_policy_parse(text, policy);
	return ret ? rg_prefix_error(ret, "the policy in the initramfs") : 0;
}

int measure_software(const struct scratch *uki, uint8_t release[RG_DIGEST_SIZE])
{
	automap struct rg_span bytes = { 0 };
	struct rg_policy *policy = NULL;
	struct rg_bank bank;
	int ret;

	rg_bank_reset(&bank, TPM2_ALG_SHA256);
	ret = extent_map(scratch_get_extent(uki), &bytes);
	ret = ret ?: uki_predict_pcrs(bytes, &bank);
	ret = ret ?: read_policy(bytes, &policy);
	ret = ret ?: rg_release_seal(&bank, policy->digest);
	if (!ret)
		rg_compute_software_release(release, &bank);
	rg_policy_free(policy);
	return ret;
}

static int check_volume(const char *disk, const struct rg_policy *policy,
			const struct rg_volume *volumes, size_t count,
			size_t index)
{
	automap struct rg_span bytes = { 0 };
	struct extent partition;
	int ret = disk_find_volume(disk, &volumes[index], &partition);

	ret = ret ?: extent_map(partition, &bytes);
	ret = ret ?: verity_check(bytes, &volumes[index]);
	return ret ?: models_check(policy, volumes, count, index, bytes);
}

/*
 * The release covers only each volume's root hash, so verify the partitions
 * against those hashes. Withheld data volumes, and the models on them, are
 * appended to @unpublished.
 */
static int check_volumes(const char *disk, const struct scratch *uki,
			 json_t *unpublished)
{
	struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX];
	automap struct rg_span bytes = { 0 };
	rg_autofree char *command_line = NULL;
	struct rg_span section = { 0 };
	struct rg_policy *policy = NULL;
	int ret = extent_map(scratch_get_extent(uki), &bytes);
	int count;

	ret = ret ?: pe_find_section(bytes, ".cmdline", &section);
	ret = ret ?: read_policy(bytes, &policy);
	if (ret)
		return ret;
	command_line = rg_span_dup(section);
	count = rg_layout_parse_volumes(command_line, volumes);
	for (int i = 0; !ret && i < count; i++) {
		const struct rg_volume *volume = &volumes[i];

		if (volume->is_data &&
		    withhold_check_mount(policy, volume->mount)) {
			ret = rg_prefix_error(-EACCES,
					      "the volume %s is marked as data",
					      volume->mount);
			break;
		}
		ret = check_volume(disk, policy, volumes, count, i);
		if (ret != -ENOMEDIUM || !i)
			continue;
		if (!volume->is_data) {
			ret = rg_set_error(
				-EACCES,
				"the volume %s is missing, and may hold code: only a volume that is marked as data can be withheld",
				volume->mount);
			break;
		}
		json_array_append_new(unpublished,
				      json_string(volumes[i].mount));
		models_list_on_volume(policy, volumes[i].mount, unpublished);
		ret = 0;
	}
	rg_policy_free(policy);
	return count < 0 ? count : ret;
}

static int measure_disk(const char *disk, uint8_t release[RG_DIGEST_SIZE],
			json_t *unpublished)
{
	autoscratch struct scratch uki = scratch_open();
	int ret = disk_read_uki(disk, &uki);

	ret = ret ?: measure_software(&uki, release);
	ret = ret ?: check_volumes(disk, &uki, unpublished);

	return ret ? rg_prefix_error(ret, "%s", disk) : 0;
}

static int measure_firmware(const char *path, bool is_bundle,
			    uint8_t release[RG_DIGEST_SIZE])
{
	rg_autobuf struct rg_buf file = { 0 };
	struct rg_tpm_evidence tpm;
	struct rg_claims claims;
	struct rg_bank bank;
	int ret = rg_file_read(path, RG_TCG_LOG_MAX, &file);

	if (ret)
		return ret;
	tpm.event_log = rg_buf_to_span(&file);
	if (is_bundle)
		ret = rg_bundle_decode(rg_buf_to_span(&file), &claims, &tpm);
	ret = ret ?: rg_tcg_log_replay_sha256(tpm.event_log, &bank);
	if (ret)
		return rg_prefix_error(ret, "%s", path);
	rg_compute_firmware_release(release, &bank);
	return 0;
}

int run_measure_command(int argc, char **argv)
{
	static const struct option options[] = {
		{ "boot-log", required_argument, NULL, 'b' },
		{ "bundle", required_argument, NULL, 'B' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	uint8_t firmware[RG_DIGEST_SIZE], software[RG_DIGEST_SIZE];
	const char *log_path = NULL, *disk;
	bool as_json = false, is_bundle = false;
	json_auto_t *unpublished = json_array();
	int option, ret;
	json_t *json;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 'j') {
			as_json = true;
		} else if (option != 'b' && option != 'B') {
			return rg_cli_print_usage(NULL);
		} else if (log_path) {
			return rg_cli_print_usage(
				"give only one boot log or bundle");
		} else {
			log_path = optarg;
			is_bundle = option == 'B';
		}
	}
	disk = argv[optind];
	if (argc - optind > 1 || (!disk && !log_path))
		return rg_cli_print_usage("give one disk, a boot log, or both");
	if (log_path && measure_firmware(log_path, is_bundle, firmware))
		return rg_cli_print_error(RG_EXIT_USAGE);
	ret = disk ? measure_disk(disk, software, unpublished) : 0;
	if (ret)
		return scratch_cli_fail(ret == -EACCES ? RG_EXIT_FAILURE :
							 RG_EXIT_USAGE);

	json = as_json ? json_object() : NULL;
	if (log_path)
		print_release(json, "firmware", firmware);
	if (disk)
		print_release(json, "software", software);
	for (size_t i = 0; !json && i < json_array_size(unpublished); i++)
		rg_warn("%s is measured, but not on this disk, so it is unchecked",
			json_string_value(json_array_get(unpublished, i)));
	if (json && disk)
		json_object_set(json, "unpublished", unpublished);
	if (json)
		rg_cli_print_json(json);
	return RG_EXIT_SUCCESS;
}
