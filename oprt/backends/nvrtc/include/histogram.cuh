// A reduction by key where the keys are few: each warp keeps a table of totals in shared memory.
#pragma once
#include "by_key.cuh"

namespace oprt {

constexpr int BLOCK_WARPS = 4;

// A task is one batch, one tile of the columns and one split of the rows. A team of 2^team_bits
// threads does it, of which the first `warps` warps keep tables.
struct Histogram {
  int64 batch, rows, size, width, key_batch_stride, key_stride;
  Divisor<int64> tiles, splits;
  int64 split_rows, team_bits, warps;
  int64 lane_bits;  // A row takes 2^lane_bits lanes, so a warp does several rows at each step.
  int64 slots;      // A table's entries for each key: the lanes of a row, in one or more copies.
  int64 sharers;    // The lanes that use the same entries as lane 0.
  int64 key_bits;   // How many tell the sharers' keys apart.
};

// Gives the lowest of each set of peers their total, by pointer jumping: five rounds at most.
template <class Totals> INLINE void join_peers(Totals& totals, uint32 peers) {
  int next = __ffs(peers & (~1u << threadIdx.x % 32)) - 1;
  while (__any_sync(~0u, next >= 0)) {
    Totals other;
#pragma unroll
    for (int lane = 0; lane < Totals::width; ++lane)
      other.lanes[lane] = __shfl_sync(~0u, totals[lane], next & 31);
    const int after = __shfl_sync(~0u, next, next & 31);
    if (next >= 0) totals.join(other), next = after;
  }
}

// Adds `Depth` steps' rows to a warp's table. A negative key stands for no row.
template <int Depth, class Totals, class Row>
INLINE void add_to_table(Totals* table, const int (&keys)[Depth], const Row (&rows)[Depth],
                         const Histogram& plan) {
  const int lane = threadIdx.x % 32, slots = plan.slots, slot = lane & (slots - 1);
  const auto add = [&](int key, const auto& row) INLINE_LAMBDA {
    Totals entry = load<Totals>(table + key * slots + slot);
    entry.join(row);
    store(table + key * slots + slot, entry);
  };
  if (slots == 32) {
#pragma unroll
    for (int depth = 0; depth < Depth; ++depth)
      if (keys[depth] >= 0) add(keys[depth], rows[depth]);
    return;
  }
  // A vote on each bit is quicker than __match_any_sync where most keys differ.
  uint32 peers[Depth];
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth) {
    const uint32 present = __ballot_sync(~0u, keys[depth] >= 0);
    peers[depth] = keys[depth] >= 0 ? present & uint32(plan.sharers) << slot : 0;
  }
#pragma unroll 1
  for (int bit = 1; bit < 1 << int(plan.key_bits); bit *= 2) {
#pragma unroll
    for (int depth = 0; depth < Depth; ++depth) {
      const uint32 votes = __ballot_sync(~0u, keys[depth] & bit);
      peers[depth] &= keys[depth] & bit ? votes : ~votes;
    }
  }
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth) {
    Totals totals = Totals::of(rows[depth]);
    join_peers(totals, peers[depth]);
    if (__ffs(peers[depth]) - 1 == lane) add(keys[depth], totals);
    __syncwarp();
  }
}

// Each split has a result of its own, so that is [splits * batch, size, width].
template <int Bytes, int Depth, class Totals, class Values, class Result, class Key>
INLINE void histogram(Values values, const Key* keys, Result result, int64 start_bits, Histogram plan) {
  __shared__ Totals memory[Bytes / sizeof(Totals)];
  const int size = plan.size, slots = plan.slots, warps = plan.warps, lane_bits = plan.lane_bits;
  const int threads = 1 << int(plan.team_bits), team = threadIdx.x >> int(plan.team_bits);
  const int thread = threadIdx.x & (threads - 1), warp = thread / 32;
  const int lanes = 1 << lane_bits, entries = size * slots;
  const Totals start = Totals::from_bits(start_bits);
  Totals* const tables = memory + team * warps * entries;
  for (int entry = thread; entry < warps * entries; entry += threads) store(tables + entry, start);
  __syncthreads();

  const int64 task = int64(blockIdx.x) * (32 * BLOCK_WARPS >> int(plan.team_bits)) + team;
  const int64 stripe = plan.tiles.quotient(task), tile = task - stripe * plan.tiles.size;
  const int64 batch = plan.splits.quotient(stripe), split = stripe - batch * plan.splits.size;
  const int64 column = (tile * lanes + (thread & (lanes - 1))) * Totals::width;
  if (batch < plan.batch && warp < warps) {
    const int step = 32 >> lane_bits, own_row = thread % 32 >> lane_bits;
    const int64 end = min(plan.rows, (split + 1) * plan.split_rows);
    const int64 key_step = step * plan.key_stride, row_step = step * values.row_stride;
    int64 first = split * plan.split_rows + warp * Depth * step;
    keys += batch * plan.key_batch_stride + (first + own_row) * plan.key_stride;
    values.base = values.address(batch, first + own_row, column);
    for (; first < end; first += warps * Depth * step) {
      const int left = column < plan.width ? min(end - first, int64(32 * Depth)) - own_row : 0;
      Key given[Depth];
      typename Values::Row rows[Depth] = {};
#pragma unroll
      for (int depth = 0; depth < Depth; ++depth) {
        given[depth] = depth * step < left ? *keys : size;
        if (depth * step < left) rows[depth] = values.read(0, 0, 0);
        keys += key_step, values.base += row_step;
      }
      keys += (warps - 1) * Depth * key_step, values.base += (warps - 1) * Depth * row_step;
      int found[Depth];
#pragma unroll
      for (int depth = 0; depth < Depth; ++depth) {
        const Key key = given[depth] < 0 ? given[depth] + size : given[depth];
        found[depth] = uint64(key) < uint64(size) ? int(key) : -1;
      }
      add_to_table(tables + warp * entries, found, rows, plan);
    }
  }
  __syncthreads();

  if (batch >= plan.batch || column >= plan.width) return;
  for (int entry = thread; entry < size * lanes; entry += threads) {
    const int key = entry >> lane_bits;
    Totals totals = start;
    // Each key begins at another copy, and so in another bank.
    for (int copy = 0; copy < slots; copy += lanes) {
      const Totals* const first = tables + key * slots + ((entry + copy) & (slots - 1));
#pragma unroll
      for (int table = 0; table < BLOCK_WARPS; ++table)
        if (table < warps) totals.join(load<Totals>(first + table * entries));
    }
    result.write(split * plan.batch + batch, key, column, totals);
  }
}

// Joins the splits' results, of `count` elements each. A block does 2^width_bits of those.
template <class Totals, class Total, class T>
INLINE void join_splits(const Total* partials, T* result, int64 start_bits, int64 count,
                        int splits, int width_bits) {
  __shared__ Totals parts[1024];
  const int width = 1 << width_bits, across = threadIdx.x & (width - 1);
  const int64 at = int64(blockIdx.x) * width + across;
  Totals totals = Totals::from_bits(start_bits);
  if (at < count) {
#pragma unroll 8
    for (int split = threadIdx.x >> width_bits; split < splits; split += blockDim.x >> width_bits)
      totals.join(partials + split * count + at);
  }
  parts[threadIdx.x] = totals;
  __syncthreads();
  if (at >= count || threadIdx.x >= width) return;
  for (int part = width + across; part < blockDim.x; part += width) totals.join(parts[part]);
  result[at] = narrow<T>(totals[0]);
}

}  // namespace oprt
