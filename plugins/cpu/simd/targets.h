// Include before any Highway header. Each target multiplies build time, so only those that matter
// are compiled: AVX-512, AVX2 and the SSE2 baseline on x86, NEON on Arm.
#pragma once

#define HWY_DISABLED_TARGETS                                                                    \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON | \
   HWY_NEON_BF16 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
