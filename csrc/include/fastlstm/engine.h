// The fastlstm engine: forward and backward passes of LSTMs, GRUs and RNNs. See docs/cpp.md.
//
// T is float or double. Layer and Weights are immutable, so they are thread-safe and cheap to copy.
// A Context or a Stream supports one call at a time. In this header, a "row" of a batch is one
// sequence, and a token is one timestep of one sequence.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

namespace fastlstm {

using Index = std::ptrdiff_t;

// ---- Layer configuration

enum class Cell { kLstm, kGru, kRnn };
// kInt16 and kInt8 quantize the GEMM operands of a float layer, forward and backward, where that is
// faster.
enum class Precision { kFull, kInt16, kInt8 };
enum class Peephole { kNone, kDiagonal, kFull };

struct Activation {
  enum Kind {
    kIdentity,
    kSigmoid,
    kTanh,
    kRelu,
    kAffine,
    kLeakyRelu,
    kThresholdedRelu,
    kScaledTanh,
    kHardSigmoid,
    kElu,
    kSoftsign,
    kSoftplus,
    kKinds
  };

  Kind kind = kIdentity;
  double alpha = 0;
  double beta = 0;
};

// docs/cells.md gives the equations of each option. A cell ignores the options of other cells.
struct Config {
  Cell cell = Cell::kLstm;
  Index input_size = 0;
  Index hidden_size = 0;
  Index num_layers = 1;
  bool bias = true;
  bool bidirectional = false;
  bool reverse = false;
  double dropout = 0;
  double recurrent_dropout = 0;
  double zoneout = 0;
  double gate_clip = 0;  // 0 disables clipping
  // Empty selects the cell's defaults. Otherwise, the activations of one direction, or those of the
  // forward direction followed by those of the reverse direction.
  std::vector<Activation> activations = {};
  bool layer_norm = false;  // LSTM and GRU

  Precision precision = Precision::kFull;

  // LSTM
  Index proj_size = 0;
  bool input_gate = true;
  bool forget_gate = true;
  bool output_gate = true;
  bool coupled = false;
  Peephole peephole = Peephole::kNone;
  double cell_clip = 0;  // 0 disables clipping

  // GRU
  bool reset_after = true;

  // Enables dropout with caller-supplied, per-gate masks. Each token of x has one block per gate:
  // the gate's input features, then hidden_size mask values that multiply h. input_size is the
  // total size of all blocks. docs/cells.md lists the incompatible options.
  bool gate_masks = false;
};

struct ParameterShape {
  std::string name;  // as in PyTorch, such as "weight_ih_l0"
  Index rows;
  Index columns;  // 0 for a vector

  Index size() const { return columns ? rows * columns : rows; }
};

// The size of a tape, in elements of T.
struct TapeSize {
  Index per_token = 0;
  // Added for each of the first 48 tokens, because shorter calls are not quantized.
  Index per_early_token = 0;
  Index per_row = 0;
  Index extra = 0;

  // Throws std::bad_alloc if the size overflows.
  Index elements(Index tokens, Index rows) const;
};

// The names of the ISAs that this CPU supports, slowest first.
std::vector<std::string> available_isas();

template <class T>
class Layer {
 public:
  // Throws std::invalid_argument if `config` is invalid or this CPU does not support `isa`. An
  // empty `isa` selects the fastest.
  explicit Layer(const Config& config, const std::string& isa = "");

  // The effective configuration: `precision` has more bits if the ISA lacks kernels for the
  // requested one, as Arm does for kInt16.
  const Config& config() const;
  const std::vector<ParameterShape>& parameters() const;

  // A sublayer is one direction of one stacked layer. Its index is layer * directions + direction.
  Index sublayers() const;
  Index h_size() const;
  Index c_size() const;       // 0 for a GRU or an RNN
  Index output_size() const;  // directions * h_size()
  TapeSize tape_size(bool training, bool keeps_x = true) const;

  struct Impl;
  const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

// ---- Threads and memory

// The threads that an executor can currently provide.
struct Offer {
  int threads = 1;       // the maximum useful task count
  int slow_threads = 0;  // how many of `threads` would run on the efficiency cores of a hybrid CPU
  int fewest_woken = 0;  // the minimum number of threads that `run` wakes, whatever the task count
};

// Runs tasks on threads. The tasks may run in any order, and need not run concurrently.
class Executor {
 public:
  using Task = void (*)(void* data, int index);

  virtual ~Executor() = default;
  virtual Offer offer() = 0;
  // Prepares for up to `count` tasks, so that `run` need not allocate or lock.
  virtual void reserve(int /*count*/) {}
  // Calls task(data, index) once for each index in [0, count), and returns when all calls have
  // returned.
  virtual void run(int count, Task task, void* data) = 0;
};

// Creates an executor with one thread per physical core in the caller's affinity mask, or with
// OMP_NUM_THREADS threads if that is set. A container's CPU quota limits the count.
std::unique_ptr<Executor> make_default_executor();

class Allocator {
 public:
  virtual ~Allocator() = default;
  // Returns 64-byte-aligned memory, and may increase `bytes` to the allocated size. Throws
  // std::bad_alloc on failure.
  virtual char* allocate(Index& bytes) = 0;
  virtual void release(char* memory, Index bytes) noexcept = 0;
};

// Thrown by a call when the context's interrupt check returns true.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "the call was interrupted"; }
};

// The executor, scratch memory and interrupt check of a call. Scratch memory is reused across
// calls.
class Context {
 public:
  // If `executor` is null, calls run on the calling thread. `executor` and `allocator` must outlive
  // the context, and `allocator` must also outlive the weights that are packed with it.
  explicit Context(Executor* executor = nullptr, Allocator* allocator = nullptr);
  ~Context();

  // Long calls invoke check(data) every 100 ms on the calling thread, if the executor runs a task
  // on that thread. Returning true interrupts the call. `check` must not throw.
  void set_interrupt_check(bool (*check)(void* data), void* data);
  // Frees the scratch memory in excess of approximately `retained_bytes`.
  void release_scratch(Index retained_bytes = 0);

  struct Impl;
  Impl& impl() { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

// ---- Weights

// One parameter, contiguous and row-major.
template <class T>
struct Parameter {
  const T* values = nullptr;
  // For inference, a float matrix may be quantized. Its element (r, k) is then values[r] *
  // integers[r][k] * balance[k], where the smoothing scale balance[k] is the RMS of column k. If
  // `bits` is 8, the integers are within ±127. If it is 16, they are within ±16,383, and the L2
  // norm of each block of 256 in a row is at most 46,340.
  const std::int16_t* integers = nullptr;
  int bits = 0;
  const T* balance = nullptr;  // if null, the integers may use the full int16 range
};

enum class Pass { kForward, kBackward };

template <class T>
class Weights {
 public:
  // Borrows `parameters`, which are in the order of layer.parameters(). Each call reads their
  // current values.
  Weights(const Layer<T>& layer, std::vector<Parameter<T>> parameters);

  // Returns a copy that is prepacked for `pass`. It owns its memory, and makes calls faster.
  Weights packed(Context& context, Pass pass = Pass::kForward) const;

  const Layer<T>& layer() const;

  struct Impl;
  const Impl& impl() const { return *impl_; }

 private:
  explicit Weights(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<const Impl> impl_;
};

// ---- Calls

// A strided array of shape (time, batch, feature) with contiguous features. Strides are in
// elements.
template <class T>
struct Sequence {
  T* data = nullptr;
  Index time_stride = 0;
  Index row_stride = 0;
};

// Contiguous arrays of shape (sublayer, batch, unit).
template <class T>
struct State {
  T* h = nullptr;
  T* c = nullptr;
};

// The timesteps that each sequence runs. lengths, mask and reset may be null; see docs/layers.md.
struct Batch {
  Index steps = 0;
  Index rows = 0;
  const std::int64_t* lengths = nullptr;
  Sequence<const std::uint8_t> mask = {};
  Sequence<const std::uint8_t> reset = {};
  // If true, the sequences are packed: they are concatenated on the time axis, without padding.
  bool end_to_end = false;

  // The sum of the sequence lengths.
  Index tokens() const;
};

// The arguments that a forward call and its backward call share.
template <class T>
struct Call {
  Batch batch = {};
  bool last_only = false;  // y has no time axis, and holds each direction's last output
  T* tape = nullptr;       // sized by Layer::tape_size; null for inference
  // Enables dropout and zoneout, with masks generated from `seed`; requires `tape`.
  bool training = false;
  std::uint64_t seed = 0;
  bool tape_keeps_x = true;  // if false, the tape is smaller and backward requires x
};

// Writes y, and overwrites the initial state in `state` with the final state.
template <class T>
void forward(Context& context, const Weights<T>& weights, const Call<T>& call, Sequence<const T> x,
             Sequence<T> y, State<T> state);

template <class T>
struct Gradients {
  Sequence<const T> y = {};  // input; null data means zeros
  // On entry the gradient of the final state, on return that of the initial state.
  State<T> state = {};
  Sequence<T> x = {};               // output, contiguous; not computed if data is null
  std::vector<T*> parameters = {};  // output, in the order of layer.parameters()
  // Optional output of shape (sublayer, time): the L2 norm of the gradient of h.
  double* step_norms = nullptr;
};

// `call`, `x` and the weight values must equal those of the forward call that wrote the tape. `x`
// is read only if call.tape_keeps_x is false.
template <class T>
void backward(Context& context, const Weights<T>& weights, const Call<T>& call,
              const Gradients<T>& gradients, Sequence<const T> x = {});

// Copies a gate ('i', 'f', 'g', 'o'; 'r', 'z', 'n') or the cell state ('c') of one stacked layer
// from the tape to `values`, with the directions concatenated on the feature axis. Padded and
// masked timesteps are not written. `weights` must be those of the forward call.
template <class T>
void read_tape(Context& context, const Weights<T>& weights, const Call<T>& call,
               Index stacked_layer, char name, Sequence<T> values);

// ---- Streams

// The recurrent state of `rows` sequences whose input arrives incrementally. The initial state is
// zero. `batch_indices` selects distinct sequences, and null selects all. If an index is out of
// range or repeated, the method returns false and has no effect.
template <class T>
class Stream {
 public:
  Stream(const Layer<T>& layer, Index rows, Allocator* allocator = nullptr);
  ~Stream();

  Index rows() const;
  State<T> state();

  // Sequence n of `batch`, x and y continues sequence batch_indices[n] of the stream. If the call
  // throws, the state is unchanged.
  [[nodiscard]] bool advance(Context& context, const Weights<T>& weights, const Batch& batch,
                             Sequence<const T> x, Sequence<T> y,
                             const std::int64_t* batch_indices = nullptr);
  // Reverts the last `advance`. Valid only directly after an `advance` that returned true.
  void undo();
  [[nodiscard]] bool reset(Index count, const std::int64_t* batch_indices = nullptr);

  // Preallocates the scratch memory and threads of one timestep in `context`. A step with packed
  // weights then never locks, allocates or frees, unless the executor's thread count increases.
  void reserve(Context& context, const Weights<T>& weights);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace fastlstm
