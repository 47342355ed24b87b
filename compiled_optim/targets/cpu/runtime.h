// The fixed part of all cpu code: the width of a register, and the split of rows among threads.
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define REGISTER_BYTES 64
#elif defined(__AVX2__)
#define REGISTER_BYTES 32
#else
#define REGISTER_BYTES 16
#endif

// Threads take blocks of the rows laid end to end, so large and small tensors balance alike.
// `visit(row, begin, end)` gets each part of a row that falls in a block.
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
      visit(row, at - start, (ends[row] < last ? ends[row] : last) - start);
    }
  }
}
