#pragma once

#include <string>

#include "forerun/engine.h"
#include "io/fields.h"

// Options in vLLM's forms, which the server's flags and Python's arguments share.
namespace forerun {

// Sets the drafter, and reports ignored fields to `options.on_notice`. Messages call the config `name`.
void read_speculative_config(const Json& config, const std::string& name, EngineOptions& options);

// Returns a template's Jinja source. `given` is the source itself, or the path of a Jinja file, a
// chat_template.json or a tokenizer_config.json.
std::string read_chat_template(const std::string& given);

}  // namespace forerun
