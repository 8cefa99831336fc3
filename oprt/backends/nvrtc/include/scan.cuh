// Running totals. The order of the joins depends on the shape alone, so the bits never vary.
#pragma once
#include "look_back.cuh"
#include "reduce.cuh"
#include "rows.cuh"

namespace oprt {

constexpr int SCAN_THREADS = 256;

// A product with its exponent apart. A scan multiplies runs from the middle of a row, which may
// overflow where no prefix does: 0 * (1e30 * 1e30) would be NaN.
template <class T> struct Scaled {
  T fraction;
  int32 exponent;

  Scaled() = default;
  INLINE Scaled(T fraction, int32 exponent) : fraction(fraction), exponent(exponent) {}
  INLINE explicit Scaled(T x) { fraction = frexp(x, &exponent); }
  INLINE explicit operator T() const { return ldexp(fraction, exponent); }

  friend INLINE Scaled operator*(Scaled x, Scaled y) {
    const T product = x.fraction * y.fraction;
    const bool is_small = fabs(product) < T(0.5);
    const int32 exponent = x.exponent + y.exponent - is_small;
    return {is_small ? 2 * product : product, max(min(exponent, 1 << 29), -(1 << 29))};
  }
  friend INLINE Scaled __shfl_sync(uint32 mask, Scaled x, int lane) {
    return {::__shfl_sync(mask, x.fraction, lane), ::__shfl_sync(mask, x.exponent, lane)};
  }
  friend INLINE Scaled __shfl_xor_sync(uint32 mask, Scaled x, int distance) {
    return __shfl_sync(mask, x, int(threadIdx.x % 32) ^ distance);
  }
};

// Over the neighbouring lanes of a team, in which this one is number `member`.
template <class Op, class Total> INLINE Total scan_lanes(Total total, int member) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Total earlier = __shfl_sync(~0u, total, int(threadIdx.x - distance) & 31);
    if (member >= distance) total = Op::join(earlier, total);
  }
  return total;
}

// The `count` elements that remain of a row from `first`, of which a pack takes up to `Width`.
template <int Width, class T> INLINE bool is_one_access(T* first, int64 step, int count) {
  return count >= Width && step == 1 && is_aligned<Width>(first);
}

template <int Width, class T> INLINE Pack<T, Width> read_pack(const T* first, int64 step, int count) {
  if (is_one_access<Width>(first, step, count)) return load<Pack<T, Width>>(first);
  T elements[Width] = {};
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (lane < count) elements[lane] = first[lane * step];
  Pack<T, Width> pack;
  pack.assemble(elements);
  return pack;
}

template <int Width, class T>
INLINE void write_pack(T* first, int64 step, int count, const Computed<T> (&values)[Width]) {
  if (is_one_access<Width>(first, step, count)) return store_pack(first, values);
#pragma unroll
  for (int lane = 0; lane < Width; ++lane)
    if (lane < count) first[lane * step] = narrow<T>(values[lane]);
}

INLINE void clear(int64* words, int64 count) {
  if (thread_in_grid() < count) words[thread_in_grid()] = 0;
}

// A team takes a row. Where a whole block is too few, a row has several `tiles` and needs a `chain`.
// Each warp has a stretch of the row, over which its lanes take `Depth` packs in turns. What stands
// in for the elements past the end comes after all the others, and so changes none of their totals.
template <int Width, int Depth, class Op, class Total, class X, class Y>
INLINE void scan_rows(Total start, RowView<const X> x, RowView<Y> y, int64 rows, int64 length, int team_bits,
                      uint32 tiles, int64* chain) {
  constexpr int WARPS = SCAN_THREADS / 32, TILE = SCAN_THREADS * Width * Depth;
  const uint32 block = chain ? take_block_number(chain) : blockIdx.x, tile = block % tiles;
  const int64 row = (int64(block / tiles) * SCAN_THREADS + threadIdx.x) >> team_bits;
  const int member = threadIdx.x & ((1 << team_bits) - 1), lanes = min(1 << team_bits, 32);
  const int lane = member % 32, turn = lanes * Width;
  const int64 first = int64(tile) * TILE + (member / 32 * 32 * Depth + lane) * Width;
  const int count = row < rows ? int(min(length - first, int64(TILE))) : 0;

  const Row<const X> from{&x[row][first], x.step};
  Pack<X, Width> packs[Depth];
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth)
    packs[depth] = read_pack<Width>(&from[depth * turn], x.step, count - depth * turn);

  Total before_pack[Depth], of_warp = start;
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth) {
    Total total(packs[depth][0]);
#pragma unroll
    for (int at = 1; at < Width; ++at) total = Op::join(total, Total(packs[depth][at]));
    total = scan_lanes<Op>(total, lane);
    const Total previous = __shfl_sync(~0u, total, int(threadIdx.x - 1) & 31);
    const Total of_turn = __shfl_sync(~0u, total, int(threadIdx.x | (lanes - 1)) & 31);
    before_pack[depth] = lane ? Op::join(of_warp, previous) : of_warp;
    of_warp = Op::join(of_warp, of_turn);
  }

  Total before_warp = start;
  if (Depth > 1 && team_bits > 5) {
    __shared__ Total of_warps[WARPS];
    if (lane == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    Total of_team = start;
    for (int warp = 0; warp < 1 << (team_bits - 5); ++warp) {
      if (warp == member / 32) before_warp = of_team;
      of_team = Op::join(of_team, of_warps[(threadIdx.x - member) / 32 + warp]);
    }
    if (chain) before_warp = Op::join(look_back<Op>(start, of_team, chain, block, tile), before_warp);
  }

  const Row<Y> to{&y[row][first], y.step};
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth) {
    const Total before = Op::join(before_warp, before_pack[depth]);
    Computed<Y> results[Width];
    Total within(packs[depth][0]);
#pragma unroll
    for (int at = 0; at < Width; ++at) {
      if (at) within = Op::join(within, Total(packs[depth][at]));
      results[at] = Computed<Y>(Op::join(before, within));
    }
    write_pack<Width>(&to[depth * turn], y.step, count - depth * turn, results);
  }
}

// A thread takes a segment of a column. With no y, it only finds the segment's total. Otherwise
// `totals` has been scanned, and says what comes before each segment but the first.
template <class Op, class Total, class X, class Y>
INLINE void scan_columns(Total start, RowView<const X> x, RowView<Y> y, RowView<Total> totals, Divisor<int64> columns,
                         int64 length, int64 segment_length) {
  constexpr int DEPTH = 8;
  const int64 segment = columns.quotient(thread_in_grid()), column = thread_in_grid() - segment * columns.size;
  const int64 first = segment * segment_length, end = min(first + segment_length, length);
  if (first >= length) return;
  const X* from = &x[column][first];
  Y* to = &y[column][first];
  Total before = y && segment ? totals[column][segment - 1] : start;
  for (int64 batch = first; batch < end; batch += DEPTH) {
    const int count = int(min(end - batch, int64(DEPTH)));
    X elements[DEPTH] = {};
#pragma unroll
    for (int at = 0; at < DEPTH; ++at, from += x.step)
      if (at < count) elements[at] = *from;
    Total within = start;
#pragma unroll
    for (int at = 0; at < DEPTH; ++at, to += y.step) {
      if (at < count) within = Op::join(within, Total(widen(elements[at])));
      if (at < count && y) *to = narrow<Y>(Computed<Y>(Op::join(before, within)));
    }
    before = Op::join(before, within);
  }
  if (!y) totals[column][segment] = before;
}

}  // namespace oprt
