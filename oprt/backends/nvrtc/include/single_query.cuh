// Attention of one query over the keys in use, as in decoding. A block serves one head.
//
// A team of `Lanes` threads reads a key and its value, 16 bytes each. Every team keeps a softmax of
// its own keys, relative to its greatest score so far, and these are joined at the end.
#pragma once
#include "reduce.cuh"

namespace oprt {

// An array of [batch, heads, rows, width], by its strides. Its rows are contiguous.
template <class T> struct Heads {
  T* base;
  int64 per_item, per_head, per_row;

  INLINE T* at(int item, int head) const { return base + item * per_item + head * per_head; }
};

struct Sizes { int64 heads, sharing, window, key_width, value_width; };

INLINE float weight_of(float score, float peak) { return exp2f((score - peak) * LOG2_E); }

template <class T, int Lanes>
INLINE void attend(Heads<T> q, Heads<T> k, Heads<T> v, Heads<int32> lengths, Heads<T> result,
                   Heads<float> logsumexp, Sizes sizes, float scale) {
  constexpr int WARPS = 8, TEAMS = 32 * WARPS / Lanes, DEPTH = 8, WIDTH = 16 / sizeof(T);
  using Part = Pack<T, WIDTH>;
  const int item = blockIdx.x / int(sizes.heads), head = blockIdx.x % int(sizes.heads);
  const int group = head / int(sizes.sharing), start = threadIdx.x % Lanes * WIDTH;
  const int end = *lengths.at(item, 0), team = threadIdx.x / Lanes;
  const bool has_key = start < sizes.key_width, has_value = start < sizes.value_width;
  const Part query = has_key ? load<Part>(q.at(item, head) + start) : Part{};

  float peak = -0x1.fffffep127f, total = 0, sums[WIDTH] = {};  // Finite, so that -inf weighs 0.
  for (int first = max(end - int(sizes.window), 0); first < end; first += DEPTH * TEAMS) {
    const T* key = k.at(item, group) + (first + team) * k.per_row + start;
    const T* value = v.at(item, group) + (first + team) * v.per_row + start;
    const auto is_used = [&](int step) { return first + step * TEAMS + team < end; };
    Part keys[DEPTH] = {}, values[DEPTH] = {};
#pragma unroll
    for (int step = 0; step < DEPTH; ++step, key += TEAMS * k.per_row, value += TEAMS * v.per_row) {
      if (is_used(step) && has_value) prefetch_to_l2(value);  // The compiler puts some loads off.
      if (is_used(step) && has_key) keys[step] = load<Part>(key);
      if (is_used(step) && has_value) values[step] = load<Part>(value);
    }
    float scores[DEPTH];
    const float old_peak = peak;
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
      float dot = 0;
      for (int i = 0; i < WIDTH; ++i) dot = fmaf(query[i], keys[step][i], dot);
      dot = join_lanes<ReduceSum, Lanes>(dot);
      scores[step] = is_used(step) ? dot * scale : __uint_as_float(0xff800000);
      peak = maximum(peak, scores[step]);
    }
    const float decay = weight_of(old_peak, peak);
    total *= decay;
    for (float& sum : sums) sum *= decay;
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) {
      const float weight = weight_of(scores[step], peak);
      total += weight;
      for (int i = 0; i < WIDTH; ++i) sums[i] = fmaf(weight, values[step][i], sums[i]);
    }
  }

  // The teams of a warp are joined by shuffles, and the warps through shared memory.
  __shared__ float peaks[WARPS], totals[WARPS], parts[WARPS][Lanes * WIDTH];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const float warp_peak = join_lanes<ReduceMax, 32>(peak), share = weight_of(peak, warp_peak);
  const auto over_teams = [&](float x) {
    x *= share;
    for (int distance = Lanes; distance < 32; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
    return x;
  };
  total = over_teams(total);
  for (float& sum : sums) sum = over_teams(sum);
  if (lane == 0) peaks[warp] = warp_peak, totals[warp] = total;
  if (lane < Lanes)
    for (int i = 0; i < WIDTH; ++i) parts[warp][start + i] = sums[i];
  __syncthreads();

  if (32 * warp >= sizes.value_width) return;
  peak = join_lanes<ReduceMax, WARPS>(peaks[lane % WARPS]);
  const float warp_share = weight_of(peaks[lane % WARPS], peak);
  total = join_lanes<ReduceSum, WARPS>(totals[lane % WARPS] * warp_share);
  float sum = 0;
#pragma unroll
  for (int from = 0; from < WARPS; ++from)
    sum = fmaf(__shfl_sync(~0u, warp_share, from), parts[from][threadIdx.x % (Lanes * WIDTH)], sum);
  if (result.base && threadIdx.x < sizes.value_width)  // A query with no key gives zeros.
    result.at(item, head)[threadIdx.x] = narrow<T>(total == 0 ? sum : sum / total);
  if (logsumexp.base && threadIdx.x == 0) *logsumexp.at(item, head) = peak + logf(total);
}

}  // namespace oprt
