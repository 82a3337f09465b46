// Runs a kernel's blocks one after another. If it has barriers, each thread is a fiber.
//
// A warp runs as far as it can before the next one starts, and so does each lane in it. That is a
// legal order, and one in which a missing barrier tends to show.
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include "scheduler.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, SHARED_BYTES = 48 << 10;
constexpr int INVALID_VALUE = 1, MISALIGNED_ADDRESS = 716, LAUNCH_FAILED = 719;
constexpr int NAN_BYTE = 0xff;
alignas(128) char dynamic_shared[SHARED_BYTES];

namespace {

typedef void *Context[5];  // for GCC's own setjmp, which unlike swapcontext makes no system call
enum State { READY, AT_BLOCK_BARRIER, AT_WARP_BARRIER, RETURNED };

struct Thread {
    Context context;
    State state;
    uint3 index;
    unsigned mask, source_lane;
    unsigned long long offered;
    Exchange received;
};

Thread threads[MOST_THREADS], *current;
// The odd size keeps the stacks' tops out of each other's cache sets.
alignas(64) char stacks[MOST_THREADS][(128 << 10) + 320];
unsigned fibers;  // how many have been started
Context scheduler, launcher;
const Kernel *kernel;
void **arguments;
int votes, status;
char failure[200];

[[gnu::noipa, noreturn]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_context(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

[[noreturn]] void fail(int error, const char *reason) {
    snprintf(failure, sizeof failure, "%s", reason);
    status = error;
    fibers = 0;  // they are stuck in the middle of this kernel
    jump(launcher);
}

void suspend(State state) {
    current->state = state;
    switch_context(current->context, scheduler);
}

void fiber() {
    for (;;) {
        suspend(RETURNED);
        kernel->run_thread(arguments);
    }
}

[[gnu::noipa]] void start_fiber(unsigned number) {
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[number], 0, sizeof stacks[number]};
    makecontext(&start, fiber, 0);
    current = &threads[number];
    if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Lets those lanes go on whose partners have all arrived or returned.
bool release_lanes(Thread *lanes, unsigned count) {
    unsigned waiting = 0, elsewhere = 0, ballot = 0;
    for (unsigned n = 0; n < count; n++) {
        waiting |= unsigned(lanes[n].state == AT_WARP_BARRIER) << n;
        elsewhere |= unsigned(lanes[n].state == AT_BLOCK_BARRIER) << n;
        ballot |= unsigned(lanes[n].offered != 0) << n;
    }
    if (!waiting) return false;
    bool any = false;
    for (unsigned left = waiting; left;) {
        unsigned mask = lanes[__builtin_ctz(left)].mask, group = 0;
        for (unsigned n = 0; n < count; n++)
            group |= unsigned(left >> n & 1 && lanes[n].mask == mask) << n;
        left &= ~group;
        if (group & ~mask) fail(LAUNCH_FAILED, "a lane is not in its own mask");
        if (mask & (waiting | elsewhere) & ~group) continue;
        for (unsigned n = 0; n < count; n++) {
            if (!(group >> n & 1)) continue;
            unsigned source = lanes[n].source_lane;  // an absent lane's value is undefined: NaN
            auto value = group >> source & 1 ? lanes[source].offered : ~0ull;
            lanes[n].received = {value, ballot & group};
            lanes[n].state = READY;
        }
        any = true;
    }
    if (!any) fail(LAUNCH_FAILED, "a warp waits for lanes that wait elsewhere");
    return true;
}

void run_warp(Thread *lanes, unsigned count) {
    do {
        for (current = lanes; current < lanes + count; current++) {
            if (current->state != READY) continue;
            threadIdx = current->index;
            switch_context(scheduler, current->context);
        }
    } while (release_lanes(lanes, count));
}

void run_block_on_fibers(unsigned count) {
    for (unsigned n = 0; n < count; n++) threads[n].state = READY;
    for (bool any = true; any;) {
        for (unsigned first = 0; first < count; first += WARP)
            run_warp(threads + first, count - first < WARP ? count - first : WARP);
        any = votes = 0;
        for (unsigned n = 0; n < count; n++) {
            if (threads[n].state != AT_BLOCK_BARRIER) continue;
            threads[n].state = READY;
            votes += threads[n].offered;
            any = true;
        }
    }
}

// A kernel's __shared__ variables are its library's thread-local storage.
struct Span { char *start; size_t size; };

int find_storage(dl_phdr_info *library, size_t, void *data) {
    Span &span = *(Span *)data;
    char *start = (char *)library->dlpi_tls_data;
    if (!start || span.start < start) return 0;
    for (auto part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        if (part->p_type != PT_TLS || span.start > start + part->p_memsz) continue;
        span = {start, part->p_memsz};
        return 1;
    }
    return 0;
}

#define FOR_EACH(index, size)                        \
    for (index.z = 0; index.z < size.z; index.z++)     \
        for (index.y = 0; index.y < size.y; index.y++) \
            for (index.x = 0; index.x < size.x; index.x++)

[[gnu::noipa]] void run_grid(bool has_barriers, size_t dynamic_bytes) {
    if (!has_barriers) {
        FOR_EACH(blockIdx, gridDim) FOR_EACH(threadIdx, blockDim) kernel->run_thread(arguments);
        return;
    }
    Span shared = {(char *)kernel->shared_memory(), 0};
    dl_iterate_phdr(find_storage, &shared);
    // The variable that gave the address takes some room too.
    if (shared.size + dynamic_bytes > SHARED_BYTES + 128)
        fail(INVALID_VALUE, "too much shared memory");
    unsigned count = 0;
    FOR_EACH(threadIdx, blockDim) threads[count++].index = threadIdx;
    while (fibers < count) start_fiber(fibers++);
    FOR_EACH(blockIdx, gridDim) {
        memset(shared.start, NAN_BYTE, shared.size);
        memset(dynamic_shared, NAN_BYTE, dynamic_bytes);
        run_block_on_fibers(count);
    }
}

}  // namespace

extern "C" {

int emulator_wait_for_block(bool vote) {
    current->offered = vote;
    suspend(AT_BLOCK_BARRIER);
    return votes;
}

Exchange emulator_wait_for_warp(unsigned mask, unsigned long long value, unsigned source_lane) {
    current->mask = mask, current->offered = value, current->source_lane = source_lane;
    suspend(AT_WARP_BARRIER);
    return current->received;
}

void emulator_trap(const char *reason) { fail(LAUNCH_FAILED, reason); }

// What -fsanitize=alignment calls. Its first argument starts with the place in the source.
struct Place { const char *file; unsigned line; };

void __ubsan_handle_type_mismatch_v1(Place *place, void *) {
    char reason[sizeof failure];
    snprintf(reason, sizeof reason, "in line %u of %s", place->line, place->file);
    fail(MISALIGNED_ADDRESS, reason);
}

const char *reason() { return failure; }

// Returns CUDA's number for the error, or 0.
int launch(const Kernel *what, void **values, uint3 *shape, int has_barriers, size_t shared_bytes) {
    kernel = what, arguments = values, gridDim = shape[0], blockDim = shape[1], status = 0;
    if (!__builtin_setjmp(launcher)) run_grid(has_barriers, shared_bytes);
    return status;
}
}

}  // namespace emulator
