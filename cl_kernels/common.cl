// Definitions that come first in every program.
//
// A file that defines `routine` is a template. The host specializes it to one kernel, which gives a
// *routine*: a function that does one work-group's share of that kernel. The host defines the
// template's parameters, generates the functions that it calls, and renames them all, so that one
// program can hold many routines. Every template can use:
//
//   THREADS           the work-items in a work-group
//   BUFFERS, PASS     the routine's pointers, as parameters and as arguments
//   scratch           local memory, aligned to 16 bytes
//   finish(...)       the fused epilogue, which returns a `Results`
//   store(Results)    writes those results
//   AWAIT             waits for the last phase. All work-items pass it before they read a result
//   PROLOGUE          small kernels that this work-group computes for itself, and a barrier. Only
//                     matrix.cl and attention.cl are given any
//
// "Tuning parameters" are those that `tflrun tune` varies. Tuning files store them by name.

// Round after every operation, as the other backends do. Hot loops call fma() or mad() explicitly.
#pragma OPENCL FP_CONTRACT OFF

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define THREAD ((int)get_local_id(0))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// These propagate a NaN from either side, which min() and fmin() do not.
#define MINIMUM(a, b) ((b) < (a) || (b) != (b) ? (b) : (a))
#define MAXIMUM(a, b) ((a) < (b) || (b) != (b) ? (b) : (a))

// Halves are computed as floats. Only storing one needs no extension, so without that extension
// they are rounded through memory.
#if HAS_FLOAT16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
INLINE ushort bits_of_half(float x) { return as_ushort(convert_half_rte(x)); }
INLINE float half_of_bits(ushort bits) { return as_half(bits); }
#else
INLINE ushort bits_of_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (private half*)&bits);
    return bits;
}
INLINE float half_of_bits(ushort bits) { return vload_half(0, (private const half*)&bits); }
#endif
INLINE float round_to_half(float x) { return half_of_bits(bits_of_half(x)); }

// These are correctly rounded. Where the device's own are not, rounding.cl defines them.
#if EXACT_DIVISION
INLINE float divide(float a, float b) { return a / b; }
#define square_root sqrt
#endif

// Divides within 2 ulp, for a divisor that is inexact anyway. NVIDIA's exact division branches.
INLINE float divide_closely(float a, float b) {
#if PTX
    float quotient;
    __asm__("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
    return quotient;
#else
    return a / b;
#endif
}

// The share of a softmax's score, relative to the largest so far. Both may be -inf.
INLINE float fade(float score, float top) { return exp(score - fmax(top, -FLT_MAX)); }
