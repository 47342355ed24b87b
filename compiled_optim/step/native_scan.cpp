// Checks every tensor of a step and collects its address, in one pass.
// It accepts only plain, dense tensors on the given devices, or DTensors with such shards, with state in place. It
// declines anything else, and prepare.py then finds out what to do.
#include <c10/core/TensorImpl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

// From Python's stable ABI; declared here so that Python's headers need not be installed.
extern "C" {
PyObject* PyDict_GetItemWithError(PyObject*, PyObject*);
PyObject* PyList_GetItem(PyObject*, intptr_t);
int PyList_Append(PyObject*, PyObject*);
PyObject* PyObject_GetAttr(PyObject*, PyObject*);
PyObject* PyObject_CallFunctionObjArgs(PyObject*, ...);
intptr_t PyList_Size(PyObject*);
int PyObject_RichCompareBool(PyObject*, PyObject*, int);
int PyDict_Next(PyObject*, intptr_t*, PyObject**, PyObject**);
void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
}

namespace {

// The most numbers that a row may have on the host, and the most operands whose dtypes fit in one word.
const int NUMBERS = 4, OPERANDS = 21;

// What follows the weight and the gradient in a group's rows. Mirrored by _Shape in native_scan.py.
struct Shape {
  // Tensors like the weight, tensors with an element for each block of it, and then single numbers.
  int64_t alike, blocked, numbers;
  // The numbers are on the weight's device, as operands. Or else they are on the host, and may start with a count.
  int64_t in_kernel, counted;
  // Whether to list the weights' shapes. Two bits for each tensor like the weight say if it is smaller: see SHAPES.
  int64_t lists_shapes, smaller;
  // The type of a DTensor, if the optimizer has any.
  PyObject* sharded;
};
// Rows of one group with equal device, dtypes and numbers on the host. Mirrored by _Run in native_scan.py.
struct Run {
  int64_t group, device, dtypes, rows;
  std::array<double, NUMBERS> numbers;
  int64_t *sizes, *ends;
  double* indices;
  void** addresses;
  // If listed: for each row its rank, 1 if it is contiguous or else 0, and its sizes. Then how many numbers that is.
  int64_t *shapes, shape_numbers;
};
struct Row {
  int64_t group, device, dtypes;
  // The first is the count.
  std::array<double, NUMBERS> numbers;
  int64_t size, first, width, index;
  // Null unless shapes are listed.
  c10::TensorImpl* shaped;
};
struct Span {
  uintptr_t start, end;
  bool written;
  bool operator==(const Span&) const = default;
};
struct Count {
  void* address;
  int dtype;
  double taken;
};
struct Scan {
  intptr_t position;
  int64_t first_index;
  std::vector<c10::TensorImpl*> samples;
  std::vector<PyObject*> held;
  std::vector<Row> rows;
  std::vector<Span> spans, clear_spans;
  // The tensor of each span.
  std::vector<PyObject*> operands;
  std::vector<Count> counts;
  std::vector<c10::TensorImpl*> written;
  std::vector<Run> runs;
  std::vector<int64_t> sizes, ends, shapes;
  std::vector<double> indices;
  std::vector<void*> addresses;
};
thread_local Scan current;

PyObject *none, *grad_name, *dict_type, *tensor_type, *parameter_type, *spread_of, *shard_of;
c10::TensorImpl* host_sample;

// An object's header ends in its type, and a tensor's payload follows. native_scan.py confirms both.
PyObject* type_of(PyObject* object) { return ((PyObject**)((char*)object + OBJECT_HEADER))[-1]; }
c10::TensorImpl* payload(PyObject* object) { return *(c10::TensorImpl**)((char*)object + IMPL_OFFSET); }

bool is_tensor(PyObject* object) { return type_of(object) == tensor_type || type_of(object) == parameter_type; }

void prefetch(const void* start, size_t bytes) {
  for (size_t offset = 0; offset < bytes + 63; offset += 64) __builtin_prefetch((const char*)start + offset);
}

// The key set rules out other types of device, sparse and nested tensors, wrappers and lazy negation.
bool is_like(c10::TensorImpl* tensor, c10::TensorImpl* sample) {
  return tensor->key_set() == sample->key_set() && (sample == host_sample || tensor->device() == sample->device());
}

c10::TensorImpl* plain(PyObject* object, c10::TensorImpl* sample) {
  c10::TensorImpl* tensor = payload(object);
  if (!is_like(tensor, sample) || !tensor->is_non_overlapping_and_dense()) return nullptr;
  const size_t needed = (tensor->storage_offset() + tensor->numel()) * tensor->itemsize();
  return tensor->numel() == 0 || tensor->storage().nbytes() >= needed ? tensor : nullptr;
}

// The position in _DTYPES, or -1.
int dtype_code(c10::TensorImpl* tensor) {
  const auto dtype = tensor->dtype();
  if (dtype == c10::kFloat) return 2;
  return dtype == c10::kBFloat16 ? 1 : dtype == c10::kHalf ? 0 : dtype == c10::kDouble ? 3 : dtype == c10::kShort ? 4 : dtype == c10::kChar ? 5
       : dtype == c10::kFloat8_e4m3fn ? 6 : -1;
}

bool is_number(c10::TensorImpl* tensor) { return tensor && tensor->numel() == 1 && dtype_code(tensor) >> 1 == 1; }

double read(c10::TensorImpl* number) {
  return dtype_code(number) == 2 ? *(float*)number->mutable_data() : *(double*)number->mutable_data();
}

void write(void* address, int dtype, double value) {
  if (dtype == 2) *(float*)address = value;
  else *(double*)address = value;
}

bool lies_like(c10::TensorImpl* tensor, c10::TensorImpl* model) {
  const c10::IntArrayRef sizes = model->sizes(), strides = model->strides(), own_sizes = tensor->sizes(), own_strides = tensor->strides();
  if (own_sizes.size() != sizes.size()) return false;
  for (size_t d = 0; d < sizes.size(); ++d)
    if (own_sizes[d] != sizes[d] || (sizes[d] > 1 && own_strides[d] != strides[d])) return false;
  return true;
}

// `kind` is 1 for rows, 2 for columns and 3 for one number, as `Format.shape_for` has them.
bool is_smaller(c10::TensorImpl* tensor, c10::TensorImpl* model, int kind) {
  const int64_t rank = model->dim();
  if (!tensor->is_contiguous() || tensor->dim() != (kind == 3 ? 0 : rank)) return false;
  for (int64_t d = 0; d < tensor->dim(); ++d)
    if (tensor->sizes()[d] != (d == rank - kind ? 1 : model->sizes()[d])) return false;
  return true;
}

// Kernels run without the GIL, so another thread could otherwise free a tensor under them.
PyObject* hold(Scan& scan, PyObject* object) {
  scan.held.push_back(object);
  Py_IncRef(object);
  return object;
}

PyObject* call(Scan& scan, PyObject* function, PyObject* argument) {
  PyObject* result = PyObject_CallFunctionObjArgs(function, argument, nullptr);
  if (result) scan.held.push_back(result);
  return result;
}

// Replaces a weight, its gradient and the state like it by their shards, if all are spread alike over the ranks.
bool take_shards(Scan& scan, PyObject** objects, const Shape& shape) {
  const int EQUAL = 2;
  scan.written.push_back(payload(objects[0]));  // Autograd has saved the DTensor, not its shard.
  PyObject* first = nullptr;
  for (int64_t k = 0; k < 2 + shape.alike; ++k) {
    if (shape.smaller >> 2 * k & 3) continue;  // A scale belongs to the shard.
    PyObject* spread = type_of(objects[k]) == shape.sharded ? call(scan, spread_of, objects[k]) : nullptr;
    if (!spread || (first && PyObject_RichCompareBool(first, spread, EQUAL) != 1)) return false;
    if (!(objects[k] = call(scan, shard_of, objects[k]))) return false;
    first = spread;
  }
  return true;
}

// State is usually in the parameters' order, and hashing a tensor calls back into Python.
PyObject* state_of(Scan& scan, PyObject* states, PyObject* param) {
  PyObject *key, *state;
  intptr_t next = scan.position;
  if (!PyDict_Next(states, &next, &key, &state) || key != param) return PyDict_GetItemWithError(states, param);
  scan.position = next;
  return state;
}

bool add_operand(Scan& scan, Row& row, PyObject* object, bool written) {
  c10::TensorImpl* tensor = payload(object);
  const int dtype = dtype_code(tensor);
  if (dtype < 0) return false;
  const auto start = uintptr_t(written ? tensor->mutable_data() : tensor->data());
  scan.spans.push_back({start, start + tensor->numel() * tensor->itemsize(), written});
  scan.operands.push_back(object);
  if (written) scan.written.push_back(tensor);
  row.dtypes |= int64_t(dtype) << 3 * row.width++;
  return true;
}

bool add_numbers(Scan& scan, Row& row, PyObject** objects, const Shape& shape) {
  for (int64_t k = 0; k < shape.numbers; ++k) {
    c10::TensorImpl* number = plain(objects[k], shape.in_kernel ? scan.samples[row.device] : host_sample);
    if (!is_number(number)) return false;
    if (!shape.in_kernel && std::isnan(row.numbers[k + !shape.counted] = read(number))) return false;  // It would break the sort.
    if (k < shape.counted) scan.counts.push_back({number->mutable_data(), dtype_code(number), row.numbers[0]});
    else if (!row.size || !add_operand(scan, row, objects[k], true)) return false;  // An empty row is in no run.
  }
  return true;
}

// `objects` are the weight, the gradient and the state.
bool add_row(Scan& scan, int64_t group, int64_t index, PyObject** objects, const Shape& shape) {
  c10::TensorImpl* param = payload(objects[0]);
  size_t device = 0;
  while (device < scan.samples.size() && !is_like(param, scan.samples[device])) ++device;
  if (device == scan.samples.size() || (shape.blocked && !param->is_contiguous())) return false;
  Row row = {group, int64_t(device), 0, {1}, param->numel(), int64_t(scan.spans.size()), 0, index, shape.lists_shapes ? param : nullptr};
  const int64_t alike = 2 + shape.alike, tensors = alike + shape.blocked, blocks = (row.size + BLOCK - 1) / BLOCK;
  for (int64_t k = 0; k < tensors; ++k) {
    c10::TensorImpl* tensor = plain(objects[k], scan.samples[device]);
    const int kind = shape.smaller >> 2 * k & 3;
    if (!tensor || !(kind ? is_smaller(tensor, param, kind) : k < alike ? lies_like(tensor, param) : tensor->dim() == 1 && tensor->numel() == blocks))
      return false;
    if (!add_operand(scan, row, objects[k], k != 1)) return false;
  }
  if (!add_numbers(scan, row, objects + tensors, shape)) return false;
  if (row.size) scan.rows.push_back(row);
  return true;
}

// After a backward pass none of these objects is in cache, and each is reached through the one before.
// So a few rows go through each link together, and their misses overlap.
const intptr_t CHUNK = 16;

bool add_chunk(Scan& scan, int64_t group, PyObject* params, intptr_t first, PyObject* states, PyObject* keys, const Shape& shape) {
  const intptr_t count = std::min(CHUNK, PyList_Size(params) - first), width = 2 + PyList_Size(keys);
  if (width > OPERANDS || (!shape.in_kernel && shape.numbers - shape.counted >= NUMBERS)) return false;
  PyObject *given[CHUNK], *state[CHUNK];
  int64_t indices[CHUNK];
  for (intptr_t i = 0; i < count; ++i) prefetch(given[i] = PyList_GetItem(params, first + i), 1);
  for (intptr_t i = 0; i < count; ++i)
    if (is_tensor(given[i])) prefetch(payload(given[i]), sizeof(c10::TensorImpl));
  for (intptr_t i = 0; i < count; ++i)
    if (is_tensor(given[i])) prefetch(payload(given[i])->autograd_meta(), 64);

  std::vector<PyObject*> objects(count * width);
  intptr_t rows = 0;
  for (intptr_t i = 0; i < count; ++i) {
    PyObject* grad = PyObject_GetAttr(given[i], grad_name);
    if (!grad) return false;
    scan.held.push_back(grad);
    if (grad == none) continue;
    indices[rows] = scan.first_index + first + i;
    objects[rows * width] = hold(scan, given[i]), objects[rows++ * width + 1] = grad;
  }
  for (intptr_t row = 0; row < rows && width > 2; ++row) {
    if (!(state[row] = state_of(scan, states, objects[row * width]))) return false;
    if (type_of(hold(scan, state[row])) != dict_type) return false;
  }
  for (intptr_t row = 0; row < rows; ++row)
    for (intptr_t k = 2; k < width; ++k) {
      PyObject*& value = objects[row * width + k];
      if (!(value = PyDict_GetItemWithError(state[row], PyList_GetItem(keys, k - 2)))) return false;
      prefetch(value, 1);
    }
  for (intptr_t i = 0; i < rows * width; ++i)
    if (i % width >= 2) hold(scan, objects[i]);
  for (intptr_t row = 0; row < rows; ++row)
    if (type_of(objects[row * width]) == shape.sharded && !take_shards(scan, &objects[row * width], shape)) return false;
  for (intptr_t i = 0; i < rows * width; ++i) {
    if (!is_tensor(objects[i])) return false;
    prefetch(payload(objects[i]), sizeof(c10::TensorImpl));
  }
  for (intptr_t i = 0; i < rows * width; ++i) prefetch(payload(objects[i])->unsafe_storage().unsafeGetStorageImpl(), 64);
  for (intptr_t row = 0; row < rows && !shape.in_kernel; ++row)
    for (intptr_t k = width - shape.numbers; k < width; ++k)
      if (const c10::StorageImpl* storage = payload(objects[row * width + k])->unsafe_storage().unsafeGetStorageImpl())
        __builtin_prefetch(storage->data_ptr().get());
  for (intptr_t row = 0; row < rows; ++row)
    if (!add_row(scan, group, indices[row], &objects[row * width], shape)) return false;
  return true;
}

bool before(const Row& a, const Row& b) {
  if (a.group != b.group) return a.group < b.group;
  return a.device != b.device ? a.device < b.device : a.dtypes != b.dtypes ? a.dtypes < b.dtypes : a.numbers < b.numbers;
}

void make_runs(Scan& scan) {
  auto& rows = scan.rows;
  if (!std::is_sorted(rows.begin(), rows.end(), before)) std::sort(rows.begin(), rows.end(), before);
  scan.sizes.resize(rows.size()), scan.ends.resize(rows.size()), scan.indices.resize(rows.size());
  scan.addresses.resize(scan.spans.size());
  void** addresses = scan.addresses.data();
  size_t shape_numbers = 0;
  for (const Row& row : rows) shape_numbers += row.shaped ? 2 + row.shaped->dim() : 0;
  scan.shapes.resize(shape_numbers);
  int64_t* shapes = scan.shapes.data();
  for (size_t first = 0, last = 0; first < rows.size(); first = last) {
    int64_t elements = 0;
    for (; last < rows.size() && !before(rows[first], rows[last]); ++last)
      scan.ends[last] = elements += scan.sizes[last] = rows[last].size, scan.indices[last] = rows[last].index;
    const Row& row = rows[first];
    scan.runs.push_back({row.group, row.device, row.dtypes, int64_t(last - first), row.numbers,
                         &scan.sizes[first], &scan.ends[first], &scan.indices[first], addresses, shapes, 0});
    for (size_t r = first; r < last && row.shaped; ++r) {
      *shapes++ = rows[r].shaped->dim(), *shapes++ = rows[r].shaped->is_contiguous();
      for (const int64_t size : rows[r].shaped->sizes()) *shapes++ = size;
    }
    scan.runs.back().shape_numbers = shapes - scan.runs.back().shapes;
    for (int64_t column = 0; column < row.width; ++column)
      for (size_t r = first; r < last; ++r) *addresses++ = (void*)scan.spans[rows[r].first + column].start;
  }
}

// Addresses seldom change between steps, and comparing them is cheaper than sorting them.
bool shares_written_memory(Scan& scan) {
  if (scan.spans == scan.clear_spans) return false;
  std::vector<Span> spans = scan.spans;
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.start < b.start; });
  uintptr_t reach = 0, written_reach = 0;
  for (const Span& span : spans) {
    if (span.start == span.end) continue;
    if (span.start < (span.written ? reach : written_reach)) return true;
    reach = std::max(reach, span.end);
    if (span.written) written_reach = std::max(written_reach, span.end);
  }
  scan.clear_spans = scan.spans;
  return false;
}

}  // namespace

// `constants` is [None, "grad", dict, Tensor, Parameter, spread_of, shard_of, a plain tensor], and is kept alive by the caller.
extern "C" void initialise(PyObject* constants) {
  PyObject** names[] = {&none, &grad_name, &dict_type, &tensor_type, &parameter_type, &spread_of, &shard_of};
  for (int index = 0; index < 7; ++index) *names[index] = PyList_GetItem(constants, index);
  host_sample = payload(PyList_GetItem(constants, 7));
}

// `samples` has a plain tensor for each device that is accepted.
// Returns the number of runs, or -1 to decline. Either way, `release` must follow.
extern "C" int64_t scan(PyObject* params, PyObject* keys, PyObject* states, PyObject* samples, const Shape* shapes, Run** runs) {
  Scan& s = current;
  s.rows.clear(), s.spans.clear(), s.operands.clear(), s.counts.clear(), s.written.clear(), s.runs.clear();
  s.position = s.first_index = 0;
  try {
    s.samples.clear();
    for (intptr_t device = 0; device < PyList_Size(samples); ++device)
      s.samples.push_back(payload(PyList_GetItem(samples, device)));
    for (intptr_t group = 0; group < PyList_Size(params); ++group) {
      PyObject* listed = PyList_GetItem(params, group);
      for (intptr_t first = 0; first < PyList_Size(listed); first += CHUNK)
        if (!add_chunk(s, group, listed, first, states, PyList_GetItem(keys, group), shapes[group])) return -1;
      s.first_index += PyList_Size(listed);
    }
    if (shares_written_memory(s)) return -1;
    make_runs(s);
  } catch (...) {
    return -1;
  }
  *runs = s.runs.data();
  return s.runs.size();
}

// As `scan`, and returns whether it finds the `count` runs in `kept` again. Those then get its addresses and numbers.
extern "C" int rescan(PyObject* params, PyObject* states, PyObject* keys, PyObject* samples, const Shape* shapes, Run* kept, int count) {
  Run* runs;
  if (scan(params, keys, states, samples, shapes, &runs) != count) return false;
  for (int index = 0; index < count; ++index) {
    const Run& run = runs[index];
    Run& old = kept[index];
    if (run.group != old.group || run.device != old.device || run.dtypes != old.dtypes || run.rows != old.rows) return false;
    if (!std::equal(run.sizes, run.sizes + run.rows, old.sizes) || !std::equal(run.indices, run.indices + run.rows, old.indices)) return false;
    std::copy_n(run.addresses, run.rows * (2 + shapes[run.group].alike + shapes[run.group].blocked), old.addresses);
    old.numbers = run.numbers;
  }
  return true;
}

// Appends the tensors of a run of this thread's last scan to `columns`, which is a list of lists.
extern "C" void gather(const Run* run, PyObject* columns) {
  const Scan& s = current;
  const Row* rows = &s.rows[run->sizes - s.sizes.data()];
  for (intptr_t column = 0; column < PyList_Size(columns); ++column)
    for (int64_t row = 0; row < run->rows; ++row)
      if (PyList_Append(PyList_GetItem(columns, column), s.operands[rows[row].first + column])) return;
}

// Completes this thread's last scan: advances the counts, and tells autograd what has changed.
extern "C" void commit(int advance) {
  const Scan& s = current;
  for (const Count& count : s.counts) write(count.address, count.dtype, count.taken + advance);
  // A bump is atomic, so the processor would wait out each miss alone. A version is one pointer to its counter.
  for (size_t i = 0, count = s.written.size(); i < count; ++i) {
    if (i + 2 * CHUNK < count) __builtin_prefetch(&s.written[i + 2 * CHUNK]->version_counter());
    if (i + CHUNK < count) __builtin_prefetch(*(void* const*)&s.written[i + CHUNK]->version_counter(), 1);
    if (s.written[i]->version_counter().enabled()) s.written[i]->bump_version();
  }
}

// Writes one value to a column of a run, which holds numbers on the host.
extern "C" void fill(const Run* run, int64_t column, double value) {
  for (int64_t row = 0; row < run->rows; ++row) write(run->addresses[column * run->rows + row], run->dtypes >> 3 * column & 7, value);
}

extern "C" void release() {
  // Freeing a tensor can run any Python code, another step included.
  auto& held = current.held;
  while (!held.empty()) {
    if (held.size() > CHUNK) prefetch(held[held.size() - CHUNK], 1);
    PyObject* object = held.back();
    held.pop_back();
    Py_DecRef(object);
  }
}
