// Vector types, loads, fences and atomics. One thread runs at a time, so plain code is atomic.
#pragma once

#define EMULATOR_VECTORS(name, T)                                                    \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                               \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };    \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                       \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(char, signed char)
EMULATOR_VECTORS(uchar, unsigned char)
EMULATOR_VECTORS(short, short)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)

#define EMULATOR_LOAD(name) template <class T> inline T name(const T *address) { return *address; }
EMULATOR_LOAD(__ldg) EMULATOR_LOAD(__ldca) EMULATOR_LOAD(__ldcg) EMULATOR_LOAD(__ldcs)
EMULATOR_LOAD(__ldcv)
#define EMULATOR_STORE(name) \
    template <class T> inline void name(T *address, emulator::NotDeduced<T> v) { *address = v; }
EMULATOR_STORE(__stwb) EMULATOR_STORE(__stcg) EMULATOR_STORE(__stcs)

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

#define EMULATOR_ATOMIC(name, T, result) \
    inline T name(T *address, T value) { T old = *address; *address = result; return old; }
#define EMULATOR_INTEGER_ATOMICS(T)                              \
    EMULATOR_ATOMIC(atomicAdd, T, old + value)                   \
    EMULATOR_ATOMIC(atomicSub, T, old - value)                   \
    EMULATOR_ATOMIC(atomicExch, T, value)                        \
    EMULATOR_ATOMIC(atomicMin, T, value < old ? value : old)     \
    EMULATOR_ATOMIC(atomicMax, T, value > old ? value : old)     \
    EMULATOR_ATOMIC(atomicAnd, T, old & value)                   \
    EMULATOR_ATOMIC(atomicOr, T, old | value)                    \
    EMULATOR_ATOMIC(atomicXor, T, old ^ value)                   \
    inline T atomicCAS(T *address, T expected, T value) {        \
        return *address == expected ? atomicExch(address, value) : *address; \
    }
EMULATOR_INTEGER_ATOMICS(int)
EMULATOR_INTEGER_ATOMICS(unsigned)
EMULATOR_INTEGER_ATOMICS(unsigned long long)
EMULATOR_ATOMIC(atomicAdd, float, old + value)
EMULATOR_ATOMIC(atomicAdd, double, old + value)
EMULATOR_ATOMIC(atomicExch, float, value)
EMULATOR_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
EMULATOR_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
