// One pass of a radix sort of long rows: each tile counts its digits, and then moves its elements
// to their places. No block waits for another. Rows of elements and of positions have a step of 1.
#pragma once
#include "scan.cuh"
#include "sort_keys.cuh"

namespace oprt {

constexpr int RADIX = 256;  // A block has a thread for each digit.

template <class T> struct RadixPass {
  SortKeys<T> keys;
  int64 shift, length, tiles;

  INLINE int digit(T x) const { return keys.key(x) >> int(shift) & (RADIX - 1); }
};

// A block's stretch of a row. Each warp has a stretch of that, which its lanes take in turns.
template <int Items> struct RadixTile {
  int64 row;
  int number, first, count;

  template <class T> INLINE RadixTile(const RadixPass<T>& pass)
      : row(blockIdx.x / uint32(pass.tiles)), number(blockIdx.x % uint32(pass.tiles)),
        first(number * RADIX * Items), count(min(int(pass.length) - first, RADIX * Items)) {}

  static INLINE int slot(int item) { return threadIdx.x / 32 * 32 * Items + 32 * item + threadIdx.x % 32; }

  template <class T> INLINE void read(RowView<const T> rows, T (&elements)[Items]) const {
    const T* const mine = rows[row].first + first + slot(0);
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      elements[item] = {};
      if (slot(item) < count) elements[item] = mine[32 * item];
    }
  }
};

// `counts` has a row for each digit of each row of x, with an element for each tile.
template <int Items, class T> INLINE void count_digits(RowView<const T> x, RowView<int32> counts, RadixPass<T> pass) {
  __shared__ int32 histogram[RADIX];
  const RadixTile<Items> tile(pass);
  T elements[Items];
  tile.read(x, elements);
  histogram[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int item = 0; item < Items; ++item)
    if (tile.slot(item) < tile.count) atomicAdd(&histogram[pass.digit(elements[item])], 1);
  __syncthreads();
  counts[tile.row * RADIX + threadIdx.x][tile.number] = histogram[threadIdx.x];
}

// How many elements with this digit the warp has met before this lane's, which it adds to `seen`.
INLINE int rank_in_warp(int digit, int32 (&seen)[RADIX]) {
  uint32 peers = ~0u;
#pragma unroll
  for (int bit = 1; bit < RADIX; bit *= 2) {
    uint32 has_it;  // Written as `digit & bit`, it would take twice the instructions.
    asm("and.b32 %0, %1, %2;" : "=r"(has_it) : "r"(digit), "r"(bit));
    peers &= __ballot_sync(~0u, has_it) ^ (has_it ? 0 : ~0u);
  }
  const int earlier_turns = seen[digit], earlier_lanes = __popc(peers & ((1u << threadIdx.x % 32) - 1));
  __syncwarp();
  if (earlier_lanes == 0) seen[digit] = earlier_turns + __popc(peers);
  __syncwarp();
  return earlier_turns + earlier_lanes;
}

// The sum over the threads before this one.
INLINE uint64 sum_of_earlier_threads(uint64 mine) {
  __shared__ uint64 of_warps[RADIX / 32];
  uint64 sum = scan_lanes<ReduceSum>(mine, threadIdx.x % 32);
  if (threadIdx.x % 32 == 31) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < RADIX / 32; ++warp)
    if (warp < threadIdx.x / 32) sum += of_warps[warp];
  return sum - mine;
}

// A tile is first ordered in shared memory, so that elements with one digit are written together.
// `origins` are the positions so far, or null in the first pass. Of the new order, it writes only the
// `kept` places from `first_kept`.
template <int Items, class T, class Index>
INLINE void move_by_digit(RowView<const T> x, RowView<const int32> origins, RowView<T> values, RowView<Index> positions,
                          RowView<const int32> counts, bool are_counts_scanned, RadixPass<T> pass, int first_kept,
                          uint32 kept) {
  constexpr int WARPS = RADIX / 32;
  __shared__ int32 of_warps[WARPS][RADIX], slot_to_place[RADIX], staged_origins[RADIX * Items];
  __shared__ T staged[RADIX * Items];
  const RadixTile<Items> tile(pass);
  const int warp = threadIdx.x / 32, digit = threadIdx.x;
  T elements[Items];
  tile.read(x, elements);

  const Row<const int32> of_tiles = counts[tile.row * RADIX + digit];
  int32 in_row = 0, in_earlier_tiles = 0;
  if (are_counts_scanned) {
    in_row = of_tiles[pass.tiles - 1];
    if (tile.number) in_earlier_tiles = of_tiles[tile.number - 1];
  } else {
#pragma unroll 8
    for (int other = 0; other < int(pass.tiles); ++other) {
      const int32 count = of_tiles[other];
      in_row += count;
      in_earlier_tiles += other < tile.number ? count : 0;
    }
  }

  const bool warp_has_elements = __any_sync(~0u, tile.slot(0) < tile.count);
  int32 ranks[Items];
#pragma unroll
  for (int each = 0; each < RADIX; each += 32) of_warps[warp][each + threadIdx.x % 32] = 0;
  __syncwarp();
  if (warp_has_elements) {
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      // Slots past the end take the last digit, and so stay past the end.
      const int own = pass.digit(elements[item]) | (tile.slot(item) < tile.count ? 0 : RADIX - 1);
      ranks[item] = rank_in_warp(own, of_warps[warp]) * RADIX + own;  // Both in one register.
    }
  }
  int32 my_origins[Items];
#pragma unroll
  for (int item = 0; item < Items; ++item) my_origins[item] = tile.first + tile.slot(item);
  if (origins) tile.read(origins, my_origins);
  __syncthreads();

  int32 in_earlier_warps[WARPS], in_tile = 0;
#pragma unroll
  for (int each = 0; each < WARPS; ++each) {
    in_earlier_warps[each] = in_tile;
    in_tile += of_warps[each][digit];
  }
  const uint64 of_lower_digits = sum_of_earlier_threads(uint64(in_row) << 32 | uint32(in_tile));
  const int32 first_slot = int32(of_lower_digits), first_place = int32(of_lower_digits >> 32) + in_earlier_tiles;
#pragma unroll
  for (int each = 0; each < WARPS; ++each) of_warps[each][digit] = first_slot + in_earlier_warps[each];
  slot_to_place[digit] = first_place - first_slot - first_kept;
  __syncthreads();

  if (warp_has_elements) {
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      const int slot = of_warps[warp][uint32(ranks[item]) % RADIX] + uint32(ranks[item]) / RADIX;
      staged[slot] = elements[item];
      if (positions) staged_origins[slot] = my_origins[item];
    }
  }
  __syncthreads();

  T* const row_of_values = values[tile.row].first;
  Index* const row_of_positions = positions[tile.row].first;
#pragma unroll 4
  for (int slot = threadIdx.x; slot < tile.count; slot += RADIX) {
    const T element = staged[slot];
    const uint32 place = slot + slot_to_place[pass.digit(element)];
    if (place < kept && values) row_of_values[place] = element;
    if (place < kept && positions) row_of_positions[place] = staged_origins[slot];
  }
}

}  // namespace oprt
