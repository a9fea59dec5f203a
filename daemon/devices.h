/* Turns the names given to --device into the engine's devices, and logs what it took and why. Main thread. */
#pragma once

#include "daemon/engine/engine.h"

attnd_status devices_add(struct engine *engine, const char *name, const struct device_options *options,
                         attnd_error *error);
