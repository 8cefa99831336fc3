// A reduction over the runs of equal keys in a sorted list.
//
// One thread walks each run. So that a long run takes few steps, a tree is built over the list
// first: a node of level L has the total of 16^L rows, if those all have one key.
#pragma once
#include "by_key.cuh"

namespace oprt {

constexpr int LEVEL_BITS = 4, FAN_IN = 1 << LEVEL_BITS;
constexpr int IN_FLIGHT = 8;  // Rows that a thread loads before it adds any.

// A launch has a thread for each pack of columns of each item of each batch.
struct Items {
  int64 threads;
  Divisor<int64> in_batch, packs;
};

template <class Totals, class Values, class Key, class Tree> struct Runs {
  Values values;
  const Key* keys;
  const int32* positions;
  Tree tree;
  int64 length, size, key_batch_stride, levels;
  int64 batch, column;  // This thread's, once it has begun.

  // Gives this thread's item, or -1.
  INLINE int begin(const Items& items) {
    const int64 thread = thread_in_grid();
    if (thread >= items.threads) return -1;
    const int64 row = items.packs.quotient(thread);
    batch = items.in_batch.quotient(row);
    column = (thread - row * items.packs.size) * Totals::width;
    keys += batch * key_batch_stride, positions += batch * key_batch_stride;
    return row - batch * items.in_batch.size;
  }

  INLINE int nodes(int level) const { return int(length) >> LEVEL_BITS * level; }
  INLINE int tree_row(int level, int node) const { return nodes(level) + node; }  // As in a heap.
  INLINE Key last_key(int level, int node) const { return keys[((node + 1) << LEVEL_BITS * level) - 1]; }

  template <int Depth, class Read> static INLINE void join_rows(Totals& totals, int count, Read read) {
    decltype(read(0)) rows[Depth] = {};  // Left unset, they would hold registers across callers' loops.
#pragma unroll
    for (int depth = 0; depth < Depth; ++depth)
      if (depth < count) rows[depth] = read(depth);
#pragma unroll
    for (int depth = 0; depth < Depth; ++depth)
      if (depth < count) totals.join(rows[depth]);
  }

  // Joins `count` nodes, at most IN_FLIGHT. Those of level 0 are the rows themselves.
  INLINE void join_nodes(Totals& totals, int level, int first, int count) const {
    if (level == 0) {
      int32 rows[IN_FLIGHT];
#pragma unroll
      for (int at = 0; at < IN_FLIGHT; ++at) rows[at] = at < count ? positions[first + at] : 0;
      const auto row = [&](int at) INLINE_LAMBDA { return values.read(batch, rows[at], column); };
      return join_rows<IN_FLIGHT>(totals, count, row);
    }
    constexpr int depth = sizeof(Totals) > 16 ? IN_FLIGHT / 2 : IN_FLIGHT;  // In as many registers.
#pragma unroll 1
    for (int done = 0; done < count; done += depth)
      join_rows<depth>(totals, count - done, [&](int at) INLINE_LAMBDA {
        return tree.read(batch, tree_row(level, first + done + at), column);
      });
  }

  INLINE void build(const Items& items, int level, Totals totals) {
    const int node = begin(items);
    if (node < 0) return;
    const Key key = last_key(level, node);
    if (key >= size || keys[node << LEVEL_BITS * level] != key) return;
#pragma unroll 1
    for (int child = 0; child < FAN_IN; child += IN_FLIGHT)
      join_nodes(totals, level - 1, node * FAN_IN + child, IN_FLIGHT);
    tree.write(batch, tree_row(level, node), column, totals);
  }

  // Joins the rest of a run, from the row `node` on: up the tree while the run lasts, and then down.
  INLINE void join_rest(Totals& totals, Key key, int node) const {
    for (int level = 0, top = levels; level >= 0;) {
      const int most = level < top ? min(FAN_IN - node % FAN_IN, IN_FLIGHT) : IN_FLIGHT;
      const int present = min(most, nodes(level) - node);
      int count = 0;
#pragma unroll
      for (int at = 0; at < IN_FLIGHT; ++at) count += (at < present ? last_key(level, node + at) : -1) == key;
      join_nodes(totals, level, node, count);
      node += count;
      if (count < most) top = --level, node *= FAN_IN;
      else if (level < top && node % FAN_IN == 0) ++level, node /= FAN_IN;
    }
  }

  INLINE int lower_bound(Key key) const {
    int first = 0;
    for (int left = length; left > 1; left -= left / 2)
      if (keys[first + left / 2 - 1] < key) first += left / 2;
    return first;
  }

  // The items are the rows or, where it `searches`, the keys. In a result that `is_compact`, a
  // run's total goes to the position of its first row, and not to its key.
  template <class Result>
  INLINE void reduce(const Items& items, Result result, bool searches, bool is_compact) {
    const int item = begin(items);
    if (item < 0) return;
    const int first = searches ? lower_bound(item) : item;
    const Key key = keys[first], before = first ? keys[first - 1] : -1;
    const Key after = first + 1 < length ? keys[first + 1] : -1;
    const int32 position = positions[first];
    if (searches ? key != item : key == before || key >= size) return;
    Totals totals = Totals::of(values.read(batch, position, column));
    if (after == key) join_rest(totals, key, first + 1);
    result.write(batch, is_compact ? position : key, column, totals);
  }
};

// One block's share of filling an aligned array.
template <int Depth, class T> INLINE void fill(T* array, int64 end, int64 block, Computed<T> number) {
  constexpr int width = 16 / sizeof(T);
  Computed<T> numbers[width];
#pragma unroll
  for (int lane = 0; lane < width; ++lane) numbers[lane] = number;
  Pack<T, width> pack;
  pack.fill(numbers);
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth) {
    int64 at = ((block * Depth + depth) * blockDim.x + threadIdx.x) * width;
    if (at + width <= end) store(array + at, pack);
    else {
#pragma unroll 1
      for (; at < end; ++at) array[at] = narrow<T>(number);
    }
  }
}

// Each level's launch also fills a share of the result, with its last blocks, while the first wait
// for their loads.
template <int FillDepth, class Totals, class Runs, class T>
INLINE void build_level(Runs runs, Items items, int level, int64 start_bits, T* share,
                        int64 share_size, int first_filler) {
  const Totals start = Totals::from_bits(start_bits);
  if (blockIdx.x < first_filler) runs.build(items, level, start);
  else fill<FillDepth>(share, share_size, blockIdx.x - first_filler, start[0]);
}

template <class Runs, class Result>
INLINE void reduce_runs(Runs runs, Items items, Result result, bool searches, bool is_compact) {
  runs.reduce(items, result, searches, is_compact);
}

}  // namespace oprt
