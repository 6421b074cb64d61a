// Loads the operands of the matrix units, in the layout that matrix.cl describes.
//
// Parameters, and generated functions:
//
//   PRODUCT               one of ptx.cl's products
//   PIXELS, CHANNELS      ptx.cl's conversions of loaded bytes to that product's operands
//   ROWS, COLUMNS, DEPTH  one product's size, with the depth in bytes
//   X_PIECE, W_PIECE      how many adjacent, aligned bytes one load may take
//   X_FILL, W_ZERO        the padding and the weights' zero point, repeated to fill a word
//   PACKED                whether W is [product][channel tile][step][half][lane] of 16 bytes
//   BITS                  of a packed weight. With fewer than 8, one load brings both halves
//   SCALES, SCALE_BYTES   if each half of a step has a scale: their pointer, and the size of one
//   X_SPACE, W_SPACE      the operands' address spaces
//   RAGGED                whether a step may reach past the depth
//
//   x_inside(row, piece), x_address(product, row, piece)    addresses count pieces
//   compute_x(PASS, product, row, piece)                    replaces those two if X_COMPUTED
//   w_address(product, column, piece)                       unless PACKED

#define STEPS CEIL_DIV(DEPTH, 64)
#define COLUMN_TILES CEIL_DIV(COLUMNS, 16)

// Loads piece `address` of `size` bytes, or `fill` if it is not `inside`. Returns 16 bytes that
// hold it as their piece `part`, and are otherwise zero.
#define LOAD_PIECE(space, from, address, size, part, inside, fill)                              \
    placed(size, part,                                                                          \
           !(inside)     ? (uint4)(size < 4 ? (fill) & ((1 << size % 4 * 8) - 1) : (fill))      \
           : size == 16 ? ((space const uint4*)from)[address]                                   \
           : size == 8  ? ((space const uint2*)from)[address].xyxy                              \
           : size == 4  ? (uint4)(((space const uint*)from)[address])                           \
           : size == 2  ? (uint4)(((space const ushort*)from)[address])                         \
                        : (uint4)(((space const uchar*)from)[address]))

INLINE uint4 placed(int size, int part, uint4 piece) {
    if (size == 16) return piece;
    if (size == 8) return part ? (uint4)((uint2)0, piece.xy) : (uint4)(piece.xy, (uint2)0);
    const uint word = piece.x << part * size % 4 * 8;
    const int at = part * size / 4;
    return (uint4)(at == 0 ? word : 0, at == 1 ? word : 0, at == 2 ? word : 0, at == 3 ? word : 0);
}

// Loads bytes [16 * quad, 16 * quad + 16) of a pixel's depth. Bytes past its end are zero.
INLINE uint4 load_pixel(BUFFERS, int product, int row, int quad) {
#if X_COMPUTED
    const uint4 bytes = compute_x(PASS, product, row, RAGGED ? min(quad, DEPTH / 16 - 1) : quad);
    return !RAGGED || quad < DEPTH / 16 ? bytes : (uint4)0;
#else
    uint4 bytes = 0;
    UNROLL for (int part = 0; part < 16 / X_PIECE; part++) {
        const int piece = quad * (16 / X_PIECE) + part;
        const bool real = !RAGGED || piece < DEPTH / X_PIECE;
        const bool inside = real && x_inside(row, piece);
        const int address = x_address(product, row, piece);
        bytes |= LOAD_PIECE(X_SPACE, X, address, X_PIECE, part, inside, real ? X_FILL : 0u);
    }
    return bytes;
#endif
}

// Loads a channel tile's weights for the two halves of a step, and then any scales.
INLINE void load_channels(BUFFERS, int product, int tile, int step, int lane, uint4* halves) {
#if PACKED
    const int at = (product * COLUMN_TILES + tile) * STEPS + (RAGGED ? min(step, STEPS - 1) : step);
    if (BITS == 2) halves[0].xy = ((global const uint2*)W)[at * 32 + lane];
    UNROLL for (int h = 0; h < BITS / 4; h++)
        halves[h] = load_weights((global const uint4*)W + ((at * (BITS / 4) + h) * 32 + lane));
#if SCALE_BYTES == 2
    halves[2].xy = ((global const uint2*)SCALES)[at * 8 + lane / 4];
#elif SCALE_BYTES == 4
    halves[2] = ((global const uint4*)SCALES)[at * 8 + lane / 4];
#endif
#else
    uint4 pair[2] = {(uint4)0, (uint4)0};
    UNROLL for (int odd = 0; odd < 2; odd++) {
        const int column = min(tile * 16 + lane / 4 * 2 + odd, COLUMNS - 1);
        UNROLL for (int part = 0; part < 16 / W_PIECE; part++) {
            const int piece = (step * 4 + lane % 4) * (16 / W_PIECE) + part;
            const bool real = !RAGGED || piece < DEPTH / W_PIECE;
            const int address = w_address(product, column, piece);
            pair[odd] |= LOAD_PIECE(W_SPACE, W, address, W_PIECE, part, real, 0u);
        }
    }
    halves[0] = (uint4)(pair[0].x, pair[1].x, pair[0].y, pair[1].y);
    halves[1] = (uint4)(pair[0].z, pair[1].z, pair[0].w, pair[1].w);
#endif
}
