#include "tests/standin/standin.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "tests/standin/call.h"

struct standin standin;

void standin_abort(const char *format, ...)
{
    char text[512];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "HIP stand-in: %s\n", text);
    abort();
}

void standin_say(const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    if (standin.verbose)
        vfprintf(stderr, format, arguments);
    va_end(arguments);
}

static const char *text_setting(const char *name, const char *fallback)
{
    const char *value = getenv(name);

    return value ? value : fallback;
}

uint64_t standin_number(const char *name, uint64_t fallback)
{
    const char *value = getenv(name);
    char *end;

    if (!value)
        return fallback;
    uint64_t number = strtoull(value, &end, 10);
    if (end == value || *end)
        standin_abort("%s: \"%s\" is not a number", name, value);
    return number;
}

static void read_devices(void)
{
    uint64_t integrated = standin_number("STANDIN_INTEGRATED", 0);
    const char *list = text_setting("STANDIN_ARCH", "gfx90a");

    while (*list && standin.device_count < STANDIN_MAX_DEVICES) {
        struct standin_device *device = &standin.devices[standin.device_count];
        int length = (int)strcspn(list, ",");

        snprintf(device->arch, sizeof(device->arch), "%.*s", length, list);
        device->integrated = standin.device_count++ < integrated;
        list += length + (list[length] == ',');
    }
}

static void read_version(void)
{
    char *end;
    long major = strtol(text_setting("STANDIN_ROCM", "6.3"), &end, 10);

    standin.version = standin_version((int)major, *end == '.' ? (int)strtol(end + 1, NULL, 10) : 0);
}

__attribute__((constructor)) static void read_settings(void)
{
    const char *fail_name = text_setting("STANDIN_FAIL_NAME", "");

    /* The wide self-test is slow here, and tests that count kernels expect only one before their own. */
    setenv("ATTND_SELF_TEST", "short", false);
    read_devices();
    read_version();
    standin.processors = (unsigned)standin_number("STANDIN_PROCESSORS", 12);
    standin.memory_bytes = standin_number("STANDIN_MEMORY_MIB", 16384) * MIB;
    snprintf(standin.fail_name, sizeof(standin.fail_name), "%s", fail_name);
    standin.fail_in = standin_number("STANDIN_FAIL", *fail_name ? 1 : 0);
    standin.fail_error = (int)standin_number("STANDIN_FAIL_ERROR", HIP_OUT_OF_MEMORY);
    standin.fault_in = standin_number("STANDIN_FAULT", 0);
    standin.hang_in = standin_number("STANDIN_HANG", 0);
    standin.skip_in = standin_number("STANDIN_SKIP", 0);
    standin.spoil_in = standin_number("STANDIN_SPOIL", 0);
    standin.comgr = getenv("STANDIN_COMGR");
    standin.old_kernel = standin_number("STANDIN_OLD_KERNEL", 0);
    standin.in_tree_driver = standin_number("STANDIN_IN_TREE_DRIVER", 0);
    standin.verbose = standin_number("STANDIN_VERBOSE", 0);
}
