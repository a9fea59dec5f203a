#include "daemon/log.h"
#include "daemon/service.h"

/* The units do not restart the daemon after this status, since it would fail again. */
#define EXIT_USAGE 2

int main(int argc, char **argv)
{
    static struct service service;
    attnd_error error = ATTND_ERROR_INIT;
    int result = EXIT_SUCCESS;

    manager_prepare_process();
    if (options_parse(&service.options, argc, argv, &error) != ATTND_OK) {
        log_line(LOG_ERR, "%s; see attnd --help", error.message);
        result = EXIT_USAGE;
    } else if (options_make_policy(&service.options, &service.policy, &error) != ATTND_OK) {
        log_line(LOG_ERR, "%s", error.message);
        result = EXIT_USAGE;
    } else if (service_run(&service, &error) != ATTND_OK) {
        log_line(LOG_ERR, "%s", error.message);
        result = EXIT_FAILURE;
    }
    policy_destroy(&service.policy);
    options_destroy(&service.options);
    return result;
}
