/* Masks with random structure, as models have them: padding, documents, bands and blocks. */
#pragma once

#include "tests/op/rig.h"

/* Rewrites a mask, or a bias as one that hides by -inf, with a new pattern for each sequence and head. */
void pattern_fill(struct rig *rig, const attnd_tensor *tensor);
