#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/hex.h"
#include "base/macros.h"
#include "client/attnctl/flags.h"
#include "client/attnctl/prefixes.h"
#include "client/attnctl/text.h"
#include "proto/op/error.h"

static const char doc[] =
    "Shows the cached prefixes of each model: the tokens in each tier, and the share of the tokens asked "
    "for that each tier had. drop forgets your own in every tier, the disk included, or those of the "
    "model with that name or digest.\v"
    "Examples:\n"
    "  attnctl cache\n"
    "  attnctl cache drop\n"
    "  attnctl cache drop HuggingFaceTB/SmolLM2-135M";

static void print_disk(const json_t *disk)
{
    if (!json_is_object(disk)) {
        puts("disk: off; attnd --cache-dir turns it on");
        return;
    }

    const uint64_t limit = report_count(disk, "limit_bytes");
    printf("disk: %s of %s\n", text_bytes(report_count(disk, "used_bytes")).string,
           limit < INT64_MAX ? text_bytes(limit).string : "unlimited");
    if (report_count(disk, "failures") > 0)
        printf("disk: %" PRIu64 " reads or writes have failed; the daemon's log says why\n",
               report_count(disk, "failures"));
}

static void print_report(const json_t *report)
{
    uint64_t device_bytes = 0, host_bytes = 0;

    report_for_each (model, report, "prefixes") {
        const uint64_t block_bytes = report_count(model, "block_bytes");

        device_bytes += report_count(model, "device_tokens") / ATTND_PAGE_TOKENS * block_bytes;
        host_bytes += report_count(model, "host_tokens") / ATTND_PAGE_TOKENS * block_bytes;
    }
    puts(prefixes_print(report, NULL, SIZE_MAX) > 0 ? "" : "No prefix is cached.");
    printf("devices: %s\nhost memory: %s\n", text_bytes(device_bytes).string, text_bytes(host_bytes).string);
    print_disk(json_object_get(report, "disk"));
}

static bool model_is_named(const json_t *model, const char *word)
{
    return strcmp(report_string(model, "name"), word) == 0 ||
           (strlen(word) >= DIGEST_DIGITS &&
            strncmp(report_string(model, "digest"), word, strlen(word)) == 0);
}

static attnd_status drop_model(attnd_client *client, const json_t *model, attnd_error *error)
{
    uint8_t digest[ATTND_DIGEST_BYTES];

    if (!hex_decode(report_string(model, "digest"), digest, sizeof digest))
        return error_set(error, ATTND_PROTOCOL, "the daemon's status report has a malformed digest");
    return attnd_cache_drop(client, digest, error);
}

static attnd_status drop_named(attnd_client *client, const char *word, attnd_error *error)
{
    static const char *const lists[] = {"prefixes", "stored_prefixes"};
    json_auto_t *report = NULL;
    bool is_found = false;

    TRY(report_fetch(client, "status", &report, error));
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
        report_for_each (model, report, lists[i]) {
            if (report_count(model, "uid") != report_count(report, "uid") || !model_is_named(model, word))
                continue;
            TRY(drop_model(client, model, error));
            is_found = true;
        }
    }
    if (!is_found)
        return error_set(error, ATTND_NOT_FOUND, "you have no cached model with the name or digest \"%s\"",
                         word);
    return ATTND_OK;
}

static attnd_status cache_run(int argc, char **argv, attnd_error *error)
{
    CLEANUP(cleanup_client) attnd_client *client = NULL;
    json_auto_t *report = NULL;
    attnd_options connection = {0};
    const int first =
        flags_parse(&(struct syntax){doc, &connection, .arguments = "[drop [MODEL]]"}, argc, argv);

    if (first < argc) {
        const char *model = argv[first + 1];

        if (strcmp(argv[first], "drop") != 0 || argc - first > 2)
            flags_refuse("it takes no argument, or drop, or drop and one model");
        TRY(attnd_connect(&connection, &client, error));
        return model ? drop_named(client, model, error) : attnd_cache_drop(client, NULL, error);
    }
    TRY(report_fetch_once(&connection, "status", &report, error));
    print_report(report);
    return ATTND_OK;
}

const struct command cache_command = {"cache", "Show the cached prefixes, or drop them", cache_run};
