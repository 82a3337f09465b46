// CUDA's language, for g++. Each kernel is compiled after this header.
//
// It includes nothing of the system's, since parsing that takes longer than compiling a kernel.
#pragma once

#define __CUDACC_VER_MAJOR__ 12
#define __CUDA_ARCH__ 900
#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define NULL 0
#define assert(condition) ((condition) ? void() : emulator::emulator_trap("assert(" #condition ")"))

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
constexpr int warpSize = 32;

#pragma GCC visibility push(default)
extern "C" {
void *memcpy(void *, const void *, size_t) noexcept;
void *memset(void *, int, size_t) noexcept;
int printf(const char *, ...);
}
#pragma GCC visibility pop

#include "scheduler.h"

namespace emulator {

template <class To, class From> inline To bits_as(const From &from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> struct Same { typedef T type; };
template <class T> using NotDeduced = typename Same<T>::type;

}  // namespace emulator

#include "device_math.h"
#include "device_memory.h"
#include "device_threads.h"
#include "entry.h"
