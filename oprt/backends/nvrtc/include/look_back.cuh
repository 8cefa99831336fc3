// The total of the tiles before a block's own, within one launch, and with the same bits each time.
//
// The usual look-back adds up whichever partial sums happen to be ready. Here tiles form a Fenwick
// tree of radix 32: each posts the total of the largest aligned run of 1, 32, 1024, ... tiles that
// it ends, and any prefix is up to 31 runs of each of those lengths.
//
// No wait can hang. Tiles are numbered as their blocks start, and a block waits only for lower
// numbers, whose blocks are therefore running or done.
#pragma once
#include "exchange.cuh"

namespace oprt {

// `chain` starts as zeros. Its first word counts the blocks, and the rest are their mailboxes.
INLINE uint32 take_block_number(int64* chain) {
  __shared__ uint32 number;
  if (threadIdx.x == 0) number = atomicAdd(reinterpret_cast<uint32*>(chain), 1u);
  __syncthreads();
  return number;
}

// Each word holds 32 bits of the total and a flag, so no fence need order the two.
template <class Total> struct Mailbox {
  static constexpr int WORDS = (sizeof(Total) + 3) / 4;
  volatile uint64 words[WORDS];

  INLINE void post(Total total) {
    uint32 parts[WORDS] = {};
    memcpy(parts, &total, sizeof total);
#pragma unroll
    for (int at = 0; at < WORDS; ++at) words[at] = 1ull << 32 | parts[at];
  }

  INLINE Total wait() const {
    uint32 parts[WORDS], is_posted;
    do {
      is_posted = 1;
#pragma unroll
      for (int at = 0; at < WORDS; ++at) {
        const uint64 word = words[at];
        parts[at] = uint32(word);
        is_posted &= word >> 32;
      }
    } while (!is_posted);
    Total total;
    memcpy(&total, parts, sizeof total);
    return total;
  }
};

// For the block `number`, which has this `tile` of its row and found its `total`.
template <class Op, class Total>
INLINE Total look_back(Total start, Total total, int64* chain, uint32 number, uint32 tile) {
  constexpr int LEVELS = 6;  // A warp waits for each, and one more posts.
  __shared__ Total of_level[LEVELS];
  Mailbox<Total>* const boxes = reinterpret_cast<Mailbox<Total>*>(chain + 1) + (number - tile);
  const uint32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  const auto earlier_runs = [&](int level) INLINE_LAMBDA {
    const uint32 run = tile >> 5 * level, elder = run - run % 32 + lane;
    Total part = start;
    if (elder < run) part = boxes[((elder + 1) << 5 * level) - 1].wait();
    return join_lanes<Op, 32>(part);
  };
  if (warp < LEVELS) {
    const Total runs = earlier_runs(warp);
    if (lane == 0) of_level[warp] = runs;
  } else if (warp == LEVELS) {
    for (int level = 0; (tile >> 5 * level) % 32 == 31; ++level) total = Op::join(earlier_runs(level), total);
    if (lane == 0) boxes[tile].post(total);
  }
  __syncthreads();
  Total before = start;
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) before = Op::join(of_level[level], before);
  return before;
}

}  // namespace oprt
