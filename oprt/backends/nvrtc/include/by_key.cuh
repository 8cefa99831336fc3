// What the reductions by key share. They use no atomics: the order of their additions depends on
// the keys and the shapes alone.
#pragma once
#include "reduce.cuh"

namespace oprt {

// A thread's running results for `Width` neighbouring columns.
template <class Op, class T, int Width>
struct alignas(sizeof(T) * Width > 16 ? 16 : sizeof(T) * Width) Totals {
  static constexpr int width = Width;
  T lanes[Width];

  template <class Row> static INLINE Totals of(const Row& row) {
    Totals totals;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) totals.lanes[lane] = row[lane];
    return totals;
  }
  static INLINE Totals from_bits(int64 bits) {
    T number;
    memcpy(&number, &bits, sizeof number);
    Totals totals;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) totals.lanes[lane] = number;
    return totals;
  }
  INLINE T operator[](int lane) const { return lanes[lane]; }
  template <class Row> INLINE void join(const Row& row) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) lanes[lane] = Op::join(lanes[lane], T(row[lane]));
  }
};

// An array [batch, row, column], of which a thread moves `Width` columns, `Piece` in each access.
template <class T, int Width, int Piece> struct Matrices {
  T* base;
  int64 batch_stride, row_stride, column_stride;

  struct Row {
    Pack<T, Piece> pieces[Width / Piece];
    INLINE Computed<T> operator[](int lane) const { return pieces[lane / Piece][lane % Piece]; }
  };

  INLINE T* address(int64 batch, int64 row, int64 column) const {
    return base + batch * batch_stride + column * (Piece > 1 ? 1 : column_stride) + row * row_stride;
  }
  INLINE Row read(int64 batch, int64 row, int64 column) const {
    Row found;
#pragma unroll
    for (int at = 0; at < Width / Piece; ++at)
      found.pieces[at] = load<Pack<T, Piece>>(address(batch, row, column + at * Piece));
    return found;
  }
  template <class Totals>
  INLINE void write(int64 batch, int64 row, int64 column, const Totals& totals) const {
#pragma unroll
    for (int at = 0; at < Width / Piece; ++at) {
      Computed<T> values[Piece];
#pragma unroll
      for (int lane = 0; lane < Piece; ++lane) values[lane] = totals[at * Piece + lane];
      store_pack(address(batch, row, column + at * Piece), values);
    }
  }
};

}  // namespace oprt
