// Accesses to global memory, where plain OpenCL C would be slow on NVIDIA.
//
//   load4_if(inside, from)    loads 4 bytes, or gives zeros without reading; likewise 1, 2, 8 and 16
//   load_halves4(from)        converts an aligned vector of halves to floats; likewise 2 and 8
//   store_halves4(v, to)      rounds floats to nearest even, and stores them as halves
//   narrowed8(float8)         rounds them likewise, and returns their bytes
//   as_words(uint2)           hides that these are bytes, of which one access would take only four
//   KEEP_LOADS_ABOVE          keeps the compiler from moving earlier loads down to their uses
//   prefetch_line(from)       starts bringing 128 bytes into the second-level cache
//   load_weights(from)        loads 16 bytes. With STREAMED_WEIGHTS, the cache drops their line first
//   start_copy(to, from, inside, fill)
//                             starts copying 16 bytes to local memory, or fills them without reading
//   END_COPIES                closes a set of this work-item's copies
//   AWAIT_COPIES(n)           waits for all sets but the last n

#if PTX

// The compiler would put a branch around each load, and then wait for one before starting the next.
#define MASKED_LOAD(T, size, words, operands)                                                     \
    INLINE T load##size##_if(bool inside, global const void* from) {                              \
        uint4 v = 0;                                                                              \
        __asm__ volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global." operands ", [%5];}" \
                         : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                             \
                         : "r"((uint)inside), "l"(from));                                         \
        return v.words;                                                                           \
    }

// vloada_half4 and vstorea_half4 would make an access for each element.
INLINE float2 widened2(uint word) {
    float2 v;
    __asm__("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
            : "=f"(v.x), "=f"(v.y) : "r"(word));
    return v;
}
INLINE uint narrowed2(float2 v) {
    uint word;
    __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(v.y), "f"(v.x));
    return word;
}
INLINE float4 widened4(uint2 words) { return (float4)(widened2(words.x), widened2(words.y)); }
INLINE float8 widened8(uint4 words) { return (float8)(widened4(words.lo), widened4(words.hi)); }
INLINE uint2 narrowed4(float4 v) { return (uint2)(narrowed2(v.lo), narrowed2(v.hi)); }
INLINE uint4 narrowed8(float8 v) { return (uint4)(narrowed4(v.lo), narrowed4(v.hi)); }
#define LOAD_HALVES(n, Words, from) widened##n(*(global const Words*)from)
#define STORE_HALVES(n, Words, v, to) *(global Words*)to = narrowed##n(v)

INLINE uint2 as_words(uint2 v) {
    __asm__("" : "+r"(v.x), "+r"(v.y));
    return v;
}

#define KEEP_LOADS_ABOVE __asm__ volatile("" ::: "memory");

INLINE void prefetch_line(global const char* from) {
    __asm__ volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

INLINE void start_copy(local uint4* to, global const uint4* from, bool inside, uint fill) {
    if (fill && !inside) *to = fill;
    else
        __asm__ volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                         ::"r"((uint)(size_t)to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}
#define END_COPIES __asm__ volatile("cp.async.commit_group;" ::: "memory");
#define AWAIT_COPIES(n) __asm__ volatile("cp.async.wait_group %0;" ::"n"(n) : "memory");

#else

#define MASKED_LOAD(T, size, words, operands)                        \
    INLINE T load##size##_if(bool inside, global const void* from) { \
        return inside ? *(global const T*)from : (T)0;               \
    }
#define LOAD_HALVES(n, Words, from) vloada_half##n(0, from)
#define STORE_HALVES(n, Words, v, to) vstorea_half##n##_rte(v, 0, to)
INLINE uint4 narrowed8(float8 v) {
    uint4 words;
    vstore_half8_rte(v, 0, (private half*)&words);
    return words;
}
#define as_words(v) (v)
#define KEEP_LOADS_ABOVE
#define prefetch_line(from)
#define start_copy(to, from, inside, fill) *(to) = (inside) ? *(from) : (uint4)(fill)
#define END_COPIES
#define AWAIT_COPIES(n)

#endif

#if PTX && STREAMED_WEIGHTS
// Weights that overflow the cache would otherwise evict the code, the tables and a decoder's keys.
INLINE uint4 load_weights(global const uint4* from) {
    uint4 v;
    ulong policy;
    __asm__("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    __asm__ volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from), "l"(policy));
    return v;
}
#else
#define load_weights(from) (*(from))
#endif

MASKED_LOAD(uchar, 1, x, "u8 %0")
MASKED_LOAD(ushort, 2, x, "u16 %0")
MASKED_LOAD(uint, 4, x, "u32 %0")
MASKED_LOAD(uint2, 8, xy, "v2.u32 {%0, %1}")
MASKED_LOAD(uint4, 16, xyzw, "v4.u32 {%0, %1, %2, %3}")

#define HALVES(n, Words)                                                                            \
    INLINE float##n load_halves##n(global const half* from) { return LOAD_HALVES(n, Words, from); } \
    INLINE void store_halves##n(float##n v, global half* to) { STORE_HALVES(n, Words, v, to); }
HALVES(2, uint)
HALVES(4, uint2)
HALVES(8, uint4)
