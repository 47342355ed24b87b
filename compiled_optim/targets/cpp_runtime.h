// The fixed part of all cpu code: narrow floats, and the split of rows among threads.
// Conversions are branch-free integer code, which compilers vectorise for any instruction set.
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float x) { uint32_t b; __builtin_memcpy(&b, &x, 4); return b; }
INLINE float float_of(uint32_t b) { float x; __builtin_memcpy(&x, &b, 4); return x; }

// In registers a bfloat16 is the upper half of 32 bits, and the lower half is ignored.
// Two neighbours in memory then come apart and go together again without any shuffle.
typedef uint32_t __attribute__((may_alias, aligned(2))) Pair;

INLINE float from_bfloat16(uint32_t b) { return float_of(b & 0xffff0000u); }

// Rounding would carry a NaN's low bits into its sign, so they must be clear.
template <class T> INLINE T plain_nan(T x) { return x != x ? T(__builtin_nanf("")) : x; }

INLINE uint32_t to_bfloat16(float x) { return bits_of(x) + 0x7fff + ((bits_of(x) >> 16) & 1); }

INLINE float from_float16(uint16_t h) {
  int32_t magnitude = int32_t(h & 0x7fff) << 13;
  int32_t rebiased = magnitude + (magnitude >= (31 << 23) ? 224 << 23 : 112 << 23);
  // A subnormal is read as 2^-14 * (1 + fraction), and the 2^-14 taken off again.
  uint32_t subnormal = bits_of(float_of(magnitude + (113 << 23)) - 0x1p-14f);
  return float_of((magnitude < (1 << 23) ? subnormal : rebiased) | (uint32_t(h & 0x8000) << 16));
}

INLINE uint16_t to_float16(float x) {
  int32_t magnitude = bits_of(x) & 0x7fffffff;
  int32_t normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The spacing of floats at 0.5 is that of fp16 subnormals, so the addition does the rounding.
  int32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - (126 << 23);
  int32_t h = magnitude < (113 << 23) ? subnormal : normal;
  h = h > 0x7c00 ? 0x7c00 : h;
  h = magnitude > (255 << 23) ? 0x7e00 : h;
  return h | ((bits_of(x) >> 16) & 0x8000);
}

// e4m3 has no infinity, and one NaN. A value beyond its range saturates.
INLINE float from_float8(uint32_t b) {
  int32_t magnitude = b & 0x7f;
  uint32_t subnormal = bits_of(float(magnitude) * 0x1p-9f);
  uint32_t bits = magnitude < 8 ? subnormal : (magnitude << 20) + (120 << 23);
  return float_of((magnitude == 0x7f ? 0x7fc00000 : bits) | ((b & 0x80) << 24));
}

INLINE uint32_t to_float8(float x) {
  int32_t magnitude = bits_of(x) & 0x7fffffff;
  int32_t normal = (magnitude - (120 << 23) + 0x7ffff + ((magnitude >> 20) & 1)) >> 20;
  int32_t subnormal = bits_of(float_of(magnitude) + 0x1p14f) - (141 << 23);
  int32_t b = magnitude < (121 << 23) ? subnormal : normal;
  b = b > 0x7e ? 0x7e : b;
  b = magnitude > (255 << 23) ? 0x7f : b;
  return b | ((bits_of(x) >> 24) & 0x80);
}

// Compilers do not vectorise the hardware's fp16 conversions, so fp16 operands pass through tiles of
// floats. In registers an fp16 value is a float that is rounded when it is stored or widened.
const int64_t TILE = 128;
typedef float __attribute__((vector_size(32), may_alias, aligned(4))) Floats;
typedef uint16_t __attribute__((vector_size(16), may_alias, aligned(2))) Halves;

INLINE void load_tile(float* tile, const uint16_t* source, int64_t size) {
  int64_t i = 0;
#ifdef __F16C__
  for (; i + 8 <= size; i += 8) asm("vcvtph2ps %1, %0" : "=x"(*(Floats*)(tile + i)) : "x"(*(Halves*)(source + i)));
#endif
  for (; i < size; ++i) tile[i] = from_float16(source[i]);
}

INLINE void store_tile(const float* tile, uint16_t* target, int64_t size) {
  int64_t i = 0;
#ifdef __F16C__
  for (; i + 8 <= size; i += 8) asm("vcvtps2ph $0, %1, %0" : "=x"(*(Halves*)(target + i)) : "x"(*(Floats*)(tile + i)));
#endif
  for (; i < size; ++i) target[i] = to_float16(tile[i]);
}

// As in torch, a NaN on either side wins.
template <class T> INLINE T maximum(T a, T b) { return a != a ? a : (a > b ? a : b); }
template <class T> INLINE T minimum(T a, T b) { return a != a ? a : (a < b ? a : b); }

// Threads take blocks of the rows laid end to end, so large and small tensors balance alike.
// `visit(block, row, begin, end)` gets each part of a row that falls in a block.
template <class Visit> void for_each_piece(int64_t rows, int threads, int64_t block, const int64_t* ends, Visit visit) {
  const int64_t total = ends[rows - 1];
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1 && total > block)
  for (int64_t first = 0; first < total; first += block) {
    const int64_t last = first + block < total ? first + block : total;
    int64_t row = 0;
    for (int64_t high = rows - 1; row < high;) {
      const int64_t middle = (row + high) / 2;
      if (ends[middle] > first) high = middle; else row = middle + 1;
    }
    for (int64_t at = first; at < last; at = ends[row++]) {
      const int64_t start = row ? ends[row - 1] : 0;
      visit(first / block, row, at - start, (ends[row] < last ? ends[row] : last) - start);
    }
  }
}
