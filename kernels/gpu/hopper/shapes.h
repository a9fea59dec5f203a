/* The variants of the kernels, and the shape of each one's passes, chosen by measurement. A job runs on the
 * first variant that can serve it, or for a pass on one that follows it with the same dims and is estimated
 * to be faster. meson.build lists the same modules. Only pass.h includes this. */
#pragma once

enum {
    VARIANT_64,
    VARIANT_64_SHORT,
    VARIANT_64_FEW_KEYS,
    VARIANT_128,
    VARIANT_192_128,
    VARIANT_192,
    VARIANT_256,
    VARIANT_384,
    VARIANT_512,
    VARIANT_576_512,
    VARIANT_64_GENERAL,
    VARIANT_128_GENERAL,
    VARIANT_256_GENERAL,
    VARIANTS,
};

// clang-format off
static const struct hopper_variant hopper_variants[VARIANTS] = {
    /*                      rows  consumers  step   stages        ping-pong  registers  ns: step, tile */
    [VARIANT_64] = {"64", 64, 64, false, {
        [HOPPER_FORWARD] = {256,  4,         64,    {4, 4, 2, 0}, true,      32,        850,  2800},
        [HOPPER_DQ]      = {128,  2,         128,   {4, 4, 2, 0}, false,     40,        1330, 2000},
        [HOPPER_DKDV]    = {128,  2,         128,   {4, 4, 2, 0}, false,     24,        1700, 1700}}},
    [VARIANT_64_SHORT] = {"64_short", 64, 64, false, {
        [HOPPER_FORWARD] = {128,  2,         128,   {4, 4, 2, 0}, true,      40,        1020, 1500},
        [HOPPER_DQ]      = {256,  4,         32,    {4, 4, 2, 0}, false,     32,        735,  2100}}},
    [VARIANT_64_FEW_KEYS] = {"64_few_keys", 64, 64, false, {
        [HOPPER_FORWARD] = {128,  2,         80,    {4, 4, 2, 0}, true,      40,        800,  1500}}},
    [VARIANT_128] = {"128", 128, 128, false, {
        [HOPPER_FORWARD] = {128,  2,         128,   {2, 2, 2, 0}, true,      40,        1330, 1330},
        [HOPPER_DQ]      = {128,  2,         128,   {3, 2, 1, 0}, false,     24,        2150, 2150},
        [HOPPER_DKDV]    = {128,  2,         64,    {4, 4, 1, 0}, true,      40,        1550, 1550}}},
    [VARIANT_192_128] = {"192_128", 192, 128, false, {
        [HOPPER_FORWARD] = {128,  2,         128,   {2, 2, 1, 0}, true,      40,        1650, 1650},
        [HOPPER_DQ]      = {128,  2,         96,    {2, 2, 1, 0}, false,     24,        2200, 2200},
        [HOPPER_DKDV]    = {128,  2,         48,    {3, 3, 1, 0}, false,     24,        1500, 1500}}},
    [VARIANT_192] = {"192", 192, 192, false, {
        [HOPPER_FORWARD] = {128,  2,         96,    {2, 2, 1, 0}, true,      40,        1500, 1500},
        [HOPPER_DQ]      = {128,  2,         64,    {3, 2, 1, 0}, false,     40,        1750, 1750},
        [HOPPER_DK]      = {128,  2,         64,    {3, 2, 1, 0}, true,      40,        1750, 1750},
        [HOPPER_DV]      = {128,  2,         96,    {2, 2, 1, 0}, true,      40,        1650, 1650}}},
    [VARIANT_256] = {"256", 256, 256, false, {
        [HOPPER_FORWARD] = {128,  2,         80,    {2, 2, 1, 0}, true,      24,        1650, 1650},
        [HOPPER_DQ]      = {128,  2,         48,    {2, 2, 1, 0}, false,     40,        1900, 1900},
        [HOPPER_DK]      = {128,  2,         48,    {2, 2, 1, 0}, true,      40,        1900, 1900},
        [HOPPER_DV]      = {128,  2,         64,    {2, 2, 1, 0}, true,      40,        1550, 1550}}},
    [VARIANT_384] = {"384", 384, 384, false, {
        [HOPPER_FORWARD] = {64,   2,         48,    {2, 2, 1, 0}, false,     40,        1400, 1400}}},
    [VARIANT_512] = {"512", 512, 512, false, {
        [HOPPER_FORWARD] = {64,   2,         32,    {2, 2, 1, 0}, false,     40,        1300, 1300}}},
    [VARIANT_576_512] = {"576_512", 576, 512, false, {
        [HOPPER_FORWARD] = {64,   2,         32,    {2, 2, 1, 0}, false,     40,        1400, 1400}}},
    [VARIANT_64_GENERAL] = {"64_general", 64, 64, true, {
        [HOPPER_FORWARD] = {256,  4,         64,    {4, 4, 2, 3}, true,      32,        1200, 2800},
        [HOPPER_DQ]      = {128,  2,         128,   {3, 3, 2, 2}, false,     40,        1700, 1700},
        [HOPPER_DKDV]    = {128,  2,         128,   {3, 3, 1, 2}, false,     24,        2100, 2100}}},
    [VARIANT_128_GENERAL] = {"128_general", 128, 128, true, {
        [HOPPER_FORWARD] = {128,  2,         128,   {2, 2, 1, 2}, true,      40,        1600, 1600},
        [HOPPER_DQ]      = {128,  2,         128,   {2, 2, 1, 1}, false,     24,        2500, 2500},
        [HOPPER_DKDV]    = {128,  2,         64,    {3, 3, 1, 3}, true,      24,        1800, 1800}}},
    [VARIANT_256_GENERAL] = {"256_general", 256, 256, true, {
        [HOPPER_FORWARD] = {128,  2,         64,    {2, 2, 1, 2}, true,      24,        1500, 1500},
        [HOPPER_DQ]      = {128,  2,         32,    {2, 2, 1, 2}, false,     40,        1600, 1600},
        [HOPPER_DK]      = {128,  2,         32,    {2, 2, 1, 2}, true,      40,        1600, 1600},
        [HOPPER_DV]      = {128,  2,         64,    {2, 2, 1, 1}, true,      40,        1700, 1700}}},
};
// clang-format on
