// The entry point of an element-wise kernel. The generated `update` follows it.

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
    // No block is shared between two pieces.
    const int64_t size = ends[row] - (row ? ends[row - 1] : 0);
    begin = (begin + BLOCK - 1) / BLOCK * BLOCK, end = (end + BLOCK - 1) / BLOCK * BLOCK;
    if (end > size) end = size;
    if (begin < end) update(scalar_sets, set_of_row ? set_of_row[row] : 0, {addresses + row, column_starts, row}, begin, end, amax);
  });
}
