// Correctly rounded division and square root, for a device that does not promise them.
//
// OpenCL lets a division be 2.5 ulp off, and a root 3 ulp. Either would move a quantized value
// across a tie. So the device's result is only an estimate of the significand here, and the exact
// remainder corrects it. That remainder is a small difference of two 48-bit products, so wrapping
// 32-bit arithmetic gives it exactly.
//
// Zeros, subnormal numbers, infinities and NaN are left to the device.

#define SIGNIFICAND(x) ((as_uint(x) & 0x7FFFFFu) | 0x800000u)
#define EXPONENT(x) ((int)(as_uint(x) >> 23 & 0xFFu) - 127)
// The significand's leading bit, or its carry after rounding up, adds to the exponent's field.
#define FLOAT_BITS(significand, exponent) (((uint)((exponent) + 126) << 23) + (significand))
// Taken off an estimate, so that its remainder is positive.
#define MARGIN 8u

INLINE float rough_quotient(float a, float b) { return a / b; }
INLINE float rough_root(float x) { return sqrt(x); }

INLINE float divide(float a, float b) {
    const uint d = SIGNIFICAND(b), doubled = SIGNIFICAND(a) < d, n = SIGNIFICAND(a) << doubled;
    const int exponent = EXPONENT(a) - EXPONENT(b) - (int)doubled;
    if (!isnormal(a) || !isnormal(b) || exponent < -126 || exponent > 127) return a / b;
    const uint low = (uint)(rough_quotient(n, d) * 0x1p23f) - MARGIN;
    const uint rest = (n << 23) - low * d;
    const uint sign = (as_uint(a) ^ as_uint(b)) & 0x80000000u;
    return as_float(sign | FLOAT_BITS(low + (2 * rest + d) / (2 * d), exponent));
}

INLINE float square_root(float x) {
    if (!isnormal(x) || x < 0) return sqrt(x);
    const uint n = SIGNIFICAND(x) << (EXPONENT(x) & 1);
    const uint low = (uint)rough_root(n * 0x1p23f) - MARGIN;
    // The rounded root is the largest r = low + step with r * (r - 1) < n << 23.
    const uint rest = (n << 23) - low * (low - 1);
    uint step = rest / (2 * low);
    step -= step * (2 * low + step - 1) >= rest;
    return as_float(FLOAT_BITS(low + step, EXPONENT(x) >> 1));
}
