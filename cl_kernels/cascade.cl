// A shallow convolution on the matrix units, and the depthwise convolution or pooling that reads it.
//
// A window needs only its own channel. So a work-group takes a few channels of a few rows of the
// output, and first computes the *band* of the convolution's result that those need, in local
// memory. That saves a phase, and the trip of a network's largest tensors through global memory.
// The rows where two bands overlap are computed twice.
//
//             <-------- SPAN_X -------->
//          ^  0 0 0 0 0 0 0 0 0 0 0 0 0     The band holds the window's padding too,
//   SPAN_Y |  0 x x x x x x x x x x x 0     so the window's loads need no masks.
//          v  0 x x x x x x x x x x x 0
//
// Tuning parameters:
//
//   BAND           rows of the output that a work-group computes
//   CHANNEL_TILES  tiles of 16 channels that it computes; a power of two
//   PATCH_X        adjacent outputs for which a work-item loads each input once
//
// Other parameters and generated functions, apart from those of matrix_operands.cl and window.cl:
//
//   INNER_HEIGHT, INNER_WIDTH  the convolution's result
//   PAD_Y, PAD_X, FILL         the window's padding before that, and its value
//   SPAN_Y, SPAN_X             the band's size in pixels
//   ROUNDS                     the most tiles of 8 pixels that a warp multiplies
//   SUM, SUM4, ACC2, ACC4      the type of the convolution's sums, and types of vectors
//   BAND_START                 in `scratch`, after what the emulation of the matrix units needs
//
//   gather_channels(PASS, pair)                     loads the `Constants` of two channels
//   activate(PASS, pair, SUM[2], Constants, ACC[2]) the convolution's epilogue for those

#define RAGGED (DEPTH % 64 != 0)
#include "matrix_operands.cl"

#define BANDS CEIL_DIV(HEIGHT, BAND)
#define GROUPS_ACROSS CEIL_DIV(COLUMN_TILES, CHANNEL_TILES)
#define GROUP_VECTORS (4 * CHANNEL_TILES)
#define PITCH (GROUP_VECTORS + 1)  // keeps the lanes of a store on different banks
#define WARPS (THREADS / 32)
#define PATCHES_X CEIL_DIV(WIDTH, PATCH_X)
#define TAPS (TAPS_Y * TAPS_X)
#define EACH_STEP UNROLL for (int step = 0; step < STEPS; step++)
#define EACH_CHANNEL_TILE UNROLL for (int j = 0; j < CHANNEL_TILES; j++)
#define EACH_OUTPUT UNROLL for (int j = 0; j < PATCH_X; j++)
#define EACH_LANE UNROLL for (int lane = 0; lane < 4; lane++)

typedef union { ACC4 whole; ACC each[4]; } Vector;

// Writes the padding of a band that starts at row `top` of the convolution's result.
INLINE void pad_band(local ACC4* band, int top) {
    ROLLED for (uint cell = THREAD; cell < SPAN_Y * SPAN_X; cell += THREADS)
        if (cell / SPAN_X + top >= INNER_HEIGHT || cell % SPAN_X - PAD_X >= INNER_WIDTH)
            UNROLL for (int n = 0; n < GROUP_VECTORS; n++) band[cell * PITCH + n] = FILL;
}

// Computes a patch of outputs, from its corner of the band.
INLINE void slide(local const ACC4* corner, const Vector* weights, Vector* acc) {
    EACH_OUTPUT acc[j].whole = IDENTITY;
    UNROLL for (int y = 0; y < TAPS_Y; y++) UNROLL for (int x = 0; x < TAPS_X; x++) EACH_OUTPUT {
        const int cell = y * DILATION_Y * SPAN_X + x * DILATION_X + j * STRIDE_X;
        const Vector input = {corner[cell * PITCH]}, weight = weights[y * TAPS_X + x];
        EACH_LANE acc[j].each[lane] = COMBINE(acc[j].each[lane], input.each[lane], weight.each[lane]);
    }
}

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    // Past an edge, a work-item repeats the last band, patch, row or channel, which takes no branch.
    const int image = BATCH > 1 ? (uint)group / (BANDS * GROUPS_ACROSS) : 0;
    const int top = min((int)((uint)group / GROUPS_ACROSS - image * BANDS) * BAND, HEIGHT - BAND);
    const int first_tile = (uint)group % GROUPS_ACROSS * CHANNEL_TILES;
    const int lane = THREAD % 32u, warp = THREAD / 32u, g = lane / 4, t = lane % 4;
    const int vector = min(first_tile * 4 + (int)(THREAD % (uint)GROUP_VECTORS), VECTORS - 1);
    local ACC4* taps = (local ACC4*)scratch + BAND_START;
    local ACC4* band = taps + TAPS * GROUP_VECTORS;

    // Everything that is constant is on its way while the last phase ends.
    uint4 w[STEPS][CHANNEL_TILES][3];
    Constants constants[CHANNEL_TILES];
#define PAIR min((first_tile + j) * 8 + g, COLUMNS / 2 - 1)
    EACH_CHANNEL_TILE {
        EACH_STEP load_channels(PASS, 0, min(first_tile + j, COLUMN_TILES - 1), step, lane, w[step][j]);
        constants[j] = gather_channels(PASS, PAIR);
    }
    ROLLED for (uint at = THREAD; at < TAPS * GROUP_VECTORS; at += THREADS) {
        Vector weight;
        load_w(PASS, at / GROUP_VECTORS / TAPS_X, at / GROUP_VECTORS % TAPS_X, vector, weight.each);
        taps[at] = weight.whole;
    }
    const int corner = top * STRIDE_Y - PAD_Y, first_y = max(corner, 0);
    const int pixels = (min(corner + SPAN_Y, INNER_HEIGHT) - first_y) * INNER_WIDTH;
    const int first_row = (image * INNER_HEIGHT + first_y) * INNER_WIDTH;
    pad_band(band, corner);
    AWAIT

    uint4 x[STEPS];
#define LOAD_X(tile) \
    EACH_STEP x[step] = load_pixel(PASS, 0, min(first_row + (tile) * 8 + g, ROWS - 1), step * 4 + t);
#define PATCH_Y_OF(patch) min((int)((patch) / PATCHES_X), BAND - 1)
#define PATCH_X_OF(patch) min((int)((patch) % PATCHES_X * PATCH_X), WIDTH - PATCH_X)
#define GATHER(patch) \
    EACH_OUTPUT operands[j] = gather(PASS, image, top + PATCH_Y_OF(patch), PATCH_X_OF(patch) + j, vector);
    LOAD_X(warp)
    uint patch = THREAD / (uint)GROUP_VECTORS;
    Operands operands[PATCH_X];
    GATHER(patch)

    local ACC2* mine = (local ACC2*)(band + ((first_y - corner) * SPAN_X + PAD_X) * PITCH) + g;
    // Larger rounds of several pixel tiles take longer to fetch than they save.
    ROLLED for (int round = 0; round < ROUNDS; round++) {
        const int tile = round * WARPS + warp;
        SUM4 sums[CHANNEL_TILES], excess = 0;
        EACH_CHANNEL_TILE sums[j] = 0;
        EACH_STEP {
            const Operand own = PIXELS(x[step]), zeros = whole((uint4)W_ZERO);
            EACH_CHANNEL_TILE sums[j] =
                PRODUCT(CHANNELS(w[step][j][0]), CHANNELS(w[step][j][1]), own, sums[j] EXCHANGE);
            if (W_ZERO) excess = PRODUCT(zeros, zeros, own, excess EXCHANGE);
        }
        if (round + 1 < ROUNDS) LOAD_X(tile + WARPS)
        UNROLL for (int odd = 0; odd < 2; odd++) {
            const int pixel = tile * 8 + 2 * t + odd;
            const int cell = pixel + (uint)pixel / INNER_WIDTH * (SPAN_X - INNER_WIDTH);
            EACH_CHANNEL_TILE {
                const SUM4 all = W_ZERO ? sums[j] - excess : sums[j];
                const SUM pair[2] = {odd ? all.y : all.x, odd ? all.w : all.z};
                ACC out[2];
                activate(PASS, PAIR, pair, constants[j], out);
                if (pixel < pixels) mine[(cell * PITCH + j * 4) * 2] = (ACC2)(out[0], out[1]);
            }
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    Vector weights[TAPS];
    const int across = vector - first_tile * 4;
    UNROLL for (int tap = 0; tap < TAPS; tap++) weights[tap].whole = taps[tap * GROUP_VECTORS + across];
    ROLLED while (patch < BAND * PATCHES_X) {
        const int y = PATCH_Y_OF(patch), left = PATCH_X_OF(patch);
        Vector acc[PATCH_X];
        slide(band + (y * STRIDE_Y * SPAN_X + left * STRIDE_X) * PITCH + across, weights, acc);
        EACH_OUTPUT store(finish(PASS, image, top + y, left + j, vector, acc[j].each, operands[j]));
        patch += THREADS / GROUP_VECTORS;
        if (BAND * PATCHES_X <= THREADS / GROUP_VECTORS) break;
        GATHER(patch)
    }
}
