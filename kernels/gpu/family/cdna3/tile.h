#pragma once

#include "kernels/gpu/family/cdna2/tile.h"
