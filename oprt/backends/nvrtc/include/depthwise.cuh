// A depthwise convolution and its gradients, on channels-last images.
//
// A thread takes a few channels of one tile of pixels, and keeps the tile and the filters in
// registers. The window that the tile reaches streams past, a row at a time. Neighbouring threads
// have neighbouring channels, and the L1 cache serves what their windows share.
#pragma once
#include "maths.cuh"
#include "operands.cuh"

namespace oprt {

constexpr int DEPTHWISE_THREADS = 128;

// One axis of a tile of results. When transposed, `Stride` divides `Tile`.
template <int Kernel, int Stride, int Before, int Tile, bool Transposed> struct Slide {
  static constexpr int KERNEL = Kernel, TILE = Tile;
  static constexpr int OFFSET = Transposed ? (Before - Kernel + 1) / Stride : -Before;
  static constexpr int WINDOW = Transposed ? (Tile - 1 + Before) / Stride - OFFSET + 1 : (Tile - 1) * Stride + Kernel;

  static INLINE int window_start(int tile) { return tile * (Transposed ? Tile / Stride : Tile * Stride) + OFFSET; }
  // The tap between a place in the tile and one in its window, or -1.
  static INLINE int tap(int own, int other) {
    const int at = Transposed ? own + Before - (OFFSET + other) * Stride : other - own * Stride;
    return at < Kernel ? max(at, -1) : -1;
  }
  // The position that a result reads through a tap. It is negative if there is none.
  static INLINE int source(int own, int tap) {
    if constexpr (!Transposed) return own * Stride + tap - Before;
    return (own + Before - tap) % Stride ? -1 : (own + Before - tap) / Stride;
  }
};

struct Extent { int planes, rows, columns; };

// Images have planes, rows and columns. A tile lies in one plane. With the number of channels
// fixed, a row's loads differ only in their instructions' offsets.
template <class T, int C, int Width, class Planes, class Rows, class Columns> struct Depthwise {
  using Channels = Pack<T, Width>;
  using Tile = float[Rows::TILE][Columns::TILE][Width];
  using Filter = float[Rows::KERNEL][Columns::KERNEL][Width];
  static constexpr int TAPS = Rows::KERNEL * Columns::KERNEL;

  // Of a thread's work. Its row and its column count tiles.
  struct Place { int image, plane, row, column, channel; };

  // A tile's pixels, as a `Space` for the epilogue's operands.
  struct Pixels {
    using Index = int;
    Place tile;
    int row;

    INLINE Point<int, 5> operator[](int column) const {
      return {tile.image, tile.plane, tile.row * Rows::TILE + row, tile.column * Columns::TILE + column, tile.channel};
    }
  };

  Space<int, 4> tiles;
  Extent sources, results;

  // `filters` lie with their channels innermost. The formula is given each sum, and the operands.
  template <class Formula, class... Operands>
  INLINE void convolve(const T* images, const T* filters, Formula formula, Operands... operands) const {
    const uint32 thread = uint32(thread_in_grid()), tile = thread / (C / Width);
    if (tile >= tiles.count()) return;
    const Place at = place(tile, thread % (C / Width) * Width);
    Tile sums = {};
#pragma unroll 1
    for (int tap = 0; tap < Planes::KERNEL; ++tap) {
      Filter filter;
      const T* own = filters + tap * TAPS * C + at.channel;
#pragma unroll
      for (int row = 0; row < Rows::KERNEL; ++row) read_row(own + row * Columns::KERNEL * C, ~uint64(0), filter[row]);
      for_each_term(images, at, tap, sums, filter, [](float x, float& sum, float w) { sum = fmaf(x, w, sum); });
    }
#pragma unroll
    for (int row = 0; row < Rows::TILE; ++row) {
      const Pixels pixels{at, row};
#pragma unroll
      for (int column = 0; column < Columns::TILE; ++column)
        if (has_result(at, row, column)) (operands.read(column, pixels, column), ...);
#pragma unroll
      for (int column = 0; column < Columns::TILE; ++column) {
#pragma unroll
        for (int lane = 0; lane < Width; ++lane) formula(0, sums[row][column][lane], operands.lane(column, lane)...);
        if (has_result(at, row, column)) (operands.write(pixels, column), ...);
      }
    }
  }

  // Each row of blocks sums its share of the tiles, into partials[blockIdx.y][taps][channels].
  INLINE void filter_gradient(const T* images, const T* gradients, float* partials) const {
    const int tap = blockIdx.x % Planes::KERNEL;
    const int channel = (blockIdx.x / Planes::KERNEL * blockDim.x + threadIdx.x) * Width;
    const int end = channel < C ? tiles.count() : 0;
    Filter sums = {};
#pragma unroll 1
    for (int tile = blockIdx.y * blockDim.y + threadIdx.y; tile < end; tile += gridDim.y * blockDim.y) {
      const Place at = place(tile, channel);
      Window<Columns::TILE> window(gradients, results, at, at.plane, at.row * Rows::TILE, at.column * Columns::TILE);
      Tile dy;
#pragma unroll
      for (int row = 0; row < Rows::TILE; ++row) window.read_next(dy[row]);
      for_each_term(images, at, tap, dy, sums, [](float x, float dy, float& sum) { sum = fmaf(x, dy, sum); });
    }
    partials += int64(blockIdx.y * Planes::KERNEL + tap) * TAPS * C + channel;
#pragma unroll
    for (int row = 0; row < Rows::KERNEL; ++row)
      sum_down_block(sums[row], [&](int column, int lane, float total) {
        if (channel < C) partials[(row * Columns::KERNEL + column) * C + lane] = total;
      });
  }

  // The sum of `count` partials, as row-major filters.
  INLINE void join_partials(const float* partials, int count, T* filters) const {
    const int at = blockIdx.x * blockDim.x + threadIdx.x, taps = Planes::KERNEL * TAPS, size = taps * C;
    float sum[1][1] = {};
#pragma unroll 8
    for (int part = threadIdx.y; part < count; part += blockDim.y)
      sum[0][0] += partials[int64(part) * size + min(at, size - 1)];
    sum_down_block(sum, [&](int, int, float total) {
      if (at < size) filters[at % C * taps + at / C] = narrow<T>(total);
    });
  }

 private:
  INLINE Place place(int tile, int channel) const {
    const auto [image, plane, row, column] = tiles[tile].along;
    return {image, plane, row, column, channel};
  }

  INLINE bool has_result(Place at, int row, int column) const {
    return (!row || at.row * Rows::TILE + row < results.rows) &&
           (!column || at.column * Columns::TILE + column < results.columns);
  }

  // The pixels whose bits are set. The others are 0.
  template <int Length> static INLINE void read_row(const T* start, uint64 present, float (&row)[Length][Width]) {
    Channels packs[Length] = {};
#pragma unroll
    for (int at = 0; at < Length; ++at)
      if (present >> at & 1) packs[at] = load<Channels>(start + at * C);
#pragma unroll
    for (int at = 0; at < Length * Width; ++at) row[at / Width][at % Width] = packs[at / Width][at % Width];
  }

  // Rows of `Length` pixels, which may overhang the image.
  template <int Length> struct Window {
    const T* start;
    uint64 present;
    int row;
    Extent sizes;

    INLINE Window(const T* images, Extent sizes, Place at, int plane, int top, int left) : row(top), sizes(sizes) {
      const int64 line = (at.image * sizes.planes + plane) * sizes.rows + top;
      start = images + (line * sizes.columns + left) * C + at.channel;
      const auto below = [](int end) { return (uint64(1) << min(max(end, 0), Length)) - 1; };
      present = below(sizes.columns - left) & ~below(-left);
    }
    INLINE void read_next(float (&values)[Length][Width]) {
      read_row(start, uint32(row++) < sizes.rows ? present : 0, values);
      start += sizes.columns * C;
    }
  };

  // Calls term(an element of the window, the tile's, the filter's) for each three that meet.
  template <class Term>
  INLINE void for_each_term(const T* images, Place at, int plane_tap, Tile& tile, Filter& filter, Term term) const {
    const int plane = Planes::source(at.plane, plane_tap);
    if (uint32(plane) >= sources.planes) return;
    const int top = Rows::window_start(at.row), left = Columns::window_start(at.column);
    Window<Columns::WINDOW> window(images, sources, at, plane, top, left);
#pragma unroll
    for (int i = 0; i < Rows::WINDOW; ++i) {
      float line[Columns::WINDOW][Width];
      window.read_next(line);
#pragma unroll
      for (int row = 0; row < Rows::TILE; ++row)
        if (const int tap = Rows::tap(row, i); tap >= 0) along_row(line, tile[row], filter[tap], term);
    }
  }

  template <class Term>
  static INLINE void along_row(float (*line)[Width], float (*tile)[Width], float (*filter)[Width], Term term) {
#pragma unroll
    for (int j = 0; j < Columns::WINDOW; ++j)
#pragma unroll
      for (int column = 0; column < Columns::TILE; ++column)
        if (const int tap = Columns::tap(column, j); tap >= 0)
#pragma unroll
          for (int lane = 0; lane < Width; ++lane) term(line[j][lane], tile[column][lane], filter[tap][lane]);
  }

  // Over threadIdx.y, in order. One of those threads calls emit(i, j, total) for each element.
  template <int M, int N, class Emit> static INLINE void sum_down_block(const float (&values)[M][N], Emit emit) {
    __shared__ float parts[M * N][DEPTHWISE_THREADS];
#pragma unroll
    for (int at = 0; at < M * N; ++at) parts[at][threadIdx.y * blockDim.x + threadIdx.x] = values[at / N][at % N];
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.y; at < M * N; at += blockDim.y) {
      float total = 0;
#pragma unroll 4
      for (int y = 0; y < blockDim.y; ++y) total += parts[at][y * blockDim.x + threadIdx.x];
      emit(at / N, at % N, total);
    }
    __syncthreads();
  }
};

}  // namespace oprt
