// What every kernel may use. A vector has WIDTH lanes.
//
// Mesa 25.0 miscompiles two things. So never copy, pass or return a LANES union: use its `all`. And
// never assign whole structs to the elements of an array, which may all get the last one's value.

// Mesa inlines every call anyway, and always_inline exposes more kernels to those faults.
#ifdef RUSTICL
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#ifdef HALF
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#define UNROLLED _Pragma("unroll")
#define FOR_EACH(index, count) UNROLLED for (int index = 0; index < (count); index++)
#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)

#if WIDTH == 1
#define VECTOR(type) type
#else
#define VECTOR(type) JOIN(type, WIDTH)
#endif
#define CONVERT(type, vector) JOIN(convert_, VECTOR(type))(vector)
#define LANES(type) union { VECTOR(type) all; type at[WIDTH]; }

// A GPU moves a vector in one instruction only if it knows it to be aligned, so vectors of 4 are.
// Longer ones are for CPUs, and may lie anywhere.
#if WIDTH <= 4
#define LOAD(type, address) (*(global const VECTOR(type) *)(address))
#define STORE(type, address, vector) (*(global VECTOR(type) *)(address) = (vector))
#else
#define LOAD(type, address) JOIN(vload, WIDTH)(0, address)
#define STORE(type, address, vector) JOIN(vstore, WIDTH)(vector, 0, address)
#endif

typedef struct { uint value, multiplier, shift; } Divisor;

// Splits the fastest axis off an index below 2^31: returns the remainder, and leaves the quotient.
INLINE int split(uint *index, Divisor side) {
    const uint quotient = (mul_hi(*index, side.multiplier) + *index) >> side.shift;
    const uint remainder = *index - quotient * side.value;
    *index = quotient;
    return remainder;
}

INLINE float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

INLINE ushort to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}
