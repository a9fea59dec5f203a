#pragma once

#define WAVE_LANES 64

#include "kernels/gpu/family/amd/target.h"
