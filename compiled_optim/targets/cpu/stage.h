// How a stage's kernel is led over a tensor. It works out its coefficients, and then asks for piece after piece.
struct Walk {
  // Finishes the piece before, and returns false after the last.
  bool (*next)(Walk*);
  // The kernel's operands, and then where its results go. Each is indexed from `begin` to `end`, except that a
  // reduction over the whole tensor leaves one number for the piece, at `begin`.
  void** tensors;
  int64_t begin, end;
  // If not 0, there are no pieces. The kernel takes this many rows, of which the first is from `begin` to `end`, and
  // itself spreads and reduces smaller values. Their pointers are then at the numbers for that row. It joins a result
  // for columns to what is there, and one for the matrix or the tensor to a double.
  int64_t rows;
};

// What a stage does with a value. Mirrored in stage.py.
enum Op : int64_t { DIRECT, SPREAD, SUM, MAX };

template <Op op> constexpr double IDENTITY = op == SUM ? 0 : -__builtin_inf();

// As in torch, a NaN wins a maximum.
template <Op op, class T> INLINE T joined(T a, T b) {
  if constexpr (op == SUM) return a + b;
  else return (a != a) | (a > b) ? a : b;
}

// One half of a vector with the other, and so on.
template <Op op, class Vector> INLINE auto of_lanes(Vector x) {
  typedef __typeof__(+x[0]) T;
  if constexpr (sizeof(x) == 2 * sizeof(T)) {
    return joined<op, T>(x[0], x[1]);
  } else {
    typedef T Half __attribute__((vector_size(sizeof(x) / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &x, sizeof(x));
    return of_lanes<op>(joined<op>(halves[0], halves[1]));
  }
}

// A reduction over a piece. A sum has the lanes of 128 bytes of registers on every processor, and so the same bits.
// Its vectors take turns. Halving them gives the same result whichever came last.
template <Op op, class Vector, bool of_magnitudes> struct Reduction {
  static const int COUNT = op == SUM ? 128 / REGISTER_BYTES : 2;
  Vector parts[COUNT];

  __attribute__((always_inline)) Reduction() {
#pragma GCC unroll 8
    for (int k = 0; k < COUNT; ++k) parts[k] = Vector{} + (__typeof__(+parts[0][0]))IDENTITY<op>;
  }
  __attribute__((always_inline)) void take(Vector terms) {
    // Without a sign, floats are ordered as their bits are, with NaN last. That takes one instruction.
    const auto before = (decltype(terms < terms))parts[0], bits = (decltype(terms < terms))terms;
    terms = of_magnitudes ? (Vector)(before > bits ? before : bits) : joined<op>(parts[0], terms);
#pragma GCC unroll 8
    for (int k = 0; k < COUNT; ++k) parts[k] = k + 1 < COUNT ? parts[k + 1] : terms;
  }
  __attribute__((always_inline)) auto result() {
#pragma GCC unroll 3
    for (int half = COUNT / 2; half; half /= 2)
#pragma GCC unroll 4
      for (int k = 0; k < half; ++k) parts[k] = joined<op>(parts[k], parts[k + half]);
    return of_lanes<op>(parts[0]);
  }
};
