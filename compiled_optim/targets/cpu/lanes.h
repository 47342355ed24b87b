// Values of LANES elements, and their loads and stores. It is included once for scalars and once for vectors.
// The vectors are explicit, because compilers give up on vectorising a long loop of mixed widths without a word.
// On x86 and aarch64, single instructions stand in for the portable forms, which g++ 12 compiles lane by lane.
#define VECTOR_OF(T) T __attribute__((vector_size(LANES * sizeof(T))))
#define EACH_LANE for (int lane = 0; lane < LANES; ++lane)
#define MEMORY(T, pointer) (*(T(*)[LANES])(pointer))
#if defined(__AVX2__) && defined(__F16C__) && LANES > 1
#define X86 1
#else
#define X86 0
#endif
#if defined(__aarch64__) && defined(__AARCH64EL__) && LANES > 1
#define NEON 1
#else
#define NEON 0
#endif

typedef VECTOR_OF(float) Floats;
typedef VECTOR_OF(double) Doubles;
typedef VECTOR_OF(int32_t) Ints;  // Also masks: -1 is true.
typedef VECTOR_OF(int64_t) Longs;
typedef VECTOR_OF(uint32_t) Bits;

template <class To, class From> INLINE To convert(From x) { return __builtin_convertvector(x, To); }
#if X86 && LANES * 8 == REGISTER_BYTES
template <> inline Doubles convert(Floats x) { Doubles wide; asm("vcvtps2pd %1, %0" : "=v"(wide) : "v"(x)); return wide; }
#elif NEON && LANES == 2
template <> inline Doubles convert(Floats x) { Doubles wide; asm("fcvtl %0.2d, %1.2s" : "=w"(wide) : "w"(x)); return wide; }
#endif
// Subtracting zero keeps the sign of a zero.
template <class Vector, class T> INLINE Vector splat(T x) { return x - Vector{}; }
INLINE Ints lane_numbers() { Ints numbers; EACH_LANE numbers[lane] = lane; return numbers; }

INLINE Floats select(Ints mask, Floats a, Floats b) { return mask ? a : b; }
INLINE Ints select(Ints mask, Ints a, Ints b) { return mask ? a : b; }
INLINE Doubles select(Ints mask, Doubles a, Doubles b) { return convert<Longs>(mask) ? a : b; }
INLINE Ints mask_of(Ints mask) { return mask; }
INLINE Ints mask_of(Longs mask) { return convert<Ints>(mask); }

// As in torch, a NaN on either side wins.
template <class V> INLINE V maximum(V a, V b) { return a != a ? a : (a > b ? a : b); }
template <class V> INLINE V minimum(V a, V b) { return a != a ? a : (a < b ? a : b); }
template <class V> INLINE V sign(V x) { return x > 0 ? V{} + 1 : x < 0 ? V{} - 1 : V{}; }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Doubles magnitude(Doubles x) { return (Doubles)((Longs)x & INT64_MAX); }

#define BY_LANE(name) \
  INLINE Floats each_##name(Floats x) { EACH_LANE x[lane] = __builtin_##name##f(x[lane]); return x; } \
  INLINE Doubles each_##name(Doubles x) { EACH_LANE x[lane] = __builtin_##name(x[lane]); return x; }
BY_LANE(exp) BY_LANE(expm1) BY_LANE(log) BY_LANE(log1p) BY_LANE(tanh) BY_LANE(floor) BY_LANE(sqrt)
INLINE Floats each_pow(Floats x, Floats y) { EACH_LANE x[lane] = __builtin_powf(x[lane], y[lane]); return x; }
INLINE Doubles each_pow(Doubles x, Doubles y) { EACH_LANE x[lane] = __builtin_pow(x[lane], y[lane]); return x; }
// As in torch, it has the sign of the divisor.
template <class V> INLINE V each_remainder(V x, V y) {
  EACH_LANE x[lane] = __builtin_fmod(x[lane], y[lane]);
  return (x != 0) & ((x < 0) != (y < 0)) ? x + y : x;
}

template <class V> INLINE V root(V x) {
#if X86
  if constexpr (sizeof(x[0]) == 4) asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  else asm("vsqrtpd %1, %0" : "=v"(x) : "v"(x));
  return x;
#elif NEON
  if constexpr (sizeof(x[0]) == 4) asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
  else asm("fsqrt %0.2d, %1.2d" : "=w"(x) : "w"(x));
  return x;
#else
  return each_sqrt(x);
#endif
}

// Narrow floats to and from their bits, to nearest with ties to even.
INLINE Floats from_bfloat16(Ints b) { return (Floats)((Bits)b << 16); }

INLINE Ints to_bfloat16(Floats x) {
  const Bits rounded = ((Bits)x + 0x7fff + (((Bits)x >> 16) & 1)) >> 16;
  return x != x ? Ints{} + 0x7fc0 : (Ints)rounded;
}

INLINE Floats from_float16(Ints h) {
  const Ints size = (h & 0x7fff) << 13;
  const Ints rebiased = size + (size >= (31 << 23) ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  // A subnormal is read as 2^-14 * (1 + fraction), and the 2^-14 taken off again.
  const Ints subnormal = (Ints)((Floats)(size + (113 << 23)) - 0x1p-14f);
  return (Floats)((Bits)(size < (1 << 23) ? subnormal : rebiased) | ((Bits)h & 0x8000) << 16);
}

// For a float of `mantissa` bits whose exponent has this bias. Beyond its range it gives `largest`.
template <int mantissa, int bias, int largest, int nan, int sign_bit> INLINE Ints to_narrow(Floats x) {
  const int dropped = 23 - mantissa;
  const Ints size = (Ints)magnitude(x);
  const Ints normal = (size - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + ((size >> dropped) & 1)) >> dropped;
  // Floats near `lift` are spaced like the subnormals, so the addition does the rounding.
  const Ints lift = Ints{} + ((128 - bias + dropped) << 23);
  const Ints subnormal = (Ints)((Floats)size + (Floats)lift) - lift;
  Ints code = size < ((128 - bias) << 23) ? subnormal : normal;
  code = code > largest ? Ints{} + largest : code;
  code = x != x ? Ints{} + nan : code;
  return code | (((Ints)x >> (31 - sign_bit)) & (1 << sign_bit));
}
INLINE Ints to_float16(Floats x) { return to_narrow<10, 15, 0x7c00, 0x7e00, 15>(x); }
INLINE Ints to_float8(Floats x) { return to_narrow<3, 7, 0x7e, 0x7f, 7>(x); }

// e4m3 has no infinity, and one NaN.
INLINE Floats from_float8(Ints b) {
  const Ints size = b & 0x7f;
  const Ints bits = size < 8 ? (Ints)(convert<Floats>(size) * 0x1p-9f) : (size << 20) + (120 << 23);
  return (Floats)((Bits)(size == 0x7f ? Ints{} + 0x7fc00000 : bits) | ((Bits)b & 0x80) << 24);
}

// Narrow elements, side by side in the lower half of a NEON register.
template <class T> INLINE double load_packed(const T* source) { double x = 0; __builtin_memcpy(&x, source, LANES * sizeof(T)); return x; }

template <class T> INLINE Ints load_ints(const T* source) {
  Ints x;
#if X86
  if constexpr (sizeof(T) == 1) asm("vpmovzxbd %1, %0" : "=v"(x) : "m"(MEMORY(const T, source)));
  else if constexpr (T(-1) < 0) asm("vpmovsxwd %1, %0" : "=v"(x) : "m"(MEMORY(const T, source)));
  else asm("vpmovzxwd %1, %0" : "=v"(x) : "m"(MEMORY(const T, source)));
#elif NEON
  double packed = load_packed(source);
  if constexpr (sizeof(T) == 1) asm("uxtl %0.8h, %0.8b" : "+w"(packed));
  if constexpr (T(-1) < 0) asm("sxtl %0.4s, %1.4h" : "=w"(x) : "w"(packed));
  else asm("uxtl %0.4s, %1.4h" : "=w"(x) : "w"(packed));
#else
  EACH_LANE x[lane] = source[lane];
#endif
  return x;
}

// Each lane must be in the range of T.
template <class T> INLINE void store_ints(T* target, Ints x) {
#if X86 && REGISTER_BYTES == 64
  if constexpr (sizeof(T) == 1) asm("vpmovdb %1, %0" : "=m"(MEMORY(T, target)) : "v"(x));
  else asm("vpmovdw %1, %0" : "=m"(MEMORY(T, target)) : "v"(x));
#elif X86 && LANES == 8
  int32_t __attribute__((vector_size(16))) packed;
  asm("vextracti128 $1, %1, %0" : "=x"(packed) : "x"(x));
  if constexpr (T(-1) < 0) asm("vpackssdw %0, %x1, %0" : "+x"(packed) : "x"(x));
  else asm("vpackusdw %0, %x1, %0" : "+x"(packed) : "x"(x));
  if constexpr (sizeof(T) == 1) asm("vpackuswb %0, %0, %0" : "+x"(packed));
  __builtin_memcpy(target, &packed, LANES * sizeof(T));
#elif NEON
  double packed;
  asm("xtn %0.4h, %1.4s" : "=w"(packed) : "w"(x));
  if constexpr (sizeof(T) == 1) asm("xtn %0.8b, %0.8h" : "+w"(packed));
  __builtin_memcpy(target, &packed, LANES * sizeof(T));
#else
  EACH_LANE target[lane] = x[lane];
#endif
}

template <class V, class T> INLINE V load(const T* source) { V x; __builtin_memcpy(&x, source, sizeof(x)); return x; }
template <class V, class T> INLINE void store(T* target, V x) { __builtin_memcpy(target, &x, sizeof(x)); }

INLINE Floats load_float16(const uint16_t* source) {
#if X86
  Floats x;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(MEMORY(const uint16_t, source)));
  return x;
#elif NEON
  Floats x;
  asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(load_packed(source)));
  return x;
#else
  return from_float16(load_ints(source));
#endif
}

INLINE void store_float16(uint16_t* target, Floats x) {
#if X86
  asm("vcvtps2ph $0, %1, %0" : "=m"(MEMORY(uint16_t, target)) : "v"(x));
#elif NEON
  double packed;
  asm("fcvtn %0.4h, %1.4s" : "=w"(packed) : "w"(x));
  __builtin_memcpy(target, &packed, LANES * sizeof(uint16_t));
#else
  store_ints(target, to_float16(x));
#endif
}

INLINE Floats load_float8(const uint8_t* source) {
#if X86 && LANES >= 8
  // Moved into an fp16's fields, it is 256 times too small. The addition carries only for a NaN.
  VECTOR_OF(uint16_t) h;
  Floats x;
  asm("vpmovsxbw %1, %0" : "=v"(h) : "m"(MEMORY(const uint8_t, source)));
  h = (h << 7) & 0xbf80;
  h |= (h + 0x80) & 0x4000;
  asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(h));
  return x * 256;
#else
  return from_float8(load_ints(source));
#endif
}

INLINE Floats through_float16(Floats x) { uint16_t halves[LANES]; store_float16(halves, x); return load_float16(halves); }

#undef X86
#undef NEON
