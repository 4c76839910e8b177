#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/generator.h"
#include "forerun/request.h"
#include "text/detokenizer.h"
#include "text/stop_strings.h"

namespace forerun {

// One request's output on the host. It takes a round's tokens one at a time, so that text, ids,
// log-probabilities and counts are all cut at the token that completes a stop string. Times are seconds on
// any one clock.
class Transcript {
 public:
  Transcript(std::vector<Token> prompt, std::optional<Detokenizer> detokenizer,
             std::vector<std::string> stops);

  void note_admission(double now, int cached);
  Update add(const Progress& progress, double now);

 private:
  std::optional<FinishReason> take(Pick pick, Finish finish, std::string& text);

  std::optional<Detokenizer> detokenizer_;
  StopStrings stops_;
  Completion completion_;
  std::optional<double> admitted_;
  double first_token_ = 0;
};

}  // namespace forerun
