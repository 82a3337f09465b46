// In front of every other source. `_launch.py` defines the element type T, the number V of
// neighbouring elements that a thread takes at once, and the block's shape. Sums are float32.
// Python's integers arrive as `Index`, its floats as `double`, and None as a null pointer.

typedef long long Index;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define EACH_LANE _Pragma("unroll") for (int v = 0; v < V; v++)

struct Lanes {
    float at[V];
    __device__ float& operator[](int v) { return at[v]; }
};

template <class E>
struct alignas(sizeof(E) * V < 16 ? sizeof(E) * V : 16) Packed {
    E at[V];
};

__device__ inline Lanes filled(float value) {
    Lanes lanes;
    EACH_LANE lanes[v] = value;
    return lanes;
}

template <class E>
__device__ inline Lanes load(const E* from) {
    Packed<E> packed = *reinterpret_cast<const Packed<E>*>(from);
    Lanes lanes;
    EACH_LANE lanes[v] = float(packed.at[v]);
    return lanes;
}

__device__ inline Lanes load_or(const float* vector, Index column, float absent) {
    return vector ? load(vector + column) : filled(absent);
}

template <class E>
__device__ inline void store(E* to, Lanes lanes) {
    Packed<E> packed;
    EACH_LANE packed.at[v] = E(lanes[v]);
    if constexpr (sizeof(packed) == sizeof(uint4)) {
        uint4 words;  // left to itself, the compiler stores some of the halves one by one
        memcpy(&words, &packed, sizeof(words));
        __stwb(reinterpret_cast<uint4*>(to), words);
    } else {
        *reinterpret_cast<Packed<E>*>(to) = packed;
    }
}

__device__ inline Index thread_number() { return Index(blockIdx.x) * THREADS + threadIdx.x; }

// Whether this block is the last of `blocks` to get here, and so sees what all have written.
// The counter is left at zero for its next user.
__device__ inline bool arrives_last(unsigned* counter, unsigned blocks) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(counter, 1u) == blocks - 1;
        if (is_last) *counter = 0;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}

// Kernels over columns. A block has a strip of ACROSS * V columns, and shares its rows with the
// other blocks of the grid's second axis, so that even one strip fills the card.
constexpr int DOWN = THREADS / ACROSS, STRIP = ACROSS * V;

__device__ inline Index own_column() { return Index(blockIdx.x) * STRIP + threadIdx.x % ACROSS * V; }
__device__ inline Index first_row() { return Index(blockIdx.y) * DOWN + threadIdx.x / ACROSS; }
__device__ inline Index row_step() { return Index(gridDim.y) * DOWN; }

struct ColumnTotals {
    bool is_mine;  // true in one thread for each column
    Index column;
    float first, second;
};

// Adds two sums up over all threads of a column, always in the same order.
__device__ inline ColumnTotals total(
    Lanes first, Lanes second, Index columns, float* partial, unsigned* counters
) {
    constexpr int WIDTH = 2 * STRIP, READERS = WIDTH / 4, DEPTH = THREADS / READERS;
    __shared__ float table[DOWN > DEPTH ? DOWN : DEPTH][WIDTH];
    const int t = threadIdx.x;
    EACH_LANE {
        table[t / ACROSS][t % ACROSS * V + v] = first[v];
        table[t / ACROSS][t % ACROSS * V + v + STRIP] = second[v];
    }
    __syncthreads();
    partial += Index(blockIdx.x) * gridDim.y * WIDTH;
    if (t < WIDTH) {
        float sum = 0;
        for (int row = 0; row < DOWN; row++) sum += table[row][t];
        partial[blockIdx.y * WIDTH + t] = sum;
    }
    ColumnTotals totals = {false, Index(blockIdx.x) * STRIP + t, 0, 0};
    if (!arrives_last(counters + blockIdx.x, gridDim.y)) return totals;

    float sums[4] = {0, 0, 0, 0};
#pragma unroll 8
    for (int block = t / READERS; block < gridDim.y; block += DEPTH) {
        float4 part = __ldcg(reinterpret_cast<float4*>(partial + block * WIDTH) + t % READERS);
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
    for (int n = 0; n < 4; n++) table[t / READERS][t % READERS * 4 + n] = sums[n];
    __syncthreads();
    totals.is_mine = t < STRIP && totals.column < columns;
    for (int row = 0; totals.is_mine && row < DEPTH; row++) {
        totals.first += table[row][t];
        totals.second += table[row][t + STRIP];
    }
    return totals;
}
