// Attention with an online softmax, for few rows or a device without matrix units.
//
// A work-group takes TILE_ROWS rows through the keys that they can see, TILE_KEYS at a time. Each
// tile has four stages, with a barrier between them:
//
//   1. Each of the TEAM work-items of a key multiplies its share of the depth.
//   2. One work-item for each key adds those products, and applies the scale and the bias.
//   3. Every work-item finds each row's largest score. That key's work-item turns it into a share.
//   4. Work-item (column, slice) adds its slice of the keys' values, weighted by their shares.
//
// The next tile's keys and values are loaded as soon as their registers are free.
//
// Tuning parameters:
//
//   TILE_ROWS  rows that share each key and value that is loaded
//   TEAM       work-items that share a key. More of them make a tile shorter, and need fewer registers
//
// Other parameters, and generated functions:
//
//   ROWS, KEYS, WIDTH  the sizes of one batch entry
//   LANES, CHUNKS      the depth is CHUNKS vectors of LANES elements
//   SLICES             work-items that share a column
//   ACROSS             whether adjacent work-items take adjacent columns of v, or adjacent keys
//   PARTS              work-groups that share a row's keys. With several, each also stores its
//                      largest score and its total, in the columns after WIDTH
//   SCORE(product)     the score, before its bias
//
//   first_key(PASS, batch, row), last_key(PASS, batch, row)   the row masks all keys outside these
//   load_q(PASS, batch, row, chunk, float[LANES]), load_k(PASS, batch, key, chunk, float[LANES])
//   load_v(PASS, batch, quad, column, float[4])               of four adjacent keys
//   load_bias(PASS, batch, row, key)
//   finish(PASS, batch, row, part, column, float[1])          the epilogue

#define TILE_KEYS (THREADS / TEAM < 4 ? 4 : THREADS / TEAM)
#define OWN_KEYS (TILE_KEYS * TEAM / THREADS)
#define OWN_CHUNKS CEIL_DIV(CHUNKS, TEAM)
#define COLUMN_ITEMS (THREADS / SLICES)
#define OWN_COLUMNS CEIL_DIV(WIDTH, COLUMN_ITEMS)
#define OWN_QUADS (TILE_KEYS / 4 / SLICES)
#define ROW_TILES CEIL_DIV(ROWS, TILE_ROWS)
#define EACH_ROW UNROLL for (int i = 0; i < TILE_ROWS; i++)
#define EACH_KEY UNROLL for (int n = 0, at = THREAD; n < OWN_KEYS; n++, at += THREADS)
#define EACH_CHUNK UNROLL for (int c = 0; c < OWN_CHUNKS; c++)
#define EACH_COLUMN UNROLL for (int c = 0; c < OWN_COLUMNS; c++)
#define EACH_QUAD UNROLL for (int j = 0; j < OWN_QUADS; j++)
#define ROW(i) min(first_row + (i), ROWS - 1)
#define MASKED 0x80000000u  // the share of a masked key is -0, and no other is negative

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    const int part = (uint)group % PARTS, batch = (uint)group / (PARTS * ROW_TILES);
    const int first_row = (uint)group / PARTS % ROW_TILES * TILE_ROWS;
    const int member = (uint)THREAD % TEAM;
    const int column = ACROSS ? (uint)THREAD % COLUMN_ITEMS : (uint)THREAD / SLICES;
    const int slice = ACROSS ? (uint)THREAD / COLUMN_ITEMS : (uint)THREAD % SLICES;
    local float* products = (local float*)scratch;  // [row][key][member]
    local float* scores = products + TILE_ROWS * TILE_KEYS * TEAM;
    local float* shares = scores + TILE_ROWS * TILE_KEYS;

    AWAIT
    int first = KEYS, last = 0;
    EACH_ROW {
        first = min(first, first_key(PASS, batch, ROW(i)));
        last = max(last, last_key(PASS, batch, ROW(i)));
    }
    first &= ~3;
    const int length = CEIL_DIV(max(last + 1 - first, 0), 4 * PARTS) * 4;
    const int start = first + part * length, end = min(start + length, last + 1);
    // The keys that a prologue stores here. One work-group also stores those that no row reads.
#define OWN_PART batch, stores_all ? 0 : start, stores_all ? INT_MAX : end - 1
    const bool stores_all = part == PARTS - 1 && first_row == 0;
    PROLOGUE

    float k[OWN_KEYS][OWN_CHUNKS][LANES], v[OWN_COLUMNS][OWN_QUADS][4], bias[OWN_KEYS][TILE_ROWS];
    // Past the end a work-item loads the last key again, and its score is masked.
#define LOAD_KEYS(tile)                                                                        \
    EACH_KEY {                                                                                 \
        const int key = min((tile) + at / TEAM, end - 1);                                      \
        EACH_CHUNK load_k(PASS, batch, key, min(c * TEAM + member, CHUNKS - 1), k[n][c]);      \
        EACH_ROW bias[n][i] = load_bias(PASS, batch, ROW(i), min((tile) + at, end - 1));       \
    }
#define LOAD_VALUES(tile)                                                                      \
    EACH_COLUMN EACH_QUAD {                                                                    \
        const int quad = min((tile) / 4 + j * SLICES + slice, (end - 1) / 4);                  \
        load_v(PASS, batch, quad, min(c * COLUMN_ITEMS + column, WIDTH - 1), v[c][j]);         \
    }

    float top[TILE_ROWS], total[TILE_ROWS], acc[TILE_ROWS][OWN_COLUMNS];
    EACH_ROW {
        top[i] = -INFINITY, total[i] = 0;
        EACH_COLUMN acc[i][c] = 0;
    }
    if (start < end) {
        LOAD_KEYS(start)
        LOAD_VALUES(start)
    }
    ROLLED for (int tile = start; tile < end; tile += TILE_KEYS) {
        EACH_KEY EACH_ROW {
            float product = 0;
            EACH_CHUNK if (CHUNKS % TEAM == 0 || c * TEAM + member < CHUNKS) {
                float q[LANES];
                load_q(PASS, batch, ROW(i), c * TEAM + member, q);
                UNROLL for (int lane = 0; lane < LANES; lane++)
                    product = MULTIPLY_ADD(q[lane], k[n][c][lane], product);
            }
            products[i * TILE_KEYS * TEAM + at] = product;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        EACH_KEY if (at < TILE_KEYS) EACH_ROW {
            float product = 0;
            UNROLL for (int other = 0; other < TEAM; other++)
                product += products[(i * TILE_KEYS + at) * TEAM + other];
            const bool masked = tile + at >= end || bias[n][i] == -INFINITY;
            scores[i * TILE_KEYS + at] = masked ? -INFINITY : SCORE(product) + bias[n][i];
        }
        if (tile + TILE_KEYS < end) LOAD_KEYS(tile + TILE_KEYS)
        barrier(CLK_LOCAL_MEM_FENCE);

        EACH_ROW {
            float4 tops = top[i];
            UNROLL for (int quad = 0; quad < TILE_KEYS / 4; quad++)
                tops = fmax(tops, ((local const float4*)scores)[i * TILE_KEYS / 4 + quad]);
            const float highest = fmax(fmax(tops.x, tops.y), fmax(tops.z, tops.w));
            const float fading = fade(top[i], highest);
            top[i] = highest, total[i] *= fading;
            EACH_COLUMN acc[i][c] *= fading;
            EACH_KEY if (at < TILE_KEYS) {
                const float score = scores[i * TILE_KEYS + at];
                shares[i * TILE_KEYS + at] = score == -INFINITY ? -0.0f : fabs(exp(score - highest));
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        EACH_QUAD {
            union { float4 all; float each[4]; } share[TILE_ROWS];
            EACH_ROW share[i].all =
                ((local const float4*)shares)[i * TILE_KEYS / 4 + j * SLICES + slice];
            UNROLL for (int key = 0; key < 4; key++) {
                bool seen = false;
                EACH_ROW {
                    seen |= as_uint(share[i].each[key]) != MASKED;
                    total[i] += share[i].each[key];
                }
                EACH_COLUMN {
                    const float value = seen ? v[c][j][key] : 0;  // a stale NaN has no effect
                    EACH_ROW acc[i][c] = MULTIPLY_ADD(share[i].each[key], value, acc[i][c]);
                }
            }
        }
        if (tile + TILE_KEYS < end) LOAD_VALUES(tile + TILE_KEYS)
    }

    // Add the slices in local memory, [row][slice][column], in a fixed order.
    local float* totals = products + TILE_ROWS * THREADS;
    EACH_COLUMN {
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_ROW {
            products[(i * SLICES + slice) * COLUMN_ITEMS + column] = acc[i][c];
            if (column == 0) totals[i * SLICES + slice] = total[i];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        const int own = c * COLUMN_ITEMS + THREAD;
        if (THREAD < COLUMN_ITEMS && own < WIDTH) EACH_ROW if (first_row + i < ROWS) {
            float sum = 0, all = 0;
            UNROLL for (int other = 0; other < SLICES; other++) {
                sum += products[(i * SLICES + other) * COLUMN_ITEMS + THREAD];
                all += totals[i * SLICES + other];
            }
            if (PARTS == 1) sum = divide_closely(sum, all);
            store(finish(PASS, batch, first_row + i, part, own, &sum));
            if (PARTS > 1 && own < 4) {
                const float summary = own == 0 ? top[i] : own == 1 ? all : 0;
                store(finish(PASS, batch, first_row + i, part, WIDTH + own, &summary));
            }
        }
    }
}
