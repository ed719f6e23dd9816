// Encodes a Config as an array of doubles. Compiled XLA programs store this encoding and outlive
// the process, so it must stay stable and cannot hold a pointer.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "fastlstm/engine.h"

namespace fastlstm {

// Calls visit(field) for each field, ending with the `activation_count` activations. gate_masks is
// not visited: it is an optional trailing value, which stored programs may lack.
void for_each_field(Config& config, Index activation_count, auto visit) {
  const auto visit_all = [&](auto&... fields) { (visit(fields), ...); };
  // This structured binding fails to compile if a field is added to Config.
  auto& [cell, input_size, hidden_size, num_layers, bias, bidirectional, reverse, dropout,
         recurrent_dropout, zoneout, gate_clip, activations, layer_norm, precision, proj_size,
         input_gate, forget_gate, output_gate, coupled, peephole, cell_clip, reset_after,
         gate_masks] = config;
  visit_all(cell, input_size, hidden_size, num_layers, bias, bidirectional, reverse, dropout,
            recurrent_dropout, zoneout, gate_clip, layer_norm, precision, proj_size, input_gate,
            forget_gate, output_gate, coupled, peephole, cell_clip, reset_after);
  activations.resize(activation_count);
  for (auto& [kind, alpha, beta] : activations) visit_all(kind, alpha, beta);
}

inline std::vector<double> encode_config(Config config) {
  const auto activation_count = Index(config.activations.size());
  std::vector<double> encoding{double(activation_count)};
  for_each_field(config, activation_count, [&](auto field) { encoding.push_back(double(field)); });
  if (config.gate_masks) encoding.push_back(1);
  return encoding;
}

inline Config decode_config(std::span<const double> encoding) {
  const std::size_t encoding_size = encoding.size();
  const auto read_next = [&] {
    if (encoding.empty()) {
      throw std::invalid_argument("the config encoding is truncated: it has " +
                                  std::to_string(encoding_size) + " values, expected more");
    }
    return std::exchange(encoding, encoding.subspan(1)).front();
  };
  Config config;
  for_each_field(config, Index(read_next()), [&]<class Field>(Field& field) {
    field = Field(std::conditional_t<std::is_enum_v<Field>, int, Field>(read_next()));
  });
  config.gate_masks = !encoding.empty() && read_next();
  return config;
}

}  // namespace fastlstm
