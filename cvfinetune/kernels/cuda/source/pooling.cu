// Max pooling of channels-last images. P is the type that holds a place in the window.

struct Axis {
    int inputs, outputs, size, stride, pad;
};

struct Geometry {
    Axis down, across;
    int channels;
};

struct Pixel {
    Index image;
    int row, column, channel;
};

__device__ inline Pixel pixel_at(Index place, int height, int width, int channels) {
    Index image = place / (height * width * channels);
    int inside = place - image * (height * width * channels), pixel = inside / channels;
    return {image, pixel / width, pixel % width, inside % channels};
}

KERNEL max_pool(const T* __restrict__ x, T* y, P* winners, Geometry g, Index size) {
    const Index place = thread_number() * V;
    if (place >= size) return;
    Pixel out = pixel_at(place, g.down.outputs, g.across.outputs, g.channels);
    const int top = out.row * g.down.stride - g.down.pad;
    const int left = out.column * g.across.stride - g.across.pad;
    Lanes best = filled(0);
    Packed<P> winner = {};
    bool is_first = true;
    for (int i = max(-top, 0); i < min(g.down.size, g.down.inputs - top); i++) {
        for (int j = max(-left, 0); j < min(g.across.size, g.across.inputs - left); j++) {
            Index pixel = (out.image * g.down.inputs + top + i) * g.across.inputs + left + j;
            Lanes value = load(x + pixel * g.channels + out.channel);
            EACH_LANE if (is_first || value[v] > best[v] || value[v] != value[v]) {
                best[v] = value[v], winner.at[v] = i * g.across.size + j;
            }
            is_first = false;
        }
    }
    store(y + place, best);
    if (winners) *reinterpret_cast<Packed<P>*>(winners + place) = winner;
}

__device__ inline int first_window(int position, Axis axis) {
    return position < axis.size ? 0 : (position - axis.size) / axis.stride + 1;
}

__device__ inline int last_window(int position, Axis axis) {
    return min(position / axis.stride, axis.outputs - 1);
}

// Each input collects from the windows that it won, so no two threads add to one place.
KERNEL max_pool_gradient(
    const T* __restrict__ gy, const P* __restrict__ winners, T* gx, Geometry g, Index size
) {
    const Index place = thread_number() * V;
    if (place >= size) return;
    Pixel in = pixel_at(place, g.down.inputs, g.across.inputs, g.channels);
    const int row = in.row + g.down.pad, column = in.column + g.across.pad;
    Lanes sum = filled(0);
    for (int i = first_window(row, g.down); i <= last_window(row, g.down); i++) {
        for (int j = first_window(column, g.across); j <= last_window(column, g.across); j++) {
            Index pixel = (in.image * g.down.outputs + i) * g.across.outputs + j;
            Index out = pixel * g.channels + in.channel;
            int own = (row - i * g.down.stride) * g.across.size + column - j * g.across.stride;
            Packed<P> winner = *reinterpret_cast<const Packed<P>*>(winners + out);
            Lanes gradient = load(gy + out);
            EACH_LANE if (winner.at[v] == own) sum[v] += gradient[v];
        }
    }
    store(gx + place, sum);
}
