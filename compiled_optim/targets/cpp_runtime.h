// The fixed part of every cpu kernel: 16-bit conversions, and the split of rows among threads.
// Conversions are branch-free integer code, which compilers vectorise for any instruction set.
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float x) { uint32_t b; __builtin_memcpy(&b, &x, 4); return b; }
INLINE float float_of(uint32_t b) { float x; __builtin_memcpy(&x, &b, 4); return x; }

INLINE float from_bfloat16(uint16_t h) { return float_of(uint32_t(h) << 16); }

INLINE uint16_t to_bfloat16(float x) {
  uint32_t b = bits_of(x);
  uint32_t nearest_even = b + 0x7fff + ((b >> 16) & 1);
  return (x != x ? 0x7fc00000u : nearest_even) >> 16;
}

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

// As in torch, a NaN on either side wins.
template <class T> INLINE T maximum(T a, T b) { return a != a ? a : (a > b ? a : b); }
template <class T> INLINE T minimum(T a, T b) { return a != a ? a : (a < b ? a : b); }

// A row of a table, read through `order`: the row's width, then the column for each index.
template <class T> struct Columns {
  const T* row;
  const int64_t* order;
  T operator[](int index) const { return row[order[index + 1]]; }
};

static void update(Columns<double> scalars, Columns<void*> tensors, int64_t begin, int64_t end);

// Threads take blocks of the rows laid end to end, so large and small tensors balance alike.
extern "C" void step(int64_t rows, int threads, const int64_t* ends, void* const* tensors,
                     const int64_t* tensor_order, const double* scalars, const int64_t* scalar_order) {
  const int64_t total = ends[rows - 1];
  const int64_t smallest = 1 << 15, largest = 1 << 20, share = total / (8 * threads) & ~int64_t(1023);
  const int64_t block = share < smallest ? smallest : share > largest ? largest : share;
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
      update({scalars + row * scalar_order[0], scalar_order}, {tensors + row * tensor_order[0], tensor_order},
             at - start, (ends[row] < last ? ends[row] : last) - start);
    }
  }
}
