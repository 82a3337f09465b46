// Barriers, votes and shuffles.
#pragma once

namespace emulator {

inline unsigned lane() {
    return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

template <class T> inline T shuffle(unsigned mask, T value, unsigned source_lane) {
    static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
    auto offered = bits_as<unsigned long long>(value);
    return bits_as<T>(emulator_wait_for_warp(mask, offered, source_lane).value);
}

}  // namespace emulator

inline int __syncthreads_count(int vote) { return emulator::emulator_wait_for_block(vote); }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __syncthreads() { __syncthreads_count(0); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return emulator::emulator_wait_for_warp(mask, vote != 0, 0).ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }

template <class T> inline T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, value, (emulator::lane() & -width) + (source & (width - 1)));
}
template <class T> inline T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
    unsigned lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width >= by ? lane - by : lane);
}
template <class T> inline T __shfl_down_sync(unsigned mask, T value, unsigned by, int width = 32) {
    unsigned lane = emulator::lane();
    return emulator::shuffle(mask, value, lane % width + by < width ? lane + by : lane);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
    unsigned lane = emulator::lane(), other = lane ^ bits;
    return emulator::shuffle(mask, value, other <= (lane | (width - 1)) ? other : lane);
}

inline void __trap() { emulator::emulator_trap("__trap()"); }
