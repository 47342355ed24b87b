// The sum of squares of many tensors, in one read.
// Blocks and the order of additions are fixed, so the result depends on neither threads nor registers.
template <class T, class Load> INLINE double sum_block(const T* data, int64_t size, Load load) {
  const int STEP = 32;
  many::Doubles sums[STEP / LANES] = {};
  auto add = [&](const T* source) {
#pragma GCC unroll 16
    for (int k = 0; k < STEP / LANES; ++k) {
      const auto values = many::convert<many::Doubles>(load(source + k * LANES));
      sums[k] += values * values;
    }
  };
  int64_t i = 0;
  for (; i + STEP <= size; i += STEP) add(data + i);
  T tail[STEP] = {};
  __builtin_memcpy(tail, data + i, (size - i) * sizeof(T));
  add(tail);
  double total = 0;
  const int N = 8 / LANES;  // Registers to a quarter of the sums.
#pragma GCC unroll 4
  for (int k = 0; k < N; ++k) {
    const auto quarters = sums[k] + sums[N + k] + sums[2 * N + k] + sums[3 * N + k];
    for (int lane = 0; lane < LANES; ++lane) total += quarters[lane];
  }
  return total;
}

// `dtypes` holds positions in FLOATS. `partial` has room for one sum per block.
extern "C" double sum_squares(int64_t rows, int threads, int64_t block, const int64_t* ends, void* const* addresses,
                              const int64_t* dtypes, double* partial) {
  using namespace many;
  for_each_piece(rows, threads, block, ends, [&](int64_t index, int64_t row, int64_t begin, int64_t end) {
    const void* data = addresses[row];
    const int64_t size = end - begin;
    partial[index] +=
        dtypes[row] == 0   ? sum_block((const uint16_t*)data + begin, size, [](auto* p) { return load_float16(p); })
        : dtypes[row] == 1 ? sum_block((const uint16_t*)data + begin, size, [](auto* p) { return from_bfloat16(load_ints(p)); })
        : dtypes[row] == 2 ? sum_block((const float*)data + begin, size, [](auto* p) { return load<Floats>(p); })
                           : sum_block((const double*)data + begin, size, [](auto* p) { return load<Doubles>(p); });
  });
  double total = 0;
  for (int64_t index = 0; index * block < ends[rows - 1]; ++index) total += partial[index];
  return total;
}
