/* This process's variables, and its connection to the daemon. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/command.h"
#include "client/attnctl/doctor/check.h"

void check_variables(struct check *check)
{
    static const char *const filters[] = {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
                                          "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"};
    const char *override = getenv("HSA_OVERRIDE_GFX_VERSION");

    if (override) {
        check_report(check, WARNING, "HSA_OVERRIDE_GFX_VERSION=%s makes every AMD GPU pose as that chip",
                     text_escape(override).string);
        check_advise(
            "Unset it. attnd has code for each chip that it supports, and another chip's code may fault.");
    }
    for (size_t i = 0; i < ARRAY_SIZE(filters); i++) {
        const char *value = getenv(filters[i]);

        if (!value)
            continue;
        check_report(check, WARNING, "%s=%s hides the GPUs that it does not list, and renumbers the rest",
                     filters[i], text_escape(value).string);
        check_advise("Unless a batch scheduler set it, unset it, and choose with attnd --device.");
    }
}

static void check_devices(struct check *check, attnd_client *client)
{
    attnd_device device = {.size = sizeof device};
    bool has_gpu = false;

    for (uint32_t index = 0; attnd_get_device(client, index, &device, NULL) == ATTND_OK; index++) {
        check_report(check, FINE, "the daemon has %s: %s (%s)", device.name, device.model, device.arch);
        has_gpu |= strcmp(device.name, "cpu") != 0;
    }
    if (check->usable_gpus && !has_gpu) {
        check_report(check, WARNING, "the daemon uses no GPU, though there is one");
        check_advise("Its log says why: see %s. Restart it once the cause is fixed.", check_log_place);
    }
}

void check_daemon(struct check *check)
{
    CLEANUP(cleanup_client) attnd_client *client = NULL;
    attnd_error error = ATTND_ERROR_INIT;
    char standard[PATH_MAX] = "";
    const char *path = check->connection.socket ? check->connection.socket : standard;

    attnd_socket_path(standard, sizeof standard, NULL);
    if (!check_socket_access(check, path))
        return;
    if (attnd_connect(&check->connection, &client, &error) != ATTND_OK) {
        check_report(check, PROBLEM, "%s", error.message);
        if (error.status == ATTND_CANCELLED)
            check_advise("It is stopped, stuck or still starting. See %s, and restart it.", check_log_place);
        return;
    }
    check_report(check, FINE, "a daemon answers on %s", path);
    check_devices(check, client);
}
