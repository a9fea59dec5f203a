/* The self-test on one of the daemon's devices, before it serves anyone, on the thread that opened it. */
#pragma once

#include "daemon/device/device.h"

attnd_status self_test_on_device(struct device *device, bool is_amd, uint64_t hang_ns, attnd_error *error);
