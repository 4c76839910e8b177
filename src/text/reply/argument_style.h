#pragma once

#include <string>

namespace forerun {

// How a tool call spells its arguments.
struct ArgumentStyle {
  enum class Kind {
    kJson,
    kBareKeys,  // {key:<|"|>text<|"|>}, with no escapes in strings
    kPython,    // (key="text", more=[1, True])
    kTags,      // <parameter=key>text</parameter>, with raw strings and JSON for other values
  };

  Kind kind = Kind::kJson;
  std::string quote;  // with kBareKeys, the mark on both sides of a string
  bool quotes_all_values =
      false;  // in brackets, numbers are quoted too, so only the schema gives a value's type

  // The rest is for kTags. See mark.h for marks.
  std::string key_tag;       // the mark before a value. It has a key field, and may have a word for the type.
  std::string text_type;     // that word for a string
  std::string value_end;     // the mark after a value
  bool pads_values = false;  // a value lies between two newlines, which are not part of it
  bool quotes_strings = false;  // strings are JSON too
};

}  // namespace forerun
