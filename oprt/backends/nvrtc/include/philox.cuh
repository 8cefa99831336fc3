// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"). ops/random.py has
// the same in NumPy.
#pragma once
#include "elements.cuh"

namespace oprt {

struct Words { uint32 w0, w1, w2, w3; };

INLINE constexpr Words philox(Words counter, uint32 key0, uint32 key1) {
#pragma unroll
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    const uint64 a = uint64(counter.w0) * 0xd2511f53, b = uint64(counter.w2) * 0xcd9e8d57;
    counter = {uint32(b >> 32) ^ counter.w1 ^ key0, uint32(b),
               uint32(a >> 32) ^ counter.w3 ^ key1, uint32(a)};
  }
  return counter;
}

// One slot of a stream, at the top of the result. A counter fills two to eight slots, so a thread's
// neighbouring positions share a call of philox, if the compiler can see that they are aligned.
template <int Width, uint32 Stream, class Position>
INLINE constexpr auto random_slot(uint32 key0, uint32 key1, Position position) {
  constexpr int slots = 128 / Width;
  const uint64 at = sizeof(Position) == 4 ? uint32(position) : position, count = at / slots;
  const Words words = philox({uint32(count), uint32(count >> 32), Stream, 0}, key0, key1);
  const uint32 first_bit = at % slots * Width;
  const uint32 even = first_bit & 64 ? words.w2 : words.w0, odd = first_bit & 64 ? words.w3 : words.w1;
  if constexpr (Width == 64) return uint64(odd) << 32 | even;
  else return (first_bit & 32 ? odd : even) << (32 - Width - first_bit % 32);
}

template <int Bits, uint32 Stream, class Position>
INLINE constexpr uint64 random_bits(uint32 key0, uint32 key1, Position position) {
  const auto slot = random_slot<Bits <= 16 ? 16 : Bits <= 32 ? 32 : 64, Stream>(key0, key1, position);
  return slot >> (8 * sizeof(slot) - Bits);
}

// random_bits >= threshold, for a slot's whole width. The bits need not be moved down for that.
template <int Bits, uint32 Stream, class Position>
INLINE bool random_bits_reach(uint32 key0, uint32 key1, Position position, uint32 threshold) {
  return (random_slot<Bits, Stream>(key0, key1, position) >= threshold << (32 - Bits)) & (threshold < 1 << Bits);
}

}  // namespace oprt
