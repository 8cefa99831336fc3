"""Elu as a one-file CUDA plugin.

oprt check Elu --plugin examples/elu_plugin.py --backend mine
oprt bench Elu --plugin examples/elu_plugin.py
"""

import oprt

SOURCE = """
template <class T> __global__ void elu(const T* x, T* y, long long count, float alpha) {
  constexpr int width = 16 / sizeof(T);
  const long long first = (blockIdx.x * 128ll + threadIdx.x) * width;
  const auto formula = [&](float v) { return T(v >= 0 ? v : alpha * expm1f(v)); };
  if (first + width <= count) {
    alignas(16) T pack[width];
    *reinterpret_cast<uint4*>(pack) = *reinterpret_cast<const uint4*>(x + first);
    for (T& element : pack) element = formula(element);
    *reinterpret_cast<uint4*>(y + first) = *reinterpret_cast<uint4*>(pack);
  } else {
    for (long long at = first; at < count; ++at) y[at] = formula(x[at]);
  }
}
"""
kernel = oprt.CudaKernel(SOURCE, "elu")


@oprt.register_kernel(
    "Elu", backend="mine", dtypes=["float16", "bfloat16", "float32"], contiguous=True
)
def elu(x, y, *, stream, alpha):
    count = x.size
    blocks = -(-count * x.dtype.itemsize // (128 * 16))
    kernel(blocks, 128, x, y, count, alpha, stream=stream)
