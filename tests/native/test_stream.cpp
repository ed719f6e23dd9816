// Stream: sequence selection, undo and allocation.
#include "problem.h"

static long allocator_call_count = 0;  // allocate and release

namespace {

class CountingAllocator : public Allocator {
 public:
  char* allocate(Index& bytes) override {
    ++allocator_call_count;
    return static_cast<char*>(std::aligned_alloc(64, bytes));
  }
  void release(char* memory, Index) noexcept override {
    ++allocator_call_count;
    std::free(memory);
  }
};

void test_reserved_steps_match_single_call_and_do_not_allocate(Cell cell) {
  constexpr Index kSteps = 300, kBatchSize = 3, kInputSize = 5, kHiddenSize = 70;
  const Problem<float> problem(
      {.cell = cell, .input_size = kInputSize, .hidden_size = kHiddenSize, .num_layers = 2}, kSteps,
      kBatchSize);
  CountingAllocator allocator;
  Context context(nullptr, &allocator);
  const std::vector<float> expected = problem.forward(context).y;
  const Weights<float> weights = problem.borrow_weights().packed(context);
  Stream<float> stream(problem.layer, kBatchSize, &allocator);
  std::vector<float> y(expected.size());

  context.release_scratch();
  const long count_before_reserve = allocator_call_count;
  stream.reserve(context, weights);
  CHECK(allocator_call_count > count_before_reserve);
  const long count_before_steps = allocator_call_count;
  for (Index t = 0; t < kSteps; ++t) {
    CHECK(stream.advance(context, weights, {.steps = 1, .rows = kBatchSize},
                         {&problem.x[t * kBatchSize * kInputSize], 0, kInputSize},
                         {&y[t * kBatchSize * kHiddenSize], 0, kHiddenSize}));
  }
  CHECK(allocator_call_count == count_before_steps);
  CHECK(y == expected);
}

void test_advance_updates_only_selected_sequences_and_undo_reverts_it() {
  const Problem<float> problem({.cell = Cell::kGru, .input_size = 1, .hidden_size = 1}, 1, 2);
  Context context;
  Stream<float> stream(problem.layer, 3);
  float y[2];
  const auto advance = [&](std::int64_t first, std::int64_t second) {
    const std::int64_t batch_indices[] = {first, second};
    return stream.advance(context, problem.borrow_weights(), problem.batch,
                          {problem.x.data(), 0, 1}, {y, 0, 1}, batch_indices);
  };
  const float* const h = stream.state().h;
  CHECK(!advance(1, 1) && !advance(0, 3) && !advance(-1, 0));
  CHECK(advance(2, 0));
  const float first_output[] = {y[0], y[1]};
  CHECK(h[2] == first_output[0] && h[1] == 0 && h[0] == first_output[1] && first_output[0] != 0);
  CHECK(advance(1, 2));
  stream.undo();
  CHECK(h[2] == first_output[0] && h[1] == 0 && h[0] == first_output[1]);
}

}  // namespace

int main() {
  for (const Cell cell : {Cell::kLstm, Cell::kGru, Cell::kRnn}) {
    test_reserved_steps_match_single_call_and_do_not_allocate(cell);
  }
  test_advance_updates_only_selected_sequences_and_undo_reverts_it();
}
