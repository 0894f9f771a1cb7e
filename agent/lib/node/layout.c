// SPDX-License-Identifier: Apache-2.0
/* Parses and validates the volumes on a kernel command line. */
#include <string.h>

#include "lib/fs/file.h"
#include "layout.h"
#include "lib/base/text.h"

#define BLOCKS_MAX (UINT64_C(1) << 40)
#define MOUNT_CHARACTERS \
	"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789/._-"

int rg_layout_check_mount(const struct rg_volume *volumes, size_t count,
			  const char *mount)
{
	const size_t len = strspn(mount, MOUNT_CHARACTERS);

	if (*mount != '/' || mount[len] || len > RG_LAYOUT_MOUNT_MAX ||
	    mount[len - 1] == '/' || strstr(mount, "//") || strstr(mount, "/."))
		return rg_set_error(
			-EINVAL,
			"a volume's mount must be a plain path such as /models, of at most %d letters, digits and \"/._-\"",
			RG_LAYOUT_MOUNT_MAX);
	for (size_t i = 1; i < count; i++)
		if (rg_path_is_within(mount, volumes[i].mount) ||
		    rg_path_is_within(volumes[i].mount, mount))
			return rg_set_error(-EINVAL,
					    "the volume %s overlaps %s", mount,
					    volumes[i].mount);
	return 0;
}

static int parse_volume(char *fields, struct rg_volume *volume)
{
	const char *mount = strsep(&fields, ",");
	const char *hash = strsep(&fields, ",");
	const char *blocks = strsep(&fields, ",");

	if (!blocks || *mount != '/' || strlen(mount) > RG_LAYOUT_MOUNT_MAX ||
	    strlen(hash) != sizeof(volume->hash) - 1 ||
	    hash[strspn(hash, "0123456789abcdef")] ||
	    rg_parse_uint(rg_span_from_str(blocks), BLOCKS_MAX,
			  &volume->blocks) ||
	    (fields && strcmp(fields, RG_LAYOUT_DATA_FIELD)))
		return rg_set_error(-EINVAL,
				    "the command line has a malformed volume");
	volume->is_data = fields != NULL;
	memcpy(volume->mount, mount, strlen(mount) + 1);
	memcpy(volume->hash, hash, sizeof(volume->hash));
	return 0;
}

int rg_layout_parse_volumes(const char *command_line,
			    struct rg_volume volumes[RG_LAYOUT_VOLUMES_MAX])
{
	const size_t prefix_length = strlen(RG_LAYOUT_VOLUME_WORD);
	rg_autofree char *copy = rg_strdup(command_line);
	char *remaining = copy, *argument;
	int count = 0, ret;

	while ((argument = strsep(&remaining, " \n"))) {
		if (strncmp(argument, RG_LAYOUT_VOLUME_WORD, prefix_length))
			continue;
		if (count == RG_LAYOUT_VOLUMES_MAX)
			return rg_set_error(
				-E2BIG,
				"the command line has more than %d volumes",
				RG_LAYOUT_VOLUMES_MAX);
		ret = parse_volume(argument + prefix_length, &volumes[count]);
		if (!ret && count)
			ret = rg_layout_check_mount(volumes, count,
						    volumes[count].mount);
		if (ret)
			return ret;
		count++;
	}
	if (!count || strcmp(volumes[0].mount, "/"))
		return rg_set_error(-EINVAL,
				    "the command line names no root volume");
	return count;
}
