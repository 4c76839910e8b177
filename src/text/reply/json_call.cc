#include <nlohmann/json.hpp>

#include "io/json_scanner.h"
#include "text/reply/call_reader.h"
#include "text/reply/json_repair.h"

namespace forerun {
namespace {

// Reads a call that is one object, with the form's own keys or with `name` and `arguments`.
class JsonCall final : public CallReader {
 public:
  JsonCall(const ReplyRules& rules, bool has_open_tag)
      : rules_(rules), form_(rules.syntax->calls), has_open_tag_(has_open_tag), repair_(end_tags_of(form_)) {}

  bool has_name() const override { return has_name_; }
  std::string_view unread() const override { return repair_.end_tag(); }
  bool complete(bool /*is_tentative*/, ReplyParts& /*parts*/) override { return has_name_ && !in_arguments_; }

  Status take(char byte, ReplyParts& parts) override {
    // Prose and code have braces too, and must not be held back.
    if (!has_open_tag_ && text_ == "{" && !is_blank(byte) && byte != '"' && byte != '\'')
      return Status::kNoCall;
    std::string json;
    repair_.take(byte, json);
    for (const char each : json) {
      if (const Status status = take_repaired(each, parts); status != Status::kIncomplete) return status;
    }
    return Status::kIncomplete;
  }

  void flush(ReplyParts& parts) override {
    const std::string json = repair_.flush();
    if (in_arguments_) add_part(parts, ReplyPart::Kind::kArguments, json);
  }

 private:
  static constexpr int kFirstKeys = 4;  // `arguments` is streamed only if it is among this many first keys

  bool holds_arguments(const std::string& key) const {
    return key == "arguments" || key == "parameters" || (form_.is_json() && key == form_.arguments_key);
  }

  // Renames the form's own keys to `name` and `arguments`.
  Json with_usual_keys(Json call) const {
    for (const auto& [own, usual] : {std::pair(form_.name_key, "name"), {form_.arguments_key, "arguments"}}) {
      if (!form_.is_json() || own == usual || !call.contains(own)) continue;
      call[usual] = Json(call[own]);
      call.erase(own);
    }
    return call;
  }

  Status take_repaired(char byte, ReplyParts& parts) {
    if (expects_value_ && !is_blank(byte)) {
      expects_value_ = false;
      if (!begin_value(byte, parts)) return Status::kNoCall;
    }
    const bool is_outside = scanner_.take(byte);
    if (in_arguments_) add_part(parts, ReplyPart::Kind::kArguments, {&byte, 1});
    in_arguments_ = in_arguments_ && scanner_.depth() > 1;
    if (!has_name_) {
      text_ += byte;
      expects_value_ =
          expects_value_ || (is_outside && byte == ':' && scanner_.depth() == 1 && ++keys_ <= kFirstKeys);
    }
    if (scanner_.depth() > 0) return Status::kIncomplete;
    return has_name_ || take_whole(parts) ? Status::kEnded : Status::kNoCall;
  }

  // Emits the name if it is callable. Without an opening tag, only the name tells a call from a JSON answer.
  bool emit_name(const Json& call, ReplyParts& parts) {
    const Json name = call.value("name", Json());
    has_name_ = name.is_string() && rules_.may_call(name.get<std::string>(), has_open_tag_,
                                                    form_.is_json() && form_.starts_bare());
    if (has_name_) add_part(parts, ReplyPart::Kind::kCall, name.get<std::string>());
    return has_name_;
  }

  // Called at the first byte of a top-level value. Returns whether the object may still be a call.
  bool begin_value(char first, ReplyParts& parts) {
    const Json so_far = try_parse_json(text_ + "null}");
    if (!so_far.is_object()) return false;
    const std::string& key = std::prev(so_far.end()).key();
    in_arguments_ = holds_arguments(key) && first == '{' && emit_name(with_usual_keys(so_far), parts);
    return has_open_tag_ || holds_arguments(key) || key == "name" || key == "type" ||
           form_.head.find(dump_json(key)) != std::string::npos;
  }

  // The arguments of a call without `arguments`: those under a key such as `args`, or else its other fields.
  Json other_arguments(Json call) const {
    const Tool* tool = call["name"].is_string() ? rules_.find(call["name"].get<std::string>()) : nullptr;
    const Json declared = tool != nullptr ? tool->parameters->value("properties", Json()) : Json();
    call.erase("name");
    if (call.value("type", Json()) == "function") call.erase("type");
    Json wrapper = call;
    for (const char* label : {"type", "id"}) wrapper.erase(label);
    if (wrapper.size() != 1 || declared.contains(wrapper.begin().key())) return call;
    const std::string& key = wrapper.begin().key();
    const bool is_usual_key = key == "args" || key == "input" || key == "params" || key == "kwargs";
    if (!is_usual_key && call.size() > 1) return call;
    const Json& value = wrapper.front();
    const bool is_text_of_object = value.is_string() && parse_repaired(value.get<std::string>()).is_object();
    return value.is_object() || (is_usual_key && (value.is_null() || is_text_of_object)) ? value : call;
  }

  bool take_whole(ReplyParts& parts) {
    Json call = try_parse_json(text_);
    if (!call.is_object()) return false;
    if (!call.contains("name") && call.value("function", Json()).is_object()) call = Json(call["function"]);
    call = with_usual_keys(std::move(call));
    Json arguments =
        call.value("arguments", call.value("parameters", has_open_tag_ ? other_arguments(call) : Json()));
    if (arguments.is_string())
      arguments = arguments == Json("") ? Json() : parse_repaired(arguments.get<std::string>());
    if (arguments.is_null() && has_open_tag_) arguments = Json::object();
    if (!arguments.is_object() || !emit_name(call, parts)) return false;
    add_part(parts, ReplyPart::Kind::kArguments, dump_json(arguments));
    return true;
  }

  const ReplyRules& rules_;
  const CallForm& form_;
  bool has_open_tag_;
  JsonRepair repair_;
  JsonScanner scanner_;
  std::string text_;
  int keys_ = 0;
  bool expects_value_ = false;
  bool has_name_ = false;
  bool in_arguments_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_json_call(const ReplyRules& rules, bool has_open_tag) {
  return std::make_unique<JsonCall>(rules, has_open_tag);
}

}  // namespace forerun
