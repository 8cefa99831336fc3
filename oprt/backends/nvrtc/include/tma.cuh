// The tensor memory accelerator, which copies boxes of a matrix to and from shared memory.
// Elements outside the matrix load as zero and are never stored, so no edge needs code of its own.
#pragma once
#include "barriers.cuh"

namespace oprt {

// Every box is 64 elements of 16 bits wide. In shared memory, the eight 16-byte chunks of row r are
// permuted by xor with r % 8, which keeps a column clear of bank conflicts.
constexpr int BOX_WIDTH = 64, BOX_ROW_BYTES = 128, SWIZZLE_BYTES = 8 * BOX_ROW_BYTES;

// The host's description of a matrix and its box. One thread starts each copy.
struct alignas(64) TensorMap {
  uint64 opaque[16];

  INLINE void warm() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  INLINE void load(int row, int column, uint32 target, Barrier arrived) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];"
        ::"r"(target), "l"(this), "r"(column), "r"(row), "r"(arrived.address) : "memory");
  }

  // To the same place in both blocks of the cluster, each of whose barriers counts the bytes.
  INLINE void load_for_pair(int row, int column, uint32 target, Barrier arrived) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3}], [%4], %5;"
        ::"r"(target), "l"(this), "r"(column), "r"(row), "r"(arrived.address), "h"(uint16(0b11))
        : "memory");
  }

  // The same two, from a stack of matrices.
  INLINE void load(int plane, int row, int column, uint32 target, Barrier arrived) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];"
        ::"r"(target), "l"(this), "r"(column), "r"(row), "r"(plane), "r"(arrived.address) : "memory");
  }
  INLINE void load_for_pair(int plane, int row, int column, uint32 target, Barrier arrived) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        ::"r"(target), "l"(this), "r"(column), "r"(row), "r"(plane), "r"(arrived.address), "h"(uint16(0b11))
        : "memory");
  }

  // Each row of the box is a pixel, `offset` from the corner of a window. The first window is at
  // `corner` of `image`, and the others follow it as a convolution's results do.
  template <bool ForPair, int Rank>
  INLINE void load_im2col(int image, const int (&corner)[Rank], const int (&offset)[Rank], int channel,
                          uint32 target, Barrier arrived) const {
#define AXIS(at) "r"(corner[at]), "h"(uint16(offset[at]))
#define IM2COL(dimensions, multicast, mask, corners, offsets, ...)                                        \
  asm volatile("cp.async.bulk.tensor." dimensions ".shared::cluster.global.im2col"                        \
               ".mbarrier::complete_tx::bytes" multicast                                                  \
               " [%0], [%1, {%2, " corners ", %3}], [%4], {" offsets "}" mask ";"                         \
               ::"r"(target), "l"(this), "r"(channel), "r"(image), "r"(arrived.address), "h"(uint16(0b11)), \
                 __VA_ARGS__ : "memory")
#define IM2COL_OF_ANY_RANK(multicast, mask)                                                          \
  if constexpr (Rank == 1) IM2COL("3d", multicast, mask, "%6", "%7", AXIS(0));                       \
  else if constexpr (Rank == 2) IM2COL("4d", multicast, mask, "%6, %8", "%7, %9", AXIS(1), AXIS(0)); \
  else IM2COL("5d", multicast, mask, "%6, %8, %10", "%7, %9, %11", AXIS(2), AXIS(1), AXIS(0));
    if constexpr (ForPair) {
      IM2COL_OF_ANY_RANK(".multicast::cluster", ", %5")
    } else {
      IM2COL_OF_ANY_RANK("", "")
    }
#undef AXIS
  }

  INLINE void store(int row, int column, uint32 source) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
        "cp.async.bulk.commit_group;" ::"l"(this), "r"(column), "r"(row), "r"(source) : "memory");
  }
};

template <int Count> struct TensorMaps { TensorMap of[Count]; };

// True in one thread of the warp, always the same one.
INLINE bool is_elected() {
  uint32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, ~0; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// Orders the warp's accesses to shared memory before the copies that it starts next.
INLINE void hand_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// Until the warp's stores have read their shared memory.
INLINE void take_from_tma() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

}  // namespace oprt
