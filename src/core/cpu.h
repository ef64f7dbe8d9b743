#pragma once

namespace xfer::impl {

/// One turn of a spin loop.
inline void relax_cpu() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

#ifdef __x86_64__
/// Whether a CPU with AVX-512 also has VBMI.
inline bool has_byte_permutes() {
  static const bool kHasVbmi = [] {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512vbmi") != 0;
  }();
  return kHasVbmi;
}
#endif

/// Whether non-temporal stores are slower on this CPU than cached stores with prefetching. A
/// Skylake Xeon writes 5 GB/s against 9. Cascade Lake and Cooper Lake share its core and mesh.
inline bool has_slow_streaming_stores() {
#ifdef __x86_64__
  static const bool kHasSkylakeCore = [] {
    __builtin_cpu_init();
    return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
           __builtin_cpu_is("cooperlake");
  }();
  return kHasSkylakeCore;
#else
  return false;
#endif
}

}  // namespace xfer::impl
