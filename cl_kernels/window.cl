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
//   TAPS_*, STRIDE_*, DILATION_*         the window. A patch is 1 wide along a dilated axis
//
//   load_x(PASS, image, y, x, vector, ACC[LANES])   y and x count from the padding's corner
//   load_w(PASS, y, x, vector, ACC[LANES])          the weights of one tap
//   finish(PASS, image, y, x, vector, ACC[LANES])   the epilogue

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

ROUTINE void routine(BUFFERS, local void* scratch, int group GATE_PARAMETER) {
    const uint item = group * THREADS + THREAD;
    const int vector = item % VECTORS;
    const int left = item / VECTORS % PATCHES_X * PATCH_X;
    const int top = item / (VECTORS * PATCHES_X) % PATCHES_Y * PATCH_Y;
    const int image = item / (VECTORS * PATCHES_X * PATCHES_Y);
    AWAIT
    if (image >= BATCH) return;

    ACC acc[PATCH_Y][PATCH_X][LANES];
    UNROLL for (int i = 0; i < PATCH_Y; i++)
        UNROLL for (int j = 0; j < PATCH_X; j++)
            UNROLL for (int lane = 0; lane < LANES; lane++) acc[i][j][lane] = IDENTITY;

    EACH_ROW for (int y = 0; y < SPAN_Y; y++) {
        EACH_COLUMN for (int x = 0; x < SPAN_X; x++) {
            ACC input[LANES];
            load_x(PASS, image, top * STRIDE_Y + y * DILATION_Y, left * STRIDE_X + x * DILATION_X,
                   vector, input);
            UNROLL for (int i = 0; i < PATCH_Y; i++) {
                UNROLL for (int j = 0; j < PATCH_X; j++) {
                    const int tap_y = y - i * STRIDE_Y, tap_x = x - j * STRIDE_X;
                    if (tap_y < 0 || tap_y >= TAPS_Y || tap_x < 0 || tap_x >= TAPS_X) continue;
                    ACC weight[LANES];
                    load_w(PASS, tap_y, tap_x, vector, weight);
                    UNROLL for (int lane = 0; lane < LANES; lane++)
                        acc[i][j][lane] = COMBINE(acc[i][j][lane], input[lane], weight[lane]);
                }
            }
        }
    }

    UNROLL for (int i = 0; i < PATCH_Y; i++) {
        UNROLL for (int j = 0; j < PATCH_X; j++) {
            const bool inside = (HEIGHT % PATCH_Y == 0 || top + i < HEIGHT) &&
                                (WIDTH % PATCH_X == 0 || left + j < WIDTH);
            if (inside) store(finish(PASS, image, top + i, left + j, vector, acc[i][j]));
        }
    }
}
