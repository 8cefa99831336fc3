// Applying a formula to a tile's sums. Each warp works alone, on one piece of 16 x 64 at a time.
#pragma once
#include "maths.cuh"
#include "tma.cuh"

namespace oprt {

constexpr int PIECE_ROWS = 16, PIECE_BYTES = PIECE_ROWS * BOX_ROW_BYTES;
constexpr int PAIRS = PIECE_ROWS * BOX_WIDTH / 64;  // Of neighbouring elements, in each thread.

INLINE int lane_of_warp() { return threadIdx.x % 32; }

struct Corner { int row, column; };

// The pieces of a tile that one warp has the sums for: 16 rows in each band of 64.
template <int Bands, int Across> struct Share {
  static constexpr int across = Across, pieces = Bands * Across, columns = Across * BOX_WIDTH;
  Corner first;

  INLINE Corner operator[](int piece) const {
    return {first.row + piece / Across * 64, first.column + piece % Across * BOX_WIDTH};
  }
  // Where the tensor cores leave this thread's pairs.
  INLINE Corner element(int piece, int pair, int side) const {
    const Corner corner = (*this)[piece];
    return {corner.row + pair % 2 * 8 + lane_of_warp() / 4,
            corner.column + pair / 2 * 8 + lane_of_warp() % 4 * 2 + side};
  }
};

// The steps that an operand is taken through. Each kind overrides those that it needs, and has
// `at(share, piece, pair, side)`, which is its argument to the formula.
struct Operand {
  template <class Share> static constexpr int scratch_bytes(int warps) { return 0; }
  template <class Share> INLINE void attach(char* scratch, int warp, int warps) {}
  template <class Share> INLINE void request(Share) {}                 // Before the tile's matmuls.
  template <class Share> INLINE void receive(Share, int piece) {}      // Before the piece's formulas.
  template <class Share> INLINE void keep(Share, int piece, int pair) {}  // After the pair's.
  INLINE void stage() {}                                               // After the piece's.
  INLINE void send(Corner) {}                                          // Then, in one thread.
};

// The same for every row, as a bias is. It is loaded while the tensor cores work.
template <class T> struct RowVector : Operand {
  const T* base;
  int64 stride;
  int size;
  Computed<T>* staged;
  T requested[8];

  template <class Share> static constexpr int scratch_bytes(int warps) {
    return warps * Share::columns * sizeof(Computed<T>);
  }
  template <class Share> INLINE void attach(char* scratch, int warp, int) {
    staged = reinterpret_cast<Computed<T>*>(scratch) + warp * Share::columns;
  }
  template <class Share> INLINE void request(Share share) {
#pragma unroll
    for (int at = 0; at < Share::columns / 32; ++at)
      requested[at] = base[min(share.first.column + 32 * at + lane_of_warp(), size - 1) * stride];
  }
  template <class Share> INLINE void receive(Share, int piece) {
    if (piece > 0) return;
#pragma unroll
    for (int at = 0; at < Share::columns / 32; ++at) staged[32 * at + lane_of_warp()] = widen(requested[at]);
    __syncwarp();
  }
  template <class Share> INLINE Computed<T> at(Share, int piece, int pair, int side) const {
    using Two = Pack<Computed<T>, 2>;
    return load<Two>(staged + Share{}.element(piece, pair, 0).column)[side];
  }
};

// A piece in shared memory, as TMA lays it out. One instruction moves 16 columns of it.
struct PieceBuffer {
  uint32 address;

  INLINE uint32 chunk(int quarter) const {
    const int lane = lane_of_warp();
    return address + lane % 16 * BOX_ROW_BYTES + ((2 * quarter + lane / 16) ^ lane % 8) * 16;
  }
  INLINE void read(uint32 (&pairs)[PAIRS]) const {
#pragma unroll
    for (int at = 0; at < PAIRS; at += 4)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[at]), "=r"(pairs[at + 1]), "=r"(pairs[at + 2]), "=r"(pairs[at + 3])
                   : "r"(chunk(at / 4)) : "memory");
  }
  INLINE void write(const uint32 (&pairs)[PAIRS]) const {
#pragma unroll
    for (int at = 0; at < PAIRS; at += 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                   ::"r"(pairs[at]), "r"(pairs[at + 1]), "r"(pairs[at + 2]), "r"(pairs[at + 3]),
                     "r"(chunk(at / 4)) : "memory");
  }
};

// A 16-bit matrix. A few pieces are loaded ahead. Prefetching the rest into L2 only slows the matmul.
template <class T, int Ahead = 2> struct TiledInput : Operand {
  const TensorMap& map;
  uint32 buffers, barriers, received;
  Pack<T, 2 * PAIRS> elements;

  template <class Share> static constexpr int scratch_bytes(int warps) {
    return warps * Ahead * (PIECE_BYTES + sizeof(uint64));
  }
  template <class Share> INLINE void attach(char* scratch, int warp, int warps) {
    buffers = shared_address(scratch) + warp * Ahead * PIECE_BYTES;
    barriers = shared_address(scratch) + warps * Ahead * PIECE_BYTES + warp * Ahead * sizeof(uint64);
    if (lane_of_warp() < Ahead) barrier(lane_of_warp()).reset(1);
    hand_to_tma();
  }
  template <class Share> INLINE void request(Share share) {
    if (!is_elected()) return;
#pragma unroll
    for (int piece = 0; piece < Ahead && piece < Share::pieces; ++piece) start_load(share[piece], received + piece);
  }
  template <class Share> INLINE void receive(Share share, int piece) {
    barrier(received).wait(received / Ahead % 2);
    buffer(received).read(elements.pairs);
    hand_to_tma();
    if (piece + Ahead < Share::pieces && is_elected()) start_load(share[piece + Ahead], received);
    ++received;
  }
  template <class Share> INLINE float at(Share, int, int pair, int side) const {
    return elements[2 * pair + side];
  }

  INLINE PieceBuffer buffer(uint32 turn) const { return {buffers + turn % Ahead * PIECE_BYTES}; }
  INLINE Barrier barrier(uint32 turn) const { return {barriers + turn % Ahead * 8}; }
  INLINE void start_load(Corner corner, uint32 turn) const {
    barrier(turn).arrive_expecting(PIECE_BYTES);
    map.load(corner.row, corner.column, buffer(turn).address, barrier(turn));
  }
};

template <class T> struct TiledOutput : Operand {
  const TensorMap& map;
  PieceBuffer buffer;
  float results[2];
  uint32 pairs[PAIRS];

  template <class Share> static constexpr int scratch_bytes(int warps) { return warps * PIECE_BYTES; }
  template <class Share> INLINE void attach(char* scratch, int warp, int) {
    buffer = {shared_address(scratch) + warp * PIECE_BYTES};
  }
  template <class Share> INLINE float& at(Share, int, int, int side) { return results[side]; }
  template <class Share> INLINE void keep(Share, int, int pair) {
    pairs[pair] = narrow_pair<T>(results[0], results[1]);
  }
  INLINE void stage() { buffer.write(pairs); }
  INLINE void send(Corner corner) { map.store(corner.row, corner.column, buffer.address); }
};

// Any dtype and any strides, an element at a time. A stride that is the constant 0 costs nothing.
template <class T, class Down = int64> struct PlainInput : Operand {
  const T* base;
  Down down;
  int64 across;
  Corner end;
  T elements[2 * PAIRS];

  template <class Share> INLINE void receive(Share share, int piece) {
#pragma unroll
    for (int at = 0; at < 2 * PAIRS; ++at) {
      const auto [row, column] = share.element(piece, at / 2, at % 2);
      elements[at] = base[min(row, end.row - 1) * down + min(column, end.column - 1) * across];
    }
  }
  template <class Share> INLINE Computed<T> at(Share, int, int pair, int side) const {
    return widen(elements[2 * pair + side]);
  }
};

template <class T, class Down = int64> struct PlainOutput : Operand {
  T* base;
  Down down;
  int64 across;
  Corner end;
  Computed<T> results[2];

  template <class Share> INLINE Computed<T>& at(Share, int, int, int side) { return results[side]; }
  template <class Share> INLINE void keep(Share share, int piece, int pair) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto [row, column] = share.element(piece, pair, side);
      if (row < end.row && column < end.column) base[row * down + column * across] = narrow<T>(results[side]);
    }
  }
};

// Positions, as a mask is made of.
template <class T> struct Iota : Operand {
  int64 start, down, across;

  template <class Share> INLINE T at(Share share, int piece, int pair, int side) const {
    const auto [row, column] = share.element(piece, pair, side);
    return T(start) + row * T(down) + column * T(across);
  }
};

// A thread's sums for a whole tile. A gated layer has its two matmuls side by side.
template <class Share, int Matmuls> struct Sums {
  float bands[Share::pieces / Share::across][Matmuls * Share::across * 2 * PAIRS];

  INLINE float& at(int piece, int matmul, int element) {
    const int place = matmul * Share::across + piece % Share::across;
    return bands[piece / Share::across][place * 2 * PAIRS + element];
  }

  // Registers cannot be indexed, so a loop over the pieces moves each into the place of the first.
  INLINE void bring_forward(int wanted) {
#pragma unroll
    for (int piece = 1; piece < Share::pieces; ++piece) {
      int distance;  // In asm, like the moves, or the compiler would index them in local memory.
      asm volatile("sub.s32 %0, %1, %2;" : "=r"(distance) : "r"(wanted), "r"(piece));
      if (distance) continue;
#pragma unroll
      for (int index = 0; index < Matmuls * 2 * PAIRS; ++index) {
        const int matmul = index % Matmuls, element = index / Matmuls;
        asm volatile("mov.f32 %0, %1;" : "=f"(at(0, matmul, element)) : "f"(at(piece, matmul, element)));
      }
    }
  }
};

template <class Share, int Matmuls, class Formula, class... Operands>
INLINE void finish(Share share, Sums<Share, Matmuls>& sums, Formula formula, Operands&... operands) {
#pragma unroll 1  // Unrolled, it is no quicker, and a long formula would overflow the instruction cache.
  for (int piece = 0; piece < Share::pieces; sums.bring_forward(++piece)) {
    (operands.receive(share, piece), ...);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int element = 2 * pair + side;
        if constexpr (Matmuls == 1)
          formula(element, sums.at(0, 0, element), operands.at(share, piece, pair, side)...);
        else
          formula(element, sums.at(0, 0, element), sums.at(0, 1, element),
                  operands.at(share, piece, pair, side)...);
      }
      (operands.keep(share, piece, pair), ...);
    }
    take_from_tma();
    (operands.stage(), ...);
    hand_to_tma();
    if (is_elected()) (operands.send(share[piece]), ...);
  }
}

}  // namespace oprt
