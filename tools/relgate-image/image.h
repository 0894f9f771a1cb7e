/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The components of a node image, and the subcommands that build and read one.
 */
#ifndef IMAGE_IMAGE_H
#define IMAGE_IMAGE_H

#include "lib/cli/cli.h"
#include "lib/evidence/pcr.h"
#include "lib/node/layout.h"
#include "lib/policy/policy.h"

#include "signer.h"
#include "tree.h"

#define KERNEL_RELEASE_SIZE 65

/**
 * run_build_command() - build a disk image
 * @argc: length of @argv
 * @argv: the subcommand's arguments
 *
 * Return: RG_EXIT_SUCCESS, or RG_EXIT_USAGE after any error.
 */
int run_build_command(int argc, char **argv);

/**
 * run_measure_command() - print software and firmware releases
 * @argc: length of @argv
 * @argv: the subcommand's arguments
 *
 * Return: RG_EXIT_SUCCESS; RG_EXIT_FAILURE if a volume or model fails
 * verification; RG_EXIT_USAGE after any other error.
 */
int run_measure_command(int argc, char **argv);

/**
 * run_enrol_command() - certify a TPM's attestation key and log it
 * @argc: length of @argv
 * @argv: the subcommand's arguments
 *
 * Return: RG_EXIT_SUCCESS; RG_EXIT_FAILURE after any error in verifying the
 * endorsement or issuing the certificate; RG_EXIT_USAGE after any other error.
 */
int run_enrol_command(int argc, char **argv);

/* A repeatable option's values. */
struct string_list {
	const char *items[64];
	size_t count;
};

/**
 * string_list_add() - append an option's value
 * @list: the list
 * @value: borrowed, not copied
 *
 * Return: RG_EXIT_SUCCESS, or RG_EXIT_USAGE with a message if @list is full.
 */
int string_list_add(struct string_list *list, const char *value);

/**
 * print_release() - print KIND:HEX, the form that relgate-log accepts
 * @json: if not NULL, the release is added to this object instead
 * @kind: "software" or "firmware"
 * @release: the digest
 */
void print_release(json_t *json, const char *kind,
		   const uint8_t release[RG_DIGEST_SIZE]);

/**
 * run_quietly() - run a program and discard its output
 * @argv: NULL-terminated arguments
 *
 * Return: as rg_spawn_run().
 */
int run_quietly(const char *const *argv);

/**
 * run_with_output_file() - run a program that writes a scratch file
 * @output: the file, whose path is in @argv
 * @argv: NULL-terminated arguments
 *
 * Return: as run_quietly(), or an error of scratch_check_free_space().
 */
int run_with_output_file(const struct scratch *output, const char *const *argv);

/**
 * measure_software() - compute the software release of a node
 * @uki: the unified kernel image that the node boots
 * @release: receives the digest
 *
 * Return: 0, or a negative errno if @uki or its policy is invalid.
 */
int measure_software(const struct scratch *uki,
		     uint8_t release[RG_DIGEST_SIZE]);

/**
 * agent_install() - add init, the agent and the agent's libraries
 * @initramfs: receives /init
 * @root: receives RG_LAYOUT_AGENT
 *
 * Return: 0; -EEXIST if @root already has RG_LAYOUT_AGENT; or another negative
 * errno.
 */
int agent_install(struct tree *initramfs, struct tree *root);

/**
 * agent_install_audit() - add relgate-audit and bpftool
 * @root: the root of a node whose policy has a metrics port
 *
 * Return: 0 or a negative errno.
 */
int agent_install_audit(struct tree *root);

/* The kernel modules that a node loads, each given by name or by path. */
struct modules {
	const char *directory;
	char release[KERNEL_RELEASE_SIZE];
	struct string_list early; /* --boot-module: loaded from the initramfs */
	struct string_list late; /* --module: loaded from the root */
	struct signer signer; /* signer.key is NULL without --module-key */
};

/**
 * modules_install() - add kernel modules, each after its dependencies
 * @modules: the requested modules
 * @initramfs: receives the drivers that mount the root, and @modules->early
 * @root: receives virtio_net, @modules->late and relgate
 *
 * Return: 0; -ENOENT for an unknown module; -ENOEXEC for a file that is not a
 * module for this kernel; or another negative errno.
 */
int modules_install(const struct modules *modules, struct tree *initramfs,
		    struct tree *root);

/**
 * verity_append() - append a dm-verity hash tree to a file system
 * @image: the file system, which becomes the partition
 * @volume: its hash and blocks are set
 *
 * Return: 0 or a negative errno.
 */
int verity_append(const struct scratch *image, struct rg_volume *volume);

/**
 * verity_check() - verify a partition's data and hash tree
 * @partition: the partition's bytes
 * @volume: the expected root hash and number of data blocks
 *
 * Return: 0 or -EACCES.
 */
int verity_check(struct rg_span partition, const struct rg_volume *volume);

/**
 * models_check() - verify the digest of each model on one volume
 * @policy: declares the models
 * @volumes: all volumes, the root first
 * @count: length of @volumes
 * @index: the volume to check
 * @partition: its bytes, which must already match its verity hash
 *
 * Return: 0 or -EACCES.
 */
int models_check(const struct rg_policy *policy,
		 const struct rg_volume *volumes, size_t count, size_t index,
		 struct rg_span partition);

/**
 * models_list_on_volume() - list the models below a mount point
 * @policy: declares the models
 * @mount: the mount point
 * @names: a JSON array; receives "the model PATH" for each
 */
void models_list_on_volume(const struct rg_policy *policy, const char *mount,
			   json_t *names);

/**
 * withhold_check_mount() - Check that a data volume has a declared purpose.
 * @policy: The node's policy.
 * @mount: Where the volume is mounted.
 *
 * Return: 0 if @mount is the secrets directory or holds an app's model; or
 * -EACCES.
 */
int withhold_check_mount(const struct rg_policy *policy, const char *mount);

/**
 * withhold_check_volume() - Predict whether init would accept a data volume.
 * @policy: The node's policy.
 * @root: The root's files.
 * @volume: The volume.
 * @files: Its files.
 * @image: The squashfs that was written from @files.
 *
 * Return: 0, or an error whose message names the file, the reason and the fix.
 */
int withhold_check_volume(const struct rg_policy *policy, struct tree *root,
			  const struct rg_volume *volume, struct tree *files,
			  const struct scratch *image);

/**
 * commands_check() - Check that each app's command can be executed.
 * @policy: The node's policy.
 * @root: The files that a sandbox sees, volumes included.
 *
 * Return: 0, or an error whose message names the app and the cause.
 */
int commands_check(const struct rg_policy *policy, struct tree *root);

/* The inputs of a unified kernel image (UKI). @stub and @kernel are paths. */
struct uki_inputs {
	const char *stub;
	const char *kernel;
	const char *command_line;
	const struct tree *initramfs;
};

/**
 * kernel_read_release() - read the string that "uname -r" will print
 * @path: an x86 kernel image
 * @release: receives the string
 *
 * Return: 0; -ENOEXEC if @path is not a kernel; or a file error.
 */
int kernel_read_release(const char *path, char release[KERNEL_RELEASE_SIZE]);

/**
 * uki_build() - build a unified kernel image
 * @inputs: its contents
 * @uki: receives the image
 *
 * Return: 0; -ENOEXEC for an unsupported stub; or another negative errno.
 */
int uki_build(const struct uki_inputs *inputs, const struct scratch *uki);

/**
 * uki_predict_pcrs() - extend PCRs as the firmware, stub and kernel will
 * @uki: a unified kernel image
 * @bank: a SHA-256 bank, which the caller has reset
 *
 * Return: 0; -ENOEXEC if @uki is invalid or has an unsupported stub; -ENOENT if
 * a section is missing.
 */
int uki_predict_pcrs(struct rg_span uki, struct rg_bank *bank);

/**
 * pe_find_section() - find a section of a PE32+ file
 * @image: the file
 * @name: such as ".initrd"
 * @bytes: set to the section within @image, without padding
 *
 * Return: 0; -ENOEXEC if @image is invalid; or -ENOENT.
 */
int pe_find_section(struct rg_span image, const char *name,
		    struct rg_span *bytes);

/**
 * pe_compute_digest() - compute the Authenticode digest
 * @image: a PE32+ file
 * @digest: receives the SHA-256 digest, which is what firmware measures
 *
 * Return: 0 or -ENOEXEC.
 */
int pe_compute_digest(struct rg_span image, uint8_t digest[RG_DIGEST_SIZE]);

/**
 * pe_get_image_size() - read the SizeOfImage field
 * @image: a PE32+ file
 * @image_size: receives the address that follows the last section
 *
 * Return: 0 or -ENOEXEC.
 */
int pe_get_image_size(struct rg_span image, uint64_t *image_size);

/**
 * disk_write() - write a GPT disk image, with mode 0600
 * @path: the file to create or replace
 * @uki: the boot program for the EFI system partition
 * @volumes: their hashes name the partitions
 * @images: each volume's partition; an empty one is omitted (withheld)
 * @count: length of @volumes and @images
 *
 * Return: 0 or a negative errno.
 */
int disk_write(const char *path, const struct scratch *uki,
	       const struct rg_volume *volumes, const struct scratch *images,
	       size_t count);

/**
 * disk_check_output_path() - check a path before a disk is built for it
 * @path: the output file
 *
 * Return: 0; -EINVAL if @path is not a regular file; -EEXIST if it holds
 * something other than a disk image; or an error of rg_file_check_writable().
 */
int disk_check_output_path(const char *path);

/**
 * disk_read_uki() - extract the boot program of a disk image
 * @path: the disk image
 * @uki: receives the program
 *
 * Return: 0; -EINVAL if the disk has none; or another negative errno.
 */
int disk_read_uki(const char *path, const struct scratch *uki);

/**
 * disk_find_volume() - locate a volume's partition
 * @path: the disk image; @partition borrows this string
 * @volume: its hash names the partition
 * @partition: receives the location
 *
 * Return: 0; -ENOMEDIUM if there is no such partition; or an error of
 * rg_spawn_run().
 */
int disk_find_volume(const char *path, const struct rg_volume *volume,
		     struct extent *partition);

#endif
