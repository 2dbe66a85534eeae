#include "util/outcome.h"

#include <gesso/error.h>
#include <gesso/runtime/log_sinks.h>

#include <filesystem>
#include <iostream>

#include "util/errors.h"
#include "util/signals.h"

namespace gesso {

Outcome outcome_of_exception() {
  try {
    throw;
  } catch (const Stopped& stopped) {
    return {.status = first_signal + stopped.signal};
  } catch (const Error& error) {
    return {refused, error.what()};
  } catch (const std::filesystem::filesystem_error& error) {
    return {refused, concat("Cannot use ", error.path1().string(), ": ", error.code().message(),
                            ". Check the path and its permissions.")};
  } catch (const std::exception& error) {
    return {failed, message_of(error)};
  }
}

void exit_with(const Outcome& outcome) {
  log::status("");
  if (!outcome.message.empty()) log::error(outcome.message);
  std::cout.flush();
  std::_Exit(outcome.status);
}

}  // namespace gesso
