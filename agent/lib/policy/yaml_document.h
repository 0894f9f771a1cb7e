/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Internal to this library: the strict YAML subset of policies and trust files,
 * typed accessors for it, and helpers for their canonical JSON.
 */
#ifndef RELGATE_POLICY_YAML_DOCUMENT_H
#define RELGATE_POLICY_YAML_DOCUMENT_H

#include <jansson.h>

#include "trust.h"

#define RG_YAML_SIZE_MAX (1 << 20)
#define RG_YAML_DEPTH_MAX 16
#define RG_YAML_NODES_MAX 100000
#define RG_YAML_KEY_MAX 128

enum rg_yaml_kind {
	RG_YAML_EMPTY, /* no value, "~" or "null" */
	RG_YAML_TEXT, /* any other scalar: the schema gives it a type */
	RG_YAML_LIST,
	RG_YAML_MAP,
};

struct rg_yaml_node {
	enum rg_yaml_kind kind;
	unsigned int line; /* from 1; for a map's child, that of its key */
	char *key; /* set if the parent is a map */
	char *text; /* set for a scalar */
	const struct rg_yaml_node *parent;
	struct rg_yaml_node **children; /* a map's are sorted by key */
	size_t count;
};

/**
 * rg_yaml_parse() - parse one YAML document, with no aliases or tags
 * @text: untrusted
 * @root: receives the tree, for rg_yaml_free()
 *
 * Return: 0, -EFBIG above RG_YAML_SIZE_MAX, or -EINVAL.
 */
int rg_yaml_parse(struct rg_span text, struct rg_yaml_node **root);

/**
 * rg_yaml_free() - free a tree
 * @root: the address of its root or of NULL; set to NULL
 */
void rg_yaml_free(struct rg_yaml_node **root);
#define rg_auto_yaml RG_CLEANUP(rg_yaml_free)

/**
 * rg_yaml_set_error() - set an error message with a node's line and key path
 * @node: the offending node
 * @format: printf format of the cause
 * @...: its arguments
 *
 * The message reads "line N: tools.search.url: cause".
 *
 * Return: -EINVAL.
 */
int rg_yaml_set_error(const struct rg_yaml_node *node, const char *format, ...)
	RG_PRINTF(2, 3);

/**
 * rg_yaml_prefix_error() - add a node's line and key path to the current error
 * @node: the offending node
 *
 * Return: -EINVAL.
 */
int rg_yaml_prefix_error(const struct rg_yaml_node *node);

/**
 * rg_yaml_get() - look up a key
 * @map: may be NULL or not a map
 * @key: the key
 *
 * The functions below accept the NULL of an absent key: they then succeed, and
 * leave their output unchanged.
 *
 * Return: the child, or NULL.
 */
const struct rg_yaml_node *rg_yaml_get(const struct rg_yaml_node *map,
				       const char *key);

/**
 * rg_yaml_count_children() - count a node's children
 * @node: may be NULL
 *
 * Return: the count; 0 for NULL or a scalar.
 */
size_t rg_yaml_count_children(const struct rg_yaml_node *node);

/**
 * rg_yaml_expect() - check a node's kind
 * @node: the node
 * @kind: for a list or a map, any empty value or collection also matches
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_expect(const struct rg_yaml_node *node, enum rg_yaml_kind kind);

/**
 * rg_yaml_check_keys() - check that a node is a map with only known keys
 * @map: the node
 * @keys: the allowed keys, ending with NULL
 * @required: how many of the first @keys must be present
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_check_keys(const struct rg_yaml_node *map, const char *const *keys,
		       size_t required);

/* A NULL-terminated array of strings. */
#define RG_YAML_NAMES(...) ((const char *const[]){ __VA_ARGS__, NULL })

/**
 * rg_yaml_for_each() - call a function on each child of a list or a map
 * @node: the node
 * @kind: the kind that @node must have
 * @read: the callback; an error stops the iteration
 * @user_data: passed to @read
 *
 * Return: 0, -EINVAL, or the error of @read.
 */
int rg_yaml_for_each(const struct rg_yaml_node *node, enum rg_yaml_kind kind,
		     int (*read)(const struct rg_yaml_node *child,
				 void *user_data),
		     void *user_data);

/**
 * rg_yaml_read_uint() - read a decimal integer
 * @node: the node
 * @min: the lowest valid value
 * @max: the highest valid value
 * @value: receives the integer
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_read_uint(const struct rg_yaml_node *node, unsigned int min,
		      unsigned int max, unsigned int *value);

/**
 * rg_yaml_read_choice() - read one of a set of strings, ignoring case
 * @node: the node
 * @choices: the valid strings, ending with NULL
 * @index: receives the index in @choices
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_read_choice(const struct rg_yaml_node *node,
			const char *const *choices, unsigned int *index);

/**
 * rg_yaml_check_version() - check that a map's "version", if present, is 1
 * @map: the node
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_check_version(const struct rg_yaml_node *map);

/**
 * rg_yaml_read_certificates() - read one or more PEM certificates
 * @node: the node
 * @max: the highest valid count
 * @pem: the buffer to append them to, in OpenSSL's own formatting
 *
 * Return: 0 or -EINVAL.
 */
int rg_yaml_read_certificates(const struct rg_yaml_node *node, size_t max,
			      struct rg_buf *pem);

/**
 * rg_buf_append_certificate() - append a certificate as PEM
 * @pem: the output buffer
 * @certificate: the certificate
 */
void rg_buf_append_certificate(struct rg_buf *pem, const X509 *certificate);

/**
 * rg_canonical_put() - set a member of a JSON object, unless it is empty
 * @object: the object
 * @key: the member's name
 * @value: the reference is consumed; NULL and empty collections are omitted
 */
void rg_canonical_put(json_t *object, const char *key, json_t *value);

/**
 * rg_canonical_sort_set() - sort a JSON array in place and remove duplicates
 * @array: sorted by the canonical text of its elements
 *
 * Return: @array.
 */
json_t *rg_canonical_sort_set(json_t *array);

/**
 * rg_canonical_dump() - append canonical JSON: compact, with sorted keys
 * @out: the output buffer
 * @json: any value
 */
void rg_canonical_dump(struct rg_buf *out, const json_t *json);

/**
 * rg_trust_read() - read a trust file, or a policy's "trust" section
 * @node: the map
 * @trust: receives the result on success, for rg_trust_free()
 *
 * Return: 0 or -EINVAL.
 */
int rg_trust_read(const struct rg_yaml_node *node, struct rg_trust **trust);

/**
 * rg_trust_to_json() - convert a trust file to canonical form
 * @trust: the trust file; its log URL is omitted
 *
 * Return: a new reference.
 */
json_t *rg_trust_to_json(const struct rg_trust *trust);

#endif
