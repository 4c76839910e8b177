#pragma once

#include "layers/gated_delta_net.h"
#include "layers/moe.h"
#include "models/config_fields.h"

// What Qwen4 takes from Qwen3.5.
namespace forerun {

DecoderConfig read_qwen35_decoder(const ConfigFields& fields);
GqaConfig read_gated_attention(const Fields& fields, const DecoderConfig& decoder, double rotary_share);
DeltaNetConfig read_delta_net(const Fields& fields, const DecoderConfig& decoder);
MoeConfig read_qwen35_moe(const Fields& fields, int hidden);

}  // namespace forerun
