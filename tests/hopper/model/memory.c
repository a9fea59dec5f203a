#include "tests/hopper/model/memory.h"

#include <string.h>

#include "base/macros.h"
#include "reference/element.h"

#define SHARED_START 1024 /* the card keeps what lies below for itself */
#define ROWS 16
#define DEPTH 16
#define MAX_N 256

__attribute__((visibility("default"), aligned(1024))) char gpu_shared[227 * KIB];
static uint32_t shared_bytes;

void memory_reset(uint32_t bytes)
{
    if (bytes > sizeof gpu_shared)
        chip_fail("a block asks for more shared memory than the card has");
    shared_bytes = bytes;
    memset(gpu_shared, 0xFF, bytes);
}

uint32_t chip_shared_address(const void *pointer)
{
    return SHARED_START + (uint32_t)((const char *)pointer - gpu_shared);
}

static char *shared_at(uint32_t address, uint32_t bytes)
{
    if (address < SHARED_START || address - SHARED_START + bytes > shared_bytes)
        chip_fail("an address is outside the block's shared memory");
    return gpu_shared + address - SHARED_START;
}

const uint16_t *chip_shared_row(uint32_t address)
{
    if (address % 16 != 0)
        chip_fail("a matrix's row is not aligned");
    return (const void *)shared_at(address, 16);
}

/* The eight 16-byte parts of a 128-byte row are permuted by the row's number. */
static uint32_t swizzled(uint32_t address)
{
    return address ^ (address >> 7 & 7) << 4;
}

static uint32_t box_bytes(const struct gpu_tensor_map *map)
{
    if (map->box[2] * map->box[3] * map->box[4] != 1)
        chip_fail("a box has more than two axes");
    return map->box[0] * map->box[1] * type_size(map->type);
}

void memory_start_copy(const struct box_copy *copy)
{
    if (copy->destination % (copy->map.swizzle_bytes ? 1024 : 128) != 0)
        chip_fail("a copy's destination is not aligned");
    if (copy->at[0] * type_size(copy->map.type) % 16 != 0)
        chip_fail("a copy's source is not aligned");
    memset(shared_at(copy->destination, box_bytes(&copy->map)), 0xFF, box_bytes(&copy->map));
}

/* NULL if the element is outside the map. Addresses wrap, as on the card. */
static const void *map_element(const struct box_copy *copy, uint32_t column, uint32_t row)
{
    uint64_t address = copy->map.address;

    for (int axis = 0; axis < 5; axis++) {
        uint64_t index = (uint64_t)copy->at[axis] + (axis == 0 ? column : axis == 1 ? row : 0);

        if (index >= copy->map.shape[axis])
            return NULL;
        address += index * (axis == 0 ? (uint64_t)type_size(copy->map.type) : copy->map.stride_bytes[axis]);
    }
    return (const void *)(uintptr_t)address;
}

uint32_t memory_finish_copy(const struct box_copy *copy)
{
    static const char zero[sizeof(float)];
    uint32_t size = type_size(copy->map.type), address = copy->destination;

    for (uint32_t row = 0; row < copy->map.box[1]; row++) {
        for (uint32_t column = 0; column < copy->map.box[0]; column++, address += size) {
            const void *element = map_element(copy, column, row);

            memcpy(shared_at(copy->map.swizzle_bytes ? swizzled(address) : address, size), element ?: zero,
                   size);
        }
    }
    return box_bytes(&copy->map);
}

uint32_t chip_round(uint32_t type, float value)
{
    uint16_t bits;

    element_store((attnd_dtype)type, &bits, value);
    return bits;
}

static float widen(uint32_t type, const void *element)
{
    static float tables[TYPE_BF16 + 1][1 << 16];
    float *table = tables[type];
    uint16_t bits;

    if (table[0x3C00] == 0)
        for (uint32_t i = 0; i < 1 << 16; i++)
            table[i] = (float)element_load((attnd_dtype)type, &(uint16_t){(uint16_t)i});
    memcpy(&bits, element, sizeof bits);
    return table[bits];
}

static float tile_element(uint32_t type, uint64_t descriptor, uint32_t row, uint32_t column)
{
    uint32_t start = (descriptor & 0x3FFF) * 16, chunk = (descriptor >> 16 & 0x3FFF) * 16;
    uint32_t eight_rows = (descriptor >> 32 & 0x3FFF) * 16;
    uint32_t address = start + column / 64 * chunk + row / 8 * eight_rows + row % 8 * 128 + column % 64 * 2;

    return widen(type, shared_at(swizzled(address), 2));
}

static int register_row(int lane, int i)
{
    return lane / 4 + i / 2 % 2 * 8;
}

static int register_column(int lane, int i)
{
    return lane % 4 * 2 + i / 4 * 8 + i % 2;
}

static void load_a(float a[ROWS][DEPTH], const struct chip_product lanes[LANES], int warp)
{
    for (int lane = 0; lane < LANES; lane++) {
        const struct chip_product *part = &lanes[lane];

        for (int i = 0; i < DEPTH / 2; i++) {
            int row = register_row(lane, i), column = register_column(lane, i);

            a[row][column] = part->a_pairs ? widen(part->type, (const uint16_t *)part->a_pairs + i)
                                           : tile_element(part->type, part->a, warp * ROWS + row, column);
        }
    }
}

void memory_multiply(const struct chip_product lanes[LANES], int warp)
{
    const struct chip_product *first = lanes;
    float a[ROWS][DEPTH], b[MAX_N], d[ROWS][MAX_N] = {0};

    load_a(a, lanes, warp);
    for (int k = 0; k < DEPTH; k++) {
        for (int n = 0; n < first->n; n++)
            b[n] = first->a_pairs ? tile_element(first->type, first->b, k, n)
                                  : tile_element(first->type, first->b, n, k);
        for (int row = 0; row < ROWS; row++)
            for (int n = 0; n < first->n; n++)
                d[row][n] += a[row][k] * b[n];
    }
    for (int lane = 0; lane < LANES; lane++)
        for (int i = 0; i < first->n / 2; i++)
            lanes[lane].d[i] =
                (first->add ? lanes[lane].d[i] : 0) + d[register_row(lane, i)][register_column(lane, i)];
}
