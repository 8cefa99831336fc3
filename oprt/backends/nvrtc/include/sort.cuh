// Sorting short rows whole, and selecting the first few elements of long ones.
//
// The first k elements of a row all lie in the k chunks that have the best elements. So one pass
// finds each chunk's best, those are ranked, and only the winning chunks are sorted. The work does
// not depend on the data. Chunks are contiguous, so that ties between them go by position too.
#pragma once
#include "bitonic.cuh"
#include "rows.cuh"
#include "sort_keys.cuh"

namespace oprt {

constexpr int SORT_THREADS = 256, SORT_ITEMS = 16;

// An entry is a key and then a position, so that no two are equal and any network sorts stably.
template <int Words, class T> struct Entries {
  using Key = typename SortKeys<T>::Key;
  SortKeys<T> keys;
  int64 position_bits, flipped_positions;  // Inverting them puts the latest of equal elements first.

  INLINE Wide<Words> entry(T x, uint32 position) const {
    const Key key = keys.key(x);
    position ^= uint32(flipped_positions);
    if constexpr (Words == 1) return {{uint32(key) << int(position_bits) | position}};
    else if constexpr (Words == 2) return {{uint32(key), position}};
    else return {{uint32(key >> 32), uint32(key), position}};
  }
  INLINE Key key(const Wide<Words>& entry) const {
    if constexpr (Words == 3) return entry.upper();
    else return entry.words[0] >> (Words == 1 ? int(position_bits) : 0);
  }
  INLINE int32 position(const Wide<Words>& entry) const {
    return (entry.words[Words - 1] ^ uint32(flipped_positions)) & ((1u << int(position_bits)) - 1);
  }
};

// Deals out 2**length_bits places of each of a tile's rows, so that a warp's accesses are neighbours.
struct Deal {
  int64 row_bits, length_bits, are_columns;

  INLINE int count() const { return 1 << int(row_bits + length_bits); }
  INLINE int row(int number) const { return number >> (are_columns ? 0 : int(length_bits)) & mask(row_bits); }
  INLINE int place(int number) const { return number >> (are_columns ? int(row_bits) : 0) & mask(length_bits); }
  static INLINE int mask(int bits) { return (1 << bits) - 1; }
};

// Writes the first `kept` of each row's order. With `winners`, it reads only those chunks of a row.
template <int Words, class T, class Index>
INLINE void sort_tiles(RowView<const T> x, RowView<T> values, RowView<Index> positions, Entries<Words, T> entries,
                       int64 rows, int length, int kept, const Index* winners, int chunk_bits, Deal reads,
                       Deal writes) {
  __shared__ BitonicTile<Words, SORT_ITEMS, SORT_THREADS> tile;
  const int64 first_row = int64(blockIdx.x) << reads.row_bits;
  const int last_row = int(min(rows - 1 - first_row, int64(SORT_THREADS * SORT_ITEMS)));
  const int span_bits = reads.length_bits;

  // Loads past the end are moved within it. With no branch between them, they all overlap.
  const auto number_of = [&](int item) INLINE_LAMBDA { return int(item * blockDim.x + threadIdx.x); };
  const auto row_of = [&](int item) INLINE_LAMBDA { return first_row + min(reads.row(number_of(item)), last_row); };
  int32 origins[SORT_ITEMS];
  T elements[SORT_ITEMS];
#pragma unroll
  for (int item = 0; item < SORT_ITEMS; ++item) origins[item] = reads.place(number_of(item));
  if (winners) {
#pragma unroll
    for (int item = 0; item < SORT_ITEMS; ++item) {
      const int rank = origins[item] >> chunk_bits, chunk = winners[row_of(item) * kept + min(rank, kept - 1)];
      origins[item] = max(chunk << chunk_bits | (origins[item] & Deal::mask(chunk_bits)), rank < kept ? 0 : length);
    }
  }
#pragma unroll
  for (int item = 0; item < SORT_ITEMS; ++item) elements[item] = x[row_of(item)][min(origins[item], length - 1)];
#pragma unroll
  for (int item = 0; item < SORT_ITEMS; ++item) {
    Wide<Words> entry = entries.entry(elements[item], origins[item]);
#pragma unroll
    for (uint32& word : entry.words) word = origins[item] < length ? word : ~0u;
    tile.put(reads.row(number_of(item)) << span_bits | reads.place(number_of(item)), entry);
  }

  tile.sort(1 << span_bits);

#pragma unroll 2
  for (int number = threadIdx.x; number < writes.count(); number += blockDim.x) {
    const int row = writes.row(number), place = writes.place(number);
    if (row > last_row || place >= kept) continue;
    const Wide<Words> entry = tile.get(row << span_bits | place);
    const auto key = entries.key(entry);
    const int32 position = entries.position(entry);
    if (positions) positions[first_row + row][place] = position;
    if (values)
      values[first_row + row][place] =
          entries.keys.is_reversible(key) ? entries.keys.element(key) : x[first_row + row][position];
  }
}

struct Greatest {
  template <class T> static INLINE T join(T x, T y) { return maximum(x, y); }
};
struct Least {  // NaN is largest, so it loses.
  template <class T> static INLINE T join(T x, T y) { return x < y || y != y ? x : y; }
  static INLINE float join(float x, float y) { return fminf(x, y); }
};

// A team of lanes finds each chunk's best. A pack past the chunk's end is read as its last one.
template <int Width, int Depth, class Best, class T>
INLINE void find_chunk_bests(RowView<const T> x, T* bests, int64 count, Divisor<int64> chunks, int length,
                             int chunk_bits, int team_bits) {
  const int64 team = thread_in_grid() >> team_bits, number = min(team, count - 1), row = chunks.quotient(number);
  const int member = threadIdx.x & ((1 << team_bits) - 1), first = int(number - row * chunks.size) << chunk_bits;
  const int last_pack = min(1 << chunk_bits, length - first) - Width;
  const Row<const T> chunk{&x[row][first], Width > 1 ? 1 : x.step};
  Pack<T, Width> packs[Depth];
#pragma unroll
  for (int depth = 0; depth < Depth; ++depth)
    packs[depth] = load<Pack<T, Width>>(&chunk[min(((depth << team_bits) + member) * Width, last_pack)]);
  Computed<T> best = packs[0][0];
#pragma unroll
  for (int at = 1; at < Depth * Width; ++at) best = Best::join(best, packs[at / Width][at % Width]);
  for (int distance = 1; distance < 1 << team_bits; distance *= 2)
    best = Best::join(best, Computed<T>(__shfl_xor_sync(~0u, best, distance)));
  if (team < count && member == 0) bests[number] = narrow<T>(best);
}

}  // namespace oprt
