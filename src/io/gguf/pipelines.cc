#include "io/gguf/pipelines.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

namespace forerun::gguf {
namespace {

// The pre-tokenizer of a family of byte-level tokenizers. Each pattern splits the previous one's pieces.
struct PreTokenizerSpec {
  std::vector<std::string_view> names;  // in tokenizer.ggml.pre
  std::vector<std::string> patterns;
  bool uses_nfc = false;
  bool ignores_merges = false;
  bool adds_bos = false;
};

std::vector<PreTokenizerSpec> known_pre_tokenizers() {
  const std::string gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  const std::string clitic = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string blanks = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words = [&](const char* letters, const char* digits) {
    return fmt::format(R"({0}|{1}[{2}]+|{3}| ?[^\s{2}\p{{N}}]+[\r\n]*|{4})", clitic, lead, letters, digits,
                       blanks);
  };
  const auto cased_words = [&](const std::string& ending, const char* digits) {
    return fmt::format(R"({0}{1}*{2}+{3}|{0}{1}+{2}*{3}|{4}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{5})", lead,
                       R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending, digits,
                       blanks);
  };
  const char* digit = R"(\p{N})";
  const char* digits = R"(\p{N}{1,3})";
  return {
      {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", "[0-9][0-9][0-9]"}},
      {{"gpt-2", "refact"}, {gpt2}},  // as in Granite 3.1's tokenizer.json, which has no step for digits
      {{"smollm", "starcoder"}, {digit, gpt2}},
      {{"dbrx", "smaug-bpe"}, {words(R"(\p{L})", digits)}},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .patterns = {words(R"(\p{L})", digits)},
       .ignores_merges = true,
       .adds_bos = true},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {words(R"(\p{L})", digit)}, .uses_nfc = true},
      {.names = {"qwen35"}, .patterns = {words(R"(\p{L}\p{M})", digit)}, .uses_nfc = true},
      {.names = {"gpt-4o"}, .patterns = {cased_words(clitic + "?", digits)}, .ignores_merges = true},
      {.names = {"tekken"}, .patterns = {cased_words("", digit)}, .ignores_merges = true, .adds_bos = true},
  };
}

Pipeline byte_level(const PreTokenizerSpec& spec) {
  std::string splits;
  for (const std::string& pattern : spec.patterns)
    splits += fmt::format(R"({{"type":"Split","behavior":"Isolated","pattern":{{"Regex":{}}}}},)",
                          dump_json(pattern));
  return {fmt::format(
              R"("normalizer":{},"decoder":{{"type":"ByteLevel"}},"pre_tokenizer":{{"type":"Sequence",)"
              R"("pretokenizers":[{}{{"type":"ByteLevel","add_prefix_space":false,"use_regex":false}}]}})",
              spec.uses_nfc ? R"({"type":"NFC"})" : "null", splits),
          false, spec.ignores_merges, spec.adds_bos};
}

Pipeline sentencepiece(bool adds_space, bool has_merges) {
  return {fmt::format(R"("normalizer":{{"type":"Sequence","normalizers":[{})"
                      R"({{"type":"Replace","pattern":{{"String":" "}},"content":"▁"}}]}},)"
                      R"("decoder":{{"type":"Sequence","decoders":[)"
                      R"({{"type":"Replace","pattern":{{"String":"▁"}},"content":" "}},)"
                      R"({{"type":"ByteFallback"}},{{"type":"Fuse"}}{}]}})",
                      adds_space ? R"({"type":"Prepend","prepend":"▁"},)" : "",
                      adds_space ? R"(,{"type":"Strip","content":" ","start":1,"stop":0})" : ""),
          true, false, true, has_merges};
}

}  // namespace

Pipeline pipeline_of(const Fields& metadata) {
  const std::string model = metadata.required_text("tokenizer.ggml.model");
  if (model == "llama")
    return sentencepiece(metadata.flag("tokenizer.ggml.add_space_prefix").value_or(true), false);
  if (model == "gemma4") {
    Pipeline pipeline = sentencepiece(false, true);
    pipeline.needs_bos = true;  // early files say otherwise, and the model then writes nonsense
    return pipeline;
  }
  if (model != "gpt2") metadata.refuse("tokenizer.ggml.model", "gpt2 or llama or gemma4");
  const std::string name = metadata.text("tokenizer.ggml.pre").value_or("");
  std::vector<std::string_view> known;
  for (const PreTokenizerSpec& spec : known_pre_tokenizers()) {
    if (std::ranges::count(spec.names, name) > 0) return byte_level(spec);
    known.insert(known.end(), spec.names.begin(), spec.names.end());
  }
  metadata.refuse("tokenizer.ggml.pre", fmt::format("one of {}; use the model's safetensors, or a newer copy",
                                                    fmt::join(known, ", ")));
}

}  // namespace forerun::gguf
