// SPDX-License-Identifier: Apache-2.0
/*
 * Checks that the loaded BPF programs are the shipped ones, on the right hooks.
 */
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>

#include "lib/node/ipc.h"

#include "audit.h"

/* A shipped program as bpftool shows it. */
struct loaded_program {
	const json_t *program;
	const json_t *link;
};

static uint32_t get_json_number(const json_t *object, const char *key)
{
	return (uint32_t)json_integer_value(json_object_get(object, key));
}

static const json_t *find_by_id(const json_t *list, json_int_t id)
{
	for (size_t i = 0; i < json_array_size(list); i++)
		if (get_json_number(json_array_get(list, i), "id") == id)
			return json_array_get(list, i);
	return NULL;
}

static bool is_pinned_as(const json_t *object, const char *name)
{
	rg_autofree char *path = rg_asprintf(RG_RECORDER_PINS "/%s", name);
	const json_t *pins = json_object_get(object, "pinned");

	for (size_t i = 0; i < json_array_size(pins); i++)
		if (!strcmp(json_string_value(json_array_get(pins, i)) ?: "",
			    path))
			return true;
	return false;
}

/* Debian 12's bpftool does not show which hook an LSM link is on. */
static bool is_on_hook(const json_t *link,
		       const struct shipped_program *shipped)
{
	rg_autoclose int fd =
		bpf_link_get_fd_by_id(get_json_number(link, "id"));
	struct bpf_link_info info = { 0 };
	uint32_t size = sizeof(info);

	return !bpf_obj_get_info_by_fd(fd, &info, &size) &&
	       info.tracing.attach_type == shipped->attach_type &&
	       info.tracing.target_btf_id == (uint32_t)shipped->hook;
}

static bool is_attached_correctly(const json_t *link,
				  const struct shipped_program *shipped)
{
	struct stat root;

	switch (shipped->type) {
	case BPF_PROG_TYPE_LSM:
	case BPF_PROG_TYPE_TRACING:
		return !strcmp(get_json_text(link, "type"), "tracing") &&
		       is_on_hook(link, shipped);
	case BPF_PROG_TYPE_RAW_TRACEPOINT_WRITABLE:
		return !strcmp(get_json_text(link, "tp_name"),
			       RELGATE_TRACEPOINT);
	default:
		/* A cgroup's id is its inode's number. */
		return !stat(RG_CGROUP_MOUNT, &root) &&
		       get_json_number(link, "cgroup_id") == root.st_ino &&
		       !strcmp(get_json_text(link, "attach_type"),
			       libbpf_bpf_attach_type_str(
				       shipped->attach_type));
	}
}

static int find_loaded_program(const struct system_state *system,
			       const struct shipped_program *shipped,
			       struct loaded_program *out)
{
	int ret = rg_set_error(-ENOENT, "%s is not attached", shipped->name);

	*out = (struct loaded_program){ 0 };
	for (size_t i = 0; i < json_array_size(system->links); i++) {
		const json_t *link = json_array_get(system->links, i);
		const json_t *program = find_by_id(
			system->programs, get_json_number(link, "prog_id"));
		const char *tag = get_json_text(program, "tag");

		if (strcmp(get_json_text(program, "name"), shipped->name) ||
		    !is_attached_correctly(link, shipped))
			continue;
		if (!strcmp(tag, shipped->tags[0]) ||
		    !strcmp(tag, shipped->tags[1])) {
			*out = (struct loaded_program){ program, link };
			return 0;
		}
		ret = rg_set_error(-ESTALE,
				   "%s has the tag %s, and the shipped one %s",
				   shipped->name, tag, shipped->tags[0]);
	}
	return ret;
}

/*
 * Returns the number of shipped guards, or without @select_guards of recorder
 * programs, that are attached; or -ENOENT if one is missing or differs.
 */
static int count_matching_programs(const struct system_state *system,
				   bool select_guards)
{
	struct loaded_program loaded;
	int count = 0;

	for (size_t i = 0; i < system->shipped.count; i++) {
		const struct shipped_program *shipped =
			&system->shipped.programs[i];

		if (is_guard(shipped) != select_guards)
			continue;
		if (rg_recorder_waits_for_seal(shipped->name) &&
		    system->status.state != RELGATE_STATE_SEALED)
			continue;
		if (find_loaded_program(system, shipped, &loaded))
			return -ENOENT;
		count++;
	}
	return count;
}

int check_recorder(const struct system_state *system, struct rg_buf *evidence)
{
	const int count = count_matching_programs(system, false);

	rg_buf_printf(evidence, "the recorder's %d programs as shipped", count);
	return count < 0 ? count : 0;
}

int check_guards(const struct system_state *system, struct rg_buf *evidence)
{
	const int count = count_matching_programs(system, true);

	rg_buf_printf(evidence, "%d guards as shipped", count);
	return count < 0 ? count : 0;
}

int check_tracepoint(const struct system_state *system, struct rg_buf *evidence)
{
	const uint64_t count =
		system->status.counters[RELGATE_COUNTER_RECORDERS];

	if (count != 1)
		return rg_set_error(
			-EBUSY,
			"%" PRIu64
			" programs are on the tracepoint " RELGATE_TRACEPOINT,
			count);
	rg_buf_append_str(evidence, "one program on the tracepoint");
	return 0;
}

int check_ftrace(const struct system_state *system, struct rg_buf *evidence)
{
	rg_autofree char *enabled =
		read_first_line("/proc/sys/kernel/ftrace_enabled");

	if (strcmp(enabled, "1"))
		return rg_set_error(-EINVAL,
				    "ftrace is off, and the guards with it");
	rg_buf_append_str(evidence, "ftrace on");
	return 0;
}

/* A tag does not cover maps: the same code could write to another ring. */
static int check_program_maps(const struct system_state *system,
			      const json_t *program, uint32_t *ring_size)
{
	const json_t *ids = json_object_get(program, "map_ids");

	for (size_t i = 0; i < json_array_size(ids); i++) {
		const json_t *map =
			find_by_id(system->maps,
				   json_integer_value(json_array_get(ids, i)));
		const char *name = get_json_text(map, "name");

		if (!is_pinned_as(map, name))
			return rg_set_error(
				-ESTALE,
				"%s uses a map \"%s\" that is not the pinned one",
				get_json_text(program, "name"), name);
		if (!strcmp(get_json_text(map, "type"), "ringbuf"))
			*ring_size = get_json_number(map, "max_entries");
	}
	return 0;
}

/*
 * This check and check_pins() skip a missing program, which check_recorder() or
 * check_guards() reports.
 */
int check_maps(const struct system_state *system, struct rg_buf *evidence)
{
	uint32_t ring_size = 0;
	struct loaded_program loaded;

	for (size_t i = 0; i < system->shipped.count; i++)
		if (!find_loaded_program(system, &system->shipped.programs[i],
					 &loaded) &&
		    check_program_maps(system, loaded.program, &ring_size))
			return -ESTALE;
	rg_buf_printf(evidence, "a ring of %u KiB", ring_size >> 10);
	return 0;
}

int check_pins(const struct system_state *system, struct rg_buf *evidence)
{
	struct loaded_program loaded;

	for (size_t i = 0; i < system->shipped.count; i++) {
		const struct shipped_program *shipped =
			&system->shipped.programs[i];

		if (!find_loaded_program(system, shipped, &loaded) &&
		    !is_pinned_as(loaded.link, shipped->name))
			return rg_set_error(
				-ENOENT,
				"%s is not pinned, and goes with the process that holds it",
				shipped->name);
	}
	rg_buf_printf(evidence, "links pinned; the agent is %s",
		      system->status.monitor_pid ? "running" : "not running");
	return 0;
}

static bool is_shipped_program(const struct system_state *system,
			       const json_t *program)
{
	struct loaded_program loaded;

	for (size_t i = 0; i < system->shipped.count; i++)
		if (!find_loaded_program(system, &system->shipped.programs[i],
					 &loaded) &&
		    loaded.program == program)
			return true;
	return false;
}

static bool has_allowed_type(const json_t *program)
{
	for (enum bpf_prog_type type = 0; libbpf_bpf_prog_type_str(type);
	     type++)
		if (!strcmp(libbpf_bpf_prog_type_str(type),
			    get_json_text(program, "type")))
			return rg_seal_tolerates(type);
	return false;
}

int check_foreign_bpf(const struct system_state *system,
		      struct rg_buf *evidence)
{
	for (size_t i = 0; i < json_array_size(system->programs); i++) {
		const json_t *program = json_array_get(system->programs, i);

		if (!has_allowed_type(program) &&
		    !is_shipped_program(system, program))
			return rg_set_error(
				-EBUSY,
				"BPF program %u (%s) could redirect packets or read memory",
				get_json_number(program, "id"),
				get_json_text(program, "name"));
	}
	rg_buf_append_str(evidence, "no foreign tracer");
	return 0;
}
