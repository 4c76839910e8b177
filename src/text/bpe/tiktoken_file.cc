#include "text/bpe/tiktoken_file.h"

#include <openssl/evp.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_set>

#include "base/fail.h"
#include "io/blanks.h"
#include "io/fields.h"
#include "io/gguf/pipelines.h"
#include "text/bpe/byte_alphabet.h"

namespace forerun::bpe {
namespace {

// Kimi's tokenizer class puts this many special tokens after the file's own.
constexpr int kSpecialTokens = 256;

std::optional<std::string> decode_base64(std::string_view text) {
  const size_t digits = std::min(text.find('='), text.size());
  const size_t padding = text.size() - digits;
  if (text.size() % 4 != 0 || padding > 2 || text.find_first_not_of('=', digits) != std::string_view::npos)
    return std::nullopt;
  std::string bytes(text.size() / 4 * 3, '\0');  // OpenSSL decodes the padding too
  if (EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(text.data()),
                      static_cast<int>(text.size())) != std::ssize(bytes))
    return std::nullopt;
  bytes.resize(bytes.size() - padding);
  return bytes;
}

std::optional<Token> parse_id(std::string_view text) {
  Token id = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), id);
  if (error != std::errc() || end != text.data() + text.size() || id < 0 || id > kMaxToken)
    return std::nullopt;
  return id;
}

[[noreturn]] void refuse_damage(const std::string& source, const std::string& cause) {
  fail("{} is damaged: {}; download it again", source, cause);
}

// Each line has a token in base64 and its rank, which is also its id. Like tiktoken, this skips empty lines.
TokenizerFile parse_ranks(std::string_view text, const std::string& source) {
  TokenizerFile file;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find('\n'), text.size() - 1) + 1;
    const std::string_view line = trimmed(text.substr(0, end));
    text.remove_prefix(end);
    if (line.empty()) continue;
    const size_t gap = std::min(line.find_first_of(kBlanks), line.size());
    const std::optional<std::string> bytes = decode_base64(line.substr(0, gap));
    if (!bytes) refuse_damage(source, fmt::format("line {} does not start with a token in base64", number));
    const std::optional<Token> rank = parse_id(trimmed(line.substr(gap)));
    if (!rank)
      refuse_damage(source, fmt::format("line {} does not end with a rank from 0 to {}", number, kMaxToken));
    file.spellings.push_back(spell_bytes(*bytes));
    file.ids.push_back(*rank);
  }
  return file;
}

// Returns the set of spellings, after checking that they and the ranks make a byte-level vocabulary.
std::unordered_set<std::string_view> check_ranks(const TokenizerFile& file, const std::string& source) {
  std::unordered_set<std::string_view> spellings(file.ids.size());
  std::vector<bool> is_used(file.ids.size());
  for (size_t entry = 0; entry < file.ids.size(); ++entry) {
    const Token rank = file.ids[entry];
    if (rank >= std::ssize(is_used))
      refuse_damage(source, fmt::format("it has rank {}, but only {} tokens", rank, is_used.size()));
    if (is_used[rank]) refuse_damage(source, fmt::format("two tokens have rank {}", rank));
    is_used[rank] = true;
    if (!spellings.insert(file.spellings[entry]).second)
      refuse_damage(source, fmt::format("the token of rank {} is listed twice", rank));
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (!spellings.contains(spell_bytes(std::string(1, static_cast<char>(byte)))))
      refuse_damage(source, fmt::format("it has no token for the byte 0x{:02X}", byte));
  }
  return spellings;
}

// The "added_tokens" of tokenizer.json, in order of id. `taken` has the spellings of the ordinary tokens.
nlohmann::json special_tokens(const Fields& config, std::unordered_set<std::string_view> taken) {
  const Token first = static_cast<Token>(taken.size());
  const auto added = [](const std::string& content, bool is_special) {
    return nlohmann::json{{"content", content}, {"special", is_special}, {"normalized", false}};
  };
  nlohmann::json tokens;
  for (Token id = first; id < first + kSpecialTokens; ++id)
    tokens.push_back(added(fmt::format("<|reserved_token_{}|>", id), true));

  const std::optional<Fields> names = config.object("added_tokens_decoder");
  if (!names) config.refuse("added_tokens_decoder", "an object that names the special tokens");
  for (const auto& [key, value] : names->json().items()) {
    const std::optional<Token> id = parse_id(key);
    const std::optional<Fields> token = names->object(key);
    if (!token || !id || *id < first || *id >= first + kSpecialTokens)
      names->refuse(key, fmt::format("a token with an id from {} to {}, since {} has {} tokens; check that "
                                     "both files are complete",
                                     first, first + kSpecialTokens - 1, kTiktokenFile, first));
    tokens[*id - first] = added(token->required_text("content"), token->flag("special").value_or(false));
  }
  // Added tokens are numbered in order, so an empty or repeated one would shift the ids after it.
  taken.insert("");
  for (const nlohmann::json& token : tokens) {
    const auto& content = token["content"].get_ref<const std::string&>();
    if (!taken.insert(content).second)
      config.refuse("added_tokens_decoder",
                    fmt::format("without the empty or repeated token {}", quote(content)));
  }
  return tokens;
}

}  // namespace

TokenizerFile read_tiktoken_file(const ModelFiles& files) {
  const std::string source = files.source(kTiktokenFile);
  const char* config_name = "tokenizer_config.json";
  if (!files.has(config_name))
    fail("{} needs a {}, which names its tokenizer class and special tokens; add it to the folder", source,
         config_name);
  const Json json = files.json(config_name);
  const Fields config(json, files.source(config_name) + ": ");
  if (config.text("tokenizer_class") != "TikTokenTokenizer")
    config.refuse("tokenizer_class", fmt::format("Kimi's TikTokenTokenizer, since {} does not hold its split "
                                                 "pattern and Forerun knows no other; add a tokenizer.json",
                                                 kTiktokenFile));

  TokenizerFile file = parse_ranks(files.text(kTiktokenFile), source);
  nlohmann::json rest = nlohmann::json::parse("{" + gguf::kimi_pipeline().steps + "}");
  rest["added_tokens"] = special_tokens(config, check_ranks(file, source));
  rest["model"] = {{"merges", nlohmann::json::array()}, {"ignore_merges", true}, {"merge_by_id", true}};
  file.rest = std::make_shared<const nlohmann::json>(std::move(rest));
  return file;
}

}  // namespace forerun::bpe
