/* The host buffer of a tensor, which has a page to spare at each end. Linux shows whether those were touched.
 */
#pragma once

#include "tests/op/rig.h"

size_t region_page_size(void);

/* Gives a region that has its size a buffer and bytes. */
void region_map(struct rig *rig, struct region *region);
void region_unmap(struct region *region);

/* Whether the spare pages are known to be untouched, and the rest is not. */
bool region_has_holes(const struct region *region);
