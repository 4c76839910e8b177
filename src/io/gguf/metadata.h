#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "io/gguf/file.h"

// Reads the metadata that several architectures have in common. `own` and keys lack the architecture's
// prefix.
namespace forerun::gguf {

// The values of expert_gating_func.
enum Gating : int { kSoftmaxGating = 1, kSigmoidGating = 2, kSqrtSoftplusGating = 4 };

// The values whose keys start with `prefix`, under their keys without it.
Json metadata_under(const File& file, const std::string& prefix);
// Empty if there is no such list.
std::vector<double> list_of(const File& file, const std::string& key);
// A number for each block, the MTP layer included. The key holds either such a list or one number for all.
std::vector<int> counts_by_layer(const File& file, const Fields& own, const std::string& key, int least = 1);
bool has_tensor_ending(const File& file, std::string_view ending);
// Reads a tensor with a divisor for each RoPE frequency.
std::vector<float> read_divisors(const File& file, const std::string& name, int pairs);
// Refuses any other gating function. A file may leave the key out.
void require_gating(const Fields& own, Gating gating);

void add_experts(const Fields& own, Json& config);  // the expert count and the experts per token
// DeepSeek-V3's fields for the routed experts: their count, width, groups and weights.
void add_routed_experts(const Fields& own, Json& config);
void add_indexer(const Fields& own, Json& config);  // that of DeepSeek's sparse attention
// The last nextn_predict_layers blocks are MTP layers.
void add_mtp_layers(const Fields& own, Json& config);
// RoPE rotates only rope.dimension_count elements of a head.
void add_partial_rope(const Fields& own, Json& config);
// M-RoPE: how many frequencies follow time, rows and columns. Leaves the field out if the file has none.
void add_rope_sections(const File& file, const Fields& own, Json& config);
// Leaves the field out if the file has no window, or one of 0.
void add_sliding_window(const Fields& own, Json& config);
// Sets layer_types: `other` for the layers without KV heads, and "full_attention" for the rest.
void add_hybrid_layers(const File& file, const Fields& own, const char* other, Json& config);

}  // namespace forerun::gguf
