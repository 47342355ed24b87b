// The entry point of a stage's kernel. The generated `update` follows it.
// Tiles depend only on the shape, and each has partial results of its own, so threads change no sum.

// Mirrored by `Tiling` in stage.py. A tile has rows of one matrix, or several whole matrices.
struct Tiling {
  int64_t matrices, rows, columns, tile_matrices, tile_rows, tile_columns, row_tiles, column_tiles;
};

// A line is a row, counted through all matrices.
struct Tile {
  int64_t first_line, last_line, first_column, last_column, row_tile, column_tile;
};

template <class V> INLINE double sum_of(V x) { double total = 0; EACH_LANE total += x[lane]; return total; }
template <class V> INLINE double max_of(V x) { double top = x[0]; EACH_LANE top = many::maximum<double>(top, x[lane]); return top; }

static void update(const double* scalar_sets, int set, Row tensors, const Tiling& grid, const Tile& tile);

extern "C" void step(int64_t tensors, int threads, const Tiling* tiling, void* const* addresses,
                     const int64_t* column_starts, const double* scalar_sets, const int* set_of_row) {
  const Tiling grid = *tiling;
  const int64_t tiles = (grid.matrices + grid.tile_matrices - 1) / grid.tile_matrices * grid.row_tiles * grid.column_tiles;
  const int64_t size = grid.tile_matrices * grid.tile_rows * grid.tile_columns, together = 1 + (1 << 17) / size;
#pragma omp parallel for schedule(dynamic, together) num_threads(threads) if (threads > 1 && tensors * tiles > together)
  for (int64_t index = 0; index < tensors * tiles; ++index) {
    const int64_t tensor = index / tiles, strip = index % tiles / grid.column_tiles;
    const int64_t matrix = strip / grid.row_tiles * grid.tile_matrices;
    Tile tile;
    tile.row_tile = strip % grid.row_tiles, tile.column_tile = index % grid.column_tiles;
    tile.first_line = matrix * grid.rows + tile.row_tile * grid.tile_rows;
    const int64_t limit = many::minimum(matrix + grid.tile_matrices, grid.matrices) * grid.rows;
    tile.last_line = many::minimum(tile.first_line + grid.tile_matrices * grid.tile_rows, limit);
    tile.first_column = tile.column_tile * grid.tile_columns;
    tile.last_column = many::minimum(tile.first_column + grid.tile_columns, grid.columns);
    update(scalar_sets, set_of_row[tensor], {addresses + tensor, column_starts, tensor}, grid, tile);
  }
}
