/* The instructions that a wave's lanes carry out together. A lane gives its operands in one place and finds
 * its result in another, because the first lane reaches its next instruction before the last has woken. */
#include <string.h>

#include "tests/standin/block.h"

static uint32_t given[LANE_MAX_WAVE];
static struct lane_values exchanged;

static void exchange_step(void)
{
    exchanged.active = block.active;
    memcpy(exchanged.of, given, sizeof(given));
}

const struct lane_values *lane_exchange(uint32_t value)
{
    given[block.lane] = value;
    block_meet(exchange_step);
    return &exchanged;
}

static uint64_t votes, ballot;

static void ballot_step(void)
{
    ballot = votes;
    votes = 0;
}

uint64_t lane_ballot(bool condition)
{
    votes |= (uint64_t)condition << block.lane;
    block_meet(ballot_step);
    return ballot;
}

/* Each instruction multiplies 16 x 16 matrices. For lane l and its element i:
 *
 *              A's row, B's and D's column   k                  D's row
 *     MFMA     l % 16                        4 * (l / 16) + i   4 * (l / 16) + i
 *     WMMA     l % 16, in both half-waves    i                  2 * i + l / 16
 *     RDNA4's  l % 16                        8 * (l / 16) + i   8 * (l / 16) + i
 */
#define SIZE 16
#define MFMA_HELD 4
#define RDNA4_HELD 8

typedef float half_column __attribute__((vector_size(SIZE / 2 * sizeof(float))));

/* Operands by row of A or column of B, then by k. Only WMMA's upper half-wave fills the second of each. */
static _Alignas(64) float a_given[2][SIZE][SIZE], b_given[2][SIZE][SIZE];

/* By column, with its rows in the order in which the lanes hold them. */
static half_column products[SIZE][2];

static void product_begin(unsigned lanes)
{
    if ((unsigned)__builtin_popcountll(block.active) != lanes)
        block_abort("a matrix instruction needs every lane of its wave");
}

static void multiply(bool even_rows_first, unsigned lanes)
{
    half_column a_columns[SIZE][2];

    product_begin(lanes);
    for (unsigned row = 0; row < SIZE; row++) {
        unsigned half = even_rows_first ? row % 2 : row / 8, place = even_rows_first ? row / 2 : row % 8;

        for (unsigned k = 0; k < SIZE; k++)
            ((float *)&a_columns[k][half])[place] = a_given[0][row][k];
    }
    for (unsigned column = 0; column < SIZE; column++) {
        half_column first = {0}, second = {0};

        for (unsigned k = 0; k < SIZE; k++) {
            first += a_columns[k][0] * b_given[0][column][k];
            second += a_columns[k][1] * b_given[0][column][k];
        }
        products[column][0] = first;
        products[column][1] = second;
    }
}

static void mfma_step(void)
{
    multiply(false, 64);
}

const float *lane_mfma(const float *a, const float *b)
{
    size_t line = block.lane % SIZE, first = (size_t)block.lane / SIZE * MFMA_HELD;

    memcpy(&a_given[0][line][first], a, MFMA_HELD * sizeof(float));
    memcpy(&b_given[0][line][first], b, MFMA_HELD * sizeof(float));
    block_meet(mfma_step);
    return (const float *)products[line] + first;
}

static bool same_bits(const void *a, const void *b, size_t bytes)
{
    return memcmp(a, b, bytes) == 0;
}

static void wmma_step(void)
{
    multiply(true, 32);
    if (!same_bits(a_given[0], a_given[1], sizeof(a_given[0])) ||
        !same_bits(b_given[0], b_given[1], sizeof(b_given[0])))
        block_abort("the two half-waves give WMMA different operands");
}

const float *lane_wmma(const float *a, const float *b)
{
    unsigned line = block.lane % SIZE, half = block.lane / SIZE;

    memcpy(a_given[half][line], a, SIZE * sizeof(float));
    memcpy(b_given[half][line], b, SIZE * sizeof(float));
    block_meet(wmma_step);
    return (const float *)&products[line][half];
}

static void wmma_rdna4_step(void)
{
    multiply(false, 32);
}

const float *lane_wmma_rdna4(const float *a, const float *b)
{
    size_t line = block.lane % SIZE, first = (size_t)block.lane / SIZE * RDNA4_HELD;

    memcpy(&a_given[0][line][first], a, RDNA4_HELD * sizeof(float));
    memcpy(&b_given[0][line][first], b, RDNA4_HELD * sizeof(float));
    block_meet(wmma_rdna4_step);
    return (const float *)products[line] + first;
}

/* By half-wave, number and lane. */
static _Alignas(64) float row_given[2][SIZE / 2][SIZE], row_shared[2][SIZE / 2][SIZE];

static void row_share_step(void)
{
    product_begin(32);
    memcpy(row_shared, row_given, sizeof(row_given));
}

const float *lane_row_share(const float *own)
{
    unsigned line = block.lane % SIZE, half = block.lane / SIZE;

    for (unsigned i = 0; i < SIZE / 2; i++)
        row_given[half][i][line] = own[i];
    block_meet(row_share_step);
    return row_shared[half][0];
}
