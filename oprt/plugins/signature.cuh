// Spells a kernel's parameters as text, two letters each, which the host finds in the machine code.
#pragma once

struct __half;
struct __nv_bfloat16;

namespace oprt_signature {

// The letters are those of Python's struct module, with E for bfloat16 and * for any other type.
template <class T> constexpr char letter = '*';
template <> constexpr char letter<bool> = '?';
template <> constexpr char letter<int> = 'i';
template <> constexpr char letter<unsigned> = 'I';
template <> constexpr char letter<long> = 'q';
template <> constexpr char letter<long long> = 'q';
template <> constexpr char letter<unsigned long> = 'Q';
template <> constexpr char letter<unsigned long long> = 'Q';
template <> constexpr char letter<__half> = 'e';
template <> constexpr char letter<__nv_bfloat16> = 'E';
template <> constexpr char letter<float> = 'f';
template <> constexpr char letter<double> = 'd';

// Passed by Value, or a pointer that is Read or may be Written.
template <class T> struct Parameter { char kind = 'V', type = letter<T>; };
template <class T> struct Parameter<T*> { char kind = 'W', type = letter<T>; };
template <class T> struct Parameter<const T*> { char kind = 'R', type = letter<T>; };
template <class T> struct Parameter<T* __restrict__> : Parameter<T*> {};

template <class Function> struct Text;
template <class... P> struct Text<void(P...)> {
  char opening[8] = "<oprt:>";
  char kinds[sizeof...(P) + 1] = {Parameter<P>{}.kind..., ':'};
  char types[sizeof...(P) + 1] = {Parameter<P>{}.type..., ';'};
};

}  // namespace oprt_signature
