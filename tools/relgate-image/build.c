// SPDX-License-Identifier: Apache-2.0
/*
 * relgate-image build: builds a bootable disk from a root, kernel and policy.
 */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "image.h"
#include "squashfs.h"

#define DEFAULT_STUB "/usr/lib/systemd/boot/efi/linuxx64.efi.stub"
/* init_on_free zeroes freed memory, so no request's data remains in it. */
#define BASE_COMMAND_LINE "console=tty0 console=ttyS0 quiet init_on_free=1"
#define HOSTS "127.0.0.1 localhost\n::1 localhost\n"
#define COMMAND_LINE_MAX 2047

static const char *const mount_points[] = { "/dev", "/proc", "/run", "/sys",
					    "/tmp" };

struct build {
	struct string_list roots, kernel_arguments, withheld;
	struct modules modules;
	const char *kernel, *policy_file, *stub, *disk, *module_key,
		*module_cert;
	bool json;
	struct rg_policy *policy;

	/* Parallel arrays. Index 0 is the root, whose sources are in @roots. */
	struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX];
	const char *sources[RG_LAYOUT_VOLUMES_MAX];
	bool is_withheld[RG_LAYOUT_VOLUMES_MAX];
	struct scratch images[RG_LAYOUT_VOLUMES_MAX];
	size_t volume_count;
};

/* The reserved path that a mount at @path hides or is hidden by, or NULL. */
static const char *find_reserved_overlap(const char *path)
{
	for (size_t i = 0; i < ARRAY_SIZE(mount_points); i++)
		if (rg_path_is_within(path, mount_points[i]))
			return mount_points[i];
	if (rg_path_is_within(path, RG_LAYOUT_AGENT) ||
	    rg_path_is_within(RG_LAYOUT_AGENT, path))
		return RG_LAYOUT_AGENT;
	return strcmp(path, "/etc") ? NULL : "/etc/resolv.conf";
}

static int add_volume(struct build *build, const char *argument)
{
	const size_t len = strcspn(argument, "=");
	rg_autofree char *mount = rg_span_dup(RG_SPAN(argument, len));

	if (build->volume_count == RG_LAYOUT_VOLUMES_MAX)
		return rg_cli_print_usage(
			"an image has at most %d volumes beside its root",
			RG_LAYOUT_VOLUMES_MAX - 1);
	if (!argument[len])
		return rg_cli_print_usage("--volume takes MOUNT=SOURCE");
	if (rg_layout_check_mount(build->volumes, build->volume_count, mount))
		return rg_cli_print_usage("%s", rg_get_error());
	if (find_reserved_overlap(mount))
		return rg_cli_print_usage("the volume %s overlaps %s", mount,
					  find_reserved_overlap(mount));
	memcpy(build->volumes[build->volume_count].mount, mount, len + 1);
	build->sources[build->volume_count++] = argument + len + 1;
	return RG_EXIT_SUCCESS;
}

static int parse_option(struct build *build, int option)
{
	switch (option) {
	case 'r':
		return string_list_add(&build->roots, optarg);
	case 'm':
		return string_list_add(&build->modules.late, optarg);
	case 'b':
		return string_list_add(&build->modules.early, optarg);
	case 'a':
		return string_list_add(&build->kernel_arguments, optarg);
	case 'w':
		return string_list_add(&build->withheld, optarg);
	case 'v':
		return add_volume(build, optarg);
	case 'k':
		build->kernel = optarg;
		break;
	case 'M':
		build->modules.directory = optarg;
		break;
	case 'p':
		build->policy_file = optarg;
		break;
	case 's':
		build->stub = optarg;
		break;
	case 'K':
		build->module_key = optarg;
		break;
	case 'C':
		build->module_cert = optarg;
		break;
	case 'j':
		build->json = true;
		break;
	default:
		return rg_cli_print_usage(NULL);
	}
	return RG_EXIT_SUCCESS;
}

static int parse_options(struct build *build, int argc, char **argv)
{
	static const struct option options[] = {
		{ "root", required_argument, NULL, 'r' },
		{ "volume", required_argument, NULL, 'v' },
		{ "withhold", required_argument, NULL, 'w' },
		{ "kernel", required_argument, NULL, 'k' },
		{ "modules", required_argument, NULL, 'M' },
		{ "policy", required_argument, NULL, 'p' },
		{ "module", required_argument, NULL, 'm' },
		{ "boot-module", required_argument, NULL, 'b' },
		{ "module-key", required_argument, NULL, 'K' },
		{ "module-cert", required_argument, NULL, 'C' },
		{ "append", required_argument, NULL, 'a' },
		{ "stub", required_argument, NULL, 's' },
		{ "json", no_argument, NULL, 'j' },
		{ 0 },
	};
	int option;

	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1)
		if (parse_option(build, option))
			return RG_EXIT_USAGE;
	if (!build->roots.count || !build->kernel ||
	    !build->modules.directory || !build->policy_file ||
	    argc - optind != 1)
		return rg_cli_print_usage(
			"--root, --kernel, --modules, --policy and one disk are all needed");
	if (!build->module_key != !build->module_cert)
		return rg_cli_print_usage(
			"--module-key and --module-cert go together");
	build->disk = argv[optind];
	return RG_EXIT_SUCCESS;
}

static int mark_withheld(struct build *build, const char *mount)
{
	for (size_t i = 1; i < build->volume_count; i++) {
		if (!strcmp(build->volumes[i].mount, mount)) {
			build->is_withheld[i] = true;
			return 0;
		}
	}
	return rg_set_error(-EINVAL, "--withhold %s names no --volume", mount);
}

static int check_no_overlap(const char *private_source, const char *source)
{
	const char *tag;
	rg_autofree char *private_path = source_get_path(private_source, &tag);
	rg_autofree char *source_path = source_get_path(source, &tag);

	if (rg_file_is_within(private_path, source_path) ||
	    rg_file_is_within(source_path, private_path))
		return rg_set_error(
			-EINVAL,
			"%s must stay off the disk, but overlaps the source %s",
			private_source, source);
	return 0;
}

/*
 * Every file below a source directory is copied into the image. So @source must
 * not contain the output disk and, unless @withheld, must not overlap the
 * module key or a withheld volume's source.
 */
static int check_source(const struct build *build, const char *source,
			bool withheld)
{
	const char *tag;
	rg_autofree char *path = source_get_path(source, &tag);
	int ret = 0;

	if (rg_file_is_within(build->disk, path))
		return rg_set_error(
			-EINVAL,
			"%s lies inside the source %s, so the next build would include the disk",
			build->disk, source);
	if (withheld)
		return 0;
	if (build->module_key)
		ret = check_no_overlap(build->module_key, source);
	for (size_t i = 1; !ret && i < build->volume_count; i++)
		if (build->is_withheld[i])
			ret = check_no_overlap(build->sources[i], source);
	return ret;
}

static int check_paths(struct build *build)
{
	int ret = disk_check_output_path(build->disk);

	for (size_t i = 0; !ret && i < build->withheld.count; i++)
		ret = mark_withheld(build, build->withheld.items[i]);
	for (size_t i = 0; !ret && i < build->roots.count; i++)
		ret = check_source(build, build->roots.items[i], false);
	for (size_t i = 1; !ret && i < build->volume_count; i++)
		ret = check_source(build, build->sources[i],
				   build->is_withheld[i]);
	return ret;
}

static int check_policy(const struct rg_policy *policy)
{
	if (!rg_policy_find_dhcp_rule(policy))
		return rg_set_error(
			-EINVAL,
			"the node needs a DHCP rule to get an address; add \"infrastructure: [{service: dhcp}]\"");
	if (!policy->log)
		return rg_set_error(
			-EINVAL,
			"the node needs a log to prove its release; add \"log: URL\"");
	for (size_t i = 0; i < policy->tool_count; i++)
		if (policy->tools[i].credential.secret &&
		    !policy->operators.count)
			return rg_set_error(
				-EINVAL,
				"tool %s needs a secret, which only an operator can send; add \"operators\"",
				policy->tools[i].name);
	return 0;
}

static int add_policy(struct build *build, struct tree *initramfs)
{
	int ret = rg_policy_load(build->policy_file, &build->policy);

	if (ret)
		return ret;
	if (check_policy(build->policy))
		return rg_prefix_error(-EINVAL, "%s", build->policy_file);
	ret = tree_put_bytes(initramfs, RG_LAYOUT_POLICY, 0644,
			     rg_buf_to_span(&build->policy->canonical));
	if (ret)
		return ret;
	return tree_put_bytes(
		initramfs, RG_LAYOUT_DHCP_CGROUP, 0644,
		rg_span_from_str(
			rg_policy_find_dhcp_rule(build->policy)->cgroup));
}

/*
 * Create the directory @path. No component may be a symbolic link: init would
 * follow it and mount at another path.
 */
static int add_mount_point(struct tree *tree, const char *path)
{
	const struct node *node;

	for (const char *end = path; *end;) {
		rg_autofree char *prefix = NULL;

		end = strchrnul(end + 1, '/');
		prefix = rg_asprintf("%.*s", (int)(end - path), path);
		node = tree_find_nofollow(tree, prefix);
		if (node && !S_ISDIR(node->attributes.mode))
			return rg_set_error(
				-ENOTDIR,
				"%s is mounted over, so %s must be a directory in the root",
				path, prefix);
	}
	return tree_put_directory(tree, path);
}

/* init and the sandboxes mount over all of these. */
static int add_mount_points(const struct build *build, struct tree *initramfs,
			    struct tree *root)
{
	int ret = tree_put_directory(initramfs, RG_LAYOUT_NEW_ROOT);

	if (!ret)
		ret = tree_put_bytes(root, "/etc/resolv.conf", 0644,
				     RG_SPAN("", 0));
	if (!ret)
		ret = tree_put_bytes(root, "/etc/hosts", 0644,
				     rg_span_from_str(HOSTS));

	for (size_t i = 0; !ret && i < ARRAY_SIZE(mount_points); i++)
		ret = add_mount_point(initramfs, mount_points[i]) ?:
			      add_mount_point(root, mount_points[i]);
	for (size_t i = 1; !ret && i < build->volume_count; i++)
		ret = add_mount_point(root, build->volumes[i].mount);
	return ret;
}

static int build_partition(struct build *build, size_t index,
			   const struct tree *tree)
{
	const struct scratch *image = &build->images[index];
	struct rg_volume *volume = &build->volumes[index];
	automap struct rg_span bytes = { 0 };
	int ret = squashfs_write(tree, image, volume->mount);

	ret = ret ?: verity_append(image, volume);
	ret = ret ?: extent_map(scratch_get_extent(image), &bytes);
	if (ret)
		return ret;
	return models_check(build->policy, build->volumes, build->volume_count,
			    index, bytes);
}

static bool has_regular_file(const struct node *node)
{
	for (size_t i = 0; i < node->child_count; i++)
		if (has_regular_file(node->children[i]))
			return true;
	return S_ISREG(node->attributes.mode);
}

static int build_root(struct build *build, struct tree *initramfs,
		      struct tree *root)
{
	int ret = 0;

	for (size_t i = 0; !ret && i < build->roots.count; i++)
		ret = tree_add_source(root, build->roots.items[i]);
	if (!ret && !has_regular_file(&root->root))
		return rg_set_error(
			-ENOENT,
			"--root %s holds no regular file; name the image or directory that holds the apps",
			build->roots.items[0]);
	ret = ret ?: agent_install(initramfs, root);
	if (!ret && build->policy->metrics)
		ret = agent_install_audit(root);
	ret = ret ?: modules_install(&build->modules, initramfs, root);
	ret = ret ?: add_mount_points(build, initramfs, root);
	return ret ?: build_partition(build, 0, root);
}

static int build_volume(struct build *build, size_t index, struct tree *root)
{
	struct rg_volume *volume = &build->volumes[index];
	autotree struct tree *tree = tree_new();
	int ret = tree_add_source(tree, build->sources[index]);

	ret = ret ?: build_partition(build, index, tree);
	if (ret)
		return ret;
	/* Independent of --withhold, so that both disks have one release. */
	volume->is_data = !withhold_check_volume(build->policy, root, volume,
						 tree, &build->images[index]);
	if (build->is_withheld[index] && !volume->is_data)
		return rg_prefix_error(-EACCES, "cannot withhold %s",
				       volume->mount);
	/* A data volume is noexec, so no command can come from it. */
	if (!volume->is_data)
		tree_mount(root, volume->mount, &tree);
	if (!build->is_withheld[index])
		return 0;
	/* disk_write() omits an empty image; the release still has its hash. */
	return ftruncate(build->images[index].fd, 0) ?
		       scratch_set_write_error() :
		       0;
}

/*
 * Modifies @root to match a sandbox's mounts, so every partition must already
 * be written.
 */
static int check_commands(const struct build *build, struct tree *root)
{
	for (size_t i = 0; i <= ARRAY_SIZE(mount_points); i++) {
		struct tree *empty = tree_new();

		tree_mount(root,
			   i < ARRAY_SIZE(mount_points) ? mount_points[i] :
							  "/var/tmp",
			   &empty);
	}
	return commands_check(build->policy, root);
}

static int format_command_line(const struct build *build, struct rg_buf *line)
{
	rg_buf_append_str(line, BASE_COMMAND_LINE);
	for (size_t i = 0; i < build->volume_count; i++)
		rg_buf_printf(line,
			      " " RG_LAYOUT_VOLUME_WORD "%s,%s,%" PRIu64 "%s",
			      build->volumes[i].mount, build->volumes[i].hash,
			      build->volumes[i].blocks,
			      build->volumes[i].is_data ?
				      "," RG_LAYOUT_DATA_FIELD :
				      "");
	for (size_t i = 0; i < build->kernel_arguments.count; i++)
		rg_buf_printf(line, " %s", build->kernel_arguments.items[i]);
	for (size_t i = 0; i < line->len; i++)
		if (line->data[i] < ' ' || line->data[i] > '~')
			return rg_set_error(
				-EINVAL, "--append takes only printable ASCII");
	if (line->len > COMMAND_LINE_MAX)
		return rg_set_error(
			-E2BIG, "the kernel's command line is over %d bytes",
			COMMAND_LINE_MAX);
	return 0;
}

static int build_disk(struct build *build, uint8_t release[RG_DIGEST_SIZE])
{
	autotree struct tree *initramfs = tree_new();
	autotree struct tree *root = tree_new();
	autoscratch struct scratch uki = scratch_open();
	rg_autobuf struct rg_buf line = { 0 };
	struct uki_inputs inputs = { .stub = build->stub,
				     .kernel = build->kernel,
				     .initramfs = initramfs };
	int ret = add_policy(build, initramfs);

	ret = ret ?: build_root(build, initramfs, root);
	for (size_t i = 1; !ret && i < build->volume_count; i++)
		ret = build_volume(build, i, root);
	ret = ret ?: check_commands(build, root);
	ret = ret ?: format_command_line(build, &line);
	inputs.command_line = rg_buf_to_str(&line);
	ret = ret ?: uki_build(&inputs, &uki);
	ret = ret ?: measure_software(&uki, release);
	if (ret)
		return ret;
	return disk_write(build->disk, &uki, build->volumes, build->images,
			  build->volume_count);
}

int run_build_command(int argc, char **argv)
{
	struct build build = { .stub = DEFAULT_STUB,
			       .volumes[0].mount = "/",
			       .volume_count = 1 };
	uint8_t release[RG_DIGEST_SIZE];
	int ret = parse_options(&build, argc, argv);
	json_t *json;

	if (ret)
		return ret;
	for (size_t i = 0; i < build.volume_count; i++)
		build.images[i] = scratch_open();
	ret = check_paths(&build);
	ret = ret ?: kernel_read_release(build.kernel, build.modules.release);
	if (!ret && build.module_key)
		ret = signer_load(&build.modules.signer, build.module_cert,
				  build.module_key);
	ret = ret ?: build_disk(&build, release);
	rg_policy_free(build.policy);
	signer_free(&build.modules.signer);
	for (size_t i = 0; i < build.volume_count; i++)
		scratch_close(&build.images[i]);
	if (ret)
		return scratch_cli_fail(RG_EXIT_USAGE);

	json = build.json ? json_object() : NULL;
	print_release(json, "software", release);
	if (json)
		rg_cli_print_json(json);
	return RG_EXIT_SUCCESS;
}
