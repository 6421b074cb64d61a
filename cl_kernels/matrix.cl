// Convolution and matrix product as an implicit GEMM on matrix units (see ptx.cl).
//
// One `mma` multiplies 16 output channels by 8 pixels. Any order of the depth gives the same sum,
// so a step takes 64 bytes of it, and each of the four lanes that share a pixel loads 16 adjacent
// bytes straight into its operands. Constant weights are packed in the order that lanes load them.
// Nothing passes through local memory until the sums are complete, and the loop has no barrier.
//
// That is quickest for a small layer, but a large one is then bound by the first-level cache. With
// a RING, the warps copy x to local memory in the background, and all read it there. The weights
// stay out of it, since each warp has its own.
//
// Tuning parameters, with WARPS_DOWN * WARPS_ACROSS * SLICES * 32 = THREADS:
//
//   PIXEL_TILES    tiles of 8 pixels whose sums a warp keeps in registers
//   CHANNEL_TILES  tiles of 16 output channels for each of those
//   WARPS_DOWN     warps along the pixels (rows)
//   WARPS_ACROSS   warps along the output channels (columns)
//   SLICES         warps along the depth, when there are too few outputs to fill the device
//   STAGES         steps in a round of the loop, which is how far ahead a warp loads
//   RING           if not 0, the rounds of x that local memory holds
//
// The warp that owns each 8 x 16 tile of a work-group's outputs, if the first four are all 2:
//
//                  <- WARPS_ACROSS * CHANNEL_TILES ->
//               ^  [   0   ][   0   ][   1   ][   1   ]  ^ WARPS_DOWN
//    WARPS_DOWN |  [   2   ][   2   ][   3   ][   3   ]  v
// * PIXEL_TILES |  [   0   ][   0   ][   1   ][   1   ]
//               v  [   2   ][   2   ][   3   ][   3   ]
//                  <-CHANNEL_TILES ->
//
// Within a tile:
//
//   lane 4g + t     holds pixel g's bytes [16t, 16t + 16) of a step, the same bytes of channels
//                   2g and 2g + 1, and those channels' sums for pixels 2t and 2t + 1
//
// Other parameters and generated functions, apart from those of matrix_operands.cl:
//
//   LANES, SUMS           adjacent channels that the epilogue takes at once, and a type for four of them
//   ACC                   the sum's type
//   PRODUCTS              how many are computed side by side
//   EARLY                 whether the epilogue's first operands are loaded before the loop
//   PREFETCHED_LINES      of the weights, which the work-groups request together at the start
//   RING_START            in `scratch`, after what the emulation of the matrix units needs
//   STAGED_TILES          pixel tiles that local memory can hold at once
//   BATCH                 vectors that a work-item finishes together
//
//   gather(PASS, product, row, vector)                      loads the epilogue's `Operands`
//   finish(PASS, product, row, vector, ACC[LANES], Operands)

#define ITERATIONS CEIL_DIV(STEPS, SLICES)
#define RAGGED (ITERATIONS * SLICES * 64 != DEPTH)
#define GROUP_ROWS (WARPS_DOWN * PIXEL_TILES * 8)
#define GROUP_COLUMNS (WARPS_ACROSS * CHANNEL_TILES * 16)
#define GROUPS_DOWN CEIL_DIV(ROWS, GROUP_ROWS)
#define GROUPS_ACROSS CEIL_DIV(COLUMNS, GROUP_COLUMNS)
#define STAGED_ROWS (WARPS_DOWN * STAGED_TILES * 8)
#define STAGED_VECTORS (STAGED_ROWS * GROUP_COLUMNS / LANES)
#define PITCH (GROUP_COLUMNS + 4)  // keeps the lanes of a store on different banks
#define ROUNDS (STEPS / STAGES)  // with a ring, STAGES divides STEPS and SLICES is 1
#define STEP_SLOTS (GROUP_ROWS * 4)  // of 16 bytes, in the ring
#define SUMS_LANES (LANES < 4 ? LANES : 4)
#define EACH_STAGE UNROLL for (int stage = 0; stage < STAGES; stage++)
#define EACH_PIXEL_TILE UNROLL for (int i = 0; i < PIXEL_TILES; i++)
#define EACH_CHANNEL_TILE UNROLL for (int j = 0; j < CHANNEL_TILES; j++)

#include "matrix_operands.cl"

#if RING
// Starts copying a round of the work-group's pixels to the ring, as [step][pixel tile][lane].
INLINE void copy_round(BUFFERS, local uint4* ring, int product, int first_row, int round) {
    local uint4* to = ring + (uint)round % RING * STAGES * STEP_SLOTS + THREAD;
    if (round < ROUNDS) EACH_STAGE UNROLL for (int first = 0; first < STEP_SLOTS; first += THREADS) {
        const int row = min(first_row + (first + THREAD) / 4, ROWS - 1);
        const int piece = (round * STAGES + stage) * 4 + THREAD % 4u;
        const bool real = !RAGGED || piece < DEPTH / 16, inside = real && x_inside(row, piece);
        global const uint4* from = (global const uint4*)X + x_address(product, row, piece);
        if (first + THREADS <= STEP_SLOTS || first + THREAD < STEP_SLOTS)
            start_copy(to + stage * STEP_SLOTS + first, from, inside, real ? X_FILL : 0u);
    }
    END_COPIES
}
#endif

// Returns a half of what `load_channels` gave. A narrow weight moves to the top of its byte, which
// keeps its sign, and makes it 2 ** (8 - BITS) times as large.
INLINE uint4 unpacked(const uint4* halves, int h) {
    if (BITS == 4) return halves[0] << (4 - 4 * h) & 0xF0F0F0F0u;
    if (BITS == 8) return halves[h];
    return (uint4)(halves[0].xy << (6 - 4 * h), halves[0].xy << (4 - 4 * h)) & 0xC0C0C0C0u;
}

#if SCALE_BYTES
INLINE float4 scales_of(uint4 bytes) {
    return SCALE_BYTES == 4 ? as_float4(bytes) : vload_half4(0, (private const half*)&bytes);
}

// Returns the exact sum of a half. It starts from the bits of 1.5 * 2 ** 23, where a float's last
// place is 1, because the instruction that converts an integer is slow.
INLINE float4 sum_of_block(Operand w, uint2 x EXCHANGE_PARAMETER) {
    const float4 offset = as_float4(mma_s8(w.near, x, (int4)0x4B400000 EXCHANGE));
    return fma(offset, 1.0f / (1 << (8 - BITS)), -0x1.8p23f / (1 << (8 - BITS)));
}
#endif

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    const int product = PRODUCTS > 1 ? (uint)group / (GROUPS_DOWN * GROUPS_ACROSS) : 0;
    const int first_row = ((uint)group / GROUPS_ACROSS - product * GROUPS_DOWN) * GROUP_ROWS;
    const int first_column = (uint)group % GROUPS_ACROSS * GROUP_COLUMNS;
    const uint lane = THREAD % 32u, warp = THREAD / 32u;
    const int across = warp % WARPS_ACROSS, down = warp / WARPS_ACROSS % WARPS_DOWN;
    const int slice = SLICES > 1 ? warp / (WARPS_ACROSS * WARPS_DOWN) : 0;
    const int g = lane / 4, t = lane % 4;

    ACC4 acc[PIXEL_TILES][CHANNEL_TILES], excess[PIXEL_TILES];
    EACH_PIXEL_TILE {
        excess[i] = 0;
        EACH_CHANNEL_TILE acc[i][j] = 0;
    }

    // Warps own interleaved pixel tiles, so that each pass of the epilogue covers adjacent rows.
    // Past an edge a lane repeats the last row or tile, which costs less than a branch.
    uint4 x[STAGES][PIXEL_TILES], w[STAGES][CHANNEL_TILES][3];
#define LOAD_W(stage, iteration)                                                      \
    EACH_CHANNEL_TILE {                                                               \
        const int tile = min(first_column / 16 + across * CHANNEL_TILES + j, COLUMN_TILES - 1); \
        load_channels(PASS, product, tile, (iteration) * SLICES + slice, lane, w[stage][j]);    \
    }
#define LOAD_X(stage, iteration)                                                      \
    EACH_PIXEL_TILE {                                                                 \
        const int row = min(first_row + (i * WARPS_DOWN + down) * 8 + g, ROWS - 1);   \
        x[stage][i] = load_pixel(PASS, product, row, ((iteration) * SLICES + slice) * 4 + t);   \
    }
#define LOAD(stage, iteration) { LOAD_W(stage, iteration) LOAD_X(stage, iteration) }

    // Past an edge, work-items finish the last vector again: with no branch, loads overlap.
    const int last_vector = min(COLUMNS - first_column, GROUP_COLUMNS) / LANES - 1;
#define EACH_ITEM UNROLL for (int n = 0; n < BATCH; n++)
#define ROW_OF(item, top) \
    min((int)((uint)(item) / (GROUP_COLUMNS / LANES)), min(ROWS - (top), STAGED_ROWS) - 1)
#define VECTOR_OF(item) min((int)((uint)(item) % (GROUP_COLUMNS / LANES)), last_vector)
#define GATHER(item, top) \
    gather(PASS, product, (top) + ROW_OF(item, top), first_column / LANES + VECTOR_OF(item))
    // NVIDIA's assembler would give a value that may be undefined a register for the whole launch.
    Operands operands[BATCH] = {0};

    // Constant weights are on their way while the last phase ends, and a prologue computes x.
    if (PACKED) EACH_STAGE LOAD_W(stage, stage)
#if PREFETCHED_LINES
    // Otherwise all work-groups would wait for each step's weights to come from memory.
    ROLLED for (uint line = group * THREADS + THREAD; line < PREFETCHED_LINES;
                line += GROUPS_DOWN * GROUPS_ACROSS * THREADS)
        prefetch_line((global const char*)W + line * 128);
#endif
    AWAIT
#if RING
    local uint4* ring = (local uint4*)scratch + RING_START;
    UNROLL for (int round = 0; round < RING - 1; round++)
        copy_round(PASS, ring, product, first_row, round);
    if (EARLY && THREAD < STAGED_VECTORS)
        EACH_ITEM operands[n] = GATHER(THREAD + n * THREADS, first_row);
    ROLLED for (int round = 0; round < ROUNDS; round++) {
        // A warp can only wait for all of its loads at once, so the next ones start right after.
        Operand channels[STAGES][CHANNEL_TILES][2];
        EACH_STAGE EACH_CHANNEL_TILE UNROLL for (int h = 0; h < 2; h++)
            channels[stage][j][h] = whole(w[stage][j][h]);
        if (round + 1 < ROUNDS) EACH_STAGE LOAD_W(stage, (round + 1) * STAGES + stage)
        // After the barrier this round has arrived, and no warp still reads the one before.
        AWAIT_COPIES(RING - 2)
        barrier(CLK_LOCAL_MEM_FENCE);
        copy_round(PASS, ring, product, first_row, round + RING - 1);
        local const uint4* own = ring + (uint)round % RING * STAGES * STEP_SLOTS + down * 32 + lane;
        EACH_STAGE EACH_PIXEL_TILE {
            const Operand pixels = whole(own[stage * STEP_SLOTS + i * WARPS_DOWN * 32]);
            EACH_CHANNEL_TILE acc[i][j] =
                PRODUCT(channels[stage][j][0], channels[stage][j][1], pixels, acc[i][j] EXCHANGE);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#else
    if (!HAS_PROLOGUE) EACH_STAGE LOAD_X(stage, stage)
    if (!PACKED && !HAS_PROLOGUE) EACH_STAGE LOAD_W(stage, stage)
    if (EARLY && THREAD < STAGED_VECTORS)
        EACH_ITEM operands[n] = GATHER(THREAD + n * THREADS, first_row);
    PROLOGUE
    if (HAS_PROLOGUE) EACH_STAGE LOAD_X(stage, stage)
    if (HAS_PROLOGUE && !PACKED) EACH_STAGE LOAD_W(stage, stage)
    ROLLED for (int round = 0; round < ITERATIONS; round += STAGES) {
        EACH_STAGE {
            if (ITERATIONS % STAGES && stage >= ITERATIONS % STAGES && round + stage >= ITERATIONS)
                break;
            const bool more = ITERATIONS > STAGES && round + stage + STAGES < ITERATIONS;
            Operand pixels[PIXEL_TILES], channels[CHANNEL_TILES][2];
            EACH_PIXEL_TILE pixels[i] = PIXELS(x[stage][i]);
            EACH_CHANNEL_TILE UNROLL for (int h = 0; h < 2; h++)
                channels[j][h] = CHANNELS(unpacked(w[stage][j], h));
#if SCALE_BYTES
            float4 scales[CHANNEL_TILES];
            EACH_CHANNEL_TILE scales[j] = scales_of(w[stage][j][2]);
#endif
            // With one stage, the next load starts as soon as the operands are copied out of it.
            // That takes half the code of two stages, and a layer that runs once spends much of
            // its time fetching instructions.
#if STAGES == 1
            if (more) LOAD(stage, round + 1)
#endif
            EACH_CHANNEL_TILE EACH_PIXEL_TILE {
#if SCALE_BYTES
                const float4 low = sum_of_block(channels[j][0], pixels[i].near.lo EXCHANGE);
                const float4 high = sum_of_block(channels[j][1], pixels[i].near.hi EXCHANGE);
                acc[i][j] = fma(high, scales[j].zzww, fma(low, scales[j].xxyy, acc[i][j]));
#else
                acc[i][j] = PRODUCT(channels[j][0], channels[j][1], pixels[i], acc[i][j] EXCHANGE);
#endif
            }
#if W_ZERO
            const Operand zeros = whole((uint4)W_ZERO);
            EACH_PIXEL_TILE excess[i] = PRODUCT(zeros, zeros, pixels[i], excess[i] EXCHANGE);
#endif
#if STAGES > 1
            if (more) LOAD(stage, round + stage + STAGES)
#endif
        }
    }
#endif

    // Add the slices' sums in local memory, [slice][row][column], and store vectors of channels.
    local ACC* staged = (local ACC*)scratch;
    local ACC* mine = staged + (slice * STAGED_ROWS + down * 8 + t * 2) * PITCH +
                      across * CHANNEL_TILES * 16 + g * 2;
    ROLLED for (int pass = 0; pass < PIXEL_TILES / STAGED_TILES; pass++) {
        const int top = first_row + pass * STAGED_ROWS;
        if (pass && top >= ROWS) break;
        if ((!EARLY || pass) && THREAD < STAGED_VECTORS)
            EACH_ITEM operands[n] = GATHER(THREAD + n * THREADS, top);
        if (pass) barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int i = 0; i < STAGED_TILES; i++) EACH_CHANNEL_TILE {
#if BITS < 8 && !SCALE_BYTES
            const ACC4 sums = acc[i][j] >> (8 - BITS);
#else
            const ACC4 sums = W_ZERO ? acc[i][j] - excess[i] : acc[i][j];
#endif
            local ACC* at = mine + i * WARPS_DOWN * 8 * PITCH + j * 16;
            *(local ACC2*)at = sums.xz;
            *(local ACC2*)(at + PITCH) = sums.yw;
        }
        // The next tiles move up, since indexing them by `pass` would take them out of registers.
        UNROLL for (int i = STAGED_TILES; i < PIXEL_TILES; i++) {
            excess[i - STAGED_TILES] = excess[i];
            EACH_CHANNEL_TILE acc[i - STAGED_TILES][j] = acc[i][j];
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        ROLLED for (uint first = THREAD; first < STAGED_VECTORS; first += BATCH * THREADS) {
            if (first >= THREADS) EACH_ITEM operands[n] = GATHER(first + n * THREADS, top);
            Results results[BATCH];
            EACH_ITEM {
                const uint item = first + n * THREADS;
                const int row = ROW_OF(item, top), vector = VECTOR_OF(item);
                local const SUMS* at = (local const SUMS*)(staged + row * PITCH + vector * LANES);
                union { SUMS parts[LANES / SUMS_LANES]; ACC each[LANES]; } total;
                UNROLL for (int i = 0; i < LANES / SUMS_LANES; i++) {
                    total.parts[i] = at[i];
                    UNROLL for (int other = 1; other < SLICES; other++)
                        total.parts[i] += at[i + other * STAGED_ROWS * PITCH / SUMS_LANES];
                }
                results[n] = finish(PASS, product, top + row, first_column / LANES + vector,
                                    total.each, operands[n]);
            }
            EACH_ITEM store(results[n]);
        }
    }
}
