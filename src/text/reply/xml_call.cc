#include <nlohmann/json.hpp>
#include <set>

#include "text/reply/call_reader.h"

namespace forerun {
namespace {

using Types = std::set<std::string>;

// As the JSON library names them, and "word" for a string of a set form, around which blanks mean nothing.
void collect_types(const Json& schema, const Json& root, int& references_left, Types& types) {
  if (!schema.is_object()) return;
  const bool is_word = schema.contains("enum") || schema.contains("const") || schema.contains("pattern");
  const auto add = [&](const std::string& type) {
    types.insert(type == "integer" ? "number" : type == "string" && is_word ? "word" : type);
  };
  for (const Json& type : schema.value("type", Json())) {  // a string iterates as a list of one
    if (type.is_string()) add(type.get<std::string>());
  }
  for (const Json& value : schema.value("enum", Json())) add(value.type_name());
  if (schema.contains("const")) add(schema["const"].type_name());
  if (schema.contains("properties")) add("object");
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& option : schema.value(key, Json())) collect_types(option, root, references_left, types);
  }
  if (!schema.contains("$ref") || !schema["$ref"].is_string() || --references_left < 0) return;
  try {
    collect_types(root.at(Json::json_pointer(schema["$ref"].get<std::string>().erase(0, 1))), root,
                  references_left, types);
  } catch (const Json::exception&) {
    add("object");  // what most references are to
  }
}

// Models also write Python's constants. What is not of a wanted type stays a string.
Json typed_value(const std::string& text, const Types& types) {
  static const Json python{{"True", true}, {"False", false}, {"None", nullptr}};
  std::string word = text.substr(0, text.find_last_not_of(" \n\t\r") + 1);
  word.erase(0, word.find_first_not_of(" \n\t\r"));
  Json value = python.contains(word) ? python[word] : try_parse_json(word);
  const bool takes_text = types.contains("string") || types.contains("word");
  const bool fits = !takes_text || (!value.is_string() && types.contains(value.type_name()));
  return fits && !value.is_discarded()
             ? std::move(value)
             : Json(types.contains("word") && !types.contains("string") ? word : text);
}

// A value lies between two newlines, which are not part of it. The tool's schema says what it means.
class XmlCall final : public CallReader {
 public:
  explicit XmlCall(const ReplyRules& rules) : rules_(rules) {}

  bool has_name() const override { return state_ != State::kName; }

  Verdict take(char byte, ReplyParts& parts) override {
    if (state_ == State::kValue) {
      take_value(byte, parts);
    } else if (state_ == State::kBetween) {
      if (byte == '<') text_.clear();
      text_ += byte;
      if (text_ == "<parameter=") enter(State::kKey);
      if (text_ != "</function>" && text_ != "</tool_call>") return Verdict::kGoesOn;
      write("}", parts);
      return Verdict::kEnded;
    } else if (state_ == State::kName && (byte == '\n' || byte == '<' || (byte == '>' && text_.empty()))) {
      return Verdict::kNoCall;
    } else if (byte != '>') {
      text_ += byte;
    } else if (state_ == State::kName) {
      tool_ = rules_.find(text_);
      add_part(parts, ReplyPart::Kind::kCall, text_);
      write("{", parts);
      enter(State::kBetween);
    } else {
      begin_value(parts);
    }
    return Verdict::kGoesOn;
  }

 private:
  enum class State { kName, kBetween, kKey, kValue };
  static constexpr std::string_view kValueEnd = "</parameter>";

  static void write(std::string_view text, ReplyParts& parts) {
    add_part(parts, ReplyPart::Kind::kArguments, text);
  }

  void enter(State state) {
    state_ = state;
    text_.clear();
  }

  void begin_value(ReplyParts& parts) {
    types_.clear();
    if (tool_ != nullptr && tool_->parameters->contains("properties")) {
      const Json& properties = (*tool_->parameters)["properties"];
      int references_left = 32;
      if (properties.contains(text_))
        collect_types(properties[text_], *tool_->parameters, references_left, types_);
    }
    streams_ = types_.empty() || types_ == Types{"string"};
    write(std::exchange(separator_, ", ") + dump_json(text_) + (streams_ ? ": \"" : ": "), parts);
    enter(State::kValue);
    is_first_ = true;
  }

  void take_value(char byte, ReplyParts& parts) {
    if (std::exchange(is_first_, false) && byte == '\n') return;
    const bool ends = end_.take(byte, kValueEnd, text_);
    if (ends) {
      std::string blanks = end_.flush("");
      if (blanks.ends_with('\n')) blanks.pop_back();
      text_ += blanks;
    }
    if (streams_) add_escaped(parts, std::exchange(text_, {}));
    if (!ends) return;
    write(streams_ ? "\"" : dump_json(typed_value(text_, types_)), parts);
    enter(State::kBetween);
  }

  const ReplyRules& rules_;
  const Tool* tool_ = nullptr;
  State state_ = State::kName;
  std::string text_;
  const char* separator_ = "";
  Types types_;
  MarkScanner end_;
  bool streams_ = false;
  bool is_first_ = false;
};

}  // namespace

std::unique_ptr<CallReader> read_xml_call(const ReplyRules& rules) {
  return std::make_unique<XmlCall>(rules);
}

}  // namespace forerun
