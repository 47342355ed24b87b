// How a kernel finds its operands, and walks a piece of each.

// One row of the table of addresses, which is stored column after column.
struct Row {
  void* const* first_column;
  const int64_t* column_starts;
  void* operator[](int operand) const { return first_column[column_starts[operand]]; }
};

// Each round of the loop takes a few vectors, or a block of block-wise state.
const int STRIDE = IS_BLOCKED ? BLOCK : VECTORS * LANES;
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

// Stores a block, whose lanes must be in the range of T. AVX2 narrows several vectors in the time of one.
template <class T> INLINE void store_block(T* target, const many::Ints* parts) {
#if REGISTER_BYTES == 32 && LANES == 8
  many::Ints halves[2];
  for (int k = 0; k < 2; ++k) {
    if constexpr (T(-1) < 0) asm("vpackssdw %2, %1, %0" : "=x"(halves[k]) : "x"(parts[2 * k]), "x"(parts[2 * k + 1]));
    else asm("vpackusdw %2, %1, %0" : "=x"(halves[k]) : "x"(parts[2 * k]), "x"(parts[2 * k + 1]));
  }
  // Packing stays within each half of a register, so a permutation follows.
  if constexpr (sizeof(T) == 1) {
    asm("vpackuswb %1, %0, %0" : "+x"(halves[0]) : "x"(halves[1]));
    asm("vpermd %0, %1, %0" : "+x"(halves[0]) : "x"(many::Ints{0, 4, 1, 5, 2, 6, 3, 7}));
    many::store(target, halves[0]);
  } else {
    for (int k = 0; k < 2; ++k) {
      asm("vpermq $0xd8, %0, %0" : "+x"(halves[k]));
      many::store(target + 2 * k * LANES, halves[k]);
    }
  }
#else
  EACH_PART many::store_ints(target + part * LANES, parts[part]);
#endif
}

// The largest of a round's first `live` elements, in every lane. None is negative or NaN, so their bits are ordered as they are.
INLINE many::Floats block_max(const many::Floats* parts, int live) {
  using namespace many;
  Ints x = (Ints)parts[0];
  if (__builtin_expect(live == STRIDE, 1)) {
    EACH_PART x = maximum(x, (Ints)parts[part]);
  } else {
    x = Ints{};
    EACH_PART x = maximum(x, (Ints)parts[part] & (lane_numbers() + part * LANES < live));
  }
#pragma GCC unroll 4
  for (int distance = LANES / 2; distance; distance /= 2) {
#ifdef __clang__
    Ints other;
    EACH_LANE other[lane] = x[lane ^ distance];
#else
    const Ints other = __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
    x = maximum(x, other);
  }
  return (Floats)x;
}
