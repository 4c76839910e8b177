#include "io/request_json.h"

#include <array>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "io/fields.h"

namespace forerun {
namespace {

constexpr std::size_t kMaxPackedIds = 1 << 23;
// An ordered_json object compares each new key with all earlier ones, so a byte of a key may be read 2,048
// times.
constexpr std::size_t kMaxKeyBytes = 16 << 20;

// A parse error quotes all text since the last string or number, with 8 bytes for each control character, and
// the message is copied several times.
void check_white_space(std::string_view text, std::string_view source) {
  constexpr int kMaxRun = 1 << 20;
  int run = 0;
  for (const unsigned char byte : text) {
    run = byte == '"' || (byte >= '0' && byte <= '9') ? 0 : run + static_cast<int>(byte < ' ');
    if (run > kMaxRun) fail("{} has over {} line breaks or tabs in one place; remove them", source, kMaxRun);
  }
}

// Builds the JSON value from SAX events. A container is built only when it ends, because an ordered_json
// object copies its values as it grows.
class RequestBuilder final : public nlohmann::json_sax<Json> {
 public:
  RequestBuilder(std::string_view text, std::string_view source, int depth, int& values_left, bool packs)
      : text_(text), source_(source), depth_(depth), values_left_(values_left), packs_(packs) {}

  Json build() {
    check_white_space(text_, source_);
    Json::sax_parse(text_, this);
    return std::move(open_[0].items[0]);
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // never called for JSON text

  bool number_unsigned(number_unsigned_t value) override {
    Container& list = open_.back();
    if (!list.packs || !list.items.empty() || value > INT32_MAX) return add(value);
    if (++packed_ > kMaxPackedIds)
      throw PromptTooLong(fmt::format("the prompt is too long: {} has over {} token ids; send fewer", source_,
                                      kMaxPackedIds));
    const auto id = std::bit_cast<std::array<std::uint8_t, 4>>(static_cast<std::int32_t>(value));
    list.ids.insert(list.ids.end(), id.begin(), id.end());
    return true;
  }

  bool start_object(std::size_t /*size*/) override { return open(false); }

  bool key(string_t& key) override {
    std::vector<std::string>& keys = open_.back().keys;
    if (std::ssize(keys) == kUntrustedJson.keys)
      fail("{} has an object with more than {} keys", source_, kUntrustedJson.keys);
    if (key_bytes_ += key.size(); key_bytes_ > kMaxKeyBytes)
      fail("{} has over {} bytes of keys; send less in one request", source_, kMaxKeyBytes);
    keys.push_back(std::move(key));
    return true;
  }

  bool end_object() override {
    constexpr std::size_t kSpareFields = 16;  // room for the fields that later code adds to a body
    Container members = close();
    Json::object_t object;
    object.reserve(members.keys.size() + (open_.size() == 1 ? kSpareFields : 0));
    for (std::size_t i = 0; i < members.keys.size(); ++i)
      object[members.keys[i]] = std::move(members.items[i]);
    return add(std::move(object));
  }

  bool start_array(std::size_t /*size*/) override {
    const std::vector<std::string>& keys = open_.back().keys;
    const bool is_named =
        packs_ && open_.size() == 2 && !keys.empty() && (keys.back() == "prompt" || keys.back() == "tokens");
    return open(is_named || open_.back().packs);
  }

  bool end_array() override {
    Container list = close();
    return add(list.ids.empty() ? Json(std::move(list.items)) : Json::binary(std::move(list.ids)));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    refuse_json(text_, source_, error);
  }

 private:
  struct Container {
    bool packs = false;
    Json::array_t items;
    std::vector<std::string> keys;
    std::vector<std::uint8_t> ids;  // packed int32s, used instead of `items` while all are token ids
  };

  bool open(bool packs) {
    if (std::ssize(open_) > depth_) fail("{} nests deeper than {} levels", source_, depth_);
    open_.push_back({packs});
    return true;
  }

  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  bool add(Json value) {
    Container& container = open_.back();
    values_left_ -= static_cast<int>(1 + container.ids.size() / 4);
    if (values_left_ < 0)
      fail("{} has over {} JSON values; send less in one request", source_, kMaxRequestValues);
    if (!container.ids.empty()) {
      const std::vector<std::int32_t> ids = unpacked_ids(std::exchange(container.ids, {}));
      container.items.assign(ids.begin(), ids.end());
    }
    container.items.push_back(std::move(value));
    return true;
  }

  std::string_view text_;
  std::string_view source_;
  int depth_;
  int& values_left_;
  bool packs_;
  std::size_t packed_ = 0;
  std::size_t key_bytes_ = 0;
  std::vector<Container> open_{1};  // the open containers; the first holds the result
};

}  // namespace

void replace_lone_surrogates(std::string& text) {
  const auto is_escape_from = [&](std::size_t at, unsigned first) {
    unsigned code = 0;
    if (at + 6 <= text.size() && text[at] == '\\' && text[at + 1] == 'u')
      code = std::from_chars(&text[at + 2], &text[at + 6], code, 16).ptr == &text[at + 6] ? code : 0;
    return code >= first && code < first + 0x400;
  };
  for (std::size_t at = 0; (at = text.find('\\', at)) != std::string::npos; at += 2) {
    const bool is_high = is_escape_from(at, 0xD800);
    if (is_high && is_escape_from(at + 6, 0xDC00)) {
      at += 6;
    } else if (is_high || is_escape_from(at, 0xDC00)) {
      text.replace(at + 2, 4, "fffd");
    }
  }
}

Json parse_request(std::string text, std::string_view source) {
  replace_lone_surrogates(text);
  int values_left = kMaxRequestValues;
  return RequestBuilder(text, source, kUntrustedJson.depth, values_left, true).build();
}

Json try_parse_embedded(std::string text, int depth, int& values_left) {
  replace_lone_surrogates(text);
  const int before = values_left;
  try {
    return RequestBuilder(text, "", depth, values_left, false).build();
  } catch (const Error&) {
    values_left = before;
    return Json::value_t::discarded;
  }
}

std::vector<std::int32_t> unpacked_ids(const std::vector<std::uint8_t>& packed) {
  std::vector<std::int32_t> ids(packed.size() / sizeof(std::int32_t));
  std::ranges::copy(packed, reinterpret_cast<std::uint8_t*>(ids.data()));
  return ids;
}

std::optional<std::vector<std::int32_t>> token_ids_of(const Json& list) {
  if (list.is_binary()) return unpacked_ids(list.get_binary());
  if (!list.is_array()) return std::nullopt;
  std::vector<std::int32_t> ids;
  for (const Json& entry : list) {
    const std::optional<int> id = as_integer(entry);
    if (!id) return std::nullopt;
    ids.push_back(*id);
  }
  return ids;
}

void unpack_token_ids(Json& body) {
  if (body.is_binary()) body = unpacked_ids(body.get_binary());
  if (!body.is_structured()) return;
  for (Json& item : body) unpack_token_ids(item);
}

}  // namespace forerun
