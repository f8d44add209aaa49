// The part of Metal's standard library that the kernels use, for both the type check (C++ for
// OpenCL, which has address spaces) and the runs (C++, with host.cpp behind it).
//
// It is no more lenient than Metal. `min(int, uint)` is ambiguous, a SIMD operation takes no 64-bit
// type, and what is not declared here is an error until someone looks it up in Metal's
// specification and adds it.

#ifdef __OPENCL_CPP_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define constant __constant
#define threadgroup __local
#define thread __private
#define METAL_FUNC inline __attribute__((always_inline))
#define RIG_LINE 0
#else
#define device
#define constant
#define threadgroup
#define thread
#define METAL_FUNC inline
#define RIG_LINE __builtin_LINE()
typedef _Float16 half;
#endif

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef half float16_t;

#ifdef __OPENCL_CPP_VERSION__
typedef uint uint2 __attribute__((ext_vector_type(2)));
typedef uint uint3 __attribute__((ext_vector_type(3)));
#else
struct uint2 {
  uint x, y;
};
struct uint3 {
  uint x, y, z;
};
#endif

#include "host.h"

template <typename To, typename From>
inline To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type between sizes");
  return __builtin_bit_cast(To, from);
}

#define RIG_MIN_MAX(T)                             \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return a < b ? b : a; }
RIG_MIN_MAX(short) RIG_MIN_MAX(ushort) RIG_MIN_MAX(int) RIG_MIN_MAX(uint)
RIG_MIN_MAX(long) RIG_MIN_MAX(ulong) RIG_MIN_MAX(float)

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmin(float a, float b) { return __builtin_fminf(a, b); }
inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
inline float floor(float a) { return __builtin_floorf(a); }
inline float rint(float a) { return __builtin_rintf(a); }
inline float sqrt(float a) { return __builtin_sqrtf(a); }
inline float exp(float a) { return __builtin_expf(a); }
inline uint ctz(uint a) { return a ? uint(__builtin_ctz(a)) : 32u; }

enum class mem_flags { mem_threadgroup };
inline void threadgroup_barrier(mem_flags, int line = RIG_LINE) { rig_barrier(line); }

#define RIG_SIMD(name, operation)                                                     \
  template <typename T>                                                               \
  inline T name(T value, int line = RIG_LINE) {                                       \
    static_assert(sizeof(T) <= 4, #name " takes no 64-bit type");                     \
    static_assert(__is_same(T, uint) || __is_same(T, int), "the rig has only these"); \
    return T(rig_simd(operation, long(value), line));                                 \
  }
RIG_SIMD(simd_sum, RIG_SUM)
RIG_SIMD(simd_min, RIG_MIN)
RIG_SIMD(simd_max, RIG_MAX)
RIG_SIMD(simd_prefix_exclusive_sum, RIG_PREFIX)

inline float simd_shuffle_xor(float value, ushort mask, int line = RIG_LINE) {
  return as_type<float>(uint(rig_simd(RIG_XOR, long(mask) << 32 | as_type<uint>(value), line)));
}

// Metal lets each lane name another. The rig asks that they all name the same.
inline float simd_shuffle(float value, ushort lane, int line = RIG_LINE) {
  return as_type<float>(uint(rig_simd(RIG_PICK, long(lane) << 32 | as_type<uint>(value), line)));
}

enum memory_order { memory_order_relaxed };
#define RIG_ATOMIC(A, T)                                                                          \
  struct A {                                                                                      \
    T value;                                                                                      \
  };                                                                                              \
  inline T atomic_load_explicit(threadgroup A* a, memory_order) {                                 \
    return __atomic_load_n(&a->value, __ATOMIC_RELAXED);                                          \
  }                                                                                               \
  inline void atomic_store_explicit(threadgroup A* a, T value, memory_order) {                    \
    __atomic_store_n(&a->value, value, __ATOMIC_RELAXED);                                         \
  }                                                                                               \
  inline T atomic_exchange_explicit(threadgroup A* a, T value, memory_order) {                    \
    return __atomic_exchange_n(&a->value, value, __ATOMIC_RELAXED);                               \
  }                                                                                               \
  inline T atomic_fetch_add_explicit(threadgroup A* a, T value, memory_order) {                   \
    return __atomic_fetch_add(&a->value, value, __ATOMIC_RELAXED);                                \
  }
#define atomic_uint rig_atomic_uint  // OpenCL has types of these names
#define atomic_int rig_atomic_int
RIG_ATOMIC(atomic_uint, uint)
RIG_ATOMIC(atomic_int, int)
