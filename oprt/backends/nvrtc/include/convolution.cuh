// A convolution as an implicit matmul: the rows are the result's pixels, and the columns its channels.
//
// k runs over the filter's taps, and within each over the input's channels, 64 at a time. For each
// step TMA gathers the pixels under that tap, with zeros for the padding and past the last channel.
// The filters are a stack of matrices, one for each tap. Everything else is the matmul's.
#pragma once
#include "matmul.cuh"
#include "operands.cuh"

namespace oprt {

struct Slide { int stride, before, dilation, extent; };

// A gradient for the data takes the filters' taps in reverse.
template <class Tiling, int Rank, bool IsMirrored> struct Im2col : Tiling {
  Space<int, 1 + Rank> pixels;  // The image, and then the result's axes.
  int taps, channels;
  Slide slides[Rank];

  template <class Ring> INLINE void load(const TensorMap* maps, Corner tile, Ring& ring) const {
    constexpr int sharers = Tiling::blocks_across;
    const int half = blockIdx.x % sharers * (32 * Tiling::bands);
    const auto pixel = pixels[tile.row + half];
    int corner[Rank], offset[Rank] = {};
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis)
      corner[axis] = pixel.along[1 + axis] * slides[axis].stride - slides[axis].before;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap, advance(offset)) {
#pragma unroll 1
      for (int channel = 0; channel < channels; channel += BOX_WIDTH, ring.advance()) {
        ring.await_room();
        ring.full().arrive_expecting(Tiling::stage_bytes);
        maps[0].load_im2col<sharers == 2>(
            pixel.along[0], corner, offset, channel, ring.stage() + half * BOX_ROW_BYTES, ring.full());
        Tiling::load_b(maps, tile, channel, ring.stage(), ring.full(), this->sizes.n - 1,
                       IsMirrored ? taps - 1 - tap : tap);
      }
    }
  }

  // To the next tap, in row-major order.
  INLINE void advance(int (&offset)[Rank]) const {
#pragma unroll
    for (int axis = Rank - 1; axis >= 0; --axis) {
      if ((offset[axis] += slides[axis].dilation) < slides[axis].extent) return;
      offset[axis] = 0;
    }
  }
};

// In place of a stride, for rows that are evenly spaced only within each run, as an NCHW image's are.
struct Runs {
  Space<int, 2> rows;
  int64 between, within;

  friend INLINE int64 operator*(int row, const Runs& runs) {
    const auto [run, place] = runs.rows[row].along;
    return run * runs.between + place * runs.within;
  }
};

}  // namespace oprt
