// Unsigned integers that order as the elements of a sort do: NaN is largest, and -0.0 equals 0.0.
#pragma once
#include "maths.cuh"

namespace oprt {

template <class T> struct KeyOf { using Type = uint32; };
template <> struct KeyOf<int64> { using Type = uint64; };
template <> struct KeyOf<float64> { using Type = uint64; };

template <class T> struct SortKeys {
  using Key = typename KeyOf<T>::Type;
  static constexpr int FRACTION = is_same<T, bfloat16> ? 7 : sizeof(T) == 2 ? 10 : sizeof(T) == 4 ? 23 : 52;
  static constexpr Key SIGN = Key(1) << (8 * sizeof(T) - 1), OF_NAN = SIGN + (SIGN - 1);

  int64 flipped;  // The bits to invert: an integer's sign, and all of them for a descending order.

  INLINE Key key(T x) const {
    if constexpr (is_floating<Computed<T>>) {
      constexpr Key INFINITE = SIGN - (Key(1) << FRACTION);
      Key bits = 0;
      memcpy(&bits, &x, sizeof x);
      const Key magnitude = bits & (SIGN - 1);
      return (magnitude > INFINITE ? OF_NAN : bits & SIGN ? SIGN - magnitude : SIGN + magnitude) ^ Key(flipped);
    } else {
      return Key(x) ^ Key(flipped);
    }
  }

  // Whether only one element has this key, which `element` then gives.
  INLINE bool is_reversible(Key key) const {
    key ^= Key(flipped);
    return !is_floating<Computed<T>> || (key != SIGN && key != OF_NAN);
  }

  INLINE T element(Key key) const {
    key ^= Key(flipped);
    if constexpr (is_floating<Computed<T>>) {
      const Key bits = key >= SIGN ? key - SIGN : SIGN | (SIGN - key);
      T x;
      memcpy(&x, &bits, sizeof x);
      return x;
    } else {
      return T(key);
    }
  }
};

}  // namespace oprt
