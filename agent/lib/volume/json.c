// SPDX-License-Identifier: Apache-2.0
/*
 * Finds code in a model's metadata: JSON, and the keys and strings of headers.
 */
#include <ctype.h>
#include <fnmatch.h>

#include "private.h"

#define KEY_LENGTH_MAX 255
#define EMBEDDING_DEPTH_MAX 4

#define TEMPLATE_FIX \
	"move the template to the root, and pass its path in the app's command"
#define IMPORT_REASON                                                        \
	"names code for the loader to import; remove the key, and put that " \
	"code in the root"

/* Patterns for fnmatch(), ignoring case as Go's JSON decoder does. */
static const struct code_key {
	const char *pattern;
	const char *reason;
} code_keys[] = {
	{ "*chat_template*",
	  "is a chat template, which is code; " TEMPLATE_FIX },
	/* Transformers, PEFT and MLX. */
	{ "auto_map", IMPORT_REASON },
	{ "auto_mapping", IMPORT_REASON },
	{ "custom_pipelines", IMPORT_REASON },
	{ "trust_remote_code", IMPORT_REASON },
	{ "model_file", IMPORT_REASON },
	/* Hydra and jsonpickle. */
	{ "_target_", IMPORT_REASON },
	{ "py/*", IMPORT_REASON },
};

/* Keys that are code only with certain string values. */
static const struct code_value {
	const char *key_pattern;
	const char *substring;
} code_values[] = {
	/* OWNER/REPOSITORY is a kernel that Transformers imports. */
	{ "*_implementation*", "/" },
	/* Keras stores such a layer as bytecode. */
	{ "class_name", "Lambda" },
	{ "class_name", "__lambda__" },
};

static bool matches_key(const char *pattern, struct rg_span key)
{
	char text[KEY_LENGTH_MAX + 1] = "";

	/* No loader uses a longer key. Stop at a NUL, as a loader in C may. */
	if (key.len)
		memcpy(text, key.data, MIN(key.len, KEY_LENGTH_MAX));
	return !fnmatch(pattern, text, FNM_CASEFOLD);
}

int rg_data_check_key(struct rg_span key)
{
	for (size_t i = 0; key.len && i < ARRAY_SIZE(code_keys); i++)
		if (matches_key(code_keys[i].pattern, key))
			return rg_set_error(-EACCES, "the key \"%.*s\" %s",
					    DATA_NAME_ARG(key),
					    code_keys[i].reason);
	return 0;
}

/* A vocabulary has tokens such as "{{}}", so a tag must enclose a letter. */
static bool has_tag(struct rg_span text, const char *opening,
		    const char *closing)
{
	const uint8_t *cursor =
		memmem(text.data, text.len, opening, strlen(opening));
	const uint8_t *end = text.data + text.len;

	if (!cursor)
		return false;
	while (cursor < end && !isalpha(*cursor))
		cursor++;
	return memmem(cursor, end - cursor, closing, strlen(closing));
}

/*
 * Converters copy whole configuration files into a header's strings. A @text
 * that is not JSON is no error.
 */
static int check_embedded_json(struct rg_data_checker *checker,
			       struct rg_span text)
{
	int ret;

	if (checker->embedding_depth == EMBEDDING_DEPTH_MAX)
		return rg_set_error(
			-E2BIG,
			"JSON is embedded in strings over %d levels deep",
			EMBEDDING_DEPTH_MAX);
	checker->embedding_depth++;
	ret = rg_data_check_json(checker, text);
	checker->embedding_depth--;
	return ret == -EBADMSG ? 0 : ret;
}

int rg_data_check_string(struct rg_data_checker *checker, struct rg_span text)
{
	if (!text.len || !memchr(text.data, '{', text.len))
		return 0;
	if (has_tag(text, "{%", "%}") || has_tag(text, "{{", "}}"))
		return rg_set_error(
			-EACCES,
			"the string \"%.*s\" is a template, which is code; " TEMPLATE_FIX,
			DATA_NAME_ARG(text));
	return check_embedded_json(checker, text);
}

static int check_code_values(const struct rg_json_value *value)
{
	for (size_t i = 0; value->text.len && i < ARRAY_SIZE(code_values);
	     i++) {
		const char *substring = code_values[i].substring;

		if (memmem(value->text.data, value->text.len, substring,
			   strlen(substring)) &&
		    matches_key(code_values[i].key_pattern, value->key))
			return rg_set_error(
				-EACCES,
				"the key \"%.*s\" with the value \"%.*s\" " IMPORT_REASON,
				DATA_NAME_ARG(value->key),
				DATA_NAME_ARG(value->text));
	}
	return 0;
}

int rg_data_check_json_value(struct rg_data_checker *checker,
			     const struct rg_json_value *value)
{
	switch (value->type) {
	case RG_JSON_NULL:
	case RG_JSON_FALSE:
	case RG_JSON_END:
		return 0;
	case RG_JSON_NUMBER:
		/*
		 * A vocabulary maps any word to a number, so numbers are
		 * allowed, except for this flag, which a nonzero number
		 * enables.
		 */
		return rg_span_equal_str(value->key, "trust_remote_code") ?
			       rg_data_check_key(value->key) :
			       0;
	case RG_JSON_STRING:
		return rg_data_check_key(value->key)	?:
			       check_code_values(value) ?:
			       rg_data_check_string(checker, value->text);
	default:
		return rg_data_check_key(value->key);
	}
}

static int visit_value(void *checker, const struct rg_json_value *value)
{
	return rg_data_check_json_value(checker, value);
}

int rg_data_check_json(struct rg_data_checker *checker, struct rg_span content)
{
	return rg_data_charge_bytes(checker, content.len) ?:
		       rg_json_scan(content, visit_value, checker);
}
