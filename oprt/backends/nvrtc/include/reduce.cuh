// Reductions. A walk deals the kept and the folded points out to threads, and joins their results.
// The order of the additions depends on the shapes alone, so a plan always gives the same bits.
#pragma once
#include "maths.cuh"
#include "operands.cuh"

namespace oprt {

struct ReduceSum {
  template <class T> static INLINE T join(T x, T y) { return x + y; }
};

// One thread's running results: one for each kept point that its pack spans.
template <class Op, class T, int Lanes> struct Running {
  T start, values[Lanes];

  INLINE Running(T start) : start(start) {
#pragma unroll
    for (T& value : values) value = start;
  }
  INLINE void add(int lane, T term) { values[lane % Lanes] = Op::join(values[lane % Lanes], term); }
};

// What the walks share. The blocks along the grid's y axis split the folded points between them.
template <class Space, int Width, int Depth> struct Walk {
  using Index = typename Space::Index;
  Batch<Space, Width, Depth> batch;  // The thread's first.
  Index loads_at;                    // The first kept point that the thread reads for.
  Index answers_for;                 // The kept point whose total it gets.
  bool writes;                       // Whether it is the one to write that total.

  template <class Formula, class... Operands>
  INLINE void sweep(Formula formula, Operands&... operands) const {
    const Index stride = batch.step * Depth * Index(gridDim.y);
    for (auto next = batch; next.first < next.end; next.first += stride) {
      next.read(operands...);
      next.apply(formula, operands...);
    }
  }
};

// For folded axes that are innermost in memory: `Threads` neighbouring threads share a row.
template <class Space, int Threads, int Width, int Depth> struct Rows : Walk<Space, Width, Depth> {
  using Index = typename Space::Index;
  static constexpr int lanes = 1;

  INLINE Rows(const Space& folded, Index rows)
      : Walk<Space, Width, Depth>{{folded, 0, Threads * Width, 0}} {
    const Index row = Index(blockIdx.x) * Index(blockDim.x / Threads) + Index(threadIdx.x / Threads);
    const Index member = threadIdx.x % Threads;
    this->batch.first = (Index(blockIdx.y) * (Threads * Depth) + member) * Width;
    this->batch.end = row < rows ? folded.count() : 0;  // Spare threads still join in `total`.
    this->loads_at = this->answers_for = row;
    this->writes = row < rows && member == 0;
  }

  // The row's total, for each of its threads.
  template <class Op, class T> INLINE T total(const Running<Op, T, 1>& running) const {
    T value = across<Op, (Threads < 32 ? Threads : 32)>(running.values[0]);
    if constexpr (Threads > 32) {  // Then the block has one row.
      __shared__ T of_warp[Threads / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
      __syncthreads();
      value = across<Op, Threads / 32>(of_warp[threadIdx.x % (Threads / 32)]);
    }
    return value;
  }

  template <class Op, int Count, class T> static INLINE T across(T value) {
#pragma unroll
    for (int distance = Count / 2; distance; distance /= 2)
      value = Op::join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }
};

// For kept axes that are innermost in memory: a block's x axis runs along them, its y axis along
// the folded ones.
template <class Space, int Threads, int Width, int Depth> struct Columns : Walk<Space, Width, Depth> {
  using Index = typename Space::Index;
  static constexpr int lanes = Width;

  INLINE Columns(const Space& folded, Index columns)
      : Walk<Space, Width, Depth>{{folded, 0, Index(blockDim.y), 0}} {
    const Index leftmost = Index(blockIdx.x) * span();
    this->loads_at = leftmost + Index(threadIdx.x) * Width;
    this->batch.first = Index(blockIdx.y) * Index(blockDim.y * Depth) + Index(threadIdx.y);
    this->batch.end = this->loads_at < columns ? folded.count() : 0;
    this->answers_for = leftmost + rank();
    this->writes = rank() < span() && this->answers_for < columns;
  }

  template <class Op, class T> INLINE T total(const Running<Op, T, Width>& running) const {
    __shared__ T parts[Threads * Width];
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) parts[rank() * Width + lane] = running.values[lane];
    __syncthreads();
    T value = running.start;
    if (rank() < span())
      for (int at = rank(); at < Threads * Width; at += span()) value = Op::join(value, parts[at]);
    return value;
  }

  static INLINE int rank() { return threadIdx.y * blockDim.x + threadIdx.x; }
  static INLINE int span() { return blockDim.x * Width; }  // The block's columns; at most Threads.
};

}  // namespace oprt
