/* On Windows the daemon is never a service: it takes handles out of its clients, which only their own user
 * may do. */
#include "daemon/manager.h"

#include <uv.h>

#include <mmsystem.h>

const struct manager_signal manager_signals[MANAGER_SIGNALS] = {
    {SIGINT, "Ctrl-C", false},
    {SIGBREAK, "Ctrl-Break", false},
    {SIGHUP, "the closing of its console", false},
};

void manager_prepare_process(void)
{
    SetDllDirectoryW(L""); /* so that what HIP loads by name is not looked for in the current folder */
    timeBeginPeriod(1);    /* or every short wait for a GPU would last 15.6 ms */
}

attnd_status manager_init(struct manager *manager, attnd_error *error)
{
    (void)error;
    *manager = (struct manager){.socket = -1};
    return ATTND_OK;
}
