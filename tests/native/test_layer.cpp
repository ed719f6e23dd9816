// Tests of the public API: parameter shapes, the reference LSTM, finite differences and errors.
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "problem.h"

static void test_parameter_names_and_shapes_match_pytorch() {
  const Layer<float> layer(
      {.input_size = 3, .hidden_size = 5, .num_layers = 2, .bidirectional = true, .proj_size = 2});
  const auto has_parameter = [&](int index, const char* name, Index rows, Index columns) {
    const ParameterShape& shape = layer.parameters()[index];
    return shape.name == name && shape.rows == rows && shape.columns == columns;
  };
  CHECK(layer.parameters().size() == 20);
  CHECK(has_parameter(0, "weight_ih_l0", 20, 3) && has_parameter(1, "weight_hh_l0", 20, 2) &&
        has_parameter(3, "bias_hh_l0", 20, 0));
  CHECK(has_parameter(4, "weight_hr_l0", 2, 5) && has_parameter(15, "weight_ih_l1_reverse", 20, 4));
  CHECK(layer.h_size() == 2 && layer.c_size() == 5 && layer.output_size() == 4);
}

static void test_lstm_matches_reference_equations(const std::string& isa) {
  constexpr Index kInputSize = 3, kHiddenSize = 19, kSteps = 6;
  const Problem<double> problem({.input_size = kInputSize, .hidden_size = kHiddenSize}, kSteps, 1,
                                isa);
  Context context;
  const std::vector<double> y = problem.forward(context).y;
  const auto& parameters = problem.parameters;
  std::vector<double> h(kHiddenSize), c(kHiddenSize);
  for (Index t = 0; t < kSteps; ++t) {
    const std::vector<double> h_prev = h;
    for (Index unit = 0; unit < kHiddenSize; ++unit) {
      const auto compute_preactivation = [&](Index gate) {
        const Index row = gate * kHiddenSize + unit;
        const double* x = &problem.x[t * kInputSize];
        return std::inner_product(x, x + kInputSize, &parameters[0][row * kInputSize],
                                  parameters[2][row]) +
               std::inner_product(h_prev.begin(), h_prev.end(), &parameters[1][row * kHiddenSize],
                                  parameters[3][row]);
      };
      const auto sigmoid = [&](Index gate) {
        return 1 / (1 + std::exp(-compute_preactivation(gate)));
      };
      c[unit] = sigmoid(1) * c[unit] + sigmoid(0) * std::tanh(compute_preactivation(2));
      h[unit] = sigmoid(3) * std::tanh(c[unit]);
      CHECK(std::abs(y[t * kHiddenSize + unit] - h[unit]) < 1e-15);
    }
  }
}

static void test_gradients_match_finite_differences(Cell cell) {
  Problem<double> problem({.cell = cell,
                           .input_size = 2,
                           .hidden_size = 3,
                           .num_layers = 2,
                           .bidirectional = true,
                           .zoneout = 0.2},
                          4, 3);
  const std::int64_t lengths[] = {4, 0, 2};
  problem.batch.lengths = lengths;
  Context context;
  const Results<double> results = problem.run_forward_backward(context);
  const auto check_gradient = [&](std::vector<double>& values,
                                  const std::vector<double>& gradient) {
    constexpr double kEpsilon = 1e-5;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double value = values[i];
      const auto compute_loss = [&](double perturbed) {
        values[i] = perturbed;
        const std::vector<double> y = problem.forward(context).y;
        values[i] = value;
        return std::inner_product(y.begin(), y.end(), problem.d_y.begin(), 0.0);
      };
      CHECK(std::abs((compute_loss(value + kEpsilon) - compute_loss(value - kEpsilon)) /
                         (2 * kEpsilon) -
                     gradient[i]) < 1e-10);
    }
  };
  check_gradient(problem.x, results.d_x);
  for (std::size_t i = 0; i < problem.parameters.size(); ++i) {
    check_gradient(problem.parameters[i], results.d_parameters[i]);
  }
}

static void test_invalid_arguments_throw() {
  const auto throws_invalid_argument = [](auto function) {
    return throws_exception<std::invalid_argument>(function);
  };
  CHECK(throws_invalid_argument([] { Layer<float>({.input_size = 1}); }));
  CHECK(throws_invalid_argument([] { Layer<float>({.input_size = 1, .hidden_size = 1}, "sve9"); }));
  CHECK(throws_invalid_argument(
      [] { Layer<float>({.input_size = 1, .hidden_size = 1, .activations = {{}}}); }));
  const Problem<float> problem({.input_size = 1, .hidden_size = 1}, 1, 1);
  CHECK(throws_invalid_argument([&] { Weights<float>(problem.layer, {}); }));
  Context context;
  float x = 0, y, h = 0, c = 0;
  const Call<float> call{.batch = problem.batch};
  CHECK(throws_invalid_argument(
      [&] { forward<float>(context, problem.borrow_weights(), call, {&x}, {&y}, {&h}); }));
  const Weights<float> backward_weights = problem.borrow_weights().packed(context, Pass::kBackward);
  CHECK(throws_invalid_argument(
      [&] { forward<float>(context, backward_weights, call, {&x}, {&y}, {&h, &c}); }));
  CHECK(throws_invalid_argument(
      [&] { backward(context, backward_weights, call, {.state = {&h, &c}}); }));
}

static void test_errors_give_argument_value_and_expected_value() {
  const auto get_message = [](auto function) {
    try {
      function();
    } catch (const std::invalid_argument& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  CHECK(get_message([] { Layer<float>({.input_size = 1}); }) ==
        "config.hidden_size is 0, expected 1 to 32768");
  CHECK(get_message([] { Layer<float>({.input_size = 1, .hidden_size = 1, .dropout = 1.5}); }) ==
        "config.dropout is 1.5, expected 0 to 1");

  const Problem<float> problem({.input_size = 1, .hidden_size = 1, .num_layers = 2}, 1, 1);
  const Weights<float> weights = problem.borrow_weights();
  Context context;
  std::vector<float> tape(problem.layer.tape_size(false).elements(1, 1));
  problem.forward(context, tape.data());
  const Call<float> call{.batch = problem.batch, .tape = tape.data()};
  float value, h[2], c[2];
  CHECK(get_message([&] { backward(context, weights, call, {.state = {h, c}}); }) ==
        "gradients.parameters has 0 pointers, expected 8");
  CHECK(get_message([&] { read_tape<float>(context, weights, call, 3, 'i', {&value}); }) ==
        "stacked_layer is 3, expected 0 to 1");
  CHECK(get_message([&] { read_tape<float>(context, weights, call, 0, 'r', {&value}); }) ==
        "name is 'r', expected one of the characters \"cifgo\"");
}

int main() {
  test_parameter_names_and_shapes_match_pytorch();
  for (const std::string& isa : available_isas()) test_lstm_matches_reference_equations(isa);
  for (const Cell cell : {Cell::kLstm, Cell::kGru, Cell::kRnn})
    test_gradients_match_finite_differences(cell);
  test_invalid_arguments_throw();
  test_errors_give_argument_value_and_expected_value();
}
