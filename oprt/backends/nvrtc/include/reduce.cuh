// Reductions. A walk deals the kept and the reduced points out to threads, and joins their results.
// The order of the additions depends on the shapes alone, so a plan always gives the same bits.
#pragma once
#include "exchange.cuh"
#include "indexing.cuh"
#include "moments.cuh"

namespace oprt {

constexpr int NARROW_BLOCK = 128;  // The threads of a block whose rows take a warp or less.

struct ReduceSum {
  template <class T> static INLINE T join(T x, T y) { return x + y; }
};
struct ReduceProd {
  template <class T> static INLINE T join(T x, T y) { return x * y; }
  static INLINE int64 join(int64 x, int64 y) { return uint64(x) * y; }  // So that overflow wraps.
};
struct ReduceMax {
  template <class T> static INLINE T join(T x, T y) { return maximum(x, y); }
};
struct ReduceMin {
  template <class T> static INLINE T join(T x, T y) { return minimum(x, y); }
};

// One thread's running results: one for each total that its batch adds to.
template <class Op, class T, int Lanes> struct Running {
  T start, values[Lanes];

  INLINE Running(T start) : start(start) {
#pragma unroll
    for (T& value : values) value = start;
  }
  INLINE void add(int lane, T term) { values[lane % Lanes] = Op::join(values[lane % Lanes], term); }
  INLINE void add(int lane, T x, T y) { values[lane % Lanes] = fma(x, y, values[lane % Lanes]); }
};

// The first terms of each batch move the origins to the mean so far, which they are part of.
template <class T, int Lanes> struct RunningMoments : Running<ReduceMoments, Moments<T>, Lanes> {
  int count = 0;  // For each lane.

  INLINE RunningMoments() : Running<ReduceMoments, Moments<T>, Lanes>({}) {}
  INLINE void add(int lane, T term) {
    Moments<T>& own = this->values[lane % Lanes];
    if (lane < Lanes) {
      own.count = count;
      own = own.about(fma(own.sum + (term - own.origin), rough_reciprocal(own.count + 1), own.origin));
    }
    const T offset = term - own.origin;
    own.sum += offset;
    own.squares = fma(offset, offset, own.squares);
    count += lane % Lanes == Lanes - 1;
  }
  INLINE void close() {
#pragma unroll
    for (Moments<T>& own : this->values) own.count = count;
  }
};

// The partial results that a second launch joins, as an operand.
template <class T, int Rank, int Depth> struct Parts {
  const T* base;
  Strides<Rank> strides;
  T values[Depth];

  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    values[depth] = load<T>(base + strides.offset(space, at));
  }
  INLINE T lane(int depth, int) const { return values[depth]; }
  template <class Space> INLINE void write(const Space&, typename Space::Index) {}
};

// Hides how a row's address was made. Where the step between packs is no constant, the compiler
// would make it again for each, in five instructions and not one. It is only for packs of one word:
// the compiler splits a wider store through such an address into words.
template <class T> INLINE T* opaque(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// What the walks share. The blocks along the grid's y axis split the reduced points between them.
template <class Space, int Width, int Depth, bool Full = false> struct Walk {
  using Index = typename Space::Index;
  Batch<Space, Width, Depth, Full> batch;  // The thread's first.
  Index loads_at;                    // The first kept point that the thread reads for.
  Index answers_for;                 // The kept point whose total it gets.
  bool writes;                       // Whether it is the one to write that total.

  // For a thread whose whole share is one batch.
  template <class... Operands> INLINE void read(Operands&... operands) const { batch.read(operands...); }
  template <class Formula, class... Operands>
  INLINE void apply(Formula formula, Operands&... operands) const { batch.apply(formula, operands...); }

  template <class Formula, class... Operands>
  INLINE void sweep(Formula formula, Operands&... operands) const {
    const Index stride = batch.step * Depth * Index(gridDim.y);
    for (auto next = batch; next.first < next.end; next.first += stride) {
      next.read(operands...);
      next.apply(formula, operands...);
    }
  }

  // Other kernels go forwards. So the L2 cache holds the end of what the last one wrote, and the next
  // one finds there the start of what this one read.
  template <class Formula, class... Operands>
  INLINE void sweep_backwards(Formula formula, Operands&... operands) const {
    if (batch.first >= batch.end) return;
    const Index stride = batch.step * Depth * Index(gridDim.y);
    auto next = batch;
    for (next.first += (next.end - 1 - next.first) / stride * stride; next.first >= batch.first; next.first -= stride) {
      next.read(operands...);
      next.apply(formula, operands...);
    }
  }
};

// For reduced axes that are innermost in memory. A row is shared by a team of threads in each of
// `Blocks` blocks. Narrow teams lie along the block's y axis. On later turns, they take further rows.
// `Bytes` is the size of the largest running result.
template <class Space, int Threads, int Blocks, int Totals, bool Full, int Width, int Depth, int Bytes>
struct Rows : Walk<Space, Width, Depth, Full> {
  using Index = typename Space::Index;
  using Team = Exchange<Threads, Blocks, Totals, Bytes>;
  static constexpr int lanes = 1;
  static constexpr bool is_wide = Threads > 32;  // Whether a block has only one team.
  int turn;
  bool has_work;

  INLINE Rows(const Space& reduced, Index rows, int turn = 0)
      : Walk<Space, Width, Depth, Full>{{reduced, 0, Team::threads() * Blocks * Width, 0}}, turn(turn) {
    const Index team = Index(blockIdx.x / Blocks) + turn * Index(gridDim.x / Blocks);
    const Index first_row = is_wide ? team : team * Index(blockDim.y);
    const Index row = is_wide ? team : first_row + Index(threadIdx.y);
    // The mask only tells the compiler the range, which saves it many comparisons.
    const Index member = blockIdx.x % Blocks * Threads + (threadIdx.x & (Threads - 1));
    this->batch.first = (Index(blockIdx.y) * (Threads * Depth) + member) * Width;
    this->batch.end = row < rows ? reduced.count() : 0;  // Spare threads still join in `total`.
    this->loads_at = this->answers_for = min(row, rows - 1);  // If Full, they repeat the last row.
    this->writes = row < rows && member == 0;
    has_work = (Threads == 1 ? row : first_row) < rows;  // A lone thread need not join in.
  }

  INLINE void begin() const { Team::begin(); }

  // These three give the row's total to each of its threads. `id` numbers the totals of one turn.
  template <class Op, class T> INLINE void post(int id, Running<Op, T, 1>& running) const {
    running.values[0] = Team::template post<Op>(running.values[0], id, turn);
  }
  INLINE void meet() const { Team::meet(); }
  template <class Op, class T> INLINE T total(int id, const Running<Op, T, 1>& running) const {
    return Team::template collect<Op>(running.values[0], id, turn);
  }

  static INLINE uint64* scratch() {  // One for every type and op that is parked.
    __shared__ uint64 words[NARROW_BLOCK * Depth * Width];
    return words;
  }

  // Writes what this block has summed down each column, over all its turns, to its row of `parts`.
  template <class Op, class T>
  INLINE void park(const Running<Op, T, Depth * Width>& running, T* parts) const {
    const Index count = this->batch.space.count();
    parts += int64(blockIdx.x / Blocks) * count;
    const auto column = [&](int at) { return this->batch.first + at / Width * this->batch.step + at % Width; };
    if constexpr (is_wide) {
#pragma unroll
      for (int at = 0; at < Depth * Width; at += Width) {
        if (column(at) >= count) break;
#pragma unroll
        for (int lane = at; lane < at + Width; ++lane) parts[column(lane)] = running.values[lane];
      }
    } else {  // The block has several rows at once, whose results it joins first.
      const auto of_row = [](int row) { return (T*)scratch() + row * blockDim.x * (Depth * Width); };
      __syncthreads();
#pragma unroll
      for (int at = 0; at < Depth * Width; ++at) of_row(threadIdx.y)[column(at)] = running.values[at];
      __syncthreads();
      for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < count; at += NARROW_BLOCK) {
        T value = running.start;
        for (int row = 0; row < blockDim.y; ++row) value = Op::join(value, of_row(row)[at]);
        parts[at] = value;
      }
    }
  }
};

template <class Holder> struct WithEdge {
  Holder packs;
  decltype(packs.singly()) edge;
};
template <class Holder> INLINE WithEdge<Holder> with_edge(Holder packs) { return {packs, packs.singly()}; }

// An input whose rows start elsewhere between packs than those that the walk follows.
template <class Holder> struct Unaligned;
template <class T, int Rank, int Width, int Depth>
struct Unaligned<Input<T, Rank, Width, Depth>> : Input<T, Rank, Width, Depth> {
  template <class Space> INLINE void read(int depth, const Space& space, typename Space::Index at) {
    if (depth < Depth) this->packs[depth] = load_anywhere<T, Width>(this->base + this->strides.offset(space, at));
  }
};

// For rows that do not begin and end on a pack's boundary. Packs cover the aligned part of a row,
// and the team's first threads also take one element each of what is left at its edges.
template <class Space, int Threads, int Blocks, int Totals, bool Full, int Width, int Depth, int Bytes>
struct RaggedRows : Rows<Space, Threads, Blocks, Totals, Full, Width, Depth, Bytes> {
  using Aligned = Rows<Space, Threads, Blocks, Totals, Full, Width, Depth, Bytes>;
  using Index = typename Space::Index;
  Batch<Space, 1, 1> edges;

  template <class Kept, int Rank>
  INLINE RaggedRows(const Space& reduced, const Kept& kept, Strides<Rank> strides)
      : Aligned(reduced, kept.count()), edges{reduced, 0, 0, this->batch.end} {
    const Index head = -strides.offset(kept, this->loads_at) & (Width - 1);
    const Index length = (reduced.count() - head) & -Width, member = this->batch.first / Width;
    edges.first = member < head ? member : member + length;
    this->batch.first += head;
    this->batch.end = min(this->batch.end, head + length);
  }

  template <class... Operands> INLINE void read(Operands&... operands) const {
    Aligned::read(operands.packs...);
    edges.read(operands.edge...);
  }
  template <class Formula, class... Operands>
  INLINE void apply(Formula formula, Operands&... operands) const {
    Aligned::apply(formula, operands.packs...);
    edges.apply(formula, operands.edge...);
  }
  template <class Formula, class... Operands>
  INLINE void sweep(Formula formula, Operands&... operands) const {
    edges.read(operands.edge...);
    Aligned::sweep(formula, operands.packs...);
    edges.apply(formula, operands.edge...);
  }
};

// For kept axes that are innermost in memory: a block's x axis runs along them, its y axis along
// the reduced ones. A block has up to `Threads`.
template <class Space, int Threads, int Width, int Depth, int Bytes>
struct Columns : Walk<Space, Width, Depth> {
  using Index = typename Space::Index;
  static constexpr int lanes = Width;

  INLINE Columns(const Space& reduced, Index columns)
      : Walk<Space, Width, Depth>{{reduced, 0, Index(blockDim.y), 0}} {
    const Index leftmost = Index(blockIdx.x) * span();
    this->loads_at = leftmost + Index(threadIdx.x) * Width;
    this->batch.first = Index(blockIdx.y) * Index(blockDim.y * Depth) + Index(threadIdx.y);
    this->batch.end = this->loads_at < columns ? reduced.count() : 0;
    this->answers_for = leftmost + rank();
    this->writes = rank() < span() && this->answers_for < columns;
  }

  INLINE void begin() const {}
  template <class Results> INLINE void post(int, Results&) const {}
  INLINE void meet() const {}

  template <class Op, class T> INLINE T total(int, const Running<Op, T, Width>& running) const {
    T* const parts = static_cast<T*>(scratch());
    const int threads = blockDim.x * blockDim.y;
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) parts[rank() * Width + lane] = running.values[lane];
    __syncthreads();
    for (int rows = blockDim.y; rows > 1; rows -= rows / 2) {
      const T* const others = parts + (rows - rows / 2) * span();
      for (int at = rank(); at < rows / 2 * span(); at += threads) parts[at] = Op::join(parts[at], others[at]);
      __syncthreads();
    }
    return parts[rank()];
  }

  static INLINE void* scratch() {  // One for every type and op.
    __shared__ uint4 words[Threads * Width * Bytes / 16];
    return words;
  }
  static INLINE int rank() { return threadIdx.y * blockDim.x + threadIdx.x; }
  static INLINE int span() { return blockDim.x * Width; }  // The block's columns; at most its threads.
};

}  // namespace oprt
