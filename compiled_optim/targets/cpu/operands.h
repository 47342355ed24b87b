// How a kernel finds its operands, and walks a piece of each.

// One row of the table of addresses, which is stored column after column.
struct Row {
  void* const* first_column;
  const int64_t* column_starts;
  void* operator[](int operand) const { return first_column[column_starts[operand]]; }
};

// Each round of the loop takes two vectors, or a block of block-wise state.
const int STRIDE = IS_BLOCKED ? BLOCK : 2 * LANES;
#define EACH_PART _Pragma("GCC unroll 32") for (int part = 0; part < STRIDE / LANES; ++part)

// On Zen 3, Zen 5 and a Xeon, the processor's own prefetch falls behind a loop this long. NEON has not been timed with it.
template <class T> INLINE void prefetch(const T* source) {
  if (REGISTER_BYTES == 16) return;
  for (unsigned line = 0; line < STRIDE * sizeof(T); line += 64)
    __builtin_prefetch((const char*)source + 32 * REGISTER_BYTES + line);
}

// A piece of one tensor. What is left after its whole rounds goes through `tail`.
template <class T> struct Operand {
  T* data;
  int64_t whole, left;
  T tail[STRIDE];

  Operand(void* tensor, int64_t begin, int64_t end)
      : data((T*)tensor + begin), whole((end - begin) / STRIDE * STRIDE), left((end - begin) % STRIDE) {}
  // The spare lanes repeat an element, so that they cannot raise a maximum.
  __attribute__((noinline)) T* padded() {
    for (int lane = 0; lane < STRIDE; ++lane) tail[lane] = data[whole + (lane < left ? lane : 0)];
    return tail;
  }
  void write_back() { __builtin_memcpy(data + whole, tail, left * sizeof(T)); }
};

// The largest of a round's first `live` elements, in every lane. None is negative or NaN.
INLINE many::Floats block_max(const many::Floats* parts, int live) {
  many::Floats x = {};
  EACH_PART x = (many::lane_numbers() + part * LANES < live) & (parts[part] > x) ? parts[part] : x;
#pragma GCC unroll 4
  for (int distance = LANES / 2; distance; distance /= 2) {
#ifdef __clang__
    many::Floats other;
    EACH_LANE other[lane] = x[lane ^ distance];
#else
    const many::Floats other = __builtin_shuffle(x, many::lane_numbers() ^ distance);
#endif
    x = other > x ? other : x;
  }
  return x;
}
