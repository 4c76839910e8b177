#pragma once

#include <string>

#include "checkpoint/tensors.h"
#include "io/fields.h"
#include "models/llama.h"

// What the configs of all trained drafters share.
namespace forerun {

// Refuses a newer format of Forerun's trainer, a drafter for a model of another width, and a reduced
// vocabulary without its table.
void check_drafter_config(const Fields& top, const Tensors& tensors, const DecoderConfig& target);

// Reads the config's flags that no tensor's shape can confirm, and reports those that were left to a default.
class DefaultedFlags {
 public:
  bool flag(std::optional<bool> given, const char* key, bool otherwise);
  bool flag(const Fields& fields, const char* key, bool otherwise) {
    return flag(fields.flag(key), key, otherwise);
  }
  void record(const char* key, const std::string& value);
  void report(const Fields& top, const Notify& notify) const;

 private:
  std::string taken_;
};

// The part of a config that describes its layers.
const Json& layer_config_of(const Json& config);

// A drafter's layers are Llama's, or with `head_norms` Qwen3's, whatever its config calls them. Any layer may
// have a sliding window.
LlamaConfig read_drafter_shape(const Json& layer_config, const std::string& source, bool head_norms,
                               const Notify& notify);

// Also finds the tensor with "model." before its name, as some trainers write it.
bool has_tensor(const Tensors& tensors, const std::string& name);

// Reports an embedding or a head that the drafter lacks, and so borrows from the target.
void note_borrowed_tables(const Fields& top, const Tensors& tensors, const Notify& notify);

}  // namespace forerun
