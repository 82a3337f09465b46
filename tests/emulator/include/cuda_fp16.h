// float16, on the compiler's own type. NVIDIA's header converts in software on a CPU.
#pragma once

struct __half_raw { unsigned short x; };

struct __half {
    _Float16 value;

    __half() = default;
    __half(__half_raw raw) : value(__builtin_bit_cast(_Float16, raw.x)) {}
    __half(float x) : value(x) {}
    __half(double x) : value(x) {}
    __half(int x) : value(float(x)) {}
    __half(unsigned x) : value(float(x)) {}
    __half(long long x) : value(float(x)) {}
    __half(unsigned long long x) : value(float(x)) {}
    operator float() const { return value; }
    operator __half_raw() const { return {__builtin_bit_cast(unsigned short, value)}; }
};
struct alignas(4) __half2 { __half x, y; };
typedef __half half;
typedef __half2 half2;

inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __half __double2half(double x) { return x; }
inline unsigned short __half_as_ushort(__half x) { return x.operator __half_raw().x; }
inline __half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline __half2 __float22half2_rn(float2 pair) { return {pair.x, pair.y}; }
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
inline float __low2float(__half2 pair) { return pair.x; }
inline float __high2float(__half2 pair) { return pair.y; }
inline bool __hisnan(__half x) { return isnan(float(x)); }

#define EMULATOR_HALF_OPERATOR(sign, name)                                                   \
    inline __half name(__half x, __half y) { return float(x) sign float(y); }                \
    inline __half operator sign(__half x, __half y) { return name(x, y); }                   \
    inline __half &operator sign##=(__half &x, __half y) { return x = name(x, y); }
EMULATOR_HALF_OPERATOR(+, __hadd)
EMULATOR_HALF_OPERATOR(-, __hsub)
EMULATOR_HALF_OPERATOR(*, __hmul)
EMULATOR_HALF_OPERATOR(/, __hdiv)

#define EMULATOR_HALF_COMPARISON(sign, name) \
    inline bool name(__half x, __half y) { return float(x) sign float(y); }
EMULATOR_HALF_COMPARISON(==, __heq)
EMULATOR_HALF_COMPARISON(!=, __hneu)
EMULATOR_HALF_COMPARISON(<, __hlt)
EMULATOR_HALF_COMPARISON(<=, __hle)
EMULATOR_HALF_COMPARISON(>, __hgt)
EMULATOR_HALF_COMPARISON(>=, __hge)

EMULATOR_ATOMIC(atomicAdd, __half, old + value)
