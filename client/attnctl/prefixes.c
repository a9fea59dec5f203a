#include "client/attnctl/prefixes.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/macros.h"
#include "client/attnctl/text.h"

#define HEADING                                                                \
    "                           -------------- TOKENS -------------          " \
    "--------- HIT% ---------\n"                                               \
    "DIGEST      UID DEVICE       IN USE   DEVICE     HOST     DISK  LOOKUPS " \
    "   ALL DEVICE  HOST  DISK  NAME"
#define HEADING_LINES 2

static bool agree(const json_t *a, const json_t *b, const char *field)
{
    return json_equal(json_object_get(a, field), json_object_get(b, field));
}

/* The item of a report's list that is about the same user's same model. */
static const json_t *find_model(const json_t *report, const char *list, const json_t *model,
                                bool on_its_device)
{
    report_for_each (item, report, list)
        if (agree(item, model, "uid") && agree(item, model, "root") &&
            (!on_its_device || agree(item, model, "device")))
            return item;
    return NULL;
}

static uint64_t growth(const json_t *now, const json_t *before, const char *field)
{
    return report_count(now, field) - MIN(report_count(now, field), report_count(before, field));
}

static void print_rate(int width, uint64_t hit, uint64_t asked)
{
    if (asked > 0)
        printf(" %*.1f", width, 100 * (double)hit / (double)asked);
    else
        printf(" %*s", width, "-");
}

static void print_model(const json_t *model, const json_t *before, const json_t *stored)
{
    const uint64_t asked = growth(model, before, "asked_tokens");
    const uint64_t on_device = growth(model, before, "hit_device_tokens");
    const uint64_t in_host = growth(model, before, "hit_host_tokens");
    const uint64_t on_disk = growth(model, before, "hit_disk_tokens");
    const char *device = report_string(model, "device");

    printf("%.*s %6" PRIu64 " %-10s %8" PRIu64 " %8" PRIu64 " %8" PRIu64 " %8" PRIu64 " %8" PRIu64,
           DIGEST_DIGITS, report_string(model, "digest"), report_count(model, "uid"), *device ? device : "-",
           report_count(model, "used_tokens"), report_count(model, "device_tokens"),
           report_count(model, "host_tokens"), report_count(stored, "disk_tokens"),
           growth(model, before, "lookups"));
    print_rate(6, on_device + in_host + on_disk, asked);
    print_rate(6, on_device, asked);
    print_rate(5, in_host, asked);
    print_rate(5, on_disk, asked);
    printf("  %s\n", text_escape(report_string(model, "name")).string);
}

/* Whether there is room for another model's line, which it counts. */
static bool begin_line(size_t *lines, size_t most_lines)
{
    if (MAX(*lines, HEADING_LINES) >= most_lines)
        return false;
    if (*lines == 0)
        puts(HEADING);
    *lines = MAX(*lines, HEADING_LINES) + 1;
    return true;
}

size_t prefixes_print(const json_t *report, const json_t *before, size_t most_lines)
{
    size_t lines = 0;

    report_for_each (model, report, "prefixes")
        if (begin_line(&lines, most_lines))
            print_model(model, find_model(before, "prefixes", model, true),
                        find_model(report, "stored_prefixes", model, false));
    report_for_each (stored, report, "stored_prefixes")
        if (!find_model(report, "prefixes", stored, false) && begin_line(&lines, most_lines))
            print_model(stored, NULL, stored);
    return lines;
}
