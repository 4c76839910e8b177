#pragma once

#include <string>
#include <vector>

#include "io/fields.h"
#include "state/image_grids.h"

namespace forerun {

struct Rope {
  std::vector<float> frequencies;  // for each pair of a head's elements, in radians per position
  float magnitude = 1;             // a factor on the cosines and sines
  int max_length = 0;              // the context length that it covers, with its scaling

  double base = 0;
  float mla_score_scale = 1;  // a factor on MLA's scores
  float gain = 1;             // a factor on whole queries and keys, also where they do not rotate

  // LongRoPE: these replace `frequencies` if the served context is longer than `short_length`.
  std::vector<float> long_frequencies;
  int short_length = 0;

  std::optional<RopeSections> sections;  // set for M-RoPE

  // Makes GQA multiply its scores by `scale`, in place of 1 / sqrt(head_dim).
  void scale_scores(double scale, int head_dim);
  void disable();  // NoPE: nothing rotates

  bool operator==(const Rope&) const = default;
};

Rope plain_rope(double base, int head_dim);

// The config's rope_scaling or rope_parameters for that type of layer. It is empty if there are none.
Fields rope_fields(const Fields& config, const std::string& layer_type);

// Reads rope_theta with rope_scaling, or rope_parameters, either of which may be split by `layer_type`.
// With a `rotary_dim` (partial RoPE), the frequencies are those of a head that wide, followed by zeros.
Rope read_rope(const Fields& config, const std::string& layer_type, int head_dim, int max_positions,
               int rotary_dim = 0);

// Reads M-RoPE's mrope_section.
RopeSections read_rope_sections(const Fields& config, RopeSections usual);

// The config's partial_rotary_factor, if it has one.
std::optional<double> partial_rotary_factor(const Fields& config,
                                            const std::string& layer_type = "full_attention");

}  // namespace forerun
