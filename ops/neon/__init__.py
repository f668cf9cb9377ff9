"""The SIMD backend: Neon on Arm, AVX2 or AVX-512 on x86, from one source."""
