"""The few device functions that TIR cannot express alike on both generations. They head each translation unit.

float16 travels as `unsigned short`, because the float16 header of TVM 0.19 clashes with that of CUDA 12.8 and later.
"""

PRELUDE = r"""
#ifndef RELAYX_VECTORS
#define RELAYX_VECTORS
template <int lanes, class T> struct alignas(lanes * sizeof(T) < 16 ? lanes * sizeof(T) : 16) relayx_vector {
  T at[lanes];
};
template <int lanes, class T> __device__ __forceinline__ void relayx_load(T* to, const T* from) {
  relayx_vector<lanes, T> vector = *(const relayx_vector<lanes, T>*)from;
#pragma unroll
  for (int i = 0; i < lanes; ++i) to[i] = vector.at[i];
}
template <int lanes, class T> __device__ __forceinline__ void relayx_store(T* to, const T* from) {
  relayx_vector<lanes, T> vector;
#pragma unroll
  for (int i = 0; i < lanes; ++i) vector.at[i] = from[i];
  *(relayx_vector<lanes, T>*)to = vector;
}
#endif

#ifndef RELAYX_INSTRUCTIONS
#define RELAYX_INSTRUCTIONS
// Fast math, which TVM asks for, would make pow(-2, 5) NaN and sin(1e6) noise.
extern "C" __device__ float __nv_logf(float), __nv_sinf(float), __nv_cosf(float), __nv_powf(float, float);
#define logf __nv_logf
#define sinf __nv_sinf
#define cosf __nv_cosf
#define powf __nv_powf
#define __logf __nv_logf
#define __sinf __nv_sinf
#define __cosf __nv_cosf
// Unless told that one block will do, ptxas spills registers to fit one more. TVM 0.19 has no way to say so.
#undef __launch_bounds__
#define __launch_bounds__(threads) __attribute__((launch_bounds(threads, 1)))

__device__ __forceinline__ float relayx_from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
__device__ __forceinline__ unsigned short relayx_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
__device__ __forceinline__ unsigned relayx_to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// Starts a copy from global to shared memory, of zeros unless `inside`.
template <int lanes, class T> __device__ __forceinline__ void relayx_stage(T* to, const T* base, int at, bool inside) {
  const int bytes = lanes * sizeof(T);
  const T* from = base + (inside ? at : 0);
#if __CUDA_ARCH__ >= 800
  unsigned address = __cvta_generic_to_shared(to);
  if constexpr (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(inside ? 16 : 0)
                 : "memory");
  else if constexpr (bytes >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(bytes),
                 "r"(inside ? bytes : 0) : "memory");
  else
#endif
  {
    relayx_vector<lanes, T> vector = {};
    if (inside) vector = *(const relayx_vector<lanes, T>*)from;
    *(relayx_vector<lanes, T>*)to = vector;
  }
}
// Closes a group of copies.
__device__ __forceinline__ void relayx_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
// Waits for all of this thread's groups but the last `pending`.
template <int pending> __device__ __forceinline__ void relayx_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
#endif
}

// Lanes 8i to 8i + 7 each name a row of four words. Lane l receives word l % 4 of row l / 4 in to[i].
__device__ __forceinline__ void relayx_load_fragments(unsigned* to, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}
// A warp adds the product of 16 rows and 8 columns, each eight words deep, to its sums.
#define RELAYX_MMA(name, shape, type)                                                                          \
  __device__ __forceinline__ void name(float* c, const unsigned* a, unsigned b0, unsigned b1) {                \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                               \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                             \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                              \
  }
RELAYX_MMA(relayx_mma_f16, "m16n8k16", "f16")
RELAYX_MMA(relayx_mma_tf32, "m16n8k8", "tf32")
#endif
"""
