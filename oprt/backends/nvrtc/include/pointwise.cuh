// Applying a formula to every point of a space. No thread loops: the grid covers the space.
#pragma once
#include "maths.cuh"
#include "operands.cuh"

namespace oprt {

// Each thread takes `Depth` packs, a block apart. With `Ragged`, the last pack may be cut short.
template <int Threads, int Width, int Depth, bool Ragged, class Space, class Formula, class... Operands>
INLINE void map(const Space& space, Formula formula, Operands... operands) {
  using Index = typename Space::Index;
  const Index first = (Index(blockIdx.x) * (Threads * Depth) + Index(threadIdx.x)) * Width;
  const Index packed = Ragged ? space.count() & -Width : space.count();
  map_batch<Width, Depth, Space>({space, first, Threads * Width, packed}, formula, operands...);
  if (Ragged && blockIdx.x == 0)
    map_point(space, packed + Index(threadIdx.x), formula, operands.singly()...);
}

}  // namespace oprt
