// SPDX-License-Identifier: Apache-2.0
/* Loading, pinning and unloading the BPF programs. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>

#include "lib/base/text.h"
#include "lib/crypto/crypto.h"
#include "lib/policy/cgroup_paths.h"

#include <relgate.skel.h>

#include "recorder_pins.h"

/*
 * A symlink whose target is the object's digest. Created last, to mark a
 * complete load.
 */
#define BUILD_PIN RG_RECORDER_PINS "/build"

/* The pin prefix of a loaded program that the seal has yet to attach. */
#define IDLE_PREFIX "idle_"

#define UNLOAD_TIMEOUT_SECONDS 30
#define UNLOAD_POLL_INTERVAL_US 5000

#define auto_skeleton RG_CLEANUP(destroy_skeleton)

/* libbpf's first warning, which names the program or map at fault. */
static char libbpf_warning[256];

static void destroy_skeleton(struct relgate_bpf **skeleton)
{
	relgate_bpf__destroy(*skeleton);
}

struct rg_span rg_recorder_get_object(void)
{
	size_t size;
	const void *bytes = relgate_bpf__elf_bytes(&size);

	return RG_SPAN(bytes, size);
}

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

bool rg_recorder_waits_for_seal(const char *program)
{
	return starts_with(program, "rg_seal_");
}

static char *format_pin_name(const char *program)
{
	return rg_asprintf(
		"%s%s", rg_recorder_waits_for_seal(program) ? IDLE_PREFIX : "",
		program);
}

static char *format_object_digest(void)
{
	uint8_t digest[RG_DIGEST_SIZE];

	rg_sha256(digest, rg_recorder_get_object());
	return rg_strdup(RG_HEX(digest));
}

int recorder_pin_open(const char *name)
{
	rg_autofree char *path = rg_asprintf(RG_RECORDER_PINS "/%s", name);
	const int fd = bpf_obj_get(path);

	return fd < 0 ? rg_set_system_error("cannot open %s", path) : fd;
}

static int read_program_id(int fd, const char *pin, uint32_t *id)
{
	union {
		struct bpf_prog_info program;
		struct bpf_link_info link;
	} info = { 0 };
	const bool is_program = starts_with(pin, IDLE_PREFIX);
	uint32_t size = is_program ? sizeof(info.program) : sizeof(info.link);

	if (bpf_obj_get_info_by_fd(fd, &info, &size))
		return rg_set_system_error("cannot examine %s", pin);
	*id = is_program ? info.program.id : info.link.prog_id;
	if (!is_program && info.link.type == BPF_LINK_TYPE_CGROUP &&
	    !info.link.cgroup.cgroup_id)
		return rg_set_error(-ENOLINK, "%s has been detached", pin);
	return 0;
}

static int add_link(struct recorder_links *links, const char *name)
{
	struct recorder_link *link = &links->entries[links->count];
	rg_autofree char *pin = format_pin_name(name);

	link->fd = recorder_pin_open(pin);
	if (link->fd < 0)
		return link->fd;
	links->count++;
	snprintf(link->name, sizeof(link->name), "%s", name);
	return read_program_id(link->fd, pin, &link->program_id);
}

int recorder_links_open(struct recorder_links *links)
{
	auto_skeleton struct relgate_bpf *skeleton = relgate_bpf__open();
	rg_autofree char *digest = format_object_digest();
	char pinned_digest[NAME_MAX] = { 0 };
	struct bpf_program *program;
	struct bpf_map *map;

	links->count = 0;
	if (!skeleton)
		return rg_set_system_error("cannot read the BPF object");
	if (readlink(BUILD_PIN, pinned_digest, sizeof(pinned_digest) - 1) < 0)
		return rg_set_system_error("the recorder is not loaded");
	if (strcmp(pinned_digest, digest))
		return rg_set_error(
			-ESTALE, "pinned BPF object digest is %s, expected %s",
			pinned_digest, digest);
	bpf_object__for_each_map(map, skeleton->obj) {
		rg_autoclose int fd = recorder_pin_open(bpf_map__name(map));

		if (fd < 0)
			return fd;
	}
	bpf_object__for_each_program(program, skeleton->obj) {
		const int ret = add_link(links, bpf_program__name(program));

		if (ret)
			return ret;
	}
	return 0;
}

void recorder_links_close(struct recorder_links *links)
{
	while (links->count)
		close(links->entries[--links->count].fd);
}

static int save_libbpf_warning(enum libbpf_print_level level,
			       const char *format, va_list arguments)
	RG_PRINTF(2, 0);

static int save_libbpf_warning(enum libbpf_print_level level,
			       const char *format, va_list arguments)
{
	if (level == LIBBPF_WARN && !libbpf_warning[0])
		vsnprintf(libbpf_warning, sizeof(libbpf_warning), format,
			  arguments);
	return 0;
}

static int fail_with_warning(const char *action)
{
	return rg_set_system_error("cannot %s (%.*s)", action,
				   (int)strcspn(libbpf_warning, "\n"),
				   libbpf_warning);
}

static int pin_object(int fd, const char *name)
{
	rg_autofree char *path = rg_asprintf(RG_RECORDER_PINS "/%s", name);

	return bpf_obj_pin(fd, path) ?
		       rg_set_system_error("cannot pin %s", path) :
		       0;
}

int recorder_links_attach(struct recorder_links *links)
{
	for (size_t i = 0; i < links->count; i++) {
		struct recorder_link *link = &links->entries[i];
		int fd;

		if (!rg_recorder_waits_for_seal(link->name))
			continue;
		fd = bpf_raw_tracepoint_open(NULL, link->fd);
		if (fd < 0)
			return rg_set_system_error("cannot attach %s",
						   link->name);
		close(link->fd);
		link->fd = fd;
	}
	return 0;
}

int recorder_links_pin(const struct recorder_links *links)
{
	for (size_t i = 0; i < links->count; i++) {
		const struct recorder_link *link = &links->entries[i];
		int ret;

		if (!rg_recorder_waits_for_seal(link->name))
			continue;
		/* An earlier, failed seal may have pinned the same program. */
		ret = pin_object(link->fd, link->name);
		if (ret && ret != -EEXIST)
			return ret;
	}
	return 0;
}

static int pin_maps(const struct relgate_bpf *skeleton)
{
	struct bpf_map *map;

	bpf_object__for_each_map(map, skeleton->obj) {
		const int ret =
			pin_object(bpf_map__fd(map), bpf_map__name(map));

		if (ret)
			return ret;
		/* The seal fills "devices", and front advances "records". */
		if (map != skeleton->maps.devices &&
		    map != skeleton->maps.records &&
		    bpf_map_freeze(bpf_map__fd(map)))
			return rg_set_system_error("cannot freeze %s",
						   bpf_map__name(map));
	}
	return 0;
}

static int attach_program(const struct bpf_program *program, int root_cgroup)
{
	rg_autofree char *name = format_pin_name(bpf_program__name(program));
	struct bpf_link *link;
	int ret;

	if (rg_recorder_waits_for_seal(bpf_program__name(program)))
		return pin_object(bpf_program__fd(program), name);
	if (bpf_program__type(program) == BPF_PROG_TYPE_CGROUP_SOCK_ADDR)
		link = bpf_program__attach_cgroup(program, root_cgroup);
	else
		link = bpf_program__attach(program);
	if (!link && errno == ENOENT)
		return rg_set_error(-ENOENT,
				    "the relgate module is not loaded");
	if (!link)
		return fail_with_warning("attach a BPF program");
	ret = pin_object(bpf_link__fd(link), name);
	bpf_link__destroy(link);
	return ret;
}

/* rg_record comes last: grants need it, and must not precede the guards. */
static int attach_all_programs(const struct relgate_bpf *skeleton)
{
	rg_autoclose int root =
		open(RG_CGROUP_MOUNT, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct bpf_program *program;
	int ret = 0;

	if (root < 0)
		return rg_set_system_error("cannot open " RG_CGROUP_MOUNT);
	bpf_object__for_each_program(program, skeleton->obj)
		if (!ret && program != skeleton->progs.rg_record)
			ret = attach_program(program, root);
	return ret ?: attach_program(skeleton->progs.rg_record, root);
}

static int load_and_pin(uint32_t ring_size)
{
	auto_skeleton struct relgate_bpf *skeleton = relgate_bpf__open();
	rg_autofree char *digest = format_object_digest();
	int ret;

	if (!skeleton ||
	    bpf_map__set_max_entries(skeleton->maps.records, ring_size) ||
	    relgate_bpf__load(skeleton))
		return fail_with_warning("load the BPF programs");
	if (mkdir(RG_RECORDER_PINS, 0700))
		return rg_set_system_error("cannot make " RG_RECORDER_PINS);
	ret = pin_maps(skeleton) ?: attach_all_programs(skeleton);
	if (!ret && symlink(digest, BUILD_PIN))
		return rg_set_system_error("cannot make " BUILD_PIN);
	return ret;
}

int rg_recorder_load_sized(uint32_t ring_size)
{
	RG_CLEANUP(recorder_links_close) struct recorder_links links;
	libbpf_print_fn_t previous_print_function;
	int ret;

	if (!recorder_links_open(&links))
		return 0;
	recorder_links_close(&links);
	ret = rg_recorder_unload();
	if (ret)
		return ret;
	previous_print_function = libbpf_set_print(save_libbpf_warning);
	ret = load_and_pin(ring_size);
	libbpf_set_print(previous_print_function);
	libbpf_warning[0] = '\0';
	return ret;
}

int rg_recorder_load(void)
{
	return rg_recorder_load_sized(RG_RING_DEFAULT);
}

/* The id of the program that a pin holds, or 0. */
static uint32_t get_pinned_program_id(const char *pin)
{
	rg_autoclose int fd = strstr(pin, "rg_") ? recorder_pin_open(pin) : -1;
	uint32_t id = 0;

	if (fd >= 0)
		read_program_id(fd, pin, &id);
	return id;
}

/* An unpinned link is released in the background, and its program after it. */
static int wait_for_program_release(uint32_t program)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + UNLOAD_TIMEOUT_SECONDS;
	uint32_t next;

	do {
		if (bpf_prog_get_next_id(program - 1, &next) || next != program)
			return 0;
		usleep(UNLOAD_POLL_INTERVAL_US);
	} while (rg_get_monotonic_seconds() <= deadline);
	return rg_set_error(
		-EBUSY,
		"BPF program %u is still held: see \"bpftool link\" for by what",
		program);
}

int rg_recorder_unload(void)
{
	DIR *directory = opendir(RG_RECORDER_PINS);
	uint32_t programs[RELGATE_MAX_LINKS];
	const struct dirent *entry;
	size_t count = 0;
	int ret = 0;

	if (!directory)
		return errno == ENOENT ?
			       0 :
			       rg_set_system_error(
				       "cannot open " RG_RECORDER_PINS);
	while (!ret && (entry = readdir(directory))) {
		const uint32_t program = get_pinned_program_id(entry->d_name);

		if (entry->d_type == DT_DIR)
			continue;
		if (program && count < ARRAY_SIZE(programs))
			programs[count++] = program;
		if (unlinkat(dirfd(directory), entry->d_name, 0))
			ret = rg_set_system_error("cannot unpin %s",
						  entry->d_name);
	}
	closedir(directory);
	if (!ret && rmdir(RG_RECORDER_PINS))
		return rg_set_system_error("cannot remove " RG_RECORDER_PINS);
	while (!ret && count)
		ret = wait_for_program_release(programs[--count]);
	return ret;
}
