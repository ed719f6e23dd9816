// A layer with random weights and input, and the CHECK macro of the native tests.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>

#include "fastlstm/engine.h"

#define CHECK(...) check_condition((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

inline void check_condition(bool condition, const char* expression, const char* file, int line) {
  if (condition) return;
  std::fprintf(stderr, "%s:%d: CHECK failed: %s\n", file, line, expression);
  std::exit(1);
}

template <class Error>
bool throws_exception(auto function) {
  try {
    function();
  } catch (const Error&) {
    return true;
  }
  return false;
}

using namespace fastlstm;

template <class T>
struct Results {
  std::vector<T> y, h, c, d_x, d_h, d_c;
  std::vector<std::vector<T>> d_parameters;

  // NaN compares unequal, so equality also shows that there is no NaN.
  bool operator==(const Results&) const = default;
};

// Arrays are time-major. The loss is the sum of d_y * y.
template <class T>
struct Problem {
  Problem(const Config& config, Index step_count, Index batch_size, const std::string& isa = "")
      : layer(config, isa), batch{.steps = step_count, .rows = batch_size} {
    for (const ParameterShape& shape : layer.parameters())
      parameters.push_back(make_random_values(shape.size()));
    x = make_random_values(step_count * batch_size * config.input_size);
    d_y = make_random_values(step_count * batch_size * layer.output_size());
  }

  std::vector<T> make_random_values(Index count) {
    std::vector<T> values(count);
    for (T& value : values) value = std::uniform_real_distribution<T>(-0.3, 0.3)(generator);
    return values;
  }

  Weights<T> borrow_weights() const {
    std::vector<Parameter<T>> borrowed;
    for (const std::vector<T>& values : parameters) borrowed.push_back({values.data()});
    return {layer, borrowed};
  }

  template <class Element>
  Sequence<Element> make_sequence(Element* data, Index width) const {
    return {data, batch.rows * width, width};
  }

  Results<T> forward(Context& context, T* tape = nullptr) const {
    Results<T> results;
    results.y.resize(d_y.size());
    results.h.resize(layer.sublayers() * batch.rows * layer.h_size());
    results.c.resize(layer.sublayers() * batch.rows * layer.c_size());
    fastlstm::forward(context, borrow_weights(), {.batch = batch, .tape = tape},
                      make_sequence(x.data(), layer.config().input_size),
                      make_sequence(results.y.data(), layer.output_size()),
                      {results.h.data(), results.c.data()});
    return results;
  }

  Results<T> run_forward_backward(Context& context) const {
    std::vector<T> tape(layer.tape_size(false).elements(batch.tokens(), batch.rows));
    Results<T> results = forward(context, tape.data());
    results.d_x.resize(x.size());
    results.d_h.resize(results.h.size());
    results.d_c.resize(results.c.size());
    Gradients<T> gradients{.y = make_sequence(d_y.data(), layer.output_size()),
                           .state = {results.d_h.data(), results.d_c.data()},
                           .x = make_sequence(results.d_x.data(), layer.config().input_size)};
    for (const std::vector<T>& values : parameters) {
      gradients.parameters.push_back(results.d_parameters.emplace_back(values.size()).data());
    }
    backward(context, borrow_weights(), {.batch = batch, .tape = tape.data()}, gradients);
    return results;
  }

  std::mt19937 generator;
  Layer<T> layer;
  Batch batch;
  std::vector<std::vector<T>> parameters;
  std::vector<T> x, d_y;
};
