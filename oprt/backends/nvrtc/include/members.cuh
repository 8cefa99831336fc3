// Running one kernel for many sets of arguments in one launch. Each block works for one member.
// This comes before the kernel's own header, whose code then sees the member's grid as the launch's.
#pragma once
#include "elements.cuh"

namespace oprt {

struct GridIndex { uint32 x, y; };
__shared__ GridIndex blockIdx, gridDim;

template <int Operands, int Numbers, int Capacity> struct Members {
  void* operands[Capacity][Operands];  // Addresses, and then scalars.
  char* workspace;
  int64 is_dependent;
  int64 first_blocks[Capacity];  // An unused member's is past the end.
  struct { int64 width, height, workspace_offset, numbers[Numbers]; } fixed[Capacity];

  // Gives the block's member.
  INLINE int enter() const {
    int member = 0;
#pragma unroll
    for (int step = 64; step; step /= 2)
      if (member + step < Capacity && uint32(first_blocks[member + step]) <= ::blockIdx.x) member += step;
    if ((threadIdx.x | threadIdx.y) == 0) {
      const uint32 block = ::blockIdx.x - first_blocks[member];
      const uint32 width = fixed[member].width, height = fixed[member].height;
      const uint32 row = height > 1 ? block / width : 0;
      blockIdx = {block - row * width, row}, gridDim = {width, height};
    }
    __syncthreads();
    return member;
  }

  template <class T> INLINE T scalar(int member, int at) const {
    const void* bits = operands[member][at];
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  template <class T> INLINE T* address(int member, int at) const { return static_cast<T*>(operands[member][at]); }
  INLINE int64* workspace_of(int member) const {
    return reinterpret_cast<int64*>(workspace + fixed[member].workspace_offset);
  }
};

}  // namespace oprt
