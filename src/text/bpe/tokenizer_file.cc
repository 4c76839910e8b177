#include "text/bpe/tokenizer_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "io/files.h"

namespace forerun::bpe {
namespace {

using nlohmann::json;

// Nested Sequence components are flattened by recursion, so their depth must be limited.
constexpr size_t kMaxDepth = 128;

class Reader final : public json::json_sax_t {
 public:
  Reader(TokenizerFile& file, json& root) : file_(file), root_(root) {}

  bool null() override { return scalar(nullptr); }
  bool boolean(bool value) override { return scalar(value); }
  bool number_integer(std::int64_t value) override { return scalar(value); }
  bool number_float(double value, const std::string&) override { return scalar(value); }
  bool binary(json::binary_t&) override { return scalar(nullptr); }

  bool number_unsigned(std::uint64_t value) override {
    if (within_ != Within::kVocab || value > kMaxToken) return scalar(value);
    file_.spellings.push_back(key_);
    file_.ids.push_back(static_cast<Token>(value));
    return true;
  }

  bool string(std::string& value) override {
    if (within_ == Within::kPair) {
      file_.merges.push_back(value);
    } else if (within_ == Within::kMerges) {
      add_merge_line(value);
    } else {
      store(value);
    }
    return true;
  }

  bool key(std::string& name) override {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(size_t) override {
    const bool vocab = at_model_field("vocab");
    open(json::object());
    if (vocab) within_ = Within::kVocab;
    return true;
  }

  bool start_array(size_t) override {
    if (within_ == Within::kMerges) {
      within_ = Within::kPair;
      return true;
    }
    const bool merges = at_model_field("merges");
    open(json::array());
    if (merges) within_ = Within::kMerges;
    return true;
  }

  bool end_object() override { return close(); }

  bool end_array() override {
    if (within_ != Within::kPair) return close();
    end_merge();
    within_ = Within::kMerges;
    return true;
  }

  bool parse_error(size_t, const std::string&, const json::exception& error) override {
    fail("not valid JSON: {}", describe_json_error(error));
  }

 private:
  enum class Within { kRest, kVocab, kMerges, kPair };

  bool at_model_field(std::string_view name) const { return in_model_ && open_.size() == 2 && key_ == name; }

  json& store(json value) {
    if (within_ == Within::kVocab) fail("model.vocab must give \"{}\" an id from 0 to {}", key_, kMaxToken);
    if (within_ != Within::kRest) refuse_merge();
    if (open_.empty()) return root_ = std::move(value);
    json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back(std::move(value)) : parent[key_] = std::move(value);
  }

  bool scalar(json value) {
    store(std::move(value));
    return true;
  }

  void open(json container) {
    if (open_.size() == kMaxDepth) fail("the content nests deeper than {} levels", kMaxDepth);
    open_.push_back(&store(std::move(container)));
  }

  bool close() {
    open_.pop_back();
    within_ = Within::kRest;
    return true;
  }

  void add_merge_line(std::string_view line) {
    if (line.starts_with("#version")) return;  // the heading of the merges.txt it was converted from
    if (std::ranges::count(line, ' ') != 1) refuse_merge();
    const size_t space = line.find(' ');
    file_.merges.push_back(line.substr(0, space));
    file_.merges.push_back(line.substr(space + 1));
    end_merge();
  }

  void end_merge() {
    if (file_.merges.size() != 2 * (merge_count_ + 1)) refuse_merge();
    ++merge_count_;
  }

  [[noreturn]] void refuse_merge() const {
    fail(R"(model.merges[{}] must be two tokens, as "a b" or ["a", "b"])", merge_count_);
  }

  TokenizerFile& file_;
  json& root_;
  std::vector<json*> open_;  // the open containers; only the last grows, so the pointers stay valid
  std::string key_;
  bool in_model_ = false;
  Within within_ = Within::kRest;
  size_t merge_count_ = 0;
};

}  // namespace

TokenizerFile parse_tokenizer_file(std::string_view text) {
  const auto root = std::make_shared<json>();
  TokenizerFile file{.rest = root};
  Reader reader(file, *root);
  json::sax_parse(text, &reader);
  return file;
}

}  // namespace forerun::bpe
