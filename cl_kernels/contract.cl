// Convolution and matrix product as an implicit GEMM, for any device and any types.
//
// Rows are output pixels, columns are output channels, and the depth runs over taps and input
// channels. A vector is LANES adjacent columns.
//
// Tuning parameters, with ITEMS_DOWN * ITEMS_ACROSS * SLICES = THREADS:
//
//   TILE_ROWS     rows of sums that a work-item keeps in registers; they share each weight
//   TILE_VECTORS  vectors of sums in each of those rows; they share each input
//   ITEMS_DOWN    work-items along the rows
//   ITEMS_ACROSS  work-items along the columns; neighbours read adjacent weights
//   SLICES        work-items along the depth, when there are too few outputs to fill the device
//
// The work-item that owns each vector of a work-group's outputs, if the first four are all 2:
//
//                 <-- ITEMS_ACROSS * TILE_VECTORS -->
//              ^  [   0   ][   1   ][   0   ][   1   ]  ^ TILE_ROWS
//   ITEMS_DOWN |  [   0   ][   1   ][   0   ][   1   ]  v
//  * TILE_ROWS |  [   2   ][   3   ][   2   ][   3   ]
//              v  [   2   ][   3   ][   2   ][   3   ]
//                 <-LANES->
//
// Operands come through the caches: mobile and Intel GPUs gain nothing from local memory.
//
// Other parameters, and generated functions:
//
//   ACC, MULTIPLY_ADD(x, w, acc)   the sum's type and its step
//   CHUNK                          elements of the depth that one iteration takes
//   ROWS, VECTORS, CHUNKS          one product's size: columns / LANES, and depth / CHUNK
//
//   load_x(PASS, product, row, chunk, OPERAND[CHUNK])        minus its zero point; 0 in the padding
//   load_w(PASS, product, vector, chunk, k, OPERAND[LANES])  minus its zero point
//   load_scales(PASS, vector, chunk, float[LANES])           if SCALED; they multiply a chunk's sums
//   finish(PASS, product, row, vector, ACC[LANES])           the epilogue

#define GROUP_ROWS (ITEMS_DOWN * TILE_ROWS)
#define GROUP_VECTORS (ITEMS_ACROSS * TILE_VECTORS)
#define GROUP_SUMS (GROUP_ROWS * GROUP_VECTORS)
#define GROUPS_DOWN CEIL_DIV(ROWS, GROUP_ROWS)
#define GROUPS_ACROSS CEIL_DIV(VECTORS, GROUP_VECTORS)
#define EACH_SUM \
    UNROLL for (int i = 0; i < TILE_ROWS; i++) UNROLL for (int j = 0; j < TILE_VECTORS; j++)
#define VECTOR(j) min(first_vector + across + (j) * ITEMS_ACROSS, VECTORS - 1)
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    const int product = group / (GROUPS_DOWN * GROUPS_ACROSS);
    const int first_row = group / GROUPS_ACROSS % GROUPS_DOWN * GROUP_ROWS;
    const int first_vector = group % GROUPS_ACROSS * GROUP_VECTORS;
    const int across = THREAD % ITEMS_ACROSS;
    const int down = THREAD / ITEMS_ACROSS % ITEMS_DOWN * TILE_ROWS;
    const int slice = THREAD / (ITEMS_ACROSS * ITEMS_DOWN);

    ACC acc[TILE_ROWS][TILE_VECTORS][LANES];
    EACH_SUM EACH_LANE acc[i][j][lane] = 0;

    AWAIT
    // Past an edge a work-item repeats the last row or column, which costs less than a branch.
    for (int chunk = slice; chunk < CHUNKS; chunk += SLICES) {
#if SCALED
        int sums[TILE_ROWS][TILE_VECTORS][LANES];
        EACH_SUM EACH_LANE sums[i][j][lane] = 0;
#else
#define sums acc
#endif
        OPERAND x[TILE_ROWS][CHUNK];
        UNROLL for (int i = 0; i < TILE_ROWS; i++)
            load_x(PASS, product, min(first_row + down + i, ROWS - 1), chunk, x[i]);
        UNROLL for (int k = 0; k < CHUNK; k++) {
            OPERAND w[TILE_VECTORS][LANES];
            UNROLL for (int j = 0; j < TILE_VECTORS; j++)
                load_w(PASS, product, VECTOR(j), chunk, k, w[j]);
            EACH_SUM EACH_LANE
                sums[i][j][lane] = MULTIPLY_ADD(x[i][k], w[j][lane], sums[i][j][lane]);
        }
#if SCALED
        EACH_SUM {
            float scales[LANES];
            load_scales(PASS, VECTOR(j), chunk, scales);
            EACH_LANE acc[i][j][lane] += scales[lane] * sums[i][j][lane];
        }
#endif
    }

#if SLICES == 1
    EACH_SUM {
        const int row = first_row + down + i, vector = first_vector + across + j * ITEMS_ACROSS;
        if (row < ROWS && vector < VECTORS) store(finish(PASS, product, row, vector, acc[i][j]));
    }
#else
    // Add the slices' sums in local memory, [slice][row][vector][lane], in a fixed order.
    local ACC* staged = (local ACC*)scratch;
    EACH_SUM {
        const int at = (slice * GROUP_ROWS + down + i) * GROUP_VECTORS + across + j * ITEMS_ACROSS;
        EACH_LANE staged[at * LANES + lane] = acc[i][j][lane];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = THREAD; at < GROUP_SUMS; at += THREADS) {
        ACC total[LANES];
        EACH_LANE total[lane] = 0;
        for (int from = at; from < SLICES * GROUP_SUMS; from += GROUP_SUMS)
            EACH_LANE total[lane] += staged[from * LANES + lane];
        const int row = first_row + at / GROUP_VECTORS, vector = first_vector + at % GROUP_VECTORS;
        if (row < ROWS && vector < VECTORS) store(finish(PASS, product, row, vector, total));
    }
#endif
}
