// Hopper's tensor cores: four warps multiply operands in shared memory, and go on meanwhile.
#pragma once
#include "tma.cuh"

namespace oprt {

constexpr int WARPGROUP = 128, SQUARE_BYTES = BOX_WIDTH * BOX_ROW_BYTES;

// Where an operand lies: 64 x 64 squares, side by side along m or n. The fields count in 16 bytes.
struct Descriptor {
  uint32 start_and_square_stride;

  static INLINE Descriptor of(uint32 address) { return {address % (1 << 18) / 16 | SQUARE_BYTES / 16 << 16}; }

  // The `index`th 16 values of k, of the operand `offset` bytes on. Its rows may run along k or not.
  template <bool AlongK> INLINE Descriptor slice(int offset, int index) const {
    return {start_and_square_stride + (offset + index * 16 * (AlongK ? 2 : BOX_ROW_BYTES)) / 16};
  }

  INLINE uint64 bits() const {
    constexpr uint64 swizzled = 1 << 30, eight_row_stride = SWIZZLE_BYTES / 16;
    return (swizzled | eight_row_stride) << 32 | start_and_square_stride;
  }
};

// PTX has no arrays, so each width of the instruction must name all its registers.
#define NAMES_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_32 SUMS_16(0), SUMS_16(16)
#define SUMS_64 SUMS_32, SUMS_16(32), SUMS_16(48)
#define SUMS_96 SUMS_64, SUMS_16(64), SUMS_16(80)
#define WGMMA(type, count, n, adds_at, a_at, b_at, flip_a_at, flip_b_at)                           \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #adds_at ", 0;"                            \
               "  wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##count \
               "}, %" #a_at ", %" #b_at ", adds, 1, 1, %" #flip_a_at ", %" #flip_b_at "; }"        \
               : SUMS_##count                                                                      \
               : "r"(int(adds)), "l"(a.bits()), "l"(b.bits()),                                     \
                 "n"(int(!AAlongK)), "n"(int(!BAlongK)))
#define WGMMA_OF_ANY_WIDTH(type)                                            \
  if constexpr (Count == 32) WGMMA(type, 32, 64, 32, 33, 34, 35, 36);       \
  else if constexpr (Count == 64) WGMMA(type, 64, 128, 64, 65, 66, 67, 68); \
  else WGMMA(type, 96, 192, 96, 97, 98, 99, 100);

// Starts sums = a @ b, or sums += a @ b, for 64 rows, 2 * Count columns and one slice of k.
template <class T, bool AAlongK, bool BAlongK, int Count>
INLINE void start_matmul(float (&sums)[Count], Descriptor a, Descriptor b, bool adds) {
  if constexpr (is_same<T, float16>) {
    WGMMA_OF_ANY_WIDTH("f16")
  } else {
    WGMMA_OF_ANY_WIDTH("bf16")
  }
}

INLINE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Left> INLINE void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Left) : "memory");
}

// The compiler does not know that sums arrive late. This keeps their uses after the wait.
template <int Count> INLINE void have_arrived(float (&sums)[Count]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

}  // namespace oprt
