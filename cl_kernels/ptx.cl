// NVIDIA's matrix units and shuffles, reached through inline PTX, and a portable emulation of them.
//
// Each product takes 64 bytes of depth: `w0` and `w1` are the 16-channel operands of two
// instructions, and `x` has the two 8-pixel operands. The emulation, used when PTX is 0,
// exchanges the operands through local memory. It is slow, and lets any device check matrix.cl.

#if PTX

#define EXCHANGE
#define EXCHANGE_PARAMETER
#define INSTRUCTION(name, T4, constraint, mnemonic, DOT)                             \
    INLINE T4 name(uint4 w, uint2 x, T4 c) {                                         \
        __asm__("mma.sync.aligned." mnemonic                                         \
                " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"             \
                : constraint(c.x), constraint(c.y), constraint(c.z), constraint(c.w) \
                : "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w), "r"(x.x), "r"(x.y));       \
        return c;                                                                    \
    }

// These are MINIMUM and MAXIMUM in one instruction, apart from which of two zeros they give.
#define EXTREME(name, mnemonic)                                                  \
    INLINE float name(float a, float b) {                                        \
        __asm__(mnemonic ".NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));             \
        return a;                                                                \
    }
EXTREME(min_of_floats, "min")
EXTREME(max_of_floats, "max")

// Returns the value of the lane whose number differs in the bits of `distance`.
INLINE uint shuffle_xor(uint value, int distance) {
    __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(distance));
    return value;
}

#else

#define EXCHANGE , (local uint*)scratch
#define EXCHANGE_PARAMETER , local uint* scratch
#define INSTRUCTION(name, T4, constraint, mnemonic, DOT)                                         \
    static T4 name(uint4 w, uint2 x, T4 c, local uint* scratch) {                                \
        vstore4(w, 0, scratch + THREAD * 6);                                                     \
        vstore2(x, 0, scratch + THREAD * 6 + 4);                                                 \
        barrier(CLK_LOCAL_MEM_FENCE);                                                            \
        local const uint* channels = scratch + THREAD / 4 * 4 * 6;                               \
        local const uint* pixels = scratch + (THREAD / 32 * 32 + THREAD % 4 * 8) * 6 + 4;        \
        for (int k = 0; k < 8; k++) {                                                            \
            const uint2 a = vload2(k % 2, channels + k / 2 * 6);                                 \
            const uint even = pixels[k / 2 * 6 + k % 2], odd = pixels[24 + k / 2 * 6 + k % 2];   \
            c += (T4)(DOT(a.x, even), DOT(a.x, odd), DOT(a.y, even), DOT(a.y, odd));             \
        }                                                                                        \
        barrier(CLK_LOCAL_MEM_FENCE);                                                            \
        return c;                                                                                \
    }

#define min_of_floats MINIMUM
#define max_of_floats MAXIMUM

static uint shuffle_xor(uint value, int distance, local uint* scratch) {
    scratch[THREAD] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    value = scratch[THREAD ^ distance];
    barrier(CLK_LOCAL_MEM_FENCE);
    return value;
}

INLINE float dot_tf32(uint a, uint b) { return as_float(a & ~0x1fff) * as_float(b & ~0x1fff); }
INLINE float dot_f16(uint a, uint b) {
    return dot(vload_half2(0, (private const half*)&a), vload_half2(0, (private const half*)&b));
}
INLINE int sum4(int4 v) { return v.x + v.y + v.z + v.w; }
#define DOT_S8(a, b) sum4(convert_int4(as_char4(a)) * convert_int4(as_char4(b)))
#define DOT_U8(a, b) sum4(convert_int4(as_uchar4(a)) * convert_int4(as_uchar4(b)))

#endif

INSTRUCTION(mma_tf32, float4, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32", dot_tf32)
INSTRUCTION(mma_f16, float4, "+f", "m16n8k16.row.col.f32.f16.f16.f32", dot_f16)
INSTRUCTION(mma_s8, int4, "+r", "m16n8k32.row.col.s32.s8.s8.s32", DOT_S8)
INSTRUCTION(mma_u8, int4, "+r", "m16n8k32.row.col.s32.u8.u8.s32", DOT_U8)

// 16 bytes of an operand. A float32 is split into a tf32 that is near it, and the rest.
typedef struct { uint4 near, rest; } Operand;

INLINE Operand whole(uint4 v) { return (Operand){v, (uint4)0}; }

// Splits finite weights. Rounding leaves rests of either sign, so the error has no bias.
INLINE Operand rounded(uint4 v) {
    const uint4 near = (v + 0x1000u) & ~0x1fffu;
    return (Operand){near, as_uint4(as_float4(v) - as_float4(near))};
}

// Splits any value: truncating keeps NaN, and cannot overflow. The units will truncate the rest
// too, so it is first raised by half of their last place.
INLINE Operand truncated(uint4 v) {
    const uint4 near = v & ~0x1fffu;
    return (Operand){near, as_uint4((as_float4(v) - as_float4(near)) * (1.0f + 0x1p-12f))};
}

// Raises a float by about half of a tf32's last place, since the units truncate. They still read
// any float16 exactly.
INLINE Operand raised(uint4 v) { return whole(as_uint4(as_float4(v) * (1.0f + 0x1.6p-12f))); }

#define WHOLE_PRODUCT(name, T4, mma)                                                  \
    INLINE T4 name(Operand w0, Operand w1, Operand x, T4 c EXCHANGE_PARAMETER) {      \
        return mma(w1.near, x.near.hi, mma(w0.near, x.near.lo, c EXCHANGE) EXCHANGE); \
    }
WHOLE_PRODUCT(product_tf32, float4, mma_tf32)
WHOLE_PRODUCT(product_float16, float4, mma_f16)
WHOLE_PRODUCT(product_int8, int4, mma_s8)
WHOLE_PRODUCT(product_uint8, int4, mma_u8)

// Reaches float32's accuracy with three tf32 products; rest * rest is too small to matter. The
// units truncate their sums, which would bias a long one, so each step's sum is added outside them.
INLINE float4 product_float32(Operand w0, Operand w1, Operand x, float4 c EXCHANGE_PARAMETER) {
    float4 sum = mma_tf32(w0.rest, x.near.lo, (float4)0.0f EXCHANGE);
    sum = mma_tf32(w1.rest, x.near.hi, sum EXCHANGE);
    sum = mma_tf32(w0.near, x.rest.lo, sum EXCHANGE);
    sum = mma_tf32(w1.near, x.rest.hi, sum EXCHANGE);
    // The rest of an infinity is NaN. Made finite, it leaves the result to the last product.
    sum = fmax(sum, -FLT_MAX);
    sum = mma_tf32(w0.near, x.near.lo, sum EXCHANGE);
    return c + mma_tf32(w1.near, x.near.hi, sum EXCHANGE);
}

// A team's reduction of a 32-bit `value`, in two halves with a barrier between them. Reductions that
// do not depend on each other share that barrier, and each has a `number` of its own.
#define WARP_SLOTS(T, number) ((local T*)scratch + THREADS + (number) * (THREADS / 32))
#define REDUCE_IN_WARPS(T, value, COMBINE, TEAM, number)                           \
    UNROLL for (int distance = 1; distance < min(TEAM, 32); distance *= 2) {       \
        const T other = as_##T(shuffle_xor(as_uint(value), distance EXCHANGE));    \
        value = COMBINE(value, other);                                             \
    }                                                                              \
    if (TEAM > 32 && THREAD % 32u == 0) WARP_SLOTS(T, number)[THREAD / 32u] = value;
#define REDUCE_ACROSS_WARPS(T, value, COMBINE, TEAM, number)                       \
    {                                                                              \
        T each[CEIL_DIV(TEAM, 32)];                                                \
        UNROLL for (int warp = 0; warp < TEAM / 32; warp++)                        \
            each[warp] = WARP_SLOTS(T, number)[(uint)THREAD / TEAM * (TEAM / 32) + warp]; \
        UNROLL for (int count = TEAM / 64; count > 0; count /= 2)                  \
            UNROLL for (int warp = 0; warp < count; warp++)                        \
                each[warp] = COMBINE(each[warp], each[warp + count]);              \
        value = each[0];                                                           \
    }
