#include "load/options.h"

#include <filesystem>

#include "base/fail.h"
#include "io/gguf/file.h"
#include "load/device_context.h"
#include "load/formats.h"
#include "load/sizing.h"

namespace forerun {

void check_range(const char* flag, std::optional<int> value, int least, int most) {
  if (value && (*value < least || *value > most))
    fail("{} is {}, but must be from {} to {}", OptionText(flag), *value, least, most);
}

void check_options(const EngineOptions& options) {
  if (options.device != "auto" && options.device != "cpu" && options.device != "cuda")
    fail("--device is \"{}\", but must be auto, cpu or cuda", options.device);
  if (options.task != "auto" && options.task != "generate" && options.task != "embed" &&
      options.task != "rerank")
    fail("--task is \"{}\", but must be auto, generate, embed or rerank", options.task);
  if (names_drafter_files(options.draft) && options.draft.find('/') == std::string::npos &&
      !std::filesystem::exists(options.draft)) {
    fail(
        "--draft is \"{}\", but must be auto, none, lookup, self or mtp, or the folder, GGUF file or hub id "
        "of a drafter or a smaller model",
        options.draft);
  }
  if (options.draft_function && options.draft != "auto")
    fail("draft is \"{}\", but there is a draft function too; give only one", options.draft);
  if (options.draft_function && wants_ranks(options.parallel))
    fail("a draft function runs on one rank only; leave it or the parallel options out");
  if (!options.mmproj.empty() && options.language_model_only)
    fail("--mmproj names a vision tower, but --language-model-only leaves it out; give only one");
  if (!options.mmproj.empty() && !gguf::is_file(options.mmproj))
    fail("--mmproj is \"{}\", but must be the path of a GGUF file", options.mmproj);
  check_formats(options);
  link_rules_of(options);
  check_range("--draft-tokens", options.draft_tokens, 0, kMaxNodes - 1);
  check_range("--draft-window", options.draft_window, 1, 1 << 24);
  if (const double share = options.memory_share.value_or(1); !(share > 0 && share <= 1))
    fail("--gpu-memory-utilization is {}, but must be above 0 and at most 1", share);
  const auto check_gib = [](const char* flag, std::optional<double> given) {
    if (const double gib = given.value_or(0); !(gib >= 0 && gib <= 1e6))
      fail("{} is {}, but must be from 0 to a million", OptionText(flag), gib);
  };
  check_gib("--kv-host-gib", options.kv_host_gib);
  if (!(options.kv_dir_gib > 0 && options.kv_dir_gib <= 1e6))
    fail("--kv-dir-gib is {}, but must be above 0 and at most a million", options.kv_dir_gib);
  if (!options.kv_dir.empty() && (!options.prefix_cache || options.kv_host_gib == 0))
    fail("--kv-dir needs the prefix cache and some host memory; leave it out, or turn those on");
  if (!options.kv_dir.empty() && wants_ranks(options.parallel))
    fail("--kv-dir works on one rank only; leave it or the parallel options out");
  check_range("--cpu-experts", options.cpu_experts, 0, 1 << 20);
  check_range("--cpu-layers", options.cpu_layers, 0, 1 << 20);
  check_gib("--expert-cache-gib", options.expert_cache_gib);
  check_range("--tp", options.parallel.tensor, 1, 1024);
  check_range("--dp", options.parallel.data, 1, 1024);
  check_range("--cp", options.parallel.context, 1, 1024);
  check_range("--pp", options.parallel.pipeline, 1, 1024);
  check_range("--dcp", options.parallel.decode_context, 1, 64);
  check_range("--ep", options.parallel.experts, 1, 1024);
  check_range("--threads", options.threads, 1, 1024);
  check_range("--max-model-len", options.max_model_len, 2, 1 << 24);
  check_range("--max-batch", options.max_batch, 1, 1 << 20);
  check_range("--image-max-tokens", options.image_max_tokens, 1, 1 << 16);
  check_range("--prefill-chunk", options.prefill_chunk, 1, kMaxPrefillChunk);
  check_range("--kv-cache-tokens", options.kv_cache_tokens, kBlockTokens, kMaxCacheTokens);
}

const char* describe(Task task) {
  return task == Task::kEmbed    ? "embeds texts"
         : task == Task::kRerank ? "reranks documents"
                                 : "generates text";
}

void check_max_model_len(const EngineOptions& options, int model_length) {
  if (const int asked = options.max_model_len.value_or(0); asked > model_length)
    fail("--max-model-len is {}, but the model's context has {} tokens; ask for no more", asked,
         model_length);
}

LinkRules link_rules_of(const EngineOptions& options) {
  return {options.allowed_media_domains, options.allowed_local_media_path};
}

Notify notifier_of(const EngineOptions& options) {
  return options.on_notice ? options.on_notice : [](const std::string&) {};
}

bool names_drafter_files(const std::string& draft) {
  return draft != "auto" && draft != "none" && draft != "lookup" && draft != "self" && draft != "mtp";
}

}  // namespace forerun
