// Instructions that TVM has no spelling for.
#include <stdint.h>
#define uint unsigned
#define ushort unsigned short
#define uchar unsigned char
#define INLINE static __device__ __forceinline__
extern __shared__ __align__(16) char shared_bytes[];

INLINE void *shared_memory(int offset) { return shared_bytes + offset; }
INLINE unsigned in_shared(void *pointer) { return __cvta_generic_to_shared(pointer); }
template <class T> INLINE T load(const void *from) { return *(const T *)from; }
template <class T> INLINE T load_read_only(const void *from) { return __ldg((const T *)from); }
template <class T> INLINE T load_once(const void *from) { return load_read_only<T>(from); }
template <class T> INLINE T load_fresh(const void *from) { return __ldcg((const T *)from); }
template <class T> INLINE void store(void *to, T value) { *(T *)to = value; }
// Hides a value's origin, so that what is derived from it is redone instead of held in registers.
template <class T> INLINE T opaque(T word) { asm volatile("" : "+r"(word)); return word; }
INLINE int64_t opaque(int64_t words) { asm volatile("" : "+l"(words)); return words; }

INLINE float from_float16(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}
INLINE unsigned to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
INLINE float from_bfloat16(unsigned bits) { return __uint_as_float(bits << 16); }
INLINE float rough_exp(float x) {  // raised by 16 binades, since the instruction drops subnormals
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(fmaf(x, 1.44269504f, 16)));
  return x * 0x1p-16f;
}
INLINE float flushed_product(float a, float b) {
  asm("mul.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <class T> INLINE T max_or_nan(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T min_or_nan(T a, T b) { return a < b || a != a ? a : b; }

#if __CUDA_ARCH__ >= 800
#define BINARY(type, name, instruction, kind) \
  INLINE type name(float a, float b) { \
    type result; \
    asm(instruction " %0, %2, %1;" : kind(result) : "f"(a), "f"(b)); \
    return result; \
  }
BINARY(float, max_or_nan, "max.NaN.f32", "=f")
BINARY(float, min_or_nan, "min.NaN.f32", "=f")
BINARY(unsigned, to_two_float16, "cvt.rn.f16x2.f32", "=r")
BINARY(unsigned, to_two_bfloat16, "cvt.rn.bf16x2.f32", "=r")
INLINE unsigned to_bfloat16(float value) { return to_two_bfloat16(value, 0); }
INLINE void start_copy(void *to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :: "r"(in_shared(to)), "l"(from) : "memory");
}
template <> __device__ __forceinline__ uint4 load_once<uint4>(const void *from) {
  uint4 v;
  asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#else
INLINE unsigned to_bfloat16(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE unsigned to_two_float16(float a, float b) { return to_float16(a) | to_float16(b) << 16; }
INLINE unsigned to_two_bfloat16(float a, float b) { return to_bfloat16(a) | to_bfloat16(b) << 16; }
INLINE void start_copy(void *to, const void *from) { store(to, load_read_only<uint4>(from)); }
INLINE void finish_copies() {}
#endif

#if __CUDA_ARCH__ >= 900
INLINE void cluster_announce() { asm volatile("barrier.cluster.arrive.relaxed;"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}
// A mailbox counts the bytes that other blocks send. Unlike a barrier, it needs no memory fence.
INLINE void open_mailbox(void *box) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               :: "r"(in_shared(box)) : "memory");
}
INLINE unsigned in_block(void *shared, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(in_shared(shared)), "r"(rank));
  return address;
}
#define SEND(type, bits, kind) \
  INLINE void send(void *to, type value, void *box, int rank) { \
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes." bits " [%0], %1, [%2];" \
                 :: "r"(in_block(to, rank)), kind(value), "r"(in_block(box, rank)) : "memory"); \
  }
SEND(int, "b32", "r") SEND(float, "f32", "f") SEND(int64_t, "b64", "l") SEND(double, "f64", "d")
INLINE void receive(void *box, int bytes) {
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 :: "r"(in_shared(box)), "r"(bytes) : "memory");
  for (int full = 0; !full;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0;"
                 "selp.b32 %0, 1, 0, p; }" : "=r"(full) : "r"(in_shared(box)) : "memory");
}
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void wait_for_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#endif

