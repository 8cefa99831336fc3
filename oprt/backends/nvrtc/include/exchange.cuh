// Joining one value from each thread of a team: part of a warp, a block, or a cluster of blocks.
#pragma once
#include "elements.cuh"

namespace oprt {

template <class Op, int Count, class T> INLINE T join_lanes(T value) {
#pragma unroll
  for (int distance = Count / 2; distance; distance /= 2)
    value = Op::join(value, T(__shfl_xor_sync(~0u, value, distance)));
  return value;
}

// Each of the `Totals` joins of a turn has a mailbox of its own, and turns alternate between two
// sets of them. So no thread can overwrite a part that a slower one has yet to read.
template <int Threads, int Blocks, int Totals> struct Exchange {
  static constexpr int warps = (Threads + 31) / 32, parts = warps * Blocks;

  struct Mailbox {
    uint64 from_warp[parts];
    uint64 barrier;  // Counts the bytes that have come from the cluster.
  };

  static INLINE Mailbox& mailbox(int index) {
    __shared__ Mailbox all[2 * Totals];
    return all[index];
  }

  static INLINE uint32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

  // No block may send before its peers have started, and have set their barriers up.
  static INLINE void begin() {
    if constexpr (Blocks > 1) {
      for (int index = threadIdx.x; index < 2 * Totals; index += Threads)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(&mailbox(index).barrier)) : "memory");
      asm volatile(
          "fence.mbarrier_init.release.cluster;"
          "barrier.cluster.arrive.relaxed;"
          "barrier.cluster.wait;" ::: "memory");
    }
  }

  // A join has three steps, so that the joins of one sweep can share their waiting. `post` joins
  // within the warp, and puts that part in every block's mailbox.
  template <class Op, class T> static INLINE T post(T value, int id, int turn) {
    value = join_lanes<Op, (Threads < 32 ? Threads : 32)>(value);
    if constexpr (parts > 1) {
      Mailbox& box = mailbox(2 * id + turn % 2);
      uint64& slot = box.from_warp[blockIdx.x % Blocks * warps + threadIdx.x / 32];
      uint64 bits = 0;
      memcpy(&bits, &value, sizeof value);
      if constexpr (Blocks > 1) send(address(&slot), address(&box.barrier), bits);
      else if (threadIdx.x % 32 == 0) slot = bits;
    }
    return value;
  }

  static INLINE void meet() {
    if constexpr (Blocks == 1 && parts > 1) __syncthreads();
  }

  template <class Op, class T> static INLINE T collect(T value, int id, int turn) {
    if constexpr (parts > 1) {
      Mailbox& box = mailbox(2 * id + turn % 2);
      if constexpr (Blocks > 1) wait(address(&box.barrier), turn / 2 % 2);
      const auto part = [&](int index) { return load<T>(&box.from_warp[index]); };
      // A few parts are quicker to read than to shuffle.
      constexpr int lanes = parts <= 8 ? 1 : parts <= 64 ? 8 : 32;
      value = part(threadIdx.x % lanes);
#pragma unroll
      for (int next = lanes; next < parts; next += lanes)
        value = Op::join(value, part(next + threadIdx.x % lanes));
      value = join_lanes<Op, lanes>(value);
    }
    return value;
  }

  // A cluster-wide barrier would also wait for this thread's loads and stores. This does not.
  static INLINE void send(uint32 slot, uint32 barrier, uint64 bits) {
    const uint32 peer = threadIdx.x % 32;
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   ::"r"(barrier), "n"(8 * parts) : "memory");
    if (peer < Blocks)
      asm volatile(
          "{ .reg .b32 part, count;"
          "  mapa.shared::cluster.u32 part, %0, %2;"
          "  mapa.shared::cluster.u32 count, %1, %2;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [part], %3, [count]; }"
          ::"r"(slot), "r"(barrier), "r"(peer), "l"(bits) : "memory");
  }

  static INLINE void wait(uint32 barrier, uint32 phase) {
    for (uint32 is_full = 0; !is_full;)
      asm volatile(
          "{ .reg .pred full;"
          "  mbarrier.try_wait.parity.shared.b64 full, [%1], %2;"
          "  selp.u32 %0, 1, 0, full; }"
          : "=r"(is_full) : "r"(barrier), "r"(phase) : "memory");
  }
};

}  // namespace oprt
