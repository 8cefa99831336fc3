// Joining one value from each thread of a team: part of a warp, a block, or a cluster of blocks.
#pragma once
#include "barriers.cuh"

namespace oprt {

template <class T> INLINE T from_other_lane(T value, int distance) {
  if constexpr (sizeof(T) <= 8) {
    return __shfl_xor_sync(~0u, value, distance);
  } else {
    uint32 words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (uint32& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&value, words, sizeof(T));
    return value;
  }
}

// Joins each `count` neighbouring lanes, a power of two up to `Most`. A shuffle is made even where
// it is not needed, since a branch would keep those of several totals from overlapping.
template <class Op, int Most, class T> INLINE T join_lanes(T value, int count = Most) {
#pragma unroll
  for (int distance = Most / 2; distance; distance /= 2) {
    const T other = from_other_lane(value, distance);
    if (distance < count) value = Op::join(value, other);
  }
  return value;
}

// A team runs along its block's x axis. Where `Threads` is 0 the launch gives its size, at most a warp.
// Each of the `Totals` joins of a turn has a mailbox of its own, and turns alternate between two
// sets of them. So no thread can overwrite a part that a slower one has yet to read.
template <int Threads, int Blocks, int Totals, int Bytes = 8> struct Exchange {
  static constexpr int warps = Threads > 32 ? Threads / 32 : 1, parts = warps * Blocks;

  static INLINE int threads() { return Threads ? Threads : blockDim.x; }

  struct alignas(Bytes > 8 ? 16 : 8) Part { uint64 words[(Bytes + 7) / 8]; };  // Any total fits.
  struct Mailbox {
    Part from_warp[parts];
    uint64 barrier;  // Counts the bytes that have come from the cluster.
  };

  static INLINE Mailbox& mailbox(int index) {
    __shared__ Mailbox all[2 * Totals];
    return all[index];
  }

  static INLINE Barrier barrier_of(Mailbox& box) { return {shared_address(&box.barrier)}; }

  // No block may send before its peers have started, and have set their barriers up.
  static INLINE void begin() {
    if constexpr (Blocks > 1) {
      for (int index = threadIdx.x; index < 2 * Totals; index += Threads) barrier_of(mailbox(index)).reset(1);
      meet_cluster();
    }
  }

  // A join has three steps, so that the joins of one sweep can share their waiting. `post` joins
  // within the warp, and puts that part in every block's mailbox.
  template <class Op, class T> static INLINE T post(T value, int id, int turn) {
    value = join_lanes<Op, (Threads == 1 ? 1 : 32)>(value, threads());
    if constexpr (parts > 1) {
      Mailbox& box = mailbox(2 * id + turn % 2);
      Part& slot = box.from_warp[blockIdx.x % Blocks * warps + threadIdx.x / 32];
      Part bits = {};
      memcpy(&bits, &value, sizeof value);
      if constexpr (Blocks > 1) send(shared_address(&slot), barrier_of(box), bits);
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
      if constexpr (Blocks > 1) barrier_of(box).wait(turn / 2 % 2);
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
  static INLINE void send(uint32 slot, Barrier barrier, Part bits) {
    const uint32 peer = threadIdx.x % 32;
    if (threadIdx.x == 0) barrier.arrive_expecting(sizeof(Part) * parts);
    if (peer >= Blocks) return;
#pragma unroll
    for (int at = 0; at < sizeof(Part) / 8; ++at)
      asm volatile(
          "{ .reg .b32 part, count;"
          "  mapa.shared::cluster.u32 part, %0, %2;"
          "  mapa.shared::cluster.u32 count, %1, %2;"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [part], %3, [count]; }"
          ::"r"(slot + 8 * at), "r"(barrier.address), "r"(peer), "l"(bits.words[at]) : "memory");
  }
};

}  // namespace oprt
