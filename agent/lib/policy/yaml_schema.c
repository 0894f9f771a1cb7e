// SPDX-License-Identifier: Apache-2.0
/* Reads typed values from a YAML tree, and writes canonical JSON. */
#include <openssl/pem.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/crypto/certificate.h"

#include "yaml_document.h"

static void append_key_path(struct rg_buf *out, const struct rg_yaml_node *node)
{
	if (node->parent)
		append_key_path(out, node->parent);
	if (node->key)
		rg_buf_printf(out, "%s%s", out->len ? "." : "", node->key);
}

int rg_yaml_prefix_error(const struct rg_yaml_node *node)
{
	rg_autobuf struct rg_buf path = { 0 };

	append_key_path(&path, node);
	return rg_prefix_error(-EINVAL, "line %u%s%s", node->line,
			       path.len ? ": " : "", rg_buf_to_str(&path));
}

int rg_yaml_set_error(const struct rg_yaml_node *node, const char *format, ...)
{
	char cause[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	rg_set_error(-EINVAL, "%s", cause);
	return rg_yaml_prefix_error(node);
}

size_t rg_yaml_count_children(const struct rg_yaml_node *node)
{
	return node ? node->count : 0;
}

const struct rg_yaml_node *rg_yaml_get(const struct rg_yaml_node *map,
				       const char *key)
{
	for (size_t i = 0; map && map->kind == RG_YAML_MAP && i < map->count;
	     i++)
		if (!strcmp(map->children[i]->key, key))
			return map->children[i];
	return NULL;
}

int rg_yaml_expect(const struct rg_yaml_node *node, enum rg_yaml_kind kind)
{
	static const char *const names[] = {
		[RG_YAML_EMPTY] = "nothing",
		[RG_YAML_TEXT] = "a single value",
		[RG_YAML_LIST] = "a list",
		[RG_YAML_MAP] = "keys with values",
	};

	if (!node || node->kind == kind)
		return 0;
	if (kind != RG_YAML_TEXT && node->kind != RG_YAML_TEXT && !node->count)
		return 0;
	return rg_yaml_set_error(node, "expected %s, found %s", names[kind],
				 names[node->kind]);
}

static int find_choice(const char *const *choices, const char *text,
		       int (*compare)(const char *, const char *))
{
	for (int i = 0; choices[i]; i++)
		if (!compare(choices[i], text))
			return i;
	return -1;
}

static int set_unknown_choice_error(const struct rg_yaml_node *node,
				    const char *noun, const char *text,
				    const char *const *choices)
{
	rg_autobuf struct rg_buf list = { 0 };

	for (size_t i = 0; choices[i]; i++) {
		if (i)
			rg_buf_append_str(&list,
					  choices[i + 1] ? ", " : " or ");
		rg_buf_append_str(&list, choices[i]);
	}
	return rg_yaml_set_error(node, "unknown %s '%.*s': expected %s", noun,
				 RG_YAML_KEY_MAX, text, rg_buf_to_str(&list));
}

int rg_yaml_check_keys(const struct rg_yaml_node *map, const char *const *keys,
		       size_t required)
{
	int err = rg_yaml_expect(map, RG_YAML_MAP);

	if (err || !map)
		return err;
	for (size_t i = 0; i < map->count; i++) {
		struct rg_yaml_node error_location = *map->children[i];

		/* Report the key's line with the map's path. */
		error_location.key = NULL;
		if (find_choice(keys, map->children[i]->key, strcmp) < 0)
			return set_unknown_choice_error(&error_location, "key",
							map->children[i]->key,
							keys);
	}
	for (size_t i = 0; i < required; i++)
		if (!rg_yaml_get(map, keys[i]))
			return rg_yaml_set_error(map, "the key '%s' is missing",
						 keys[i]);
	return 0;
}

int rg_yaml_for_each(const struct rg_yaml_node *node, enum rg_yaml_kind kind,
		     int (*read)(const struct rg_yaml_node *child,
				 void *user_data),
		     void *user_data)
{
	int err = rg_yaml_expect(node, kind);

	for (size_t i = 0; !err && i < rg_yaml_count_children(node); i++)
		err = read(node->children[i], user_data);
	return err;
}

int rg_yaml_read_uint(const struct rg_yaml_node *node, unsigned int min,
		      unsigned int max, unsigned int *value)
{
	uint64_t number;

	if (!node)
		return 0;
	if (node->kind != RG_YAML_TEXT ||
	    rg_parse_uint(rg_span_from_str(node->text), max, &number) ||
	    number < min)
		return rg_yaml_set_error(
			node, "expected a whole number from %u to %u", min,
			max);
	*value = (unsigned int)number;
	return 0;
}

int rg_yaml_read_choice(const struct rg_yaml_node *node,
			const char *const *choices, unsigned int *index)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);
	int found;

	if (err || !node)
		return err;
	found = find_choice(choices, node->text, strcasecmp);
	if (found < 0)
		return set_unknown_choice_error(node, "value", node->text,
						choices);
	*index = (unsigned int)found;
	return 0;
}

int rg_yaml_check_version(const struct rg_yaml_node *map)
{
	const struct rg_yaml_node *node = rg_yaml_get(map, "version");

	if (node && (node->kind != RG_YAML_TEXT || strcmp(node->text, "1")))
		return rg_yaml_set_error(
			node, "the installed relgate reads only version 1");
	return 0;
}

static size_t count_pem_blocks(const char *text)
{
	size_t count = 0;

	while ((text = strstr(text, "-----BEGIN"))) {
		count++;
		text++;
	}
	return count;
}

int rg_yaml_read_certificates(const struct rg_yaml_node *node, size_t max,
			      struct rg_buf *pem)
{
	int err = rg_yaml_expect(node, RG_YAML_TEXT);
	size_t blocks, count = 0;
	X509 *certificate;
	BIO *in;

	if (err || !node)
		return err;
	blocks = count_pem_blocks(node->text);
	if (blocks > max)
		return rg_yaml_set_error(
			node, "holds %zu certificates; at most %zu fit", blocks,
			max);
	in = BIO_new_mem_buf(node->text, -1);
	while ((certificate = rg_certificate_read(in))) {
		rg_buf_append_certificate(pem, certificate);
		X509_free(certificate);
		count++;
	}
	BIO_free(in);
	if (!count || count != blocks)
		return rg_yaml_set_error(
			node,
			"not a whole PEM certificate: paste it, with its BEGIN and END lines, below a '|'");
	return 0;
}

void rg_buf_append_certificate(struct rg_buf *pem, const X509 *certificate)
{
	BIO *out = BIO_new(BIO_s_mem());
	char *text;
	long len;

	if (!out || !PEM_write_bio_X509(out, certificate))
		rg_die("cannot encode a certificate");
	len = BIO_get_mem_data(out, &text);
	rg_buf_append(pem, RG_SPAN(text, (size_t)len));
	BIO_free(out);
}

void rg_canonical_put(json_t *object, const char *key, json_t *value)
{
	if (!value)
		return;
	if ((json_is_array(value) && !json_array_size(value)) ||
	    (json_is_object(value) && !json_object_size(value)))
		json_decref(value);
	else if (json_object_set_new(object, key, value))
		rg_die("out of memory");
}

void rg_canonical_dump(struct rg_buf *out, const json_t *json)
{
	rg_autofree char *text = json_dumps(
		json, JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY);

	if (!text)
		rg_die("out of memory");
	rg_buf_append_str(out, text);
}

/* An array element, and its canonical text as the sort key. */
struct set_element {
	struct rg_buf text;
	json_t *value;
};

static int compare_elements(const void *a, const void *b)
{
	return strcmp((const char *)((const struct set_element *)a)->text.data,
		      (const char *)((const struct set_element *)b)->text.data);
}

json_t *rg_canonical_sort_set(json_t *array)
{
	size_t count = json_array_size(array);
	rg_autofree struct set_element *elements =
		rg_zalloc((count + 1) * sizeof(*elements));

	for (size_t i = 0; i < count; i++) {
		elements[i].value = json_incref(json_array_get(array, i));
		rg_canonical_dump(&elements[i].text, elements[i].value);
		/* Adds the NUL that compare_elements() needs. */
		rg_buf_to_str(&elements[i].text);
	}
	qsort(elements, count, sizeof(*elements), compare_elements);
	json_array_clear(array);
	for (size_t i = 0; i < count; i++) {
		if (i + 1 == count ||
		    compare_elements(&elements[i], &elements[i + 1]))
			json_array_append(array, elements[i].value);
		json_decref(elements[i].value);
		rg_buf_free(&elements[i].text);
	}
	return array;
}
