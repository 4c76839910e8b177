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
  bool merges_by_id = false;
};

// Most of the letters that have case, as DeepSeek-V2 lists them. Those that NFC would change, or that are
// written from right to left, are escaped.
constexpr const char* kDeepSeekLetters =
    R"(A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯԱ-ՖႠ-ჅᎠ-Ᏽᏸ-ᏽᲐ-ᲺᲽ-Ჿᴀ-ᴫᵫ-ᵷᵹ-ᶚ)"
    R"(Ḁ-ἕἘ-Ἕἠ-ὅὈ-Ὅὐ-ὗὙὛὝὟ-\x{1F7D}ᾀ-ᾴᾶ-ᾼ\x{1FBE}ῂ-ῄῆ-ῌῐ-\x{1FD3}ῖ-\x{1FDB}ῠ-Ῥῲ-ῴῶ-ῼ)"
    R"(ℂℇℊ-ℓℕℙ-ℝℤ\x{2126}ℨ\x{212A}-ℭℯ-ℴℹℼ-ℿⅅ-ⅉⅎↃↄⰀ-ⱻⱾ-ⳤⳫ-ⳮⳲⳳꙀ-ꙭꚀ-ꚛꜢ-ꝯꝱ-ꞇꞋ-ꞎꭰ-ꮿ)"
    R"(ﬀ-ﬆﬓ-ﬗＡ-Ｚａ-ｚ𐐀-𐑏𐒰-𐓓𐓘-𐓻\x{10C80}-\x{10CB2}\x{10CC0}-\x{10CF2}𑢠-𑣟\x{1E900}-\x{1E943})";

std::vector<PreTokenizerSpec> known_pre_tokenizers() {
  const std::string gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  const std::string clitic = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string blanks = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto words = [&](const char* letters, const char* digits) {
    return fmt::format(R"({0}|{1}[{2}]+|{3}| ?[^\s{2}\p{{N}}]+[\r\n]*|{4})", clitic, lead, letters, digits,
                       blanks);
  };
  const auto cased_letters = [&](const char* upper, const char* lower, const std::string& ending) {
    return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", lead, upper, lower, ending);
  };
  const auto cased_words = [&](const std::string& ending, const char* digits) {
    return fmt::format(
        R"({}|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{})",
        cased_letters(R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending), digits,
        blanks);
  };
  const char* digit = R"(\p{N})";
  const char* digits = R"(\p{N}{1,3})";
  // Kimi takes Han out of GPT-4o's two classes of letters with &&, which PCRE2 lacks. So these classes list
  // what they leave out. A lookahead would use stack for each letter of a word.
  const std::string kimi =
      fmt::format(R"(\p{{Han}}+|{}|{}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{})",
                  cased_letters(R"([^\p{Ll}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])",
                                R"([^\p{Lu}\p{Lt}\p{N}\p{P}\p{S}\p{Z}\p{C}\p{Han}])", clitic + "?"),
                  digits, blanks);
  const std::string deepseek_v3 =
      R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" + blanks;
  return {
      {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", "[0-9][0-9][0-9]"}},
      {{"gpt-2", "refact"}, {gpt2}},  // as in Granite 3.1's tokenizer.json, which has no step for digits
      {{"smollm", "starcoder"}, {digit, gpt2}},
      {{"dbrx"}, {words(R"(\p{L})", digits)}},  // also Phi-4 and Granite 4
      // The converter writes smaug-bpe for SmolLM3, and joyai-llm for DeepSeek-V4.
      {.names = {"smaug-bpe", "glm4", "glm5"},
       .patterns = {words(R"(\p{L})", digits)},
       .ignores_merges = true},
      {.names = {"llama-bpe", "llama3", "llama-v3"},
       .patterns = {words(R"(\p{L})", digits)},
       .ignores_merges = true,
       .adds_bos = true},
      {.names = {"lfm2"}, .patterns = {words(R"(\p{L})", digits)}, .adds_bos = true},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {words(R"(\p{L})", digit)}, .uses_nfc = true},
      {.names = {"qwen35"}, .patterns = {words(R"(\p{L}\p{M})", digit)}, .uses_nfc = true},
      {.names = {"gpt-4o"}, .patterns = {cased_words(clitic + "?", digits)}, .ignores_merges = true},
      {.names = {"minimax-m2"}, .patterns = {cased_words(clitic + "?", digits)}, .uses_nfc = true},
      // llama.cpp splits pixtral with Llama 3's pattern, but its vocabulary, which Nemotron shares, is
      // Tekken's.
      {.names = {"tekken", "pixtral"},
       .patterns = {cased_words("", digit)},
       .ignores_merges = true,
       .adds_bos = true},
      {{"deepseek-llm"},
       {R"([\r\n])", fmt::format(R"(\s?[{}]+)", kDeepSeekLetters), R"(\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+)",
        R"(\s+$)", R"([一-龥\x{800}-一가-\x{D7FF}]+)", digit}},
      {{"deepseek-v3", "joyai-llm"}, {digits, R"([一-龥\x{3040}-\x{30FF}]+)", deepseek_v3}},
      {.names = {"kimi-k2"}, .patterns = {kimi}, .ignores_merges = true, .merges_by_id = true},
  };
}

Pipeline byte_level(const PreTokenizerSpec& spec) {
  std::string splits;
  for (const std::string& pattern : spec.patterns)
    splits += fmt::format(R"({{"type":"Split","behavior":"Isolated","pattern":{{"Regex":{}}}}},)",
                          dump_json(pattern));
  return {.steps = fmt::format(
              R"("normalizer":{},"decoder":{{"type":"ByteLevel"}},"pre_tokenizer":{{"type":"Sequence",)"
              R"("pretokenizers":[{}{{"type":"ByteLevel","add_prefix_space":false,"use_regex":false}}]}})",
              spec.uses_nfc ? R"({"type":"NFC"})" : "null", splits),
          .is_sentencepiece = false,
          .ignores_merges = spec.ignores_merges,
          .adds_bos = spec.adds_bos,
          .merges_by_id = spec.merges_by_id};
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

Pipeline kimi_pipeline() {
  const Json metadata{{"tokenizer.ggml.model", "gpt2"}, {"tokenizer.ggml.pre", "kimi-k2"}};
  return pipeline_of(Fields(metadata, ""));
}

}  // namespace forerun::gguf
