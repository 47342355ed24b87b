// How a stage's kernel is led over a tensor. It works out its coefficients, and then asks for piece after piece.
struct Walk {
  // Finishes the piece before, and returns false after the last.
  bool (*next)(Walk*);
  // The kernel's operands, and then where its results go. Each is indexed from `begin` to `end`, except that a
  // reduction over the whole tensor leaves one number for the piece, at `begin`.
  void** tensors;
  int64_t begin, end;
};

// What a stage does with a value. Mirrored in stage.py.
enum Op : int64_t { DIRECT, SPREAD, SUM, MAX };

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
