// SPDX-License-Identifier: Apache-2.0
/* Replaces the node-wide statistics in a sandbox's /proc and /sys. */
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "mounts.h"
#include "statistics.h"

/* Relative to RG_RUNTIME_DIRECTORY. */
#define MASKS "masks"
#define EMPTY_FILE MASKS "/file"
#define EMPTY_DIRECTORY MASKS "/directory"
#define SYSFS_SUBSET MASKS "/sys"

#define KIB 1024

/* One sandbox cannot influence these for another. The rest are masked. */
static const char *const visible_proc_entries[] = {
	"acpi",	       "bus",	    "cmdline",	   "config.gz", "consoles",
	"cpuinfo",     "crypto",    "devices",	   "dma",	"dynamic_debug",
	"execdomains", "fb",	    "filesystems", "iomem",	"ioports",
	"kallsyms",    "key-users", "keys",	   "misc",	"mtrr",
	"partitions",  "swaps",	    "sys",	   "sysvipc",	"tty",
	"version",
};

static const char *const sysctl_counters[] = {
	"/proc/sys/fs/dentry-state", "/proc/sys/fs/file-nr",
	"/proc/sys/fs/inode-nr",     "/proc/sys/fs/inode-state",
	"/proc/sys/kernel/pty/nr",
};

/*
 * These show node-wide counters in every process's directory, where no mount
 * reaches. Their modes belong to the network namespace.
 */
static const char *const network_counters[] = {
	"/proc/net/protocols",	  "/proc/net/sockstat", "/proc/net/sockstat6",
	"/proc/net/softnet_stat", "/proc/net/stat",
};

/* Read by language runtimes and allocators. Relative to /sys. */
static const char *const visible_sysfs_paths[] = {
	"class/net",
	"devices/system/cpu",
	"devices/virtual/net",
	"kernel/mm/transparent_hugepage/enabled",
	"kernel/mm/transparent_hugepage/hpage_pmd_size",
};

static struct proc_mask {
	char *path;
	bool is_directory;
} * proc_masks;
static size_t proc_mask_count;

static uint64_t total_memory;
static long cpu_count;

static void format_loadavg(struct rg_buf *out, const struct sysinfo *info)
{
	rg_buf_append_str(out, "0.00 0.00 0.00 1/1 1\n");
}

static void format_meminfo(struct rg_buf *out, const struct sysinfo *info)
{
	static const char *const zero_fields[] = {
		"Buffers",   "Cached",	 "SwapCached", "Active", "Inactive",
		"SwapTotal", "SwapFree", "Shmem",      "Slab",	 "SReclaimable",
	};

	rg_buf_printf(out, "MemTotal: %lu kB\n", info->totalram / KIB);
	rg_buf_printf(out, "MemFree: %lu kB\n", info->freeram / KIB);
	rg_buf_printf(out, "MemAvailable: %lu kB\n", info->freeram / KIB);
	for (size_t i = 0; i < ARRAY_SIZE(zero_fields); i++)
		rg_buf_printf(out, "%s: 0 kB\n", zero_fields[i]);
}

/* Programs count its lines to learn the number of CPUs. */
static void format_stat(struct rg_buf *out, const struct sysinfo *info)
{
	static const char times[] = "0 0 0 0 0 0 0 0 0 0";

	rg_buf_printf(out, "cpu  %s\n", times);
	for (long cpu = 0; cpu < cpu_count; cpu++)
		rg_buf_printf(out, "cpu%ld %s\n", cpu, times);
	rg_buf_printf(out,
		      "intr 0\nctxt 0\nbtime %ld\nprocesses 1\n"
		      "procs_running 1\nprocs_blocked 0\nsoftirq 0\n",
		      time(NULL) - info->uptime);
}

/* The second field is the node's idle time. */
static void format_uptime(struct rg_buf *out, const struct sysinfo *info)
{
	rg_buf_printf(out, "%ld.00 0.00\n", info->uptime);
}

static void format_vmstat(struct rg_buf *out, const struct sysinfo *info)
{
	rg_buf_append_str(out, "pgpgin 0\npgpgout 0\npswpin 0\npswpout 0\n");
}

/* Programs fail if these are empty. */
static const struct proc_substitute {
	const char *path;
	void (*format)(struct rg_buf *out, const struct sysinfo *info);
} proc_substitutes[] = {
	{ "/proc/loadavg", format_loadavg },
	{ "/proc/meminfo", format_meminfo },
	{ "/proc/stat", format_stat },
	{ "/proc/uptime", format_uptime },
	{ "/proc/vmstat", format_vmstat },
};

static bool needs_empty_mask(const char *path)
{
	const char *name = strrchr(path, '/') + 1;

	for (size_t i = 0; i < ARRAY_SIZE(visible_proc_entries); i++)
		if (!strcmp(name, visible_proc_entries[i]))
			return false;
	for (size_t i = 0; i < ARRAY_SIZE(proc_substitutes); i++)
		if (!strcmp(path, proc_substitutes[i].path))
			return false;
	return true;
}

/* Skips symbolic links, which point into /proc/self, and root-only entries. */
static void add_proc_mask(const char *path)
{
	struct stat file;

	if (lstat(path, &file) || S_ISLNK(file.st_mode) ||
	    !(file.st_mode & S_IROTH))
		return;
	proc_masks = rg_realloc_array(proc_masks, proc_mask_count + 1,
				      sizeof(*proc_masks));
	proc_masks[proc_mask_count++] =
		(struct proc_mask){ rg_strdup(path), S_ISDIR(file.st_mode) };
}

/* The seal restarts the monitor, and no module adds an entry after that. */
int statistics_init(void)
{
	RG_CLEANUP(globfree) glob_t entries = { 0 };

	total_memory = (uint64_t)get_phys_pages() * getpagesize();
	cpu_count = get_nprocs();
	if (glob("/proc/[!0-9]*", GLOB_ERR, NULL, &entries))
		return rg_set_error(-EIO, "cannot list /proc");
	for (size_t i = 0; i < entries.gl_pathc; i++)
		if (needs_empty_mask(entries.gl_pathv[i]))
			add_proc_mask(entries.gl_pathv[i]);
	for (size_t i = 0; i < ARRAY_SIZE(sysctl_counters); i++)
		add_proc_mask(sysctl_counters[i]);
	return 0;
}

struct sysinfo statistics_get_sysinfo(void)
{
	struct timespec uptime;

	clock_gettime(CLOCK_BOOTTIME, &uptime);
	return (struct sysinfo){
		.uptime = uptime.tv_sec + 1,
		.totalram = total_memory,
		.freeram = total_memory,
		.procs = 1,
		.mem_unit = 1,
	};
}

static int mount_substitute(const struct proc_substitute *substitute,
			    const struct sysinfo *info)
{
	rg_autofree char *source =
		rg_asprintf(MASKS "%s", strrchr(substitute->path, '/'));
	rg_autobuf struct rg_buf contents = { 0 };
	int ret;

	substitute->format(&contents, info);
	ret = sandbox_create_file(source, rg_buf_to_span(&contents));
	return ret ?: sandbox_bind_mount(source, substitute->path);
}

static int mask_procfs(void)
{
	const struct sysinfo info = statistics_get_sysinfo();
	int ret = sandbox_create_file(EMPTY_FILE, RG_SPAN("", 0));

	ret = ret ?: rg_create_directory(EMPTY_DIRECTORY, 0755);
	for (size_t i = 0; !ret && i < proc_mask_count; i++)
		ret = sandbox_bind_mount(proc_masks[i].is_directory ?
						 EMPTY_DIRECTORY :
						 EMPTY_FILE,
					 proc_masks[i].path);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(proc_substitutes); i++)
		ret = mount_substitute(&proc_substitutes[i], &info);
	for (size_t i = 0; !ret && i < ARRAY_SIZE(network_counters); i++)
		if (chmod(network_counters[i], 0) && errno != ENOENT)
			ret = rg_set_system_error(
				"cannot change the mode of %s",
				network_counters[i]);
	return ret;
}

/* The working directory is the root of sysfs, which SYSFS_SUBSET now covers. */
static int expose_sysfs_path(const char *path)
{
	rg_autofree char *target = rg_asprintf("/sys/%s", path);
	rg_autofree char *parent = rg_strdup(target);
	struct stat file;
	int ret;

	if (stat(path, &file))
		return 0;
	if (S_ISDIR(file.st_mode))
		ret = rg_create_directory(target, 0755);
	else
		ret = rg_create_directory(dirname(parent), 0755) ?:
			      sandbox_create_file(target, RG_SPAN("", 0));
	return ret ?: sandbox_bind_mount(path, target);
}

static int mask_sysfs(void)
{
	int ret = rg_create_directory(SYSFS_SUBSET, 0755);

	if (!ret && chdir("/sys"))
		return rg_set_system_error("cannot enter /sys");
	ret = ret   ?:
		      sandbox_bind_mount(RG_RUNTIME_DIRECTORY "/" SYSFS_SUBSET,
					 "/sys");
	for (size_t i = 0; !ret && i < ARRAY_SIZE(visible_sysfs_paths); i++)
		ret = expose_sysfs_path(visible_sysfs_paths[i]);
	if (!ret && chdir(RG_RUNTIME_DIRECTORY))
		return rg_set_system_error(
			"cannot enter " RG_RUNTIME_DIRECTORY);
	return ret;
}

int statistics_mask(void)
{
	const int ret = rg_create_directory(MASKS, 0755) ?: mask_procfs();

	return ret ?: mask_sysfs();
}
