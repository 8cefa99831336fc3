// formula(a @ b, ...) for 16-bit matrices on Hopper, with the formula hidden behind the matmuls.
//
// A block stays on its multiprocessor and works through many tiles. Its producer thread keeps a
// ring of stages filled from a and b. Its consumer warpgroups each own a whole tile, and take turns
// at the tensor cores: while one multiplies, the others apply the formula to the sums they hold.
// The two blocks of a cluster take tiles one above the other, and each loads half of b for both, or
// they take tiles side by side and share a.
// A small matmul has nothing to hide behind, so its blocks work alone, with one consumer each.
#pragma once
#include "epilogue.cuh"
#include "wgmma.cuh"

namespace oprt {

constexpr int PRODUCER_REGISTERS = 24;
constexpr int GROUP = 8;  // The rows of clusters' tiles that are finished together.
constexpr int64 CACHED_ELEMENTS = 6 << 20;  // So many of b stay in the L2 cache whatever the order.

// A block starts with 512 registers for a thread of each warpgroup, dealt out in eights.
constexpr int registers_of_each(int consumers) {
  return (512 / (consumers + 1) / 8 * 8 * (consumers + 1) - PRODUCER_REGISTERS) / consumers / 8 * 8;
}

struct Sizes { int m, n, k; };

// 64 rows of a or columns of b from `at`, and 64 values of k. Of two `Sharers`, each loads half.
// Filling with zeros is slow, so a box past `last`, whose sums are never stored, repeats the first.
template <bool AlongK, int Sharers, class... Plane>
INLINE void load_square(const TensorMap& map, int at, int k, uint32 target, Barrier full,
                        int last = 0x7fffffff, Plane... plane) {
  const int half = blockIdx.x % Sharers * 32;
  int row = (AlongK ? at : k) + half, column = AlongK ? k : at;
  if (int& first = AlongK ? row : column; first > last) first = 0;
  if constexpr (Sharers == 1) map.load(plane..., row, column, target, full);
  else map.load_for_pair(plane..., row, column, target + half * BOX_ROW_BYTES, full);
}

// A gated layer has two matmuls. Each takes half of the tile's columns, from a b of its own.
template <class Element, int Rows, int Columns, int Consumers, int Blocks, int SharedBytes,
          bool SharesA, int Matmuls, bool AAlongK, bool BAlongK>
struct Tiling {
  using T = Element;
  using Share = oprt::Share<Rows / 64, Columns / 64 / Matmuls>;
  using Sums = oprt::Sums<Share, Matmuls>;
  static constexpr int bands = Rows / 64, consumers = Consumers, blocks = Blocks, shared_bytes = SharedBytes;
  static constexpr int blocks_across = SharesA ? Blocks : 1, blocks_down = Blocks / blocks_across;
  static constexpr int cluster_rows = blocks_down * Rows, cluster_columns = blocks_across * Share::columns;
  static constexpr int a_bytes = Rows * BOX_ROW_BYTES, stage_bytes = (Rows + Columns) * BOX_ROW_BYTES;
  static constexpr bool a_along_k = AAlongK, b_along_k = BAlongK, takes_turns = Consumers > 1;

  Sizes sizes;

  INLINE int steps() const { return (sizes.k + BOX_WIDTH - 1) / BOX_WIDTH; }
  INLINE uint32 down() const { return (sizes.m + cluster_rows - 1) / cluster_rows; }
  INLINE uint32 across() const { return (sizes.n + cluster_columns - 1) / cluster_columns; }
  INLINE uint32 index(int turn) const { return blockIdx.x / Blocks + turn * (gridDim.x / Blocks); }
  INLINE bool has(int turn) const { return index(turn) < down() * across(); }

  // The block's tile on this turn. Clusters go down a few rows of tiles before they move across, so
  // that those running together share their operands in the L2 cache. Whole rows suit memory better.
  INLINE Corner operator[](int turn) const {
    const uint32 group = int64(sizes.n) * sizes.k <= CACHED_ELEMENTS / Matmuls ? 1 : GROUP;
    const uint32 top = index(turn) / (group * across()) * group;
    const uint32 within = index(turn) - top * across(), height = min(down() - top, group);
    const uint32 row = blocks_down * (top + within % height) + blockIdx.x % blocks_down;
    const uint32 column = blocks_across * (within / height) + blockIdx.x % blocks_across;
    return {int(row) * Rows, int(column) * Share::columns};
  }

  // Filling a box with zeros is slow, so where a has few rows, the host makes its box that short.
  // The rest of the square is left as it is, and reaches only sums that are never stored.
  INLINE int rows_left_out() const { return Rows == 64 && AAlongK ? max(Rows - sizes.m, 0) : 0; }

  // Fills a stage for each 64 values of k. `maps` has that of a, and then that of each b.
  template <class Ring> INLINE void load(const TensorMap* maps, Corner tile, Ring& ring) const {
    for (int step = 0; step < steps(); ++step, ring.advance()) {
      ring.await_room();
      ring.full().arrive_expecting(stage_bytes - rows_left_out() * BOX_ROW_BYTES);
      const int k = step * BOX_WIDTH;
#pragma unroll
      for (int band = 0; band < bands; ++band)
        load_square<AAlongK, blocks_across>(
            maps[0], tile.row + 64 * band, k, ring.stage() + band * SQUARE_BYTES, ring.full());
      load_b(maps, tile, k, ring.stage(), ring.full());
    }
  }

  template <class... More>
  INLINE void load_b(const TensorMap* maps, Corner tile, int k, uint32 stage, Barrier full, More... more) const {
#pragma unroll
    for (int square = 0; square < Columns / 64; ++square)
      load_square<BAlongK, blocks_down>(maps[1 + square / Share::across], tile.column + square % Share::across * 64,
                                        k, stage + a_bytes + square * SQUARE_BYTES, full, more...);
  }
};

// A place in the ring. The stages come first in memory, and then two barriers for each.
template <int Stages, int StageBytes, int Blocks> struct Ring {
  static constexpr int stages = Stages;
  uint32 memory, slot, lap;

  INLINE uint32 stage() const { return memory + slot * StageBytes; }
  INLINE Barrier full() const { return {memory + Stages * StageBytes + 16 * slot}; }
  INLINE Barrier empty() const { return {full().address + 8}; }
  INLINE void await_room() const { empty().wait(~lap % 2); }
  INLINE void advance() {
    if (++slot == Stages) slot = 0, ++lap;
  }
  INLINE void skip(uint32 steps) { lap += (slot + steps) / Stages, slot = (slot + steps) % Stages; }

  // Every block of the cluster writes here, so each warp tells them all.
  INLINE void release() const {
    if (lane_of_warp() < Blocks) empty().arrive_in(lane_of_warp());
  }
};

template <class Tiling, class Ring> INLINE void produce(Tiling tiles, const TensorMap* maps, Ring ring) {
  for (int turn = 0; tiles.has(turn); ++turn) tiles.load(maps, tiles[turn], ring);
  // The block must outlive the cluster's last arrivals at its barriers.
  for (int step = 0; step < Ring::stages; ++step, ring.advance()) ring.await_room();
}

// The tensor cores pass from one consumer to the next through a named barrier for each.
INLINE void await_turn(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(2 * WARPGROUP) : "memory");
}
INLINE void grant_turn(int consumer) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + consumer), "n"(2 * WARPGROUP) : "memory");
}

template <class Tiling, class Ring>
INLINE void sum_tile(Tiling tiles, int turn, Ring& ring, typename Tiling::Sums& sums) {
  if (Tiling::takes_turns && turn > 0) await_turn(turn % Tiling::consumers);
  Ring previous = ring;
#pragma unroll 1
  for (int step = 0; step < tiles.steps(); ++step, previous = ring, ring.advance()) {
    ring.full().wait(ring.lap % 2);
    const Descriptor stage = Descriptor::of(ring.stage());
    open_batch();
#pragma unroll
    for (int slice = 0; slice < BOX_WIDTH / 16; ++slice) {
#pragma unroll
      for (int band = 0; band < Tiling::bands; ++band) {
        const Descriptor a = stage.slice<Tiling::a_along_k>(band * SQUARE_BYTES, slice);
        const Descriptor b = stage.slice<Tiling::b_along_k>(Tiling::a_bytes, slice);
        start_matmul<typename Tiling::T, Tiling::a_along_k, Tiling::b_along_k>(
            sums.bands[band], a, b, step > 0 || slice > 0);
      }
    }
    close_batch();
    wait_for_batches<1>();  // One batch stays in flight, so the tensor cores never wait for this loop.
    if (step > 0) previous.release();
  }
  if (Tiling::takes_turns && tiles.has(turn + 1)) grant_turn((turn + 1) % Tiling::consumers);
  wait_for_batches<0>();
  previous.release();
#pragma unroll
  for (auto& band : sums.bands) have_arrived(band);
}

template <class Tiling, class Ring, class Formula, class... Operands>
INLINE void consume(Tiling tiles, int warp, Ring ring, Formula formula, Operands&... operands) {
  using Share = typename Tiling::Share;
  ring.skip(warp / 4 * tiles.steps());
  for (int turn = warp / 4; tiles.has(turn); turn += Tiling::consumers) {
    const Corner tile = tiles[turn];
    const Share share{{tile.row + warp % 4 * PIECE_ROWS, tile.column}};
    (operands.request(share), ...);
    typename Tiling::Sums sums;
    sum_tile(tiles, turn, ring, sums);
    ring.skip((Tiling::consumers - 1) * tiles.steps());
    finish(share, sums, formula, operands...);
  }
  take_from_tma();
}

template <class Tiling, class Operand> constexpr int scratch_of() {
  const int bytes = Operand::template scratch_bytes<typename Tiling::Share>(4 * Tiling::consumers);
  return (bytes + SWIZZLE_BYTES - 1) / SWIZZLE_BYTES * SWIZZLE_BYTES;
}

template <class Tiling, int Maps, class Formula, class... Operands>
INLINE void multiply(Tiling tiles, const TensorMaps<Maps>& maps, Formula formula, Operands... operands) {
  extern __shared__ __align__(SWIZZLE_BYTES) char shared[];
  constexpr int warps = 4 * Tiling::consumers, scratch_bytes = (scratch_of<Tiling, Operands>() + ...);
  constexpr int stages = (Tiling::shared_bytes - scratch_bytes) / (Tiling::stage_bytes + 16);
  static_assert(stages >= 2);
  using Stages = Ring<stages, Tiling::stage_bytes, Tiling::blocks>;
  const Stages ring{shared_address(shared) + scratch_bytes};

  if (threadIdx.x < stages) {
    const Stages own{ring.memory, threadIdx.x};
    own.full().reset(1);
    own.empty().reset(4 * Tiling::blocks);  // The warps of one consumer in each block read a stage.
  }
  if (threadIdx.x < Maps) maps.of[threadIdx.x].warm();
  meet_cluster();
  follow_previous_kernel();

  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // The shuffle tells the compiler that it is uniform.
  if (warp >= warps) {
    if constexpr (Tiling::takes_turns)
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == warps && is_elected()) produce(tiles, maps.of, ring);
  } else {
    if constexpr (Tiling::takes_turns)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers_of_each(Tiling::consumers)));
    char* scratch = shared;
    ((operands.template attach<typename Tiling::Share>(scratch, warp, warps), scratch += scratch_of<Tiling, Operands>()), ...);
    consume(tiles, warp, ring, formula, operands...);
  }
}

}  // namespace oprt
