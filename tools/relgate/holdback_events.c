// SPDX-License-Identifier: Apache-2.0
/* Classifies the events of a stream: by a known API's markers, or by schema. */
#include <ctype.h>
#include <fnmatch.h>

#include <jansson.h>

#include "lib/base/lines.h"

#include "holdback.h"

#define FNV_OFFSET_BASIS 0xcbf29ce484222325ULL
#define FNV_PRIME 0x100000001b3ULL
#define MAX_SCHEMA_DEPTH 4

static const char *const final_types[] = {
	"response.completed",
	"response.failed",
	"response.incomplete",
	"message_stop",
	/* Conventional names, at which an application's own client stops */
	"end",
	"done",
	"complete",
	"completed",
	"finish",
	"finished",
	"final",
	"stop",
	"close",
	NULL,
};

static const char *const partial_types[] = {
	/* OpenAI Responses */
	"response.created",
	"response.in_progress",
	"response.*.in_progress",
	"response.*.added",
	"response.*.delta",
	/* Anthropic Messages */
	"message_start",
	"content_block_start",
	"content_block_delta",
	NULL,
};

static const char *const keepalive_types[] = {
	"ping", "heartbeat", "keepalive", "keep[-_]alive", NULL,
};

static const char *const a2a_running_states[] = {
	"submitted",	      "working", "TASK_STATE_SUBMITTED",
	"TASK_STATE_WORKING", NULL,
};

/*
 * Fields whose value identifies the event type, and so is part of the schema.
 */
static const char *const discriminator_keys[] = {
	"type", "event", "kind", "object", "state", "status",
};

static bool matches_any(const char *text, const char *const *patterns)
{
	for (; text && *text && *patterns; patterns++)
		if (!fnmatch(*patterns, text, FNM_CASEFOLD))
			return true;
	return false;
}

static bool has_type(const char *name, const json_t *event,
		     const char *const *patterns)
{
	return matches_any(name, patterns) ||
	       matches_any(json_string_value(json_object_get(event, "type")),
			   patterns);
}

static bool has_text(const json_t *object, const char *key)
{
	return json_string_length(json_object_get(object, key));
}

static bool is_true(const json_t *object, const char *key)
{
	return json_is_true(json_object_get(object, key));
}

/* Whether a chat delta or Gemini part has text, a tool call or other output. */
static bool has_output(const json_t *object)
{
	const json_t *member;
	const char *key;

	json_object_foreach((json_t *)object, key, member)
		if (strcmp(key, "role") != 0 &&
		    (json_string_length(member) || json_array_size(member) ||
		     json_object_size(member)))
			return true;
	return false;
}

static bool choice_has_output(const json_t *choice)
{
	const json_t *content = json_object_get(choice, "content");
	const json_t *part;
	size_t i;

	json_array_foreach(json_object_get(content, "parts"), i, part)
		if (has_output(part))
			return true;
	return has_output(json_object_get(choice, "delta")) ||
	       has_text(choice, "text");
}

static bool is_streamed_choice(const json_t *choice)
{
	return json_object_get(choice, "delta") ||
	       json_is_null(json_object_get(choice, "finish_reason")) ||
	       json_object_get(json_object_get(choice, "content"), "parts");
}

/*
 * Classifies the choices of chat completions, or Gemini's candidates. Their
 * clients keep reading after a finish reason: chunks with usage data and no
 * output follow it.
 */
static enum event_class classify_choices(const json_t *choices)
{
	bool is_known = false, is_partial = false, is_part_end = false;
	const json_t *choice;
	size_t i;

	json_array_foreach(choices, i, choice) {
		is_known |= is_streamed_choice(choice);
		is_partial |= choice_has_output(choice);
		is_part_end |= has_text(choice, "finish_reason") ||
			       has_text(choice, "finishReason");
	}
	if (is_part_end)
		return is_partial ? EVENT_PARTIAL_AND_PART_END : EVENT_PART_END;
	if (!is_known)
		return EVENT_UNKNOWN;
	return is_partial ? EVENT_PARTIAL : EVENT_NEUTRAL;
}

/* A result ends a JSON-RPC call, unless it updates a running A2A task. */
static enum event_class classify_rpc_result(const json_t *result)
{
	/* A2A 1.0 wraps what earlier versions send as the result itself. */
	const json_t *update =
		json_object_get(result, "task")			  ?:
			json_object_get(result, "statusUpdate")	  ?:
			json_object_get(result, "artifactUpdate") ?:
								    result;
	const json_t *artifact = json_object_get(update, "artifact");
	const json_t *state =
		json_object_get(json_object_get(update, "status"), "state");

	if (is_true(update, "final") ||
	    !(has_text(update, "taskId") || has_text(update, "id")))
		return EVENT_FINAL;
	if (json_is_array(json_object_get(artifact, "parts")))
		return is_true(update, "lastChunk") ||
				       is_true(artifact, "lastChunk") ?
			       EVENT_PARTIAL_AND_PART_END :
			       EVENT_PARTIAL;
	return matches_any(json_string_value(state), a2a_running_states) ?
		       EVENT_PARTIAL :
		       EVENT_FINAL;
}

static enum event_class classify_rpc_message(const json_t *message)
{
	const json_t *result = json_object_get(message, "result");

	if (json_object_get(message, "error"))
		return EVENT_FINAL;
	if (result)
		return classify_rpc_result(result);
	/* A server may send notifications after the response. */
	return json_object_get(message, "method") ? EVENT_NEUTRAL :
						    EVENT_UNKNOWN;
}

static enum event_class classify_json(const char *name, const json_t *event)
{
	/* "done" is Ollama's and "stop" is llama.cpp's. */
	if (has_type(name, event, final_types) || is_true(event, "done") ||
	    is_true(event, "stop"))
		return EVENT_FINAL;
	if (json_object_get(event, "jsonrpc"))
		return classify_rpc_message(event);
	if (has_text(json_object_get(event, "delta"), "stop_reason"))
		return EVENT_PART_END;
	if (has_type(name, event, partial_types) ||
	    json_is_false(json_object_get(event, "done")) ||
	    json_is_false(json_object_get(event, "stop")))
		return EVENT_PARTIAL;
	if (has_type(name, event, keepalive_types))
		return EVENT_NEUTRAL;
	return classify_choices(json_object_get(event, "choices") ?:
					json_object_get(event, "candidates"));
}

/* A batch is never partial, so only its schema can release earlier events. */
static enum event_class classify_batch(const char *name, const json_t *batch)
{
	enum event_class batch_class = classify_json(name, NULL);
	const json_t *event;
	size_t i;

	json_array_foreach(batch, i, event) {
		const enum event_class class = classify_json(name, event);

		if (class == EVENT_FINAL)
			return EVENT_FINAL;
		if (class == EVENT_PART_END ||
		    class == EVENT_PARTIAL_AND_PART_END)
			batch_class = EVENT_PART_END;
	}
	return batch_class;
}

static bool is_discriminator(const char *key)
{
	for (size_t i = 0; i < ARRAY_SIZE(discriminator_keys); i++)
		if (!strcmp(key, discriminator_keys[i]))
			return true;
	return false;
}

static uint64_t hash_byte(uint64_t hash, uint8_t byte)
{
	return (hash ^ byte) * FNV_PRIME;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
	for (; *text; text++)
		hash = hash_byte(hash, *text);
	return hash_byte(hash, 0);
}

/* Jansson gives true, false and null a type each, so those values count too. */
static uint64_t hash_schema(uint64_t hash, const json_t *value, int depth)
{
	const json_t *member;
	const char *key;

	if (!value || depth > MAX_SCHEMA_DEPTH)
		return hash;
	hash = hash_byte(hash, json_typeof(value));
	if (json_is_array(value))
		return hash_schema(hash, json_array_get(value, 0), depth + 1);
	json_object_foreach((json_t *)value, key, member) {
		hash = hash_schema(hash_text(hash, key), member, depth + 1);
		if (json_is_string(member) && is_discriminator(key))
			hash = hash_text(hash, json_string_value(member));
	}
	return hash;
}

/* Returns NULL unless @data is a JSON object or array. */
static json_t *parse_event(struct rg_span data)
{
	if (!data.len || (*data.data != '{' && *data.data != '['))
		return NULL;
	return json_loadb((const char *)data.data, data.len,
			  JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL);
}

enum event_class classify_event(const char *name, struct rg_span data,
				uint64_t *schema_hash)
{
	json_auto_t *event = NULL;

	while (data.len && isspace(*data.data))
		data = RG_SPAN(data.data + 1, data.len - 1);
	event = parse_event(data);
	*schema_hash = hash_schema(hash_text(FNV_OFFSET_BASIS, name), event, 0);
	if (rg_span_skip_prefix(&data, "[DONE]"))
		return EVENT_FINAL;
	/* "message" is the default type of an SSE event. */
	if (!data.len && (!*name || !strcmp(name, "message")))
		return EVENT_NEUTRAL;
	return json_is_array(event) ? classify_batch(name, event) :
				      classify_json(name, event);
}
