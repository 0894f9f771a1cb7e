// SPDX-License-Identifier: Apache-2.0
/*
 * Reads the system state from the module and bpftool. The agent is never
 * queried, because it is a subject of the audit.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "audit.h"

#define LINE_SIZE_MAX 65536

char *read_first_line(const char *path)
{
	rg_autobuf struct rg_buf text = { 0 };

	if (rg_file_read(path, LINE_SIZE_MAX, &text))
		return rg_strdup("");
	return rg_span_dup(RG_SPAN(rg_buf_to_str(&text),
				   strcspn(rg_buf_to_str(&text), "\n")));
}

char *read_process_cgroup(pid_t pid)
{
	rg_autofree char *path = rg_asprintf("/proc/%d/cgroup", pid);
	rg_autobuf struct rg_buf text = { 0 };
	const char *line;

	/* Any version 1 hierarchies come first. */
	rg_buf_append_str(&text, "\n");
	if (rg_file_read(path, LINE_SIZE_MAX, &text))
		return rg_strdup("");
	line = strstr(rg_buf_to_str(&text), "\n0::");
	line = line ? line + strlen("\n0::") : "";
	return rg_span_dup(RG_SPAN(line, strcspn(line, "\n")));
}

const char *get_json_text(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key)) ?: "";
}

static int run_bpftool_show(const char *kind, json_t **list)
{
	rg_autobuf struct rg_buf text = { 0 };
	json_error_t error;
	const int ret = rg_spawn_run(RG_ARGV("bpftool", "--json", "--bpffs",
					     "--nomount", kind, "show"),
				     &text);

	if (ret)
		return ret;
	*list = json_loads(rg_buf_to_str(&text), 0, &error);
	if (!json_is_array(*list))
		return rg_set_error(-EPROTO,
				    "\"bpftool %s show\" gave no list: %s",
				    kind, error.text);
	return 0;
}

/* The PATH of cron and su lacks the sbin directories, where bpftool is. */
static void extend_path(void)
{
	rg_autofree char *path =
		rg_asprintf("%s:/usr/sbin:/sbin", getenv("PATH") ?: "/usr/bin");

	setenv("PATH", path, true);
}

int system_state_read(struct system_state *system)
{
	int ret;

	if (geteuid())
		return rg_set_error(-EPERM, "only root can list BPF programs");
	ret = rg_gate_open(&system->gate);
	if (ret)
		return ret == -ENOENT ? 0 : ret;
	extend_path();
	ret = shipped_read(&system->shipped);
	ret = ret ?: run_bpftool_show("link", &system->links);
	ret = ret ?: run_bpftool_show("prog", &system->programs);
	ret = ret ?: run_bpftool_show("map", &system->maps);
	return ret ?: rg_gate_get_status(system->gate, &system->status);
}

void system_state_free(struct system_state *system)
{
	rg_gate_close(system->gate);
	json_decref(system->programs);
	json_decref(system->links);
	json_decref(system->maps);
}
