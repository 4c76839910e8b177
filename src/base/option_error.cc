#include "base/option_error.h"

#include <algorithm>

namespace forerun {
namespace {

// The flags that forerun.LLM has an argument for.
constexpr std::pair<std::string_view, std::string_view> kPythonArguments[] = {
    {"--allowed-local-media-path", "allowed_local_media_path"},
    {"--allowed-media-domains", "allowed_media_domains"},
    {"--chat-template", "chat_template"},
    {"--cpu-experts", "cpu_experts"},
    {"--cpu-layers", "cpu_layers"},
    {"--dcp", "decode_context_parallel_size"},
    {"--device", "device"},
    {"--dp", "data_parallel_size"},
    {"--draft", "draft"},
    {"--draft-quant", "draft_quantization"},
    {"--draft-tokens", "draft_tokens"},
    {"--draft-window", "draft_window"},
    {"--expert-cache-gib", "expert_cache_gib"},
    {"--gpu-memory-utilization", "gpu_memory_utilization"},
    {"--image-max-tokens", "image_max_tokens"},
    {"--kv-cache-dtype", "kv_cache_dtype"},
    {"--kv-cache-tokens", "kv_cache_tokens"},
    {"--language-model-only", "language_model_only"},
    {"--kv-dir", "kv_dir"},
    {"--kv-dir-gib", "kv_dir_gib"},
    {"--kv-host-gib", "kv_host_gib"},
    {"--lora", "lora"},
    {"--max-batch", "max_num_seqs"},
    {"--max-model-len", "max_model_len"},
    {"--mmproj", "mmproj"},
    {"--pp", "pipeline_parallel_size"},
    {"--prefill-chunk", "prefill_chunk"},
    {"--quant", "quantization"},
    {"--threads", "threads"},
    {"--tp", "tensor_parallel_size"}};

std::string_view python_argument_for(std::string_view flag) {
  for (const auto& [known, argument] : kPythonArguments) {
    if (known == flag) return argument;
  }
  return flag;
}

}  // namespace

OptionText::OptionText(std::string_view text) : with_flags(text) {
  for (std::size_t start; (start = text.find("--")) != std::string_view::npos;) {
    const std::size_t end =
        std::min(text.find_first_not_of("-abcdefghijklmnopqrstuvwxyz", start), text.size());
    with_arguments.append(text.substr(0, start)).append(python_argument_for(text.substr(start, end - start)));
    text.remove_prefix(end);
  }
  with_arguments += text;
}

OptionText OptionText::of(const std::exception& error) {
  const auto* text = dynamic_cast<const OptionText*>(&error);
  return text != nullptr ? *text : OptionText(error.what(), error.what());
}

}  // namespace forerun
