// Takes tensors of any shapes through a sequence of stages. It is compiled once, and serves every rule.
// A stage's kernel takes long rows one by one. Otherwise it sees flat pieces, however short the rows are: smaller
// operands are spread over a piece before it runs, and its results are reduced afterwards, in the first-level cache.
// Pieces and tiles depend only on the grid, and each tile has its own partial results, so threads change no sum.
#include <omp.h>

#include <algorithm>
#include <type_traits>

namespace {

// The most elements in a piece. A tensor of up to `ALONE` is left to one thread, in whose cache it stays.
const int64_t PIECE = 2048, ALONE = 1 << 17;
// The rows that a kernel takes one by one. Shorter ones do not repay a loop each, and an fp32 sum of longer ones loses digits.
const int64_t SHORTEST_ROW = 256, LONGEST_ROW = 1 << 14;

// These mirror ir/stages.py and the tables of stage.py.
enum Extent : int64_t { TENSOR, MATRIX, ROW, COLUMN, ELEMENT };
struct Value { Extent extent; int64_t itemsize; };
struct Use { int64_t value; Op op; };
struct Stage {
  void (*update)(const double*, Walk*);
  Extent domain;
  // Whether it needs the stages before it to have finished with the whole tensor.
  int64_t waits, uses, scalars;
  const Use* use;
  // A place in the row's set of scalars, or the complement of a value's index.
  const int64_t* scalar;
};
struct Program {
  int64_t stages, values, operands, set_size;
  // If the rows are joined, the value that the first stage sums over them all. Otherwise -1.
  int64_t total;
  const Stage* stage;
  const Value* value;
};

struct Grid {
  int64_t matrices, rows, columns;
  Grid shape_of(Extent e) const { return {e == TENSOR ? 1 : matrices, e == ROW || e == ELEMENT ? rows : 1, e >= COLUMN ? columns : 1}; }
  int64_t size() const { return matrices * rows * columns; }
  int64_t count_of(Extent e) const { return shape_of(e).size(); }
  // A tile of such a tensor has the same matrices in every stage, so it can take several stages in a row.
  bool has_small_matrices() const { return matrices > 1 && rows * columns <= PIECE; }
};

int64_t divided_up(int64_t a, int64_t b) { return a <= b ? 1 : (a + b - 1) / b; }
int64_t whole_lines(int64_t bytes) { return (bytes + 63) & ~int64_t(63); }

// A piece has whole matrices, or whole rows of one, or a part of one row. A tile is some pieces in a row.
struct Tiling {
  Grid full, grid, piece;
  bool has_whole_matrices, is_by_rows;
  // A tile's matrices or rows, and the tiles of each matrix.
  int64_t length, row_tiles = 1, tiles;

  Tiling(const Program& program, const Stage& stage, const Grid& tensor) : full(tensor.shape_of(stage.domain)), grid(full) {
    bool is_flat = true, rounds = false;
    for (int64_t k = 0; k < stage.uses; ++k) {
      const Extent extent = program.value[stage.use[k].value].extent;
      is_flat &= extent == TENSOR || is_direct(stage.use[k], extent);
      rounds |= stage.use[k].op == SUM && program.value[stage.use[k].value].itemsize == 4;
    }
    if (is_flat) grid = {full.size(), 1, 1};
    has_whole_matrices = grid.rows * grid.columns <= PIECE;
    is_by_rows = !has_whole_matrices && grid.rows > 1 && SHORTEST_ROW <= grid.columns && grid.columns <= LONGEST_ROW;
    // A multiple of 32 leaves the kernel no tail.
    auto fitting = [](int64_t size) { return size * 32 <= PIECE ? PIECE / size & ~31 : std::max<int64_t>(PIECE / size, 1); };
    if (has_whole_matrices) {
      piece = {is_flat ? PIECE : fitting(grid.rows * grid.columns), grid.rows, grid.columns};
      length = 8 * piece.matrices;
      // A flat piece needs no buffer, and is short only for the accuracy of an fp32 sum.
      if (is_flat && !rounds) piece.matrices = length;
      if (tensor.has_small_matrices() && stage.domain != TENSOR)
        length = ((8 * fitting(tensor.rows * tensor.columns) + 31) & ~31) * (grid.matrices / tensor.matrices);
      tiles = divided_up(grid.matrices, length);
    } else {
      piece = {1, fitting(grid.columns), std::min(grid.columns, PIECE)};
      row_tiles = divided_up(grid.rows, length = piece.rows * std::max<int64_t>(8, 64 / piece.rows));
      tiles = grid.matrices * row_tiles;
    }
  }
  // A value with as many numbers as the domain needs no spreading or reducing.
  bool is_direct(const Use& use, Extent extent) const { return use.op == DIRECT || full.count_of(extent) == full.size(); }
  // The numbers that each tile leaves for a reduction that spans tiles.
  int64_t partials(const Use& use, Extent extent) const {
    if (use.op < SUM || is_direct(use, extent)) return 0;
    return extent == TENSOR ? 1 : has_whole_matrices || extent == ROW ? 0 : extent == COLUMN ? grid.columns : 1;
  }
};

// With a size that it knows, the compiler makes vectors across rows and matrices.
template <class F> INLINE void with_size(int64_t size, F f) {
  if (size == 2) f(std::integral_constant<int64_t, 2>());
  else if (size == 3) f(std::integral_constant<int64_t, 3>());
  else if (size == 4) f(std::integral_constant<int64_t, 4>());
  else if (size == 8) f(std::integral_constant<int64_t, 8>());
  else f(size);
}
template <class F> INLINE void with_sizes(int64_t rows, int64_t columns, F f) {
  const std::integral_constant<int64_t, 3> three;
  if (rows == 3 && columns == 3) f(three, three);
  else with_size(columns, [&](auto known) { f(rows, known); });
}

template <Op op, class T> INLINE T reduce_line(const T* __restrict from, int64_t size) {
  typedef T Vector __attribute__((vector_size(REGISTER_BYTES)));
  const int lanes = REGISTER_BYTES / sizeof(T);
  auto at = [&](int64_t i) { Vector x; __builtin_memcpy(&x, from + i, sizeof(x)); return x; };
  T total = from[0];
  int64_t i = 1;
  if (size >= lanes) {
    Vector a = at(0), b = Vector{} + T(IDENTITY<op>), c = b, d = b;
    for (i = lanes; i + 4 * lanes <= size; i += 4 * lanes) {
      a = joined<op>(a, at(i)), b = joined<op>(b, at(i + lanes));
      c = joined<op>(c, at(i + 2 * lanes)), d = joined<op>(d, at(i + 3 * lanes));
    }
    for (; i + lanes <= size; i += lanes) b = joined<op>(b, at(i));
    total = of_lanes<op>(joined<op>(joined<op>(a, b), joined<op>(c, d)));
  }
  for (; i < size; ++i) total = joined<op>(total, from[i]);
  return total;
}

template <Op op, class T> void reduce_lines(const T* __restrict from, int64_t lines, int64_t size, T* __restrict to) {
  with_size(size, [&](auto n) {
    for (int64_t line = 0; line < lines; ++line) to[line] = reduce_line<op>(from + line * n, n);
  });
}

template <Op op, class T> void reduce_columns(const T* __restrict from, Grid piece, T* __restrict to) {
  with_sizes(piece.rows, piece.columns, [&](auto rows, auto columns) {
    for (int64_t m = 0; m < piece.matrices; ++m) {
      for (int64_t c = 0; c < columns; ++c) to[m * columns + c] = from[m * rows * columns + c];
      for (int64_t r = 1; r < rows; ++r)
        for (int64_t c = 0; c < columns; ++c) to[m * columns + c] = joined<op>(to[m * columns + c], from[(m * rows + r) * columns + c]);
    }
  });
}

template <class T> void spread_lines(const T* __restrict from, int64_t lines, int64_t size, T* __restrict to) {
  with_size(size, [&](auto n) {
    for (int64_t line = 0; line < lines; ++line)
      for (int64_t i = 0; i < n; ++i) to[line * n + i] = from[line];
  });
}

template <class T> void spread_columns(const T* __restrict from, Grid piece, T* __restrict to) {
  with_sizes(piece.rows, piece.columns, [&](auto rows, auto columns) {
    for (int64_t m = 0; m < piece.matrices; ++m)
      for (int64_t r = 0; r < rows; ++r)
        for (int64_t c = 0; c < columns; ++c) to[(m * rows + r) * columns + c] = from[m * columns + c];
  });
}

// One stage on one tensor. `partials` has room for all its reductions, one after another.
struct Pass {
  const Program& program;
  const Stage& stage;
  char* const* values;
  double* partials;
  Tiling tiling;

  const Value& value(int64_t k) const { return program.value[stage.use[k].value]; }
  int64_t width(int64_t k) const { return tiling.partials(stage.use[k], value(k).extent); }
  int64_t partial_count() const {
    int64_t count = 0;
    for (int64_t k = 0; k < stage.uses; ++k) count += width(k) * tiling.tiles;
    return count;
  }
  // Calls `f(op, a number of the value's type)`.
  template <class F> void for_reduction(int64_t k, F f) const {
    auto typed = [&](auto op) { value(k).itemsize == 4 ? f(op, float()) : f(op, double()); };
    if (stage.use[k].op == SUM) typed(std::integral_constant<Op, SUM>());
    else typed(std::integral_constant<Op, MAX>());
  }
  void run_tile(int64_t tile, char* buffers) const;

  // Joins the tiles' partial results, in their order.
  void finish() const {
    double* found = partials;
    for (int64_t k = 0; k < stage.uses; found += width(k++) * tiling.tiles)
      if (const int64_t inner = width(k))
        for_reduction(k, [&](auto op, auto number) {
          const int64_t parts = value(k).extent == TENSOR ? tiling.tiles : tiling.row_tiles;
          auto* to = (decltype(number)*)values[stage.use[k].value];
          for (double* first = found; first < found + inner * tiling.tiles; first += parts * inner) {
            for (int64_t part = 1; part < parts; ++part)
              for (int64_t i = 0; i < inner; ++i) first[i] = joined<op.value>(first[i], first[part * inner + i]);
            to = std::copy(first, first + inner, to);
          }
        });
  }
};

// What a tile has for each use that is not direct.
struct Buffer {
  int64_t use;
  char* piece;
  double *partial, row_total;
};

struct TileWalk : Walk {
  const Pass& pass;
  Buffer* buffers;
  int64_t buffer_count = 0;
  // Room for a piece's columns.
  char* spare;
  // Where the piece starts and its size, and the matrix or row at which the tile ends.
  Grid at = {}, piece = {};
  int64_t limit;

  template <class T> void spread(const Buffer& buffer) {
    const Grid& grid = pass.tiling.grid;
    const Value& value = pass.value(buffer.use);
    const T* from = (const T*)pass.values[pass.stage.use[buffer.use].value];
    T* to = (T*)buffer.piece;
    if (value.extent == MATRIX) spread_lines(from + at.matrices, piece.matrices, piece.rows * piece.columns, to);
    else if (value.extent == ROW) spread_lines(from + at.matrices * grid.rows + at.rows, piece.matrices * piece.rows, piece.columns, to);
    else if (piece.matrices * piece.rows == 1) tensors[buffer.use] = (void*)(uintptr_t(from + at.matrices * grid.columns + at.columns) - begin * sizeof(T));
    // The pieces of a tall matrix all have the same columns.
    else if (pass.tiling.has_whole_matrices || at.rows % pass.tiling.length == 0)
      spread_columns(from + at.matrices * grid.columns + at.columns, piece, to);
  }

  template <Op op, class T> void reduce(Buffer& buffer) {
    const Grid& grid = pass.tiling.grid;
    const Extent extent = pass.value(buffer.use).extent;
    const T* from = (const T*)buffer.piece;
    T* to = (T*)pass.values[pass.stage.use[buffer.use].value];
    if (extent == ROW && piece.columns == grid.columns) {
      reduce_lines<op>(from, piece.matrices * piece.rows, piece.columns, to + at.matrices * grid.rows + at.rows);
    } else if (extent == ROW) {
      buffer.row_total = joined<op, double>(at.columns ? buffer.row_total : IDENTITY<op>, reduce_line<op>(from, piece.columns));
      to[at.matrices * grid.rows + at.rows] = buffer.row_total;
    } else if (extent == COLUMN) {
      double* __restrict partial = buffer.partial;
      if (!partial) return reduce_columns<op>(from, piece, to + at.matrices * grid.columns);
      if (piece.rows > 1) reduce_columns<op>(from, piece, (T*)spare), from = (T*)spare;
      for (int64_t c = 0, first = at.columns, count = piece.columns; c < count; ++c) partial[first + c] = joined<op, double>(partial[first + c], from[c]);
    } else if (buffer.partial) {
      *buffer.partial = joined<op, double>(*buffer.partial, extent == TENSOR ? *from : reduce_line<op>(from, piece.size()));
    } else {
      reduce_lines<op>(from, piece.matrices, piece.rows * piece.columns, to + at.matrices);
    }
  }

  // Has the kernel take the whole tile. A result for columns is kept in its own type, in the partial's memory.
  void take_rows(const double* scalars) {
    const Grid& grid = pass.tiling.grid;
    const int64_t row = at.matrices * grid.rows + at.rows;
    rows = limit - at.rows, begin = row * grid.columns, end = begin + grid.columns;
    auto for_column_results = [&](auto work) {
      for (Buffer* buffer = buffers; buffer < buffers + buffer_count; ++buffer)
        if (buffer->partial && pass.value(buffer->use).extent == COLUMN)
          pass.for_reduction(buffer->use, [&](auto op, auto number) { work((char*)buffer->partial, op, number); });
    };
    for (Buffer* buffer = buffers; buffer < buffers + buffer_count; ++buffer) {
      const Value& value = pass.value(buffer->use);
      const int64_t first = value.extent == ROW ? row : value.extent == COLUMN ? at.matrices * grid.columns : at.matrices;
      tensors[buffer->use] = buffer->partial ? (char*)buffer->partial : (char*)tensors[buffer->use] + first * value.itemsize;
    }
    for_column_results([&](char* memory, auto op, auto number) {
      number = IDENTITY<op.value>;
      for (int64_t c = 0, count = grid.columns; c < count; ++c) __builtin_memcpy(memory + c * sizeof(number), &number, sizeof(number));
    });
    pass.stage.update(scalars, this);
    for_column_results([&](char* memory, auto, auto number) {
      for (int64_t c = grid.columns; c--;) {
        __builtin_memcpy(&number, memory + c * sizeof(number), sizeof(number));
        const double wide = number;
        __builtin_memcpy(memory + c * sizeof(wide), &wide, sizeof(wide));
      }
    });
  }

  bool advance() {
    const Tiling& tiling = pass.tiling;
    const Grid& grid = tiling.grid;
    for (Buffer* buffer = buffers; piece.size() && buffer < buffers + buffer_count; ++buffer)
      if (pass.stage.use[buffer->use].op >= SUM)
        pass.for_reduction(buffer->use, [&](auto op, auto number) { reduce<op.value, decltype(number)>(*buffer); });
    if (tiling.has_whole_matrices) {
      at.matrices += piece.matrices;
      piece = {std::min(buffer_count ? tiling.piece.matrices : tiling.length, limit - at.matrices), grid.rows, grid.columns};
    } else {
      if ((at.columns += piece.columns) == grid.columns) at.rows += piece.rows, at.columns = 0;
      piece = {1, std::min(tiling.piece.rows, limit - at.rows), std::min(tiling.piece.columns, grid.columns - at.columns)};
    }
    if (!piece.size()) return false;
    begin = (at.matrices * grid.rows + at.rows) * grid.columns + at.columns, end = begin + piece.size();
    for (Buffer* buffer = buffers; buffer < buffers + buffer_count; ++buffer) {
      const int64_t itemsize = pass.value(buffer->use).itemsize;
      tensors[buffer->use] = (void*)(uintptr_t(buffer->piece) - begin * itemsize);
      if (pass.stage.use[buffer->use].op == SPREAD) itemsize == 4 ? spread<float>(*buffer) : spread<double>(*buffer);
    }
    return true;
  }
};

// A little more than a piece, so that the buffers do not all start in one set of the cache.
const int64_t BUFFER_BYTES = PIECE * sizeof(double) + 320;

void Pass::run_tile(int64_t tile, char* memory) const {
  void* tensors[stage.uses];
  Buffer buffers[stage.uses];
  TileWalk walk = {{[](Walk* self) { return static_cast<TileWalk*>(self)->advance(); }, tensors, 0, 0, 0}, *this, buffers, 0, memory};
  double* found = partials;
  for (int64_t k = 0; k < stage.uses; ++k) {
    tensors[k] = values[stage.use[k].value];
    if (tiling.is_direct(stage.use[k], value(k).extent)) continue;
    const int64_t inner = width(k);
    buffers[walk.buffer_count++] = {k, memory += BUFFER_BYTES, inner ? found + tile * inner : nullptr, 0};
    std::fill_n(found + tile * inner, inner, stage.use[k].op == SUM ? IDENTITY<SUM> : IDENTITY<MAX>);
    found += inner * tiling.tiles;
  }
  if (tiling.has_whole_matrices) {
    walk.at.matrices = tile * tiling.length;
    walk.limit = std::min(walk.at.matrices + tiling.length, tiling.grid.matrices);
  } else {
    walk.at = {tile / tiling.row_tiles, tile % tiling.row_tiles * tiling.length, 0};
    walk.limit = std::min(walk.at.rows + tiling.length, tiling.grid.rows);
  }
  double scalars[stage.scalars + 1];
  for (int64_t k = 0; k < stage.scalars; ++k) {
    const int64_t place = stage.scalar[k];
    // The row's set follows its values.
    if (place >= 0) scalars[k] = ((const double*)values[program.values])[place];
    else scalars[k] = program.value[~place].itemsize == 4 ? *(float*)values[~place] : *(double*)values[~place];
  }
  tiling.is_by_rows ? walk.take_rows(scalars) : stage.update(scalars, &walk);
}

int64_t buffer_bytes(const Program& program) {
  int64_t most = 0;
  for (int64_t s = 0; s < program.stages; ++s) most = std::max(most, program.stage[s].uses);
  return (most + 1) * BUFFER_BYTES;
}

int64_t value_bytes(const Program& program, int64_t value, const Grid& grid) {
  return whole_lines(grid.count_of(program.value[value].extent) * program.value[value].itemsize);
}

struct Rows {
  int64_t count;
  const Grid* grids;
  void* const* addresses;
  const double* scalar_sets;
  const int* set_of_row;
  // Each row's term of the total.
  double* terms;
};

// `memory` takes the values that are not operands, and then the partial results.
template <bool is_shared> void run_tensor(const Program& program, const Rows& rows, int64_t row, char* memory, char* buffers,
                                          int64_t first, int64_t end) {
  char* values[program.values + 1];
  for (int64_t v = 0; v < program.values; ++v) {
    values[v] = v < program.operands ? (char*)rows.addresses[v * rows.count + row] : memory;
    if (v >= program.operands) memory += value_bytes(program, v, rows.grids[row]);
  }
  values[program.values] = (char*)(rows.scalar_sets + rows.set_of_row[row] * program.set_size);
  if (program.total >= 0) values[program.total] = (char*)(rows.terms + row);
  const Grid& grid = rows.grids[row];
  // Each pass over the elements starts where the one before has ended, which is still in cache.
  bool is_backward = false;
  for (int64_t last; first < end; first = last) {
    for (last = first + 1; last < end && grid.has_small_matrices() && !program.stage[last].waits;) ++last;
    const Pass leading = {program, program.stage[first], values, (double*)memory, {program, program.stage[first], grid}};
    auto for_passes = [&](auto work) {
      work(leading);
      double* partials = leading.partials + (last > first + 1 ? leading.partial_count() : 0);
      for (const Stage* stage = program.stage + first + 1; stage < program.stage + last; ++stage) {
        const Pass pass = {program, *stage, values, partials, {program, *stage, grid}};
        work(pass);
        partials += pass.partial_count();
      }
    };
    auto run_tile = [&](int64_t tile) { for_passes([&](const Pass& pass) { pass.run_tile(tile, buffers); }); };
    auto finish = [&] { for_passes([](const Pass& pass) { pass.finish(); }); };
    if constexpr (is_shared) {
      // The same thread takes a tile in each stage, and so finds it in its cache.
      const int64_t tiles = leading.tiling.tiles, thread = omp_get_thread_num(), threads = omp_get_num_threads();
      const int64_t start = tiles * thread / threads, stop = tiles * (thread + 1) / threads;
      for (int64_t tile = start; tile < stop; ++tile) run_tile(is_backward ? start + stop - 1 - tile : tile);
      is_backward ^= leading.stage.domain == ELEMENT;
#pragma omp barrier
      if (last > first + 1 || leading.partial_count()) {
#pragma omp single
        finish();
      }
    } else {
      for (int64_t tile = 0; tile < leading.tiling.tiles; ++tile) run_tile(tile);
      finish();
    }
  }
}

}  // namespace

// The bytes that each thread needs, and those that all share.
extern "C" void measure(const Program* program, int64_t count, const Grid* grids, int64_t* bytes) {
  bytes[0] = bytes[1] = 0;
  for (const Grid* grid = grids; grid < grids + count; ++grid) {
    int64_t kept = 0, partials = 0;
    for (int64_t v = program->operands; v < program->values; ++v) kept += value_bytes(*program, v, *grid);
    for (const Stage* stage = program->stage; stage < program->stage + program->stages; ++stage)
      partials += Pass{*program, *stage, nullptr, nullptr, {*program, *stage, *grid}}.partial_count();
    int64_t& most = bytes[grid->size() > ALONE];
    most = std::max(most, kept + whole_lines(partials * sizeof(double)));
  }
  bytes[0] += buffer_bytes(*program), bytes[1] += whole_lines(count * sizeof(double));
}

// `memory` has `thread_bytes` for each thread, and then the shared bytes.
extern "C" void step(const Program* program, int64_t count, const Grid* grids, int threads, int64_t thread_bytes, char* memory,
                     void* const* addresses, const double* scalar_sets, const int* set_of_row) {
  const Rows rows = {count, grids, addresses, scalar_sets, set_of_row, (double*)(memory + threads * thread_bytes)};
  char* shared = (char*)rows.terms + whole_lines(count * sizeof(double));
  const int64_t end = program->total < 0 ? program->stages : 1;
  int64_t total = 0;
  for (int64_t row = 0; row < count; ++row) total += grids[row].size();
  const int64_t together = std::max<int64_t>(1, std::min<int64_t>(16, (count << 14) / total));
#pragma omp parallel num_threads(threads) if (threads > 1 && total > 1 << 15)
  {
    char* buffers = memory + omp_get_thread_num() * thread_bytes;
#pragma omp for schedule(dynamic, together) nowait
    for (int64_t row = 0; row < count; ++row)
      if (grids[row].size() <= ALONE) run_tensor<false>(*program, rows, row, buffers + buffer_bytes(*program), buffers, 0, end);
    for (int64_t row = 0; row < count; ++row)
      if (grids[row].size() > ALONE) run_tensor<true>(*program, rows, row, shared, buffers, 0, end);
  }
  if (program->total < 0) return;
  for (int64_t row = 1; row < count; ++row) rows.terms[0] += rows.terms[row];
  run_tensor<false>(*program, rows, 0, shared, memory, end, program->stages);
}
