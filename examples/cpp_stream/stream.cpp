// Streams a sine wave through an LSTM, one sample at a time. docs/cpp.md says how to build it.
#include <fastlstm/engine.h>

#include <cmath>
#include <cstdio>
#include <random>

int main() {
  fastlstm::Config config;
  config.input_size = 1;
  config.hidden_size = 32;
  const fastlstm::Layer<float> layer(config);

  // A real program reads these from a file. They have PyTorch's names and shapes.
  std::mt19937 generator;
  std::uniform_real_distribution<float> uniform(-0.3f, 0.3f);
  std::vector<std::vector<float>> values;
  std::vector<fastlstm::Parameter<float>> parameters;
  for (const fastlstm::ParameterShape& shape : layer.parameters()) {
    std::printf("%s has %td values\n", shape.name.c_str(), shape.size());
    for (float& value : values.emplace_back(shape.size())) value = uniform(generator);
    parameters.push_back({values.back().data()});
  }

  fastlstm::Context context;  // without an executor, calls run on this thread
  const auto weights = fastlstm::Weights<float>(layer, parameters).packed(context);
  fastlstm::Stream<float> stream(layer, /*rows=*/1);
  stream.reserve(context, weights);

  const fastlstm::Batch one_step{/*steps=*/1, /*rows=*/1};
  std::vector<float> y(layer.output_size());
  for (int t = 0; t < 100; ++t) {
    const float x = std::sin(0.1f * t);
    if (!stream.advance(context, weights, one_step, {&x}, {y.data()})) return 1;
    if (t % 20 == 0) std::printf("step %d: y[0] = %f\n", t, y[0]);
  }
}
