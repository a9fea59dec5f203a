/* What a process brings with it: its variables and limits, and its way to the daemon. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/cleanup.h"
#include "base/macros.h"
#include "client/attnctl/doctor/exam.h"
#include "client/attnctl/flags.h"

#define ENOUGH_MEMLOCK GIB

static void exam_variables(struct exam *exam)
{
    static const char *const filters[] = {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
                                          "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"};
    const char *disguise = getenv("HSA_OVERRIDE_GFX_VERSION");

    if (disguise) {
        exam_find(exam, WARNING, "HSA_OVERRIDE_GFX_VERSION=%s makes every AMD GPU pose as that chip",
                  text_escape(disguise).string);
        exam_advise(
            "Unset it. attnd has code for each chip that it supports, and another chip's code may fault.");
    }
    for (size_t i = 0; i < ARRAY_SIZE(filters); i++) {
        const char *value = getenv(filters[i]);

        if (!value)
            continue;
        exam_find(exam, WARNING, "%s=%s hides the GPUs that it does not list, and renumbers the rest",
                  filters[i], text_escape(value).string);
        exam_advise("Unless a batch scheduler set it, unset it, and choose with attnd --device.");
    }
}

void exam_environment(struct exam *exam)
{
    struct rlimit limit;

    exam_variables(exam);
    if (exam->usable_gpus && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur < ENOUGH_MEMLOCK) {
        exam_find(exam, WARNING,
                  "the memlock limit is %s, so a daemon started from here may be unable to pin buffers",
                  text_bytes(limit.rlim_cur).string);
        exam_advise(
            "Raise it with `ulimit -l unlimited` or in /etc/security/limits.conf, or use attnd.service.");
    }
}

static void exam_devices(struct exam *exam, attnd_client *client)
{
    attnd_device device = {.size = sizeof device};
    bool has_gpu = false;

    for (uint32_t index = 0; attnd_get_device(client, index, &device, NULL) == ATTND_OK; index++) {
        exam_find(exam, FINE, "the daemon has %s: %s (%s)", device.name, device.model, device.arch);
        has_gpu |= strcmp(device.name, "cpu") != 0;
    }
    if (exam->usable_gpus && !has_gpu) {
        exam_find(exam, WARNING, "the daemon uses no GPU, though there is one");
        exam_advise("Its log says why: see `journalctl -u attnd`. Restart it once the cause is mended.");
    }
}

void exam_daemon(struct exam *exam)
{
    CLEANUP(cleanup_client) attnd_client *client = NULL;
    attnd_error error = ATTND_ERROR_INIT;
    char standard[PATH_MAX] = "";
    const char *path = exam->connection.socket ? exam->connection.socket : standard;

    attnd_socket_path(standard, sizeof standard, NULL);
    if (access(path, W_OK) != 0 && errno == EACCES) {
        exam_access(exam, path);
        return;
    }
    if (attnd_connect(&exam->connection, &client, &error) != ATTND_OK) {
        exam_find(exam, PROBLEM, "%s", error.message);
        if (error.status == ATTND_CANCELLED)
            exam_advise("It is stopped, stuck or still starting. See `journalctl -u attnd`, and restart it.");
        return;
    }
    exam_find(exam, FINE, "a daemon answers on %s", path);
    exam_devices(exam, client);
}
