// The mean of some terms and the sum of their squared deviations, in one pass and with no cancellation.
#pragma once
#include "maths.cuh"

namespace oprt {

INLINE float rough_reciprocal(float x) { return reciprocal_of_normal(x); }
INLINE double rough_reciprocal(double x) { return 1 / x; }

// The sums of the terms' offsets from an origin, and of their squares. The origin is kept near the
// mean. Unlike Welford's running mean, it may be off by a rounding, since `sum` holds the rest.
template <class T> struct alignas(16) Moments {
  T count, origin, sum, squares;

  INLINE Moments about(T other) const {
    const T step = other - origin, moved = fma(-count, step, sum);
    return {count, other, moved, fma(-step, sum + moved, squares)};
  }
  INLINE T total() const { return fma(count, origin, sum); }
  INLINE T mean() const { return origin + sum / count; }
  INLINE T squared_deviations() const { return maximum(fma(-sum, sum / count, squares), T(0)); }
};

struct ReduceMoments {
  // It gives the same bits in either order, so the threads of a team agree.
  template <class T> static INLINE Moments<T> join(Moments<T> x, Moments<T> y) {
    const T count = x.count + y.count;
    const T origin = (x.total() + y.total()) * rough_reciprocal(count + T(count == 0));
    x = x.about(origin), y = y.about(origin);
    return {count, origin, x.sum + y.sum, x.squares + y.squares};
  }
};

}  // namespace oprt
