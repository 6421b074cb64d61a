// Attention with an online softmax, on matrix units (see ptx.cl). Scores stay in registers.
//
// A warp takes 16 rows through the keys, 16 at a time. Both products are laid out as in matrix.cl,
// with rows in the place of channels. The keys are ordered so that the first product's sums are
// already the second one's operands:
//
//   lane 4g + t  holds rows 2g and 2g + 1, their scores for keys [4t, 4t + 4) of a step, and their
//                sums for columns [8t, 8t + 8) of each block of 32
//
// Tuning parameters:
//
//   SLICES  warps that share 16 rows, and take turns at the steps. The other warps take other rows
//   BLOCKS  of columns for a work-group. Those that take the other columns repeat its scores
//
// Other parameters, and generated functions:
//
//   ROWS, KEYS, WIDTH         the sizes of one batch entry
//   RUNS, DEPTH_STEPS         the depth is RUNS runs of as many steps of 16. With one run, q stays in
//                             registers
//   PRODUCT, SPLIT            one of ptx.cl's products, and its conversion of floats to operands
//   ALONG_KEYS                whether a vector of v is four keys, rather than four columns
//   LANES                     adjacent columns that the epilogue takes at once
//   SCORE(product)            the score, before its bias
//
//   first_key(PASS, batch, row), last_key(PASS, batch, row)   the row masks all keys outside these
//   load_q(PASS, batch, row, quad, float[4]), load_k(PASS, batch, key, quad, float[4])
//   load_v(PASS, batch, key, column, float[4])                one of the two counts in fours
//   load_bias(PASS, batch, row, quad, float[4])
//   finish(PASS, batch, row, vector, float[LANES])            the epilogue
//
// The loads give zeros past the depth, the keys and the width.

#define WARPS_DOWN (THREADS / 32 / SLICES)
#define GROUP_ROWS (WARPS_DOWN * 16)
#define ROW_TILES CEIL_DIV(ROWS, GROUP_ROWS)
#define COLUMN_TILES CEIL_DIV(WIDTH, 32 * BLOCKS)
#define PITCH 36  // 32 sums, the largest score and the total
#define FOUR(i) UNROLL for (int i = 0; i < 4; i++)
#define BOTH(i) UNROLL for (int i = 0; i < 2; i++)
#define EACH_BLOCK UNROLL for (int b = 0; b < BLOCKS; b++)
#define EACH_DEPTH_STEP UNROLL for (int d = 0; d < DEPTH_STEPS; d++)
#define BITS_OF(a, b, c, d) as_uint4((float4)(a, b, c, d))
// The operands of 16 rows for half of a step, given each lane's four elements of its two rows.
#define HALF(x, h) SPLIT(BITS_OF(x[0][2 * h], x[1][2 * h], x[0][2 * h + 1], x[1][2 * h + 1]))
#define WHOLE(x) SPLIT(BITS_OF(x[0], x[1], x[2], x[3]))

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    // Under a causal mask the last rows see the most keys, so they start first.
    const int first_row = (ROW_TILES - 1 - (uint)group / COLUMN_TILES % ROW_TILES) * GROUP_ROWS;
    const int first_column = (uint)group % COLUMN_TILES * BLOCKS * 32;
    const int batch = (uint)group / (COLUMN_TILES * ROW_TILES);
    const int warp = THREAD / 32u, down = warp % WARPS_DOWN, slice = warp / WARPS_DOWN;
    const int g = THREAD % 32u / 4, t = THREAD % 4u;
    int row[2];
    BOTH(r) row[r] = min(first_row + down * 16 + 2 * g + r, ROWS - 1);

    AWAIT
    float q[DEPTH_STEPS][2][4];
#define QUAD(run) (((run) * DEPTH_STEPS + d) * 4 + t)
#define LOAD_Q(run) BOTH(r) load_q(PASS, batch, row[r], QUAD(run), q[d][r]);
    if (RUNS == 1) EACH_DEPTH_STEP LOAD_Q(0)

    // All warps of a work-group make the same number of steps, which the emulation needs.
    int first = KEYS, last = 0;
    UNROLL for (int i = 0; i < GROUP_ROWS; i += 32) {
        const int other = min(first_row + (i + THREAD % 32) % GROUP_ROWS, ROWS - 1);
        first = min(first, first_key(PASS, batch, other));
        last = max(last, last_key(PASS, batch, other));
    }
    if (BIASED) UNROLL for (int distance = 1; distance < min(GROUP_ROWS, 32); distance *= 2) {
        first = min(first, (int)shuffle_xor(first, distance EXCHANGE));
        last = max(last, (int)shuffle_xor(last, distance EXCHANGE));
    }

    float top[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};
    float4 acc[BLOCKS][4];
    EACH_BLOCK FOUR(i) acc[b][i] = 0;
    ROLLED for (int round = first / 16; round <= last / 16; round += SLICES) {
        // A warp past the end repeats the last step, and masks all of it.
        const int step = min(round + slice, last / 16);
        const int own = (round + slice) * 16 + t * 4;
        float k[DEPTH_STEPS][2][4], v[BLOCKS][4][4], score[2][4];
#define KEY(j) min(step * 16 + g / 2 * 4 + (j) * 2 + g % 2, KEYS - 1)
#define LOAD_K(run) BOTH(j) load_k(PASS, batch, KEY(j), QUAD(run), k[d][j]);
        if (RUNS == 1) EACH_DEPTH_STEP LOAD_K(0)
        BOTH(r) load_bias(PASS, batch, row[r], step * 4 + t, score[r]);
        EACH_BLOCK FOUR(i) {
            const int column = first_column + b * 32 + g * 4;
            if (ALONG_KEYS) load_v(PASS, batch, step * 4 + t, column + i, v[b][i]);
            else load_v(PASS, batch, step * 16 + t * 4 + i, column / 4u, v[b][i]);
        }

        float4 sums[2] = {(float4)0, (float4)0};
        ROLLED for (int run = 0; run < RUNS; run++) {
            if (RUNS > 1) EACH_DEPTH_STEP { LOAD_Q(run) LOAD_K(run) }
            EACH_DEPTH_STEP BOTH(j)
                sums[j] = PRODUCT(HALF(q[d], 0), HALF(q[d], 1), WHOLE(k[d][j]), sums[j] EXCHANGE);
        }
        const float products[2][4] = {{sums[0].x, sums[0].y, sums[1].x, sums[1].y},
                                      {sums[0].z, sums[0].w, sums[1].z, sums[1].w}};

        uint seen = 0;  // a bit for each of this lane's keys that some row does not mask
        float fading[2];
        BOTH(r) {
            float highest = top[r];
            FOUR(i) {
                const bool masked = own + i > last || score[r][i] == -INFINITY;
                score[r][i] = masked ? -INFINITY : SCORE(products[r][i]) + score[r][i];
                highest = fmax(highest, score[r][i]);
                seen |= (uint)!masked << i;
            }
            BOTH(i) highest = fmax(highest, as_float(shuffle_xor(as_uint(highest), 1 << i EXCHANGE)));
            fading[r] = fade(top[r], highest);
            top[r] = highest, total[r] *= fading[r];
            FOUR(i) total[r] += score[r][i] = fade(score[r][i], highest);
        }
        if (BIASED) UNROLL for (int distance = 4; distance < 32; distance *= 2)
            seen |= shuffle_xor(seen, distance EXCHANGE);

        EACH_BLOCK FOUR(i) {
            float values[4];  // a stale NaN has no effect
            FOUR(key) values[key] = BIASED && !(seen >> key & 1) ? 0
                                    : ALONG_KEYS ? v[b][i][key] : v[b][key][i];
            const float4 faded = acc[b][i] * (float4)(fading[0], fading[0], fading[1], fading[1]);
            acc[b][i] = PRODUCT(HALF(score, 0), HALF(score, 1), WHOLE(values), faded EXCHANGE);
        }
    }
    BOTH(r) BOTH(i) total[r] += as_float(shuffle_xor(as_uint(total[r]), 1 << i EXCHANGE));

    // Merge the slices in local memory, [slice][row][column], a block of columns at a time.
    local float* staged = (local float*)scratch;
    EACH_BLOCK {
        if (b) barrier(CLK_LOCAL_MEM_FENCE);
        local float4* mine = (local float4*)(staged + (warp * 16 + 2 * g) * PITCH) + 2 * t;
        mine[0] = (float4)(acc[b][0].x, acc[b][1].x, acc[b][2].x, acc[b][3].x);
        mine[1] = (float4)(acc[b][0].y, acc[b][1].y, acc[b][2].y, acc[b][3].y);
        mine[PITCH / 4] = (float4)(acc[b][0].z, acc[b][1].z, acc[b][2].z, acc[b][3].z);
        mine[PITCH / 4 + 1] = (float4)(acc[b][0].w, acc[b][1].w, acc[b][2].w, acc[b][3].w);
        if (b == 0 && t == 0) BOTH(r) mine[r * PITCH / 4 + 8] = (float4)(top[r], total[r], 0, 0);
        barrier(CLK_LOCAL_MEM_FENCE);

        ROLLED for (uint item = THREAD; item < GROUP_ROWS * 32 / LANES; item += THREADS) {
            const int own_row = item / (32 / LANES), column = item % (32 / LANES) * LANES;
            const int own_column = first_column + b * 32 + column;
            if (first_row + own_row >= ROWS || own_column >= WIDTH) continue;
#define STAGED(slice, at) staged[((slice) * GROUP_ROWS + own_row) * PITCH + (at)]
            float largest = -INFINITY, all = 0, merged[LANES] = {0};
            UNROLL for (int s = 0; s < SLICES; s++) largest = fmax(largest, STAGED(s, 32));
            UNROLL for (int s = 0; s < SLICES; s++) {
                const float weight = SLICES > 1 ? fade(STAGED(s, 32), largest) : 1;
                all = fma(weight, STAGED(s, 33), all);
                UNROLL for (int i = 0; i < LANES; i++)
                    merged[i] = fma(weight, STAGED(s, column + i), merged[i]);
            }
            UNROLL for (int i = 0; i < LANES; i++) merged[i] = divide_closely(merged[i], all);
            store(finish(PASS, batch, first_row + own_row, (uint)own_column / LANES, merged));
        }
    }
}
