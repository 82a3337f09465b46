// EMULATOR_EXPORT(name) gives a kernel the entry points that the emulator looks for.
#pragma once

namespace emulator {

template <int...> struct Indices {};

// The host's copy need not be aligned.
template <class T> inline T argument(void *address) {
    alignas(T) char bytes[sizeof(T)];
    __builtin_memcpy(bytes, address, sizeof(T));
    return *(T *)bytes;
}

template <auto function, class... T, int... n>
inline void call(void (*)(T...), void **arguments, Indices<n...>) {
    function(argument<T>(arguments[n])...);
}

template <class... T> constexpr int count(void (*)(T...)) { return sizeof...(T); }

template <auto function> void run_thread(void **arguments) {
    call<function>(function, arguments, Indices<__integer_pack(count(function))...>());
}

template <class... T> inline int list_sizes(void (*)(T...), size_t *sizes) {
    ((*sizes++ = sizeof(T)), ...);
    return sizeof...(T);
}

static void *shared_memory() {
    __shared__ char anchor;
    return &anchor;
}

}  // namespace emulator

#define EMULATOR_VISIBLE __attribute__((externally_visible, visibility("default")))
#define EMULATOR_EXPORT(...)                                                              \
    static const emulator::Kernel emulator_entry = {emulator::run_thread<__VA_ARGS__>,    \
                                                    emulator::shared_memory};             \
    extern "C" {                                                                          \
    EMULATOR_VISIBLE const emulator::Kernel *emulator_kernel = &emulator_entry;           \
    EMULATOR_VISIBLE int emulator_argument_sizes(size_t *sizes) {                         \
        return emulator::list_sizes(decltype(&__VA_ARGS__)(), sizes);                     \
    }                                                                                     \
    }
