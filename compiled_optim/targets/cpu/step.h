// The entry point of a kernel. The generated `update` follows it.

// One row of the table of addresses, which is stored column after column.
struct Row {
  void* const* first_column;
  const int64_t* column_starts;
  int64_t index;
  void* operator[](int operand) const { return first_column[column_starts[operand]]; }
};

// Each round of the loop takes two vectors.
const int STRIDE = 2 * LANES;

// On Zen 3, the processor's own prefetch falls behind a loop this long. AVX-512 and NEON have not been timed with it.
template <class T> INLINE void prefetch(const T* source) {
  if (REGISTER_BYTES == 32) __builtin_prefetch((const char*)source + 1024);
}

// A piece of one tensor. What is left after its whole rounds goes through `tail`.
template <class T> struct Operand {
  T* data;
  int64_t whole, left;
  T tail[STRIDE];

  Operand(void* tensor, int64_t begin, int64_t end)
      : data((T*)tensor + begin), whole((end - begin) / STRIDE * STRIDE), left((end - begin) % STRIDE) {}
  // The spare lanes repeat an element, so that they cannot raise an amax.
  __attribute__((noinline)) T* padded() {
    for (int lane = 0; lane < STRIDE; ++lane) tail[lane] = data[whole + (lane < left ? lane : 0)];
    return tail;
  }
  void write_back() { __builtin_memcpy(data + whole, tail, left * sizeof(T)); }
};

// Amax values are floats that are not negative, so their bits are ordered as they are.
INLINE void raise_amax(int32_t* amax, many::Ints found) {
  int32_t bits = 0;
  for (int lane = 0; lane < LANES; ++lane) bits = found[lane] > bits ? found[lane] : bits;
  int32_t seen = __atomic_load_n(amax, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(amax, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
}

static void update(const double* scalar_sets, int set, Row tensors, int64_t begin, int64_t end, int32_t* amax);

extern "C" void step(int64_t rows, int threads, const int64_t* ends, void* const* addresses,
                     const int64_t* column_starts, const double* scalar_sets, const int* set_of_row, int32_t* amax) {
  const int64_t smallest = 1 << 15, largest = 1 << 20, share = ends[rows - 1] / (8 * threads) & ~int64_t(1023);
  const int64_t block = share < smallest ? smallest : share > largest ? largest : share;
  for_each_piece(rows, threads, block, ends, [&](int64_t, int64_t row, int64_t begin, int64_t end) {
    update(scalar_sets, set_of_row ? set_of_row[row] : 0, {addresses + row, column_starts, row}, begin, end, amax);
  });
}
