// Decodes with a drafter of its own: own_drafter MODEL PROMPT
#include <forerun/engine.h>

#include <iostream>
#include <unordered_map>

// Guesses that each token is followed by what followed it last time.
forerun::Drafts repeat_pairs(std::span<const forerun::Token> text, int max_drafts) {
  std::unordered_map<forerun::Token, forerun::Token> next;
  for (std::size_t i = 1; i < text.size(); ++i) next[text[i - 1]] = text[i];
  forerun::Drafts drafts;
  for (forerun::Token last = text.back(); max_drafts-- > 0 && next.contains(last);)
    drafts.tokens.push_back(last = next[last]);
  return drafts;
}

int main(int argc, char** argv) try {
  if (argc != 3) throw forerun::Error("give a model and a prompt");
  forerun::Engine engine({.model = argv[1], .draft_function = repeat_pairs});
  engine.submit({.prompt = argv[2], .sampling = {.max_tokens = 64, .temperature = 0}});
  while (engine.unfinished() > 0) {
    for (const forerun::Update& update : engine.step()) {
      if (!update.completion) continue;
      std::cout << update.completion->text << '\n';
      std::cerr << update.completion->stats.accepted << " drafts were accepted\n";
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
