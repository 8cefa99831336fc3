// Element types, and moving several of them in one access. No toolkit header is needed.
#pragma once

#define INLINE __forceinline__
#define INLINE_LAMBDA __attribute__((always_inline))

namespace oprt {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

// The 16-bit floats are storage only: arithmetic happens in float32.
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };

template <class T> struct Arithmetic { using Type = T; };
template <> struct Arithmetic<float16> { using Type = float; };
template <> struct Arithmetic<bfloat16> { using Type = float; };
template <> struct Arithmetic<uint8> { using Type = int32; };
template <class T> using Computed = typename Arithmetic<T>::Type;

template <class T> constexpr bool is_half = sizeof(T) == 2 && sizeof(Computed<T>) == 4;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// On Hopper a kernel may start before the one ahead of it has ended, which hides the launch. It must
// call this before it touches global memory.
INLINE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
INLINE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds two floats with one instruction. Converting them singly takes a much slower unit.
template <class T> uint32 narrow_pair(float low, float high);
template <> INLINE uint32 narrow_pair<float16>(float low, float high) {
  uint32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <> INLINE uint32 narrow_pair<bfloat16>(float low, float high) {
  uint32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T> INLINE T narrow(Computed<T> x) {
  if constexpr (is_half<T>) return T{uint16(narrow_pair<T>(x, 0.f))};
  else return x;
}

template <class T> constexpr bool is_byte = is_same<T, bool> || is_same<T, uint8>;

// `Width` neighbouring elements, which load or store as one access.
template <class T, int Width, int PerWord = sizeof(T) * Width % 4 ? 1 : is_half<T> ? 2 : is_byte<T> ? 4 : 1>
struct alignas(sizeof(T) * Width) Pack {
  T elements[Width];

  INLINE Computed<T> operator[](int lane) const { return widen(elements[lane]); }
  INLINE void fill(const Computed<T> (&values)[Width]) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) elements[lane] = narrow<T>(values[lane]);
  }
  INLINE void assemble(const T (&parts)[Width]) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) elements[lane] = parts[lane];
  }
};

// Kept as whole words, so that a pack held across a reduction takes half the registers.
template <class T, int Width> struct alignas(2 * Width) Pack<T, Width, 2> {
  uint32 pairs[Width / 2];

  INLINE float operator[](int lane) const {
    const uint32 pair = pairs[lane / 2];
    if constexpr (is_same<T, bfloat16>)
      return __uint_as_float(lane % 2 ? pair & 0xffff0000 : pair << 16);
    else
      return widen(T{uint16(lane % 2 ? pair >> 16 : pair)});
  }
  INLINE void fill(const float (&values)[Width]) {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) pairs[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  INLINE void assemble(const T (&parts)[Width]) {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) pairs[i] = parts[2 * i].bits | parts[2 * i + 1].bits << 16;
  }
};

template <class T, int Width> struct alignas(Width) Pack<T, Width, 4> {
  uint32 quads[Width / 4];

  INLINE Computed<T> operator[](int lane) const {
    if constexpr (is_same<T, bool>) return quads[lane / 4] >> lane % 4 * 8 & 0xff;
    else return __byte_perm(quads[lane / 4], 0, 0x4440 + lane % 4);
  }
  template <class Byte> INLINE void fill(const Byte (&values)[Width]) {
#pragma unroll
    for (int i = 0; i < Width; i += 4)
      quads[i / 4] = values[i] | values[i + 1] << 8 | values[i + 2] << 16 | values[i + 3] << 24;
  }
  INLINE void assemble(const T (&parts)[Width]) { fill(parts); }
};

// The machine type of one access. Copying a struct would let the compiler split it up.
template <int Bytes> struct Access;
template <> struct Access<1> { using Type = uint8; };
template <> struct Access<2> { using Type = uint16; };
template <> struct Access<4> { using Type = uint32; };
template <> struct Access<8> { using Type = uint2; };
template <> struct Access<16> { using Type = uint4; };
template <> struct Access<32> { struct Type { uint4 low, high; }; };

template <class Whole> INLINE Whole load(const void* address) {
  const auto bits = *static_cast<const typename Access<sizeof(Whole)>::Type*>(address);
  Whole whole;
  memcpy(&whole, &bits, sizeof(Whole));
  return whole;
}

INLINE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class Whole> INLINE void store(void* address, const Whole& whole) {
  typename Access<sizeof(Whole)>::Type bits;
  memcpy(&bits, &whole, sizeof(Whole));
  *static_cast<decltype(bits)*>(address) = bits;
}

}  // namespace oprt
