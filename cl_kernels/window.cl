// Depthwise convolution and pooling. A work-item computes LANES channels of a patch of outputs,
// loading each input that the patch needs once:
//
//            <------- SPAN_X ------->
//   input    x x x x x x x x x x x x     one row at a time
//   outputs  [ o ]   [ o ]   [ o ]       PATCH_X of them, from each of PATCH_Y rows
//
// Tuning parameters:
//
//   PATCH_Y, PATCH_X  the patch's size. A larger one reuses more loads, and takes more registers
//   LANES             adjacent channels that a work-item loads as one vector
//
// Other parameters, and generated functions:
//
//   ACC, COMBINE(acc, x, w), IDENTITY    the sum's type, its step and its start
//   BATCH, HEIGHT, WIDTH, VECTORS        the output; VECTORS = channels / LANES
//   AT_ONCE                              whether all inputs are loaded before the first is used.
//                                        Otherwise the compiler may wait for them one by one
//   EARLY_W                              whether the weights are loaded while the last phase ends
//   TAPS_*, STRIDE_*, DILATION_*         the window. A patch is 1 wide along a dilated axis
//
//   load_x(PASS, image, y, x, vector, ACC[LANES])   y and x count from the padding's corner
//   load_w(PASS, y, x, vector, ACC[LANES])          the weights of one tap
//   gather(PASS, image, y, x, vector)               loads the epilogue's `Operands`
//   finish(PASS, image, y, x, vector, ACC[LANES], Operands)

#define PATCHES_X CEIL_DIV(WIDTH, PATCH_X)
#define PATCHES_Y CEIL_DIV(HEIGHT, PATCH_Y)
#define SPAN_X ((PATCH_X - 1) * STRIDE_X + TAPS_X)
#define SPAN_Y ((PATCH_Y - 1) * STRIDE_Y + TAPS_Y)

#if SPAN_X * SPAN_Y <= 96
#define EACH_ROW UNROLL
#else
#define EACH_ROW ROLLED
#endif
#if SPAN_X <= 24
#define EACH_COLUMN UNROLL
#else
#define EACH_COLUMN _Pragma("unroll 4")
#endif
#define EACH_LANE UNROLL for (int lane = 0; lane < LANES; lane++)
#define EACH_OUTPUT UNROLL for (int i = 0; i < PATCH_Y; i++) UNROLL for (int j = 0; j < PATCH_X; j++)

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    // The last patch along an axis overlaps the one before, which costs less than a branch.
    const uint item = group * THREADS + THREAD;
    const int vector = item % VECTORS;
    const int left = min((int)(item / VECTORS % PATCHES_X * PATCH_X), WIDTH - PATCH_X);
    const int top = min((int)(item / (VECTORS * PATCHES_X) % PATCHES_Y * PATCH_Y), HEIGHT - PATCH_Y);
    const int image = min((int)(item / (VECTORS * PATCHES_X * PATCHES_Y)), BATCH - 1);
#define LOAD_X(y, x, into) \
    load_x(PASS, image, top * STRIDE_Y + y * DILATION_Y, left * STRIDE_X + x * DILATION_X, vector, into)
#define GATHER gather(PASS, image, top + i, left + j, vector)

#if EARLY_W
    ACC weights[TAPS_Y][TAPS_X][LANES];
    UNROLL for (int y = 0; y < TAPS_Y; y++)
        UNROLL for (int x = 0; x < TAPS_X; x++) load_w(PASS, y, x, vector, weights[y][x]);
#endif
    AWAIT
#if AT_ONCE
    ACC inputs[SPAN_Y][SPAN_X][LANES];
    UNROLL for (int y = 0; y < SPAN_Y; y++)
        UNROLL for (int x = 0; x < SPAN_X; x++) LOAD_X(y, x, inputs[y][x]);
    Operands operands[PATCH_Y][PATCH_X];
    EACH_OUTPUT operands[i][j] = GATHER;
    KEEP_LOADS_ABOVE
#endif
    if (item >= BATCH * PATCHES_Y * PATCHES_X * VECTORS) return;

    ACC acc[PATCH_Y][PATCH_X][LANES];
    EACH_OUTPUT EACH_LANE acc[i][j][lane] = IDENTITY;
    EACH_ROW for (int y = 0; y < SPAN_Y; y++) {
        EACH_COLUMN for (int x = 0; x < SPAN_X; x++) {
#if AT_ONCE
            const ACC* input = inputs[y][x];
#else
            ACC input[LANES];
            LOAD_X(y, x, input);
#endif
            EACH_OUTPUT {
                const int tap_y = y - i * STRIDE_Y, tap_x = x - j * STRIDE_X;
                if (tap_y < 0 || tap_y >= TAPS_Y || tap_x < 0 || tap_x >= TAPS_X) continue;
#if EARLY_W
                const ACC* weight = weights[tap_y][tap_x];
#else
                ACC weight[LANES];
                load_w(PASS, tap_y, tap_x, vector, weight);
#endif
                EACH_LANE acc[i][j][lane] = COMBINE(acc[i][j][lane], input[lane], weight[lane]);
            }
        }
    }
#if AT_ONCE
    EACH_OUTPUT store(finish(PASS, image, top + i, left + j, vector, acc[i][j], operands[i][j]));
#else
    EACH_OUTPUT store(finish(PASS, image, top + i, left + j, vector, acc[i][j], GATHER));
#endif
}
