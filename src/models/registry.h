#pragma once

#include "models/config_fields.h"

namespace forerun {

#define FAMILY(architecture, model_type, read) DecoderSpec read(const ConfigFields& given);
#include "models/families.def"
#undef FAMILY

// Reads a config.json with its family's function. `source` names the file in errors.
DecoderSpec read_decoder_spec(const Json& config, const std::string& source);

}  // namespace forerun
