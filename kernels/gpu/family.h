/* A family is the chips that share a tile layer and shapes. Its folder in family/ has target.h, tile.h and
 * shapes.h. The build names the folder in GPU_FAMILY. */
#pragma once

#ifndef GPU_FAMILY
#error "the build must name a family"
#endif

#define FAMILY_QUOTE(text) #text
#define FAMILY_PATH(text) FAMILY_QUOTE(text)
// clang-format off
#define FAMILY_HEADER(name) FAMILY_PATH(kernels/gpu/family/GPU_FAMILY/name) // NOLINT(bugprone-macro-parentheses)
// clang-format on
