#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/chat_template.h"
#include "text/reply/syntax.h"

// Probe conversations: a question, and an assistant turn whose texts are easy to find in what a template
// writes.
namespace forerun::probe {

inline constexpr std::string_view kQuestion = "ProbeQuestion";
inline constexpr std::string_view kThought = "ProbeThought";
inline constexpr std::string_view kAnswer = "ProbeAnswer";
inline constexpr std::string_view kNames[] = {"probe_first", "probe_second"};
inline constexpr std::string_view kIds[] = {"ProbeIdAA", "ProbeIdBB"};  // nine letters, as Mistral demands
// Each call has a string and then a number. The keys are in sorted order, which some templates impose.
inline constexpr std::string_view kTextKey = "probe_label";
inline constexpr std::string_view kText = "ProbeLabel";
inline constexpr std::string_view kNumberKey = "probe_number";
inline constexpr std::string_view kNumber = "73195";
inline constexpr std::string_view kLastHardKey = "probe_inner";  // the last key in hard_arguments()

// Some templates cannot show every type of parameter, so the hard ones are declared only where needed.
Json tools(bool has_hard_arguments);
Json simple_arguments();
// Values of every type, and a string with quotes, brackets and a line break.
Json hard_arguments();

// What an assistant turn should hold.
struct Turn {
  bool thinks = false;
  bool answers = false;
  int calls = 0;
  bool has_hard_arguments = false;
  bool has_null_content = false;  // beside its calls, where an empty string is tried first otherwise
  IdForm ids = IdForm::kNineCharacters;
};

// What a template writes after the question.
struct Rendering {
  std::string prompt;  // to ask for the turn
  std::string turn;    // for the turn itself

  // The turn without what the prompt has already written.
  std::string_view reply() const;
};

// Renders `turn` in the first of the usual ways that shows all its parts. Nullopt if none does.
std::optional<Rendering> render(const ChatTemplate& chat_template, const Turn& turn);

}  // namespace forerun::probe
