/* The method that runs forward and backward jobs on Hopper's own kernels. docs/hopper.md says which it suits.
 */
#pragma once

#include "kernels/gpu/plan.h"

extern const struct gpu_method hopper_method;
