// CUDA's mathematical functions, on the C library's. The fast ones are as exact as the others.
#pragma once

#pragma GCC visibility push(default)

#define EMULATOR_UNARY(name)                      \
    extern "C" double name(double) noexcept;      \
    extern "C" float name##f(float) noexcept;     \
    inline float name(float x) { return name##f(x); }
#define EMULATOR_BINARY(name)                                                   \
    extern "C" double name(double, double) noexcept;                            \
    extern "C" float name##f(float, float) noexcept;                            \
    inline float name(float x, float y) { return name##f(x, y); }               \
    inline double name(float x, double y) { return name(double(x), y); }        \
    inline double name(double x, float y) { return name(x, double(y)); }

EMULATOR_UNARY(exp) EMULATOR_UNARY(exp2) EMULATOR_UNARY(exp10) EMULATOR_UNARY(expm1)
EMULATOR_UNARY(log) EMULATOR_UNARY(log2) EMULATOR_UNARY(log10) EMULATOR_UNARY(log1p)
EMULATOR_UNARY(sin) EMULATOR_UNARY(cos) EMULATOR_UNARY(tan)
EMULATOR_UNARY(asin) EMULATOR_UNARY(acos) EMULATOR_UNARY(atan)
EMULATOR_UNARY(sinh) EMULATOR_UNARY(cosh) EMULATOR_UNARY(tanh)
EMULATOR_UNARY(asinh) EMULATOR_UNARY(acosh) EMULATOR_UNARY(atanh)
EMULATOR_UNARY(sqrt) EMULATOR_UNARY(cbrt) EMULATOR_UNARY(fabs)
EMULATOR_UNARY(floor) EMULATOR_UNARY(ceil) EMULATOR_UNARY(trunc) EMULATOR_UNARY(round)
EMULATOR_UNARY(rint) EMULATOR_UNARY(nearbyint)
EMULATOR_UNARY(erf) EMULATOR_UNARY(erfc) EMULATOR_UNARY(lgamma) EMULATOR_UNARY(tgamma)
EMULATOR_BINARY(pow) EMULATOR_BINARY(fmod) EMULATOR_BINARY(remainder) EMULATOR_BINARY(atan2)
EMULATOR_BINARY(hypot) EMULATOR_BINARY(fmin) EMULATOR_BINARY(fmax) EMULATOR_BINARY(copysign)
EMULATOR_BINARY(nextafter)

extern "C" {
double fma(double, double, double) noexcept, ldexp(double, int) noexcept;
float fmaf(float, float, float) noexcept, ldexpf(float, int) noexcept;
}

#pragma GCC visibility pop

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float pow(float x, int y) { return powf(x, y); }
inline double pow(double x, int y) { return pow(x, double(y)); }
inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline float normcdff(float x) { return erfc(x * -0.70710678118654752) / 2; }
inline float normcdf(float x) { return normcdff(x); }
inline double normcdf(double x) { return erfc(x * -0.70710678118654752) / 2; }

#define EMULATOR_FOR_FLOATS(T)                                      \
    inline T rsqrt(T x) { return 1 / sqrt(double(x)); }             \
    inline T abs(T x) { return fabs(x); }                           \
    inline T min(T x, T y) { return fmin(x, y); }                   \
    inline T max(T x, T y) { return fmax(x, y); }                   \
    inline bool isnan(T x) { return __builtin_isnan(x); }           \
    inline bool isinf(T x) { return __builtin_isinf(x); }           \
    inline bool isfinite(T x) { return __builtin_isfinite(x); }     \
    inline bool signbit(T x) { return __builtin_signbit(x); }
EMULATOR_FOR_FLOATS(float)
EMULATOR_FOR_FLOATS(double)

#define EMULATOR_MIN_MAX(A, B)                                                         \
    inline auto min(A x, B y) { decltype(x + y) a = x, b = y; return b < a ? b : a; }  \
    inline auto max(A x, B y) { decltype(x + y) a = x, b = y; return b > a ? b : a; }
#define EMULATOR_FOR_INTEGERS(T)                                       \
    EMULATOR_MIN_MAX(T, T) EMULATOR_MIN_MAX(unsigned T, unsigned T)    \
    EMULATOR_MIN_MAX(T, unsigned T) EMULATOR_MIN_MAX(unsigned T, T)    \
    inline T abs(T x) { return x < 0 ? -x : x; }
EMULATOR_FOR_INTEGERS(int)
EMULATOR_FOR_INTEGERS(long)
EMULATOR_FOR_INTEGERS(long long)
inline double min(float x, double y) { return fmin(x, y); }
inline double min(double x, float y) { return fmin(x, y); }
inline double max(float x, double y) { return fmax(x, y); }
inline double max(double x, float y) { return fmax(x, y); }

// GCC's built-in functions have names like these, so they cannot be declared again.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanhf tanhf
#define __fsqrt_rn sqrtf
#define __frsqrt_rn rsqrtf
#define __fmaf_rn fmaf
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dsub_rn(double x, double y) { return x - y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline int __float2int_rn(float x) { return rintf(x); }

#define EMULATOR_BIT_CAST(name, From, To) \
    inline To name(From x) { return __builtin_bit_cast(To, x); }
EMULATOR_BIT_CAST(__float_as_int, float, int)
EMULATOR_BIT_CAST(__float_as_uint, float, unsigned)
EMULATOR_BIT_CAST(__int_as_float, int, float)
EMULATOR_BIT_CAST(__uint_as_float, unsigned, float)
EMULATOR_BIT_CAST(__double_as_longlong, double, long long)
EMULATOR_BIT_CAST(__longlong_as_double, long long, double)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return (unsigned __int128)x * y >> 64;
}
