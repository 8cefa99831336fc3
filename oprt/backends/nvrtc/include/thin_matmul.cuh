// A matmul of at most 16 rows, which takes as long as reading its weights does.
//
// A block gives 8 columns, so that even a small layer reaches every multiprocessor. Its warps share
// out k, and load straight into the tensor cores' registers. A sum may take its terms in any order,
// so each thread loads 16 neighbouring bytes, from the same places in both factors.
#pragma once
#include "maths.cuh"

namespace oprt {

template <class T> using Terms = Pack<T, 8>;

// Adds 16 terms to each of a warp's 16 x 8 sums: those in two of the pairs of each thread.
template <class T>
INLINE void multiply_add(float (&sums)[4], const Terms<T> (&a)[2], Terms<T> b, int pair) {
#define MMA(type)                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                              \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                           \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
      : "r"(a[0].pairs[pair]), "r"(a[1].pairs[pair]), "r"(a[0].pairs[pair + 1]),                  \
        "r"(a[1].pairs[pair + 1]), "r"(b.pairs[pair]), "r"(b.pairs[pair + 1]))
  if constexpr (is_same<T, float16>) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// A factor whose rows run along k.
template <class T> struct Factor {
  const T* base;
  int64 down;
};

template <class T, int Matmuls> struct ThinMatmul {
  static constexpr int ROWS = 16, COLUMNS = 8, MOST_WARPS = 16;
  static constexpr int DEPTH = 4, STEP = 32;  // A warp starts DEPTH loads at once, of STEP terms each.
  int m, n, k;
  Factor<T> a, bs[Matmuls];

  // Of the result that this thread finishes. One that has none may still read its operands there.
  INLINE int row() const { return min(int(threadIdx.x) / COLUMNS, m - 1); }
  INLINE int column() const { return column(threadIdx.x % COLUMNS); }
  INLINE bool has_result() const {
    return threadIdx.x < m * COLUMNS && blockIdx.x * COLUMNS + threadIdx.x % COLUMNS < n;
  }

  // The first weights start for the L2 cache while the kernel before still runs.
  INLINE void prefetch() const {
    if (const int at = threadIdx.x / COLUMNS * 64; at < k)
      for (const Factor<T>& b : bs) prefetch_to_l2(b.base + column() * b.down + at);
  }

  INLINE void multiply(float (&totals)[Matmuls]) const {
    __shared__ float2 parts[Matmuls][MOST_WARPS][ROWS * COLUMNS / 2];
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
    float sums[Matmuls][4] = {};
    for (int start = warp * DEPTH * STEP; start < k; start += warps * DEPTH * STEP) {
      Terms<T> left[DEPTH][2], right[DEPTH][Matmuls];
#pragma unroll
      for (int step = 0; step < DEPTH; ++step) {
        const int at = start + step * STEP + lane % 4 * 8;
        for (int i = 0; i < Matmuls; ++i) right[step][i] = terms(bs[i], column(lane / 4), n, at);
        for (int half = 0; half < 2; ++half) left[step][half] = terms(a, 8 * half + lane / 4, m, at);
      }
#pragma unroll
      for (int step = 0; step < DEPTH; ++step)
        for (int i = 0; i < Matmuls; ++i)
          for (int pair = 0; pair < 4; pair += 2) multiply_add(sums[i], left[step], right[step][i], pair);
    }
    for (int i = 0; i < Matmuls; ++i)
      for (int half = 0; half < 2; ++half)
        parts[i][warp][32 * half + lane] = {sums[i][2 * half], sums[i][2 * half + 1]};
    __syncthreads();
    for (int i = 0; i < Matmuls; ++i) {
      totals[i] = 0;
      for (int from = 0; from < warps && has_result(); ++from)
        totals[i] += reinterpret_cast<const float*>(parts[i][from])[threadIdx.x];
    }
  }

 private:
  INLINE int column(int in_block) const { return min(int(blockIdx.x) * COLUMNS + in_block, n - 1); }

  INLINE Terms<T> terms(Factor<T> factor, int row, int rows, int at) const {
    return row < rows && at < k ? load<Terms<T>>(factor.base + row * factor.down + at) : Terms<T>{};
  }
};

}  // namespace oprt
