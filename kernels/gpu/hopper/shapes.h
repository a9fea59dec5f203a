/* The shape of each pass at dims 64, 128 and 256, chosen by measurement. meson.build has the number of
 * warpgroups too, as each module's threads. Only pass.h includes this. */
#pragma once

// clang-format off
static const struct pass_shape pass_shapes[HOPPER_PASSES][3] = {
    /* The columns are the fields of struct pass_shape. */
    [HOPPER_FORWARD] = {[0] = {4,    64,  2,  {4, 4}, true,   24,   850},
                        [1] = {2,   128,  2,  {2, 2}, true,   40,  1330},
                        [2] = {2,    80,  1,  {2, 2}, true,   24,  1650}},
    [HOPPER_DQ]      = {[0] = {2,   128,  2,  {4, 4}, false,  40,  1330},
                        [1] = {2,   128,  1,  {3, 2}, false,  24,  2150},
                        [2] = {2,    48,  1,  {2, 2}, false,  40,  1900}},
    [HOPPER_DKDV]    = {[0] = {2,   128,  2,  {4, 4}, true,   24,  1700},
                        [1] = {2,    64,  1,  {4, 4}, true,   40,  1550}},
    [HOPPER_DK]      = {[2] = {2,    48,  1,  {2, 2}, true,   40,  1900}},
    [HOPPER_DV]      = {[2] = {2,    64,  1,  {2, 3}, true,   40,  1550}},
};
// clang-format on
