#pragma once

#include "kernels/gpu/family/cdna2/target.h"
