// Barriers in shared memory, which count both arriving threads and arriving bytes. Hopper or later.
#pragma once
#include "elements.cuh"

namespace oprt {

INLINE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

struct Barrier {
  uint32 address;

  INLINE void reset(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // At the barrier with this address in a block of the cluster.
  INLINE void arrive_in(uint32 block) const {
    asm volatile(
        "{ .reg .b32 there;"
        "  mapa.shared::cluster.u32 there, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(address), "r"(block) : "memory");
  }

  // Until the phase of this parity has ended. On a new barrier, parity 1 counts as ended.
  INLINE void wait(uint32 parity) const {
    for (uint32 has_ended = 0; !has_ended;)
      asm volatile(
          "{ .reg .pred ended;"
          "  mbarrier.try_wait.parity.shared.b64 ended, [%1], %2;"
          "  selp.u32 %0, 1, 0, ended; }"
          : "=r"(has_ended) : "r"(address), "r"(parity) : "memory");
  }
};

// Until every block of the cluster has started, and has reset its barriers.
INLINE void meet_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      "barrier.cluster.arrive.relaxed;"
      "barrier.cluster.wait;" ::: "memory");
}

}  // namespace oprt
