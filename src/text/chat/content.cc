#include "text/chat/content.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/fail.h"
#include "io/base64.h"
#include "io/fields.h"
#include "io/link_rules.h"
#include "text/chat_template.h"
#include "text/utf8.h"

namespace forerun {
namespace {

// Decodes base64. Nullopt unless the result is UTF-8 text.
std::optional<std::string> decode_text(std::string_view base64) {
  std::string text = decode_base64(base64).value_or("");
  const bool is_text = !text.empty() && is_valid_utf8(text) && text.find('\0') == std::string::npos &&
                       !text.starts_with("%PDF-");
  return is_text ? std::optional(std::move(text)) : std::nullopt;
}

// `file` is Anthropic's source, OpenAI's file, or MCP's resource.
std::optional<std::string> text_of_file(const Json& file, const Notify& notify) {
  if (file.contains("content")) return text_of_content(file["content"], notify);
  if (file.contains("text")) return std::string(string_at(file, "text"));
  if (string_at(file, "type") == "text") return std::string(string_at(file, "data"));
  for (const char* key : {"data", "file_data", "blob"}) {
    const std::string_view data = string_at(file, key);
    if (!data.empty()) return decode_text(data);
  }
  return std::nullopt;
}

// The file's first name or URL that is short enough for the note that replaces it.
std::string_view name_of(const Json& part, const Json& file) {
  constexpr std::size_t kLongestName = 500;
  for (const char* key : {"title", "filename", "name", "url", "uri", "image_url", "file_url", "file_id"}) {
    for (const std::string_view name : {string_at(part, key), string_at(file, key)}) {
      if (!name.empty() && name.size() <= kLongestName && !name.starts_with("data:")) return name;
    }
  }
  return "";
}

// Whether a field is useless to a text model: media, or a provider's encrypted data or signature.
bool is_opaque(const Json& owner, const std::string& key) {
  constexpr std::size_t kShortestCipher = 100;
  const std::string_view text = string_at(owner, key.c_str());
  const std::string_view type = string_at(owner, "type");
  return key.starts_with("encrypted_") ||
         (key == "signature" && text.size() > kShortestCipher && text.find(' ') == std::string_view::npos) ||
         (text.starts_with("data:") && text.substr(0, text.find(',')).ends_with(";base64")) ||
         (key == "data" && (type == "base64" || type == "image" || type == "audio")) ||
         (key == "result" && type == "image_generation_call");
}

// The part's text, or null if it is not a text part. A tool's result may merely have a field named `text`.
const Json* text_in(const Json& part) {
  if (part.is_string()) return &part;
  const std::string_view type = string_at(part, "type");
  const char* key = type == "refusal" ? "refusal" : "text";
  const bool is_text = type == "refusal" || type.ends_with("text") || part.size() == 1;
  return is_text && part.contains(key) && part[key].is_string() ? &part[key] : nullptr;
}

Json readable_part_of(const Json& value) {
  if (!value.is_structured()) return value;
  Json kept(value.type());
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_array()) {
      kept.push_back(readable_part_of(*item));
    } else if (item.key() != "cache_control") {
      kept[item.key()] = is_opaque(value, item.key()) ? Json("(left out)") : readable_part_of(*item);
    }
  }
  return kept;
}

// "image", "audio", "video" or "document", or empty for a part that is not a file.
std::string_view kind_of(const Json& part) {
  static const std::map<std::string_view, std::string_view> kinds{
      {"image", "image"},      {"image_url", "image"},           {"input_image", "image"},
      {"image_file", "image"}, {"computer_screenshot", "image"}, {"audio", "audio"},
      {"audio_url", "audio"},  {"input_audio", "audio"},         {"video", "video"},
      {"video_url", "video"},  {"input_video", "video"},         {"document", "document"},
      {"file", "document"},    {"input_file", "document"},       {"resource", "document"}};
  const auto found = kinds.find(string_at(part, "type"));
  return found != kinds.end() ? found->second : "";
}

// The object that describes a file part's file.
const Json& file_in(const Json& part) {
  const std::string type(string_at(part, "type"));
  return part.contains("source")                         ? part["source"]
         : part.contains(type) && part[type].is_object() ? part[type]
                                                         : part;
}

// An image part's base64 or URL. Empty if it has neither.
std::string_view source_of(const Json& part) {
  for (const char* key : {"data", "url", "image_url", "image"}) {
    if (const std::string_view source = string_at(file_in(part), key); !source.empty()) return source;
  }
  return "";
}

std::string text_of_part(const Json& part, const Notify& notify, const ReadImage& read_image) {
  if (const Json* text = text_in(part)) return text->get<std::string>();
  const std::string_view kind = kind_of(part);
  if (kind.empty()) return dump_json(string_at(part, "type").empty() ? part : readable_part_of(part));
  if (kind == "image" && read_image) return read_image(part);
  const Json& file = file_in(part);
  const std::string_view name = name_of(part, file);
  if (std::optional<std::string> text = kind == "document" ? text_of_file(file, notify) : std::nullopt) {
    for (const std::string_view heading : {string_at(part, "context"), name}) {
      if (!heading.empty()) text->insert(0, fmt::format("{}\n", heading));
    }
    return *std::move(text);
  }
  const char* readable = read_image ? "text and images" : "text";
  notify(fmt::format("a conversation's {} is replaced by a note, since the model reads only {}", kind,
                     readable));
  return fmt::format("[{}{}{} left out: this model reads only {}]", kind, name.empty() ? "" : " ", name,
                     readable);
}

}  // namespace

bool holds_data(const Json& content) {
  if (!content.is_array()) return !content.is_null() && text_in(content) == nullptr;
  return std::any_of(content.begin(), content.end(), holds_data);
}

bool holds_image(const Json& content) {
  return content.is_array() ? std::any_of(content.begin(), content.end(), holds_image)
                            : kind_of(content) == "image";
}

bool any_image_source(const Json& value, const std::function<bool(std::string_view source)>& matches) {
  if (kind_of(value) == "image" && matches(source_of(value))) return true;
  return value.is_structured() &&
         std::ranges::any_of(value, [&](const Json& inner) { return any_image_source(inner, matches); });
}

std::string file_or_link(std::string_view source) {
  if (is_link(source)) return std::string(source);
  std::optional<std::string> bytes = decode_base64(source);
  if (!bytes && source.starts_with("data:")) fail("its data is not valid base64; encode the file again");
  if (!bytes) fail("it is not base64, or a data, http, https or file URL; send it as one of those");
  if (is_link(*bytes)) fail("its data is a link in base64; send the link as it is");
  return *std::move(bytes);
}

std::optional<std::string> image_file_of(const Json& part) {
  if (part.size() == 1) return std::nullopt;
  const std::string_view source = source_of(part);
  if (source.empty()) fail("it has no data or URL, and Forerun stores no files for ids; send a data URL");
  return file_or_link(source);
}

std::string text_of_content(const Json& content, const Notify& notify, const ReadImage& read_image) {
  if (content.is_null()) return "";
  if (!content.is_array()) return text_of_part(content, notify, read_image);
  std::string joined;
  for (const Json& part : content) {
    const std::string text = text_of_part(part, notify, read_image);
    if (&part != &content.front() && !joined.ends_with(kImageMark) && !text.starts_with(kImageMark))
      joined += '\n';
    joined += text;
  }
  return joined;
}

}  // namespace forerun
