// SPDX-License-Identifier: Apache-2.0
/* Reading a cgroup's interface files, and destroying a tree of cgroups. */
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cgroup.h"
#include "lib/fs/file.h"

#define FILE_MAX 8192
#define DESTROY_TIMEOUT_SECONDS 30
#define POLL_INTERVAL_US 10000
#define MAX_OPEN_DIRECTORIES 8

int rg_cgroup_reread(int fd, struct rg_buf *out)
{
	const ssize_t len =
		pread(fd, rg_buf_reserve(out, FILE_MAX), FILE_MAX, 0);

	if (len < 0)
		return rg_set_system_error(
			"cannot read a cgroup's file at descriptor %d", fd);
	out->len += len;
	return 0;
}

int rg_cgroup_read(int cgroup, const char *file, struct rg_buf *out)
{
	rg_autoclose int fd = openat(cgroup, file, O_RDONLY | O_CLOEXEC);

	return fd < 0 ? rg_set_system_error("cannot open a cgroup's %s", file) :
			rg_cgroup_reread(fd, out);
}

uint64_t rg_cgroup_parse_key(struct rg_buf *text, const char *key)
{
	const size_t len = strlen(key);

	for (const char *line = rg_buf_to_str(text); line;
	     line = strchr(line, '\n')) {
		line += *line == '\n';
		if (!strncmp(line, key, len) && line[len] == ' ')
			return strtoull(line + len, NULL, 10);
	}
	return 0;
}

/* Returns a positive errno, to be distinguishable from nftw()'s own -1. */
static int remove_directory(const char *path, const struct stat *status,
			    int type, struct FTW *position)
{
	return type == FTW_DP && rmdir(path) && errno != ENOENT ? errno : 0;
}

int rg_cgroup_destroy(const char *path)
{
	const time_t deadline =
		rg_get_monotonic_seconds() + DESTROY_TIMEOUT_SECONDS;
	rg_autofree char *kill_file = NULL;
	int ret;

	if (!rmdir(path) || errno == ENOENT)
		return 0;
	kill_file = rg_asprintf("%s/cgroup.kill", path);
	do {
		ret = rg_file_write_attribute(kill_file, "1");
		if (ret)
			return ret == -ENOENT ? 0 : ret;
		ret = nftw(path, remove_directory, MAX_OPEN_DIRECTORIES,
			   FTW_DEPTH | FTW_PHYS);
		if (!ret)
			return 0;
		if (ret > 0 && ret != EBUSY) {
			errno = ret;
			return rg_set_system_error("cannot remove %s", path);
		}
		usleep(POLL_INTERVAL_US);
	} while (rg_get_monotonic_seconds() < deadline);
	return rg_set_error(-EBUSY, "the processes in %s did not end", path);
}
