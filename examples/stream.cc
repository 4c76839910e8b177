// Streams the text that follows a prompt: stream MODEL PROMPT
#include <forerun/engine.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) throw forerun::Error("give a model and a prompt");
  forerun::Engine engine({.model = argv[1]});
  engine.submit({.prompt = argv[2], .sampling = {.max_tokens = 64, .temperature = 0}});
  while (engine.unfinished() > 0) {
    for (const forerun::Update& update : engine.step()) std::cout << update.text << std::flush;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
