// The intrinsics that the kernels use. Reading all the others takes gcc 12 most of a second for each kernel.
#if defined(__clang__) || __GNUC__ != 12
#include_next <immintrin.h>
#elif !defined(_IMMINTRIN_H_INCLUDED)
#define _IMMINTRIN_H_INCLUDED
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#include <f16cintrin.h>
#ifdef __AVX512F__
#include <avx512fintrin.h>
typedef unsigned __mmask32;
#include <avx512bwintrin.h>
#include <avx512vbmiintrin.h>
#include <avx512vnniintrin.h>
#endif
#endif
