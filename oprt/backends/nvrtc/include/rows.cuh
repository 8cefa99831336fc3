// An array as the rows that run along one of its axes, with any strides.
#pragma once
#include "operands.cuh"

namespace oprt {

template <class T> struct Row {
  T* first;
  int64 step;

  INLINE T& operator[](int64 at) const { return first[at * step]; }
};

// The other axes make two loops, of which the inner one has `group.size` rows.
template <class T> struct RowView {
  T* base;  // Null for a result that nothing reads.
  int64 step, outer, inner;
  Divisor<int64> group;

  INLINE explicit operator bool() const { return base; }
  INLINE Row<T> operator[](int64 row) const {
    const int64 quotient = group.quotient(row);
    return {base + quotient * outer + (row - quotient * group.size) * inner, step};
  }
};

}  // namespace oprt
