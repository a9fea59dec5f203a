/* The kernels that write a mask table. */
#include "kernels/gpu/mask/arguments.h"
#include "kernels/gpu/target.h"

enum {
    LANE_SHARE = MASK_TILE / WAVE_LANES, /* a lane's rows, or columns, of a tile */
    LOADS_IN_FLIGHT = 8,
};

struct source_tile {
    uint64_t address;
    int64_t row_bytes, column_bytes;
    int32_t rows, columns;
    uint32_t type;
};

/* What the elements seen so far have in common. */
struct summary {
    bool all_neutral; /* true, or a bias of 0 */
    bool all_hiding;  /* false, or a bias of -inf */
};

KERNEL_INLINE bool summary_is_mixed(struct summary summary)
{
    return !summary.all_neutral && !summary.all_hiding;
}

/* Rows and columns past the end are the last ones again. */
KERNEL_INLINE uint64_t element_address(const struct source_tile *tile, int32_t row, uint32_t column)
{
    return tile->address + (uint64_t)(MIN(row, tile->rows - 1) * tile->row_bytes +
                                      MIN((int32_t)column, tile->columns - 1) * tile->column_bytes);
}

/* Compares 16 bytes at a time with the usual bits. Any others count as mixed, which is slower but right. */
KERNEL_INLINE struct summary summarize_aligned(const struct source_tile *tile)
{
    const uint32_t row_chunks = MASK_TILE / 16 * (uint32_t)type_size(tile->type),
                   chunks = (uint32_t)tile->rows * row_chunks;
    const uint32_t neutral = tile->type == TYPE_BOOL ? 0x01010101 : 0;
    const uint32_t hiding = tile->type == TYPE_BOOL   ? 0
                            : tile->type == TYPE_FP16 ? 0xFC00FC00
                            : tile->type == TYPE_BF16 ? 0xFF80FF80
                                                      : 0xFF800000;
    struct summary summary = {true, true};

    for (uint32_t first = 0; first < chunks && !summary_is_mixed(summary);
         first += LOADS_IN_FLIGHT * WAVE_LANES) {
        u32x4 not_neutral = 0, not_hiding = 0;

        UNROLL for (uint32_t i = 0; i < LOADS_IN_FLIGHT; i++)
        {
            uint32_t chunk = MIN(first + i * WAVE_LANES + lane_index(), chunks - 1);
            uint64_t row = element_address(tile, (int32_t)(chunk >> __builtin_ctz(row_chunks)), 0);
            u32x4 words = ((const GLOBAL u32x4 *)(uintptr_t)row)[chunk & (row_chunks - 1)];

            not_neutral |= words ^ neutral;
            not_hiding |= words ^ hiding;
        }
        summary.all_neutral &= !wave_any(__builtin_reduce_or(not_neutral));
        summary.all_hiding &= !wave_any(__builtin_reduce_or(not_hiding));
    }
    return summary;
}

/* Of a bias's first `rows` rows. */
KERNEL_INLINE struct summary summarize_floats(const struct source_tile *tile, int32_t rows)
{
    struct summary summary = {true, true};

    for (int32_t row = 0; row < rows && !summary_is_mixed(summary); row++) {
        UNROLL for (uint32_t i = 0; i < LANE_SHARE; i++)
        {
            struct view element = {.address = element_address(tile, row, i * WAVE_LANES + lane_index()),
                                   .type = tile->type};
            float bias = view_load(&element, 0);

            summary.all_neutral &= !wave_any(bias != 0);
            summary.all_hiding &= !wave_any(bias != -INFINITE);
        }
    }
    return summary;
}

KERNEL_INLINE bool tile_is_aligned(const struct source_tile *tile)
{
    return tile->columns == MASK_TILE && tile->column_bytes == type_size(tile->type) &&
           (tile->address | (uint64_t)tile->row_bytes) % 16 == 0;
}

/* One row is enough to tell a learned bias, so that it is not read twice. */
KERNEL_INLINE struct summary summarize_bias(const struct source_tile *tile)
{
    struct summary first_row = summarize_floats(tile, 1);

    if (summary_is_mixed(first_row) || tile->rows == 1)
        return first_row;
    return tile_is_aligned(tile) ? summarize_aligned(tile) : summarize_floats(tile, tile->rows);
}

/* Word i of a lane is that of row, or column, i * WAVE_LANES + lane_index(). */
struct tile_words {
    uint64_t by_query[LANE_SHARE], by_key[LANE_SHARE];
};

KERNEL_INLINE struct summary pack_bits(const struct source_tile *tile, struct tile_words *words)
{
    struct summary summary = {true, true};

    for (int32_t first = 0; first < tile->rows; first += LOADS_IN_FLIGHT) {
        uint8_t bytes[LOADS_IN_FLIGHT][LANE_SHARE];

        UNROLL for (int32_t r = 0; r < LOADS_IN_FLIGHT; r++) UNROLL for (uint32_t i = 0; i < LANE_SHARE; i++)
            bytes[r][i] = *(const GLOBAL uint8_t *)(uintptr_t)element_address(tile, first + r,
                                                                              i * WAVE_LANES + lane_index());
        UNROLL for (int32_t r = 0; r < LOADS_IN_FLIGHT; r++)
        {
            uint64_t word = 0;

            UNROLL for (uint32_t i = 0; i < LANE_SHARE; i++)
            {
                word |= wave_ballot(bytes[r][i] != 0) << i * WAVE_LANES;
                words->by_key[i] |= (uint64_t)(bytes[r][i] != 0) << (first + r);
            }
            UNROLL for (uint32_t i = 0; i < LANE_SHARE; i++) words->by_query[i] =
                i * WAVE_LANES + lane_index() == (uint32_t)(first + r) ? word : words->by_query[i];
            summary.all_neutral &= word == UINT64_MAX;
            summary.all_hiding &= word == 0;
        }
    }
    return summary;
}

KERNEL_INLINE struct summary write_words(const struct source_tile *tile, const struct mask_map *map,
                                         uint64_t number)
{
    struct summary summary =
        tile->rows > 1 && tile_is_aligned(tile) ? summarize_aligned(tile) : (struct summary){0};
    const uint64_t fill = summary.all_neutral ? UINT64_MAX : 0;
    struct tile_words words;

    UNROLL for (uint32_t i = 0; i < LANE_SHARE; i++) words.by_query[i] = words.by_key[i] = fill;
    if (summary_is_mixed(summary))
        summary = pack_bits(tile, &words);

    UNROLL for (uint32_t i = 0; i < LANE_SHARE; i++)
    {
        uint32_t own = i * WAVE_LANES + lane_index();

        if (own < map->query_words)
            ((GLOBAL uint64_t *)(uintptr_t)map->by_query)[number * map->query_words + own] =
                words.by_query[i];
        /* A lone row may stand for every query. */
        if (map->by_key)
            ((GLOBAL uint64_t *)(uintptr_t)map->by_key)[number * MASK_TILE + own] =
                tile->rows == 1 ? -(words.by_key[i] & 1) : words.by_key[i];
    }
    return summary;
}

KERNEL_INLINE struct source_tile source_tile_of(const struct mask_map_arguments *arguments, uint32_t number)
{
    const struct view *view = &arguments->view;
    const int64_t size = type_size(view->type);
    const uint32_t row = number / arguments->tiles.columns, head = row / arguments->tiles.rows;
    const int32_t key = (int32_t)(number % arguments->tiles.columns) * MASK_TILE,
                  query = (int32_t)(row % arguments->tiles.rows) * MASK_TILE;

    return (struct source_tile){
        .address = view->address + (uint64_t)(size * view_index(view, head / arguments->tiles.heads,
                                                                head % arguments->tiles.heads, query, key)),
        .row_bytes = view->row * size,
        .column_bytes = view->column * size,
        .rows = MIN((int32_t)arguments->elements.rows - query, MASK_TILE),
        .columns = MIN((int32_t)arguments->elements.columns - key, MASK_TILE),
        .type = view->type,
    };
}

/* A wave takes a tile. */
KERNEL void mask_map_write(struct mask_map_arguments arguments)
{
    const uint32_t number = arguments.first_tile + block_index() * (MASK_THREADS / WAVE_LANES) + wave_index();

    if (number >= arguments.end_tile)
        return;

    const struct source_tile tile = source_tile_of(&arguments, number);
    const bool is_bias = tile.type != TYPE_BOOL;
    const struct summary summary =
        is_bias ? summarize_bias(&tile) : write_words(&tile, &arguments.map, number);
    if (lane_index() == 0)
        ((GLOBAL uint8_t *)(uintptr_t)arguments.map.flags)[number] =
            (summary.all_hiding ? 0 : MASK_VISIBLE) | (summary.all_neutral ? 0
                                                       : is_bias           ? MASK_HAS_BIAS
                                                                           : MASK_HAS_BITS);
}

KERNEL void mask_blocks_copy(struct mask_blocks_arguments arguments)
{
    const uint32_t number = block_index() * MASK_THREADS + thread_index();

    if (number >= arguments.count)
        return;

    const int64_t index = dense_index_in(&arguments.view, arguments.shape, number);
    const int32_t entry = arguments.view.type == TYPE_BOOL
                              ? ((const GLOBAL uint8_t *)(uintptr_t)arguments.view.address)[index] != 0
                              : ((const volatile GLOBAL int32_t *)(uintptr_t)arguments.view.address)[index];
    ((GLOBAL int32_t *)(uintptr_t)arguments.copy)[number] =
        entry >= 0 && entry <= arguments.greatest ? entry : BLOCK_HIDDEN;
}
