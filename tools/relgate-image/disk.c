// SPDX-License-Identifier: Apache-2.0
/* The disk: a GPT, an EFI system partition, and a partition for each volume. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/cli/spawn.h"
#include "lib/fs/file.h"

#include "image.h"

#define SECTOR_SIZE 512
#define ESP_OFFSET MIB
#define ESP_FREE_SPACE (8 * MIB)
/* The GPT's two copies, the EFI system partition and the volumes. */
#define EXTENTS_MAX (3 + RG_LAYOUT_VOLUMES_MAX)
#define GPT_SIGNATURE "EFI PART"
#define BOOT_PROGRAM "::/EFI/BOOT/BOOTX64.EFI"
/* FAT's dates start in 1980. */
#define FIXED_TIME "315532800"

/* A disk being written. */
struct disk {
	off_t end; /* offset of the next partition */
	off_t total_size; /* of @extents */
	struct rg_buf partition_table; /* an sfdisk script */
	uint8_t seed[RG_DIGEST_SIZE]; /* of the UUIDs; rehashed for each */
	struct extent extents[EXTENTS_MAX];
	off_t offsets[EXTENTS_MAX];
	size_t count;
};

/*
 * UUIDs are derived from the UKI's digest, so that the build is reproducible.
 */
static void append_uuid(struct disk *disk)
{
	char hex[2 * RG_DIGEST_SIZE + 1];

	rg_sha256(disk->seed, RG_SPAN_OF(disk->seed));
	rg_format_hex(hex, RG_SPAN_OF(disk->seed));
	rg_buf_printf(&disk->partition_table, "%.8s-%.4s-8%.3s-8%.3s-%.12s\n",
		      hex, hex + 8, hex + 12, hex + 15, hex + 18);
}

static void add_extent(struct disk *disk, struct extent bytes, off_t start)
{
	disk->extents[disk->count] = bytes;
	disk->offsets[disk->count++] = start;
	disk->total_size += bytes.size;
}

static void add_partition(struct disk *disk, const struct scratch *image,
			  char type, const char *name)
{
	const struct extent bytes = scratch_get_extent(image);

	rg_buf_printf(&disk->partition_table,
		      "start=%jd,size=%jd,type=%c,name=%s,uuid=",
		      (intmax_t)disk->end / SECTOR_SIZE,
		      (intmax_t)bytes.size / SECTOR_SIZE, type, name);
	append_uuid(disk);
	add_extent(disk, bytes, disk->end);
	disk->end += roundup(bytes.size, MIB);
}

static int build_esp(const struct scratch *esp, const struct scratch *uki)
{
	int ret = scratch_reserve(esp, roundup(scratch_get_size(uki), MIB) +
					       ESP_FREE_SPACE);

	ret = ret   ?:
		      run_quietly(
			      RG_ARGV("mkfs.vfat", "--invariant", esp->path));
	setenv("SOURCE_DATE_EPOCH", FIXED_TIME, 1);
	if (!ret)
		ret = run_quietly(RG_ARGV("mmd", "-i", esp->path, "::/EFI",
					  "::/EFI/BOOT"));
	if (!ret)
		ret = run_quietly(RG_ARGV("mcopy", "-i", esp->path, uki->path,
					  BOOT_PROGRAM));
	unsetenv("SOURCE_DATE_EPOCH");
	return ret;
}

/*
 * Run sfdisk on @blank, a sparse file of the size of the disk, and add both
 * copies of its GPT as extents. Only this process writes the output file.
 */
static int add_partition_table(struct disk *disk, const struct scratch *blank)
{
	autoscratch struct scratch script = scratch_open();
	const int ret =
		scratch_write(&script, rg_buf_to_span(&disk->partition_table));
	pid_t child;

	if (ret)
		return ret;
	/* The last megabyte holds the GPT's second copy. */
	if (lseek(script.fd, 0, SEEK_SET) ||
	    ftruncate(blank->fd, disk->end + MIB))
		return scratch_set_write_error();
	add_extent(disk, (struct extent){ blank->path, 0, ESP_OFFSET }, 0);
	add_extent(disk, (struct extent){ blank->path, disk->end, MIB },
		   disk->end);
	child = rg_spawn(RG_ARGV("sfdisk", "--quiet", "--no-reread",
				 "--no-tell-kernel", "--", blank->path),
			 script.fd, STDERR_FILENO);
	return child < 0 ?
		       child :
		       scratch_check_free_space(blank,
						rg_spawn_wait(child, "sfdisk"));
}

static int write_extents(int fd, const void *data)
{
	const struct disk *disk = data;
	rg_autoprogress struct rg_progress progress =
		rg_progress_start(disk->total_size, "Writing the disk");
	int ret = 0;

	for (size_t i = 0; !ret && i < disk->count; i++)
		ret = extent_copy(disk->extents[i], fd, disk->offsets[i],
				  &progress);
	return ret;
}

int disk_write(const char *path, const struct scratch *uki,
	       const struct rg_volume *volumes, const struct scratch *images,
	       size_t count)
{
	autoscratch struct scratch blank = scratch_open();
	autoscratch struct scratch esp = scratch_open();
	struct disk disk = { .end = ESP_OFFSET };
	automap struct rg_span bytes = { 0 };
	int ret = extent_map(scratch_get_extent(uki), &bytes);

	ret = ret ?: build_esp(&esp, uki);
	if (ret)
		return ret;
	rg_sha256(disk.seed, bytes);
	rg_buf_append_str(&disk.partition_table, "label: gpt\nlabel-id: ");
	append_uuid(&disk);
	add_partition(&disk, &esp, 'U', "esp");
	for (size_t i = 0; i < count; i++) {
		rg_autofree char *name =
			rg_asprintf(RG_LAYOUT_PARTITION_NAME, volumes[i].hash);

		if (scratch_get_size(&images[i]))
			add_partition(&disk, &images[i], 'L', name);
	}
	ret = add_partition_table(&disk, &blank);
	rg_buf_free(&disk.partition_table);
	/* A volume may hold a tool's client key, or weights. */
	return ret   ?:
		       rg_file_replace_with_callback(path, write_extents, &disk,
						     0600);
}

static bool has_gpt_signature(const char *path)
{
	rg_autoclose int fd = open(path, O_RDONLY | O_CLOEXEC);
	char signature[sizeof(GPT_SIGNATURE)] = "";

	return fd >= 0 &&
	       pread(fd, signature, sizeof(signature) - 1, SECTOR_SIZE) > 0 &&
	       !strcmp(signature, GPT_SIGNATURE);
}

int disk_check_output_path(const char *path)
{
	struct stat status;

	if (stat(path, &status))
		return rg_file_check_writable(path);
	if (!S_ISREG(status.st_mode) || rg_file_find_stdio_fd(path) >= 0)
		return rg_set_error(
			-EINVAL,
			"%s is not a regular file; build one, then copy it",
			path);
	/* If the user omitted DISK, @path is one of the input files. */
	if (status.st_size && !has_gpt_signature(path))
		return rg_set_error(
			-EEXIST,
			"%s exists and is not a disk image; name the disk last, or remove that file",
			path);
	return rg_file_check_writable(path);
}

int disk_read_uki(const char *path, const struct scratch *uki)
{
	/* Pass a descriptor, since mtools parses options in a file name. */
	rg_autoclose int fd = open(path, O_RDONLY | O_CLOEXEC);
	rg_autofree char *esp =
		rg_asprintf("/dev/stdin@@%jd", (intmax_t)ESP_OFFSET);
	pid_t child;
	int ret;

	if (fd < 0)
		return rg_set_system_error("cannot open the disk");
	child = rg_spawn(RG_ARGV("mcopy", "-i", esp, BOOT_PROGRAM, "-"), fd,
			 uki->fd);
	if (child < 0)
		return child;
	ret = rg_spawn_wait(child, "mcopy");
	if (ret)
		ret = rg_set_error(
			-EINVAL,
			"the file is not a disk from relgate-image build");
	return scratch_check_free_space(uki, ret);
}

int disk_find_volume(const char *path, const struct rg_volume *volume,
		     struct extent *partition)
{
	rg_autofree char *expected_name =
		rg_asprintf(RG_LAYOUT_PARTITION_NAME, volume->hash);
	rg_autobuf struct rg_buf text = { 0 };
	const int ret =
		rg_spawn_run(RG_ARGV("sfdisk", "--json", "--", path), &text);
	json_auto_t *json = json_loads(rg_buf_to_str(&text), 0, NULL);
	json_t *partition_table = json_object_get(json, "partitiontable"),
	       *entry;
	size_t i;

	json_array_foreach(json_object_get(partition_table, "partitions"), i,
			   entry) {
		json_int_t start, size;
		const char *name;

		if (json_unpack(entry, "{s:I,s:I,s:s}", "start", &start, "size",
				&size, "name", &name) ||
		    strcmp(name, expected_name) ||
		    (uint64_t)(start | size) > INT64_MAX / SECTOR_SIZE)
			continue;
		*partition = (struct extent){ path, start * SECTOR_SIZE,
					      size * SECTOR_SIZE };
		return 0;
	}
	if (ret)
		return ret;
	return rg_set_error(-ENOMEDIUM, "no partition holds the volume %s",
			    volume->mount);
}
