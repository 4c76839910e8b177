#pragma once

#include "step/guesses.h"
#include "step/lookup.h"
#include "step/pick.h"
#include "step/score.h"
#include "step/trim.h"

// The twins of the steps that teams run, by sorting.
namespace forerun::reference {

void lookup(const LookupJob& job);
void guess(const GuessJob& job);
void trim(const TrimJob& job);
void pick(const PickJob& job);
void score(const ScoreJob& job);

}  // namespace forerun::reference
