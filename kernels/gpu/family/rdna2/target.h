#pragma once

#define WAVE_LANES 32

#include "kernels/gpu/family/amd/target.h"
