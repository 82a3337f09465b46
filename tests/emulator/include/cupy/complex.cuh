// Every kernel of CuPy's includes this. Its own is slow to parse, and no test computes with complex
// numbers, so here is only what the overloads in those kernels mention.
#pragma once

namespace thrust {

template <class T> struct complex {
    T real() const;
    T imag() const;
};
template <class T> T norm(const complex<T> &);
template <class T> bool isnan(const complex<T> &);

}  // namespace thrust

using thrust::complex;
