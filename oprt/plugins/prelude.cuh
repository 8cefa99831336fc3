// What authors expect of <stdint.h> and <math.h>, which NVRTC lacks.
#pragma once
#pragma nv_diag_suppress 47  // libcu++ defines some of the macros again.

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long long uint64_t;

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
