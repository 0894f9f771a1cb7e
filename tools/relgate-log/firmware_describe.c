// SPDX-License-Identifier: Apache-2.0
/*
 * Describes boot events. The layouts are those of the TCG PC Client Platform
 * Firmware Profile and, for device paths, chapter 10 of the UEFI specification.
 */
#include <inttypes.h>
#include <sys/param.h>

#include "firmware.h"

#define GUID_SIZE 16
#define DEVICE_PATH_HEADER_SIZE 4
#define PNP_PCI_ROOT 0x0a0341d0
#define PNP_PCIE_ROOT 0x0a0841d0

/* A device path node's type and subtype, as a little-endian number. */
enum device_path_node {
	NODE_PCI = 0x0101,
	NODE_VENDOR_HARDWARE = 0x0401,
	NODE_ACPI = 0x0102,
	NODE_FILE_PATH = 0x0404,
	NODE_FIRMWARE_FILE = 0x0604,
	NODE_FIRMWARE_VOLUME = 0x0704,
	NODE_OFFSET_RANGE = 0x0804,
	NODE_END = 0xff7f,
};

/* Consumes @len bytes of @in, or all that remain if there are fewer. */
static struct rg_span read_bytes(struct rg_span *in, uint64_t len)
{
	const struct rg_span bytes = RG_SPAN(in->data, MIN(len, in->len));

	*in = RG_SPAN(in->data + bytes.len, in->len - bytes.len);
	return bytes;
}

static uint64_t read_le(struct rg_span *in, size_t len)
{
	struct rg_span bytes = read_bytes(in, len);
	uint64_t value = 0;

	while (bytes.len)
		value = value << 8 | bytes.data[--bytes.len];
	return value;
}

/*
 * Appends a string of @unit_size-byte characters. Returns false, with nothing
 * appended, unless it is printable ASCII.
 */
static bool append_string(struct rg_buf *out, struct rg_span in,
			  size_t unit_size)
{
	const size_t start = out->len;
	bool terminated = false;

	while (in.len) {
		const uint64_t character = read_le(&in, unit_size);

		if (!character) {
			terminated = true;
		} else if (terminated || character < ' ' || character > '~') {
			out->len = start;
			return false;
		} else {
			rg_buf_append(out, RG_SPAN(&(uint8_t){ character }, 1));
		}
	}
	return true;
}

static void describe_text(struct rg_buf *out, struct rg_span data)
{
	if (!append_string(out, data, 1))
		append_string(out, data, 2);
}

/* UEFI_PLATFORM_FIRMWARE_BLOB2 starts with a counted description. */
static void describe_named_blob(struct rg_buf *out, struct rg_span data)
{
	const uint64_t len = read_le(&data, 1);

	describe_text(out, read_bytes(&data, len));
}

/* UEFI_VARIABLE_DATA: vendor GUID, name length, data length, name, data. */
static void describe_variable(struct rg_buf *out, struct rg_span data)
{
	uint64_t name_len, value_len;

	read_bytes(&data, GUID_SIZE);
	name_len = read_le(&data, 8);
	value_len = read_le(&data, 8);
	append_string(out, read_bytes(&data, 2 * MIN(name_len, data.len)), 2);
	if (value_len == 1 && data.len == 1)
		rg_buf_printf(out, " = %u", data.data[0]);
	else
		rg_buf_printf(out, " (%" PRIu64 " bytes)", value_len);
}

static void append_guid_node(struct rg_buf *out, const char *name,
			     struct rg_span data)
{
	rg_buf_printf(out, "%s(%08" PRIx64, name, read_le(&data, 4));
	for (size_t i = 0; i < 2; i++)
		rg_buf_printf(out, "-%04" PRIx64, read_le(&data, 2));
	for (size_t i = 0; i < 8; i++)
		rg_buf_printf(out, "%s%02" PRIx64, i == 0 || i == 2 ? "-" : "",
			      read_le(&data, 1));
	rg_buf_append_str(out, ")");
}

/*
 * Omits the data of a node type that has no case here, because it can be a MAC
 * address or a serial number.
 */
static void append_device_path_node(struct rg_buf *out, unsigned int node,
				    struct rg_span data)
{
	uint64_t first, second;

	switch (node) {
	case NODE_ACPI:
		first = read_le(&data, 4);
		if (first == PNP_PCI_ROOT || first == PNP_PCIE_ROOT)
			rg_buf_printf(out, "Pci%sRoot(",
				      first == PNP_PCIE_ROOT ? "e" : "");
		else
			rg_buf_printf(out, "Acpi(0x%" PRIx64 ",", first);
		rg_buf_printf(out, "0x%" PRIx64 ")", read_le(&data, 4));
		break;
	case NODE_PCI:
		first = read_le(&data, 1);
		second = read_le(&data, 1);
		rg_buf_printf(out, "Pci(0x%" PRIx64 ",0x%" PRIx64 ")", second,
			      first);
		break;
	case NODE_OFFSET_RANGE:
		read_bytes(&data, 4);
		first = read_le(&data, 8);
		second = read_le(&data, 8);
		rg_buf_printf(out, "Offset(0x%" PRIx64 ",0x%" PRIx64 ")", first,
			      second);
		break;
	case NODE_FILE_PATH:
		append_string(out, data, 2);
		break;
	case NODE_VENDOR_HARDWARE:
		append_guid_node(out, "VenHw", data);
		break;
	case NODE_FIRMWARE_FILE:
		append_guid_node(out, "FvFile", data);
		break;
	case NODE_FIRMWARE_VOLUME:
		append_guid_node(out, "Fv", data);
		break;
	default:
		rg_buf_printf(out, "Path(%u,%u)", node & 0xff, node >> 8);
	}
}

/* UEFI_IMAGE_LOAD_EVENT: two addresses, a size, and a counted device path. */
static void describe_image(struct rg_buf *out, struct rg_span data)
{
	struct rg_span path;
	uint64_t path_len;

	read_bytes(&data, 3 * sizeof(uint64_t));
	path_len = read_le(&data, 8);
	path = read_bytes(&data, path_len);
	while (out->len < RG_FIRMWARE_DESCRIPTION_MAX) {
		const unsigned int node = read_le(&path, 2);
		const size_t len = read_le(&path, 2);

		if (node == NODE_END || len < DEVICE_PATH_HEADER_SIZE ||
		    len - DEVICE_PATH_HEADER_SIZE > path.len)
			break;
		if (out->len)
			rg_buf_append_str(out, "/");
		append_device_path_node(
			out, node,
			read_bytes(&path, len - DEVICE_PATH_HEADER_SIZE));
	}
}

/* clang-format off */
static const struct event_type {
	uint32_t type;
	const char *name;
	void (*describe)(struct rg_buf *out, struct rg_span data);
} event_types[] = {
	{ 0x00000001, "EV_POST_CODE",                     describe_text },
	{ 0x00000004, "EV_SEPARATOR",                     describe_text },
	{ 0x00000005, "EV_ACTION",                        describe_text },
	{ 0x00000006, "EV_EVENT_TAG",                     describe_text },
	{ 0x00000007, "EV_S_CRTM_CONTENTS",               describe_text },
	{ 0x00000008, "EV_S_CRTM_VERSION",                describe_text },
	{ 0x00000009, "EV_CPU_MICROCODE",                 describe_text },
	{ 0x0000000a, "EV_PLATFORM_CONFIG_FLAGS",         describe_text },
	{ 0x0000000c, "EV_COMPACT_HASH",                  describe_text },
	{ 0x0000000d, "EV_IPL",                           describe_text },
	{ 0x0000000f, "EV_NONHOST_CODE",                  describe_text },
	{ 0x00000010, "EV_NONHOST_CONFIG",                describe_text },
	{ 0x00000011, "EV_NONHOST_INFO",                  describe_text },
	{ 0x00000013, "EV_POST_CODE2",                    describe_named_blob },
	{ 0x80000001, "EV_EFI_VARIABLE_DRIVER_CONFIG",    describe_variable },
	{ 0x80000003, "EV_EFI_BOOT_SERVICES_APPLICATION", describe_image },
	{ 0x80000004, "EV_EFI_BOOT_SERVICES_DRIVER",      describe_image },
	{ 0x80000005, "EV_EFI_RUNTIME_SERVICES_DRIVER",   describe_image },
	{ 0x80000007, "EV_EFI_ACTION",                    describe_text },
	{ 0x80000008, "EV_EFI_PLATFORM_FIRMWARE_BLOB",    describe_text },
	{ 0x8000000a, "EV_EFI_PLATFORM_FIRMWARE_BLOB2",   describe_named_blob },
	{ 0x80000010, "EV_EFI_HCRTM_EVENT",               describe_text },
	{ 0x800000e0, "EV_EFI_VARIABLE_AUTHORITY",        describe_variable },
	{ 0x800000e1, "EV_EFI_SPDM_FIRMWARE_BLOB",        describe_text },
	{ 0x800000e2, "EV_EFI_SPDM_FIRMWARE_CONFIG",      describe_text },
};
/* clang-format on */

static const struct event_type *find_event_type(uint32_t type)
{
	for (size_t i = 0; i < ARRAY_SIZE(event_types); i++)
		if (event_types[i].type == type)
			return &event_types[i];
	return NULL;
}

const char *get_event_type_name(uint32_t type)
{
	const struct event_type *found = find_event_type(type);

	return found ? found->name : NULL;
}

void describe_boot_event(struct rg_buf *out, const struct rg_boot_event *event)
{
	const struct event_type *found = find_event_type(event->type);

	(found ? found->describe : describe_text)(out, event->data);
	out->len = MIN(out->len, RG_FIRMWARE_DESCRIPTION_MAX);
}
