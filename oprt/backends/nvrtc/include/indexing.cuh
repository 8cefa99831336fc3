// Taking rows of a table by index, and adding rows into one. All arrays are dense: the table is
// [batch, before, size, after], the indices [batch, count], and the rows [batch, before, count, after].
#pragma once
#include "elements.cuh"

namespace oprt {

// The grid's y axis takes the blocks that its x axis has no room for.
INLINE int64 row_of_threads() {
  return (int64(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.y + threadIdx.y;
}

struct Table {
  int64 batch, before, size, after, count;

  // The row that an index names, or a negative number if it names none.
  template <class Index> INLINE int64 row(const Index* indices, int64 plane, int64 at) const {
    const int64 index = indices[(batch > 1 ? plane / before : 0) * count + at];
    return index < 0 ? index + size : index < size ? index : -1;
  }
};

// `Chunk` is as many bytes as one access can move, and `after` counts those. A block's x axis runs
// along a row. A missing row is filled with the byte `Fill`.
template <int Fill, class Chunk, class Index>
INLINE void take(const Chunk* source, const Index* indices, Chunk* rows, Table table) {
  const int64 target = row_of_threads();
  const int64 planes = table.batch * table.before;
  if (target >= planes * table.count) return;
  const int64 plane = planes > 1 ? target / table.count : 0;
  const int64 row = table.row(indices, plane, target - plane * table.count);
  Chunk missing;
  memset(&missing, Fill, sizeof missing);
  for (int64 at = threadIdx.x; at < table.after; at += blockDim.x)
    rows[target * table.after + at] = row < 0 ? missing : source[(plane * table.size + row) * table.after + at];
}

// A warp owns `Depth` * 32 elements of one row of the table, and searches all the indices for that
// row. Atomic additions would need no search, but would add in another order each time.
template <int Depth, class T, class Index>
INLINE void scatter_add(const T* rows, const Index* indices, T* sums, Table table) {
  const int64 pieces = (table.after + 32 * Depth - 1) / (32 * Depth);
  const int64 warp = row_of_threads(), target = warp / pieces;
  if (target >= table.batch * table.before * table.size) return;
  const int64 plane = target / table.size, row = target % table.size;
  const int64 first = warp % pieces * (32 * Depth) + threadIdx.x;

  Computed<T> totals[Depth] = {};
  for (int64 start = 0; start < table.count; start += 32) {
    const int64 at = start + threadIdx.x;
    uint32 matches = __ballot_sync(~0u, at < table.count && table.row(indices, plane, at) == row);
    for (; matches; matches &= matches - 1) {
      const T* match = rows + (plane * table.count + start + __ffs(matches) - 1) * table.after;
#pragma unroll
      for (int depth = 0; depth < Depth; ++depth)
        if (first + 32 * depth < table.after) totals[depth] += widen(match[first + 32 * depth]);
    }
  }
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth)
    if (first + 32 * depth < table.after) sums[target * table.after + first + 32 * depth] = narrow<T>(totals[depth]);
}

}  // namespace oprt
