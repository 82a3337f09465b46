// What a kernel's library and the scheduler know of each other.
#pragma once

struct uint3 { unsigned x, y, z; };
typedef uint3 dim3;

#pragma GCC visibility push(default)
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Kernel {
    void (*run_thread)(void **arguments);
    void *(*shared_memory)();  // an address somewhere in it
};
struct Exchange {
    unsigned long long value;  // the source lane's
    unsigned ballot;           // the lanes whose value is not zero
};
extern char dynamic_shared[];

extern "C" {
int emulator_wait_for_block(bool vote);  // returns the number of votes
Exchange emulator_wait_for_warp(unsigned mask, unsigned long long value, unsigned source_lane);
[[noreturn]] void emulator_trap(const char *reason);
}

}  // namespace emulator
#pragma GCC visibility pop
