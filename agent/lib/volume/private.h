/* SPDX-License-Identifier: Apache-2.0 */
/* Shared by the checkers of a data volume's file formats. */
#ifndef RELGATE_VOLUME_PRIVATE_H
#define RELGATE_VOLUME_PRIVATE_H

#include <sys/param.h>

#include "volume.h"
#include "lib/base/json_scan.h"

/* For "%.*s": the start of a key or name from an untrusted file. */
#define DATA_NAME_ARG(span) (int)MIN((span).len, 80), (const char *)(span).data

/**
 * rg_data_charge_bytes() - Count bytes against RG_DATA_PARSED_BYTES_MAX.
 * @checker: The volume's state.
 * @byte_count: How many are about to be parsed.
 *
 * Return: 0 or -E2BIG.
 */
int rg_data_charge_bytes(struct rg_data_checker *checker, uint64_t byte_count);

/**
 * rg_data_check_key() - Refuse a metadata key whose value loaders execute.
 * @key: The decoded key.
 *
 * Return: 0 or -EACCES.
 */
int rg_data_check_key(struct rg_span key);

/**
 * rg_data_check_string() - Refuse a template, or embedded JSON that holds code.
 * @checker: The volume's state.
 * @text: A decoded string value.
 *
 * Return: 0, -EACCES or -E2BIG.
 */
int rg_data_check_string(struct rg_data_checker *checker, struct rg_span text);

/**
 * rg_data_check_json_value() - Check one JSON value and its key.
 * @checker: The volume's state.
 * @value: The value.
 *
 * Return: 0, -EACCES or -E2BIG.
 */
int rg_data_check_json_value(struct rg_data_checker *checker,
			     const struct rg_json_value *value);

/**
 * rg_data_check_json() - Check a JSON document.
 * @checker: The volume's state.
 * @content: The whole file.
 *
 * Return: As rg_data_check_file().
 */
int rg_data_check_json(struct rg_data_checker *checker, struct rg_span content);

/**
 * rg_data_check_safetensors() - Check a safetensors file.
 * @checker: The volume's state.
 * @content: The whole file.
 *
 * Return: As rg_data_check_file().
 */
int rg_data_check_safetensors(struct rg_data_checker *checker,
			      struct rg_span content);

/**
 * rg_data_check_gguf() - Check a GGUF file.
 * @checker: The volume's state.
 * @content: The whole file.
 *
 * Return: As rg_data_check_file().
 */
int rg_data_check_gguf(struct rg_data_checker *checker, struct rg_span content);

/**
 * rg_data_check_pem() - Check a PEM file.
 * @checker: The volume's state.
 * @content: The whole file.
 *
 * Return: As rg_data_check_file().
 */
int rg_data_check_pem(struct rg_data_checker *checker, struct rg_span content);

/**
 * rg_data_check_polyglot() - Refuse a file that is also a pickle, ZIP or tar
 *   file.
 * @checker: The volume's state.
 * @content: A file that is valid in its own format.
 *
 * Return: 0, -EACCES or -E2BIG.
 */
int rg_data_check_polyglot(struct rg_data_checker *checker,
			   struct rg_span content);

/**
 * data_load_le() - Read a little-endian integer.
 * @bytes: Need not be aligned.
 * @byte_count: At most 8.
 *
 * Return: The value.
 */
static inline uint64_t data_load_le(const uint8_t *bytes, size_t byte_count)
{
	uint64_t value = 0;

	while (byte_count)
		value = value << 8 | bytes[--byte_count];
	return value;
}

#endif
