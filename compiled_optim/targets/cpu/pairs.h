// Loads and stores of a round's two vectors, where all operands are bf16 or int16.
// AVX2 is slow to widen and narrow across a register, so there one vector takes the even elements, and one the odd.
namespace many {
#if REGISTER_BYTES == 32 && LANES == 8
const int LANE_STEP = 2, PART_STEP = 1;
typedef int16_t Shorts __attribute__((vector_size(32)));
typedef uint16_t Halves __attribute__((vector_size(32)));

template <class T> INLINE Ints load_part(const T* source, int part) {
  const Bits raised = load<Bits>(source) << (part ? 0 : 16);
  return T(-1) < 0 ? (Ints)raised >> 16 : (Ints)(raised >> 16);
}

// The lower half of each lane of `low` with the upper half of `high`.
INLINE Shorts blend(Bits low, Bits high) {
  asm("vpblendw $0xaa, %2, %1, %0" : "=x"(low) : "x"(low), "x"(high));
  return (Shorts)low;
}

template <class T> INLINE void store_parts(T* target, Ints a, Ints b) { store(target, blend((Bits)a, (Bits)b << 16)); }

INLINE bool any_nan(Floats a, Floats b) {
  Floats unordered;
  asm("vcmpunordps %2, %1, %0" : "=x"(unordered) : "x"(a), "x"(b));
  return __builtin_expect(__builtin_ia32_movmskps256(unordered), 0);
}

// `a` and `b` are the upper halves of their bits, except where their originals are NaN.
INLINE void store_parts(int16_t* target, Ints a, Ints b, Ints a_bits, Ints b_bits, Floats a_original, Floats b_original) {
  if (any_nan(a_original, b_original)) return store_parts(target, a, b);
  store(target, blend((Bits)a_bits >> 16, (Bits)b_bits));
}

INLINE void store_parts(uint16_t* target, Floats a, Floats b) {
  if (any_nan(a, b)) return store_parts(target, to_bfloat16(a), to_bfloat16(b));
  // Without a NaN, both are rounded at once. The top bit of `rest` rounds up; an even value's tie loses it.
  Shorts kept = blend((Bits)a >> 16, (Bits)b), rest = blend((Bits)a, (Bits)b << 16);
  asm("vpsubusw %1, %0, %0" : "+x"(rest) : "x"(~kept & 1));
  store(target, (Halves)kept - (Halves)(rest >> 15));
}
#else
const int LANE_STEP = 1, PART_STEP = LANES;
template <class T> INLINE Ints load_part(const T* source, int part) { return load_ints(source + part * LANES); }
template <class T> INLINE void store_parts(T* target, Ints a, Ints b) { store_ints(target, a); store_ints(target + LANES, b); }
INLINE void store_parts(int16_t* target, Ints a, Ints b, Ints, Ints, Floats, Floats) { store_parts(target, a, b); }
INLINE void store_parts(uint16_t* target, Floats a, Floats b) { store_ints(target, to_bfloat16(a)); store_ints(target + LANES, to_bfloat16(b)); }
#endif
}
