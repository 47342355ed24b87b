// The entry point of an element-wise kernel. The generated `update` follows it.

static void update(const double* scalar_sets, int set, Row tensors, int64_t begin, int64_t end);

extern "C" void step(int64_t rows, int threads, const int64_t* ends, void* const* addresses,
                     const int64_t* column_starts, const double* scalar_sets, const int* set_of_row) {
  const int64_t smallest = 1 << 15, largest = 1 << 20, share = ends[rows - 1] / (8 * threads) & ~int64_t(1023);
  const int64_t block = share < smallest ? smallest : share > largest ? largest : share;
  for_each_piece(rows, threads, block, ends, [&](int64_t row, int64_t begin, int64_t end) {
    // No block is shared between two pieces.
    const int64_t size = ends[row] - (row ? ends[row - 1] : 0);
    begin = (begin + BLOCK - 1) / BLOCK * BLOCK, end = (end + BLOCK - 1) / BLOCK * BLOCK;
    if (end > size) end = size;
    if (begin < end) update(scalar_sets, set_of_row ? set_of_row[row] : 0, {addresses + row, column_starts}, begin, end);
  });
}
