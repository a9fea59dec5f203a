/* The types and constants that differ between systems. */
#pragma once

#ifdef _WIN32
#include "os/windows/system.h"
#else
#include "os/linux/system.h"
#endif
