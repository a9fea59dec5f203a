#include "tests/op/pattern.h"

#include <math.h>
#include <stdlib.h>

#include "base/macros.h"

enum pattern_kind {
    PATTERN_PADDING,
    PATTERN_DOCUMENTS,
    PATTERN_BAND,
    PATTERN_BLOCKS,
    PATTERN_KINDS,
};

struct pattern {
    enum pattern_kind kind;
    int64_t low, high; /* the keys that are no padding, the ends of two documents, or the band's diagonals */
    int64_t side;      /* of a block */
    int64_t prefix;    /* the first keys, which every query sees */
    uint64_t seed;
    bool causal;
};

static struct pattern pattern_draw(struct rig *rig, int64_t columns)
{
    static const int64_t sides[] = {16, 24, 32, 64, 64, 128};
    struct pattern pattern = {.kind = (enum pattern_kind)rig_draw(rig, 0, PATTERN_KINDS - 1)};
    int64_t step = rig_chance(rig, 0.4) ? 64 : 1;

    pattern.low = rig_draw(rig, 0, columns * 2 / 3) / step * step;
    pattern.high = rig_draw(rig, pattern.low, columns) / step * step;
    pattern.side = sides[rig_draw(rig, 0, ARRAY_SIZE(sides) - 1)];
    pattern.prefix = rig_chance(rig, 0.2) ? rig_draw(rig, 1, 20) : 0;
    pattern.seed = noise_bits(&rig->noise);
    pattern.causal = pattern.kind != PATTERN_BAND && rig_chance(rig, 0.3);
    return pattern;
}

/* Half of the blocks are empty. Of the rest most are full, and some show or hide only a score or two. */
static bool blocks_show(const struct pattern *pattern, int64_t query, int64_t key)
{
    struct noise noise = {pattern->seed + (uint64_t)(query / pattern->side * 1000 + key / pattern->side)};
    uint64_t kind = noise_bits(&noise) % 8, area = (uint64_t)(pattern->side * pattern->side);
    bool chosen =
        noise_bits(&noise) % area == (uint64_t)(query % pattern->side * pattern->side + key % pattern->side);

    return kind < 4 ? kind == 0 && chosen : kind > 4 || !chosen;
}

/* `query` is where the row stands among the keys. */
static bool pattern_shows(const struct pattern *pattern, int64_t query, int64_t key)
{
    if (key < pattern->prefix)
        return true;
    if (pattern->causal && key > query)
        return false;
    switch (pattern->kind) {
    case PATTERN_PADDING:
        return key >= pattern->low && key < pattern->high;
    case PATTERN_DOCUMENTS:
        return (query < pattern->low) == (key < pattern->low) &&
               (query < pattern->high) == (key < pattern->high);
    case PATTERN_BAND:
        return key >= query - pattern->low / 2 && key <= query + pattern->high / 8;
    default:
        return blocks_show(pattern, query, key);
    }
}

void pattern_fill(struct rig *rig, const attnd_tensor *tensor)
{
    int64_t columns = tensor->shape[tensor->rank - 1],
            rows = tensor->rank > 1 ? tensor->shape[tensor->rank - 2] : 1;
    bool is_mask = tensor->dtype == ATTND_BOOL;

    for (int64_t first = 0; first < element_count(tensor); first += rows * columns) {
        struct pattern pattern = pattern_draw(rig, columns);

        /* A bias keeps its values from this key on. Before it, it only hides. */
        int64_t first_biased = is_mask || rig_chance(rig, 0.6) ? columns : rig_draw(rig, 0, columns);
        for (int64_t i = 0; i < rows * columns; i++) {
            if (!pattern_shows(&pattern, i / columns + MAX(columns - rows, 0), i % columns))
                element_set(tensor, first + i, is_mask ? false : -INFINITY);
            else if (i % columns < first_biased)
                element_set(tensor, first + i, is_mask ? true : 0);
        }
    }
}
