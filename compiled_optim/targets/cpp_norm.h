// The sum of squares of many tensors, in one read. It follows cpp_runtime.h in the same source.
// Blocks and the order of additions are fixed, so the result does not depend on the thread count.
template <class T, class Load> INLINE double sum_block(const T* data, int64_t size, Load load) {
  const int LANES = 32;
  double lanes[LANES] = {}, total = 0;
  int64_t i = 0;
  for (; i + LANES <= size; i += LANES)
#pragma omp simd
    for (int lane = 0; lane < LANES; ++lane) lanes[lane] += double(load(data[i + lane])) * load(data[i + lane]);
  for (; i < size; ++i) total += double(load(data[i])) * load(data[i]);
  for (int lane = 0; lane < LANES; ++lane) total += lanes[lane];
  return total;
}

// `dtypes` holds positions in FLOATS. `partial` has room for one sum per block.
extern "C" double sum_squares(int64_t rows, int threads, int64_t block, const int64_t* ends, void* const* addresses,
                              const int64_t* dtypes, double* partial) {
  for_each_piece(rows, threads, block, ends, [&](int64_t index, int64_t row, int64_t begin, int64_t end) {
    const void* data = addresses[row];
    const int64_t size = end - begin;
    partial[index] +=
        dtypes[row] == 0   ? sum_block((const uint16_t*)data + begin, size, [](uint16_t h) { return from_float16(h); })
        : dtypes[row] == 1 ? sum_block((const uint16_t*)data + begin, size, [](uint32_t h) { return float_of(h << 16); })
        : dtypes[row] == 2 ? sum_block((const float*)data + begin, size, [](float x) { return x; })
                           : sum_block((const double*)data + begin, size, [](double x) { return x; });
  });
  double total = 0;
  for (int64_t index = 0; index * block < ends[rows - 1]; ++index) total += partial[index];
  return total;
}
