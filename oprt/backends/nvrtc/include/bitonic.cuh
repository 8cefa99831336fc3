// Batcher's bitonic network, over a block's registers. Its size is an argument.
#pragma once
#include "elements.cuh"

namespace oprt {

// An unsigned integer, with its most significant word first.
template <int Words> struct Wide {
  uint32 words[Words];

  INLINE uint64 upper() const { return uint64(words[0]) << 32 | words[1]; }
  INLINE bool operator<(const Wide& other) const {
    if constexpr (Words == 1) return words[0] < other.words[0];
    else if constexpr (Words == 2) return upper() < other.upper();
    else return (upper() < other.upper()) | ((upper() == other.upper()) & (words[2] < other.words[2]));
  }
  static INLINE Wide either(bool takes_first, const Wide& first, const Wide& second) {
    Wide chosen;
#pragma unroll
    for (int at = 0; at < Words; ++at) chosen.words[at] = takes_first ? first.words[at] : second.words[at];
    return chosen;
  }
};

// A tile of entries in shared memory, `Items` for each thread of the block.
template <int Words, int Items, int MostThreads> struct BitonicTile {
  using Entry = Wide<Words>;
  uint32 words[Words][Items * MostThreads];

  // A warp meets no bank conflict, whether its lanes take neighbouring slots or `Items` each.
  static INLINE int swizzled(int slot) { return slot ^ (slot >> 5 & 31); }
  INLINE void put(int slot, const Entry& entry) { store_at(swizzled(slot), entry); }
  INLINE Entry get(int slot) const { return load_at(swizzled(slot)); }

  // Sorts each run of `span` slots, a power of two. It begins and ends with a barrier.
  INLINE void sort(int span) {
    Entry mine[Items];
    __syncthreads();
#pragma unroll
    for (int item = 0; item < Items; ++item) mine[item] = get(threadIdx.x * Items + item);
    // Each merge first compares its two halves in mirror image, so that all runs ascend.
#pragma unroll
    for (int size = 2; size <= Items; size *= 2) {
      if (size <= span) {
        order_items(mine, size - 1);
        merge_items(mine, size / 4);
      }
    }
#pragma unroll 1
    for (int threads = 2; threads * Items <= span; threads *= 2) {
      order_threads<true>(mine, threads - 1, threads / 2);
#pragma unroll 1
      for (int distance = threads / 4; distance; distance /= 2) order_threads<false>(mine, distance, distance);
      merge_items(mine, Items / 2);
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < Items; ++item) put(threadIdx.x * Items + item, mine[item]);
    __syncthreads();
  }

 private:
  INLINE void store_at(int place, const Entry& entry) {
#pragma unroll
    for (int at = 0; at < Words; ++at) words[at][place] = entry.words[at];
  }
  INLINE Entry load_at(int place) const {
    Entry entry;
#pragma unroll
    for (int at = 0; at < Words; ++at) entry.words[at] = words[at][place];
    return entry;
  }

  // Orders each item with the one whose number differs from its own in the bits `apart`.
  static INLINE void order_items(Entry (&mine)[Items], int apart) {
#pragma unroll
    for (int item = 0; item < Items; ++item) {
      if (item < (item ^ apart)) {
        const Entry low = mine[item], high = mine[item ^ apart];
        const bool swaps = high < low;
        mine[item] = Entry::either(swaps, high, low);
        mine[item ^ apart] = Entry::either(swaps, low, high);
      }
    }
  }

  static INLINE void merge_items(Entry (&mine)[Items], int farthest) {
#pragma unroll
    for (int distance = Items / 2; distance; distance /= 2)
      if (distance <= farthest) order_items(mine, distance);
  }

  // The same between threads. Of each two, the one that has the bit `upper` keeps the greater.
  template <bool Mirrored> INLINE void order_threads(Entry (&mine)[Items], int apart, int upper) {
    const bool keeps_less = !(threadIdx.x & upper);
    const auto trade = [&](auto theirs) INLINE_LAMBDA {
#pragma unroll
      for (int item = 0; item < Items / 2; ++item) {
        const int twin = Items - 1 - item;
        const Entry for_item = theirs(Mirrored ? twin : item), for_twin = theirs(Mirrored ? item : twin);
        mine[item] = Entry::either((for_item < mine[item]) == keeps_less, for_item, mine[item]);
        mine[twin] = Entry::either((for_twin < mine[twin]) == keeps_less, for_twin, mine[twin]);
      }
    };
    if (apart < 32) {
      trade([&](int item) INLINE_LAMBDA {
        Entry entry;
#pragma unroll
        for (int at = 0; at < Words; ++at) entry.words[at] = __shfl_xor_sync(~0u, mine[item].words[at], apart);
        return entry;
      });
    } else {
      __syncthreads();
#pragma unroll
      for (int item = 0; item < Items; ++item) store_at(item * MostThreads + threadIdx.x, mine[item]);
      __syncthreads();
      trade([&](int item) INLINE_LAMBDA { return load_at(item * MostThreads + (threadIdx.x ^ apart)); });
    }
  }
};

}  // namespace oprt
